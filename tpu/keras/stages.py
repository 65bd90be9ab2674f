"""The optimizer and the learning rate of each stage, and the pace of each `BudgetSchedule`."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras

from budget import Engine, Stage
from budget.errors import UsageError, shown
from budget.log import logger
from tpu.keras.internals import copy_exclusions, innermost, members_of, schedule_count, schedule_of
from tpu.keras.state import optimizers_by_path, optimizers_of
from tpu.schedule import BudgetSchedule

RATE_SETTERS = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)


class Stages:
    """Gives a model the optimizer and the rate of each stage, and paces each `BudgetSchedule`.

    Attributes:
        entered: How many stages this job has entered.
    """

    def __init__(self, model: keras.Model, stages: Sequence[Stage]) -> None:
        self.entered = 0
        self._model = model
        self._schedules = list(_planned_schedules(model, stages))
        self._trained: set[int] | None = None
        self._pacings: list[_Pacing] | None = None

    @property
    def follow_the_budget(self) -> bool:
        schedules = [*self._schedules, *map(schedule_of, optimizers_by_path(self._model).values())]
        return any(isinstance(schedule, BudgetSchedule) for schedule in schedules)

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
        _separate_schedules(optimizers_by_path(model).values())
        self._pacings = None

    def note_what_is_trained(self) -> None:
        """Call it again once a model that had no variables yet is built."""
        self._trained = set(map(id, self._model.trainable_variables)) or None

    def pace(self, engine: Engine) -> None:
        """Tells each `BudgetSchedule` how much of the budget is spent, before each loop."""
        if self._pacings is None:  # Only now, since a step may make an optimizer as it is traced.
            self._pacings = [
                _Pacing(optimizer)
                for optimizer in optimizers_by_path(self._model).values()
                if isinstance(schedule_of(optimizer), BudgetSchedule)
            ]
        for pacing in self._pacings:
            pacing.update(engine.progress.step, engine.budget_share, engine.budget_share_per_step)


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


class _Pacing:
    """Paces one optimizer, which a custom step may apply several times a step, or seldom."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer = optimizer
        self._first: tuple[int, int] | None = None  # A step, and the optimizer's count there.

    def update(self, step: int, share: float, share_per_step: float) -> None:
        count = int(schedule_count(self._optimizer).numpy())
        first_step, first_count = self._first = self._first or (step, count)
        updates = count - first_count
        steps_per_update = (step - first_step) / updates if updates > 0 else 1.0
        schedule_of(self._optimizer).pace(count, share, share_per_step * steps_per_update)


def _separate_schedules(optimizers: Iterable[keras.Optimizer]) -> None:
    """A `BudgetSchedule` follows one count, so optimizers that share one each get their own."""
    seen = set()
    for optimizer in optimizers:
        if isinstance(schedule := schedule_of(optimizer), BudgetSchedule):
            if id(schedule) in seen:
                innermost(optimizer).learning_rate = schedule.twin()
            seen.add(id(schedule))
