"""Opens a dataset for a loop, pass after pass, and in blocks if the loop wants those.

To look at the first batches must not change what training gets. Where a pipeline has no state but
its generators, those are set back afterwards. Any other pipeline is opened once, and the batches
that were read early are held and trained on first.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from budget.timing.clock import Clock
from tpu.data.inputs import empty_dataset
from tpu.data.tfdata.blocks import Blocks, Sample, batch_bytes
from tpu.data.tfdata.cursor import Cursor, discard

# The sample is as many batches as fit all three limits, and at least one.
_SAMPLE_BATCHES = 16
_SAMPLE_BYTES = 16 << 20
_SAMPLE_SECS = 0.2


class _Stretch(NamedTuple):
    """What a cursor reads: the held batches, the first pass, or later passes."""

    items: Any
    ends_a_pass: bool = True
    is_later: bool = False


class Reading:
    """One reading of a dataset at a time.

    Args:
        may_repeat: Whether a finite dataset is one pass, which others follow.
        reopens: Whether each pass is opened only once training has reached it.

    Attributes:
        length: The dataset's cardinality.
        is_endless: Whether replicas can take a batch without asking if there is one, as TPUs must.
        layout: How its batches can be stacked, if that is known and they can.
        stacks: Whether the loop wants blocks. Set it before the first cursor is opened.
        skipping: `discard`, traced once for all its cursors.
        keeps_the_last: Whether a loop must leave the cursor's `last`.
        is_at_the_start: Whether it begins at the data's first batch, and so must have one.
        is_in_first_pass: Whether the last cursor is of the pass that the reading began with.
    """

    is_local = True
    is_endless = False

    def __init__(
        self, dataset: tf.data.Dataset, clock: Clock, *, may_repeat: bool, reopens: bool = False
    ) -> None:
        self.dataset, self.reopens = dataset, reopens
        self.length = self._cardinality()
        self.repeats = may_repeat and self.length != tf.data.INFINITE_CARDINALITY
        self.layout: Blocks | None = None
        self.stacks = self.keeps_the_last = False
        self.is_at_the_start = self.is_in_first_pass = True
        self._clock = clock
        self.skipping = tf.function(discard, autograph=False)
        self._rewind: Callable[[], None] | None = None
        self._sample: Sample | None = None
        self._sampled: Cursor | None = None  # The pass that the sample has left open.
        self._cursors: list[Cursor] = []
        self._stretches: list[_Stretch] | None = None

    @property
    def first_pass(self) -> Any:
        return self.dataset

    @property
    def blocks(self) -> Blocks | None:
        """The layout in use. A block of one batch would only be a copy of it."""
        return self.layout if self.stacks and self.layout and self.layout.length > 1 else None

    @property
    def block_length(self) -> int | None:
        return self.blocks.length if self.blocks else None

    @property
    def has_opened(self) -> bool:
        return self._stretches is not None

    @property
    def last_batch(self) -> Any | None:
        """The last that a cursor has given, if that was kept."""
        if not (self._cursors and self._cursors[0].last):
            return None
        item, offset = self._cursors[0].last
        return (
            self.blocks.batch_at(item.get_value(), int(offset)) if self.blocks else item.get_value()
        )

    def begin(self, rewind: Callable[[], None] | None = None) -> None:
        """Starts over, on the dataset as it stands.

        Args:
            rewind: Makes it as it is now again, if all its state is within reach.
        """
        self.close()
        self._rewind, self._stretches = rewind, None
        self._sample = self._sample if rewind else None  # Else it is a part of what comes next.

    def sample(self, most: int = _SAMPLE_BATCHES) -> Sample:
        """Looks at the first few batches, once. Only before training, and without replicas."""
        if self._sample is None:
            self._sampled = Cursor(self.dataset)
            self._sample = self._read_ahead(self._sampled, most)
            if self.is_at_the_start and not self._sample.batches:
                raise empty_dataset("train")
            if self._rewind:
                self._close_the_sampled_pass()
                self._rewind()
        return self._sample

    def stack_as(self, block_length: int | None) -> bool:
        """Stacks batches as an earlier job did, and returns whether the loop allows that."""
        if not (self.layout and self.stacks):
            return block_length is None
        self.layout = dataclasses.replace(self.layout, length=block_length or 1)
        return True

    def open(self, *, in_first_pass: bool = True) -> Cursor | None:
        """The next stretch, or None if none is left."""
        if is_first := self._stretches is None:
            # All at once: a pipeline takes a while to build, which would look like a slow loop.
            self._stretches = [one for one in self._plan() if in_first_pass or one.is_later]
        if not self._stretches or self._stretches[0].is_later:
            self._close_the_sampled_pass()
        if not self._stretches:
            return None
        stretch = self._stretches[0] if self._recurs() else self._stretches.pop(0)
        cursor = Cursor(stretch.items, self.skipping, ends_a_pass=stretch.ends_a_pass)
        cursor.last = self._cursors[0].last if self._cursors else None
        self._cursors, self.is_in_first_pass = [cursor], not stretch.is_later
        if is_first and self.is_at_the_start and self._sample is None:
            self._check_the_start(cursor)
        return cursor

    def close(self) -> None:
        self._stretches = self._stretches and []  # First, or they would free the sampled pass here.
        for cursor in self._cursors:
            cursor.close()
        self._close_the_sampled_pass()

    def wait_for_release(self) -> None:
        """Until a closed iterator is freed, it may draw from the dataset's generators."""
        for cursor in self._cursors:
            cursor.wait_for_release(None)

    def repeated(self, batches: list[Any]) -> tf.data.Dataset:
        """These batches again and again."""
        held = self._dataset_of(batches).cache()
        list(held)  # TensorFlow would warn of a cache that a short trial leaves half filled.
        return held.repeat()

    def _cardinality(self) -> int:
        return int(self.dataset.cardinality())

    def _check_the_start(self, cursor: Cursor) -> None:
        if cursor.is_at_its_end():
            raise empty_dataset("train")

    def _later_passes(self) -> Any:
        return self.first_pass if self.reopens else self.dataset.repeat()

    def _recurs(self) -> bool:
        return bool(self.reopens and self._stretches and self._stretches[0].is_later)

    def _plan(self) -> list[_Stretch]:
        stretches = [_Stretch(self._sampled.items if self._sampled else self.first_pass)]
        if self._sampled and self._sample and self._sample.batches:
            stretches.insert(0, _Stretch(self._dataset_of(self._sample.batches), ends_a_pass=False))
        if self.repeats:
            stretches.append(_Stretch(self._later_passes(), is_later=True))
        return [one._replace(items=self._items(one.items)) for one in stretches]

    def _items(self, batches: Any) -> Any:
        items = self.blocks.stack(batches) if self.blocks else batches
        if not (self._rewind and self.is_local):
            return items
        options = tf.data.Options()
        options.experimental_symbolic_checkpoint = False  # Some pipelines come back wrong from one.
        options.experimental_warm_start = False  # A restored one must wait for its generators.
        return items.with_options(options)

    def _close_the_sampled_pass(self) -> None:
        if self._sampled:
            self._sampled.close()
            self._cursors, self._sampled = [*self._cursors, self._sampled], None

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

    def _dataset_of(self, batches: list[Any]) -> tf.data.Dataset:
        """Held batches as a dataset with the spec of the real one, so that nothing is retraced."""
        spec = self.dataset.element_spec
        parts = [
            tf.data.experimental.from_variant(
                tf.data.experimental.to_variant(tf.data.Dataset.from_tensors(batch)), spec
            )
            for batch in batches
        ]
        return functools.reduce(tf.data.Dataset.concatenate, parts)
