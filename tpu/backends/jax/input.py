"""Batches from Python: row numbers for arrays on the device, or a thread that reads ahead."""

from __future__ import annotations

import abc
import collections
import functools
import itertools
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from budget.errors import UsageError
from tpu.backends.jax.devices import Devices
from tpu.backends.protocols import Note, ValidationSet
from tpu.data.arrays import Arrays
from tpu.data.batches import Rules, holds_text
from tpu.data.order import Order
from tpu.data.source import Cursor
from tpu.data.stream import Reader, Stream

MAX_BLOCK_LENGTH = 256
# Row numbers are quick to make and never bad, so a call may take more of them.
MAX_ROW_BLOCK_LENGTH = 2048
_MAX_BLOCK_BYTES = 1 << 20
_BLOCKS_AHEAD = 2
POLL_SECS = 0.02
# A thread that is inside TensorFlow when the interpreter ends would abort the process.
RELEASE_SECS = 0.2


def shape_of(batch: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(batch)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)


def block_length(batch: Any, most: int = MAX_BLOCK_LENGTH) -> int:
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
    return min(max(1, _MAX_BLOCK_BYTES // max(1, size)), most)


def length_of(block: Any) -> int:
    return len(jax.tree.leaves(block)[0])


def for_the_device(name: str, batch: Any) -> Any:
    """A copy, in the types that JAX computes in. The input may fill its buffer again."""

    def converted(leaf: Any) -> np.ndarray:
        array = np.asarray(leaf)
        return array.astype(_type_for(name, array), order="C")

    return jax.tree.map(converted, batch)


def _type_for(name: str, array: np.ndarray) -> np.dtype:
    if holds_text(array):
        raise UsageError(f"{name}: JAX takes only numbers, got text. Turn it into tokens.")
    return jax.dtypes.canonicalize_dtype(array.dtype)


def prepared(name: str, rules: Rules, batch: Any) -> Any:
    """Through the model's preprocessor, if it has one. Class weights are added on the device."""
    return for_the_device(name, rules.preprocess(batch) if rules.preprocess else batch)


class Batches(Cursor):
    """A `Cursor` over nests of NumPy arrays. Input that hangs never holds up the one who waits.

    Args:
        stop: Ends a wait.

    Attributes:
        is_ready: Whether `head` has a batch to give at once.
        is_over: Whether it has none left.
    """

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop

    @property
    def is_ready(self) -> bool:
        return True

    @property
    def is_over(self) -> bool:
        return False

    @abc.abstractmethod
    def head(self) -> Any:
        """The next batch, or what the input raised there. None at the end, or if it is stopped."""

    @abc.abstractmethod
    def take(self, most: int) -> Any:
        """That batch and some that follow, all of one shape, stacked."""

    def skip(self, count: int) -> int:
        done = 0
        while done < count and not self.is_over:
            if self.head() is not None:
                done += length_of(self.take(min(count - done, MAX_BLOCK_LENGTH)))
        return done

    def is_at_its_end(self) -> bool:
        return self.head() is None and self.is_over

    def close(self) -> None:
        pass


class Repeated(Batches):
    """One batch, again and again."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def head(self) -> Any:
        return self._batch

    def take(self, most: int) -> Any:
        return jax.tree.map(lambda one: np.repeat(one[None], most, axis=0), self._batch)


class Rows(Batches):
    """The row numbers of each batch, from batch `first` on and without end."""

    def __init__(self, arrays: Arrays, order: Order, first: int) -> None:
        self._arrays, self._order = arrays, order
        self._epoch, index = divmod(first, arrays.length)
        self._rows = arrays.rows(order, self._epoch, index).astype(np.int32)

    def head(self) -> np.ndarray:
        if not len(self._rows):
            self._epoch += 1
            self._rows = self._arrays.rows(self._order, self._epoch, 0).astype(np.int32)
        return self._rows[: self._arrays.batch_size]

    def take(self, most: int) -> np.ndarray:
        size, parts = len(self.head()), []
        while most and len(self.head()) == size:
            count = min(most, len(self._rows) // size)
            parts.append(self._rows[: count * size].reshape(count, size))
            self._rows, most = self._rows[count * size :], most - count
        return np.concatenate(parts)


class Ahead(Batches):
    """One pass, which a thread reads ahead.

    Args:
        fills_blocks: Whether `take` waits for all that it may take, and so gives each process
            the same.
    """

    def __init__(
        self, batches: Iterator[Any], stop: threading.Event, *, fills_blocks: bool = False
    ) -> None:
        super().__init__(stop)
        self._fills_blocks = fills_blocks
        self._items = collections.deque[tuple[Any, Hashable]]()
        self._changed = threading.Condition()
        self._has_ended = self._is_closed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._read, args=[batches], name="input", daemon=True
        )
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        return bool(self._items)

    @property
    def is_over(self) -> bool:
        return self._has_ended and not (self._items or self._error)

    def head(self) -> Any:
        with self._changed:
            while not (self._items or self._has_ended or self._stop.is_set()):
                self._changed.wait(POLL_SECS)
            if self._error and not self._items:
                raise self._error
            return self._items[0][0] if self._items else None

    def take(self, most: int) -> Any:
        with self._changed:
            taken, shape = list[Any](), self._items[0][1]
            while len(taken) < most:
                while self._fills_blocks and not (self._items or self._has_ended):
                    self._changed.notify_all()
                    self._changed.wait()
                if not (self._items and self._items[0][1] == shape):
                    break
                taken.append(self._items.popleft()[0])
            self._changed.notify_all()
        return jax.tree.map(_stacked, *taken)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(RELEASE_SECS)

    def _read(self, batches: Iterator[Any]) -> None:
        try:
            for batch in batches:
                item, room = (batch, shape_of(batch)), _BLOCKS_AHEAD * block_length(batch)
                with self._changed:
                    self._items.append(item)
                    self._changed.notify_all()
                    while len(self._items) >= room and not self._is_closed:
                        self._changed.wait()
                    if self._is_closed:
                        break
        except BaseException as error:
            self._error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()


class FromPython(Stream):
    """Arrays, a `PyDataset`, a list, an iterable or a function.

    Attributes:
        arrays: The examples on the device, if they fit. The batches are then row numbers.
    """

    def __init__(
        self, reader: Reader, order: Order, devices: Devices, stop: threading.Event, **options: bool
    ) -> None:
        super().__init__(reader, order, **options)
        self._devices, self._stop = devices, stop
        self.arrays: Any = None
        if isinstance(reader, Arrays) and reader.fit_a_device and not reader.rules.preprocess:
            held = reader.whole(functools.partial(_type_for, "train"))
            self.arrays = jax.tree.map(lambda one: devices.put(one, devices.replicated), held)
            self.can_go_back = True

    @property
    def example(self) -> Any:
        if self.arrays is not None and isinstance(self.reader, Arrays):
            return Rows(self.reader, Order(), 0).head()
        return prepared("train", self.reader.rules, self.any_batch())

    def open(self) -> Batches:
        if self.arrays is not None and isinstance(self.reader, Arrays):
            return Rows(self.reader, self.order, self._next)
        batches = (prepared("train", self.reader.rules, batch) for batch in self.next_pass())
        return Ahead(batches, self._stop, fills_blocks=self._devices.many_workers)


class ValidationData(ValidationSet):
    def __init__(self, name: str, reader: Reader, length: int | None, stop: threading.Event):
        self.name, self.reader, self.length, self._stop = name, reader, length, stop
        self._epochs = itertools.count()

    def read(self, first: int = 0, note: Note | None = None) -> Iterator[Any]:
        for given in self.reader.read(Order(), next(self._epochs), first):
            batch = prepared(self.name, self.reader.rules, given)
            if note:
                note(self.reader.rules.leaves(batch))
            yield batch

    def open(self, note: Note | None) -> Batches:
        return Ahead(self.read(0, note), self._stop)


def _stacked(*arrays: np.ndarray) -> np.ndarray:
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)
