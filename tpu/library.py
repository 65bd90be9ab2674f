"""The front door for scripts and notebooks. Nothing here imports a framework before it must."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from budget import Hook, Stage, Trigger, log
from budget.control.host import Host
from budget.errors import UsageError
from budget.store.summary import Result
from budget.timing.clock import Clock
from budget.timing.durations import parse_duration
from tpu import cloud
from tpu.backends import choice
from tpu.options import FitOptions, SetupOptions
from tpu.task import Task, refuse_keras_keywords

if TYPE_CHECKING:
    import keras

    from tpu.jax_model import JaxModel


def fit(
    model: keras.Model | JaxModel,
    train: Any = None,
    validation: Any = None,
    *,
    batch_size: int | None = None,
    shuffle: bool | None = None,
    class_weight: Mapping[int, float] | None = None,
    validation_split: float | None = None,
    steps_per_epoch: int | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    hooks: Sequence[Hook] = (),
    stages: Sequence[Stage] = (),
    stop_when: Trigger | None = None,
    verbose: bool = True,
    clock: Clock | None = None,
    **options: Any,
) -> Result:
    """Trains `model` under its own strategy, and returns what `summary.json` holds.

    The budget starts at the call. It returns only if the run has finished or its time is up.

    >>> result = fit(model, (x, y), validation_split=0.1, time_budget="10m", model_dir="runs/a")

    Args:
        model, train, validation, and the keywords up to stop_when: See `Task`.
        verbose: Whether to show progress. Warnings are shown either way.
        clock: The source of time. Tests pass a `budget.ManualClock`.
        **options: Named as the flags: `model_dir`, `time_budget`, `target_loop_secs` and so on.

    Raises:
        budget.UsageError: For bad input. It is a `ValueError`.
        budget.Stopped: After the save that follows a signal, a pause or a lost TPU. It is a
            `SystemExit`. Ctrl-C saves too, and raises `KeyboardInterrupt`.
        budget.DivergedError: If the weights are not finite, or the loss stays so.
    """
    clock = clock or Clock()
    host = Host(started_at=clock.now())
    refuse_keras_keywords(options)
    for field in dataclasses.fields(SetupOptions):
        if field.name in options:
            raise UsageError(
                f"{field.name} must be settled before the model is made: pass it to tpu.connect()."
            )
    task = Task(
        model,
        train,
        validation,
        steps_per_epoch,
        callbacks,
        hooks,
        stages,
        stop_when,
        batch_size=batch_size,
        shuffle=shuffle,
        class_weight=class_weight,
        validation_split=validation_split,
    )
    from tpu import assembly

    return assembly.run(task, FitOptions.from_keywords(options), host, clock, verbose=bool(verbose))


def connect(
    strategy: str = "auto",
    *,
    timeout: float | str = cloud.WAIT_SECS,
    credentials: Any = "default",
    clock: Clock | None = None,
    **options: Any,
) -> Any:
    """Gives a script or notebook the strategy that the flags would. Call it before the model.

    >>> with connect(tpu="local", precision="bfloat16", seed=0).scope():
    ...     model = make_compiled_model()

    Args:
        strategy: `auto`, `default`, `gpu`, `mirrored`, `multi_worker` or `tpu`.
        timeout: How long to wait for a named TPU to become ready.
        credentials: For the Cloud TPU API, if not the application's default ones.
        clock: As for `fit`.
        **options: `backend`, `tpu`, `tpu_zone`, `gcp_project`, `cpu_devices`, `precision`,
            `deterministic` and `seed`.
    """
    clock = clock or Clock()
    setup = SetupOptions.from_keywords({"strategy": strategy, **options})
    with log.shown_in_library(True):
        backend = choice.settle(setup.backend)
        from tpu import assembly

        return assembly.set_up(
            backend, setup, clock, clock.now() + parse_duration(timeout), bool, credentials
        )
