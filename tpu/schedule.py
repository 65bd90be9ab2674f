"""A learning-rate schedule over time, for runs whose number of steps is not known."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from budget.errors import UsageError, require_count, shown


@keras.saving.register_keras_serializable(package="tpu")
class BudgetSchedule(LearningRateSchedule):
    """A learning rate that follows the share of the time budget that is spent.

    It rises from 0 to `peak` during the warm-up, then falls to `floor` as the time runs out. The
    budget is `total_time_budget` if there is one, else the first job's limit. Where steps end the
    run first, it follows those. `anneal=True` does the same with no schedule to write.

    >>> optimizer = keras.optimizers.Adam(BudgetSchedule(3e-3, warmup=0.05, decay="cosine"))

    Args:
        peak: The highest rate. It must be left out if `decay` is a Keras schedule.
        warmup: The share of the budget that the warm-up takes.
        decay: `"cosine"`, `"linear"`, or a Keras schedule, which is stretched to fit.
        floor: The rate at the end of a cosine or linear decay.
        decay_steps: How many of a Keras schedule's steps to stretch over the budget. By default,
            those of a `CosineDecay` or another schedule with `decay_steps`.
    """

    def __init__(
        self,
        peak: float | None = None,
        *,
        warmup: float = 0.05,
        decay: str | LearningRateSchedule = "cosine",
        floor: float = 0.0,
        decay_steps: int | None = None,
    ) -> None:
        if isinstance(decay, LearningRateSchedule):
            if peak is not None:
                raise UsageError("BudgetSchedule: a Keras schedule sets its own rates; omit peak.")
            if decay_steps is None and hasattr(decay, "decay_steps"):
                warms_up = getattr(decay, "warmup_target", None) is not None
                decay_steps = int(decay.decay_steps + (decay.warmup_steps if warms_up else 0))
            require_count("BudgetSchedule decay_steps", decay_steps)
        elif decay not in ("cosine", "linear"):
            raise UsageError(
                "BudgetSchedule decay: expected cosine, linear or a Keras schedule, "
                f"got {shown(decay)}."
            )
        elif not (isinstance(peak, numbers.Real) and 0 <= floor <= peak < math.inf and peak):
            raise UsageError(
                f"BudgetSchedule: expected a peak above 0 and a floor from 0 to the peak, got "
                f"{shown(peak)} and {shown(floor)}."
            )
        if not 0 <= warmup < 1:
            raise UsageError(f"BudgetSchedule warmup: expected from 0 to below 1, got {warmup}.")
        self.peak, self.warmup, self.decay = peak, warmup, decay
        self.floor, self.decay_steps = floor, decay_steps
        self.share: Callable[[], Any] = float  # A run puts its own in its place.

    def __call__(self, step: Any) -> Any:
        return self.at_share(self.share())

    def at_share(self, share: Any) -> Any:
        """The rate once `share` of the budget is spent."""
        share = ops.clip(ops.cast(share, "float32"), 0.0, 1.0)
        decayed = ops.maximum(share - self.warmup, 0.0) / (1 - self.warmup)
        if isinstance(self.decay, LearningRateSchedule):
            rate = ops.cast(self.decay(decayed * self.decay_steps), "float32")
        else:
            left = 1 - decayed if self.decay == "linear" else (1 + ops.cos(math.pi * decayed)) / 2
            rate = self.peak * left + self.floor * (1 - left)
        return rate * ops.minimum(share / self.warmup, 1.0) if self.warmup else rate

    def get_config(self) -> dict[str, Any]:
        decay = self.decay
        return {
            "peak": self.peak,
            "warmup": self.warmup,
            "decay": decay
            if isinstance(decay, str)
            else keras.optimizers.schedules.serialize(decay),
            "floor": self.floor,
            "decay_steps": self.decay_steps,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> BudgetSchedule:
        if isinstance(config["decay"], dict):
            config = {**config, "decay": keras.optimizers.schedules.deserialize(config["decay"])}
        return cls(**config)
