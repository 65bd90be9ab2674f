"""A job from its first moment to its last: start, loop, close."""

from __future__ import annotations

import contextlib
import dataclasses

from budget.control.inbox import Inbox
from budget.control.listener import Listener
from budget.errors import DeviceLostError
from budget.job.close import Close
from budget.job.course import Course
from budget.job.journal import Journal
from budget.job.main_loop import MainLoop
from budget.job.saver import Saver
from budget.job.start import Start
from budget.log import logger
from budget.status import Phase
from budget.stops import Stop
from budget.store.folder import History
from budget.store.summary import Result


@dataclasses.dataclass(frozen=True)
class Life:
    """Takes a job through its phases."""

    start: Start
    loop: MainLoop
    close: Close
    course: Course
    saver: Saver
    journal: Journal
    inbox: Inbox
    listener: Listener | None

    def run(self) -> tuple[Result, bool]:
        """The job's result, and whether it got as far as its launch."""
        self.journal.phase = Phase.STARTING
        history = self.start.read_history()
        try:
            stop = self.start.run(history)
        except DeviceLostError as error:
            stop = _lost(error)
        if stop:
            return self._end_unlaunched(stop, history), False
        listening = self.listener.listening() if self.listener else contextlib.nullcontext()
        with self.journal.recording(), listening:
            try:
                stop = self._launch(history)
            except DeviceLostError as error:
                stop = _lost(error)
            return self.journal.end(stop, self.close.exit_status(stop)), True

    def _launch(self, history: History) -> Stop:
        course = self.course
        stop = Stop.ERROR
        try:
            self.start.launch(history)
            with self.saver.seeing_saves_through():
                self.journal.phase, course.is_training = Phase.TRAINING, True
                reason = self.loop.run()
                self.journal.phase, course.is_training = Phase.CLOSING, False
                stop = self.close.run(reason)
        except Exception as error:
            stop = Stop.PREEMPTED if isinstance(error, DeviceLostError) else Stop.ERROR
            self.inbox.fail(error)
        finally:
            course.stop, course.is_training = stop, False
            self.close.tell_hooks()
        if self.inbox.failure:
            raise self.inbox.failure
        if not stop.is_failure:
            self.close.publish(stop)
        return stop

    def _end_unlaunched(self, stop: Stop, history: History) -> Result:
        if stop.is_signal:
            # Nothing is new, but the start-up is part of the run's time.
            with contextlib.nullcontext() if history.closed else self.journal.recording():
                return self.journal.end(stop, stop.status)
        result = self.journal.end(stop, stop.status)
        logger.warning(
            "Nothing to do: the run in %r has already reached its end (%s) at step %d.%s",
            result.model_dir,
            stop.reason,
            result.step,
            " To train on, give a larger total_time_budget." * (stop is Stop.SHARES_SPENT),
        )
        return history.summary or result


def _lost(error: DeviceLostError) -> Stop:
    logger.error("%s", error)
    return Stop.PREEMPTED
