"""TensorFlow as the runner's `Backend`, for a Keras model under its own strategy."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from budget.overrides import overrides
from budget.store.files import Location
from budget.timing.clock import Clock
from tpu import cloud
from tpu.backends import choice
from tpu.backends.protocols import Backend
from tpu.backends.tensorflow import bundle, gfile, startup, strategy
from tpu.backends.tensorflow.device_loop import Waiting
from tpu.backends.tensorflow.input import (
    FromDataset,
    FromPython,
    ValidationData,
    without_ragged_arrays,
)
from tpu.backends.tensorflow.program import Context, TensorFlowProgram
from tpu.backends.tensorflow.replicas import Replicas
from tpu.data.inputs import Inputs, is_a_dataset, is_a_function
from tpu.data.iterables import FromStep
from tpu.keras.trainee import KerasTrainee
from tpu.options import FORMS, FitOptions
from tpu.state.checkpoint import Values
from tpu.task import Task


class TensorFlowBackend(Backend):
    name = "tensorflow"
    self_checked_files = (bundle.SELF_CHECKED,)

    def __init__(self, task: Task, options: FitOptions, clock: Clock) -> None:
        strategy.warn_of_an_idle_gpu()
        self._options, self._clock = options, clock
        replicas = Replicas(task.model.distribute_strategy)  # First: it lets Keras read a TPU.
        trainee = KerasTrainee(task, options)
        self.inputs = Inputs.of(without_ragged_arrays(task), trainee.rules)
        with tf.device("CPU:0"):
            stop = tf.Variable(False, trainable=False, name="stop")
        waiting = Waiting() if replicas.can_leave_a_loop else None
        self._context = Context(trainee, replicas, clock, stop, waiting, task.steps_per_epoch)

        profiler, named = tf.profiler.experimental, replicas.cloud_tpu
        self.forms = {form: form for form in FORMS}
        self.profiler = profiler.start, lambda: profiler.stop(save=replicas.index == 0)
        self.compile_cache_folder = startup.cache_folder()
        self.accelerator_type = named.accelerator_type if named else None
        self.builds_by_tracing = overrides(task.model, keras.Model, "train_step")
        self.settings = {"replicas": replicas.count}
        self.drivers = gfile.drivers()
        self.hooks = [cloud.Monitor(named, clock)] if named else []

    @property
    def trainee(self) -> KerasTrainee:
        return self._context.trainee

    @property
    def cluster(self) -> Replicas:
        return self._context.replicas

    def source(self, first_step: int) -> FromDataset | FromPython:
        inputs, replicas, clock = self.inputs, self.cluster, self._clock
        may_store, is_given = self._options.may_store_records, not is_a_function(inputs.train)
        # A function's last batch is read again, and checked. Replicas' batches are out of reach.
        is_one_early = not is_given and first_step > 0 and replicas.is_local
        data = inputs.train if is_given else inputs.train(first_step - is_one_early)
        if is_a_dataset(data):
            how = {"is_replayed": is_given, "is_one_early": is_one_early}
            return FromDataset(data, inputs, replicas, clock, may_store_records=may_store, **how)
        reader = data if is_given else FromStep(inputs.train, inputs.rules)
        order = inputs.order(choice.seed(), replicas.agree)
        return FromPython(reader, order, replicas, clock, may_store_records=may_store)

    def validation_set(self, name: str, data: Any) -> ValidationData:
        return ValidationData(name, data, self.inputs.rules, self.cluster)

    def program(self, source: FromDataset | FromPython) -> TensorFlowProgram:
        return TensorFlowProgram(self._context, source)

    def read(self, folder: str, notes: Mapping[str, Any], is_a_part: bool) -> Values:
        return bundle.read(folder, notes)

    def set_stop(self, is_set: bool) -> None:
        with contextlib.suppress(tf.errors.OpError):  # A remote device may be gone.
            self._context.stop.assign(is_set)

    def steps_while_waiting(self) -> int | None:
        return self._context.waiting.after_steps if self._context.waiting else None

    def reaches(self, url: str) -> bool:
        # One driver serves a whole run, but the hosts of a pod cannot write to our local copy.
        is_ours = isinstance(Location.at(url, self.drivers).driver, gfile.GFileSystem)
        return is_ours or (self.cluster.is_tpu and url.startswith("gs://"))

    def platform(self) -> list[object]:
        details = tf.config.experimental.get_device_details
        gpus = list(map(details, tf.config.list_physical_devices("GPU")))
        return [tf.__version__, keras.__version__, gpus, self.accelerator_type, self.cluster.count]

    def close(self) -> None:
        self.trainee.close()
        self.inputs.close()
        startup.clear_the_cache()


make, set_up = TensorFlowBackend, strategy.set_up
