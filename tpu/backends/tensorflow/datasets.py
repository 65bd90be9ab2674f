"""Every kind of input as a `tf.data.Dataset`."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from budget.errors import UsageError
from tpu.backends.tensorflow import bridge
from tpu.backends.tensorflow.bridge import plain
from tpu.backends.tensorflow.replicas import Replicas
from tpu.data.arrays import Arrays
from tpu.data.batches import holds_text
from tpu.data.checksums import PassSums
from tpu.data.inputs import BATCH_SIZE, READERS, Inputs, empty_dataset, label
from tpu.data.order import Order
from tpu.data.stream import Reader
from tpu.task import Task

# Python hands over whole epochs of row numbers, about this many, so that it is seldom called.
_ROWS_AT_ONCE = 1 << 15
_MAX_EPOCHS_AT_ONCE = 64
_BATCHES_AHEAD = 2


def of_passes(
    name: str, reader: Reader, next_pass: Callable[[], Iterator[Any]], replicas: Replicas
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
    return bridge.dataset(next_pass, spec)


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


def prepared(dataset: tf.data.Dataset, prepare: Callable[[Any], Any] | None) -> tf.data.Dataset:
    """Each batch through `prepare`, in the background."""
    if prepare:
        is_tuple = isinstance(dataset.element_spec, tuple)
        dataset = dataset.map(plain(lambda *parts: prepare(parts if is_tuple else parts[0])))
    return dataset.prefetch(_BATCHES_AHEAD)


def for_validation(
    inputs: Inputs, replicas: Replicas
) -> Iterator[tuple[str, tf.data.Dataset, PassSums | None]]:
    """Each validation set, with its name and, unless it is arrays, the sums that identify it."""
    prepare = inputs.for_validation if inputs.preprocess else None
    for name, data in inputs.validation.items():
        sums = None if isinstance(data, Arrays) else PassSums(label(name))
        if isinstance(data, READERS):
            yield name, prepared(_in_order(label(name), data, replicas), prepare), sums
        else:
            require_dataset(label(name), data)
            yield name, prepared(data, prepare) if prepare else data, sums


def added_up(dataset: tf.data.Dataset, sums: PassSums) -> tf.data.Dataset:
    """The same batches. Each adds a number that is the same for its examples, however batched."""

    def total(marks: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.bitcast(marks, tf.int64))

    def add(*parts: Any) -> Any:
        leaves = [one for one in tf.nest.flatten(parts, expand_composites=True) if one is not None]
        marks = [tf.fingerprint(leaf if leaf.shape.rank else leaf[None]) for leaf in leaves]
        rows = tf.stack([tf.shape(one)[0] for one in marks])
        number = tf.cond(
            tf.reduce_all(rows == rows[0]),
            lambda: total(tf.fingerprint(tf.concat(marks, axis=1))),
            lambda: total(tf.concat(marks, axis=0)),
        )
        tf.numpy_function(sums.add, [number], [])
        is_unpacked = type(dataset.element_spec) is tuple
        return parts if is_unpacked else parts[0]

    return dataset.map(plain(add))


def without_ragged_arrays(task: Task) -> Task:
    """Only a dataset can carry them, so arrays among which one is ragged become that."""

    def is_ragged(data: Any) -> bool:
        leaves = tf.nest.flatten(data) if isinstance(data, tuple) else ()
        return any(isinstance(leaf, tf.RaggedTensor) for leaf in leaves)

    def batched(examples: tf.data.Dataset) -> tf.data.Dataset:
        return examples.batch(task.batch_size or BATCH_SIZE)

    if not is_ragged(task.train):
        return task
    train, validation = tf.data.Dataset.from_tensor_slices(task.train), task.validation
    if task.validation_split and validation is None:
        cut = int(len(train) * (1 - task.validation_split))
        train, validation = train.take(cut), batched(train.skip(cut))
    elif isinstance(validation, tuple):
        validation = batched(tf.data.Dataset.from_tensor_slices(validation))
    train = batched(train if task.shuffle is False else train.shuffle(len(train), seed=0))
    unset: dict[str, Any] = dict.fromkeys(["batch_size", "shuffle", "validation_split"])
    return dataclasses.replace(task, train=train, validation=validation, **unset)


def _in_order(name: str, reader: Reader, replicas: Replicas) -> tf.data.Dataset:
    epochs = itertools.count()
    dataset = of_passes(name, reader, lambda: reader.read(Order(), next(epochs), 0), replicas)
    if reader.length is None:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(reader.length))


def require_dataset(name: str, dataset: object) -> None:
    if not isinstance(dataset, tf.data.Dataset):
        raise UsageError(
            f"{name}: expected a batched tf.data.Dataset, got {type(dataset).__name__}."
        )
    if dataset.cardinality() == 0:
        raise empty_dataset(name)
    specs = [
        spec for spec in tf.nest.flatten(dataset.element_spec) if isinstance(spec, tf.TensorSpec)
    ]
    leading = {spec.shape[0] for spec in specs if spec.shape.rank}
    if any(spec.shape.rank == 0 for spec in specs) and None not in leading and len(specs) <= 2:
        raise UsageError(
            f"{name}: expected batches, got single examples with shapes "
            f"{[str(spec.shape) for spec in specs]}. Call .batch(32) on the dataset."
        )
