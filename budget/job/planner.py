"""Sizes each loop, times it, and makes its record."""

from __future__ import annotations

import contextlib
import dataclasses
import math

from budget import stops
from budget.control.agreement import ANY, FIRST_STOP, LEAST, MOST, first_of
from budget.control.watch import Call
from budget.job.context import Context
from budget.job.overdue import OVERDUE, Overdue
from budget.records import LoopRecord
from budget.runner import Loop
from budget.stops import Stop
from budget.store.mailbox import Action
from budget.timing.estimator import BestStepTime, IterationCountEstimator

# Until it is timed, a step may take this much longer than in the last job or stage.
_NEW_JOB_CAUTION = 3.0
# Shorter loops than this are mostly the cost of their call, and say nothing of the machine.
_TELLING_SECS = 0.02
# A stop or a save waits this long for an update at most. Schedulers kill 30 s after their signal.
_MOST_WAIT_SECS = 15.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """What comes next, as all workers have agreed: a stop, a save, an order or else a loop.

    A driver is only handed a plan for a loop, and needs no more than the first four fields.

    Attributes:
        first_step: The steps that are done before the loop.
        steps: How many to train, at most.
        ends_with_a_pass: Whether a runner that counts epochs itself must end the loop with one.
        is_a_trial: Whether its steps are off the record, and will be undone.
        steps_to_update: Those that a stop or a save must wait for. See `Runner.pending_steps`.
        cut_by: What has made the loop shorter than its target, if anything has.
        secs: The run's elapsed time.
    """

    first_step: int
    steps: int = LEAST.field()
    ends_with_a_pass: bool = False
    is_a_trial: bool = False
    steps_to_update: int = LEAST.field(default=0)
    cut_by: str = ""
    secs: float = MOST.field(default=0.0)
    reserve_secs: float = MOST.field(default=0.0)
    save: bool = ANY.field(default=False)
    waits_for_save: bool = ANY.field(default=False)
    order: Action | None = first_of(list(Action)).field(default=None)
    order_secs: float | None = LEAST.field(default=None)
    end: Stop | None = FIRST_STOP.field(default=None)
    stop: Stop | None = FIRST_STOP.field(default=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Outcome:
    """Of a loop. The worst loss counts, so that one worker's spike is everyone's."""

    secs: float = MOST.field()
    loss: float | None = MOST.field()
    own_loss: float | None = MOST.field()
    is_not_finite: bool = ANY.field()
    step_secs: float | None = MOST.field()
    pending_steps: int = MOST.field()


class Planner:
    """Keeps the step time.

    Attributes:
        compile_secs: The longest that compiling has taken in this job.
        trial_step_secs: The step time that trials have found.
    """

    def __init__(self, job: Context) -> None:
        self.compile_secs = 0.0
        self.trial_step_secs: float | None = None
        self._job = job
        self._estimator, self._best = IterationCountEstimator(), BestStepTime()
        self._last_step_secs = self._began = 0.0
        self._overdue_at, self._overdue = math.inf, Overdue()

    def recall(self, step_secs: float) -> None:
        """Takes on the step time of an earlier job, until this one has timed a loop."""
        self._last_step_secs = step_secs

    def compare_with(self, step_secs: float) -> None:
        """Has the reserve follow this machine's speed from that of the job that has rehearsed."""
        self._best.secs = step_secs

    def forget_step_time(self) -> None:
        self._estimator, self._best = IterationCountEstimator(), BestStepTime()
        self._overdue = Overdue()

    @property
    def lasting_step_secs(self) -> float:
        """The best that has held for several loops, or 0 while none has."""
        return self._best.secs if self._best.secs < math.inf else 0.0

    @property
    def usual_step_secs(self) -> float:
        return self._estimator.mean_step_secs or self._last_step_secs

    @property
    def feared_step_secs(self) -> float:
        """The estimator waits for a second slow loop before it believes one. A deadline cannot."""
        return max(self._estimator.mean_step_secs or 0.0, self._last_step_secs)

    def plan(self) -> Plan:
        """The least of the target's steps, the steps until something is due, and those that fit."""
        job, step_secs = self._job, self.feared_step_secs
        state, inbox, deadline = job.state, job.inbox, job.deadline
        fit = self._whole_updates(deadline.steps_that_fit(step_secs, deadline.cutoff()))
        if self._estimator.mean_step_secs is None and job.runner.can_interrupt:
            fit = math.inf
        sizes = [(self._wanted_steps(), ""), job.agenda.next_cut(), (fit, "deadline")]
        if self._overdue.is_waiting:  # Not one: nothing interrupts that, not even the deadline.
            sizes.append((2, "target"))
        steps, cut_by = min(filter(None, sizes), key=lambda size: size[0])

        can_compile = state.stage_is_entered or deadline.training_secs > self.compile_secs
        # To train on past a skipped evaluation would make this another run.
        is_stuck = state.position.evaluation_due or not can_compile
        order = inbox.order
        own = Plan(
            first_step=state.position.step,
            steps=int(steps),
            ends_with_a_pass=job.agenda.minds_epochs,
            steps_to_update=0 if is_stuck else self._steps_worth_waiting(),
            cut_by=cut_by,
            secs=job.ledger.elapsed_secs,
            reserve_secs=deadline.reserve_secs,
            save=inbox.wants_save,
            waits_for_save=inbox.waits_for_save,
            order=order.action if order else None,
            order_secs=order.secs if order else None,
            end=state.end or inbox.end,
            stop=inbox.stop(step_secs * self._whole_updates(0))
            or (deadline.stop if is_stuck else None),
        )
        plan = job.workers.agree(f"what follows step {own.first_step:,}", own)
        job.reserve.of_peers = plan.reserve_secs if job.workers.has_peers else 0.0
        is_ending = plan.end or plan.stop is Stop.ERROR
        if plan.steps_to_update and (plan.stop or plan.save or plan.order) and not is_ending:
            steps, cut_by = min(plan.steps, plan.steps_to_update), "accumulation"
            plan = dataclasses.replace(plan, steps=steps, stop=None, save=False, order=None)
        # An extension may still avert the time limit.
        is_open = plan.order is Action.EXTEND and plan.stop and plan.stop.is_time_limit
        return dataclasses.replace(
            plan,
            steps=int(plan.steps),
            cut_by=cut_by if plan.steps == steps else "worker",
            stop=stops.first(plan.end, None if is_open else plan.stop),
        )

    def plan_a_detour(self, first_step: int, most: int, step_secs: float | None) -> Plan:
        job = self._job
        wanted = job.config.target_loop_secs / step_secs if step_secs else 1
        fit = job.deadline.steps_that_fit(step_secs, job.deadline.cutoff())
        steps = job.workers.least("the size of a trial's loop", max(1, min(most, wanted, fit)))
        return Plan(first_step=first_step, steps=int(steps), is_a_trial=True)

    def agreed_secs(self) -> float:
        return self._job.workers.most("the time", self._job.ledger.elapsed_secs) or 0.0

    def _whole_updates(self, steps: float) -> float:
        """At most that many steps, to end with an update. At least those until the next."""
        size, pending = self._job.runner.steps_per_update, self._job.state.position.pending_steps
        whole = steps if steps == math.inf else (steps + pending) // size * size - pending
        return max(1, size - pending, whole)

    def _pending_steps(self) -> int:
        """An update that is long overdue may never be seen, as in a CUDA graph."""
        pending, size = self._job.runner.pending_steps, self._job.runner.steps_per_update
        return 0 if (pending - size) * self.usual_step_secs > _MOST_WAIT_SECS else pending

    def _steps_worth_waiting(self) -> int:
        job, steps = self._job, int(self._whole_updates(0))
        left = min(_MOST_WAIT_SECS, job.deadline.cutoff(evaluate=False) - job.clock.now())
        is_pending = job.state.position.pending_steps
        return steps if is_pending and steps * self.feared_step_secs <= left else 0

    def timing(self, plan: Plan) -> contextlib.AbstractContextManager[Call]:
        """Wraps a loop: that time is watched, and charged as training."""
        job, step_secs = self._job, self._estimator.mean_step_secs or 0.0
        self._plan, self._began, self._overdue_at = plan, job.clock.now(), math.inf
        # A call that returns is a sign of life. So one that waits for input is interrupted only
        # once, or a stall would never show.
        if job.runner.can_interrupt and not (job.config.steps_per_loop or self._overdue.is_waiting):
            self._overdue_at = self._began + OVERDUE * job.config.target_loop_secs
        cutoff = min(self._overdue_at, job.deadline.cutoff())
        return job.calls.training(plan.steps, step_secs, cutoff)

    @property
    def loop_secs(self) -> float:
        """Since the last loop began."""
        return self._job.clock.now() - self._began

    def set_apart(self, secs: float, category: str) -> None:
        """That much of the loop in hand was not training."""
        self._began += secs
        self._job.ledger.move(secs, "train", category)

    def learn(self, loop: Loop) -> tuple[Loop, float]:
        """Returns the loop and its time as the log is to have them."""
        step_secs, is_short = self._estimator.mean_step_secs or 0.0, loop.steps < self._plan.steps
        is_overdue = is_short and self._job.clock.now() >= self._overdue_at
        loop, secs = self._overdue.row(loop, self.loop_secs, is_overdue=is_overdue)
        if loop.compiled and not self._overdue.is_waiting:
            compile_secs = max(0.0, secs - loop.steps * step_secs)
            self._job.ledger.move(compile_secs, "train", "compile")
            self.compile_secs = max(self.compile_secs, compile_secs)
            if loop.steps and not step_secs:  # All of it may have been the steps' own time.
                known = _NEW_JOB_CAUTION * self._last_step_secs or math.inf
                self._last_step_secs = min(secs / loop.steps, known)
        elif loop.steps and self._job.state.steps_before_a_skip(self._plan.first_step):
            for timing in self._overdue.timings(loop.steps, secs):
                self._note_the_speed(*timing)
        return loop, secs

    def _note_the_speed(self, steps: int, secs: float) -> None:
        # A loop that is cut short is mostly the cost of its call, so it can only ease a fear.
        is_cut = self._plan.cut_by not in ("", "target") and self._estimator.mean_step_secs
        self._last_step_secs = min(secs / steps, self._last_step_secs if is_cut else math.inf)
        self._estimator.update(secs, steps)
        self._best.update(secs, steps)
        if self.lasting_step_secs and self._estimator.mean_loop_secs >= _TELLING_SECS:
            self._job.reserve.note_slowdown(self.usual_step_secs / self.lasting_step_secs)

    def advance(self, loop: Loop) -> float | None:
        """Moves the run past `loop`. Returns its steps' own loss: NaN if any is not finite."""
        job, finite = self._job, loop.is_finite
        loss = loop.metrics.get("loss") if finite and loop.steps else None
        own = _Outcome(
            secs=job.ledger.elapsed_secs,
            loss=loss,
            own_loss=loop.own_loss if None not in (loss, loop.own_loss) else loss,
            is_not_finite=not finite,
            step_secs=self._estimator.mean_step_secs,
            pending_steps=self._pending_steps(),
        )
        step = job.state.position.step + loop.steps
        agreed = job.workers.agree(f"the loop that ended at step {step:,}", own)
        loss = math.nan if agreed.is_not_finite else agreed.loss
        if job.runner.uses_budget_share:
            job.state.paced()
        job.state.trained(
            loop,
            loss=loss,
            secs=agreed.secs,
            step_secs=agreed.step_secs,
            pending=int(agreed.pending_steps),
        )
        if origin := job.runner.epoch_origin:
            job.state.epochs_counted(origin, job.runner.steps_per_epoch)
        else:
            job.state.epoch_measured(job.runner.steps_per_epoch)
        if loop.exhausted:
            job.state.reached(Stop.END_OF_DATA)
        return math.nan if agreed.is_not_finite else agreed.own_loss

    def record(self, loop: Loop, secs: float) -> LoopRecord:
        config, after, cut_by = self._job.config, self._job.state.position, self._plan.cut_by
        if not self._job.state.steps_before_a_skip(self._plan.first_step):
            cut_by = "rewind"
        elif loop.steps < self._plan.steps:
            next_origin = after.progress.step_at(after.origin_epoch + 1)
            at_epoch_end = after.step in (after.origin_step, next_origin)
            is_overdue = self._began + secs >= self._overdue_at
            cut_by = "epoch" if at_epoch_end else "target" if is_overdue else "interrupt"
            cut_by = "end_of_data" if loop.exhausted else cut_by
            cut_by = "error" if loop.error else cut_by
        return LoopRecord(
            step=after.step,
            epoch=after.epoch,
            steps=loop.steps,
            loop_secs=secs,
            target_secs=None if config.steps_per_loop else config.target_loop_secs,
            step_secs=secs / loop.steps,
            mean_step_secs=after.step_secs,
            std_step_secs=self._estimator.std_step_secs,
            next_steps=self._wanted_steps(),
            cut_by=cut_by,
            compiled=int(loop.compiled),
            elapsed_secs=after.secs,
            learning_rate=loop.learning_rate,
            input_wait_secs=loop.input_wait_secs,
            mean_loop_secs=self._estimator.mean_loop_secs,
            metrics=loop.metrics,
        )

    def _wanted_steps(self) -> int:
        config = self._job.config
        if config.steps_per_loop:
            return config.steps_per_loop
        return int(self._whole_updates(self._estimator.get(config.target_loop_secs)))
