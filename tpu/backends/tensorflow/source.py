"""The training batches, in order, from the start of any pass on.

To look at the first batches must not change what training gets. Where a pipeline has no state but
its generators, those are set back afterwards. Any other pipeline is opened once, and the batches
that were read early are held and trained on first.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from budget.timing.clock import Clock
from tpu.backends.tensorflow.cursor import Cursor
from tpu.backends.tensorflow.pipeline import Pipeline, runs_python
from tpu.backends.tensorflow.replicas import Replicas, static_batch_size
from tpu.backends.tensorflow.train_data import TrainData
from tpu.data import checksums

# The sample is as many batches as fit all three limits, and at least one.
_SAMPLE_BATCHES = 16
_SAMPLE_BYTES = 16 << 20
_SAMPLE_SECS = 0.2
_ENDLESS = tf.data.INFINITE_CARDINALITY


@dataclasses.dataclass(frozen=True)
class Sample:
    """The next few batches, and how long each took to come."""

    batches: list[Any]
    secs_per_batch: float


@dataclasses.dataclass(frozen=True)
class Segment:
    """A stretch of batches: a dataset, or an iterator that is already open.

    Attributes:
        ends_a_pass: Whether its end is that of the first pass.
        recurs: Whether it is opened again each time that it ends.
    """

    batches: Any
    ends_a_pass: bool = False
    recurs: bool = False


class Source:
    """Hands out the training data as segments: held batches, the pass in hand, all later passes.

    Attributes:
        steps_per_epoch: As given, or the dataset's length if that is known.
        has_epochs: False for endless data with no `steps_per_epoch`.
        is_replayed: False for data that starts at any batch by itself.
        repeats: Whether the dataset is one pass, which others follow.
        first_mark: A checksum of the first batch, for a pipeline that `hides_its_data`.
    """

    def __init__(
        self, data: TrainData, steps_per_epoch: int | None, replicas: Replicas, clock: Clock
    ) -> None:
        self.data = data
        self._clock = clock
        self._replicas = replicas
        self._held: list[Any] = []
        self._pass: Cursor | None = None
        self._draws: list[int] = []
        self.first_step = 0
        self.first_mark: str | None = None
        self.is_replayed = data.is_replayed
        length = replicas.length_of(self.dataset) if self.is_replayed else _ENDLESS
        self.repeats = length != _ENDLESS or bool(data.reopens and data.length)
        self._length = length if length > 0 else data.length
        self.steps_per_epoch = steps_per_epoch or self._length
        self._learns_the_epoch = self.repeats and self.steps_per_epoch is None
        self.has_epochs = bool(self.steps_per_epoch) or self.repeats

    @functools.cached_property
    def dataset(self) -> tf.data.Dataset:
        """A function is asked for it once, at `first_step`."""
        dataset = self.data.dataset(self.first_step)
        self._replicas.check_dataset("train", dataset)
        return dataset

    @functools.cached_property
    def is_one_endless_stream(self) -> bool:
        """Whether replicas can take batches without asking if there is one, as TPUs should."""
        if self._replicas.is_local or static_batch_size(self.dataset.element_spec) is None:
            return False
        if self.repeats and self._replicas.shards_files(self.dataset):
            return False
        length = self._replicas.length_of(self.dataset)
        return length == _ENDLESS or (self.repeats and length > 0)

    @functools.cached_property
    def first_pass(self) -> Any:
        """One pass, split over the replicas. For one endless stream, it is all there is."""
        endless = self.is_one_endless_stream and self.repeats
        return self._replicas.distribute(self.dataset.repeat() if endless else self.dataset)

    @property
    def spec(self) -> Any:
        """The spec of an element, which `data.look_up` may have to make a batch of."""
        return self.first_pass.element_spec

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        found = Pipeline.of(self.dataset, is_replayed=self.is_replayed)
        return dataclasses.replace(found, batch_size=self.data.batch_size or found.batch_size)

    @property
    def takes_bookmarks(self) -> bool:
        """Whether an iterator's state can be stored. A distributed one's cannot."""
        return self._replicas.is_local and self.pipeline.is_storable

    @functools.cached_property
    def hides_its_data(self) -> bool:
        """Whether Python makes the batches, so that only a look at one can show a change."""
        is_hidden = self.data.is_native and runs_python(self.dataset)
        return is_hidden and self._replicas.is_local and not self.pipeline.caveats

    @functools.cached_property
    def can_skip_passes(self) -> bool:
        # A TPU's hosts may have generators of their own, and a worker's share of shuffled files
        # has another length in each pass.
        out_of_reach = self._replicas.is_tpu or not self._replicas.splits_batches(self.dataset)
        can = self.pipeline.is_skippable and not (self.pipeline.generators and out_of_reach)
        return bool(self._replicas.agree([can])[0])

    @property
    def pass_length(self) -> int | None:
        """The steps in a pass, if that is known without reading one."""
        return self._length if self._replicas.splits_batches(self.dataset) else None

    @property
    def learned_epoch(self) -> int | None:
        """The same, if it had to be learned and has been."""
        return self.steps_per_epoch if self._learns_the_epoch else None

    def learn_the_epoch(self, length: int | None) -> bool:
        """Takes a pass's length for an epoch's, if none was given. Returns whether that is news."""
        is_news = self._learns_the_epoch and (length is None or length != self.steps_per_epoch)
        if is_news:
            self.steps_per_epoch = length
        return is_news

    def forget_the_epoch(self) -> None:
        if self._learns_the_epoch:
            self.steps_per_epoch = None

    def begin(self, draws: list[int], first: int) -> None:
        """Makes the first pass the one that follows so many draws of each generator.

        Args:
            first: The batch to begin at, for data that is not replayed.
        """
        self._draws, self._held = draws, []
        if not self.data.is_a_function and (dataset := self.data.dataset(first)) != self.dataset:
            self.dataset = dataset
            vars(self).pop("first_pass", None)
        self.rewind()

    def rewind(self) -> None:
        for generator, draws in zip(self.pipeline.generators, self._draws, strict=True):
            generator.draws = draws

    def close(self) -> Cursor | None:
        """Closes the pass that a sample left open, and returns it."""
        cursor, self._pass = self._pass, None
        if cursor:
            cursor.close()
        return cursor

    def sample(self, most: int = _SAMPLE_BATCHES) -> Sample:
        """Looks at the first few batches. Only before training, and without replicas."""
        self._pass = cursor = Cursor(self.first_pass)
        sample = self._read_ahead(cursor, most)
        if self.hides_its_data and sample.batches:
            leaves = tf.nest.flatten(sample.batches[0], expand_composites=True)
            arrays = (np.atleast_1d(leaf.numpy()) for leaf in leaves if leaf is not None)
            self.first_mark = f"{checksums.of_arrays(arrays):x}"
        if self.takes_bookmarks or self.data.look_up:
            self.close()
            if self.pipeline.generators:  # Until it is freed, it may draw from them.
                cursor.wait_for_release(None)
            self.rewind()
        else:
            self._held = sample.batches
        return sample

    def _read_ahead(self, cursor: Cursor, most: int) -> Sample:
        batches: list[Any] = []
        held_bytes, began = 0, self._clock.now()
        while not batches or (
            len(batches) < most
            and held_bytes * (1 + 1 / len(batches)) <= _SAMPLE_BYTES
            and self._clock.now() - began < _SAMPLE_SECS
        ):
            batch = cursor.items.get_next_as_optional()
            if not batch.has_value():
                break
            batches.append(batch.get_value())
            held_bytes += batch_bytes(batches[-1])
            if len(batches) == 1:  # The first batch also filled the shuffle buffer.
                first_secs, began = self._clock.now() - began, self._clock.now()
        if not batches:
            return Sample([], 0.0)
        later = len(batches) - 1
        return Sample(batches, (self._clock.now() - began) / later if later else first_secs)

    def dataset_of(self, batches: list[Any]) -> tf.data.Dataset:
        """Held batches as a dataset with the spec of the real one, so that nothing is retraced."""
        spec = self.dataset.element_spec
        parts = [
            tf.data.experimental.from_variant(
                tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(batch)), spec
            )
            for batch in batches
        ]
        return functools.reduce(tf.data.Dataset.concatenate, parts)

    def take_segments(self) -> Iterator[Segment]:
        """The stream, in order. What a sample has left is handed over once."""
        held, self._held = self._held, []
        if held:
            yield Segment(self.dataset_of(held))
        yield Segment(self._pass.items if self._pass else self.first_pass, ends_a_pass=True)
        if not self.repeats or self.is_one_endless_stream:
            return
        if self.data.reopens or self._replicas.shards_files(self.dataset):
            # With `repeat`, a worker that has less would go on to its next pass alone.
            yield Segment(self.first_pass, recurs=True)
        else:
            yield Segment(self._replicas.distribute(self.dataset.repeat()))


def batch_bytes(batch: Any) -> int:
    leaves = tf.nest.flatten(batch, expand_composites=True)
    return sum(leaf.shape.num_elements() * leaf.dtype.size for leaf in leaves if leaf is not None)
