"""Batches from a list, or from anything else that Python can iterate over."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from budget.errors import UsageError
from tpu.data import checksums
from tpu.data.batches import Rules
from tpu.data.generators import OwnGenerators, States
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
            # A copy, since a generator may fill the same buffer again.
            kept.append(rules.map(lambda one: one.copy(), rules.batch(name, batch)))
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

    def __init__(self, name: str, function: Callable[[int], Iterable[Any]], rules: Rules) -> None:
        self._name, self._function, self.rules = name, function, rules

    def peek(self) -> list[Any]:
        return list(itertools.islice(self.read(Order(), 0, 0), 2))

    def read(self, order: Order, epoch: int, first: int) -> Iterator[Any]:
        return (self.rules.batch(self._name, batch) for batch in self._function(first))


class Iterated:
    """An iterable, opened anew for each epoch. A generator has one epoch, and then nothing.

    It cannot begin within an epoch, so a resume replays it, unless it has a `bookmark`.

    Attributes:
        bookmark: The state of an iterator that has one, as Grain's do, from before the batch that
            was last read. So a resume reads that batch again, and can check it.
        may_hold_records: Whether that state could hold some of the data. Grain's is only numbers.
    """

    length = None

    def __init__(self, name: str, iterable: Iterable[Any], rules: Rules) -> None:
        self._name, self._iterable, self.rules = name, iterable, rules
        self.generators = OwnGenerators(rules.turn, repeats=name != "train")
        self._begun: Iterator[Any] | None = None
        self.bookmark: Any = None
        self.may_hold_records = not type(iterable).__module__.startswith("grain.")

    def peek(self) -> list[Any]:
        """The first epoch goes on from here: to open another might draw another order."""
        rest = self.read(Order(), 0, 0)
        first = list(itertools.islice(rest, 2))
        self._begun = itertools.chain(first, rest)
        return first

    def read(self, order: Order, epoch: int, first: int) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        return begun or self.generators.lent_to(self._copies(lambda: iter(self._iterable)))

    def begin_from(self, states: States) -> None:
        """Gives the first pass the random generators that it had in the run's first job."""
        is_used_up = self._begun and isinstance(self._iterable, Iterator)
        if not is_used_up and self.generators.set_state(states):
            self._begun = None

    def go_to(self, bookmark: Any) -> bool:
        """Makes the next `read` go on from there, if the iterator still takes a state."""
        iterator: Any = iter(self._iterable)
        if can := hasattr(iterator, "set_state"):
            iterator.set_state(bookmark)
        self._begun = self.generators.lent_to(self._copies(lambda: iterator))
        return can

    def _copies(self, open_pass: Callable[[], Any]) -> Iterator[Any]:
        """Batches are read ahead, and an iterator may fill the same buffer or state again."""
        iterator = open_pass()

        def state() -> Any:
            return copy.deepcopy(iterator.get_state()) if hasattr(iterator, "set_state") else None

        before = state()
        for batch in iterator:
            self.bookmark, before = before, state()
            yield self.rules.map(lambda one: one.copy(), self.rules.batch(self._name, batch))
