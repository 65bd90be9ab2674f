"""Puts a task, its back end and the engine together. Both front doors end here."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import keras

from budget import Engine, Hook
from budget.errors import UsageError
from budget.job.host import Host
from budget.options.config import Config
from budget.store.files import Drivers
from budget.store.summary import Result
from budget.timing.clock import Clock
from tpu import cloud
from tpu.backends.profile import Profile
from tpu.keras import export
from tpu.keras.callbacks import Callbacks
from tpu.options import FitOptions, SetupOptions
from tpu.task import Task


@dataclasses.dataclass(frozen=True)
class _Backend:
    """A runner, and what goes with it.

    Attributes:
        unchanged: Undoes what its block does to the training state.
        profiler: How to start it and how to stop it.
    """

    runner: Any
    many_workers: bool
    unchanged: Callable[[], contextlib.AbstractContextManager[None]]
    profiler: tuple[Callable[[str], None], Callable[[], None]]
    drivers: Drivers | None = None
    hooks: tuple[Hook, ...] = ()


def import_backend() -> None:
    importlib.import_module(f"tpu.backends.{'jax' if _keras_is_on_jax() else 'tensorflow'}.runner")


def set_up(
    options: SetupOptions,
    clock: Clock,
    until: float,
    cancelled: Callable[[], object],
    credentials: Any = "default",
) -> Any:
    """Connects the devices. Returns what has a `scope()`, or None if it was cancelled."""
    if _keras_is_on_jax():
        from tpu.backends.jax import connection

        return connection.set_up(options)
    from tpu.backends.tensorflow import strategy

    return strategy.set_up(options, clock, until, cancelled, credentials)


def set_up_late(task: Task, options: SetupOptions) -> None:
    """A binary that was not told its back end learns only from the task that it is JAX."""
    if task.backend == "jax" and not _keras_is_on_jax():
        from tpu.backends.jax import connection

        connection.connect(options)


def run(task: Task, options: FitOptions, host: Host, clock: Clock, verbose: bool | None) -> Result:
    backend = (_on_jax if task.backend == "jax" else _on_tensorflow)(task, options, clock)
    runner = backend.runner
    if backend.many_workers and options.model_dir is None:
        raise UsageError("model_dir is required with many workers: all must use the same folder.")
    config = {field.name: getattr(options, field.name) for field in dataclasses.fields(Config)}
    hooks = list(task.hooks)
    if task.callbacks:
        runner.stages.check_callbacks(task.callbacks)
        export.require_other_files(task.callbacks, options)
        callbacks = Callbacks(
            task, runner, runner.logs, options.eval_every, backend.unchanged, backend.drivers
        )
        hooks += [callbacks, *callbacks.batch_hooks]
        config["eval_every"], runner.callback_caveats = callbacks.eval_every, callbacks.caveats
    if options.profile_steps:
        hooks.append(Profile(*options.profile_steps, *backend.profiler))
    engine = Engine(
        runner,
        hooks=[*hooks, *backend.hooks],
        stages=task.stages,
        stop_when=task.stop_when,
        clock=clock,
        verbose=verbose,
        host=dataclasses.replace(host, drivers=backend.drivers),
        **config,
    )
    with contextlib.closing(runner):
        return engine.run()


def _keras_is_on_jax() -> bool:
    return keras.backend.backend() == "jax"


def _on_tensorflow(task: Task, options: FitOptions, clock: Clock) -> _Backend:
    import tensorflow as tf

    from tpu.backends.tensorflow import gfile, gpu
    from tpu.backends.tensorflow.runner import TensorFlowRunner

    gpu.warn_if_idle()
    runner = TensorFlowRunner(
        task, options.loop_form, clock, options.export, options.may_store_records
    )
    profiler = tf.profiler.experimental
    return _Backend(
        runner,
        runner.replicas.many_workers,
        lambda: runner.program.state.unchanged(),
        (profiler.start, lambda: profiler.stop(save=runner.is_chief)),
        gfile.drivers(),
        (cloud.Monitor(runner.cloud_tpu, clock),) if runner.cloud_tpu else (),
    )


def _on_jax(task: Task, options: FitOptions, clock: Clock) -> _Backend:
    import jax

    from tpu.backends.jax import gpu
    from tpu.backends.jax.runner import JaxRunner

    gpu.warn_if_idle()
    runner = JaxRunner(task, options, clock)
    profiler = jax.profiler.start_trace, jax.profiler.stop_trace
    return _Backend(runner, runner.devices.many_processes, runner.unchanged, profiler)
