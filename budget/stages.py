"""A run as a list of stages, such as a frozen warm-up and then fine-tuning."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

from budget.errors import UsageError, require_count, shown
from budget.hooks import AnyEngine
from budget.options import values
from budget.triggers import Trigger


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """One part of a run. Give it one length; the last stage may have none.

    Each stage compiles its train step and times it afresh. If `setup` changes which weights are
    trainable and there is no `optimizer`, a fresh copy of Keras's takes over with the same rate.
    A run whose last stage is over has the `stop_reason` `max_steps`, `max_epochs` or `time_budget`.

    Attributes:
        name: For the logs.
        epochs: The stage ends at this many epoch ends.
        steps: The stage ends after this many steps.
        share: The stage ends after this share of the time budget, from 0 to 1.
        optimizer: Replaces the optimizer from here on.
        learning_rate: Replaces the learning rate from here on: a number or a schedule.
        eval_every: Replaces the run's evaluation trigger during this stage.
        setup: Called with the engine on entry, and again before a restore into this stage or a
            later one.
    """

    name: str | None = None
    epochs: int | None = None
    steps: int | None = None
    share: float | None = None
    optimizer: Any = None
    learning_rate: Any = None
    eval_every: Trigger | None = None
    setup: Callable[[AnyEngine], object] | None = None

    def __post_init__(self) -> None:
        lengths = [name for name in ("epochs", "steps", "share") if getattr(self, name) is not None]
        if len(lengths) > 1:
            raise UsageError(f"Stage: expected one length, got {' and '.join(lengths)}.")
        if self.share is None:
            for name in lengths:
                require_count(f"Stage {name}", getattr(self, name))
        elif not (isinstance(self.share, numbers.Real) and 0 < self.share <= 1):
            raise UsageError(f"Stage share: expected above 0 and up to 1, got {shown(self.share)}.")
        if self.setup is not None and not callable(self.setup):
            raise UsageError(f"Stage setup: expected a function, got {shown(self.setup)}.")
        if self.eval_every is not None:
            object.__setattr__(self, "eval_every", values.interval(self.eval_every))

    @property
    def has_length(self) -> bool:
        return bool(self.epochs or self.steps or self.share)
