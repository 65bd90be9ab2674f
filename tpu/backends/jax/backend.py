"""JAX as the runner's `Backend`, for a Keras model or a `JaxModel`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping
from typing import Any

import jax

from budget.options.values import OFF
from budget.timing.clock import Clock
from tpu.backends import choice
from tpu.backends.jax import archive, connection
from tpu.backends.jax.devices import Devices
from tpu.backends.jax.executor import Cache, Context
from tpu.backends.jax.input import FromPython, ValidationData
from tpu.backends.jax.plain_trainee import PlainTrainee
from tpu.backends.jax.program import JaxProgram
from tpu.backends.jax.state import PureTrainee
from tpu.backends.protocols import Backend
from tpu.data.inputs import Inputs, is_a_dataset, is_a_function
from tpu.data.iterables import FromStep
from tpu.data.source import Source
from tpu.jax_model import JaxModel
from tpu.options import FitOptions
from tpu.state.checkpoint import Values
from tpu.task import Task


class JaxBackend(Backend):
    name = "jax"
    self_checked_files = (archive.ARRAYS,)
    # The one whose `process_id` is 0. On a TPU pod, its `process_index()` may be any.
    caches_on_one_worker = True

    def __init__(self, task: Task, options: FitOptions, clock: Clock) -> None:
        connection.warn_of_an_idle_gpu()
        self._options, self._trainee = options, _trainee_of(task, options)
        self.inputs = Inputs.of(task, self._trainee.rules)
        devices = connection.devices_for(self._trainee.arrays())
        cache = Cache(options.compile_cache != OFF)
        self._context = Context(devices, cache, threading.Event(), clock)

        self.forms = {"graph": "xla", "xla": "xla", "fused": "fused", "unrolled": "fused"}
        self.profiler = jax.profiler.start_trace, jax.profiler.stop_trace
        self.compile_cache_folder = cache.folder
        is_cpu = jax.default_backend() == "cpu"
        self.accelerator_type = None if is_cpu else jax.devices()[0].device_kind

    @property
    def trainee(self) -> PureTrainee:
        return self._trainee

    @property
    def cluster(self) -> Devices:
        return self._context.devices

    def source(self, first_step: int) -> Source:
        inputs, context, may_store = self.inputs, self._context, self._options.may_store_records
        if is_a_dataset(data := inputs.train):
            from tpu.backends.jax.datasets import FromDataset

            return FromDataset(inputs, context.clock, context.stop, may_store_records=may_store)
        reader = FromStep(data, inputs.rules) if is_a_function(data) else data
        order = inputs.order(choice.seed(), context.devices.agree)
        return FromPython(reader, order, context.devices, context.stop, may_store_records=may_store)

    def validation_set(self, name: str, data: Any) -> ValidationData:
        if is_a_dataset(data):
            from tpu.backends.jax.datasets import validation_set

            return validation_set(name, data, self.inputs.rules, self._context.stop)
        return ValidationData(name, data, data.length, self._context.stop)

    def program(self, source: Any) -> JaxProgram:
        return JaxProgram(self._trainee, source, self._context)

    def read(self, folder: str, notes: Mapping[str, Any], is_a_part: bool) -> Values:
        return archive.read(folder, notes, is_a_part)

    def set_stop(self, is_set: bool) -> None:
        self._context.stop.set() if is_set else self._context.stop.clear()

    def platform(self) -> list[object]:
        keras = (
            None if isinstance(self._trainee, PlainTrainee) else sys.modules["keras"].__version__
        )
        return [jax.__version__, keras, self.cluster.describe()]

    def close(self) -> None:
        self._trainee.close()
        self.inputs.close()
        self._context.cache.close()


def _trainee_of(task: Task, options: FitOptions) -> PureTrainee:
    if isinstance(task.model, JaxModel):
        return PlainTrainee(task, options)
    from tpu.backends.jax.keras_trainee import PureKerasTrainee

    return PureKerasTrainee(task, options)


make, set_up = JaxBackend, connection.set_up
