"""Steps that are off the record, from a checkpoint: no hook sees them, and no log has them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Iterator

from budget.job import restore
from budget.job.parts import Parts
from budget.job.planner import Plan
from budget.pace import Pace
from budget.runner import Loop
from budget.stops import Stop
from budget.store.checkpoints import Checkpoint
from budget.timing.reserve import Work

# A shorter loop than this is mostly the cost of its call.
_TELLING_SECS = 0.02


class CutOffError(Exception):
    """The job must stop, and the runner may be anywhere."""

    def __init__(self, stop: Stop) -> None:
        self.stop = stop


class Detour:
    """It moves the runner alone. The position stays where it is.

    Attributes:
        step: Where the runner is.
        step_secs: As the slowest worker has it, once a loop has been timed.
        has_a_loss: Whether the steps have reported a `loss`.
        learning_rate: As the last loop has given it.
    """

    def __init__(self, job: Parts, category: str) -> None:
        self.step, self.step_secs = job.state.position.step, job.state.position.step_secs
        self.learning_rate: float | None = None
        self._job, self._category = job, category
        self._is_fresh = self.has_a_loss = False

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """All the time in the block is of its category."""
        with self._job.ledger.spending_only(self._category):
            try:
                yield
            except CutOffError:
                self._job.checkpointer.clear_asides()
                raise
            self._job.checkpointer.clear_asides()

    def restore(self, checkpoint: Checkpoint) -> None:
        """Enough for a job that will only close. To train, `seek` must follow."""
        job, began = self._job, self._job.clock.now()
        job.checkpointer.verify(checkpoint)
        restore.restore_runner(job, checkpoint)
        job.reserve.revise(Work.GOING_BACK, job.clock.now() - began)
        self.step, self._is_fresh = checkpoint.state["step"], True
        self._data_step = self.step - checkpoint.state.get("data_start_step", 0)

    def seek(self) -> None:
        with contextlib.closing(self._job.calls.seek(self._data_step, self._category)) as seeking:
            for _ in seeking:
                self.stop_if_due()

    def go_to(self, checkpoint: Checkpoint) -> None:
        self.stop_if_due(self._job.reserve.expected(Work.GOING_BACK))
        self.restore(checkpoint)
        self.seek()

    def mark(self, name: str) -> Checkpoint:
        """A way back to where the runner is now. It lasts as long as the detour."""
        return self._job.checkpointer.save_aside(name, self.step)

    def skip_to(self, step: int) -> None:
        if step > self.step:
            self._went(self._job.calls.skip(step - self.step))
            self.step = step

    def train_to(self, step: int, pace: Callable[[int], Pace]) -> Generator[Plan, Loop, float]:
        """Returns the mean loss, or NaN if it or the weights are not finite."""
        job, total, count = self._job, 0.0, 0
        while self.step < step:
            if not (most := min(step - self.step, job.state.steps_before_a_skip(self.step))):
                self.skip_to(self.step + 1)
                continue
            loop, loss = yield from self._loop(int(most), pace(self.step))
            total, count = total + loss * loop.steps, count + loop.steps
            if loop.exhausted or not math.isfinite(total):
                break
        return total / (count or 1) if job.calls.weights_are_finite() else math.nan

    def _loop(self, most: int, pace: Pace) -> Generator[Plan, Loop, tuple[Loop, float]]:
        job = self._job
        self.stop_if_due()
        # A loop of the user's own is checked after the first step that follows a restore.
        step_secs, self._is_fresh = None if self._is_fresh else self.step_secs, False
        plan = job.planner.plan_a_detour(self.step, most, step_secs)
        job.calls.reset_metrics()
        job.calls.pace(pace)
        began, cutoff = job.clock.now(), job.deadline.cutoff()
        with job.calls.training(plan.steps, step_secs or 0.0, cutoff, yields=False) as call:
            loop = yield plan
            call.compiled = loop.compiled
        secs = job.clock.now() - began
        if loop.compiled:
            spent = max(0.0, secs - loop.steps * (self.step_secs or 0.0))
            job.ledger.move(spent, self._category, "compile")
        self._went(loop)
        self.step, self.learning_rate = self.step + loop.steps, loop.learning_rate
        self._time(None if loop.compiled or not loop.steps else secs / loop.steps, secs)
        if job.workers.any("whether a trial's loss is finite", not loop.is_finite):
            self.has_a_loss = True
            return loop, math.nan
        loss = job.workers.most("a trial's loss", loop.metrics.get("loss") if loop.steps else None)
        self.has_a_loss |= loss is not None
        return loop, loss or 0.0

    def _time(self, step_secs: float | None, secs: float) -> None:
        if step_secs and secs < _TELLING_SECS:
            step_secs = min(step_secs, self.step_secs or math.inf)
        self.step_secs = self._job.workers.most("a trial's speed", step_secs or self.step_secs)

    def _went(self, loop: Loop) -> None:
        if loop.error:
            self._job.inbox.fail(loop.error)
            self.stop_if_due()

    def stop_if_due(self, needed_secs: float = 0.0) -> None:
        inbox = self._job.inbox
        own = inbox.stop(needed_secs + (self.step_secs or 0.0)) or inbox.end
        if stop := self._job.workers.first_stop("a stop in a trial", own):
            raise CutOffError(stop)
