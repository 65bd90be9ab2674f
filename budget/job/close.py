"""The close of a job: from its last step to its export."""

from __future__ import annotations

import dataclasses

from budget.control.inbox import Inbox
from budget.job.course import Course
from budget.job.device import Device
from budget.job.evaluator import Evaluator
from budget.job.publisher import Publisher
from budget.job.saver import Saver
from budget.job.scores import Scores
from budget.log import logger
from budget.stops import OUT_OF_TIME_STATUS, Stop
from budget.timing.deadline import Deadline
from budget.timing.reserve import Work


@dataclasses.dataclass
class Close:
    course: Course
    evaluator: Evaluator
    scores: Scores
    saver: Saver
    publisher: Publisher
    device: Device
    inbox: Inbox
    deadline: Deadline

    def __post_init__(self) -> None:
        self._has_no_end = False
        self._is_evaluated = False
        self._checksum: object = None
        self._joined_secs = 0.0

    def run(self, stop: Stop) -> Stop:
        """Saves first, since what follows may overwrite the weights. Returns the final stop."""
        course = self.course
        is_spent = stop is Stop.TOTAL_TIME_BUDGET and course.is_resumed
        if stop.is_time_limit and not (course.has_moved or is_spent):
            raise self.deadline.too_small()
        course.stop = stop
        ends_badly = course.end and course.health.stays_bad()
        if stop is Stop.NON_FINITE or ends_badly or not self.saver.save():
            return Stop.NON_FINITE
        if stop is Stop.ERROR:
            if not self.inbox.failure:
                logger.error("Another worker has failed. The last whole step is saved.")
            return stop
        self._has_no_end = self.device.agree(has_no_end=not course.has_an_end).has_no_end
        self._is_evaluated = course.position.evaluated_step == course.position.step
        may_be_touched = self._is_evaluated and bool(course.hooks)  # Around that evaluation.
        if self.exit_status(stop) == 0:
            stop = self._judge_last_step() or stop
        if is_finalized := self.device.finalize():
            self._is_evaluated = False
        course.move(scored_as_saved=not (is_finalized or may_be_touched))
        if not (self._is_evaluated or stop.is_signal):
            stop = self._evaluate() or stop
        self._checksum = self.device.checksum() if course.hooks else None
        return stop

    def tell_hooks(self) -> None:
        """Their last points, which cannot be rehearsed. A later job will know what they take."""
        course = self.course
        assert course.stop
        began = course.ledger.elapsed_secs
        try:
            if course.position.in_stage and self.exit_status(course.stop) == 0:
                course.tell("after_stage")
                course.is_over = True
        finally:
            course.tell("after_launch")
            secs = course.ledger.elapsed_secs - began + self._joined_secs
            self.deadline.reserve.note(Work.LAST_HOOKS, secs)

    def publish(self, stop: Stop) -> None:
        """Exports. The metrics of a finished run are those of the exported weights, or none."""
        course = self.course
        has_changed = bool(course.hooks) and self.device.checksum() != self._checksum
        if self.device.agree(changed=has_changed).changed:
            self._is_evaluated = False
            course.move(scored_as_saved=False)
            if not stop.is_signal:
                self._evaluate(with_hooks=False)
        is_stale = self.device.runner.has_validation and not self._is_evaluated
        if is_stale and self.exit_status(stop) == 0:
            course.move(val_metrics={})
        self.scores.settle(is_scheduled=False)
        self.publisher.export()

    def exit_status(self, stop: Stop) -> int:
        is_the_only_end = stop.status == OUT_OF_TIME_STATUS and self._has_no_end
        return 0 if is_the_only_end and self.course.has_trained else stop.status

    def _judge_last_step(self) -> Stop | None:
        """Hooks that pick the best weights see these too, before they put back any others."""
        course = self.course
        if not self.device.agree(in_doubt=bool(course.hooks.at("judge_last_step"))).in_doubt:
            return None
        if not self._is_evaluated and (signal := self._evaluate()):
            return signal
        began = course.ledger.elapsed_secs
        course.tell("judge_last_step")
        self._joined_secs += course.ledger.elapsed_secs - began
        return None

    def _evaluate(self, *, with_hooks: bool = True) -> Stop | None:
        """Returns the signal that cut the evaluation off, if one did."""
        if not (self.device.runner.has_validation and self.evaluator.fits(before_save=False)):
            return None
        self._tell_those_who_join("before_val_epoch", with_hooks)
        if (metrics := self.evaluator.run(before_save=False)) is None:
            return self.device.agree(stop=self.inbox.urgent_stop).stop
        self._is_evaluated = True
        self.scores.add_evaluation(metrics, is_scheduled=False)
        self._tell_those_who_join("after_val_epoch", with_hooks)
        self.scores.settle(is_scheduled=False)
        return None

    def _tell_those_who_join(self, point: str, with_hooks: bool) -> None:
        course, began = self.course, self.course.ledger.elapsed_secs
        hooks = course.hooks.at(point) if with_hooks else []
        course.tell(point, [hook for hook in hooks if hook.joins_closing_evaluation])
        self._joined_secs += course.ledger.elapsed_secs - began
