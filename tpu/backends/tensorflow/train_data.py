"""The training data of any kind: its dataset from a given batch on, and what a resume needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from budget.runner import Checksum
from tpu.backends.tensorflow import datasets
from tpu.backends.tensorflow.replicas import Replicas
from tpu.backends.tensorflow.sharing import Shared
from tpu.backends.tensorflow.steps import trace
from tpu.data.arrays import Arrays
from tpu.data.inputs import READERS, Inputs
from tpu.data.iterables import Iterated
from tpu.data.order import Order
from tpu.data.py_dataset import PyDatasetReader
from tpu.data.stream import Stream
from tpu.keras import internals


class TrainData:
    """Hides the kind of input from all that reads it.

    Attributes:
        is_native: Whether it was given as a `tf.data.Dataset`.
        is_replayed: Whether it can only begin at its first batch.
        reopens: Whether each epoch must be opened only once training has reached it. A callback
            may change Python's data between two epochs.
        length: The batches in an epoch of data that begins at any batch, if it has epochs.
        batch_size: That of arrays.
        look_up: For arrays on the device, whose dataset gives row numbers: makes those a batch.
    """

    def __init__(self, inputs: Inputs, replicas: Replicas) -> None:
        self._inputs = inputs
        self._replicas = replicas
        self._data = data = inputs.train
        self._prepare = inputs.for_training if inputs.preprocess or inputs.class_weight else None
        self._stream: Stream | None = None
        self._shared: Shared | None = None
        if isinstance(data, READERS):
            seed = internals.global_seed()
            order = Order.shuffled(seed, replicas.agree) if inputs.shuffle else Order()
            self._stream = Stream(data, order, takes_bookmarks=False)
        self.is_native = isinstance(data, tf.data.Dataset)
        self.is_replayed = isinstance(data, tf.data.Dataset | Iterated)
        self.reopens = isinstance(data, PyDatasetReader | Iterated)
        self.length = self._stream.reader.length if self._stream else None
        self.batch_size = data.batch_size if isinstance(data, Arrays) else None
        self.look_up: Callable[[tf.Tensor], Any] | None = None
        if self.batch_size and data.fit_a_device and replicas.is_local and not inputs.preprocess:
            self.look_up = self._on_the_device(data)

    @property
    def is_a_function(self) -> bool:
        return not (self._stream or self.is_replayed)

    def dataset(self, first: int) -> tf.data.Dataset:
        """The batches from `first` on, which is 0 for data that is replayed."""
        if self._stream is None:
            return self._checked(self._data(first)) if self.is_a_function else self._given
        if self.look_up:
            return datasets.of_rows(self._data, self._stream.order, first)
        self._stream.move_to(first)
        return self._from_python

    def batch_spec(self, spec: Any) -> Any:
        """The spec of the batches, given that of a dataset's elements."""
        if self.look_up is None:
            return spec
        batch = trace(self.look_up, spec).structured_outputs
        return tf.nest.map_structure(lambda leaf: tf.TensorSpec(leaf.shape, leaf.dtype), batch)

    def setting(self, done: int, *, is_open: bool) -> dict[str, Checksum]:
        if not (self._stream and self.reopens):  # All of a list or of arrays is known.
            return {}
        if not is_open and isinstance(self._data, Iterated):
            for batch in self._data.peek()[:1]:
                self._stream.note(0, batch)
        elif not is_open:
            self._stream.look_back(done)
        return self._stream.setting(done)

    def get_state(self, done: int) -> dict[str, Any] | None:
        return self._stream.get_state(done) if self._stream else None

    def set_state(self, state: Mapping[str, Any] | None) -> None:
        if self._stream and state:
            self._stream.set_state(state)

    @property
    def caveats(self) -> list[str]:
        if self._shared:
            return self._shared.caveats()
        return self._stream.caveats if self._stream else []

    @functools.cached_property
    def _given(self) -> tf.data.Dataset:
        return self._checked(self._data)

    def _checked(self, dataset: Any) -> tf.data.Dataset:
        datasets.require_dataset("train", dataset)
        self._shared = Shared(dataset, self._inputs.validation.values())
        return datasets.prepared(dataset, self._prepare) if self._prepare else dataset

    @functools.cached_property
    def _from_python(self) -> tf.data.Dataset:
        assert self._stream
        dataset = datasets.of_passes("train", self._data, self._stream.next_pass, self._replicas)
        return datasets.prepared(dataset if self.reopens else dataset.repeat(), self._prepare)

    def _on_the_device(self, arrays: Arrays) -> Callable[[tf.Tensor], Any]:
        gathers = tf.nest.map_structure(_gather_from, arrays.take(slice(None)))
        return lambda rows: self._inputs.for_training(
            tf.nest.map_structure(lambda gather: gather(rows), gathers)
        )


def _gather_from(array: np.ndarray) -> Callable[[tf.Tensor], tf.Tensor]:
    """Copies an array to the device. A graph takes it as an argument, and does not hold it."""
    dtype = tf.as_dtype(array.dtype)
    # TensorFlow would keep int32 on the host, and copy all of it to a GPU for each XLA call.
    tensor = tf.identity(tf.constant(array, tf.int64 if dtype == tf.int32 else dtype))
    return lambda rows: tf.cast(tf.gather(tensor, rows), dtype)
