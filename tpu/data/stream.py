"""A reader's batches, epoch after epoch, and the check that a resume finds the same ones."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from budget.runner import Checksum
from tpu.data import checksums
from tpu.data.batches import Rules
from tpu.data.iterables import Iterated
from tpu.data.order import Order
from tpu.data.py_dataset import PyDatasetReader

# More batches than any back end reads ahead of the step.
_REMEMBERED = 4096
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


class Stream:
    """Batches are numbered from 0, across epochs. One thread reads, and another may save.

    Each batch has a mark. That of a batch which is only reached by reading all earlier ones covers
    those too.

    Attributes:
        caveats: Says so if the last batch before a checkpoint has come back with another mark.
    """

    def __init__(self, reader: Reader, order: Order, *, takes_bookmarks: bool = True) -> None:
        self._takes_bookmarks = takes_bookmarks
        self.reader = reader
        self.order = order
        self.caveats: list[str] = []
        self._next = 0
        self._values = _CHECKED_VALUES
        self._chain = 0
        self._first_mark: int | None = None
        self._marks: collections.deque[tuple[int, int]] = collections.deque(maxlen=_REMEMBERED)
        self._expected: dict[int, int] = {}

    def move_to(self, number: int, *, can_look_back: bool = True) -> None:
        """Makes the next pass begin at this batch."""
        self._next, self._chain = number, 0
        if not can_look_back:
            self._expected.pop(number - 1, None)

    def next_pass(self) -> Iterator[Any]:
        """The rest of the epoch in hand."""
        self.look_back(self._next)
        for batch in self._read(self._next):
            is_chained = self._is_replayed and self._values != _FORMERLY_CHECKED
            self._chain = self.note(self._next, batch, self._chain * is_chained)
            self._next += 1
            yield batch

    def look_back(self, done: int) -> None:
        if done - 1 in self._expected and (batch := next(self._read(done - 1), None)) is not None:
            self.note(done - 1, batch)

    def note(self, number: int, batch: Any, chain: int = 0) -> int:
        """Remembers a batch's mark, and checks it if the checkpoint has one."""
        mark = checksums.of_a_sample(self.reader.rules.leaves(batch), self._values, chain)
        self._marks.append((number, mark))
        if number == 0 and self._first_mark is None:
            self._first_mark = mark
        if self._expected.pop(number, mark) != mark:
            self.caveats.append(other_batch(number))
        return mark

    def setting(self, done: int) -> dict[str, Checksum]:
        """The batch that a job reads first, so that even one which trains no further sees it."""
        number = 0 if self._is_replayed else done - 1
        mark = dict(self._marks.copy()).get(number) if number else self._first_mark
        given = f"{number} {self._values} {self.reader.length}"
        change = next(iter(self.caveats), other_batch(number))
        return {"a batch": Checksum(None if mark is None else f"{mark:x}", change, given)}

    def get_state(self, done: int) -> dict[str, Any]:
        """What a checkpoint keeps, once `done` batches have been trained on."""
        mark = (self._expected | dict(self._marks.copy())).get(done - 1)
        marks = [] if mark is None else [[done - 1, mark]]
        state = {"seed": self.order.seed, "marks": marks, "values": self._values}
        if isinstance(self.reader, Iterated | PyDatasetReader):
            return {**state, "generators": self.reader.generators.get_state()}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        if None not in (self.order.seed, state["seed"]):
            self.order = Order(state["seed"])
        self._expected, self._values = dict(state["marks"]), state.get("values", _FORMERLY_CHECKED)
        if isinstance(self.reader, Iterated | PyDatasetReader):
            self.reader.begin_from(state.get("generators", {}))

    @property
    def _is_replayed(self) -> bool:
        reader = self.reader
        return isinstance(reader, Iterated) and not (
            self._takes_bookmarks and reader.bookmark is not None
        )

    def _read(self, number: int) -> Iterator[Any]:
        length = self.reader.length
        return self.reader.read(self.order, *(divmod(number, length) if length else (0, number)))
