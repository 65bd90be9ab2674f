"""The close of a job: from its last step to its export, or from a hang to its last words."""

from __future__ import annotations

from budget import log
from budget.control.watch import Call
from budget.errors import UsageError
from budget.health import NotFiniteError
from budget.job import loop
from budget.job.parts import Parts
from budget.log import logger
from budget.runner import Loop
from budget.stops import OUT_OF_TIME_STATUS, Stop
from budget.timing.reserve import Work

_ANNEALED = 0.8


class Finish:
    """Its three steps come in order: `save_and_evaluate`, `tell_hooks`, `export`."""

    def __init__(self, job: Parts) -> None:
        self._job = job
        self._has_no_end = self._is_evaluated = False
        self._checksum: object = None
        self._hook_secs: float | None = None  # The run's, when the closing began.

    def save_and_evaluate(self) -> Stop:
        """Saves first, since what follows may overwrite the weights. Returns the final stop."""
        job, state, stop = self._job, self._job.state, self._job.state.stop
        assert stop
        is_spent = stop is Stop.TOTAL_TIME_BUDGET and state.is_resumed
        if stop.is_time_limit and not (state.has_moved or is_spent):
            raise job.deadline.too_small()
        if state.end:
            state.health.require_recovery()
        job.checkpointer.save()
        if stop is Stop.ERROR:
            if not job.inbox.failure:
                logger.error("Another worker has failed. The last whole step is saved.")
            return stop
        self._hook_secs = job.ledger.totals()["hooks"]
        self._has_no_end = not job.workers.all("whether the run has an end", job.agenda.has_an_end)
        self._is_evaluated = state.position.evaluated_step == state.position.step
        may_be_touched = self._is_evaluated and bool(job.hooks)  # Around that evaluation.
        if self.exit_status(stop) == 0:
            stop = self._judge_last_step() or stop
            if job.config.annealer and (share := state.pace.share_after(0)) < _ANNEALED:
                logger.warning(
                    "The run has ended (%s) after %.0f%% of its annealing, so its rate has not "
                    "come down. If you know that step, give it as max_steps.",
                    stop.reason,
                    100 * share,
                )
        if is_finalized := job.calls.call(None, job.runner.finalize):
            self._is_evaluated = False
        state.finalized(scored_as_saved=not (is_finalized or may_be_touched))
        if not (self._is_evaluated or stop.is_signal):
            stop = self._evaluate() or stop
        self._checksum = self._weights_checksum()
        return stop

    def tell_hooks(self, stop: Stop) -> None:
        """Their last points, which cannot be rehearsed. A later job will know what they take."""
        job = self._job
        job.state.stopped(stop)
        began = job.ledger.totals()["hooks"] if self._hook_secs is None else self._hook_secs
        try:
            if job.state.position.in_stage and self.exit_status(stop) == 0:
                job.hook_calls.tell("after_stage")
                job.state.last_stage_ended()
        finally:
            job.hook_calls.tell("after_launch")
            job.reserve.note(Work.LAST_HOOKS, job.ledger.totals()["hooks"] - began)

    def export(self, stop: Stop) -> None:
        """The metrics of a finished run are those of the exported weights, or none."""
        job, has_changed = self._job, self._weights_checksum() != self._checksum
        if job.workers.any("whether hooks have changed the weights", has_changed):
            self._is_evaluated = False
            job.state.finalized(scored_as_saved=False)
            if not stop.is_signal:
                self._evaluate(with_hooks=False)
        is_stale = job.runner.has_validation and not self._is_evaluated
        if is_stale and self.exit_status(stop) == 0:
            job.state.evaluated({})
        job.judge.settle(is_scheduled=False)
        job.exporter.export()

    def exit_status(self, stop: Stop) -> int:
        is_the_only_end = stop.status == OUT_OF_TIME_STATUS and self._has_no_end
        return 0 if is_the_only_end and self._job.state.has_trained else stop.status

    def _weights_checksum(self) -> object:
        job = self._job
        return job.calls.call(None, job.runner.checksum) if job.hooks else None

    def _judge_last_step(self) -> Stop | None:
        """Hooks that pick the best weights see these too, before they put back any others."""
        job = self._job
        if not job.workers.any("whether to judge the last step", job.hooks.at("judge_last_step")):
            return None
        if not self._is_evaluated and (signal := self._evaluate()):
            return signal
        job.hook_calls.tell("judge_last_step")
        return None

    def _evaluate(self, *, with_hooks: bool = True) -> Stop | None:
        """Returns the signal that cut the evaluation off, if one did."""
        job = self._job
        if not job.runner.has_validation:
            return None
        hooks = [hook for hook in job.hooks if with_hooks and hook.joins_closing_evaluation]
        if job.evaluator.evaluate(hooks, is_scheduled=False) is None:
            return job.workers.first_stop("a stop in the last evaluation", job.inbox.urgent_stop)
        self._is_evaluated = True
        job.judge.settle(is_scheduled=False)
        return None


def status_after_a_hang(job: Parts, stop: Stop) -> int:
    """A job that time cuts off has not closed, so the same command must run again."""
    if job.reporter.exit_status is not None:
        return job.reporter.exit_status
    if not stop.is_time_limit:
        return stop.status
    return OUT_OF_TIME_STATUS if job.state.has_moved or job.state.end else Stop.ERROR.status


def last_words(job: Parts, stop: Stop, call: Call | None) -> None:
    """What a binary still does, on another thread, once its training thread is stuck in `call`."""
    status = status_after_a_hang(job, stop)
    try:
        if not job.checkpointer.is_stuck:
            job.checkpointer.wait()
            if call and not job.workers.has_peers and _is_whole(job, call):
                job.checkpointer.save()
    except UsageError as error:
        logger.error("%s", error)
    except NotFiniteError:
        logger.error("The weights are not finite, and are not saved.")
    if stop.is_time_limit and not (job.state.has_moved or job.state.end):
        logger.error("%s", job.deadline.too_small())
    if job.reporter.exit_status is None:
        job.reporter.end(stop, status)
    job.reporter.console.close()
    log.flush_streams()


def _is_whole(job: Parts, call: Call) -> bool:
    """Whether no step is half done. The next job acts on the steps of a loop that hangs."""
    if call.is_whole:
        job.hook_calls.note_cut_call("did not return")
        return True
    steps = job.runner.steps_before_hang() if call.waits_for_input else None
    if steps:
        loop.count(job, Loop(steps), job.planner.loop_secs)
    return steps is not None
