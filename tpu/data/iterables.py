"""Batches from a list, or from anything else that Python can iterate over."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from budget.errors import UsageError, first_line
from budget.log import logger
from tpu.data import checksums
from tpu.data.batches import Rules
from tpu.data.generators import OwnGenerators
from tpu.data.order import Order

# Validation data that can be read only once is kept in memory, up to both of these.
_MAX_KEPT_BYTES = 512 << 20
_MAX_KEPT_BATCHES = 10_000


class Listed:
    """A list of batches, in its own order."""

    def __init__(self, name: str, batches: list[Any], rules: Rules) -> None:
        self._name, self._batches, self.rules = name, batches, rules
        self.length = len(batches)

    @classmethod
    def keeping(cls, name: str, iterator: Iterator[Any], rules: Rules) -> Listed:
        """All that an iterator gives."""
        kept, size = [], 0
        for batch in iterator:
            kept.append(_copy(rules, name, batch))
            size += sum(array.nbytes for array in rules.leaves(kept[-1]))
            if size > _MAX_KEPT_BYTES or len(kept) > _MAX_KEPT_BATCHES:
                raise UsageError(
                    f"{name}: a generator is kept in memory for every evaluation, so expected at "
                    f"most {_MAX_KEPT_BATCHES:,} batches and {_MAX_KEPT_BYTES >> 20} MB, got more. "
                    "Cut it with itertools.islice, or give an object with an __iter__ method."
                )
        return cls(name, kept, rules)

    @functools.cached_property
    def checksum(self) -> str:
        leaves = itertools.chain.from_iterable(map(self.rules.leaves, self.read(Order(), 0, 0)))
        return f"{checksums.of_arrays(one if one.ndim else one[None] for one in leaves):08x}"

    def peek(self) -> list[Any]:
        return list(self.read(Order(), 0, 0))

    def read(self, order: Order, epoch: int, first: int) -> Iterator[Any]:
        return (self.rules.batch(self._name, batch) for batch in self._batches[first:])


class FromStep:
    """A function from the number of a batch to all batches from that one on."""

    length = None

    def __init__(self, function: Callable[[int], Any], rules: Rules) -> None:
        self._function, self.rules = function, rules

    def peek(self) -> list[Any]:
        return list(itertools.islice(self.read(Order(), 0, 0), 2))

    def read(self, order: Order, epoch: int, first: int) -> Iterator[Any]:
        batches = self._function(first)
        is_arrays = isinstance(batches, tuple) and any(hasattr(one, "shape") for one in batches)
        if is_arrays or not isinstance(batches, Iterable):
            raise UsageError(f"train: expected it to return batches, got {type(batches).__name__}.")
        batches = getattr(batches, "as_numpy_iterator", batches.__iter__)()
        return (_copy(self.rules, "train", batch) for batch in batches)


class Iterated:
    """An iterable, opened anew for each epoch. A generator has one epoch, and then nothing.

    It cannot begin within an epoch, so a resume replays it, unless it has a `bookmark`.

    Attributes:
        bookmark: The state of an iterator that has one, as Grain's do, from before the batch that
            was last read. So a resume reads that batch again, and can check it.
        may_hold_records: Whether that state could hold some of the data. Grain's is only numbers.
        is_read_once: Whether it is a generator, or another iterator.
    """

    length = None

    def __init__(self, name: str, iterable: Iterable[Any], rules: Rules) -> None:
        self._name, self._iterable, self.rules = name, iterable, rules
        self.generators = OwnGenerators(rules.turn, repeats=name != "train")
        self.bookmark: bytes | None = None
        self.may_hold_records = not type(iterable).__module__.startswith("grain.")
        self.is_read_once = isinstance(iterable, Iterator)
        self.start_over()

    def start_over(self) -> None:
        self._first: list[Any] = []
        self._begun: Iterator[tuple[Any, bytes | None]] | None = None
        self._resumed: Iterator[tuple[Any, bytes | None]] | None = None

    def peek(self) -> list[Any]:
        """The first epoch goes on from here: to open another might draw another order."""
        if not self._first:
            rest = self._open()
            first = list(itertools.islice(rest, 2))
            self._begun = itertools.chain(first, rest)
            self._first = [batch for batch, _ in first]
            self.bookmark = first[-1][1] if first else None
        return self._first

    def read(self, order: Order, epoch: int, first: int) -> Iterator[Any]:
        begun, self._begun, self._resumed = self._resumed or self._begun, None, None
        for batch, bookmark in begun or self._open():
            self.bookmark = bookmark
            yield batch

    def go_to(self, bookmark: bytes | None) -> bool:
        """Makes the next `read` go on from there if it can, and else from the first batch."""
        self._resumed = None
        if bookmark:
            found = json.loads(bookmark)
            state, iterator = found["bookmark"], cast(Any, iter(self._iterable))
            try:
                iterator.set_state(bytes.fromhex(state) if found["bookmark_is_bytes"] else state)
                self._resumed = self._open(iterator)
            except Exception as error:
                logger.warning(
                    "The iterator's stored state is not used: %s", first_line(error)[:200]
                )
        return self._resumed is not None

    def _open(self, iterator: Iterator[Any] | None = None) -> Iterator[tuple[Any, bytes | None]]:
        def marked() -> Iterator[tuple[Any, bytes | None]]:
            batches = iter(self._iterable) if iterator is None else iterator
            before = _bookmark_of(batches)
            for batch in batches:
                mark, before = before, _bookmark_of(batches)
                yield _copy(self.rules, self._name, batch), mark

        return self.generators.lent_to(marked())


def _bookmark_of(iterator: Any) -> bytes | None:
    if not (hasattr(iterator, "get_state") and hasattr(iterator, "set_state")):
        return None
    is_bytes = isinstance(state := iterator.get_state(), bytes)
    try:
        found = {"bookmark": state.hex() if is_bytes else state, "bookmark_is_bytes": is_bytes}
        return json.dumps(found).encode()
    except TypeError:  # It cannot be stored, so the data is replayed.
        return None


def _copy(rules: Rules, name: str, batch: Any) -> Any:
    """Batches are kept or read ahead, and an iterator may fill the same buffer again."""
    return rules.map(lambda one: one.copy(), rules.batch(name, batch))
