"""The engine's `Runner` for a Keras model or a `JaxModel` on JAX."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import keras
import numpy as np

from budget import Engine, Loop, Runner, Stage
from budget.log import logger
from budget.options.values import OFF
from budget.timing.clock import Clock
from tpu.backends.jax import checkpoint, connection, gpu, readers
from tpu.backends.jax.cache import Cache
from tpu.backends.jax.executor import Context, Executor
from tpu.backends.jax.feed import Feed
from tpu.backends.jax.keras_trainee import KerasTrainee
from tpu.backends.jax.plain_trainee import PlainTrainee
from tpu.backends.jax.program import Tally
from tpu.backends.jax.record import Record
from tpu.backends.jax.steps import FORMS, Steps
from tpu.backends.jax.trainee import Trainee
from tpu.backends.jax.validation import Validation
from tpu.data.inputs import label
from tpu.data.validation_sets import ValidationSets
from tpu.jax_model import JaxModel
from tpu.keras.logs import Logs
from tpu.options import FitOptions
from tpu.state.steps import OF_THE_MACHINE, of_the_steps
from tpu.task import Task

# An input thread that is inside TensorFlow when the interpreter ends would abort the process.
_RELEASE_SECS = 0.2
_POLL_SECS = 0.02


class JaxRunner(Runner):
    """Trains and evaluates a `Task` on its devices.

    Attributes:
        model: The model, for hooks and stages to reach through `engine.runner`.
        logs: What the steps last reported, for callbacks.
        callback_caveats: Those that come of the callbacks.
    """

    self_checked_files = (checkpoint.ARRAYS, checkpoint.ITERATOR)
    machine_settings = OF_THE_MACHINE

    def __init__(self, task: Task, options: FitOptions, clock: Clock) -> None:
        self.model = task.model
        self._inputs = inputs = readers.inputs_of(task)
        self._trainee: Trainee
        if isinstance(task.model, JaxModel):
            self._trainee = PlainTrainee(task, options.export)
        else:
            self._trainee = trainee = KerasTrainee(task, inputs.class_weight, options.export)
            self.stages = trainee.stages
        self.devices = devices = connection.devices_for(self._trainee.arrays())
        self.is_chief = jax.process_index() == 0
        cache = Cache(options.compile_cache != OFF)
        self.compile_cache_folder = cache.folder
        self._context = context = Context(devices, cache, threading.Event(), clock)
        self._feed = Feed(inputs, task.steps_per_epoch, devices)
        sets = {
            name: Validation(label(name), data, inputs, context, self._testing)
            for name, data in inputs.validation.items()
        }
        self._sets = list(sets.values())
        self._validation = sets.get("") or (ValidationSets(sets) if sets else None)
        self.validation_steps = self._validation.length if self._validation else None
        self.logs = Logs()
        self.callback_caveats: Sequence[str] = ()
        self._record = Record(FORMS.get(options.loop_form), devices.describe())
        self._exported, self._may_store_records = options.export, options.may_store_records
        self._engine: Engine | None = None
        self._executor: Executor | None = None
        self._tally: Tally | None = None
        self._stored: checkpoint.Stored | None = None

    @property
    def steps_per_epoch(self) -> int | None:
        return self._feed.steps_per_epoch

    @steps_per_epoch.setter
    def steps_per_epoch(self, steps: int | None) -> None:
        self._feed.steps_per_epoch = steps

    @property
    def has_epochs(self) -> bool:
        return self._feed.has_epochs

    @property
    def has_validation(self) -> bool:
        return self._validation is not None

    @property
    def uses_budget_share(self) -> bool:
        return self._trainee.follows_the_budget

    @property
    def can_interrupt(self) -> bool:
        return not self.devices.many_processes

    @property
    def has_fair_passes(self) -> bool:
        return self._feed.has_fair_passes

    @property
    def compiles_in_data(self) -> bool:
        traces = [*self._steps.training.done.values(), *self._steps.testing.done.values()]
        return any(traced.holds_data for traced in traces)

    @functools.cached_property
    def _first_batch(self) -> Any:
        return self._feed.any_batch()

    @functools.cached_property
    def _steps(self) -> Steps:
        steps = Steps(self._trainee, self._first_batch, self._feed.arrays, self._context)
        self._record.note_finite(steps.state.survey()[:, 1])
        self._trainee.note_written(steps.written)
        return steps

    def _testing(self) -> tuple[Any, Any]:
        return self._steps.state, self._steps.testing

    def enter_stage(self, stage: Stage) -> None:
        self._trainee.enter(stage)
        self._record.stages += 1
        vars(self).pop("_steps", None)
        self._executor = self._tally = None
        if self._validation:
            self._validation.forget_traces()

    def seek(self, step: int) -> Iterator[int]:
        with self._host_call():
            _ = self._steps  # It takes its first batch before the replay can use the data up.
            yield from self._feed.seek(step, self._context.clock)

    def restart_data(self) -> bool:
        return self._feed.restart()

    def prepare(self, engine: Engine) -> None:
        self._engine = engine
        with self._host_call():
            self._record.form = self._record.form or self._steps.fastest_form(engine)
            logger.info("Loop form: %s.", self.describe()["loop_form"])
            self._compile()
            self._trainee.rates()

    def _compile(self) -> Executor:
        assert self._record.form
        self._executor = self._steps.compile(self._record.form)
        self._executor.may_compile = self._has_time_to_compile
        self._note_compiling(self._executor)
        return self._executor

    def _note_compiling(self, executor: Executor) -> None:
        self._record.note_compile_secs(executor.compile_secs + self._steps.trace_secs)

    def _has_time_to_compile(self) -> bool:
        """A new shape of batch just before the deadline is left to the next job."""
        engine, context = self._engine, self._context
        if not engine or self.devices.agree([self._record.compile_secs < engine.time_to_train])[0]:
            return True
        while engine.time_to_train > 0 and not context.stop.is_set():
            context.clock.sleep(_POLL_SECS)
        return False

    def reset_metrics(self) -> None:
        self._tally = None
        self._trainee.reset_metrics()

    def train(self, steps: int) -> Loop:
        with self._host_call():
            is_new = self._executor is None
            executor, state = self._executor or self._compile(), self._steps.state
            if self._engine:
                self._trainee.pace(self._engine)
            leaves, executor.tally = state.take(), self._tally
            try:
                ran = executor.run(leaves, self._feed, steps)
            finally:
                state.put(leaves)
            self._tally = executor.tally
            if ran.compiled:
                self._note_compiling(executor)
            metrics = executor.metrics() | self._trainee.rates()
        rate = metrics.pop("learning_rate", None)
        if ran.steps:
            self.logs.training = {k: v for k, v in metrics.items() if "learning_rate" not in k}
        if ran.error and self.devices.many_processes:
            raise ran.error  # The others are in another call by now, so a save would hang.
        compiled, has_ended = is_new or ran.compiled, self._feed.has_ended
        return Loop(ran.steps, metrics, compiled, has_ended, rate, ran.error, ran.waited_secs)

    def look_ahead(self) -> None:
        with self._host_call():
            self._feed.head(self._context.stop)

    def evaluate(self, first: int, count: int) -> Loop:
        assert self._validation
        with self._host_call():
            loop = self._validation.run(first, count)
        if loop.steps:
            self.logs.testing = loop.metrics
        return loop

    def interrupt(self) -> None:
        if self.can_interrupt:
            self._context.stop.set()

    def agree(self, values: Sequence[float]) -> Sequence[float]:
        with self._host_call():
            return self.devices.agree(values)

    def unchanged(self) -> contextlib.AbstractContextManager[None]:
        return self._steps.state.unchanged()

    def weights_are_finite(self) -> bool:
        with self._host_call():
            return self._record.is_as_finite(self._steps.state.survey()[:, 1])

    def checksum(self) -> object:
        with self._host_call():
            return self._steps.state.survey().tobytes()

    def parts(self) -> Mapping[str, Callable[[str], None]]:
        with self._host_call():
            return self._steps.state.parts(self._steps.written)

    def save(self, folder: str) -> None:
        with self._host_call():
            self._contents().write(folder, self.devices)

    def background_save(self) -> Callable[[str], None] | None:
        with self._host_call():
            contents = self._contents()
        if not contents.can_be_copied:
            return None
        contents = contents.copy() if self.is_chief else contents
        return lambda folder: contents.write(folder, self.devices)

    def _contents(self) -> checkpoint.Contents:
        tally = self._tally and vars(jax.tree.map(lambda one: np.array(one).tolist(), self._tally))
        _, traits = self._steps.computation
        notes = {
            **self._record.get_state(),
            "settings": self._trainee.settings,
            "shapes": self._steps.shapes,
            "traits": traits,
            "data": self._feed.get_state(),
            "metrics": tally,
        }
        iterator = self._feed.bookmark(may_hold_records=self._may_store_records)
        return dataclasses.replace(self._steps.state.to_save(notes), iterator=iterator)

    def verify(self, folder: str) -> None:
        self._stored = checkpoint.Stored(folder)

    def restore(self, folder: str) -> None:
        stored, self._stored = self._stored or checkpoint.Stored(folder), None
        notes = stored.notes
        self._feed.set_state(notes["data"], stored.iterator())
        with self._host_call():
            steps = self._steps
            steps.shapes = notes.get("shapes", steps.shapes)
            steps.state.restore(stored, steps.computation[1])
            self._trainee.after_restore(notes["settings"])
        self._record.set_state(notes)
        if self._trainee.is_eager:
            self._record.caveats.append(
                "With run_eagerly=True or jit_compile=False nothing is traced, so a resume cannot "
                "tell whether the train step is the same."
            )
        self._tally = notes["metrics"] and Tally.from_lists(**notes["metrics"])

    def finalize(self) -> bool:
        with self._host_call():
            return self._trainee.finalize()

    def export(self, folder: str) -> None:
        with self._host_call(), self._steps.state.gathered():
            self._trainee.export(folder)

    def load_export(self, folder: str) -> None:
        self._trainee.load_export(folder)

    def settings(self) -> Mapping[str, Any]:
        steps = self._steps
        computed, _ = steps.computation
        tested = next(iter(steps.testing.done.values()), None)
        loss = (tested.loss_checksum, tested.batch_shapes) if tested else (None, None)
        given = self._trainee.shaping, self._record.stages, self.devices.count
        return {
            **self._trainee.settings,
            **self._inputs.settings(),
            **self._feed.settings(),
            **{name: one for part in self._sets for name, one in part.setting().items()},
            **of_the_steps((computed, steps.shapes), loss, *given),
        }

    def caveats(self) -> Sequence[str]:
        return [
            *self._trainee.caveats,
            *self._record.caveats,
            *self._feed.caveats,
            *gpu.caveats(),
            *self.callback_caveats,
        ]

    def describe(self) -> Mapping[str, Any]:
        kind = None if jax.default_backend() == "cpu" else jax.devices()[0].device_kind
        form = "eager" if self._trainee.is_eager else self._record.form
        return {"loop_form": form, "accelerator_type": kind}

    def describe_platform(self) -> str:
        versions = [jax.__version__, keras.__version__, os.environ.get("XLA_FLAGS")]
        return repr([versions, self.devices.describe(), self._exported])

    def close(self) -> None:
        self._trainee.close()
        self._feed.close(_RELEASE_SECS)
        if self._validation:
            self._validation.close()
        self._inputs.close()
        self._context.cache.close()

    @contextlib.contextmanager
    def _host_call(self) -> Iterator[None]:
        """Lowers the stop flag, and names the errors that come from a lost worker."""
        self._context.stop.clear()
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if self.devices.many_processes and connection.is_about_a_peer(error):
                raise connection.lost(error) from error
            raise
