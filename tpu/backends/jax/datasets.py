"""A `tf.data.Dataset` as NumPy batches. It is imported only if there is one."""

from __future__ import annotations

import collections
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import tensorflow as tf

from budget.errors import UsageError
from budget.timing.clock import Clock
from tpu.backends.jax.input import (
    MAX_BLOCK_LENGTH,
    POLL_SECS,
    RELEASE_SECS,
    Batches,
    ValidationData,
    block_length,
    length_of,
    prepared,
)
from tpu.data.batches import Rules
from tpu.data.inputs import Inputs, empty_dataset
from tpu.data.iterables import Iterated
from tpu.data.source import Place
from tpu.data.tfdata import bookmark
from tpu.data.tfdata.blocks import Block, Blocks, plain
from tpu.data.tfdata.cursor import Cursor
from tpu.data.tfdata.reading import Reading
from tpu.data.tfdata.source import DatasetSource, require_dataset, require_finite

_MOST_CALLS = 4


class FromDataset(DatasetSource):
    """It is read in blocks, since Python takes as long for a block as for one batch."""

    arrays = None

    def __init__(
        self, inputs: Inputs, clock: Clock, stop: threading.Event, *, may_store_records: bool
    ) -> None:
        require_dataset("train", inputs.train)
        _require_dense("train", inputs.train)
        reading, sets = Reading(inputs.train, clock, may_repeat=True), inputs.validation.values()
        super().__init__(reading, sets, is_replayed=True, may_store_records=may_store_records)
        # A random operation in it starts over with each pass, as under `model.fit`.
        reading.reopens, reading.stacks = not self.pipeline.is_storable, True
        self._rules, self._stop = inputs.rules, stop

    @functools.cached_property
    def example(self) -> Any:
        """Any batch. Nothing here goes by the clock, so all processes stack alike."""
        batches, spec = self.reading.sample(most=1).batches, self.reading.dataset.element_spec
        if not batches:
            raise empty_dataset("train")
        batch, leaves = self._converted(batches[0]), tf.nest.flatten(spec)
        has_ranks = all(
            isinstance(one, tf.TensorSpec) and one.shape.rank is not None for one in leaves
        )
        if has_ranks and not self._rules.preprocess:
            # A fetch costs a millisecond, so it is for a few whole calls.
            length = block_length(batch) * min(_MOST_CALLS, MAX_BLOCK_LENGTH // block_length(batch))
            self.reading.layout = _AnyShapes(spec, length, batch_size=0, ahead=2)
        return batch

    def open(self) -> Batches | None:
        cursor = super().open()
        return cursor and _Fetched(cursor, self._runs, self._stop)

    def get_state(
        self, place: Place, cursor: Callable[[], Any] | None
    ) -> tuple[dict[str, Any], dict[str, bytes]]:
        at_rest = cursor and (lambda: (fetched := cursor()) and fetched.at_rest())
        return super().get_state(place, at_rest)

    def _runs(self, item: Any, offset: int) -> Iterator[Any]:
        """The item's batches from that one on. Those of one shape in a row are stacked."""
        if not isinstance(item, Block):
            yield _part(self._converted(item), None)
            return
        block, end = tf.nest.map_structure(lambda one: one.numpy(), item), offset
        for _, run in itertools.groupby(block.sizes[offset:].tolist()):
            first, end = end, end + len(list(run))
            spec, parts = self.reading.dataset.element_spec, _unpadded(block, first, end)
            yield self._converted(tf.nest.pack_sequence_as(spec, parts))

    def _converted(self, batch: Any) -> Any:
        arrays = tf.nest.map_structure(lambda x: x.numpy() if tf.is_tensor(x) else x, batch)
        return prepared("train", self._rules, self._rules.batch("train", arrays))


class _AnyShapes(Blocks):
    """The `sizes` of a batch are all the dimensions of its parts, or none if those are fixed."""

    def batch_at(self, block: Block, index: int) -> list[tf.Tensor]:
        return [part[0] for part in _unpadded(block, index, index + 1)]

    def _stacked(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        def with_shapes(*batch: Any) -> tuple[Any, tf.Tensor]:
            leaves = tuple(tf.nest.flatten(batch))
            return leaves, tf.concat(list(map(tf.shape, leaves)), axis=0)

        def block(leaves: Any, sizes: tf.Tensor | None = None) -> Block:
            filled = tf.shape(leaves[0])[0]
            sizes = tf.zeros([filled, 0], tf.int32) if sizes is None else sizes
            return Block(tuple(leaves), sizes, run_ends=filled, filled=filled)

        if all(one.shape.is_fully_defined() for one in tf.nest.flatten(self.spec)):
            return dataset.batch(self.length).map(plain(lambda *x: block(tf.nest.flatten(x))))
        return dataset.map(plain(with_shapes)).padded_batch(self.length).map(plain(block))


def _unpadded(block: Block, first: int, end: int) -> list[Any]:
    """The leaves of batches in a row that have one shape."""
    dims = map(slice, block.sizes[first])
    return [leaf[first:end, *itertools.islice(dims, leaf.ndim - 1)] for leaf in block.leaves]


class _Fetched(Batches):
    """Fetches each item on a thread, as soon as the last is used up.

    It holds no other, so the cursor's bookmark is that of the place in training.
    """

    def __init__(
        self,
        cursor: Cursor,
        runs_of: Callable[[Any, int], Iterator[Any]],
        stop: threading.Event,
    ) -> None:
        super().__init__(stop)
        self.ends_a_pass = cursor.ends_a_pass
        self._cursor, self._runs_of = cursor, runs_of
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None
        self._runs = collections.deque[Any]()
        self._offset = 0

    @property
    def is_ready(self) -> bool:
        return bool(self._runs)

    @property
    def is_over(self) -> bool:
        return bool(self._thread) and not (self._is_fetching() or self._runs or self._error)

    def head(self) -> Any:
        if not self._thread:
            self._fetch(drops=False)
        while not self._runs and self._is_fetching(POLL_SECS) and not self._stop.is_set():
            pass
        if self._error:
            raise self._error
        return _part(self._runs[0], 0) if self._runs else None

    def take(self, most: int) -> Any:
        if length_of(block := self._runs.popleft()) > most:
            self._runs.appendleft(_part(block, slice(most, None)))
            block = _part(block, slice(most))
        self._offset += length_of(block)
        self._cursor.last = self._cursor.item, self._offset - 1
        if not self._runs:
            self._fetch(drops=True)
        return block

    def skip(self, count: int) -> int:
        return super().skip(count) if self._thread else self._cursor.skip(count)

    def at_rest(self) -> Cursor | None:
        """The cursor, unless it is busy or has passed a bad batch."""
        if self._is_fetching(bookmark.WAIT_SECS) or self._error:
            return None
        if self._runs:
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
                    self._runs = collections.deque(self._runs_of(item, self._offset))
            except Exception as error:
                self._error = error

        self._thread = threading.Thread(target=fetch, name="input", daemon=True)
        self._thread.start()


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


def _part(block: Any, index: int | slice | None) -> Any:
    """Of a block, one batch or some. With None, a batch as a block."""
    return jax.tree.map(lambda leaf: leaf[index, ...], block)
