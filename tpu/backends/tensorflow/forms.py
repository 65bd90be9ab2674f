"""The four forms of the device loop's body, and which of them can serve a run.

| Form | One pass through the body runs |
| --- | --- |
| `graph` | one step, as plain graph operations |
| `xla` | one step, as one XLA call |
| `fused` | a run of a block's batches, in one XLA while loop |
| `unrolled` | a run of a block's batches, `UNROLL` steps to an XLA call |
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tpu.backends.tensorflow.replicas import Replicas
from tpu.backends.tensorflow.steps import Step, trace_for_xla
from tpu.data.tfdata.blocks import Block, Blocks, Sample, why_not_stackable
from tpu.data.tfdata.repeatability import DRAWS

BLOCK_FORMS = ("fused", "unrolled")
_NEED_THE_HOST = {"EagerPyFunc", "PyFunc", "PyFuncStateless", "PrintV2", "WriteSummary"}
# Eight are a little faster on long runs, but take twice as long to compile and leave more steps
# over at the end of each run.
UNROLL = 4
MAX_COUNT = 2**31 - 1
INT = tf.TensorSpec([], tf.int32)
LookUp = Callable[[tf.Tensor], Any]


class Advance(NamedTuple):
    """What one pass through the body did.

    Attributes:
        steps: How many steps ran.
        used_up: Whether the item has no batch left.
        variant: Two numbers that tell the XLA programs of a form apart.
    """

    steps: Any
    used_up: Any
    variant: Any


class Form:
    """Runs steps from an item, which is a batch or a block.

    Args:
        look_up: Makes a batch from row numbers, if the items hold those in place of examples.
    """

    def __init__(self, step: Step, jit: bool, look_up: LookUp | None = None) -> None:
        self.step = step
        self.jit = jit
        self._look_up: LookUp = look_up or (lambda batch: batch)

    def advance(self, item: Any, offset: tf.Tensor, most: tf.Tensor) -> Advance:
        """Runs between 1 and `most` steps, from batch `offset` of the item on."""
        if not self.jit:
            self.step.run(self._look_up(item))
            return Advance(1, True, [0, 0])
        self.step.compiled(self._look_up(item))
        first = tf.nest.flatten(item, expand_composites=True)[0]
        return Advance(1, True, [0, -tf.size(first)])


class BlockForm(Form):
    """Runs full batches together, and any other batch as a step of its own."""

    def __init__(self, step: Step, blocks: Blocks, look_up: LookUp | None = None) -> None:
        super().__init__(step, True, look_up)
        self._blocks = blocks

    def advance(self, item: Block, offset: tf.Tensor, most: tf.Tensor) -> Advance:
        size = item.sizes[offset]
        run = tf.minimum(item.run_ends[offset] - offset, most)
        together = tf.where(size == self._blocks.batch_size, self._together(run), 0)

        def alone() -> tf.Tensor:
            self.step.compiled(self._batch([leaf[offset, :size] for leaf in item.leaves]))
            return tf.constant(1)

        def in_one_go() -> tf.Tensor:
            self._run(self._blocks.full_batches(item), offset, offset + together)
            return together

        steps = tf.cond(together > 0, in_one_go, alone) if self._leaves_some else in_one_go()
        variant = [tf.minimum(together, 1), tf.where(together > 0, -MAX_COUNT, -size)]
        return Advance(steps, offset + steps == item.filled, variant)

    @property
    def _leaves_some(self) -> bool:
        """Whether a step may have to run alone. That branch is slow to trace and optimize."""
        return True

    def _batch(self, leaves: list[tf.Tensor]) -> Any:
        for leaf, spec in zip(leaves, tf.nest.flatten(self._blocks.spec), strict=True):
            # Not `tf.ensure_shape`: inside an XLA call, that makes dropout three times as slow.
            leaf.set_shape(spec.shape)
        return self._look_up(tf.nest.pack_sequence_as(self._blocks.spec, leaves))

    def _specs(self, length: int) -> list[tf.TensorSpec]:
        return [
            tf.TensorSpec([length, self._blocks.batch_size, *spec.shape[1:]], spec.dtype)
            for spec in tf.nest.flatten(self._blocks.spec)
        ]

    def _together(self, run: tf.Tensor) -> tf.Tensor:
        """How many steps of a run of full batches `_run` takes."""
        raise NotImplementedError

    def _run(self, leaves: list[tf.Tensor], first: tf.Tensor, end: tf.Tensor) -> None:
        raise NotImplementedError


class Fused(BlockForm):
    @property
    def _leaves_some(self) -> bool:
        return tf.nest.flatten(self._blocks.spec)[0].shape[0] != self._blocks.batch_size

    def _together(self, run: tf.Tensor) -> tf.Tensor:
        return run

    def _run(self, leaves: list[tf.Tensor], first: tf.Tensor, end: tf.Tensor) -> None:
        def steps(leaves: list[tf.Tensor], first: tf.Tensor, end: tf.Tensor) -> None:
            # With `tf.range` or `leaf[index]`, XLA would compile again for each count.
            _for_each(
                first,
                end,
                1,
                lambda i: self.step.run(self._batch([tf.gather(leaf, i) for leaf in leaves])),
            )

        specs = self._specs(self._blocks.length)
        trace_for_xla("fused", steps, specs, INT, INT)(leaves, first, end)


class Unrolled(BlockForm):
    def _together(self, run: tf.Tensor) -> tf.Tensor:
        return run - run % UNROLL

    def _run(self, leaves: list[tf.Tensor], first: tf.Tensor, end: tf.Tensor) -> None:
        def steps(stack: Any) -> None:
            for index in range(UNROLL):
                self.step.run(tf.nest.map_structure(operator.itemgetter(index), stack))

        def group(index: tf.Tensor) -> None:
            stack = self._looked_up([leaf[index : index + UNROLL] for leaf in leaves])
            specs = tf.nest.map_structure(lambda one: tf.TensorSpec(one.shape, one.dtype), stack)
            trace_for_xla("unrolled", steps, specs)(stack)

        _for_each(first, end, UNROLL, group)

    def _looked_up(self, parts: list[tf.Tensor]) -> Any:
        """Outside the XLA call, as for a step that runs alone. Inside, it would change bits."""
        size = self._blocks.batch_size
        joined = [
            tf.reshape(part, [UNROLL * size, *spec.shape[2:]])
            for part, spec in zip(parts, self._specs(UNROLL), strict=True)
        ]
        examples = self._look_up(tf.nest.pack_sequence_as(self._blocks.spec, joined))
        return tf.nest.map_structure(
            lambda leaf: tf.reshape(leaf, [UNROLL, size, *leaf.shape[1:]]), examples
        )


def _for_each(
    first: tf.Tensor, end: tf.Tensor, stride: int, act: Callable[[tf.Tensor], None]
) -> None:
    def body(index: tf.Tensor) -> list[tf.Tensor]:
        act(index)
        return [index + stride]

    tf.while_loop(lambda index: index < end, body, [first])


def host_ops(step: Step) -> list[str]:
    return sorted(step.op_types & _NEED_THE_HOST)


def unsaved_random_ops(step: Step) -> list[str]:
    """Operations whose random state lives in no variable, so it cannot be saved or rolled back."""
    return sorted(filter(DRAWS.match, step.op_types))


def why_not(name: str, step: Step, replicas: Replicas, sample: Sample | None) -> str | None:
    """The reason why the form `name` cannot serve, if there is one."""
    if name == "graph" or (name == "xla" and replicas.is_tpu):
        return None
    if step.is_eager:
        return "the model is compiled with run_eagerly=True"
    if replicas.count > 1:
        return (
            f"XLA cannot compile one call across several replicas, and there are {replicas.count}"
        )
    if ops := host_ops(step):
        return f"the step holds {ops[0]}, which XLA cannot compile"
    if name == "xla":
        return None
    if sample is None:
        return "blocks of batches do not work under a distribution strategy"
    return why_not_stackable(step.spec, sample)


def make(
    name: str, step: Step, replicas: Replicas, blocks: Blocks | None, look_up: LookUp | None = None
) -> Form:
    if blocks and blocks.length > 1 and name in BLOCK_FORMS:  # With 1, it is `xla` over again.
        return (Fused if name == "fused" else Unrolled)(step, blocks, look_up)
    # A TPU compiles the replicated step with XLA by itself.
    return Form(step, name != "graph" and not replicas.is_tpu, look_up)
