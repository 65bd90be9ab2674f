"""Calls one method of some callbacks, and answers what they do in it."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback

from budget import Engine
from budget.errors import UsageError
from budget.log import logger
from tpu.keras import internals, monitors
from tpu.keras.state import optimizers_by_path

_USE_STAGES = "Use stages=[budget.Stage(...), ...], with a setup function or an optimizer for that."


class Caller:
    """Passes on a stop and added logs, and refuses changes that the traced step would miss."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._warned: set[int] = set()

    def call(
        self,
        engine: Engine,
        callbacks: Iterable[Callback],
        method: str,
        *index: int,
        logs: dict[str, Any],
        stale: Mapping[str, Any] | None = None,
    ) -> None:
        """`index` is the epoch or the batch. `stale` are the `logs` of earlier weights."""
        given = set(logs)
        for callback in callbacks:
            with self._watching(engine, callback, method):
                if monitors.lacks_its_score(callback, method, logs, stale or {}):
                    self._call_without_score(callback, method, index, logs)
                else:
                    getattr(callback, method)(*index, logs)
        prefix = "val_" if method.startswith("on_test") else ""
        engine.log_metrics(
            {
                prefix + name.removeprefix(prefix): value
                for name, value in logs.items()
                if name not in given and _is_metric(name, value)
            }
        )
        if self._model.stop_training:
            engine.request_stop()

    def _call_without_score(
        self, callback: Callback, method: str, index: tuple[int, ...], logs: dict[str, Any]
    ) -> None:
        if not monitors.saves_the_best(callback):  # These do nothing, and Keras warns.
            others = {name: value for name, value in logs.items() if name != callback.monitor}
            getattr(callback, method)(*index, others)
            logs.update(others)
        elif id(callback) not in self._warned:  # This one would overwrite the best model.
            self._warned.add(id(callback))
            logger.warning(
                "%s saves nothing where there is no %s for the present weights, as now.",
                type(callback).__name__,
                callback.monitor,
            )

    @contextlib.contextmanager
    def _watching(self, engine: Engine, callback: Callback, method: str) -> Iterator[None]:
        model, who = self._model, f"{type(callback).__name__}.{method}"
        compilation = internals.compilation_of(model)
        weights = [] if model.run_eagerly else model.weights
        trainable = [weight.trainable for weight in weights]
        try:
            yield
        except (AttributeError, TypeError) as error:
            schedules = map(internals.schedule_of, optimizers_by_path(model).values())
            setter = "anneal does too" if engine.config.annealer else "the optimizer has a schedule"
            has_one = engine.config.annealer or any(schedules)
            if internals.is_about_setting_a_schedule(error) and has_one:
                raise UsageError(
                    f"{who} sets the learning rate, but {setter}. Use one of the two."
                ) from error
            raise
        if method == "on_train_end":
            return
        if not all(map(operator.is_, compilation, internals.compilation_of(model))):
            raise UsageError(
                f"{who} compiled the model again, or replaced its optimizer or schedule. The step "
                f"is traced by then, and would not follow. {_USE_STAGES}"
            )
        if trainable != [weight.trainable for weight in weights]:
            raise UsageError(
                f"{who} changed which weights are trainable. The step is traced by then, and "
                f"would not follow. {_USE_STAGES}"
            )


def _is_metric(name: object, value: Any) -> bool:
    """Logs may hold anything, and rates have their columns already."""
    if not isinstance(name, str) or name.startswith("learning_rate"):
        return False
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return False
    return array.size > 0 and np.can_cast(array.dtype, np.float64, "same_kind")
