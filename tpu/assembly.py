"""Puts a task, its back end and the engine together. Both front doors end here."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

from budget import Engine
from budget.control.host import Host
from budget.errors import UsageError
from budget.options.config import Config
from budget.store.summary import Result
from budget.timing.clock import Clock
from tpu.backends import choice
from tpu.backends.profile import Profile
from tpu.backends.protocols import Backend
from tpu.options import FitOptions, SetupOptions
from tpu.runner import TaskRunner
from tpu.task import Task, require_backend


def backend_named(name: str) -> Any:
    """Its module `backend`, which has `set_up` and `make`. It imports the framework."""
    require_backend(name)
    return importlib.import_module(f"tpu.backends.{name}.backend")


def set_up(
    backend: str,
    options: SetupOptions,
    clock: Clock,
    until: float,
    cancelled: Callable[[], object],
    credentials: Any = "default",
) -> Any:
    """Connects the devices. Returns what has a `scope()`, or None if it was cancelled."""
    connection = backend_named(backend).set_up(options, clock, until, cancelled, credentials)
    choice.set_defaults(options.precision, options.seed)
    return connection


def run(task: Task, options: FitOptions, host: Host, clock: Clock, verbose: bool | None) -> Result:
    with contextlib.ExitStack() as stack:
        backend: Backend = backend_named(task.backend).make(task, options, clock)
        stack.callback(backend.close)
        if backend.cluster.many_workers and options.model_dir is None:
            raise UsageError(
                "model_dir is required with many workers: all must use the same folder."
            )
        runner = stack.enter_context(contextlib.closing(TaskRunner(task, backend, options, clock)))
        config = {field.name: getattr(options, field.name) for field in dataclasses.fields(Config)}
        hooks = list(task.hooks)
        if task.callbacks:
            callbacks = _as_a_hook(task, runner, options)
            hooks += [callbacks, *callbacks.batch_hooks]
            config["eval_every"], runner.callback_caveats = callbacks.eval_every, callbacks.caveats
        if options.profile_steps:
            hooks.append(Profile(*options.profile_steps, *backend.profiler))
        return Engine(
            runner,
            hooks=[*hooks, *backend.hooks],
            stages=task.stages,
            stop_when=task.stop_when,
            clock=clock,
            verbose=verbose,
            host=dataclasses.replace(host, drivers=backend.drivers),
            **config,
        ).run()


def _as_a_hook(task: Task, runner: TaskRunner, options: FitOptions) -> Any:
    """Only a Keras model has callbacks."""
    from tpu.keras import export
    from tpu.keras.callbacks import Callbacks

    trainee: Any = runner.backend.trainee
    trainee.stages.check_callbacks(task.callbacks)
    export.require_other_files(task.callbacks, options)
    return Callbacks(
        task, runner, runner.logs, options.eval_every, runner.unchanged, runner.backend.drivers
    )
