"""The engine's options. One table serves flags, keywords and help."""

from __future__ import annotations

import dataclasses
import datetime
import re
from collections.abc import Callable
from typing import Any, Self

from budget.errors import UsageError, read_named, suggestion
from budget.options import values
from budget.options.values import Goal
from budget.timing.durations import parse_duration, parse_moment
from budget.triggers import Trigger


def option(
    read: Callable[[object], object], example: str, meaning: str, default: Any = None
) -> Any:
    """Declares a field of `Options`, with its reader and its line of help."""
    about = {"read": read, "example": example, "meaning": meaning}
    return dataclasses.field(default=default, metadata=about)


def _as_text(value: object) -> str:
    """A trigger of a user's own has no text but its address, which differs in each process."""
    return re.sub(r" object at 0x\w+", "", str(value))


@dataclasses.dataclass(frozen=True)
class Options:
    """A group of options, each of which is read and checked when the group is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            value = field.default if value is None else value
            clean = None if value is None else read_named(field.name, field.metadata["read"], value)
            object.__setattr__(self, field.name, clean)

    def as_json(self) -> dict[str, Any]:
        plain = None | int | float | str
        return {name: x if isinstance(x, plain) else _as_text(x) for name, x in vars(self).items()}

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known:
                hint = suggestion(name, known) or f" Expected one of {', '.join(known)}."
                raise UsageError(f"There is no option {name!r}.{hint}")
        return cls(**keywords)


@dataclasses.dataclass(frozen=True)
class Config(Options):
    """What the engine is asked to do."""

    model_dir: str | None = option(
        values.path, "runs/mine", "Where the run lives. An existing run resumes."
    )
    target_loop_secs: float = option(
        parse_duration, "0.5", "How long one host call should last.", default=1
    )
    steps_per_loop: int | None = option(
        values.whole_number(1), "100", "A fixed loop size, in place of the target."
    )
    time_budget: float | None = option(parse_duration, "1h30m", "This job is over by then.")
    total_time_budget: float | None = option(
        parse_duration, "2-00:00:00", "The same, over all jobs of the run."
    )
    deadline: datetime.datetime | None = option(
        parse_moment, "2030-01-31T18:00", "This job is over by this ISO 8601 time."
    )
    max_steps: int | None = option(values.whole_number(1), "10000", "End after this many steps.")
    max_epochs: int | None = option(values.whole_number(1), "10", "End after this many epochs.")
    min_loss: float | None = option(
        values.finite_number, "0.05", "End once the training loss is below this."
    )
    max_score: float | None = option(
        values.finite_number, "0.97", "End once the validation score is above this."
    )
    score_metric: str | None = option(values.text, "val_auc", "The score, if not the first metric.")
    eval_every: Trigger | None = option(values.interval, "500steps,10m", "When to evaluate.")
    keep_best: Goal | None = option(
        Goal.read, "val_loss", "Export the best weights so far to best/."
    )
    patience: int | None = option(
        values.whole_number(1), "5", "End after this many evaluations with no gain."
    )
    anneal: bool | None = option(
        values.yes_or_no, "true", "Warm the rate up, and lower it to 0 by the end."
    )
    tune_rate: bool | None = option(
        values.yes_or_no, "true", "Find the best rate by trials, then anneal."
    )
    rewind: int = option(
        values.whole_number(0, 1000), "3", "Go back from this many divergences.", default=0
    )
    checkpoint_every: Trigger = option(
        values.interval_or_auto, "2epochs", "When to save.", default="auto"
    )
    keep_checkpoints: int = option(
        values.whole_number(1), "5", "How many checkpoints to keep.", default=3
    )
    compile_cache: str | None = option(
        values.folder_or_off,
        "off",
        "Or a folder for programs. [in model_dir]",
    )
    records_in_bucket: bool | None = option(
        values.yes_or_no, "true", "A bucket may get an iterator's buffers."
    )
    stall_timeout: float | None = option(
        parse_duration, "10m", "Give up on a call that is silent this long."
    )
    reserve: float | None = option(parse_duration, "30s", "More time to keep back for closing.")
    data_resume: str = option(
        values.one_of("auto", "exact", "restart"),
        "exact",
        "Or restart.",
        default="auto",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        timed = self.steps_per_loop is None
        if timed and self.stall_timeout and self.stall_timeout <= self.target_loop_secs:
            raise UsageError(
                f"stall_timeout: expected more than target_loop_secs ({self.target_loop_secs:g} s),"
                f" got {self.stall_timeout:g} s, which would make every loop a stall."
            )

    @property
    def annealer(self) -> str | None:
        """The option that has the rate annealed, if one does."""
        return "tune_rate" if self.tune_rate else "anneal" if self.anneal else None

    @property
    def rewinder(self) -> str | None:
        """The option that has the job go back to a checkpoint, if one does."""
        return "tune_rate" if self.tune_rate else "rewind" if self.rewind else None

    @property
    def has_a_rate_factor(self) -> bool:
        """Whether it may differ from 1. A rewind may halve it."""
        return bool(self.annealer or self.rewind)

    @property
    def goal(self) -> Goal | None:
        """What makes one evaluation better than another, if anything asks."""
        return self.keep_best or (Goal.read("val_loss") if self.patience else None)
