"""Batches from Python as a dataset.

`Dataset.from_generator` would do, but it has glibc hand freed memory back at once for the rest of
the process, which every later step on a CPU pays for.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from budget.errors import UsageError
from tpu.backends.tensorflow.replicas import Replicas
from tpu.data.arrays import Arrays
from tpu.data.batches import holds_text
from tpu.data.inputs import empty_dataset
from tpu.data.order import Order
from tpu.data.stream import Reader
from tpu.data.tfdata.blocks import plain

# Python hands over whole epochs of row numbers, about this many, so that it is seldom called.
_ROWS_AT_ONCE = 1 << 15
_MAX_EPOCHS_AT_ONCE = 64


def of_passes(
    name: str,
    reader: Reader,
    next_pass: Callable[[], Iterator[Any]],
    replicas: Replicas,
) -> tf.data.Dataset:
    """A dataset that calls `next_pass` each time that it is opened."""
    if replicas.is_remote:
        raise UsageError(
            f"{name}: the TPU's hosts cannot read this process's memory. Expected a "
            "tf.data.Dataset, or run on the TPU's own machine with tpu='local'."
        )
    if not (batches := reader.peek()):
        raise empty_dataset(name)
    is_even = replicas.is_tpu  # It needs one size, and TensorFlow refuses a batch of another.
    if isinstance(reader, Arrays):
        is_even = len(set(reader.sizes)) == 1
        if replicas.is_tpu and not is_even:
            raise UsageError(
                f"{name}: a TPU needs batches of one size, so expected a multiple of "
                f"{reader.batch_size} examples, got {reader.examples:,}."
            )
    try:
        spec = tf.nest.map_structure(functools.partial(_spec, is_even), *batches)
    except (TypeError, ValueError):
        shapes = [tf.nest.map_structure(np.shape, batch) for batch in batches[:2]]
        raise UsageError(
            f"{name}: expected the same parts in every batch, got shapes such as {shapes}."
        ) from None
    return _dataset(next_pass, spec)


def _spec(is_even: bool, *arrays: np.ndarray) -> tf.TensorSpec:
    """What these arrays have in common."""
    dims = zip(*(array.shape for array in arrays), strict=True)
    size, *shape = (sizes[0] if len(set(sizes)) == 1 else None for sizes in dims)
    dtype = tf.string if holds_text(arrays[0]) else np.result_type(*{one.dtype for one in arrays})
    return tf.TensorSpec([size if is_even else None, *shape], dtype)


def of_rows(arrays: Arrays, order: Order, first: int) -> tf.data.Dataset:
    """The row numbers of each batch, from batch `first` on and without end."""
    epoch, index = divmod(first, arrays.length)
    epochs = min(max(1, _ROWS_AT_ONCE // arrays.examples), _MAX_EPOCHS_AT_ONCE)

    def rows(chunk: np.int64) -> np.ndarray:
        start = epoch + int(chunk) * epochs
        return np.concatenate(
            [
                arrays.rows(order, one, index if one == epoch else 0)
                for one in range(start, start + epochs)
            ]
        ).astype(np.int32)

    def chunk(number: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.numpy_function(rows, [number], tf.int32, stateful=False), [None])

    chunks = tf.data.Dataset.counter().map(plain(chunk)).prefetch(1)
    options = tf.data.Options()
    options.autotune.enabled = False  # It times each element, which is most of the work here.
    return chunks.rebatch(np.roll(arrays.sizes, -index), drop_remainder=True).with_options(options)


def _dataset(next_pass: Callable[[], Iterator[Any]], spec: Any) -> tf.data.Dataset:
    """A pass that is still open ends when the next one begins."""
    specs = tf.nest.flatten(spec)
    numbers = itertools.count()
    open_passes: dict[int, Iterator[Any]] = {}

    def begin() -> np.int64:
        open_passes.clear()
        open_passes[number := next(numbers)] = next_pass()
        return np.int64(number)

    def read(number: np.ndarray) -> list[Any]:
        batch = next(open_passes.get(int(number), iter(())), None)
        if batch is None:
            return [False, *(np.zeros(0, one.dtype.as_numpy_dtype) for one in specs)]
        return [True, *_flattened(batch, spec)]

    def packed(_: tf.Tensor, *leaves: tf.Tensor) -> Any:
        shaped = map(tf.ensure_shape, leaves, (one.shape for one in specs))
        return tf.nest.pack_sequence_as(spec, list(shaped))

    dtypes = [tf.bool, *(one.dtype for one in specs)]
    return (
        tf.data.Dataset.range(1)
        .map(plain(lambda _: tf.numpy_function(begin, [], tf.int64)))
        .flat_map(plain(lambda number: tf.data.Dataset.from_tensors(number).repeat()))
        .map(plain(lambda number: tuple(tf.numpy_function(read, [number], dtypes))))
        .take_while(plain(lambda is_a_batch, *_: tf.reshape(is_a_batch, [])))
        .map(plain(packed))
    )


def _flattened(batch: Any, spec: Any) -> list[np.ndarray]:
    def converted(one: tf.TensorSpec, array: np.ndarray) -> np.ndarray:
        one.shape.assert_is_compatible_with(array.shape)
        return array.astype(one.dtype.as_numpy_dtype, casting="same_kind", copy=False)

    try:
        return list(tf.nest.flatten(tf.nest.map_structure(converted, spec, batch)))
    except (TypeError, ValueError):
        got = tf.nest.map_structure(lambda array: f"{array.dtype} {array.shape}", batch)
        raise UsageError(
            f"Of the input, expected every batch to be like the first two, {spec}, got {got}. A "
            "size that varies must already differ between those two."
        ) from None
