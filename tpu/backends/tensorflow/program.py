"""A stage's traced steps, and the device loop of each form."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from budget import Engine
from budget.errors import UsageError
from budget.log import logger
from budget.timing.clock import Clock
from tpu.backends.protocols import Program, Ran, Rival
from tpu.backends.tensorflow import forms, steps, strategy
from tpu.backends.tensorflow.device_loop import MAX_RUN_SECS, DeviceLoop, Stopwatch, Waiting
from tpu.backends.tensorflow.forms import BLOCK_FORMS, UNROLL
from tpu.backends.tensorflow.input import FromDataset, FromPython, ValidationData
from tpu.backends.tensorflow.replicas import Replicas
from tpu.backends.tensorflow.state import Snapshot, Variables
from tpu.data.tfdata import blocks
from tpu.data.tfdata.cursor import Cursor
from tpu.keras.trainee import KerasTrainee
from tpu.state.matching import Traits

_CHECKED_GROUPS = 6
# A form saves mostly the cost of starting operations. That grows with their number, and so does the
# time to trace them, on any machine. Of a step's time, this much of the tracing time may be saved:
# from `graph`, and from a form that is XLA already.
_SAVED_OF_TRACING = {"graph": 0.001, "xla": 0.0003}
# XLA's while loop is slow at drawing numbers, but that shows only in a step shorter than this.
_SHORT_STEP_SECS = 0.002
# Below this, the time to read a batch from Python says nothing of the input's own speed.
_SLOW_INPUT_SECS = 0.002


@dataclasses.dataclass
class Context:
    """What the programs of a job share.

    Attributes:
        stop: The flag that interrupts a loop.
        waiting: Where loops say that they wait for input, if they can be left early.
        steps_per_epoch: As the user gave it.
        batch_size: The size of a full batch. In a block form the weights' bits depend on it.
        earlier_block_length: That of the job whose checkpoint was restored.
    """

    trainee: KerasTrainee
    replicas: Replicas
    clock: Clock
    stop: tf.Variable
    waiting: Waiting | None
    steps_per_epoch: int | None
    batch_size: int | None = None
    earlier_block_length: int | None = None


class TensorFlowProgram(Program):
    """It traces the step at once, and a loop when that is first asked for."""

    def __init__(self, context: Context, source: FromDataset | FromPython) -> None:
        self._context, self._source, self._reading = context, source, source.reading
        self._model, self._replicas = context.trainee.model, context.replicas
        whole, split = map(self._batch_spec, (self._reading.dataset, self._reading.first_pass))
        with steps.built(self._model, whole, context.replicas):
            began = context.clock.now()
            pacing = context.trainee.stages.pacing
            self.step = steps.Step(self._model, "train_step", split, context.replicas, pacing)
        self.trace_secs = context.clock.now() - began
        self.compile_costs = {"graph": 1.5, "xla": 3.0, "fused": 3.0, "unrolled": 9.0}
        context.trainee.stages.note_what_is_trained()
        # A TPU runs behind its host, so the host's waits need not be the steps'.
        self._stopwatch = None if context.replicas.is_tpu else Stopwatch.if_possible()
        self._loops: dict[str, DeviceLoop] = {}

    @functools.cached_property
    def state(self) -> Variables:
        return Variables(self._model, self.step, self._replicas)

    @property
    def computation(self) -> tuple[str | None, object]:
        return self.step.computation[0], self.step.spec

    @property
    def traits(self) -> Mapping[str | None, Traits]:
        return self.state.traits

    @property
    def holds_data(self) -> bool:
        return self.step.holds_data

    @property
    def first_form(self) -> str:
        return "xla" if self._model.jit_compile and not self.why_not("xla") else "graph"

    def why_not(self, form: str) -> str | None:
        sample = self._sample() if form in BLOCK_FORMS else None
        return forms.why_not(form, self.step, self._replicas, sample)

    def use(self, form: str) -> None:
        self._reading.stacks = form in BLOCK_FORMS
        self._loops = {name: loop for name, loop in self._loops.items() if name == form}
        vars(self).pop("_held_batches", None)

    def follow(self, source: FromDataset | FromPython) -> None:
        """Its batches are stacked as before, so that the traced loops take them."""
        old, new = self._reading, source.reading
        new.layout, new.stacks, new.skipping = old.layout, old.stacks, old.skipping
        self._source, self._reading = source, new
        if self._reading.stacks:
            self._sample()  # A later stage may ask for one, and by then it would be too late.

    def compile(self, form: str, engine: Engine | None) -> None:
        """Each trace of the step is checked: a stage may bring another optimizer."""
        if form != "graph" and (reason := self.why_not("xla")):
            raise UsageError(
                f"The loop form {form} cannot serve this stage: {reason}. "
                "Resume with loop_form=graph."
            )
        if not self.is_exact(form):
            logger.warning(
                "XLA rounds this model's unrolled steps differently from single ones. To keep the "
                "weights the same for any loop size, `unrolled` takes one step to each XLA call."
            )

    def run(self, form: str, cursor: Cursor, count: int) -> Ran:
        return self.loop(form).run(cursor, count)

    def loop(self, form: str) -> DeviceLoop:
        if form not in self._loops:
            context, layout, look_up = self._context, self._reading.layout, self._source.look_up
            self._loops[form] = DeviceLoop(
                forms.make(form, self.step, self._replicas, layout, look_up),
                context.stop,
                context.clock,
                endless=self._reading.is_endless and not context.waiting,
                waiting=context.waiting,
                stopwatch=self._stopwatch,
                keeps_the_last=self._reading.keeps_the_last,
            )
        return self._loops[form]

    def metrics(self) -> tuple[dict[str, Any], dict[str, float]]:
        return self.step.read_metrics()

    def reset_metrics(self) -> None:
        self.step.reset_metrics()

    def evaluation(self, data: ValidationData) -> TensorFlowEvaluation:
        return TensorFlowEvaluation(self._context, self.state, data)

    def can_race(self) -> bool:
        """A trial would repeat a step's side effects, and use up its unsaved random numbers."""
        step = self.step
        if not (self._sample() and self._reading.layout) or step.is_eager:
            return False
        if forms.unsaved_random_ops(step) or forms.host_ops(step):
            return False
        if self.first_form == "graph" and (op := step.check_that_xla_drops()):
            logger.info(
                "XLA would not check the values that reach the step's %s, so no other loop form "
                "is tried. If they are sure to be right, compile with jit_compile=True.",
                op,
            )
            return False
        return True

    def rivals(self, step_secs: Mapping[str, float]) -> Iterator[Rival]:
        first, ops, layout = self.first_form, self.step.op_types, self._reading.layout
        secs, draws = step_secs[first], any("Random" in op or op.startswith("Rng") for op in ops)
        if self._reading.sample().secs_per_batch > max(secs, _SLOW_INPUT_SECS):
            return  # Where the input is the slower, no form can gain anything.
        # XLA's while loop is slow at convolutions on a CPU.
        convolves = any("Conv" in op for op in ops) and not tf.config.list_logical_devices("GPU")
        for form in ("fused", "unrolled", "xla", "graph")[convolves:]:
            fused = step_secs.get("fused")
            if form not in BLOCK_FORMS:
                may_win = all(step_secs.get(one, secs) >= secs for one in BLOCK_FORMS)
            elif form == "unrolled":  # The dearest to compile. It wins where `fused` is hampered.
                is_hampered = not fused or fused > secs or (draws and fused < _SHORT_STEP_SECS)
                may_win = is_hampered and secs * UNROLL <= MAX_RUN_SECS
            else:
                may_win = True
            is_stacked = form not in BLOCK_FORMS or (layout and layout.length > 1)
            if form != first and may_win and is_stacked and not self.why_not(form):
                # XLA has its own generator, even if a trial's few steps do not show it.
                draws_others = draws and "graph" in (form, first)
                yield Rival(form, _SAVED_OF_TRACING[first] * self.trace_secs, draws_others)

    def trial_cursor(self, form: str) -> Cursor:
        held, layout = self._held_batches, self._reading.layout
        is_stacked = layout and isinstance(self.loop(form).form, forms.BlockForm)
        return Cursor(layout.stack(held) if layout and is_stacked else held)

    @functools.cached_property
    def _held_batches(self) -> tf.data.Dataset:
        batches = self._reading.sample().batches
        sizes = [tf.nest.flatten(batch)[0].shape[0] for batch in batches]
        full = [batch for batch, size in zip(batches, sizes, strict=True) if size == max(sizes)]
        return self._reading.repeated(full)

    def is_exact(self, form: str) -> bool:
        unrolls = (
            form == "unrolled" and self._reading.layout and self._reading.layout.length >= UNROLL
        )
        # With random numbers that cannot be saved, no two runs agree anyway.
        return not unrolls or bool(forms.unsaved_random_ops(self.step)) or self._unrolls_exactly

    @functools.cached_property
    def _unrolls_exactly(self) -> bool:
        """Whether unrolled steps give the very bits that single ones do. If not, it turns them off.

        Loop sizes decide which steps are left over to run singly, so any difference would make
        the weights depend on them. XLA does round some updates differently, EMA's among them.
        """
        loop, roll_back, ends = self.loop("unrolled"), self.state.snapshot(), []
        for loop.single_steps in (True, False):
            cursor = self.trial_cursor("unrolled")
            try:
                ran = sum(loop.run(cursor, UNROLL).steps for _ in range(_CHECKED_GROUPS))
                if ran == _CHECKED_GROUPS * UNROLL:  # Else it was interrupted.
                    ends.append(self.state.snapshot("weights", "optimizer", "other"))
            finally:
                roll_back()
                cursor.close()
        loop.single_steps = not (len(ends) == 2 and ends[0].equals(ends[1]))
        return not loop.single_steps

    def get_state(self) -> dict[str, Any]:
        return {"batch_size": self._context.batch_size, "block_length": self._reading.block_length}

    def set_state(self, notes: Mapping[str, Any]) -> None:
        is_resized = self._source.facts.batch_size not in (None, notes["batch_size"])
        self._context.batch_size = None if is_resized else notes["batch_size"]
        self._context.earlier_block_length = notes.get("block_length")

    def caveats(self) -> list[str]:
        unsaved = [
            f"The train step draws from {op}, whose state cannot be saved, so a resumed run will "
            "differ. Use keras.random with a SeedGenerator."
            for op in forms.unsaved_random_ops(self.step)[:1]
        ]
        return [*self.state.caveats(), *unsaved, *strategy.gpu_caveats()]

    def _batch_spec(self, dataset: Any) -> Any:
        if self._source.look_up is None:
            return dataset.element_spec
        batch = steps.trace(self._source.look_up, dataset.element_spec).structured_outputs
        return tf.nest.map_structure(lambda leaf: tf.TensorSpec(leaf.shape, leaf.dtype), batch)

    def _sample(self) -> blocks.Sample | None:
        """It also settles how the batches are stacked, once for the job."""
        context, reading = self._context, self._reading
        if not reading.is_local:
            return None
        sample, spec = reading.sample(), reading.dataset.element_spec
        if sample.batches and not (reading.layout or blocks.why_not_stackable(spec, sample)):
            if self._source.look_up:
                most = blocks.most_row_batches(sample)
            else:
                most = blocks.most_batches(sample, context.earlier_block_length)
            epoch = context.steps_per_epoch or self._source.facts.epoch
            reading.layout = blocks.Blocks.for_sample(spec, sample, most, epoch, context.batch_size)
            context.batch_size = reading.layout.batch_size
        return sample


class TensorFlowEvaluation:
    """An `Evaluation`."""

    def __init__(self, context: Context, state: Variables, data: ValidationData) -> None:
        model, replicas, self._state = context.trainee.model, context.replicas, state
        self._step = step = steps.Step(model, "test_step", data.batches.element_spec, replicas)
        # XLA compiles for each shape, and a short last batch comes long after the rehearsal.
        specs = tf.nest.flatten(data.dataset.element_spec)
        jit = model.jit_compile and all(map(_has_one_shape, specs))
        jit = jit and not forms.why_not("xla", step, replicas, None)
        form = forms.make("xla" if jit else "graph", step, replicas, None)
        self.loop = DeviceLoop(form, context.stop, context.clock, waiting=context.waiting)
        self._roll_back = Snapshot([])

    @property
    def loss(self) -> tuple[str | None, object]:
        return self._step.loss_checksum, self._step.spec

    def begin(self) -> None:
        self._roll_back = self._state.snapshot_for(self._step)
        self._step.reset_metrics()

    def run(self, cursor: Cursor, count: int) -> Ran:
        return self.loop.run(cursor, count)

    def metrics(self) -> dict[str, Any]:
        return self._step.read_metrics()[0]

    def undo(self) -> None:
        self._roll_back()


def _has_one_shape(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined()
