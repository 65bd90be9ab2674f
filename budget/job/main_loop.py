"""The middle of a job: plan a loop, run it, act on what is due."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from budget.control.inbox import Inbox
from budget.job.agenda import Agenda
from budget.job.changes import Changes
from budget.job.course import Course
from budget.job.device import Device
from budget.job.evaluator import Evaluator
from budget.job.journal import Journal
from budget.job.pacer import Pacer, Plan
from budget.job.saver import Saver
from budget.job.scores import Scores
from budget.job.steering import Steering
from budget.job.warmth import Warmth
from budget.overrides import overrides
from budget.progress import Progress
from budget.runner import Loop, Runner
from budget.stops import Stop
from budget.store.mailbox import Action
from budget.timing.deadline import Deadline
from budget.timing.ledger import Ledger


@dataclasses.dataclass
class MainLoop:
    """Takes a run from where it stands to its next stop."""

    course: Course
    agenda: Agenda
    changes: Changes
    steering: Steering
    warmth: Warmth
    pacer: Pacer
    evaluator: Evaluator
    scores: Scores
    saver: Saver
    journal: Journal
    device: Device
    inbox: Inbox
    deadline: Deadline
    ledger: Ledger

    def __post_init__(self) -> None:
        self._in_hand: tuple[Plan, float] | None = None

    def run(self) -> Stop:
        course = self.course
        self._catch_up()
        while not (plan := self._plan()).stop:
            if plan.save:
                if not self.saver.save(behind=plan.save_behind):
                    return Stop.NON_FINITE
            elif plan.order:
                if not self._obey(plan.order, plan.order_secs):
                    return Stop.NON_FINITE
            elif not course.position.in_stage:
                self._begin_stage()
            elif not course.position.in_epoch and self.agenda.listens_to_epochs:
                course.begin_epoch()
            else:
                before, in_hooks = course.position.progress, self.ledger.totals()["hooks"]
                if not self._train(plan):
                    return Stop.NON_FINITE
                self._act(before)
                self.deadline.reserve.note_hook_secs(self.ledger.totals()["hooks"] - in_hooks)
                self.saver.weigh_hooks()
        course.reach(plan.end)
        return plan.stop

    def count_cut_loop(self, steps: int) -> None:
        """Records the steps of a loop that will never return. The next job acts on them."""
        assert self._in_hand
        plan, began = self._in_hand
        self._count(plan, Loop(steps), self.ledger.elapsed_secs - began)

    def _catch_up(self) -> None:
        """The last job may have stopped before it had done all that its last step made due."""
        course, now = self.course, self.course.position
        if now.evaluation_due or not now.has_acted:
            self._act(dataclasses.replace(now.progress, step=now.step - 1))
        elif now.in_stage and not course.end and course.stage_is_over:
            course.end_stage()

    def _plan(self) -> Plan:
        course = self.course
        self.saver.look_behind()
        can_compile = (
            course.stage_is_entered or self.deadline.training_secs > self.pacer.compile_secs
        )
        ends = course.stage_end, course.schedule_end
        cut = self.agenda.next_cut(course.position.progress, course.stage, ends)
        cut = (1, "non_finite") if course.health.is_in_doubt else cut
        # To train on past a skipped evaluation would make this another run.
        is_stuck = course.position.evaluation_due or not can_compile
        plan = self.pacer.plan(cut, course.end, is_stuck=is_stuck)
        if plan.stop and plan.stop.is_time_limit and self.evaluator.time_again():
            return self._plan()
        return plan

    def _obey(self, order: Action, secs: float) -> bool:
        is_finite = self.steering.carry_out(order, secs)
        if order is Action.EXTEND and self.course.position.evaluation_due:
            self._catch_up()  # It may fit now.
        return is_finite

    def _begin_stage(self) -> None:
        is_new = not self.course.stage_is_entered
        self.pacer.forget_step_time()
        self.course.begin_stage()
        if is_new and self.course.stage_is_entered:  # With more to train, there is more to save.
            self.evaluator.expect_a_compile()
            self.changes.take_stock()
            self.saver.store_parts()
            self.saver.rehearse()

    def _train(self, plan: Plan) -> bool:
        """Runs and records one loop, and returns False if the run has diverged."""
        course, agenda, before = self.course, self.agenda, self.course.position
        if agenda.resets_metrics_at(before.step):
            self.device.reset_metrics()
        elif course.health.is_in_doubt:
            self.device.reset_metrics()
            course.note_change(
                "After a loss that was not finite, the training metrics that hooks and callbacks "
                "see began afresh where a loop happened to end."
            )
        course.tell("before_loop")
        if plan.steps == 1:
            course.tell("before_train_iter", agenda.hooks_before_step(before.progress))
        if course.has_failed_alone:
            return True

        agenda.breather.training_goes_on(plan.secs)
        self._in_hand = plan, self.ledger.elapsed_secs
        loop, secs = self.pacer.run(plan)
        reached = dataclasses.replace(before.progress, step=before.step + loop.steps)
        if loop.error:
            self.inbox.fail(loop.error)
        elif self.device.runner.steps_per_epoch is None and agenda.needs_exact_epoch_end(reached):
            with self.evaluator.surviving():
                self.device.look_ahead(self.deadline.cutoff())
        is_finite = self._count(plan, loop, secs)

        if loop.compiled:
            self.warmth.keep()
        if loop.steps:
            if not self._is_healthy(before.step, is_finite):
                return False
            hooks = agenda.hooks_after_step(before.progress, course.position.progress)
            course.tell("after_train_iter", hooks)
        course.tell("after_loop")
        return True

    def _is_healthy(self, first_step: int, loss_is_finite: bool) -> bool:
        """An optimizer may have skipped the update that a bad loss would have spoilt."""
        health, now = self.course.health, self.course.position
        if loss_is_finite:
            health.note_finite(now.step, now.loss)
            return True
        is_harmless = (
            overrides(self.device.runner, Runner, "weights_are_finite")
            and not any(hook.wants_finite_loss for hook in self.course.hooks)
            and self.device.weights_are_finite()
        )
        return health.note_not_finite(first_step, now.step, is_harmless=is_harmless)

    def _count(self, plan: Plan, loop: Loop, secs: float) -> bool:
        course = self.course
        course.position, finite = self.pacer.advance(course.position, loop)
        if loop.exhausted:
            course.reach(Stop.END_OF_DATA)
        if loop.steps:
            self.journal.add_loop(self.pacer.record(plan, loop, secs, course.position))
        return finite

    def _act(self, before: Progress) -> None:
        """Does what the loop since `before` has made due, in a fixed order."""
        course = self.course
        if self.agenda.evaluation_due(course.stage, before, course.position.progress):
            course.move(evaluation_due=True)
        if course.position.in_epoch and course.position.epoch > before.epoch:
            course.end_epoch()
        if course.position.evaluation_due:
            self._evaluate()
        self.scores.settle(is_scheduled=True)
        course.move(has_acted=True)
        course.reach(course.end_reached(before) or course.end)
        if course.end or course.position.evaluation_due:
            return  # The job is about to close, and saves then.
        if course.stage_is_over:
            course.end_stage()
        now = course.position.progress
        if self.agenda.save_due(before, now) or self.saver.is_due(now.secs - before.secs):
            self.inbox.save_behind()

    def _evaluate(self) -> None:
        """Runs a scheduled evaluation. One that is skipped or interrupted stays due."""
        course = self.course
        if self.device.agree(stop=self.inbox.urgent_stop).stop:
            return
        if not self.evaluator.fits(before_save=True):
            return
        course.tell("before_val_epoch")
        around = self._around_val_batch if self.agenda.watches_val_batches else None
        metrics = None
        with self.evaluator.surviving():
            metrics = self.evaluator.run(before_save=True, around_batch=around)
        if metrics is not None:
            self.scores.add_evaluation(metrics, is_scheduled=True)
            score, step = self.agenda.score(metrics), course.position.step
            course.move(score=score, evaluation_due=False, evaluated_step=step)
            course.tell("after_val_epoch")

    @contextlib.contextmanager
    def _around_val_batch(self, index: int) -> Iterator[None]:
        self.course.tell("before_val_iter", val_batch=index)
        yield
        self.course.tell("after_val_iter", val_batch=index)
