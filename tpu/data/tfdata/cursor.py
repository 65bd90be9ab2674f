"""An open `tf.data` iterator, with a place in it, and a way to close it that cannot block."""

from __future__ import annotations

import atexit
import ctypes
import sys
import threading
from typing import Any

import tensorflow as tf

from tpu.data.tfdata.blocks import Block
from tpu.data.tfdata.graph import IGNORE_EXTERNAL_STATE

# Long enough that a pipeline has usually let go of its files and caches before the next opens.
_CLOSE_SECS = 0.03
# One that is closed in mid-pass must first finish the element that it is working on.
_RELEASE_SECS = 5.0
_THREAD = "step-budget: freeing an iterator"


class Cursor:
    """A place in a stream of items. It outlives a loop's trace, so a new stage goes on from it.

    An item is a batch or a `Block`.

    Args:
        skipping: `discard` as a `tf.function`, which cursors over the same data share.

    Attributes:
        items: The iterator.
        item: The item in hand, if one has been read and is not used up.
        offset: The next batch within `item`.
        last: The item and the offset of the last batch that was taken or skipped, if it is kept.
    """

    def __init__(self, items: Any, skipping: Any = None, *, ends_a_pass: bool = True) -> None:
        self.ends_a_pass = ends_a_pass
        self.items = iter(items)
        self._skipping = skipping
        self._freeing: threading.Thread | None = None
        self._nothing = tf.experimental.Optional.empty(self.items.element_spec), tf.constant(0)
        self.item, self.offset = self._nothing
        self.last: tuple[Any, Any] | None = None

    def drop_item(self) -> None:
        self.item, self.offset = self._nothing

    def peek(self) -> Any | None:
        """The next item, which stays to be trained on, or None at the end."""
        if self.item is self._nothing[0] or not self.item.has_value():
            self.item = self.items.get_next_as_optional()
        return self.item.get_value() if self.item.has_value() else None

    def is_at_its_end(self) -> bool:
        return self.peek() is None

    def skip(self, count: int) -> int:
        """Not `Dataset.skip`: it cannot be stopped, and it may leave out a `map`'s random draws."""
        done = self._discard(count - 1) if count > 1 else 0
        if done != count - 1 or self.is_at_its_end():
            return done
        self.last = self.item, self.offset
        return done + self._discard(1)

    def _discard(self, count: int) -> int:
        self.item, over = self._skipping(self.items, self.item, self.offset + count)
        missing, self.offset = (0, over) if self.item.has_value() else (int(over), 0 * over)
        return count - missing

    def close(self) -> None:
        """Frees the iterator on another thread.

        Freeing one waits for its autotuning thread. That thread often misses its wake-up call,
        and then sleeps on for about as long as it has lived, up to a minute.
        """
        if self._freeing:
            return
        last_reference, self.items = [self.items], None
        self._freeing = threading.Thread(target=last_reference.clear, name=_THREAD, daemon=True)
        self._freeing.start()
        self._freeing.join(_CLOSE_SECS)

    def wait_for_release(self, secs: float | None = _RELEASE_SECS) -> None:
        """Waits after `close`: a half-written cache file is locked against the next iterator."""
        assert self._freeing
        self._freeing.join(secs)


def discard(items: Any, item: Any, count: tf.Tensor) -> tuple[Any, tf.Tensor]:
    """Passes `count` batches from the item's first on, and gives the item that it then stands in.

    The number is how far into that item. If there is none, it is how many batches were missing.
    """

    def size(item: Any) -> tf.Tensor:
        if not isinstance(items.element_spec, Block):
            return tf.cast(item.has_value(), tf.int32)
        return tf.cond(item.has_value(), lambda: item.get_value().filled, lambda: tf.constant(0))

    def nothing() -> Any:
        return tf.experimental.Optional.empty(items.element_spec)

    def body(item: Any, batches: tf.Tensor, left: tf.Tensor) -> tuple[Any, tf.Tensor, tf.Tensor]:
        item = tf.cond(left > batches, items.get_next_as_optional, nothing)
        return item, size(item), left - batches

    first = tf.cond(item.has_value(), lambda: item, items.get_next_as_optional)
    item, _, left = tf.while_loop(
        lambda _, batches, left: (batches > 0) & (batches <= left),
        body,
        (first, size(first), count),
    )
    return item, left


def get_state(iterator: tf.data.Iterator) -> tf.Tensor:
    """An iterator's place and buffers. It waits for the element that a thread is working on."""
    return tf.raw_ops.SerializeIterator(
        resource_handle=_handle(iterator), external_state_policy=IGNORE_EXTERNAL_STATE
    )


def set_state(iterator: tf.data.Iterator, state: tf.Tensor) -> None:
    tf.raw_ops.DeserializeIterator(resource_handle=_handle(iterator), serialized=state)


def _handle(iterator: tf.data.Iterator) -> tf.Tensor:
    return tf.nest.flatten(iterator, expand_composites=True)[0]


@atexit.register
def _outlast_freeing() -> None:
    """Keeps a thread that is still freeing an iterator from aborting the process as it exits.

    TensorFlow's destructors take the GIL. Once Python is shutting down, that ends the thread in a
    way that C++ answers with `std::terminate`. To wait for the thread could take a minute, so
    terminating is made to park it instead, as Python 3.14 does by itself.
    """
    if sys.platform == "linux" and any(one.name == _THREAD for one in threading.enumerate()):
        set_terminate = ctypes.CDLL("libstdc++.so.6")["_ZSt13set_terminatePFvvE"]
        set_terminate(ctypes.CDLL(None).pause)
