"""Examples in arrays, and the batches that an epoch cuts them into."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from budget.errors import UsageError
from tpu.data import batches, checksums
from tpu.data.order import Order

# Arrays up to this size, all together, are copied to the device. Larger ones are read in place.
MAX_DEVICE_BYTES = 512 << 20
# On a CPU, both frameworks use memory in place if it begins at a multiple of this.
_ALIGNMENT = 64
_CHUNK_BYTES = 4 << 20


class Arrays:
    """A nest of arrays with a row for each example.

    Attributes:
        examples: How many rows each array has.
        length: The batches in an epoch. The last may be short.
    """

    def __init__(self, name: str, nest: Any, batch_size: int, rules: batches.Rules) -> None:
        """`nest` is as `rules.examples` gives it."""
        self._name, self._nest, self.rules = name, nest, rules
        self._arrays: list[np.ndarray] = rules.leaves(nest)
        rows = [len(array) for array in self._arrays]
        if len(set(rows)) != 1 or not rows[0]:
            raise UsageError(
                f"{name}: expected the same number of examples in each array, and at least one, "
                f"got {rows}."
            )
        self.examples = rows[0]
        self.batch_size = batch_size
        self.length = math.ceil(self.examples / batch_size)

    def split(self, share: float) -> tuple[Arrays, Arrays]:
        """The first examples, and the last `share` of them."""
        cut = math.floor(self.examples * (1.0 - share))
        if not 0 < cut < self.examples:
            raise UsageError(
                f"validation_split: {share} of {self.examples:,} examples leaves one side empty."
            )

        def part(name: str, rows: slice) -> Arrays:
            nest = self.rules.map(lambda array: array[rows], self._nest)
            return Arrays(name, nest, self.batch_size, self.rules)

        return part(self._name, slice(cut)), part("validation", slice(cut, None))

    @property
    def sizes(self) -> np.ndarray:
        """The examples in each batch of an epoch."""
        return np.minimum(self.batch_size, np.arange(self.examples, 0, -self.batch_size))

    @property
    def fit_a_device(self) -> bool:
        return self.are_small and not any(map(batches.holds_text, self._arrays))

    @functools.cached_property
    def checksum(self) -> str:
        return f"{checksums.of_arrays(self._arrays):08x}"

    def take(self, rows: np.ndarray | slice) -> Any:
        return self.rules.map(lambda array: self.rules.cast(np.asarray(array[rows])), self._nest)

    def whole(self, type_for: Callable[[np.ndarray], np.dtype]) -> Any:
        """One copy of all the examples, in the types that a back end wants for some of them."""

        def copy(array: np.ndarray) -> np.ndarray:
            def take(first: int, count: int) -> np.ndarray:
                return self.rules.cast(np.asarray(array[first : first + count]))

            dtype = type_for(take(0, 1))
            size = math.prod(array.shape) * dtype.itemsize
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            made = np.ndarray(array.shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
            count = max(1, _CHUNK_BYTES * len(array) // max(1, size))
            for first in range(0, len(array), count):
                made[first : first + count] = take(first, count)
            return made

        return self.rules.map(copy, self._nest)

    def rows(self, order: Order, epoch: int, first: int) -> np.ndarray:
        """An epoch's examples in order, from its batch `first` on."""
        return order.of(epoch, self.examples)[first * self.batch_size :]

    def peek(self) -> list[Any]:
        return [self.take(slice(self.batch_size))]

    def read(self, order: Order, epoch: int, first: int) -> Iterator[Any]:
        rows = self.rows(order, epoch, first)
        for start in range(0, len(rows), self.batch_size):
            yield self.take(rows[start : start + self.batch_size])

    @property
    def are_small(self) -> bool:
        return sum(array.nbytes for array in self._arrays) <= MAX_DEVICE_BYTES
