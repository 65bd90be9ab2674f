"""Stacks batches into blocks, so that one call can run many steps.

An error in the input stops training at the last whole block. The next job trains on the batches
after it.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

# AutoGraph has nothing to convert here, and takes a fifth of a second to find that out.
plain = tf.autograph.experimental.do_not_convert

MAX_BYTES = 16 << 20
_MAX_BATCHES = 256
_MAX_AHEAD = 4
# Slow input gets small blocks, or a loop would wait long for batches that it does not need.
_MAX_FILL_SECS = 0.1
# XLA compiles anew for another length, so the last job's is kept within this factor of the best.
_LENGTH_SLACK = 3
# Each block costs a millisecond or two. Row numbers are small, quick and never bad, so take more.
_MAX_ROW_BATCHES, _MAX_ROW_BYTES = 2048, 1 << 20

# Short batches are padded with these, which is how their sizes are found again. To carry sizes
# along would take a `map` over each batch, which costs more than a small model's whole step.
_PADDING = {
    tf.float32: -3.0517578e38,
    tf.float64: -3.0517578e300,
    tf.int32: -(2**31) + 30517,
    tf.int64: -(2**63) + 30517,
}

_MOVES = {"TensorSlice", "Shuffle", "Batch", "Repeat", "Take", "Skip", "Zip", "Cache"}


class Sample(NamedTuple):
    """The next few batches, and how long each took to come."""

    batches: list[Any]
    secs_per_batch: float


class Block(NamedTuple):
    """Batches stacked along a new first axis, and padded to the block's length.

    Attributes:
        leaves: The flattened parts of the batches.
        sizes: The number of examples in each batch.
        run_ends: For each batch, where the run of batches of its size ends.
        filled: How many of the batches are real.
    """

    leaves: tuple[tf.Tensor, ...]
    sizes: tf.Tensor
    run_ends: tf.Tensor
    filled: tf.Tensor


def why_not_stackable(spec: Any, sample: Sample) -> str | None:
    """The reason why these batches cannot be stacked, if there is one."""
    for leaf in tf.nest.flatten(spec):
        if not isinstance(leaf, tf.TensorSpec) or leaf.dtype == tf.string:
            return f"it needs dense numeric tensors, and the batches hold {leaf}"
        if not leaf.shape.rank or not leaf.shape[1:].is_fully_defined():
            return f"shapes may change from batch to batch: the dataset's spec has {leaf.shape}"
    if len({leaf.shape[0] for leaf in tf.nest.flatten(spec)}) > 1:
        return "the parts of a batch may differ in length"
    shapes = [{leaf.shape[0] for leaf in tf.nest.flatten(batch)} for batch in sample.batches]
    if any(len(sizes) > 1 for sizes in shapes) or len(set().union(*shapes)) > 2:
        return "shapes change from batch to batch: their sizes differ"
    return None


def most_batches(sample: Sample, earlier: int | None) -> int:
    """For a block of examples. `earlier` is the length of the last job's blocks."""
    in_time = _MAX_FILL_SECS / max(sample.secs_per_batch, 1e-9)
    best = max(1, int(min(_MAX_BATCHES, in_time)))
    if earlier and best / _LENGTH_SLACK <= earlier <= min(_MAX_BATCHES, best * _LENGTH_SLACK):
        best = earlier
    return min(best, _fitting(sample, MAX_BYTES))


def most_row_batches(sample: Sample) -> int:
    """For a block of row numbers."""
    return min(_MAX_ROW_BATCHES, _fitting(sample, _MAX_ROW_BYTES))


def batch_bytes(batch: Any) -> int:
    leaves = tf.nest.flatten(batch, expand_composites=True)
    return sum(leaf.shape.num_elements() * leaf.dtype.size for leaf in leaves if leaf is not None)


def _fitting(sample: Sample, room: int) -> int:
    return max(1, room // max(1, *map(batch_bytes, sample.batches)))


@dataclasses.dataclass(frozen=True)
class Blocks:
    """How batches are stacked.

    Attributes:
        spec: The spec of one batch.
        length: Batches in a block. It changes the speed, never the result.
        batch_size: The size of a full batch. Any other runs as a step of its own.
        ahead: How many blocks of input from memory may wait, within `MAX_BYTES` together.
    """

    spec: Any
    length: int
    batch_size: int
    ahead: int

    @classmethod
    def for_sample(
        cls, spec: Any, sample: Sample, most: int, epoch: int | None, batch_size: int | None
    ) -> Blocks:
        """Blocks of up to `most` batches, for epochs of `epoch` steps."""
        # With whole epochs, no block ends in the middle of a run.
        length = most - most % epoch if epoch and epoch <= most else most
        largest = max(tf.nest.flatten(batch)[0].shape[0] for batch in sample.batches)
        ahead = max(1, min(_MAX_AHEAD, _fitting(sample, MAX_BYTES) // length))
        return cls(spec, length, batch_size or largest, ahead)

    def full_batches(self, block: Block) -> list[tf.Tensor]:
        """The block's leaves without padding, for the places that hold full batches."""
        return [
            tf.ensure_shape(
                leaf[:, : self.batch_size], [self.length, self.batch_size, *leaf.shape[2:]]
            )
            for leaf in block.leaves
        ]

    def batch_at(self, block: Block, index: int) -> list[tf.Tensor]:
        """The leaves of one batch, without padding."""
        return [leaf[index, : block.sizes[index]] for leaf in block.leaves]

    def stack(self, batches: Any) -> tf.data.Dataset:
        """Blocks from a dataset, or from an open iterator, made ahead in the background."""
        dataset = _rest_of(batches) if isinstance(batches, tf.data.Iterator) else batches
        stacked = self._stacked(dataset)
        if not _only_moves_data(batches):
            # A longer queue of slow input would make the loop after a pause look fast.
            return stacked.prefetch(1)
        # Autotuning times each example, which is a third of such a pipeline's work.
        options = tf.data.Options()
        options.autotune.enabled = False
        return stacked.with_options(options).prefetch(self.ahead)

    def _stacked(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        specs = tf.nest.flatten(self.spec)
        narrow = [one for one in specs if one.dtype not in _PADDING]
        if len(narrow) == len(specs) or any(one.shape[0] is None for one in narrow):
            dataset = dataset.map(plain(_with_markers))
        padding = tf.nest.map_structure(_padding, dataset.element_spec)
        stacked = dataset.padded_batch(self.length, padding_values=padding)
        return stacked.map(plain(lambda *block: self._measured(tf.nest.flatten(block))))

    def _measured(self, leaves: list[tf.Tensor]) -> Block:
        sizes, *others = (_sizes(leaf) for leaf in leaves if leaf.dtype in _PADDING)
        checks = [
            tf.debugging.assert_equal(sizes, other, "The parts of a batch differ in length.")
            for other in others
        ]
        with tf.control_dependencies(checks):
            filled = tf.size(sizes)
        missing = [0, self.length - filled]

        def padded(tensor: tf.Tensor) -> tf.Tensor:
            whole = tf.pad(tensor, [missing] + [[0, 0]] * (tensor.shape.rank - 1))
            return tf.ensure_shape(whole, [self.length, *tensor.shape[1:]])

        runs = tf.cumsum(tf.cast(sizes != tf.roll(sizes, 1, axis=0), tf.int32))
        run_ends = tf.searchsorted(runs, runs, side="right")
        real = leaves[: len(tf.nest.flatten(self.spec))]
        return Block(tuple(map(padded, real)), padded(sizes), padded(run_ends), filled)


def _rest_of(iterator: tf.data.Iterator) -> tf.data.Dataset:
    """What is left of an open iterator, as a dataset. `Dataset.map` lacks the last two options."""
    # The iterator is an element: a graph that captured it would keep it from closing.
    endless = tf.data.Dataset.from_tensors(iterator).repeat()
    leaves = tf.nest.flatten(iterator.element_spec)
    rest = tf.raw_ops.MapDataset(
        input_dataset=tf.data.experimental.to_variant(endless),
        other_arguments=[],
        f=_next_leaves.get_concrete_function(endless.element_spec),
        output_types=[leaf.dtype for leaf in leaves],
        output_shapes=[leaf.shape for leaf in leaves],
        preserve_cardinality=False,  # So the iterator's end is the dataset's end, and no error.
        use_inter_op_parallelism=False,  # To pass each batch between threads takes 100 us.
    )
    return tf.data.experimental.from_variant(rest, iterator.element_spec)


@tf.function(autograph=False)
def _next_leaves(iterator: tf.data.Iterator) -> list[tf.Tensor]:
    return list(tf.nest.flatten(iterator.get_next()))


def _only_moves_data(batches: Any) -> bool:
    """Whether this is a pipeline over arrays in memory, with nothing in it to tune."""
    kind = type(batches).__name__.lstrip("_").removesuffix("Dataset")
    return kind in _MOVES and all(map(_only_moves_data, batches._inputs()))  # noqa: SLF001


def _padding(spec: tf.TensorSpec) -> tf.Tensor:
    return (
        tf.zeros([], spec.dtype)
        if spec.dtype not in _PADDING
        else tf.constant(_PADDING[spec.dtype], spec.dtype)
    )


def _sizes(leaf: tf.Tensor) -> tf.Tensor:
    firsts = leaf[(slice(None), slice(None), *[0] * (leaf.shape.rank - 2))]
    return tf.reduce_sum(tf.cast(firsts != _PADDING[leaf.dtype], tf.int32), axis=1)


def _with_markers(*batch: Any) -> tuple[Any, tuple[tf.Tensor, ...]]:
    """In a narrow type any value may be real, so a marker of its length stands beside it."""
    narrow = [leaf for leaf in tf.nest.flatten(batch) if leaf.dtype not in _PADDING]
    return batch, tuple(tf.zeros(tf.shape(leaf)[:1], tf.int32) for leaf in narrow)
