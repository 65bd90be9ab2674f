"""The two sources of batches: row numbers for arrays on the device, and a thread that reads."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from budget.errors import UsageError
from tpu.data.arrays import Arrays
from tpu.data.batches import holds_text
from tpu.data.order import Order

MAX_BLOCK_LENGTH = 256
# Row numbers are quick to make and never bad, so a call may take more of them.
MAX_ROW_BLOCK_LENGTH = 2048
_MAX_BLOCK_BYTES = 1 << 20
_BLOCKS_AHEAD = 2
_POLL_SECS = 0.02


def shape_of(batch: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(batch)
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)


def block_length(batch: Any, most: int = MAX_BLOCK_LENGTH) -> int:
    return length_for(sum(leaf.nbytes for leaf in jax.tree.leaves(batch)), most)


def length_for(batch_bytes: int, most: int = MAX_BLOCK_LENGTH) -> int:
    return min(max(1, _MAX_BLOCK_BYTES // max(1, batch_bytes)), most)


def part_of(nest: Any, index: int | slice | None) -> Any:
    """Of a block, one batch or some. With None, a batch as a block."""
    return jax.tree.map(lambda leaf: leaf[index, ...], nest)


def length_of(block: Any) -> int:
    return len(jax.tree.leaves(block)[0])


def for_the_device(name: str, batch: Any) -> Any:
    """A copy, in the types that JAX computes in. The input may fill its buffer again."""

    def converted(leaf: Any) -> np.ndarray:
        if holds_text(array := np.asarray(leaf)):
            raise UsageError(f"{name}: JAX takes only numbers, got text. Turn it into tokens.")
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), order="C")

    return jax.tree.map(converted, batch)


class Rows:
    """The row numbers of each batch, from batch `first` on and without end."""

    is_ready = True
    is_over = False
    bookmark = None

    def __init__(self, arrays: Arrays, order: Order, first: int) -> None:
        self._arrays, self._order = arrays, order
        self._epoch, index = divmod(first, arrays.length)
        self._rows = arrays.rows(order, self._epoch, index).astype(np.int32)

    def head(self, stop: threading.Event | None = None) -> np.ndarray:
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

    def close(self, wait_secs: float = 0.0) -> None:
        pass


class _Item(NamedTuple):
    block: Any
    length: int
    shape: Hashable
    bookmark: Any


class Ahead:
    """One pass, which a thread reads ahead. So input that hangs never holds a step's state.

    Args:
        open_pass: Called on that thread. It gives blocks of batches, of any length.
        bookmark: The same, after each block.
        fills_blocks: Whether `take` waits for all that it may take, and so gives each process
            the same.

    Attributes:
        bookmark: That of the last batch taken.
    """

    def __init__(
        self,
        open_pass: Callable[[], Iterator[Any]],
        bookmark: Callable[[], Any] = lambda: None,
        *,
        fills_blocks: bool = False,
    ) -> None:
        self.bookmark: Any = None
        self._fills_blocks = fills_blocks
        self._items = collections.deque[_Item]()
        self._held = 0
        self._changed = threading.Condition()
        self._has_ended = self._is_closed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._read, args=(open_pass, bookmark), name="input", daemon=True
        )
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        return bool(self._items)

    @property
    def is_over(self) -> bool:
        return self._has_ended and not (self._items or self._error)

    def head(self, stop: threading.Event) -> Any:
        """Raises what the input raised, once the batches before it are taken."""
        with self._changed:
            while not (self._items or self._has_ended or stop.is_set()):
                self._changed.wait(_POLL_SECS)
            if self._error and not self._items:
                raise self._error
            return part_of(self._items[0].block, 0) if self._items else None

    def take(self, most: int) -> Any:
        with self._changed:
            taken = [self._pop(most)]
            while most := most - taken[-1].length:
                while self._fills_blocks and not (self._items or self._has_ended):
                    self._changed.notify_all()
                    self._changed.wait()
                if not (self._items and self._items[0].shape == taken[0].shape):
                    break
                taken.append(self._pop(most))
            self._changed.notify_all()
        self.bookmark = taken[-1].bookmark
        return jax.tree.map(_joined, *(item.block for item in taken))

    def _pop(self, most: int) -> _Item:
        item = self._items.popleft()
        if (rest := item.length - most) > 0:
            head, tail = (part_of(item.block, one) for one in (slice(most), slice(most, None)))
            self._items.appendleft(item._replace(block=tail, length=rest))
            item = item._replace(block=head, length=most)
        self._held -= item.length
        return item

    def close(self, wait_secs: float = 0.0) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(wait_secs)

    def _read(self, open_pass: Callable[[], Iterator[Any]], bookmark: Callable[[], Any]) -> None:
        try:
            for block in open_pass():
                batch = part_of(block, 0)
                item = _Item(block, length_of(block), shape_of(batch), bookmark())
                room = _BLOCKS_AHEAD * block_length(batch)
                with self._changed:
                    self._items.append(item)
                    self._held += item.length
                    self._changed.notify_all()
                    while self._held >= room and not self._is_closed:
                        self._changed.wait()
                    if self._is_closed:
                        break
        except BaseException as error:
            self._error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()


def _joined(*arrays: np.ndarray) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
