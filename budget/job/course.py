"""Holds the run's position, and tells the hooks as it moves through stages and epochs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from budget import triggers
from budget.control.inbox import Inbox
from budget.errors import UsageError, shown
from budget.hooks import Hook, HookList
from budget.job.agenda import Agenda
from budget.job.counters import Counters
from budget.job.device import Device
from budget.job.health import Health
from budget.job.position import Position
from budget.log import logger
from budget.options.config import Config
from budget.progress import Progress
from budget.stages import Stage
from budget.stops import Stop
from budget.store.formats import from_stored
from budget.timing.horizon import Horizon
from budget.timing.ledger import Ledger
from budget.triggers import Trigger

# Ends that no limit will find again in a later job, so a checkpoint must remember them.
_PASSING_ENDS = (Stop.TRIGGER, Stop.REQUESTED)
_LAST_POINTS = ("after_stage", "after_launch")


@dataclasses.dataclass(eq=False)
class Course:
    """Only the training thread moves it. Others may read `position`, which is a value.

    Attributes:
        engine: What hooks and a stage's `setup` are called with.
        end: The end that the run has reached, the same on all workers.
        stop: Why this job stops, from when that is known.
        is_paced: Whether training follows the share of the budget that is spent.
        is_training: Whether the main loop is running.
        is_over: Whether the `after_stage` at the run's end has been called.
    """

    engine: Any
    config: Config
    stages: Sequence[Stage]
    hooks: HookList
    agenda: Agenda
    horizon: Horizon
    device: Device
    inbox: Inbox
    ledger: Ledger

    def __post_init__(self) -> None:
        self.position = self._first = Position(exact=True)
        self.health = Health()
        self.end: Stop | None = None
        self.stop: Stop | None = None
        self.is_resumed = self.is_paced = self.is_training = self.is_over = False
        self._stages_entered = 0
        self._point: tuple[str | None, int | None] = None, None
        self._caller = ""
        self._logged: tuple[dict[str, float], dict[str, float]] = {}, {}
        self._said: set[str] = set()

    def move(self, **changes: Any) -> None:
        self.position = dataclasses.replace(self.position, **changes)

    def reach(self, end: Stop | None) -> None:
        self.end = end
        self.move(ended=end.name if end in _PASSING_ENDS else None)

    def get_state(self) -> dict[str, Any]:
        """What a checkpoint keeps, beside the state of the runner and the hooks."""
        return {
            **dataclasses.asdict(self.position),
            "health": dataclasses.asdict(self.health),
            "horizon": self.horizon.get_state(self.ledger.elapsed_secs),
            "time_secs": self.ledger.totals(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        stored, runner = from_stored(Position, state), self.device.runner
        if runner.steps_per_epoch is None and runner.has_epochs:
            runner.steps_per_epoch = stored.steps_per_epoch
        runner.validation_steps = runner.validation_steps or stored.validation_steps
        start_epoch = stored.progress.epochs_at(stored.stage_start_step)  # Format 1 has none.
        self.position = dataclasses.replace(
            stored,
            stage_start_epoch=state.get("stage_start_epoch", start_epoch),
            evaluation_due=stored.evaluation_due and runner.has_validation,
            in_epoch=stored.in_epoch and self.agenda.listens_to_epochs,
        )
        self.health = from_stored(Health, state.get("health", {}))
        self.health.note_sound_weights(stored.step)
        self.horizon.set_state(state["horizon"])
        self.is_resumed, self._first = True, self.position

    def take_epoch_length(self) -> None:
        """Goes by the runner's epochs, which may not be those that the run began with."""
        old, new = self.position.steps_per_epoch, self.device.runner.steps_per_epoch
        self.position = self.position.with_epochs_of(new)
        if old and new != old:
            self.note_change(
                f"At step {self.position.step:,}, an epoch has changed: it was {old:,} steps, and "
                f"is now {f'{new:,}' if new else 'of unknown length'}. The epochs done still count."
            )

    def note_change(self, reason: str, *, warn: bool = True) -> None:
        """Records why the run may differ from an unbroken one. Each job says so once."""
        if warn and reason not in self._said:
            self._said.add(reason)
            logger.warning("%s", reason)
        changes = self.position.changes
        self.move(exact=False, changes=changes if reason in changes else [*changes, reason])

    def note_cut_hook(self, what_it_did: str) -> None:
        """What a hook does at loops is not exact in any case, so a cut there is no change."""
        if (point := self._point[0]) and not point.endswith(("_loop", "_launch")):
            self.note_change(
                f"At step {self.position.step:,}, {self._caller} {what_it_did} in {point}, so what "
                "happens there may be left out or done twice."
            )

    @property
    def has_trained(self) -> bool:
        return self.position.step > self._first.step

    @property
    def has_moved(self) -> bool:
        """Whether this job has taken a step, or made up for an evaluation."""
        return self.has_trained or self.position.evaluation_due < self._first.evaluation_due

    @property
    def counters(self) -> Counters:
        return Counters(self.position, self.stages, self.config, *self._point)

    def tell(
        self, point: str, hooks: Iterable[Hook] | None = None, val_batch: int | None = None
    ) -> None:
        """Calls the hooks that listen to `point`, or those given."""
        for hook in self.hooks.at(point) if hooks is None else hooks:
            self._call(f"hook {hook.name!r}", getattr(hook, point), point, val_batch)

    def _call(
        self, who: str, code: Callable[[Any], object], point: str, val_batch: int | None = None
    ) -> None:
        """Runs a user's code. Its error waits until the job has saved, or all have cleaned up."""
        self._caller, self._point = who, (point, val_batch)
        try:
            with self.device.busy("hooks", expected_secs=math.inf, is_whole=self.is_training):
                code(self.engine)
        except (Exception, SystemExit) as error:
            if not (self.is_training or point in _LAST_POINTS):
                raise
            self.inbox.fail(error)
            if self.is_training:
                self.note_cut_hook("failed")
        finally:
            self._point = None, None

    @property
    def has_failed_alone(self) -> bool:
        """Then what was to begin is left to the next job. With peers, all must go on alike."""
        return self.inbox.failure is not None and not self.device.has_peers

    def log_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Holds a hook's own metrics until `take_logged`."""
        try:
            numbers = {str(name): float(np.mean(value)) for name, value in metrics.items()}
        except (AttributeError, TypeError, ValueError):
            raise UsageError(
                f"log_metrics: expected a dictionary of names and numbers, got {shown(metrics)}."
            ) from None
        in_evaluation = "_val_" in (self._point[0] or "")
        for name, number in numbers.items():
            self._logged[in_evaluation or name.startswith("val_")][name] = number

    def take_logged(self) -> tuple[dict[str, float], dict[str, float]]:
        """What hooks have logged since the last call: of training, and of an evaluation."""
        logged, self._logged = self._logged, ({}, {})
        return logged

    @property
    def stage(self) -> Stage:
        return self.stages[self.position.stage]

    @property
    def stage_is_entered(self) -> bool:
        return self.position.stage < self._stages_entered

    def enter_stages(self, through: int) -> None:
        """Sets up each stage that this job has not, since a later one may build on an earlier."""
        for stage in self.stages[self._stages_entered : through + 1]:
            if stage.setup:
                self._call("a stage's code", stage.setup, "its setup")
            if self.has_failed_alone:
                return
            self.device.enter_stage(stage)
            self._stages_entered += 1
            self.move(step_secs=None)

    def begin_stage(self) -> None:
        index = self.position.stage
        self.enter_stages(through=index)
        if self.has_failed_alone:
            return
        self.move(in_stage=True)
        if len(self.stages) > 1:
            name = f" ({self.stage.name!r})" if self.stage.name else ""
            logger.info("Stage %d of %d%s begins.", index + 1, len(self.stages), name)
        self.tell("before_stage")
        self.move(in_stage=not self.has_failed_alone)

    def end_stage(self) -> None:
        self.tell("after_stage")
        self.health.forget_the_usual()
        now = self.position
        if self.stage.share:  # Not the share now, or overshoots would add up.
            share = now.stage_start_share + self.stage.share
        else:
            share, _ = self.share_line
        self.move(
            stage=now.stage + 1,
            in_stage=False,
            stage_start_step=now.step,
            stage_start_epoch=now.epoch,
            stage_start_share=share,
        )

    def begin_epoch(self) -> None:
        self.move(in_epoch=True)
        self.device.reset_metrics()
        self.tell("before_train_epoch")
        self.move(in_epoch=not self.has_failed_alone)

    def end_epoch(self) -> None:
        self.tell("after_train_epoch")
        self.move(in_epoch=False)

    @property
    def stage_end(self) -> Trigger | None:
        stage, now = self.stage, self.position
        if stage.steps:
            return triggers.MaxIteration(now.stage_start_step + stage.steps)
        if stage.epochs:
            return triggers.MaxEpoch(now.stage_start_epoch + stage.epochs)
        if not stage.share:
            return None
        share = now.stage_start_share + stage.share
        secs, last_step = self.horizon.secs_at(share), self.counters.max_iters
        ends: list[Trigger] = [] if secs is None else [triggers.AfterSeconds(secs)]
        ends += [triggers.MaxIteration(round(share * last_step))] if last_step else []
        return triggers.Or(*ends) if ends else None

    @property
    def share_line(self) -> tuple[float, float]:
        """The share that is spent, and what a step adds. It follows the end that comes first."""
        now, horizon, last_step = self.position, self.horizon, self.counters.max_iters
        by_time = horizon.share_at(now.secs), horizon.share_per_sec * (now.step_secs or 0.0)
        by_steps = (min(1.0, now.step / last_step), 1 / last_step) if last_step else (0.0, 0.0)
        return max(by_time, by_steps, key=sum)

    @property
    def schedule_end(self) -> Trigger | None:
        """A later job outlasts a schedule whose budget was the first job's limit."""
        applies = self.is_paced and self.is_resumed and not self.horizon.total_secs
        secs = self.horizon.secs_at(1.0) if applies else None
        return None if secs is None else triggers.AfterSeconds(secs)

    @property
    def has_spent_its_schedule(self) -> bool:
        after_a_step = self.ledger.elapsed_secs + (self.position.step_secs or 0.0)
        return self.is_paced and not self.horizon.total_secs and self.horizon.is_spent(after_a_step)

    @property
    def stage_is_over(self) -> bool:
        end, now = self.stage_end, self.position.progress
        return end is not None and end.fires(now, now)

    def end_reached(self, before: Progress) -> Stop | None:
        """The end, if any, to which the loop since `before` has brought the run."""
        now = self.position
        end = self.agenda.end_reached(before, now.progress, score_is_stale=now.evaluation_due)
        patience, goal = self.config.patience, self.config.goal
        if patience and now.goal == str(goal) and now.evaluations_since_best >= patience:
            end = end or Stop.PATIENCE
        if self.schedule_end and self.schedule_end.fires(before, now.progress):
            end = end or Stop.SHARES_SPENT
        if end or now.stage + 1 < len(self.stages) or not self.stage_is_over:
            return end
        if self.stage.share:
            return Stop.SHARES_SPENT
        return Stop.MAX_STEPS if self.stage.steps else Stop.MAX_EPOCHS

    @property
    def has_an_end(self) -> bool:
        """Whether the run has an end beside this job's time limit."""
        if self.position.stage + 1 < len(self.stages):
            return not self.has_spent_its_schedule
        last = self.stages[-1]
        after_a_step = self.ledger.elapsed_secs + (self.position.step_secs or 0.0)
        shares_left = last.share and not self.horizon.is_spent(after_a_step)
        counted = last.steps or last.epochs
        limited = self.agenda.ends or self.config.total_time_budget or self.config.patience
        return bool(limited or counted or shares_left) and not self.has_spent_its_schedule
