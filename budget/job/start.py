"""The start of a job: from reading `model_dir` to being ready for the first step."""

from __future__ import annotations

import dataclasses
import math

from budget.control.inbox import Inbox
from budget.errors import UsageError
from budget.job.agenda import Agenda
from budget.job.changes import Changes
from budget.job.course import Course
from budget.job.device import Device
from budget.job.evaluator import Evaluator
from budget.job.journal import Journal
from budget.job.loader import Loader
from budget.job.pacer import Pacer
from budget.job.position import FOUND_AT_THE_CLOSE, Position
from budget.job.publisher import Publisher
from budget.job.rehearsal import Rehearsal
from budget.job.replay import Replay
from budget.job.saver import Saver
from budget.job.warmth import Warmth
from budget.log import logger
from budget.options.config import Config
from budget.stops import Stop
from budget.store.folder import History, RunFolder
from budget.store.formats import from_stored
from budget.timing.deadline import Deadline
from budget.timing.durations import format_secs
from budget.timing.horizon import Horizon
from budget.timing.ledger import Ledger


@dataclasses.dataclass(frozen=True)
class Start:
    """Until `launch`, it leaves `model_dir` as it was, so a job that is refused harms nothing."""

    config: Config
    folder: RunFolder
    course: Course
    agenda: Agenda
    replay: Replay
    changes: Changes
    loader: Loader
    rehearsal: Rehearsal
    warmth: Warmth
    publisher: Publisher
    pacer: Pacer
    evaluator: Evaluator
    saver: Saver
    journal: Journal
    device: Device
    inbox: Inbox
    deadline: Deadline
    horizon: Horizon
    ledger: Ledger

    def read_history(self) -> History:
        with self.device.busy():
            history = self.folder.read_history(self.loader.verify)
        self.journal.carry_on(history)
        if total := self.config.total_time_budget:
            stored = history.checkpoint.state if history.checkpoint else {}
            total += from_stored(Position, stored).extension_of(total)
            self.horizon.total_secs = total
            left = total - sum(history.time_secs.values())
            self.deadline.limit(self.deadline.started_at + left, Stop.TOTAL_TIME_BUDGET)
            # A run that is over, or has only its closing left, gets the time to find that out.
            if not history.closed and self.deadline.time_left > 0:
                self.deadline.harden()
        # This also holds the chief back from writing until every worker has read.
        step = history.checkpoint.state["step"] if history.checkpoint else -1
        found = self.device.agree(fewest_steps=step, most_steps=step)
        if found.fewest_steps != found.most_steps:
            raise UsageError(
                f"The workers found different checkpoints in {self.folder.root.url!r}. "
                "model_dir must be one folder that all of them can read."
            )
        return history

    def run(self, history: History) -> Stop | None:
        """Restores and rehearses. Returns a stop if there is nothing to launch."""
        course = self.course
        self._take_position(history)
        # A run that is over needs no time, and only its restore can tell.
        if (stop := self._stop(may_be_over=course.is_resumed)) and stop.is_signal:
            return stop
        self.warmth.fetch()
        self._restore(history)
        if not course.end and (stop := self._open_data()):
            if stop.is_signal:
                return stop
            course.reach(stop)
        self.changes.compare()
        if course.end and self._has_nothing_to_do(history):
            return course.end
        self.changes.compare_options(history.summary.options if history.summary else {})
        if stop := self._rehearse():
            return stop
        stop = self._stop(may_be_over=bool(course.end))
        if stop is Stop.TOTAL_TIME_BUDGET and history.closed and not course.end:
            course.reach(stop)
            if self._has_nothing_to_do(history):
                return stop
        if not (stop or course.end):
            self._require_time_for_a_due_evaluation()
        self.publisher.require_room(with_best=bool(self.config.keep_best))
        return None

    def _has_nothing_to_do(self, history: History) -> bool:
        """For a run that has reached its end. It refuses one that is not the run asked for."""
        if history.closed:
            self.deadline.lift(Stop.TOTAL_TIME_BUDGET)  # It is spent, and the result is still owed.
            self.changes.compare_scores()
        self.changes.refuse_another_run(self.folder.root.url)
        lacks_metrics = self.device.runner.has_validation and not self.course.position.val_metrics
        return history.closed and not lacks_metrics and self.loader.load_export()

    def launch(self, history: History) -> None:
        """Brings in the hooks, and compiles. The logs are open by now."""
        course = self.course
        self.publisher.begin()
        self.changes.warn()
        course.tell("before_launch")
        if history.checkpoint:
            self.changes.restore_hooks(history.checkpoint.state["hooks"])
        self.saver.weigh_hooks()
        self.deadline.reserve.evaluates_twice = any(h.replaces_last_weights for h in course.hooks)
        if self.saver.saved and self.saver.saved.ended and not course.end:
            self.inbox.save()  # The run goes on. After a kill, no job must stop at that end again.
        self._check_ends()
        if not (course.end or self.device.agree(stop=self.inbox.urgent_stop).stop):
            logger.info("Compiling.")
            self.pacer.compile_secs = self.device.prepare(course.engine)
            self.changes.check_the_way_back()
            self.changes.take_stock()
            self.saver.store_parts()  # Now, since no time is kept for them at the close.
        self.evaluator.give_way_to_training(self.pacer.feared_step_secs)
        self.deadline.reserve.trust_memory(
            (self.deadline.training_secs - self.pacer.feared_step_secs) / 2
        )
        self.ledger.switch("other")
        agreed = self.device.agree(
            elapsed_secs=self.ledger.elapsed_secs,
            spare_secs=self.deadline.time_left,
            reserve_secs=self.deadline.reserve_secs,
        )
        course.move(secs=agreed.elapsed_secs)
        self.saver.spacing.nothing_to_lose(agreed.elapsed_secs)
        self.horizon.begin(agreed.elapsed_secs, agreed.spare_secs, agreed.reserve_secs)

    def _stop(self, *, may_be_over: bool = False) -> Stop | None:
        """A signal, or a total budget that is spent. Any other lack of time is an error."""
        step_secs = self.pacer.feared_step_secs
        # The evaluation would give way to training, so it does not count here.
        fits = self.deadline.steps_that_fit(step_secs, self.deadline.cutoff(evaluate=False))
        own = self.inbox.urgent_stop or (None if fits else self.deadline.stop)
        stop = self.device.agree(stop=own).stop
        is_spent = stop is Stop.TOTAL_TIME_BUDGET and self.course.is_resumed
        if stop and stop.is_time_limit and not (may_be_over or is_spent):
            raise self.deadline.too_small(step_secs=step_secs)
        return stop

    def _open_data(self) -> Stop | None:
        if stop := self._stop():
            return stop
        logger.info("Opening the data, and building the step.")
        began = self.ledger.totals()["restore"]
        stop = self.replay.run()
        self.journal.replay_secs += self.ledger.totals()["restore"] - began
        return stop

    def _take_position(self, history: History) -> None:
        course = self.course
        if history.checkpoint is None:
            return course.take_epoch_length()
        if (stage := history.checkpoint.state["stage"]) >= len(course.stages):
            raise UsageError(
                f"stages: the run in {self.folder.root.url!r} is in stage {stage + 1}, and "
                f"only {len(course.stages)} given. Nothing was changed."
            )
        course.set_state(history.checkpoint.state)
        if history.summary and history.summary.step == course.position.step:
            closing = history.summary.metrics  # They came after the checkpoint.
            names = [name for name in closing if name not in course.position.own_metrics]
            course.move(
                val_metrics={k: math.nan if (v := closing[k]) is None else v for k in names}
            )
            if (summary := history.summary).record and summary.stop_reason:
                found = {
                    name: one for name, one in summary.record.items() if name in FOUND_AT_THE_CLOSE
                }
                course.move(**found, exact=summary.exact, changes=summary.changes)
        if course.position.extended_total != self.config.total_time_budget:
            course.move(extended_total=None, extension_secs=0.0)
        self.saver.saved = course.position

    def _restore(self, history: History) -> None:
        course, now = self.course, self.course.position
        # Between two stages, the checkpoint still holds the optimizer of the one that ended.
        course.enter_stages(through=max(0, now.stage - (not now.in_stage)))
        if history.checkpoint:
            logger.info("Resuming from step %d: restoring the checkpoint.", now.step)
            self.loader.restore(history.checkpoint)
        elif history.summary:
            logger.warning("The last job died before its first checkpoint: starting at step 0.")
        course.take_epoch_length()
        course.is_paced = self.device.runner.uses_budget_share
        end = course.end_reached(course.position.progress)
        if now.ended and not history.closed:
            end = Stop[now.ended]
        if history.checkpoint and course.hooks.keep_run_ended(history.checkpoint.state["hooks"]):
            end = end or Stop.REQUESTED
        if course.has_spent_its_schedule:
            end = end or Stop.SHARES_SPENT
        course.reach(end or self._spent_total(history))

    def _spent_total(self, history: History) -> Stop | None:
        """A total budget that ended the run stays spent, though a few of its seconds are left."""
        total = self.horizon.total_secs
        if not (total and history.checkpoint and history.summary):
            return None
        was_spent = history.summary.stop_reason == "total_time_budget"
        is_raised = was_spent and total > (history.checkpoint.state["horizon"]["budget_secs"] or 0)
        return Stop.TOTAL_TIME_BUDGET if was_spent and not is_raised else None

    def _rehearse(self) -> Stop | None:
        """Each part takes time, so it is begun only while the job still has some.

        Returns the signal that came meanwhile, if one did.
        """
        for rehearse in self.rehearsal.parts():
            if (stop := self._stop(may_be_over=bool(self.course.end))) and stop.is_signal:
                return stop
            rehearse()
        self.evaluator.give_way_to_training(self.pacer.feared_step_secs)
        return None

    def _require_time_for_a_due_evaluation(self) -> None:
        now = self.course.position
        if now.evaluation_due and not self.evaluator.fits(before_save=True):
            raise UsageError(
                f"The evaluation due at step {now.step:,} must come first, and takes about "
                f"{format_secs(self.evaluator.expected_secs)}, with "
                f"{format_secs(self.deadline.time_left)} left. Allow more time, or use less "
                "validation data."
            )

    def _check_ends(self) -> None:
        has_limit = self.deadline.time_left < math.inf
        shares = any(stage.share for stage in self.course.stages)
        needs_budget = shares or self.course.is_paced
        if needs_budget and not (has_limit or self.horizon.has_budget):
            raise UsageError(
                "A BudgetSchedule or a stage's share needs a time limit: "
                "give time_budget, total_time_budget or deadline."
            )
        if needs_budget:
            reason = "The run follows its time budget, by design, so it depends on timing."
            self.course.note_change(reason, warn=False)
        if self.deadline.stop is Stop.TOTAL_TIME_BUDGET and self.inbox.stop() is None:
            self.deadline.harden()
        if not (has_limit or self.course.has_an_end):
            logger.warning("No time limit and no other end: this runs until it is interrupted.")
        for hook in self.agenda.hooks_that_force_single_steps():
            logger.warning(
                "Hook %r has an iter point, so each loop is one step, which is slow. Give it a "
                "trigger that says which steps it wants, or use after_loop.",
                hook.name,
            )
