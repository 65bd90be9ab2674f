"""The optimizer and the learning rate of each stage."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from budget import Stage
from budget.errors import UsageError, shown
from budget.log import logger
from budget.options.config import Config
from tpu.keras.internals import copy_exclusions, innermost, members_of, schedule_of
from tpu.keras.pacing import Pacing, budget_schedules_of
from tpu.keras.state import optimizers_by_path, optimizers_of
from tpu.schedule import BudgetSchedule

RATE_SETTERS = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)


class Stages:
    """Gives a model the optimizer and the rate of each stage.

    Attributes:
        entered: How many stages this job has entered.
        pacing: This stage's, if its steps follow the engine's pace.
    """

    def __init__(self, model: keras.Model, stages: Sequence[Stage], config: Config) -> None:
        self.entered = 0
        self.pacing: Pacing | None = None
        self._model, self._config = model, config
        self._schedules = list(_planned_schedules(model, stages))
        self._trained: set[int] | None = None
        self._annealed = contextlib.ExitStack()

    @functools.cached_property
    def follow_the_budget(self) -> bool:
        schedules = [*self._schedules, *budget_schedules_of(self._model)]
        return any(isinstance(schedule, BudgetSchedule) for schedule in schedules)

    def why_not_anneal(self, callbacks: Sequence[keras.callbacks.Callback]) -> str | None:
        optimizers = optimizers_by_path(self._model).values()
        setters = [*self._schedules, *filter(None, map(schedule_of, optimizers))]
        setters += [one for one in callbacks if isinstance(one, RATE_SETTERS)]
        if setters:
            return (
                f"{getattr(setters[0], '__name__', type(setters[0]).__name__)} sets the learning "
                "rate too. Take it out, and give the optimizer its peak rate as a number"
            )
        return None if optimizers else "the model has no Keras optimizer"

    def check_callbacks(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        has_schedule = self._schedules or any(map(schedule_of, members_of(self._model.optimizer)))
        for callback in callbacks:
            if isinstance(callback, RATE_SETTERS) and has_schedule:
                raise UsageError(
                    f"{type(callback).__name__} sets the learning rate, but the optimizer has a "
                    "schedule. Use one of the two."
                )

    def enter(self, stage: Stage) -> None:
        """Call it under the strategy's scope."""
        model, trained = self._model, self._trained
        self.entered += 1
        self.close()
        self.note_what_is_trained()
        sets_either = not (stage.optimizer is None and stage.learning_rate is None)
        if sets_either and len(optimizers_of(model)) > 1:
            logger.warning(
                "A stage's optimizer and learning_rate apply to model.optimizer alone. "
                "Change the model's other optimizers in the stage's setup."
            )
        if stage.optimizer is not None:
            _replace(model, keras.optimizers.get(stage.optimizer))
        elif getattr(model.optimizer, "built", False) and trained not in (None, self._trained):
            # A Keras optimizer is bound to its variables. The copy's count starts at 0 like its
            # moments, since Adam's bias correction and the first average both depend on that.
            model.optimizer = _fresh_copy(model.optimizer)
        if (rate := stage.learning_rate) is not None:
            model.optimizer.learning_rate = rate if callable(rate) else float(rate)
        vars(self).pop("follow_the_budget", None)
        scales = self._config.has_a_rate_factor
        self.pacing = Pacing(model, scales=scales) if scales or budget_schedules_of(model) else None
        if self.pacing and self._config.annealer:  # Callbacks see the rate that is in use.
            self._annealed.enter_context(self.pacing.applied())

    def close(self) -> None:
        self._annealed.close()

    def note_what_is_trained(self) -> None:
        """Call it again once a model that had no variables yet is built."""
        self._trained = set(map(id, self._model.trainable_variables)) or None


def _planned_schedules(model: keras.Model, stages: Sequence[Stage]) -> Iterator[Any]:
    """Each schedule that the run will use. It refuses stages that could not be entered."""
    schedule = schedule_of(model.optimizer)
    for stage in stages or [Stage()]:
        if stage.optimizer is not None:
            try:
                schedule = schedule_of(keras.optimizers.get(stage.optimizer))
            except ValueError:
                raise UsageError(
                    f"Stage optimizer: expected a Keras optimizer, got {shown(stage.optimizer)}."
                ) from None
        rate = stage.learning_rate
        if callable(rate):
            schedule = rate
        elif rate is not None and not (isinstance(rate, numbers.Real) and float(rate) >= 0):
            raise UsageError(
                f"Stage learning_rate: expected a number or a schedule, got {shown(rate)}."
            )
        elif rate is not None and schedule is not None:
            raise UsageError(
                f"A stage sets learning_rate={rate}, but the optimizer has a schedule by then. "
                "Give that stage an optimizer of its own."
            )
        if schedule is not None:
            yield schedule


def _fresh_copy(optimizer: keras.Optimizer) -> keras.Optimizer:
    config = optimizer.get_config()
    if (inner := innermost(optimizer)) is not optimizer:
        config["inner_optimizer"] = _fresh_copy(inner)
    elif schedule := schedule_of(optimizer):
        config["learning_rate"] = schedule
    copy = type(optimizer)(**config)
    copy_exclusions(optimizer, copy)
    return copy


def _replace(model: keras.Model, optimizer: keras.Optimizer) -> None:
    scaled = keras.optimizers.LossScaleOptimizer
    if isinstance(model.optimizer, scaled) and not isinstance(optimizer, scaled):
        optimizer = scaled(optimizer)  # As `compile` does for float16.
    model.optimizer = optimizer
