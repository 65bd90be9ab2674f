"""The traced train step, and the loop form that a run takes for it."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import keras
import tensorflow as tf

from budget import Engine
from budget.errors import UsageError
from budget.log import logger
from budget.overrides import overrides
from budget.timing.clock import Clock
from tpu.backends.tensorflow import auto, blocks, forms, gpu, steps
from tpu.backends.tensorflow.device_loop import DeviceLoop, Waiting
from tpu.backends.tensorflow.replicas import Replicas
from tpu.backends.tensorflow.source import Sample, Source
from tpu.backends.tensorflow.stopwatch import Stopwatch
from tpu.backends.tensorflow.variables import State
from tpu.data.inputs import empty_dataset
from tpu.options import FORMS


class Program:
    """Chooses the form once for a run, and traces it once for each stage.

    Args:
        asked: A form, or `auto`.
        stop: The flag that interrupts a loop.

    Attributes:
        form: The loop form, once it is chosen or restored.
        batch_size: The size of a full batch. In a block form the weights' bits depend on it.
        earlier_block_length: That of the job whose checkpoint was restored.
        waiting: Where its loops say that they wait for input, if they can be left early.
    """

    def __init__(
        self,
        model: keras.Model,
        source: Source,
        replicas: Replicas,
        asked: str,
        stop: tf.Variable,
        clock: Clock,
    ) -> None:
        self.form: str | None = None
        self.batch_size: int | None = None
        self.earlier_block_length: int | None = None
        self.waiting = Waiting() if replicas.can_leave_a_loop else None
        # A TPU runs behind its host, so the host's waits need not be the steps'.
        self._stopwatch = None if replicas.is_tpu else Stopwatch.if_possible()
        self._left_form: str | None = None
        self._model = model
        self._source = source
        self._replicas = replicas
        self._asked = asked
        self._stop = stop
        self._clock = clock
        self._sample: Sample | None = None
        self._layout: blocks.Blocks | None = None
        self._loops: dict[str, DeviceLoop] = {}
        self._trace_secs = 0.0

    @functools.cached_property
    def step(self) -> steps.Step:
        source = self._source
        steps.build(
            self._model, source.data.batch_spec(source.dataset.element_spec), self._replicas
        )
        spec, began = source.data.batch_spec(source.spec), self._clock.now()
        step = steps.Step(self._model, "train_step", spec, self._replicas)
        self._trace_secs = self._clock.now() - began
        return step

    @functools.cached_property
    def state(self) -> State:
        return State(self._model, self.step, self._replicas)

    def build_in_passing(self) -> None:
        """For a stage that is over. A step of one's own may build what later stages leave idle."""
        if overrides(self._model, keras.Model, "train_step"):
            _ = self.step
            self.forget_traces()

    def forget_traces(self) -> None:
        vars(self).pop("step", None)
        vars(self).pop("state", None)
        self._loops.clear()

    def inspect_data(self) -> None:
        """Looks at the data once it is open, and refuses a form that cannot work on it."""
        name = self.form if self._asked == "auto" else self._asked
        if self._replicas.is_local and name in (None, *forms.BLOCK_FORMS):
            self._take_sample()
        elif self._source.hides_its_data:
            self._source.sample(most=1)
        if self._asked != "auto" and (reason := self._why_not(self._asked)):
            raise UsageError(f"loop_form={self._asked} cannot serve: {reason}. Use auto or graph.")
        if self.form and (name != self.form or self._why_not(self.form)):
            self._left_form, self.form = self.form, None
        # Trials need a sample, and a resume must know by now how its batches are read.
        may_try = self._asked == "auto" and self._sample and not self._source.first_step
        if self.form is None and not may_try:
            self.form = self._first_form()

    def caveats(self) -> list[str]:
        found = [
            f"The train step draws from {op}, whose state cannot be saved, so a resumed run will "
            "differ. Use keras.random with a SeedGenerator."
            for op in forms.unsaved_random_ops(self.step)[:1]
        ]
        found += gpu.caveats()
        if self._left_form:
            found.append(
                f"The run began in the loop form {self._left_form} and goes on in {self.form}, so "
                "it will not match an unbroken run bit for bit."
            )
        return found

    def items(self, batches: Any, form: str | None = None) -> Any:
        """What a form's loop iterates over, from a dataset or an open iterator of batches."""
        layout = forms.blocks_of(form or self.form, self._layout)
        return layout.stack(batches) if layout else batches

    @property
    def block_length(self) -> int | None:
        layout = forms.blocks_of(self.form, self._layout)
        return layout.length if layout else None

    def take_on(self, block_length: int | None) -> bool:
        """Stacks batches as an earlier job did, and returns whether the form allows that."""
        if not (self._layout and self.form in forms.BLOCK_FORMS):
            return block_length is None
        self._layout = dataclasses.replace(self._layout, length=block_length or 1)
        return True

    @property
    def has_sample(self) -> bool:
        return self._sample is not None

    def choose_form(self, engine: Engine) -> None:
        if self.form is None:
            self.form = self._first_form()
            # A trial would repeat a step's side effects, and use up its unsaved random numbers.
            ops = forms.unsaved_random_ops(self.step)
            can_try = self._layout and not (ops or forms.host_ops(self.step) or self.step.is_eager)
            if can_try and self.form == "graph" and (op := self.step.check_that_xla_drops()):
                logger.info(
                    "XLA would not check the values that reach the step's %s, so no other loop "
                    "form is tried. If they are sure to be right, compile with jit_compile=True.",
                    op,
                )
            elif can_try:
                self.form = self._fastest(engine, self.form)
        logger.info("Loop form: %s.", self.form)
        self._loops = {name: loop for name, loop in self._loops.items() if name == self.form}
        if not self._unrolls:
            self._sample = None

    def chosen_loop(self) -> DeviceLoop:
        assert self.form
        if self.form not in self._loops:
            if self.form != "graph" and (reason := self._why_not("xla")):
                raise UsageError(
                    f"The loop form {self.form} cannot serve this stage: {reason}. "
                    "Resume with loop_form=graph."
                )
            if self._unrolls:
                self._check_unrolling()
        return self.loop(self.form)

    def loop(self, name: str) -> DeviceLoop:
        if name not in self._loops:
            look_up = self._source.data.look_up
            form = forms.make(name, self.step, self._replicas, self._layout, look_up)
            endless = self._source.is_one_endless_stream and not self.waiting
            self._loops[name] = DeviceLoop(
                form,
                self._stop,
                self._clock,
                endless=endless,
                waiting=self.waiting,
                stopwatch=self._stopwatch,
            )
        return self._loops[name]

    def _take_sample(self) -> None:
        source = self._source
        self._sample = sample = source.sample()
        if not (source.first_step or sample.batches):
            raise empty_dataset("train")
        if sample.batches and not blocks.why_not_stackable(source.spec, sample):
            if source.data.look_up:
                most = blocks.most_row_batches(sample)
            else:
                most = blocks.most_batches(sample, self.earlier_block_length)
            self._layout = blocks.Blocks.for_sample(
                source.spec, sample, most, source.steps_per_epoch, self.batch_size
            )
            self.batch_size = self._layout.batch_size

    def _why_not(self, name: str) -> str | None:
        return forms.why_not(name, self.step, self._replicas, self._sample)

    def _first_form(self) -> str:
        if self._asked != "auto":
            return self._asked
        return "xla" if self._model.jit_compile and not self._why_not("xla") else "graph"

    def _fastest(self, engine: Engine, first: str) -> str:
        assert self._sample and self._layout
        names = FORMS if self._layout.length > 1 else ("graph", "xla")
        last, total = engine.max_iters, engine.config.total_time_budget
        stakes = auto.Stakes(
            # With an end of its own, a run outlasts this job.
            run_secs=total or (engine.time_left if last is None else math.inf),
            steps_left=math.inf if last is None else last - engine.iter,
            job_secs=engine.expected_job_secs,
            input_secs=self._sample.secs_per_batch,
            trace_secs=self._trace_secs,
            time_left=lambda: engine.time_left,
            cancelled=lambda: engine.stop_is_near,
        )
        others = [name for name in names if name != first and not self._why_not(name)]
        return self._trials().choose(first, others, stakes)

    @property
    def _unrolls(self) -> bool:
        length = self._layout.length if self._layout else 0
        return self.form == "unrolled" and length >= forms.UNROLL

    def _check_unrolling(self) -> None:
        """Each trace of the step is checked: a stage may bring another optimizer."""
        if forms.unsaved_random_ops(self.step):
            return  # No two runs of it agree anyway.
        if not self._trials().check_unrolling():
            logger.warning(
                "XLA rounds this model's unrolled steps differently from single ones. To keep the "
                "weights the same for any loop size, `unrolled` takes one step to each XLA call."
            )

    def _trials(self) -> auto.Trials:
        assert self._sample
        sized = [(tf.nest.flatten(batch)[0].shape[0], batch) for batch in self._sample.batches]
        largest = max(size for size, _ in sized)
        held = self._source.dataset_of([batch for size, batch in sized if size == largest])
        held = held.cache()
        list(held)  # TensorFlow would warn of a cache that a short trial leaves half filled.
        items = functools.partial(self.items, held.repeat())
        return auto.Trials(self.step, self.state, self.loop, items, self._clock)
