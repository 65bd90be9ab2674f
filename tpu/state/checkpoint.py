"""The state's way to a checkpoint and back. A back end gives only the format of its arrays."""

from __future__ import annotations

import contextlib
import json
import math
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from budget.errors import DamagedCheckpointError, UsageError
from budget.store import headroom
from budget.store.checkpoints import LEAST_PART_BYTES, PARTS, frozen_name
from budget.store.files import Drivers, Location
from budget.store.formats import parse
from tpu.state.matching import Entry, Side, match

_NOTES = "runner.json"

Write = Callable[[str], None]
# Stored variables, one at a time. One that several processes hold has None for its value.
Values = Iterator[tuple[Entry, Any]]


class State(Protocol):
    """Every variable that training changes."""

    @property
    def entries(self) -> Sequence[Entry]: ...

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that goes back to the state as it is now, any number of times."""

    def weights(self) -> list[np.ndarray]:
        """Those that are floats, on the host."""

    def weights_are_finite(self) -> bool: ...

    def checksum(self) -> object:
        """Any value that changes with the weights, worked out on their device."""

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """Lends the model the whole of each weight that is spread over processes."""
        return contextlib.nullcontext()

    def frozen(self) -> Mapping[Entry, Callable[[], Any]]:
        """The weights that the step leaves alone, each with a function that reads it."""

    def has_changed(self, entries: Collection[Entry]) -> bool:
        """Whether one of these may have, since this was last asked."""
        return True

    def bytes_for_a_copy(self, entries: Collection[Entry]) -> float:
        """The memory that a `writer` needs if it copies. Infinite if it cannot."""

    def writer(self, entries: Collection[Entry], *, copies: bool) -> Write:
        """Writes these into a folder. With `copies`, it may run on while training changes them."""

    def index(self, frozen: Collection[Entry]) -> dict[str, Any]:
        """The notes that the back end needs to read them."""

    def assign(self, values: Iterable[tuple[Entry, Entry, Any]], folder: str) -> None:
        """Takes for each variable: its entry, the stored one, and that one's value."""


class Saves:
    """Writes one stage's state. Frozen weights go into a part, which many checkpoints share."""

    def __init__(self, state: State, backend: str, drivers: Drivers | None) -> None:
        self._state, self._backend, self._drivers = state, backend, drivers
        self._part: str | None = None
        self._frozen: Collection[Entry] = []

    def parts(self) -> dict[str, Write]:
        """The frozen weights, if they are worth a part. The next `writer` then leaves them out."""
        frozen = self._state.frozen()
        if size_of(frozen) < LEAST_PART_BYTES:
            self._part, self._frozen = None, []
            return {}
        if self._state.has_changed(frozen) or not self._part:
            self._part = frozen_name((entry, raw(read())) for entry, read in frozen.items())
        self._frozen = frozen
        return {self._part: lambda folder: self._state.writer(frozen, copies=False)(folder)}

    def has_room_for_a_copy(self) -> bool:
        return headroom.has_room_for(self._state.bytes_for_a_copy(self._entries))

    def writer(
        self, notes: Mapping[str, Any], private: Mapping[str, bytes], *, copies: bool
    ) -> Write:
        """Only their owner can read the `private` files, which may hold records of the data."""
        own = {"backend": self._backend, "frozen_part": self._part}
        text = json.dumps({**notes, **own, **self._state.index(self._frozen)})
        write_values = self._state.writer(self._entries, copies=copies)

        def write(folder: str) -> None:
            write_values(folder)
            location = Location.at(folder, self._drivers)
            for name, content in private.items():
                (location / name).write_privately(content)
            (location / _NOTES).write(text.encode())

        return write

    @property
    def _entries(self) -> list[Entry]:
        return [entry for entry in self._state.entries if entry not in self._frozen]


class Stored:
    """A checkpoint that has been read and found whole. It keeps the values if memory allows.

    Args:
        backend: The one that must have written it, or None if any will do.
        read: The back end's.
    """

    def __init__(
        self,
        folder: str,
        backend: str | None,
        drivers: Drivers | None,
        read: Callable[[str, Mapping[str, Any], bool], Values],
    ) -> None:
        self._folder, self._location, self._read = folder, Location.at(folder, drivers), read
        try:
            self.notes = parse((self._location / _NOTES).read())
        except (FileNotFoundError, ValueError) as error:
            raise DamagedCheckpointError(f"{_NOTES}: {error}") from None
        if backend:
            _require_own(folder, writer_of(self.notes), backend)
        self._kept: dict[Entry, Any] | None = {}
        entries, room = set(), headroom.room()
        for entry, value in self._values():
            entries.add(entry)
            room -= getattr(value, "nbytes", 0)
            if room < 0:
                self._kept = None
            elif self._kept is not None:
                self._kept[entry] = value
        self._entries = sorted(entries, key=lambda entry: (entry.index, entry.group))

    @staticmethod
    def is_in(folder: str) -> bool:
        """Whether a local checkpoint is of this kind, though perhaps damaged."""
        names = Location.at(folder).names()
        return any(name in (_NOTES, "arrays.zip", "variables.index") for name in names)

    def private(self, names: Iterable[str]) -> dict[str, bytes]:
        """Those of these files that are there, and that this user may read."""
        found = {}
        for name in names:
            with contextlib.suppress(OSError):
                found[name] = (self._location / name).read()
        return found

    def restore(self, state: State, traits: Mapping[Any, Any]) -> None:
        """Checks every shape before it assigns anything, so that a misfit changes nothing."""
        state.assign(self.values_for(self.matched(state.entries, traits)), self._folder)

    def matched(self, entries: Iterable[Entry], traits: Mapping[Any, Any]) -> dict[Entry, Entry]:
        """The stored entry for each of these that has one."""
        sides = Side(entries, traits), Side(self._entries, self.notes.get("traits"))
        return match(*sides, self._folder)

    def values_for(self, matched: Mapping[Entry, Entry]) -> Iterator[tuple[Entry, Entry, Any]]:
        targets = {source: entry for entry, source in matched.items()}
        kept, self._kept = self._kept, None
        values = self._values() if kept is None else (kept.popitem() for _ in range(len(kept)))
        return ((targets[source], source, value) for source, value in values if source in targets)

    def _values(self) -> Values:
        yield from self._read(self._folder, self.notes, False)
        if name := self.notes.get("frozen_part"):
            part = posixpath.join(posixpath.dirname(self._folder), PARTS, name)
            try:
                yield from self._read(part, self.notes, True)
            except FileNotFoundError:
                raise DamagedCheckpointError(f"its frozen weights, {part!r}, are gone") from None


def writer_of(notes: Mapping[str, Any]) -> str:
    """The name of the back end that wrote a checkpoint."""
    return notes.get("backend", "tensorflow")


def size_of(entries: Iterable[Entry]) -> int:
    """Their bytes. Text and variables whose shape may change count as none."""
    sized = [one for one in entries if one.shape is not None and one.dtype != "string"]
    return sum(math.prod(one.shape or ()) * np.dtype(one.dtype).itemsize for one in sized)


def raw(value: Any) -> memoryview:
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8).data


def _require_own(folder: str, writer: str, backend: str) -> None:
    """The back ends draw other random numbers and order other data, so no run can span both."""
    if writer != backend:
        raise UsageError(
            f"The checkpoint {folder!r} is of a run on {writer}, and this job is on {backend}. "
            f"Nothing was changed. Go on with KERAS_BACKEND={writer}. Or, to carry the weights "
            "over, call tpu.load(model, model_dir), and train in a new model_dir."
        )
