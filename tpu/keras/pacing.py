"""Keeps each optimizer's `BudgetSchedule` in step with the budget."""

from __future__ import annotations

from collections.abc import Iterable

import keras

from tpu.keras.internals import innermost, schedule_count, schedule_of
from tpu.schedule import BudgetSchedule


class Pacing:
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


def separate_schedules(optimizers: Iterable[keras.Optimizer]) -> None:
    """A `BudgetSchedule` follows one count, so optimizers that share one each get their own."""
    seen = set()
    for optimizer in optimizers:
        if isinstance(schedule := schedule_of(optimizer), BudgetSchedule):
            if id(schedule) in seen:
                innermost(optimizer).learning_rate = schedule.twin()
            seen.add(id(schedule))
