"""Brings the data back to the step of a checkpoint, if that is worth its time."""

from __future__ import annotations

import contextlib
import dataclasses
import math

from budget.control.inbox import Inbox
from budget.errors import UsageError
from budget.job.course import Course
from budget.job.device import Device
from budget.log import logger
from budget.stops import Stop
from budget.timing.clock import Clock
from budget.timing.deadline import Deadline
from budget.timing.durations import format_secs

# A replay may take this share of the time that the job has for training.
_MOST_SHARE = 0.9
# Its speed is measured over stretches of this share of that time, within these bounds.
_STRETCH_SHARE = 0.01
_STRETCH_SECS = (0.5, 5.0)
_REPORT_SECS = 5.0


class _Forecast:
    """When a replay will end, at the better speed of its last two stretches.

    One stretch may hold the filling of a shuffle buffer, and earlier ones may have skipped passes.
    """

    def __init__(self, total: int, began: float, stretch_secs: float) -> None:
        self._total = total
        self._stretch_secs = stretch_secs
        self._mark = began, 0
        self._rates: list[float] = []

    def note(self, now: float, done: int) -> None:
        since, before = self._mark
        if now - since >= self._stretch_secs and done > before:
            self._rates = [*self._rates[-1:], (done - before) / (now - since)]
            self._mark = now, done

    @property
    def is_sure(self) -> bool:
        return len(self._rates) == 2

    def secs_left(self, done: int) -> float:
        return (self._total - done) / max(self._rates, default=math.inf)


@dataclasses.dataclass(frozen=True)
class Replay:
    """Follows `data_resume`: `auto`, `exact` or `restart`."""

    policy: str
    course: Course
    device: Device
    inbox: Inbox
    deadline: Deadline
    clock: Clock

    def run(self) -> Stop | None:
        """Returns what has stopped the job meanwhile, if anything has."""
        if self.policy == "restart" and self.course.position.step:
            self._begin_afresh("as data_resume=restart asks")
        elif stop := self._seek():
            return stop
        self.course.take_epoch_length()
        return self.device.agree(stop=self.inbox.urgent_stop).stop

    def _seek(self) -> Stop | None:
        total = self.course.position.step - self.course.position.data_start_step
        began = reported = self.clock.now()
        available = self.deadline.training_secs
        stretch_secs = min(max(_STRETCH_SHARE * available, _STRETCH_SECS[0]), _STRETCH_SECS[1])
        forecast = _Forecast(total, began, stretch_secs)
        category = "restore" if self.course.is_resumed else "startup"
        with contextlib.closing(self.device.seek(total, category)) as seeking:
            for done in seeking:
                now = self.clock.now()
                forecast.note(now, done)
                if done == 0:
                    logger.warning(
                        "Replaying %s batches to regain the place in the data.", f"{total:,}"
                    )
                elif now - reported >= _REPORT_SECS or done == total:
                    reported, left = now, format_secs(forecast.secs_left(done))
                    logger.info(
                        "Replayed %s of %s batches, %s to go.", f"{done:,}", f"{total:,}", left
                    )
                needed = now - began + forecast.secs_left(done)
                judged = forecast.is_sure and done < total
                agreed = self.device.agree(
                    stop=self.inbox.stop(),
                    spare_secs=_MOST_SHARE * available - needed if judged else math.inf,
                )
                if agreed.stop in (Stop.TIME_BUDGET, Stop.DEADLINE):
                    raise self.deadline.too_small(f" and replayed {done:,} of {total:,} batches")
                if agreed.stop:
                    return agreed.stop
                if agreed.spare_secs < 0:
                    break
            else:
                return None
        self._do_without(f"a replay of {total:,} batches would take about {format_secs(needed)}")
        return None

    def _do_without(self, why: str) -> None:
        why += ", over nine tenths of this job's time"
        is_fair = self.policy == "auto" and self.device.runner.has_fair_passes
        if self.device.agree(in_doubt=not is_fair).in_doubt:
            raise UsageError(
                f"data_resume={self.policy} cannot be kept: {why}. Nothing was changed. Allow more "
                "time, or give `train` as arrays, a PyDataset or a function of the first step. If "
                "each job reads the data in a new random order, data_resume=restart will do too."
            )
        self._begin_afresh(f"since {why}")

    def _begin_afresh(self, why: str) -> None:
        course, step = self.course, self.course.position.step
        if self.device.restart_data():
            course.move(data_start_step=step)
            if course.position.steps_per_epoch is None:
                course.move(origin_step=step)  # This pass will show how long an epoch is.
            course.note_change(
                f"At step {step:,}, the data began a fresh pass, {why}. The run is no longer exact."
            )
