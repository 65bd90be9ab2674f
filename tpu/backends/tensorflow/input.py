"""Every kind of input as a dataset, split over the replicas if there are any.

With `AutoShardPolicy.FILE`, an epoch ends when the last worker has read its files. Until then the
others get empty batches.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from budget.timing.clock import Clock
from tpu.backends.protocols import Note
from tpu.backends.tensorflow import bridge
from tpu.backends.tensorflow.replicas import Replicas
from tpu.data.arrays import Arrays
from tpu.data.batches import Rules
from tpu.data.inputs import BATCH_SIZE, Inputs, is_a_dataset
from tpu.data.iterables import Listed
from tpu.data.order import Order
from tpu.data.source import Place
from tpu.data.stream import Reader, Stream
from tpu.data.tfdata.blocks import plain
from tpu.data.tfdata.cursor import Cursor
from tpu.data.tfdata.graph import static_batch_size
from tpu.data.tfdata.pipeline import Pipeline
from tpu.data.tfdata.reading import Reading
from tpu.data.tfdata.source import DatasetSource, require_dataset, require_finite
from tpu.task import Task

_BATCHES_AHEAD = 2


class Distributed(Reading):
    """A reading under a strategy. It takes no sample, and stacks nothing."""

    is_local = False

    def __init__(
        self, replicas: Replicas, dataset: tf.data.Dataset, clock: Clock, **options: bool
    ) -> None:
        self._replicas = replicas
        super().__init__(dataset, clock, **options)
        has_one_size = static_batch_size(dataset.element_spec) is not None
        # With `repeat`, a worker that has fewer files would go on to its next pass alone.
        self.reopens = self.reopens or replicas.shards_files(dataset)
        is_repeated = self.repeats and self.length > 0 and not replicas.shards_files(dataset)
        has_no_end = is_repeated or self.length == tf.data.INFINITE_CARDINALITY
        self.is_endless = has_one_size and has_no_end

    @functools.cached_property
    def first_pass(self) -> Any:
        """If the reading is endless, it is all there is."""
        is_repeated = self.is_endless and self.repeats
        return self._replicas.distribute(self.dataset.repeat() if is_repeated else self.dataset)

    def _cardinality(self) -> int:
        return self._replicas.length_of(self.dataset)

    def _check_the_start(self, cursor: Cursor) -> None:
        if not self.is_endless:
            super()._check_the_start(cursor)
            self._replicas.check_batch(cursor.peek())

    def _later_passes(self) -> Any:
        if self.reopens or self.is_endless:
            return self.first_pass
        return self._replicas.distribute(self.dataset.repeat())


class FromDataset(DatasetSource):
    """A dataset that the user gave, or that a function has returned."""

    look_up = None

    def __init__(
        self, dataset: Any, inputs: Inputs, replicas: Replicas, clock: Clock, **options: bool
    ) -> None:
        self._inputs, self._replicas, self._clock = inputs, replicas, clock
        self._has_moved = False
        reading = self._reading_of(dataset, may_repeat=options["is_replayed"])
        super().__init__(reading, inputs.validation.values(), **options)
        # A TPU's hosts may have generators of their own, and a worker's share of shuffled files
        # has another length in each pass.
        facts, splits = self.facts, replicas.splits_batches(reading.dataset)
        can_skip = facts.can_skip_passes and not (facts.draws and (replicas.is_tpu or not splits))
        self.facts = dataclasses.replace(
            facts,
            length=facts.length if splits else None,
            can_skip_passes=bool(replicas.agree([can_skip])[0]),
        )

    def move_to(self, place: Place) -> None:
        """To go back, a function is asked again. Its pipeline is slow to check, and is the same."""
        goes_back, self._has_moved = self._has_moved, True
        if goes_back and not self.facts.is_replayed:
            (old := self.reading).close()
            self._is_one_early = place.batches > 0 and old.is_local
            dataset = self._inputs.train(place.batches - self._is_one_early)
            self.reading, self._restored = self._reading_of(dataset, may_repeat=False), None
            self.reading.keeps_the_last = old.keeps_the_last
        super().move_to(place)

    def _reading_of(self, dataset: Any, *, may_repeat: bool) -> Reading:
        require_dataset("train", dataset)
        if prepare := _preparation(self._inputs.rules, trains=True):
            dataset = _prepared(dataset, prepare)
        return _reading(dataset, self._replicas, self._clock, may_repeat=may_repeat)


class FromPython(Stream):
    """Arrays, a `PyDataset`, a list, an iterable or a function that returns one.

    Attributes:
        look_up: For arrays on the device, whose dataset gives row numbers: makes those a batch.
    """

    def __init__(
        self, reader: Reader, order: Order, replicas: Replicas, clock: Clock, **options: bool
    ) -> None:
        super().__init__(reader, order, **options)
        self._replicas, self._clock = replicas, clock
        self._prepare = _preparation(reader.rules, trains=True)
        self.look_up: Callable[[tf.Tensor], Any] | None = None
        may_hold = replicas.is_local and not reader.rules.preprocess
        if isinstance(reader, Arrays) and reader.fit_a_device and may_hold:
            self.look_up, self.can_go_back = _on_the_device(reader, self._prepare), True

    @functools.cached_property
    def reading(self) -> Reading:
        """It looks at the first batches, so a resume must have set the loader's generators."""
        reader, replicas, clock = self.reader, self._replicas, self._clock
        if self.look_up and isinstance(reader, Arrays):
            return Reading(bridge.of_rows(reader, self.order, 0), clock, may_repeat=False)
        dataset = bridge.of_passes("train", reader, self.next_pass, replicas)
        # A callback may change other data between two epochs, so that is not read across them.
        is_fixed = isinstance(reader, Arrays | Listed)
        dataset = _prepared(dataset.repeat() if is_fixed else dataset, self._prepare)
        if reader.rules.preprocess:
            self._caveats += Pipeline.of(dataset, is_replayed=self.facts.is_replayed).caveats
        return _reading(dataset, replicas, clock, may_repeat=self.facts.repeats, reopens=True)

    def move_to(self, place: Place) -> None:
        _ = self.reading  # Its shapes are the first batches', before any epoch has reshuffled them.
        super().move_to(place)

    def begin(self, first: int) -> None:
        self.reading.is_at_the_start = not first
        if self.look_up and isinstance(self.reader, Arrays):
            self.reading.dataset = bridge.of_rows(self.reader, self.order, first)
        self.reading.begin(rewind=(lambda: None) if self.look_up else None)

    def open(self) -> Cursor | None:
        return self.reading.open()

    def close(self) -> None:
        if "reading" in vars(self):
            self.reading.close()


class ValidationData:
    """A `ValidationSet`.

    Attributes:
        batches: One pass, split over the replicas.
    """

    def __init__(self, name: str, data: Any, rules: Rules, replicas: Replicas) -> None:
        prepare = _preparation(rules, trains=False)
        if is_a_dataset(data):
            require_finite(name, data)
            self.dataset = _prepared(data, prepare) if prepare else data
        else:
            self.dataset = _prepared(_in_order(name, data, replicas), prepare)
        replicas.check_dataset(name, self.dataset)
        self.length = length if (length := replicas.length_of(self.dataset)) > 0 else None
        self.batches = replicas.distribute(self.dataset)
        self._replicas = replicas
        self._note: Note = lambda _: None
        self._last: Cursor | None = None

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """A TPU's hosts may not reach this process, so there the pipeline stands for its data."""
        if not self._replicas.is_tpu:
            return None
        return Pipeline.of(self.dataset, is_replayed=True).setting()["the pipeline"].value or "any"

    def open(self, note: Note | None) -> Cursor:
        if self._last:
            self._last.wait_for_release()
        if note and not self._replicas.is_tpu:
            self._note = note
            self._last = Cursor(self._noted)
        else:
            self._last = Cursor(self.batches)
        return self._last

    @functools.cached_property
    def _noted(self) -> Any:
        def noted(*parts: Any) -> Any:
            leaves = tf.nest.flatten(parts, expand_composites=True)
            arrays = [leaf for leaf in leaves if leaf is not None]
            tf.numpy_function(lambda *batch: self._note(list(map(np.asarray, batch))), arrays, [])
            return parts if type(self.dataset.element_spec) is tuple else parts[0]

        return self._replicas.distribute(self.dataset.map(plain(noted)))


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


def _reading(
    dataset: tf.data.Dataset, replicas: Replicas, clock: Clock, **options: bool
) -> Reading:
    replicas.check_dataset("train", dataset)
    if replicas.is_local:
        return Reading(dataset, clock, **options)
    return Distributed(replicas, dataset, clock, **options)


def _preparation(rules: Rules, *, trains: bool) -> Callable[[Any], Any] | None:
    preprocess, weigh = rules.preprocess, rules.class_weight if trains else None
    if preprocess and weigh:
        return lambda batch: weigh(preprocess(batch))
    return preprocess or weigh


def _prepared(dataset: tf.data.Dataset, prepare: Callable[[Any], Any] | None) -> tf.data.Dataset:
    """Each batch through `prepare`, in the background."""
    if prepare:
        is_tuple = isinstance(dataset.element_spec, tuple)
        dataset = dataset.map(plain(lambda *parts: prepare(parts if is_tuple else parts[0])))
    return dataset.prefetch(_BATCHES_AHEAD)


def _in_order(name: str, reader: Reader, replicas: Replicas) -> tf.data.Dataset:
    def next_pass() -> Iterator[Any]:
        return reader.read(Order(), next(epochs), 0)

    epochs = itertools.count()
    dataset = bridge.of_passes(name, reader, next_pass, replicas)
    if reader.length is None:
        return dataset
    return dataset.apply(tf.data.experimental.assert_cardinality(reader.length))


def _on_the_device(
    arrays: Arrays, prepare: Callable[[Any], Any] | None
) -> Callable[[tf.Tensor], Any]:
    def look_up(rows: tf.Tensor) -> Any:
        batch = tf.nest.map_structure(lambda gather: gather(rows), gathers)
        return prepare(batch) if prepare else batch

    gathers = tf.nest.map_structure(_gather_from, arrays.whole(_type_for), *arrays.peek())
    return look_up


def _type_for(array: np.ndarray) -> np.dtype:
    """TensorFlow would keep int32 on the host, and copy all of it to a GPU for each XLA call."""
    is_widened = array.dtype == np.int32 and tf.config.list_logical_devices("GPU")
    return np.dtype(np.int64) if is_widened else array.dtype


def _gather_from(array: np.ndarray, first: np.ndarray) -> Callable[[tf.Tensor], tf.Tensor]:
    """Hands an array over to the device. A graph takes it as an argument, and does not hold it."""
    # `tf.constant` makes a copy of its own of a NumPy array, but not of what only gives one.
    tensor = tf.identity(tf.constant(types.SimpleNamespace(__array__=lambda *_, **__: array)))
    return lambda rows: tf.cast(tf.gather(tensor, rows), first.dtype)
