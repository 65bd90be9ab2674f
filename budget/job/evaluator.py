"""Evaluation in host calls of bounded length, so that it can be timed and interrupted."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

from budget.control.inbox import Inbox
from budget.errors import DeviceLostError, UsageError
from budget.job.course import Course
from budget.job.device import Device
from budget.log import logger
from budget.options.config import Config
from budget.timing.clock import Clock
from budget.timing.deadline import Deadline
from budget.timing.durations import format_secs
from budget.timing.estimator import IterationCountEstimator
from budget.timing.reserve import Work

# One call lasts about this long: workers, which cannot be interrupted, stop between calls.
_CALL_SECS = 0.5
# A rehearsal runs batches for this long. It may count a set of unknown length for longer.
_REHEARSAL_SECS = 0.3
_COUNTING_SHARE = 1 / 3
# If this many calls in a row compile, then that is what an evaluation costs.
_MOST_COMPILES = 3

AroundBatch = Callable[[int], contextlib.AbstractContextManager[None]]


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

    def __init__(
        self,
        config: Config,
        course: Course,
        device: Device,
        inbox: Inbox,
        deadline: Deadline,
        clock: Clock,
    ) -> None:
        self._config = config
        self._course = course
        self._device = device
        self._inbox = inbox
        self._deadline = deadline
        self._clock = clock
        self._estimator = IterationCountEstimator()
        self._is_extrapolated = False  # From a few batches, which are slower than later ones.
        self.so_far: dict[str, float] = {}
        self.compile_secs = 0.0
        self._dearest_secs = 0.0  # Of one pass's compiles.

    def rehearse(self, *, count_batches: bool) -> list[str]:
        """Times a few batches, leaves no trace, and returns the names of the metrics."""
        runner, deadline = self._device.runner, self._deadline
        first, first_secs = self._device.compile_evaluation()
        self.compile_secs += first_secs if first.compiled else 0.0
        self._dearest_secs = max(self._dearest_secs, self.compile_secs)
        if not first.steps:
            raise UsageError("The validation data is empty: expected at least one batch.")

        secs = _REHEARSAL_SECS
        if runner.validation_steps is None and count_batches:
            secs = math.inf
        elif runner.validation_steps is None and deadline.at < math.inf:
            secs = max(secs, _COUNTING_SHARE * deadline.training_secs)
        if first.exhausted and not first.compiled:
            timed = _Pass(batches=first.steps, complete=True, secs=first_secs)
        else:
            until = min(self._clock.now() + secs, deadline.cutoff(evaluate=False))
            timed = self._run_pass(until, min(_CALL_SECS, secs / 2), None, until_timed=True)
        if timed.complete and self._estimator.mean_step_secs is None and timed.compiles:
            timed = self._run_pass(self._clock.now(), _CALL_SECS, None, until_timed=True)
        self._learn_cost(timed, rehearsed=True)
        return [f"val_{name}" for name in first.metrics]

    @property
    def expected_secs(self) -> float:
        reserve = self._deadline.reserve
        return reserve.last(Work.EVAL) + reserve.last(Work.EVAL_COMPILE)

    def time_again(self) -> bool:
        """Checks the guess that an evaluation has slowed down with the steps, if there is one."""
        reserve, batches = self._deadline.reserve, self._device.runner.validation_steps
        is_guessed = bool(batches) and reserve.holds_evaluation and reserve.is_guessed(Work.EVAL)
        if not self._device.agree(in_doubt=is_guessed).in_doubt:
            return False
        self._estimator = IterationCountEstimator()
        self._run_pass(
            self._clock.now() + _REHEARSAL_SECS, _REHEARSAL_SECS / 2, None, until_timed=True
        )
        batch_secs = self._estimator.mean_step_secs
        reserve.revise(
            Work.EVAL, batch_secs * batches if batch_secs and batches else self.expected_secs
        )
        return True

    def expect_a_compile(self) -> None:
        """A new stage traces its steps anew."""
        reserve = self._deadline.reserve
        reserve.revise(Work.EVAL_COMPILE, max(self._dearest_secs, reserve.last(Work.EVAL_COMPILE)))

    def give_way_to_training(self, step_secs: float) -> None:
        """Stops keeping time for the closing evaluation, if that would leave next to none."""
        deadline = self._deadline
        if not (self._device.runner.has_validation and deadline.reserve.holds_evaluation):
            return
        least_secs = max(step_secs, min(self._config.target_loop_secs, self.expected_secs / 10))
        if self._device.agree(spare_secs=deadline.training_secs - least_secs).spare_secs < 0:
            deadline.reserve.holds_evaluation = False
            if deadline.training_secs > step_secs:
                logger.warning(
                    "An evaluation takes about %s, which leaves no time to train. This job will "
                    "save without one, and stop early if one is scheduled.",
                    format_secs(self.expected_secs),
                )

    def reconsider(self, step_secs: float) -> None:
        """Once the time limit has moved, an evaluation that gave way may fit again."""
        if not self._deadline.reserve.holds_evaluation:
            self._deadline.reserve.holds_evaluation = True
            self.give_way_to_training(step_secs)

    def fits(self, *, before_save: bool) -> bool:
        """Whether there is time to evaluate. If there is not, it says so."""
        deadline = self._deadline
        left = deadline.cutoff(save=before_save, evaluate=False) - self._clock.now()
        fits = self._device.agree(spare_secs=left - self.expected_secs).spare_secs >= 0
        if not fits:
            logger.warning(
                "Skipping the evaluation: it takes about %s, %s is left, and saving comes first.",
                format_secs(self.expected_secs),
                format_secs(left),
            )
        return fits

    def run(
        self, *, before_save: bool, around_batch: AroundBatch | None = None
    ) -> dict[str, float] | None:
        """The metrics of a whole pass, or None if it was interrupted."""
        cutoff = self._deadline.cutoff(save=before_save, evaluate=False)
        done = self._run_pass(cutoff, _CALL_SECS, around_batch)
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

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        """For calls that read input and train nothing. Their error waits for the save."""
        try:
            yield
        except Exception as error:
            if self._device.has_peers or isinstance(error, DeviceLostError):
                raise  # The others are in another call by now, so a save would hang.
            self._inbox.fail(error)

    def _run_pass(
        self,
        cutoff: float,
        call_secs: float,
        around_batch: AroundBatch | None,
        until_timed: bool = False,
    ) -> _Pass:
        done, compiled_before = _Pass(), self.compile_secs
        while not done.complete:
            fit = self._deadline.steps_that_fit(self._estimator.mean_step_secs, cutoff)
            is_timed = done.batches > done.compiles or done.compiles >= _MOST_COMPILES
            if until_timed and not is_timed and self._deadline.time_left > 0:
                fit = 1
            wanted: float = 1 if around_batch else self._estimator.get(call_secs)
            wanted = 0 if self._inbox.urgent_stop else min(wanted, fit)
            if not (count := int(self._device.agree(fewest_steps=wanted).fewest_steps)):
                break
            with around_batch(done.batches) if around_batch else contextlib.nullcontext():
                self._call(done, count, cutoff)
            if around_batch and done.batches == self._device.runner.validation_steps:
                done.complete = True  # One more call would show the hooks a batch too many.
        self._dearest_secs = max(self._dearest_secs, self.compile_secs - compiled_before)
        if done.batches:  # What was kept for compiling is spent, be the pass whole or not.
            self._deadline.reserve.revise(Work.EVAL_COMPILE, 0.0)
        return done

    def _call(self, done: _Pass, count: int, cutoff: float) -> None:
        loop, secs = self._device.evaluate(done.batches, count, cutoff)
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
        runner = self._device.runner
        if timed.complete:
            runner.validation_steps = timed.batches
        self._course.move(validation_steps=runner.validation_steps)
        batch_secs = self._estimator.mean_step_secs
        if batch_secs is None or (timed.complete and not timed.compiles):
            secs = timed.secs
        elif runner.validation_steps is not None:
            secs = batch_secs * runner.validation_steps
        else:
            # Too long to count within a third of the time, so too long to keep time for.
            secs = timed.secs / _COUNTING_SHARE
        if self._is_extrapolated:
            self._deadline.reserve.revise(Work.EVAL, secs)
        else:
            self._deadline.reserve.note(Work.EVAL, secs, rehearsed=rehearsed)
        self._is_extrapolated = not timed.complete
