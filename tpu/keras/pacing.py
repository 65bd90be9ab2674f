"""Carries the engine's `Pace` into a Keras model's steps: to its optimizers and its schedules."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from budget.errors import UsageError
from budget.pace import WHILE_COMPILING, Pace, factor_on, share_on
from tpu.keras import internals
from tpu.keras.places import places_of
from tpu.keras.state import optimizers_by_path
from tpu.schedule import BudgetSchedule


class Pacing:
    """Two variables, so that the rate changes at each step of a loop and nothing is traced again.

    It counts the steps itself: an optimizer may be applied several times a step, or seldom.

    Args:
        scales: Whether the rates are multiplied by the factor. Else only schedules follow it.

    Attributes:
        variables: By key. Each loop sets them, so a checkpoint may lack them.
    """

    def __init__(self, model: keras.Model, *, scales: bool) -> None:
        self._model, self._is_checked = model, False
        self._optimizers = self._present() if scales else []
        self._steps = keras.Variable(
            0, dtype="int32", trainable=False, aggregation="only_first_replica", name="pace_steps"
        )
        self._line = keras.Variable(
            WHILE_COMPILING.line, dtype="float32", trainable=False, autocast=False, name="pace_line"
        )
        self.variables = {"pace.steps": self._steps, "pace.line": self._line}
        for schedule in budget_schedules_of(model):
            schedule.share = functools.partial(self._follow, share_on)

    def set(self, pace: Pace) -> None:
        if pace.anneals and not self._is_checked and self._present() != self._optimizers:
            raise UsageError(
                "anneal cannot reach an optimizer that the train step makes. Expected the model to "
                "hold each from the start."
            )
        self._is_checked |= pace.anneals
        self._steps.assign(pace.steps)
        self._line.assign(pace.line)

    def own_rates(self) -> list[float]:
        return [float(ops.convert_to_numpy(internals.own_rate(one))) for one in self._optimizers]

    def advance(self) -> None:
        """Call it in the step, after the model's own."""
        self._steps.assign_add(1)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """In the block, each optimizer's `learning_rate` is its own times the factor."""
        with contextlib.ExitStack() as undo:
            for optimizer in self._optimizers:
                factor = functools.partial(self._follow, factor_on)
                undo.enter_context(internals.rate_times(optimizer, factor))
            yield

    def _follow(self, formula: Any) -> Any:
        line = ops.convert_to_tensor(self._line)
        return formula(line, ops.cast(self._steps, "float32"), ops.minimum)

    def _present(self) -> list[keras.Optimizer]:
        return list(map(internals.innermost, optimizers_by_path(self._model).values()))


def budget_schedules_of(model: keras.Model) -> list[BudgetSchedule]:
    return [place.value for place in places_of(model) if isinstance(place.value, BudgetSchedule)]
