"""Evaluations: running them in host calls of bounded length, and judging their metrics."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from budget.errors import DeviceLostError, UsageError, shown, suggestion
from budget.hooks import Hook
from budget.job.changes import Changes
from budget.job.context import Context
from budget.job.exporter import Exporter
from budget.job.reporting import Reporter
from budget.log import logger
from budget.options.values import Goal
from budget.runner import Loop
from budget.status import Phase
from budget.store.exports import Best
from budget.text import format_metrics
from budget.timing.durations import format_secs
from budget.timing.estimator import IterationCountEstimator
from budget.timing.reserve import Work

# One call lasts about this long: workers, which cannot be interrupted, stop between calls.
_CALL_SECS = 0.5
# A rehearsal runs batches for this long. It may count a set of unknown length for longer.
_REHEARSAL_SECS = 0.3
_COUNTING_SHARE = 1 / 3
# To time an evaluation again may take this share of it: half of what the reserve adds for caution.
_CHECKING_SHARE = 1 / 8
# If this many calls in a row compile, then that is what an evaluation costs.
_MOST_COMPILES = 3


@dataclasses.dataclass
class _Pass:
    batches: int = 0
    complete: bool = False
    compiles: int = 0
    secs: float = 0.0


class Evaluator:
    """Runs evaluations, and keeps the reserve's idea of their cost up to date.

    Attributes:
        so_far: The metrics of the evaluation in hand, with their `val_` names.
        compile_secs: What this job's calls that compiled have taken.
    """

    def __init__(self, job: Context, changes: Changes, judge: Judge) -> None:
        self.so_far: dict[str, float] = {}
        self.compile_secs = 0.0
        self._job = job
        self._changes = changes
        self._judge = judge
        self._estimator = IterationCountEstimator()
        self._is_extrapolated = False  # From a few batches, which are slower than later ones.
        self._dearest_secs = 0.0  # Of one pass's compiles.
        self._trial_secs = math.inf  # Of the rehearsal, where that is one call.
        self._checked_stage: int | None = None

    def evaluate(self, hooks: Sequence[Hook], *, is_scheduled: bool) -> dict[str, float] | None:
        """Evaluates between these hooks' calls, and records it. None if there was no time."""
        job, metrics = self._job, None
        if not self.fits():
            return None
        self._tell("before_val_epoch", hooks)
        with self.surviving():
            metrics = self._measure(with_hooks=is_scheduled and job.agenda.watches_val_batches)
        if metrics is None:
            return None
        if self._checked_stage != job.state.position.stage:
            # This pass may be the first to show other validation data, or another loss.
            self._checked_stage = job.state.position.stage
            self._changes.take_stock(self.measure)
        self._judge.add_evaluation(metrics, is_scheduled=is_scheduled)
        if is_scheduled:
            job.state.scored(job.agenda.score(metrics))
        self._tell("after_val_epoch", hooks)
        return metrics

    def _tell(self, point: str, hooks: Sequence[Hook]) -> None:
        self._job.hook_calls.tell(point, [one for one in self._job.hooks.at(point) if one in hooks])

    def measure(self) -> dict[str, float] | None:
        """The metrics of a pass that is not recorded. None if there was no time."""
        return self._measure(with_hooks=False) if self.fits() else None

    def fits(self) -> bool:
        """Whether there is time to evaluate. If there is not, it says so."""
        left = self._cutoff - self._job.clock.now()
        fits = self._job.workers.all("whether an evaluation fits", left >= self.expected_secs)
        if not fits:
            logger.warning(
                "Skipping the evaluation: it takes about %s, %s is left, and saving comes first.",
                format_secs(self.expected_secs),
                format_secs(left),
            )
        return fits

    @property
    def expected_secs(self) -> float:
        return self._job.reserve.last(Work.EVAL) + self._job.reserve.last(Work.EVAL_COMPILE)

    @property
    def _cutoff(self) -> float:
        """A job that closes has saved before it evaluates."""
        is_saved = self._job.state.phase is Phase.CLOSING
        return self._job.deadline.cutoff(save=not is_saved, evaluate=False)

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        """For calls that read input and train nothing. Their error waits for the save."""
        job = self._job
        try:
            yield
        except Exception as error:
            # Other workers are in another call by now, so a save would hang.
            can_save = not (job.workers.has_peers or isinstance(error, DeviceLostError))
            if not (can_save and job.state.phase is Phase.TRAINING):
                raise
            job.inbox.fail(error)

    def rehearse(self) -> None:
        """Times a few batches, leaves no trace, and looks for the metrics that the run needs."""
        job = self._job
        if not job.runner.has_validation:
            return self._judge.require_goal([])
        first = self._time_at_once() if job.calls.has("time_evaluation") else self._time_in_calls()
        names = [f"val_{name}" for name in first.metrics]
        job.agenda.choose_score(names)
        self._judge.require_goal(names)

    def _time_in_calls(self) -> Loop:
        job = self._job
        first, first_secs = job.calls.evaluate(0, 1, cutoff=None)
        self.compile_secs += first_secs if first.compiled else 0.0
        self._dearest_secs = max(self._dearest_secs, self.compile_secs)
        _require_a_batch(first)
        if first.exhausted and not first.compiled:
            timed = _Pass(batches=first.steps, complete=True, secs=first_secs)
        else:
            secs = self._rehearsal_secs
            until = min(job.clock.now() + secs, self._cutoff)
            timed = self._run_pass(until, min(_CALL_SECS, secs / 2), until_timed=True)
        if timed.complete and self._estimator.mean_step_secs is None and timed.compiles:
            timed = self._run_pass(job.clock.now(), _CALL_SECS, until_timed=True)
        self._learn_cost(timed, rehearsed=True)
        return first

    def _time_at_once(self) -> Loop:
        job, began = self._job, self._job.clock.now()
        tried, secs = job.calls.time_evaluation(self._rehearsal_secs)
        self._trial_secs = job.clock.now() - began
        _require_a_batch(tried)
        if tried.exhausted:
            job.runner.validation_steps = tried.steps
        self.note_cost(secs, is_whole=tried.exhausted, rehearsed=True)
        return tried

    @property
    def _rehearsal_secs(self) -> float:
        job, is_counted = self._job, self._job.runner.validation_steps is not None
        if not is_counted and job.agenda.watches_val_batches:
            return math.inf
        if not is_counted and job.deadline.at < math.inf:
            return max(_REHEARSAL_SECS, _COUNTING_SHARE * job.deadline.training_secs)
        return _REHEARSAL_SECS

    def time_again(self) -> bool:
        """Checks the guess that an evaluation has slowed down with the steps, if there is one."""
        job, reserve, batches = self._job, self._job.reserve, self._job.runner.validation_steps
        is_guessed = batches and reserve.holds_evaluation and reserve.is_guessed(Work.EVAL)
        if not job.workers.any("whether an evaluation's time is guessed", is_guessed):
            return False
        if not job.workers.all("whether to time an evaluation again", self._is_cheap_to_time):
            return False
        if job.calls.has("time_evaluation"):
            reserve.revise(Work.EVAL, job.calls.time_evaluation(_REHEARSAL_SECS)[1])
            return True
        self._estimator = IterationCountEstimator()
        self._run_pass(job.clock.now() + _REHEARSAL_SECS, _REHEARSAL_SECS / 2, until_timed=True)
        batch_secs = self._estimator.mean_step_secs
        secs = batch_secs * batches if batch_secs and batches else self.expected_secs
        reserve.revise(Work.EVAL, secs)
        return True

    @property
    def _is_cheap_to_time(self) -> bool:
        """Whether the evaluation would still fit afterwards, if the guess proved right."""
        job = self._job
        if (job.runner.validation_steps or 1) * _CHECKING_SHARE < 1:
            return False
        most_secs = _REHEARSAL_SECS + _CHECKING_SHARE * job.reserve.last(Work.EVAL)
        return not job.calls.has("time_evaluation") or self._trial_secs <= most_secs

    def expect_a_compile(self) -> None:
        """A new stage traces its steps anew."""
        reserve = self._job.reserve
        reserve.revise(Work.EVAL_COMPILE, max(self._dearest_secs, reserve.last(Work.EVAL_COMPILE)))

    def give_way_to_training(self, step_secs: float) -> None:
        """Keeps time for the closing evaluation, unless that would leave next to none."""
        job, deadline = self._job, self._job.deadline
        if not job.runner.has_validation:
            return
        was_held, job.reserve.holds_evaluation = job.reserve.holds_evaluation, True
        least_secs = max(step_secs, min(job.config.target_loop_secs, self.expected_secs / 10))
        if job.workers.any("whether to do without evaluating", deadline.training_secs < least_secs):
            job.reserve.holds_evaluation = False
            if was_held and deadline.training_secs > step_secs:
                logger.warning(
                    "An evaluation takes about %s, which leaves no time to train. This job will "
                    "save without one, and stop early if one is scheduled.",
                    format_secs(self.expected_secs),
                )

    def _measure(self, *, with_hooks: bool) -> dict[str, float] | None:
        done = self._run_pass(self._cutoff, _CALL_SECS, with_hooks=with_hooks)
        if not done.complete:
            logger.warning("The evaluation was cut off after %d batches.", done.batches)
            return None
        if not done.batches:
            raise UsageError(
                "The validation data is empty on being read again: expected the same batches in "
                "each pass. Give a list, or an object whose __iter__ starts over."
            )
        self._learn_cost(done)
        return self.so_far

    def _run_pass(
        self,
        cutoff: float,
        call_secs: float,
        *,
        with_hooks: bool = False,
        until_timed: bool = False,
    ) -> _Pass:
        job, done, compiled_before = self._job, _Pass(), self.compile_secs
        hooks: list[Hook] | None = None if with_hooks else []
        while not done.complete:
            fit = job.deadline.steps_that_fit(self._estimator.mean_step_secs, cutoff)
            is_timed = done.batches > done.compiles or done.compiles >= _MOST_COMPILES
            if until_timed and not is_timed and job.deadline.time_left > 0:
                fit = 1
            wanted: float = 1 if with_hooks else self._estimator.get(call_secs)
            wanted = 0 if job.inbox.urgent_stop else min(wanted, fit)
            if not (count := int(job.workers.least("how many batches to evaluate", wanted))):
                break
            job.hook_calls.tell("before_val_iter", hooks, index := done.batches)
            self._call(done, count, cutoff)
            job.hook_calls.tell("after_val_iter", hooks, index)
            if with_hooks and done.batches == job.runner.validation_steps:
                done.complete = True  # One more call would show the hooks a batch too many.
        self._dearest_secs = max(self._dearest_secs, self.compile_secs - compiled_before)
        if done.batches:  # What was kept for compiling is spent, be the pass whole or not.
            job.reserve.revise(Work.EVAL_COMPILE, 0.0)
        return done

    def _call(self, done: _Pass, count: int, cutoff: float) -> None:
        loop, secs = self._job.calls.evaluate(done.batches, count, cutoff)
        if loop.compiled:
            self.compile_secs += secs
        else:
            self._estimator.update(secs, loop.steps)
        if loop.steps:
            self.so_far = {f"val_{name}": value for name, value in loop.metrics.items()}
        done.batches += loop.steps
        done.complete = loop.exhausted
        done.compiles += loop.compiled
        done.secs += secs

    def _learn_cost(self, timed: _Pass, *, rehearsed: bool = False) -> None:
        """Calls that compiled say nothing of the cost, so their batches count as others do."""
        job, runner = self._job, self._job.runner
        if timed.complete:
            runner.validation_steps = timed.batches
        job.state.validation_counted(runner.validation_steps)
        batch_secs = self._estimator.mean_step_secs
        if batch_secs is None or (timed.complete and not timed.compiles):
            secs = timed.secs
        elif runner.validation_steps is not None:
            secs = batch_secs * runner.validation_steps
        else:
            # Too long to count within a third of the time, so too long to keep time for.
            secs = timed.secs / _COUNTING_SHARE
        self.note_cost(secs, is_whole=timed.complete, rehearsed=rehearsed)

    def note_cost(self, secs: float, *, is_whole: bool, rehearsed: bool = False) -> None:
        if self._is_extrapolated:
            self._job.reserve.revise(Work.EVAL, secs)
        else:
            self._job.reserve.note(Work.EVAL, secs, rehearsed=rehearsed)
        self._is_extrapolated = not is_whole


def _require_a_batch(loop: Loop) -> None:
    if not loop.steps:
        raise UsageError("The validation data is empty: expected at least one batch.")


class Judge:
    """Records metrics, and judges each evaluation once: for the best model, and for patience."""

    def __init__(self, job: Context, exporter: Exporter, reporter: Reporter) -> None:
        self._job = job
        self._exporter = exporter
        self._reporter = reporter
        self._goal = job.config.goal
        self._metrics: dict[str, float] | None = None  # Of an evaluation at this step.
        self._is_judged = self._has_won = False

    def require_goal(self, names: Sequence[str]) -> None:
        """Looks for the goal's metric among `names`, before the first step."""
        goal, option = self._goal, "keep_best" if self._job.config.keep_best else "patience"
        if goal is None or goal.find(names):
            return
        known = f"one of {list(names)}" if names else "a metric of the validation data"
        fault = f"{option}: expected {known}, got {shown(goal.metric)}."
        fault += suggestion(goal.metric, names) if names else " No validation data was given."
        if not self._job.hooks:
            raise UsageError(fault)
        logger.warning("%s Nothing is the best until a hook or a callback logs that metric.", fault)

    def add_evaluation(self, metrics: Mapping[str, float], *, is_scheduled: bool) -> None:
        """Judges it at once if it can, before any hook changes the weights that it scored."""
        self._metrics, self._is_judged = {}, False
        self._extend_evaluation(metrics)
        self._judge({}, is_scheduled)

    def settle(self, *, is_scheduled: bool) -> None:
        """Records what hooks have logged at this step. A `val_` metric makes it an evaluation."""
        of_training, of_evaluation = self._job.hook_calls.take_logged()
        if of_training:
            self._job.state.logged(of_training)
            self._reporter.extend_loop(of_training)
        if of_evaluation:
            self._extend_evaluation(of_evaluation)
        if of_evaluation and self._has_won and (best := self._exporter.best):
            metrics = {**best.metrics, **of_evaluation}
            self._exporter.amend_best(dataclasses.replace(best, metrics=metrics))
        self._judge(of_training, is_scheduled)
        self._metrics, self._is_judged, self._has_won = None, False, False

    def _extend_evaluation(self, metrics: Mapping[str, float]) -> None:
        if self._metrics is None:  # Hooks may log after the evaluation of this step was settled.
            self._metrics = dict(self._reporter.evaluated_now)
        self._metrics = {**self._metrics, **metrics}
        self._job.state.evaluated(self._metrics)
        self._reporter.add_evaluation(self._metrics, metrics)

    def _judge(self, of_training: Mapping[str, float], is_scheduled: bool) -> None:
        if self._goal is None or self._is_judged:
            return
        job, metrics = self._job, {**of_training, **(self._metrics or {})}
        own = None if self._metrics is None else self._goal.badness(metrics)
        if (worst := job.workers.most("an evaluation's score", own)) is None:
            return
        self._is_judged = True
        if is_scheduled:  # With the others, patience would depend on where jobs end.
            job.state.judged(worst)
        if job.config.keep_best and worst < Goal.WORST:
            # What `best/` holds is the chief's score, and so is compared with the chief's.
            self._keep_if_best(self._goal, worst if own is None else own, metrics)

    def _keep_if_best(self, goal: Goal, badness: float, metrics: Mapping[str, float]) -> None:
        job, best, now = self._job, self._exporter.best, self._job.state.position
        era = now.era_of(goal.metric)
        to_beat = goal.badness(best.metrics) if best and best.era == era else None
        is_best = job.runner.is_chief and (to_beat is None or badness < to_beat)
        if not job.workers.any("whether an evaluation is the best", is_best):
            return
        serial = best.serial + 1 if best else 1
        won = Best(serial=serial, era=era, step=now.step, metrics=dict(metrics))
        try:
            self._exporter.export_best(won, beats_the_last=to_beat is not None)
        except UsageError as error:
            return job.inbox.fail(error)  # Once the job has saved.
        self._has_won = True
        logger.info("Step %d is the best so far: %s", now.step, format_metrics(metrics))
