"""The `checkpoints/` folder: which checkpoints count, and the engine's state in each."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from budget.errors import DamagedCheckpointError, UsageError
from budget.log import logger
from budget.store import arrays
from budget.store.files import Location
from budget.store.formats import FORMAT_VERSION, parse, require_known_version

# Written last, and atomically. A folder without it is the wreck of a save.
_STATE = "state.json"
_ARRAYS = "arrays.npz"
# Marks a checkpoint that could not be read. It is never used or removed again.
_DAMAGED = "DAMAGED"
# The serial number comes first because one step can be saved twice, and a run can go back.
# Fixed widths keep one name from being the prefix of another, which confuses object stores.
_NAME = re.compile(r"\d{8}-step-\d{12,}")
PARTS = "parts"
# Less than this is not worth a part.
LEAST_PART_BYTES = 1 << 20
# It comes first into a part, and tells even a half-written one from a user's folder.
_MARKER = ".part"


def frozen_name(weights: Iterable[tuple[object, memoryview]]) -> str:
    """The name of the part that holds these weights, from the description and bytes of each."""
    digest = hashlib.sha1(usedforsecurity=False)
    for description, content in weights:
        digest.update(repr(description).encode())
        digest.update(content)
    return f"frozen-{digest.hexdigest()}"


class Parts:
    """What several checkpoints have in common, in folders that are named after their content.

    Attributes:
        sound: The parts that this job has last written or seen verified. It relies on no others.
    """

    def __init__(self, root: Location) -> None:
        self.root = root
        self.sound: set[str] = set()
        self._resumed: set[str] = set()

    def note_verified(self, names: Iterable[str]) -> None:
        """Those of format 2 have no marker, and are known by the checkpoint that lists them."""
        self.sound = set(names)
        self._resumed = set(names)

    @staticmethod
    def clear(folder: Location) -> None:
        folder.remove()  # A kill may have left it half written.
        folder.make_folder()
        (folder / _MARKER).write(b"\n")

    def besides(self, names: Collection[str]) -> set[str]:
        """The other parts that this run has written."""
        others = set(self.root.names()) - set(names)
        return {
            one for one in others if one in self._resumed or (self.root / one / _MARKER).exists()
        }


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Location
    state: dict[str, Any]

    @property
    def parts(self) -> list[str]:
        return self.state.get("parts", [])


class Checkpoints:
    """Saves, finds and prunes a run's checkpoints. The runner fills each folder."""

    def __init__(self, root: Location, keep: int) -> None:
        self.root = root
        self._keep = keep
        self.parts = Parts(root / PARTS)
        self._damaged: dict[Location, str] = {}

    def kept(self) -> list[tuple[int, Location]]:
        """The step and the folder of each that was completed, in the order of their saves."""
        complete = [one for one in self._folders() if (one / _STATE).exists()]
        return [(_step_of(one), one) for one in complete if not (one / _DAMAGED).exists()]

    def read(self, folder: Location) -> Checkpoint:
        return Checkpoint(folder, self._read_state(folder))

    def newest(self, verify: Callable[[Checkpoint], None]) -> Checkpoint | None:
        """The newest checkpoint that can be read, or None if none was ever completed."""
        causes = []
        for _, folder in reversed(self.kept()):
            try:
                verify(checkpoint := self.read(folder))
            except DamagedCheckpointError as error:
                self._damaged[folder] = str(error)
                causes.append(f"{folder.url!r} is damaged ({error})")
                continue
            for cause in causes:
                logger.warning(
                    "Checkpoint %s. It is set aside. Going back to an earlier one.", cause
                )
            self.parts.note_verified(checkpoint.parts)
            return checkpoint
        if causes:
            raise UsageError(
                f"No checkpoint can be read: {'; '.join(causes)}. Nothing was changed. "
                "To start over, choose another model_dir."
            )
        return None

    def set_aside_damaged(self) -> None:
        """Marks what `newest` could not read. Someone may yet want to get the weights out."""
        while self._damaged:
            folder, cause = self._damaged.popitem()
            (folder / _DAMAGED).write(f"{cause}\n".encode())

    def next_folder(self, step: int) -> Location:
        serial = max((int(folder.name[:8]) for folder in self._folders()), default=0) + 1
        return self.root / f"{serial:08}-step-{step:012}"

    def write(
        self, folder: Location, encoded: arrays.Encoded, fill: Callable[[Location], None]
    ) -> None:
        """Writes one checkpoint. If that fails, its space is given back."""
        document = {
            "format_version": FORMAT_VERSION,
            "crc32": _crc(encoded.values),
            "arrays": len(encoded.arrays),
            "dtypes": encoded.dtypes,
            "state": encoded.values,
        }
        try:
            folder.make_folder()
            fill(folder)
            if encoded.arrays:
                with (folder / _ARRAYS).replacing() as file:
                    encoded.write_arrays(file)
            folder.sync()
            (folder / _STATE).write(json.dumps(document, indent=1).encode())
            folder.sync()
        except Exception:
            with contextlib.suppress(OSError):
                folder.remove()
            raise

    def prune(self, parts_in_use: Collection[str], step_to_keep: int | None = None) -> None:
        """Keeps the newest checkpoints, the newest up to `step_to_keep`, and the parts of these."""
        listed = {one: one.names() for one in self._folders()}
        folders = [one for one, names in listed.items() if _DAMAGED not in names]
        good = [one for one in folders if _STATE in listed[one]]
        # After a rewind, those of later steps hold what was given up.
        good = [one for one in good if _step_of(one) <= _step_of(good[-1])]
        early = [one for one in good if step_to_keep is not None and _step_of(one) <= step_to_keep]
        for folder in set(folders) - {*good[-self._keep :], *early[-1:]}:
            # First, so that a kill in between leaves a wreck, not a damaged checkpoint.
            (folder / _STATE).remove()
            folder.remove()
        if in_doubt := self.parts.besides(parts_in_use):  # To find what is needed takes reads.
            for name in in_doubt - set(self._parts_needed()):
                (self.parts.root / name).remove()

    def _parts_needed(self) -> list[str]:
        needed = []
        for folder in self._folders():
            with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
                needed += parse((folder / _STATE).read())["state"]["parts"]
        return needed

    def _folders(self) -> list[Location]:
        return [self.root / name for name in self.root.names() if _NAME.fullmatch(name)]

    def _read_state(self, folder: Location) -> dict[str, Any]:
        try:
            document = parse((folder / _STATE).read())
            require_known_version(document["format_version"], folder.url)
            if _crc(document["state"]) != document["crc32"]:
                raise DamagedCheckpointError(f"{_STATE} does not match its checksum")
            has_arrays = document.get("arrays") or (folder / _ARRAYS).exists()
            if has_arrays and not (folder / _ARRAYS).exists():
                raise DamagedCheckpointError(f"{_ARRAYS} is gone")
            archive = np.load(io.BytesIO((folder / _ARRAYS).read())) if has_arrays else {}
            return arrays.decode(document["state"], archive, document.get("dtypes", {}))
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise DamagedCheckpointError(f"its state cannot be read: {error}") from None


def _step_of(folder: Location) -> int:
    return int(folder.name.rpartition("-")[2])


def _crc(state: object) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())
