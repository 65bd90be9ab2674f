"""Batches that Python makes, as a source: their order, their marks, and their bookmarks."""

from __future__ import annotations

import collections
import itertools
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from budget.errors import UsageError
from budget.runner import Checksum
from tpu.data import checksums
from tpu.data.arrays import Arrays
from tpu.data.batches import Rules
from tpu.data.inputs import empty_dataset
from tpu.data.iterables import Iterated, Listed
from tpu.data.order import Order
from tpu.data.py_dataset import PyDatasetReader
from tpu.data.source import ENDS_EARLY, Facts, Place, Source

BOOKMARK = "iterator.json"
# More batches than any back end reads ahead of the step, and the room for their bookmarks.
_REMEMBERED, _MAX_BOOKMARK_BYTES = 4096, 64 << 20
# Format 2 knew a batch by this many values of each array.
_FORMERLY_CHECKED = 256


def other_batch(number: int) -> str:
    return (
        f"Batch {number + 1:,} of the input is not the one that the run was trained on, or comes "
        "after other ones. The data has changed, or its code draws random numbers that do not "
        "follow from the epoch and the batch's index."
    )


class Reader(Protocol):
    """Gives batches as nests of NumPy arrays."""

    rules: Rules

    @property
    def length(self) -> int | None:
        """The batches in an epoch, if that is known."""

    def peek(self) -> list[Any]:
        """Some batches that show the types and shapes. It takes none away from `read`."""

    def read(self, order: Order, epoch: int, first: int) -> Iterator[Any]:
        """An epoch, from its batch `first` on."""


class Stream(Source):
    """A back end says how to open it. One thread reads, and another may save.

    Batches are numbered from 0, across epochs, and each has a mark. That of a batch which is only
    reached by reading all earlier ones covers those too. A resume checks the last one.
    """

    bookmark_files = (BOOKMARK,)

    def __init__(self, reader: Reader, order: Order, *, may_store_records: bool) -> None:
        self.reader, self.order = reader, order
        self._iterated = iterated = reader if isinstance(reader, Iterated) else None
        self.facts = Facts(
            epoch=reader.length,
            length=reader.length,
            repeats=bool(reader.length or iterated),
            is_replayed=bool(iterated),
            batch_size=reader.batch_size if isinstance(reader, Arrays) else None,
        )
        self._is_chained = False
        self._last: Any = None
        self._begun: Iterator[Any] | None = None
        self._may_bookmark = may_store_records or not (iterated and iterated.may_hold_records)
        self._values = checksums.CHECKED_VALUES
        self._next = self._start = self._chain = 0
        self._marks = collections.deque[tuple[int, int]](maxlen=_REMEMBERED)
        self._bookmarks = collections.deque[tuple[int, bytes]]()
        self._expected: dict[int, int] = {}
        self._caveats: list[str] = []

    def move_to(self, place: Place) -> None:
        if not place.batches:  # A fresh pass has other batches by the same numbers.
            self._expected.clear()
            self._bookmarks.clear()
        self._start, self._chain = place.batches, 0
        if iterated := self._iterated:
            self._last = next(iter(iterated.peek()), None)
            self._is_chained = iterated.bookmark is None
            is_there = iterated.go_to(_of_batch(place.batches - 1, self._bookmarks))
            self._start = place.batches - 1 if is_there else 0
        self._next = self._number(place) - place.batches + self._start
        if not iterated and self._next - 1 in self._expected:
            self._last = next(self._read(self._next - 1), None)
            if self._last is None:
                raise UsageError(ENDS_EARLY)
            self._note(self._next - 1, self._last)
        self.begin(self._next)

    def any_batch(self) -> Any:
        """For its shapes: one that `move_to` has read, or else the next, which stays to be read."""
        if self._last is None and not self._iterated:
            rest = self._read(self._next)
            first = list(itertools.islice(rest, 1))
            self._begun = itertools.chain(first, rest)
            self._last = next(iter(first or self.reader.peek()), None)
        if self._last is None:
            raise empty_dataset("train")
        return self._last

    def begin(self, first: int) -> None:
        """Tells a subclass the number of the batch that its next cursor begins with."""

    def batches_behind(self) -> int:
        return self._start

    def next_pass(self) -> Iterator[Any]:
        """The rest of the epoch in hand."""
        begun, self._begun = self._begun, None
        for batch in begun or self._read(self._next):
            is_chained = self._is_chained and self._values != _FORMERLY_CHECKED
            self._chain = self._note(self._next, batch, self._chain * is_chained)
            if self._iterated and (bookmark := self._iterated.bookmark):
                self._bookmarks.append((self._next, bookmark))
                while len(self._bookmarks) > min(_REMEMBERED, _MAX_BOOKMARK_BYTES // len(bookmark)):
                    self._bookmarks.popleft()
            self._next += 1
            yield batch

    def get_state(
        self, place: Place, cursor: Callable[[], Any] | None
    ) -> tuple[dict[str, Any], dict[str, bytes]]:
        last = self._number(place) - 1
        mark = _of_batch(last, self._marks, self._expected.get(last))
        marks = [] if mark is None else [[last, mark]]
        state: dict[str, Any] = {"seed": self.order.seed, "marks": marks, "values": self._values}
        if isinstance(self.reader, Iterated | PyDatasetReader):
            state["generators"] = self.reader.generators.get_state()
        # What a loader has drawn from the process's generators, only a replay draws again.
        is_whole = self._may_bookmark and not state.get("generators")
        if is_whole and (bookmark := _of_batch(last, self._bookmarks)):
            return {"stream": state, "iterator": zlib.crc32(bookmark)}, {BOOKMARK: bookmark}
        return {"stream": state}, {}

    def set_state(self, notes: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        if not (state := notes.get("stream")):
            return
        if None not in (self.order.seed, state["seed"]):
            self.order = Order(state["seed"])
        self._expected, self._values = dict(state["marks"]), state.get("values", _FORMERLY_CHECKED)
        if isinstance(self.reader, Iterated | PyDatasetReader):
            self.reader.generators.set_state(state.get("generators", {}))
        bookmark, last = files.get(BOOKMARK, b""), notes["place"]["batches"] - 1
        if notes.get("bookmark") is not None and "bookmark_is_bytes" in notes:  # Format 2.
            self._bookmarks.append((last, json.dumps(notes).encode()))
        elif zlib.crc32(bookmark) == notes.get("iterator"):
            self._bookmarks.append((last, bookmark))

    def settings(self, place: Place) -> dict[str, Any]:
        """Even a job that replays nothing reads an iterable's first batch, or else the last one."""
        found = {"batch_size": self.facts.batch_size}
        if isinstance(self.reader, Arrays | Listed):  # All of these is known.
            return found
        number = 0 if self._iterated else self._number(place) - 1
        mark = self._mark_of(self.any_batch()) if self._iterated else _of_batch(number, self._marks)
        given = f"{number} {self._values} {self.reader.length}"
        change = next(iter(self._caveats), other_batch(number))
        return {**found, "a batch": Checksum(None if mark is None else f"{mark:x}", change, given)}

    def caveats(self) -> list[str]:
        return self._caveats

    def _number(self, place: Place) -> int:
        """That of the batch which comes next there."""
        return place.origin * (self.reader.length or 0) + place.batches

    def _note(self, number: int, batch: Any, chain: int = 0) -> int:
        """Remembers a batch's mark, and checks it if the checkpoint has one."""
        self._marks.append((number, mark := self._mark_of(batch, chain)))
        if self._expected.pop(number, mark) != mark:
            self._caveats.append(other_batch(number))
        return mark

    def _mark_of(self, batch: Any, chain: int = 0) -> int:
        return checksums.of_a_batch(self.reader.rules.leaves(batch), self._values, chain)

    def _read(self, number: int) -> Iterator[Any]:
        length = self.reader.length
        return self.reader.read(self.order, *(divmod(number, length) if length else (0, number)))


def _of_batch(number: int, noted: collections.deque[Any], default: Any = None) -> Any:
    return dict(noted.copy()).get(number, default)  # A copy, since the reading thread adds to it.
