"""The engine's `Runner` for a Keras model on TensorFlow."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from budget import Engine, Loop, Runner, Stage
from budget.store.files import Location
from budget.timing.clock import Clock
from tpu import cloud
from tpu.backends.tensorflow import bookmark, bundle, datasets, faults, gfile, xla_cache
from tpu.backends.tensorflow.bundle import Write
from tpu.backends.tensorflow.feed import Feed
from tpu.backends.tensorflow.hang import Hangs
from tpu.backends.tensorflow.program import Program
from tpu.backends.tensorflow.replicas import Replicas, static_batch_size
from tpu.backends.tensorflow.seeker import Seeker
from tpu.backends.tensorflow.source import Source
from tpu.backends.tensorflow.train_data import TrainData
from tpu.backends.tensorflow.validation import Validation
from tpu.data.batches import Rules
from tpu.data.inputs import Inputs, empty_dataset
from tpu.data.validation_sets import ValidationSets
from tpu.keras import export, state
from tpu.keras.logs import Logs
from tpu.keras.settings import Settings
from tpu.keras.stages import Stages
from tpu.state import headroom
from tpu.state.steps import OF_THE_MACHINE, of_the_steps
from tpu.task import Task


class TensorFlowRunner(Runner):
    """Trains and evaluates a `Task` under its model's strategy.

    Attributes:
        model: The model, for hooks and stages to reach through `engine.runner`.
        logs: What the steps last reported, for callbacks.
        callback_caveats: Those that come of the callbacks.
    """

    self_checked_files = (bundle.SELF_CHECKED, bookmark.SELF_CHECKED)
    machine_settings = OF_THE_MACHINE

    def __init__(
        self,
        task: Task,
        loop_form: str,
        clock: Clock,
        exported: str = "model",
        may_store_records: bool = True,
    ) -> None:
        self.model = model = task.model
        self.replicas = replicas = Replicas(model.distribute_strategy)
        self.is_chief = replicas.is_chief
        self.cloud_tpu = cloud.tpu_of(replicas.strategy)
        self._settings = Settings(task)
        self.stages = Stages(model, task.stages)
        with tf.device("CPU:0"):
            self._stop = tf.Variable(False, trainable=False, name="stop")
        self._stop_is_set = False
        self._inputs = inputs = Inputs.of(
            datasets.without_ragged_arrays(task), tf.data.Dataset, Rules()
        )
        self.source = Source(TrainData(inputs, replicas), task.steps_per_epoch, replicas, clock)
        self.program = Program(model, self.source, replicas, loop_form, self._stop, clock)
        sets = {
            name: Validation(model, dataset, self.program, replicas, self._stop, clock, sums)
            for name, dataset, sums in datasets.for_validation(inputs, replicas)
        }
        self._sets = list(sets.values())
        self.validation = sets.get("") or (ValidationSets(sets) if sets else None)
        self.validation_steps = self.validation.length if self.validation else None
        self._feed = Feed(self.source, self.program)
        self._seeker = Seeker(
            self.source, self._feed, self.program, replicas, clock, may_bookmark=may_store_records
        )
        self._step = 0
        self._hangs = Hangs(self._feed, self.program.waiting)
        self._callbacks = task.callbacks
        self.logs = Logs()
        self.callback_caveats: Sequence[str] = ()
        self._exported = exported
        self._exporter = export.Exporter(model, exported)
        self._engine: Engine | None = None
        self._has_trained = False
        self._stored: bundle.Stored | None = None
        self.compile_cache_folder = xla_cache.folder()

    @property
    def steps_per_epoch(self) -> int | None:
        return self.source.steps_per_epoch

    @steps_per_epoch.setter
    def steps_per_epoch(self, steps: int | None) -> None:
        self.source.steps_per_epoch = steps

    @property
    def has_epochs(self) -> bool:
        return self.source.has_epochs

    @property
    def has_validation(self) -> bool:
        return self.validation is not None

    @property
    def uses_budget_share(self) -> bool:
        return self.stages.follow_the_budget

    @property
    def can_interrupt(self) -> bool:
        return self.replicas.can_leave_a_loop

    @property
    def has_fair_passes(self) -> bool:
        return self.source.pipeline.is_fair

    @property
    def compiles_in_data(self) -> bool:
        return self.program.step.holds_data

    def enter_stage(self, stage: Stage) -> None:
        with self._training_call(), self.replicas.strategy.scope():
            self.stages.enter(stage)
        self.program.forget_traces()
        if self._stored and self.stages.entered < self._stored.notes.get("stages_entered", 0):
            self.source.first_step = self._stored.notes["step"]
            self.program.build_in_passing()
            self.stages.note_what_is_trained()
        self._has_trained = False
        if self.validation:
            self.validation.forget_traces()

    def seek(self, step: int) -> Iterator[int]:
        with self._host_call():
            yield from self._seeker.seek(step)
            if not (self._step or self.program.has_sample or self.source.is_one_endless_stream):
                cursor = self._feed.open()
                if cursor is None or (batch := cursor.peek()) is None:
                    raise empty_dataset("train")
                self.replicas.check_batch(batch)

    def restart_data(self) -> bool:
        with self._host_call():
            return self._seeker.restart()

    def prepare(self, engine: Engine) -> None:
        self._engine = engine
        with self._training_call():
            self.program.choose_form(engine)
            self._feed.run(0)  # This traces the loop, and waits for the first batch.
            self.program.step.read_metrics()
        self.stages.note_what_is_trained()

    def reset_metrics(self) -> None:
        with self._training_call():
            self.program.step.reset_metrics()

    def train(self, steps: int) -> Loop:
        # XLA compiles only once a step runs, and the input's queues are still filling.
        is_first, self._has_trained = not self._has_trained, True
        with self._training_call():
            if self._engine:
                self.stages.pace(self._engine)
            with self._hangs.during(self._step, trains=True):
                ran = self._feed.run(steps)
            self._step += ran.steps
            metrics, rates = self.program.step.read_metrics()
        if ran.steps:
            self.logs.training = metrics
        rate = rates.pop("learning_rate", None)
        compiled = is_first or ran.compiled
        return Loop(
            ran.steps, {**metrics, **rates}, compiled, ran.ended, rate, ran.error, ran.waited_secs
        )

    def steps_before_hang(self) -> int | None:
        return self._hangs.find() if self._stop_is_set else None

    def look_ahead(self) -> None:
        with self._host_call():
            self._feed.look_ahead()

    def evaluate(self, first: int, count: int) -> Loop:
        assert self.validation
        with self._host_call(), self._hangs.during(self._step, trains=False):
            loop = self.validation.run(first, count)
        if loop.steps:
            self.logs.testing = loop.metrics
        return loop

    def close(self) -> None:
        """Stops the input pipelines, which would else wait for the garbage collector."""
        self._settings.note_the_end()
        self._feed.close()
        if self.validation:
            self.validation.close()
        self._inputs.close()
        xla_cache.clear()

    def interrupt(self) -> None:
        if not self.replicas.many_workers:
            with contextlib.suppress(tf.errors.OpError):  # A remote device may be gone.
                self._stop.assign(True)
            self._stop_is_set = True

    def agree(self, values: Sequence[float]) -> Sequence[float]:
        with self._host_call():
            return self.replicas.agree(values)

    def weights_are_finite(self) -> bool:
        with self._host_call():
            return state.weights_are_finite(self.model)

    def reaches(self, url: str) -> bool:
        # One driver serves a whole run, but the hosts of a pod cannot write to our local copy.
        is_ours = isinstance(Location.at(url, gfile.drivers()).driver, gfile.GFileSystem)
        return is_ours or (self.replicas.is_tpu and url.startswith("gs://"))

    def save(self, folder: str) -> None:
        with self._training_call():
            self._writer(self.program.state.writer)(folder)

    def background_save(self) -> Callable[[str], None] | None:
        with self._training_call():
            held = self.program.state
            [fits] = self.replicas.agree([headroom.has_room_for(held.bytes_for_a_copy)])
            return self._writer(held.copy_writer) if fits else None

    def _writer(self, for_variables: Callable[[Mapping[str, Any]], Write]) -> Write:
        hang = self._hangs.own
        step = hang.step if hang else self._step
        data, mark = self._seeker.mark(hang.batches if hang else None)
        # With these notes, a later job computes the very same bits.
        write_variables = for_variables(
            {
                "step": step,
                "stages_entered": self.stages.entered,
                "loop_form": self.program.form if step else None,
                "batch_size": self.program.batch_size,
                "block_length": self.program.block_length,
                "settings": self._settings.values,
                "data": data,
            }
        )

        def write(folder: str) -> None:
            if mark:
                mark.write(folder)
            write_variables(folder)

        return write

    def parts(self) -> Mapping[str, Callable[[str], None]]:
        with self._training_call():
            return self.program.state.parts()

    def verify(self, folder: str) -> None:
        self._stored = bundle.read(folder)

    def restore(self, folder: str) -> None:
        stored, self._stored = self._stored or bundle.read(folder), None
        notes = stored.notes
        self.source.first_step = self._step = notes["step"]
        self._seeker.restore(folder, notes.get("data"), self._step)
        self.program.form, self.program.batch_size = notes["loop_form"], notes["batch_size"]
        self.program.earlier_block_length = notes.get("block_length")
        with self._host_call():
            self.program.state.restore(stored)
            with self.replicas.strategy.scope():
                self._settings.override_restored(notes.get("settings"), self.stages.entered)

    def finalize(self) -> bool:
        with self._host_call(), self.replicas.strategy.scope():
            return export.finalize(self.model, self._callbacks)

    def checksum(self) -> object:
        with self._host_call():
            return export.checksum(self.model)

    def export(self, folder: str) -> None:
        with self._training_call():
            self._exporter.write(folder)

    def load_export(self, folder: str) -> None:
        self._exporter.load_weights(folder)

    def settings(self) -> Mapping[str, Any]:
        size = (
            static_batch_size(self.source.dataset.element_spec) or self.source.pipeline.batch_size
        )
        data = {**self._inputs.settings(), "batch_size": self.source.data.batch_size or size}
        with self._host_call():
            data |= self._seeker.settings()
            step = self.program.step
            tested = self._sets[0].traced_step if self._sets else None
            computed, loss = step.computation[0], tested.loss_checksum if tested else None
        given = self.stages.entered, self.replicas.count
        return {
            **self._settings.values,
            "replicas": self.replicas.count,
            **data,
            **{name: one for part in self._sets for name, one in part.setting().items()},
            **of_the_steps(
                (computed, step.spec),
                (loss, tested and tested.spec),
                self._settings.shaping,
                *given,
            ),
        }

    def caveats(self) -> Sequence[str]:
        return [
            *self.program.state.caveats(),
            *self._settings.caveats,
            *self.program.caveats(),
            *self.source.pipeline.caveats,
            *self.source.data.caveats,
            *self._seeker.caveats,
            *self.callback_caveats,
        ]

    def describe(self) -> Mapping[str, Any]:
        form = "eager" if self.model.run_eagerly else self.program.form
        kind = self.cloud_tpu.accelerator_type if self.cloud_tpu else None
        return {"loop_form": form, "accelerator_type": kind}

    def describe_platform(self) -> str:
        gpus = map(
            tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU")
        )
        devices = [*gpus, self.describe()["accelerator_type"], self.replicas.count]
        versions = [tf.__version__, keras.__version__, os.environ.get("XLA_FLAGS")]
        return repr([versions, devices, self._exported])

    @contextlib.contextmanager
    def _training_call(self) -> Iterator[None]:
        """A host call that needs the training state, which an unfinished evaluation has changed."""
        with self._host_call():
            if self.validation:
                self.validation.leave()
            yield

    @contextlib.contextmanager
    def _host_call(self) -> Iterator[None]:
        """Lowers the stop flag, and names the errors that come from a lost device or worker."""
        with faults.named(self.cloud_tpu, self.replicas):
            if self._stop_is_set and not self._hangs.own:  # A call that hangs must stay stopped.
                self._stop_is_set = False
                self._stop.assign(False)
            yield
