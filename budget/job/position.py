"""Where a run is: the value that a checkpoint stores."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from budget.progress import Progress


@dataclasses.dataclass(frozen=True, kw_only=True)
class Position:
    """A checkpoint stores these fields by name, so each needs a default for older checkpoints.

    Two positions are equal if a checkpoint of one would do for the other.

    Attributes:
        origin_step, origin_epoch: See `Progress.origin`.
        data_start_step: The step at which the data last began afresh.
        own_metrics: The last value of each that hooks have logged outside an evaluation.
        goal, goal_era, least_badness, evaluations_since_best: How patience stands. See `Goal`.
        validation_changes, loss_changes: How often each has changed. See `era_of`.
        stage: The index of the stage that is open, or that is the next to begin.
        in_stage, in_epoch: Whether hooks have seen it begin. A resume does not tell them again.
        pending_steps: See `Runner.pending_steps`.
        has_acted: Whether all that the last loop made due has been seen to.
        evaluation_due: Whether a scheduled evaluation is to come before the next step.
        evaluated_step: The step of the last scheduled evaluation.
        ended: The name of a `Stop` that ended the run, and that no limit would find again.
        extended_total, extension_secs: A `total_time_budget` as it was given, and what
            `step-budget-control` has added to it.
        is_timed: Whether the clock has turned out to end the run before its steps do.
        trial_steps, own_rate, trials, peak: How the tuning stands. It is over once there is a peak.
        rewinds: As in the summary.
        settings, checksums: What the run is, as of the last job. See `Changes`.
        scored_as_saved: Whether the last job's final metrics are of its checkpoint's weights.
        exact: None for a run that began before this was recorded, until `changes` has a line.
    """

    step: int = 0
    steps_per_epoch: int | None = None
    origin_step: int = 0
    origin_epoch: int = 0
    data_start_step: int = 0
    loss: float | None = None
    score: float | None = None
    train_metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    val_metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    own_metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)
    goal: str | None = None
    goal_era: int = 0
    validation_changes: int = 0
    loss_changes: int = 0
    least_badness: float = math.inf
    evaluations_since_best: int = 0
    input_wait_secs: float | None = None
    stage: int = 0
    stage_start_step: int = 0
    stage_start_epoch: int = 0
    stage_start_share: float = 0.0
    in_stage: bool = False
    in_epoch: bool = False
    has_acted: bool = True
    evaluation_due: bool = False
    evaluated_step: int | None = None
    ended: str | None = None
    extended_total: float | None = None
    extension_secs: float = 0.0
    is_timed: bool = False
    trial_steps: int | None = None
    own_rate: float | None = None
    trials: Sequence[Mapping[str, Any]] = dataclasses.field(default_factory=list)
    peak: float | None = None
    rewinds: Sequence[Mapping[str, Any]] = dataclasses.field(default_factory=list)
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    checksums: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    scored_as_saved: bool = dataclasses.field(default=False, compare=False)
    exact: bool | None = dataclasses.field(default=None, compare=False)
    changes: Sequence[str] = dataclasses.field(default=(), compare=False)
    validation_steps: int | None = dataclasses.field(default=None, compare=False)
    pending_steps: int = dataclasses.field(default=0, compare=False)
    secs: float = dataclasses.field(default=0.0, compare=False)
    step_secs: float | None = dataclasses.field(default=None, compare=False)

    @functools.cached_property
    def progress(self) -> Progress:
        """The part that triggers are asked about."""
        origin = self.origin_step, self.origin_epoch
        return Progress(
            self.step,
            self.steps_per_epoch,
            self.secs,
            self.step_secs,
            self.loss,
            self.score,
            origin,
        )

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    def era_of(self, metric: str) -> int:
        """Two values of a metric can be compared only if this was the same for both."""
        return self.validation_changes + self.loss_changes * metric.lower().endswith("loss")
