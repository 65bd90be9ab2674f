"""Batches that Python makes, as a source: their order, their marks, and their bookmarks."""

from __future__ import annotations

import collections
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from budget.runner import Checksum
from tpu.data import checksums
from tpu.data.arrays import Arrays
from tpu.data.batches import Rules
from tpu.data.inputs import empty_dataset
from tpu.data.iterables import Iterated, Listed
from tpu.data.order import Order
from tpu.data.py_dataset import PyDatasetReader
from tpu.data.source import Facts, Place, Source

BOOKMARK = "iterator.json"
# More batches than any back end reads ahead of the step, and the room for their bookmarks.
_REMEMBERED, _MAX_BOOKMARK_BYTES = 4096, 64 << 20
# A batch is known again by about this many values of each array. Format 2 took the second number.
_CHECKED_VALUES, _FORMERLY_CHECKED = 1 << 16, 256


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

    Attributes:
        first_batches: They show the types and shapes.
    """

    bookmark_files = (BOOKMARK,)

    def __init__(self, reader: Reader, order: Order, *, may_store_records: bool) -> None:
        self.reader, self.order = reader, order
        self.first_batches = reader.peek()
        if not self.first_batches:
            raise empty_dataset("train")
        self._iterated = iterated = reader if isinstance(reader, Iterated) else None
        self.facts = Facts(
            epoch=reader.length,
            length=reader.length,
            repeats=bool(reader.length or iterated),
            is_replayed=bool(iterated),
            batch_size=reader.batch_size if isinstance(reader, Arrays) else None,
        )
        self._is_chained = bool(iterated and iterated.bookmark is None)
        self._may_bookmark = may_store_records or not (iterated and iterated.may_hold_records)
        self._values = _CHECKED_VALUES
        self._next = self._start = self._chain = 0
        self._marks = collections.deque[tuple[int, int]](maxlen=_REMEMBERED)
        self._bookmarks = collections.deque[tuple[int, bytes]]()
        self._expected: dict[int, int] = {}
        self._caveats: list[str] = []

    def move_to(self, place: Place) -> None:
        self._start = 0 if self._iterated else place.batches
        if not place.batches:  # A fresh pass has other batches by the same numbers.
            self._expected.clear()
            self._bookmarks.clear()
        if self._iterated and (bookmark := _of_batch(place.batches - 1, self._bookmarks)):
            self._iterated.go_to(bookmark)
            self._start = place.batches - 1
        self._next, self._chain = self._number(place) - place.batches + self._start, 0
        self._look_back(self._next)
        self.begin(self._next)

    def begin(self, first: int) -> None:
        """Tells a subclass the number of the batch that its next cursor begins with."""

    def start(self) -> int:
        return self._start

    def next_pass(self) -> Iterator[Any]:
        """The rest of the epoch in hand."""
        for batch in self._read(self._next):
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
        if self._may_bookmark and (bookmark := _of_batch(last, self._bookmarks)):
            return {"stream": state, "iterator": zlib.crc32(bookmark)}, {BOOKMARK: bookmark}
        return {"stream": state}, {}

    def set_state(self, notes: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
        if not (state := notes.get("stream")):
            return
        if None not in (self.order.seed, state["seed"]):
            self.order = Order(state["seed"])
        self._expected, self._values = dict(state["marks"]), state.get("values", _FORMERLY_CHECKED)
        if isinstance(self.reader, Iterated | PyDatasetReader):
            self.reader.begin_from(state.get("generators", {}))
        if self._iterated:
            self.first_batches = self._iterated.peek()
        bookmark = files.get(BOOKMARK, b"")
        if notes.get("bookmark") is not None and "bookmark_is_bytes" in notes:  # Format 2.
            bookmark = json.dumps(notes).encode()
        elif zlib.crc32(bookmark) != notes.get("iterator"):
            return
        if not self._is_chained:
            self._bookmarks.append((notes["place"]["batches"] - 1, bookmark))

    def settings(self, place: Place) -> dict[str, Any]:
        """An iterable is known by its first batch, and other data by the last one trained on."""
        found = {"batch_size": self.facts.batch_size}
        if isinstance(self.reader, Arrays | Listed):  # All of these is known.
            return found
        number = 0 if self._iterated else self._number(place) - 1
        self._look_back(number + 1)
        first = self._mark_of(self._iterated.peek()[0]) if self._iterated else None
        mark = _of_batch(number, self._marks) if first is None else first
        given = f"{number} {self._values} {self.reader.length}"
        change = next(iter(self._caveats), other_batch(number))
        return {**found, "a batch": Checksum(None if mark is None else f"{mark:x}", change, given)}

    def caveats(self) -> list[str]:
        return self._caveats

    def _number(self, place: Place) -> int:
        """That of the batch which comes next there."""
        return place.origin * (self.reader.length or 0) + place.batches

    def _look_back(self, done: int) -> None:
        is_due = done - 1 in self._expected and not self._iterated
        if is_due and (batch := next(self._read(done - 1), None)) is not None:
            self._note(done - 1, batch)

    def _note(self, number: int, batch: Any, chain: int = 0) -> int:
        """Remembers a batch's mark, and checks it if the checkpoint has one."""
        self._marks.append((number, mark := self._mark_of(batch, chain)))
        if self._expected.pop(number, mark) != mark:
            self._caveats.append(other_batch(number))
        return mark

    def _mark_of(self, batch: Any, chain: int = 0) -> int:
        return checksums.of_a_sample(self.reader.rules.leaves(batch), self._values, chain)

    def _read(self, number: int) -> Iterator[Any]:
        length = self.reader.length
        return self.reader.read(self.order, *(divmod(number, length) if length else (0, number)))


def _of_batch(number: int, noted: collections.deque[Any], default: Any = None) -> Any:
    return dict(noted.copy()).get(number, default)  # A copy, since the reading thread adds to it.
