"""The run's state, and the events that move its position."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from budget.health import Health
from budget.job.position import Position
from budget.log import logger
from budget.options.config import Config
from budget.pace import Pace
from budget.runner import Loop
from budget.stages import Stage
from budget.status import Phase
from budget.stops import Stop
from budget.store.formats import from_stored
from budget.store.summary import Result
from budget.timing.horizon import Horizon
from budget.timing.ledger import Ledger

# The closing evaluation comes after the checkpoint, and may change these. The summary keeps them.
FOUND_AT_THE_CLOSE = ("checksums", "validation_changes", "loss_changes", "scored_as_saved")
FOLLOWS_THE_CLOCK = "The run follows its time budget, by design, so it depends on timing."
# Ends that no limit will find again in a later job, so a checkpoint must remember them.
_PASSING_ENDS = (Stop.TRIGGER, Stop.REQUESTED)
# The clock's share takes over from the steps' only once it is this far ahead.
_CLOCKS_LEAD = 0.005
# These tell of the run and its jobs, and not of one step, so a rewind leaves them as they are.
_NEVER_REWOUND = (
    *("settings", "checksums", "exact", "changes", "validation_changes", "loss_changes"),
    *("extended_total", "extension_secs", "secs", "step_secs", "validation_steps", "ended"),
    *("is_timed", "trial_steps", "own_rate", "trials", "peak", "rewinds"),
)


class RunState:
    """The one owner of the position. Each method that changes anything is named for an event.

    Only the training thread reports events. Any thread may read `position`, which is a value.

    Attributes:
        end: The end that the run has reached, the same on all workers.
        stop: Why this job stops, from when that is known.
        stages_entered: How many stages this job has set up.
        is_paced: Whether training follows the share of the budget that is spent.
        is_over: Whether the `after_stage` at the run's end has been called.
    """

    def __init__(
        self, config: Config, stages: Sequence[Stage], ledger: Ledger, last_step: int | None
    ) -> None:
        self.config = config
        self.stages = stages
        self.health = Health()
        self.horizon = Horizon(config.total_time_budget)
        self.phase = Phase.NEW
        self.end: Stop | None = None
        self.stop: Stop | None = None
        self.stages_entered = 0
        self.is_resumed = self.is_paced = self.is_over = False
        self._ledger, self._last_step = ledger, last_step
        self._has_worked = False  # On steps that the position does not show.
        self._position = self._first = Position(exact=True)
        self._said: set[str] = set()

    @property
    def position(self) -> Position:
        return self._position

    @property
    def stage(self) -> Stage:
        return self.stages[self.position.stage]

    @property
    def stage_is_entered(self) -> bool:
        return self.position.stage < self.stages_entered

    @property
    def has_trained(self) -> bool:
        return self.position.step > self._first.step or self._has_worked

    @property
    def has_moved(self) -> bool:
        """Whether this job has taken a step, or made up for an evaluation."""
        return self.has_trained or self.position.evaluation_due < self._first.evaluation_due

    @property
    def pace(self) -> Pace:
        return self.pace_at(self.position.step)

    def pace_at(self, step: int) -> Pace:
        """For a loop from that step on. The share follows the end that comes first."""
        now, horizon, last_step = self.position, self.horizon, self.last_step()
        anneals = bool(self.config.annealer)
        by_steps = Pace(steps=step, span=last_step or math.inf, peak=self.peak, anneals=anneals)
        if last_step and not now.is_timed:
            return by_steps
        share, per_step = horizon.share_at(now.secs), horizon.share_per_sec * (now.step_secs or 0.0)
        span = 1 / per_step if per_step else math.inf
        by_time = dataclasses.replace(by_steps, steps=0, share=share, span=span)
        first = max(by_time, by_steps, key=lambda pace: pace.share_after(1))
        return dataclasses.replace(first, follows_the_clock=horizon.has_budget)

    @property
    def peak(self) -> float:
        """The most that the code's rate is multiplied by."""
        now = self.position
        halvings = sum(one["halved"] for one in now.rewinds) if self.config.rewind else 0
        return ((self.config.annealer and now.peak) or 1.0) * 0.5**halvings

    @property
    def is_tuning(self) -> bool:
        return bool(self.config.tune_rate) and self.position.peak is None

    @property
    def rewinds_left(self) -> int:
        return max(0, self.config.rewind - len(self.position.rewinds))

    def steps_before_a_skip(self, step: int) -> float:
        """How many may be trained from `step` on. 0 if a rewind has left that one out."""
        spans = ((one["step"], one["skipped"]) for one in self.position.rewinds if one["skipped"])
        ahead = (max(0, first - step) for first, count in spans if step < first + count)
        return min(ahead, default=math.inf)

    @property
    def budget_is_spent(self) -> bool:
        """Whether one more step would use up the run's budget."""
        return self.horizon.is_spent(self._ledger.elapsed_secs + (self.position.step_secs or 0.0))

    def last_step(self, stages: int | None = None) -> int | None:
        """Where the run ends, or that many stages from this one on, if steps and epochs say so."""
        now, max_epochs = self.position.progress, self.config.max_epochs
        end: int | None = self.position.stage_start_step
        epoch = self.position.stage_start_epoch
        for stage in self.stages[self.position.stage :][:stages]:
            if end is not None and stage.steps:
                end += stage.steps
                epoch = now.epochs_at(end)
            elif end is not None and stage.epochs:
                epoch += stage.epochs
                end = now.step_at(epoch)
            else:
                end = None
        by_epochs = now.step_at(max_epochs) if max_epochs else None
        return _least(end, self.config.max_steps, by_epochs, self._last_step)

    def last_epoch(self, stages: int | None = None) -> int | None:
        """The epochs that are begun by `last_step`."""
        if self.position.steps_per_epoch:
            last = self.last_step(stages)
            return None if last is None else self.position.progress.epochs_at(last - 1) + 1
        epochs = [stage.epochs or 0 for stage in self.stages[self.position.stage :][:stages]]
        counted = self.position.stage_start_epoch + sum(epochs) if all(epochs) else None
        return _least(counted, self.config.max_epochs)

    def as_stored(self) -> dict[str, Any]:
        """What a checkpoint keeps, beside the state of the runner and the hooks."""
        return {
            **dataclasses.asdict(self.position),
            "health": dataclasses.asdict(self.health),
            "horizon": self.horizon.get_state(self._ledger.elapsed_secs),
            "time_secs": self._ledger.totals(),
            "is_paced": self.is_paced,
        }

    # The job.

    def started(self) -> None:
        self.phase = Phase.STARTING

    def resumed(self, state: Mapping[str, Any], *, evaluates: bool, counts_epochs: bool) -> None:
        """From what `as_stored` gave, less what this job has no means to go on with."""
        stored, total = from_stored(Position, state), self.config.total_time_budget
        start_epoch = stored.progress.epochs_at(stored.stage_start_step)  # Format 1 has none.
        self._position = stored
        self._move(
            stage_start_epoch=state.get("stage_start_epoch", start_epoch),
            evaluation_due=stored.evaluation_due and evaluates,
            in_epoch=stored.in_epoch and counts_epochs,
        )
        if stored.extended_total != total:
            self._move(extended_total=None, extension_secs=0.0)
        self._take_health(state)
        self.horizon = Horizon(total and total + self.position.extension_secs)
        if total or state.get("is_paced") or not self.config.annealer:
            self.horizon.set_state(state["horizon"])
            self._move(is_timed=state.get("is_timed", True))
        else:  # A run that only now begins to anneal does so over this job.
            self._move(is_timed=False)
        self.is_resumed, self._first = True, self.position

    def _take_health(self, state: Mapping[str, Any]) -> None:
        stored, step = state.get("health", {}), state["step"]
        self.health = from_stored(Health, stored)
        if "usual" not in stored:  # Formats 1 and 2.
            self.health.good_from = self.health.good_step = stored.get("good_step") or step
        self.health.note_sound_weights(step)

    def closing_recalled(self, summary: Result) -> None:
        """Takes on what the last job found at this step, after it had saved."""
        own = {**self.position.train_metrics, **self.position.own_metrics}
        found = summary.metrics.items()
        self.evaluated({name: math.nan if x is None else x for name, x in found if name not in own})
        if summary.record and summary.stop_reason:
            record = {name: x for name, x in summary.record.items() if name in FOUND_AT_THE_CLOSE}
            self._move(**record, exact=summary.exact, changes=summary.changes)

    def restored(self, *, is_paced: bool) -> None:
        self.is_paced = is_paced or bool(self.config.annealer)

    def restored_elsewhere(self, step: int) -> None:
        """A trainer has restored itself, so it alone knows whether this is still the same run."""
        now = self.position
        self._move(step=step, exact=now.exact and (None if step else True), has_acted=True)
        self._first = self.position

    def paced(self) -> None:
        self.is_paced = True

    def timed(self) -> None:
        self._move(is_timed=True)

    def launched(self, secs: float, time_left: float, reserve_secs: float) -> None:
        self._move(secs=secs)
        self.horizon.begin(secs, time_left, reserve_secs)

    def training_began(self) -> None:
        self.phase = Phase.TRAINING

    def limit_moved(self, secs: float, *, is_total: bool) -> None:
        self.horizon.stretch(self.position.secs, secs)
        if is_total:
            total, added = self.config.total_time_budget, self.position.extension_secs + secs
            self._move(extended_total=total, extension_secs=added)

    def reached(self, end: Stop | None) -> None:
        self.end, ended = end, end.name if end in _PASSING_ENDS else None
        if ended != self.position.ended:
            self._move(ended=ended)

    def stopped(self, stop: Stop) -> None:
        self.phase, self.stop = Phase.CLOSING, stop

    def finalized(self, *, scored_as_saved: bool) -> None:
        self._move(scored_as_saved=scored_as_saved)

    def last_stage_ended(self) -> None:
        self.is_over = True

    def closed(self) -> None:
        self.phase = Phase.OVER

    # Stages, epochs and loops.

    def stage_entered(self) -> None:
        self.stages_entered += 1
        self._move(step_secs=None)

    def stage_began(self) -> None:
        self._move(in_stage=True)

    def stage_called_off(self) -> None:
        self._move(in_stage=False)

    def stage_ended(self) -> None:
        now, share = self.position, self.stage.share
        self.health.forget_the_usual(now.step)
        self._move(
            stage=now.stage + 1,
            in_stage=False,
            stage_start_step=now.step,
            stage_start_epoch=now.epoch,
            # Not the share now, or overshoots would add up.
            stage_start_share=now.stage_start_share + share if share else self.pace.share_after(0),
        )

    def epoch_began(self) -> None:
        self._move(in_epoch=True)

    def epoch_ended(self) -> None:
        self._move(in_epoch=False)

    def epoch_measured(self, length: int | None) -> None:
        """If the length has changed, as many epochs are done, and the same share of this one."""
        now, old = self.position, self.position.steps_per_epoch
        if length == old:
            return
        self._move(steps_per_epoch=length)
        if old:
            done = (now.step - now.origin_step) % old * (length or 0) // old
            self._move(origin_step=now.step - done, origin_epoch=now.epoch)
            new = f"{length:,}" if length else "of unknown length"
            self.deviated(
                f"At step {now.step:,}, an epoch has changed: it was {old:,} steps, and is now "
                f"{new}. The epochs done still count."
            )

    def epochs_counted(self, origin: tuple[int, int], length: int | None) -> None:
        self._move(origin_step=origin[0], origin_epoch=origin[1], steps_per_epoch=length)

    def data_restarted(self) -> None:
        self._move(data_start_step=self.position.step)
        if self.position.steps_per_epoch is None:  # This pass will show how long an epoch is.
            self._move(origin_step=self.position.step)

    def loop_began(self, secs: float, reserve_secs: float) -> None:
        self.horizon.aim(secs, reserve_secs)

    def trained(
        self, loop: Loop, *, loss: float | None, secs: float, step_secs: float | None, pending: int
    ) -> None:
        """The figures beside `loop` are those that all workers go by."""
        before, waited = self.position, self.position.input_wait_secs
        if self.is_paced and self.pace.follows_the_clock:
            self.deviated(FOLLOWS_THE_CLOCK, warn=False)
        if loop.compiled and loop.steps == 1 and not self.has_trained:
            self.horizon.hold(before.secs, secs)
        is_trained = loop.steps and self.steps_before_a_skip(before.step)
        if loop.input_wait_secs is not None and not loop.compiled:
            waited = (waited or 0.0) + loop.input_wait_secs
        self._move(
            step=before.step + loop.steps,
            secs=secs,
            step_secs=step_secs,
            pending_steps=pending,
            input_wait_secs=waited,
            has_acted=not loop.steps,
            loss=loss if is_trained else before.loss,
            train_metrics=loop.metrics if is_trained else before.train_metrics,
        )
        if self._clock_ends_first:
            self.timed()

    @property
    def _clock_ends_first(self) -> bool:
        """The first loops are mostly their calls, so a forecast alone would be too quick."""
        now, horizon, last_step = self.position, self.horizon, self.last_step()
        if not (last_step and now.step_secs):
            return False
        is_ahead = horizon.share_at(now.secs) > now.step / last_step + _CLOCKS_LEAD
        return is_ahead and (last_step - now.step) * now.step_secs > horizon.secs_left(now.secs)

    def acted(self) -> None:
        self._move(has_acted=True)

    # Trials and rewinds.

    def trials_sized(self, steps: int, own_rate: float | None) -> None:
        self._move(trial_steps=steps, own_rate=own_rate)

    def tried(self, trial: Mapping[str, Any]) -> None:
        self._has_worked = True
        self._move(trials=[*self.position.trials, trial])

    def trained_nothing(self, secs: float) -> None:
        """Since the last loop, and until this time of the run."""
        self.horizon.hold(self.position.secs, secs)
        self._move(secs=secs)

    def tuned(self, winner: Mapping[str, Any] | None) -> None:
        trials = [{**x, "outcome": "won"} if x is winner else x for x in self.position.trials]
        self._move(trials=trials, peak=winner["factor"] if winner else 1.0)

    def rate_edited(self) -> None:
        """It may be the one that the trials found, so their factor must not apply again."""
        self._move(peak=self.position.peak and 1.0)

    def went_back(self, state: Mapping[str, Any]) -> None:
        """To what `as_stored` gave."""
        kept = {name: getattr(self.position, name) for name in _NEVER_REWOUND}
        self._position = dataclasses.replace(from_stored(Position, state), **kept)
        self._take_health(state)
        self.end, self._has_worked = None, True

    def rewound(self, fault: Mapping[str, Any], found_at: int) -> None:
        now = self.position
        where = {"back_to": now.step, "found_at": found_at, "elapsed_secs": round(now.secs, 3)}
        self._move(rewinds=[*now.rewinds, {**fault, **where}])

    # Evaluations.

    def evaluation_fell_due(self) -> None:
        self._move(evaluation_due=True)

    def validation_counted(self, batches: int | None) -> None:
        self._move(validation_steps=batches)

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        self._move(val_metrics=metrics)

    def evaluated_elsewhere(self, step: int, metrics: Mapping[str, float]) -> None:
        self._move(val_metrics=metrics, evaluated_step=step)

    def scored(self, score: float | None) -> None:
        """By the scheduled evaluation that was due."""
        self._move(score=score, evaluation_due=False, evaluated_step=self.position.step)

    def logged(self, metrics: Mapping[str, float]) -> None:
        self._move(own_metrics={**self.position.own_metrics, **metrics})

    def judged(self, badness: float) -> None:
        """Counts a scheduled evaluation for the run's patience."""
        assert self.config.goal
        now, goal = self.position, str(self.config.goal)
        era = now.era_of(self.config.goal.metric)
        if (now.goal, now.goal_era) != (goal, era) or badness < now.least_badness:
            self._move(goal=goal, goal_era=era, least_badness=badness, evaluations_since_best=0)
        else:
            self._move(evaluations_since_best=now.evaluations_since_best + 1)

    # Whether it is still the same run.

    def settings_read(self, settings: Mapping[str, Any]) -> None:
        self._move(settings=settings)

    def checksums_read(self, checksums: Mapping[str, Any]) -> None:
        self._move(checksums={**self.position.checksums, **checksums})

    def scores_voided(self, *, by_validation: bool, by_loss: bool) -> None:
        self._move(
            validation_changes=self.position.validation_changes + by_validation,
            loss_changes=self.position.loss_changes + by_loss,
        )

    def deviated(self, reason: str, *, warn: bool = True) -> None:
        """Records why the run may differ from an unbroken one. Each job says so once."""
        if warn and reason not in self._said:
            self._said.add(reason)
            logger.warning("%s", reason)
        changes = self.position.changes
        self._move(exact=False, changes=changes if reason in changes else [*changes, reason])

    def _move(self, **changes: Any) -> None:
        self._position = dataclasses.replace(self._position, **changes)


def _least(*limits: int | None) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
