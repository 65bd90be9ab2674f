"""The files in which a checkpoint keeps the state's arrays, and the runner's notes beside them."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from budget.errors import DamagedCheckpointError
from budget.store.checkpoints import PARTS
from budget.store.files import Location
from budget.store.formats import parse
from tpu.backends import choice
from tpu.backends.jax import sharded
from tpu.backends.jax.devices import Devices, is_spread
from tpu.state import headroom
from tpu.state.matching import Entry

# Each member is an array's raw bytes, with the checksum that every zip archive has.
ARRAYS = "arrays.zip"
# It may hold records of the data, so only its owner can read it. Others replay the data instead.
ITERATOR = "iterator.json"
_NOTES = "runner.json"
_OWN, _FROZEN, _SPREAD = "own", "frozen", "spread"


@dataclasses.dataclass(frozen=True)
class Contents:
    """What one save writes.

    Attributes:
        part: The name of the part that holds the `frozen` weights.
    """

    notes: Mapping[str, Any]
    leaves: Mapping[Entry, Any]
    part: str | None
    frozen: list[Entry]
    iterator: bytes | None = None

    @property
    def spread(self) -> dict[Entry, jax.Array]:
        leaves = self.leaves.items()
        return {
            one: leaf for one, leaf in leaves if isinstance(leaf, jax.Array) and is_spread(leaf)
        }

    @property
    def can_be_copied(self) -> bool:
        size = sum(leaf.nbytes for leaf in self.leaves.values())
        return not self.spread and headroom.has_room_for(size)

    def copy(self) -> Contents:
        """On the host, since the next loop uses the device's arrays up."""
        jax.copy_to_host_async(list(self.leaves.values()))
        leaves = {entry: np.array(leaf) for entry, leaf in self.leaves.items()}
        return dataclasses.replace(self, notes=json.loads(json.dumps(self.notes)), leaves=leaves)

    def write(self, folder: str, devices: Devices) -> None:
        """If a leaf is spread, all processes must call it. The chief alone writes the others."""
        if spread := self.spread:
            sharded.write(folder, {_slot(entry): leaf for entry, leaf in spread.items()}, devices)
        if jax.process_index():
            return
        own = {entry: leaf for entry, leaf in self.leaves.items() if entry not in spread}
        write_arrays(folder, own)
        places = {_OWN: own, _FROZEN: self.frozen, _SPREAD: spread}
        index = {where: list(map(dataclasses.astuple, found)) for where, found in places.items()}
        notes = {**self.notes, "backend": "jax", "frozen_part": self.part, "arrays": index}
        if self.iterator:
            (Location.at(folder) / ITERATOR).write_privately(self.iterator)
            notes["iterator"] = zlib.crc32(self.iterator)
        Path(folder, _NOTES).write_text(json.dumps(notes))


def write_arrays(folder: str, leaves: Mapping[Entry, Any]) -> None:
    with zipfile.ZipFile(Path(folder, ARRAYS), "w") as archive:
        for entry, leaf in leaves.items():
            with archive.open(_slot(entry), "w", force_zip64=True) as member:
                member.write(raw(leaf))


def raw(leaf: Any) -> memoryview:
    return np.asarray(leaf).reshape(-1).view(np.uint8).data


class Stored:
    """A checkpoint that has been read and found whole. It keeps the values if memory allows."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        try:
            self.notes = parse(Path(folder, _NOTES).read_bytes())
        except (FileNotFoundError, ValueError) as error:
            raise DamagedCheckpointError(f"{_NOTES}: {error}") from None
        choice.require_own(folder, self.notes, "jax")
        listed = {
            where: [_entry(*fields) for fields in entries]
            for where, entries in self.notes["arrays"].items()
        }
        self.entries = sorted(
            (entry for found in listed.values() for entry in found), key=lambda one: one.index
        )
        self._spread = listed[_SPREAD]
        part = os.path.join(os.path.dirname(folder), PARTS, self.notes["frozen_part"] or "")
        self._homes = dict.fromkeys(listed[_OWN], folder) | dict.fromkeys(listed[_FROZEN], part)
        self._archives: dict[str, zipfile.ZipFile] = {}
        size = sum(np.prod(one.shape or ()) * _dtype(one).itemsize for one in self._homes)
        is_kept, self._values = headroom.has_room_for(int(size)), {}
        for entry in self._homes:
            value = self._read(entry)
            if is_kept:
                self._values[entry] = value

    def iterator(self) -> bytes | None:
        with contextlib.suppress(OSError):
            content = Path(self.folder, ITERATOR).read_bytes()
            return content if zlib.crc32(content) == self.notes.get("iterator") else None
        return None

    def take(self, entry: Entry) -> np.ndarray:
        """Each value, once."""
        return self._values.pop(entry) if entry in self._values else self._read(entry)

    def read_spread(self, shardings: Mapping[Entry, Any]) -> dict[Entry, jax.Array]:
        """The leaves that were spread over processes, with the shardings that they have now."""
        specs = {
            _slot(one): jax.ShapeDtypeStruct(one.shape, _dtype(one), sharding=shardings[one])
            for one in self._spread
            if one in shardings
        }
        found = sharded.read(self.folder, specs) if specs else {}
        return {one: found[_slot(one)] for one in self._spread if one in shardings}

    def _read(self, entry: Entry) -> np.ndarray:
        home = self._homes[entry]
        try:
            if home not in self._archives:
                self._archives[home] = zipfile.ZipFile(Path(home, ARRAYS))
            content = self._archives[home].read(_slot(entry))
            return np.frombuffer(content, _dtype(entry)).reshape(entry.shape or ())
        except Exception as error:
            # A flipped bit may make zipfile seek before the start, or take a member for encrypted.
            is_a_fault = getattr(error, "errno", None) not in (None, errno.EINVAL, errno.ENOENT)
            if is_a_fault or isinstance(error, MemoryError):
                raise
            raise DamagedCheckpointError(f"{os.path.join(home, ARRAYS)}: {error}") from None


def _entry(group: str, index: int, name: str, shape: list[int], dtype: str) -> Entry:
    return Entry(group, index, name, tuple(shape), dtype)


def _slot(entry: Entry) -> str:
    return f"{entry.group}-{entry.index}"


def _dtype(entry: Entry) -> np.dtype:
    return jax.numpy.dtype(entry.dtype)
