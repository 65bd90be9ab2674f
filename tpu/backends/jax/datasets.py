"""A `tf.data.Dataset` as NumPy batches. It is imported only if there is one."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import tensorflow as tf

from budget.errors import UsageError
from budget.timing.clock import Clock
from tpu.backends.jax.input import (
    POLL_SECS,
    RELEASE_SECS,
    Batches,
    ValidationData,
    block_length,
    prepared,
)
from tpu.data.batches import Rules
from tpu.data.inputs import Inputs
from tpu.data.iterables import Iterated
from tpu.data.source import Place
from tpu.data.tfdata import blocks, bookmark
from tpu.data.tfdata.cursor import Cursor
from tpu.data.tfdata.reading import Reading
from tpu.data.tfdata.source import DatasetSource, require_dataset, require_finite


class FromDataset(DatasetSource):
    """It is read in blocks, since Python takes as long for a block as for one batch."""

    arrays = None

    def __init__(
        self, inputs: Inputs, clock: Clock, stop: threading.Event, *, may_store_records: bool
    ) -> None:
        require_dataset("train", inputs.train)
        _require_dense("train", inputs.train)
        reading = Reading(inputs.train, clock, may_repeat=True)
        super().__init__(
            reading,
            inputs.validation.values(),
            is_replayed=True,
            may_store_records=may_store_records,
        )
        # A random operation in it starts over with each pass, as under `model.fit`.
        reading.reopens, reading.stacks = not self.pipeline.is_storable, True
        self._rules, self._stop = inputs.rules, stop

    @functools.cached_property
    def example(self) -> Any:
        """Its first batch. Nothing here goes by the clock, so all processes stack alike."""
        sample, spec = self.reading.sample(most=1), self.reading.dataset.element_spec
        self._look_at_the_first_batch()
        batch = _converted(self._rules, sample.batches[0])
        if not (self._rules.preprocess or blocks.why_not_stackable(spec, sample)):
            most = block_length(batch)
            self.reading.layout = blocks.Blocks.for_sample(spec, sample, most, None, None)
        return batch

    def open(self) -> Batches | None:
        cursor, spec = super().open(), self.reading.dataset.element_spec
        read = functools.partial(_Item.of, structure=spec, rules=self._rules)
        return cursor and _Fetched(cursor, read, self._stop)

    def get_state(
        self, place: Place, cursor: Callable[[], Any] | None
    ) -> tuple[dict[str, Any], dict[str, bytes]]:
        return super().get_state(place, cursor and (lambda: (one := cursor()) and one.at_rest()))


class _Fetched(Batches):
    """Fetches each item on a thread, as soon as the last is used up.

    It holds no other, so the cursor's bookmark is that of the place in training.
    """

    def __init__(self, cursor: Cursor, read: Callable[[Any], _Item], stop: threading.Event) -> None:
        super().__init__(stop)
        self.ends_a_pass = cursor.ends_a_pass
        self._cursor, self._read = cursor, read
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._item: _Item | None = None
        self._offset = 0

    @property
    def is_ready(self) -> bool:
        return self._item is not None

    @property
    def is_over(self) -> bool:
        return bool(self._thread) and not (self._is_fetching() or self._item or self._error)

    def head(self) -> Any:
        if not self._thread:
            self._fetch(drops=False)
        while self._is_fetching(POLL_SECS) and not self._stop.is_set():
            pass
        if self._error:
            raise self._error
        if not (item := self._item):
            return None
        return jax.tree.map(lambda leaf: leaf[0, ...], item.part(self._offset, self._offset + 1))

    def take(self, most: int) -> Any:
        item = self._item
        assert item
        first, self._offset = self._offset, min(self._offset + most, item.run_ends[self._offset])
        batches = item.part(first, self._offset)
        if self._offset == len(item.run_ends):
            self._fetch(drops=True)
        return batches

    def skip(self, count: int) -> int:
        """Only before any is taken."""
        return self._cursor.skip(count)

    def at_rest(self) -> Cursor | None:
        """The cursor, unless it is busy or has passed a bad batch."""
        if self._is_fetching(bookmark.WAIT_SECS) or self._error:
            return None
        if self._item:
            self._cursor.offset = tf.constant(self._offset)
        return self._cursor

    def close(self) -> None:
        self._is_fetching(RELEASE_SECS)
        self._cursor.close()

    def _is_fetching(self, wait_secs: float = 0.0) -> bool:
        if self._thread:
            self._thread.join(wait_secs)
        return bool(self._thread and self._thread.is_alive())

    def _fetch(self, *, drops: bool) -> None:
        def fetch() -> None:
            try:
                if drops:
                    self._cursor.drop_item()
                if (item := self._cursor.peek()) is not None:
                    self._offset = int(self._cursor.offset)
                    self._item = self._read(item)
            except Exception as error:
                self._error = error

        self._item = None
        self._thread = threading.Thread(target=fetch, name="input", daemon=True)
        self._thread.start()


@dataclasses.dataclass(frozen=True)
class _Item:
    """A `Block` in NumPy, without the places that hold no batch. A single batch has no `sizes`."""

    batches: Any
    run_ends: list[int]
    sizes: list[int] | None = None

    @classmethod
    def of(cls, item: Any, structure: Any, rules: Rules) -> _Item:
        if not isinstance(item, blocks.Block):
            return cls(jax.tree.map(lambda leaf: leaf[None], _converted(rules, item)), [1])
        batches = _converted(rules, tf.nest.pack_sequence_as(structure, list(item.leaves)))
        run_ends, sizes = (
            one.numpy()[: int(item.filled)].tolist() for one in (item.run_ends, item.sizes)
        )
        return cls(batches, run_ends, sizes)

    def part(self, first: int, end: int) -> Any:
        if self.sizes is None:
            return self.batches
        size = self.sizes[first]
        return jax.tree.map(lambda leaf: leaf[first:end, :size], self.batches)


class _Passes:
    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return self._dataset.as_numpy_iterator()


def validation_set(
    name: str, dataset: tf.data.Dataset, rules: Rules, stop: threading.Event
) -> ValidationData:
    require_finite(name, dataset)
    _require_dense(name, dataset)
    length = max(0, int(dataset.cardinality())) or None
    return ValidationData(name, Iterated(name, _Passes(dataset), rules), length, stop)


def _require_dense(name: str, dataset: tf.data.Dataset) -> None:
    for spec in tf.nest.flatten(dataset.element_spec):
        if isinstance(spec, tf.RaggedTensorSpec | tf.SparseTensorSpec):
            raise UsageError(f"{name}: JAX needs dense tensors, got {spec}. Pad them.")


def _converted(rules: Rules, batch: Any) -> Any:
    arrays = tf.nest.map_structure(lambda leaf: leaf if leaf is None else leaf.numpy(), batch)
    return prepared("train", rules, rules.batch("train", arrays))
