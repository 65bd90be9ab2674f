"""When the job must be over, and how much of its time is left for training."""

from __future__ import annotations

import dataclasses
import datetime
import math

from budget.errors import UsageError
from budget.stops import Stop
from budget.timing import slurm
from budget.timing.clock import Clock
from budget.timing.durations import format_secs
from budget.timing.reserve import OVERRUN_SECS, Reserve

# A last loop is sized to this share of the time left, so that a slow one still fits.
_FILL = 0.9
# Less time than this is not worth another loop.
_CRUMB_SECS = 0.02
# A step may take this much longer than expected.
_STEP_CAUTION = 1.1
_THAW_SECS = 5.0
_TIE_SECS = 1e-6
_MOST_ADDED = 8


@dataclasses.dataclass
class _Limit:
    at: float
    stop: Stop
    is_hard: bool = False


class Deadline:
    """The earliest of a job's time limits, less a reserve for closing.

    Attributes:
        at: When the job must be over, on the clock's scale. Infinite if there is no limit.
        stop: The limit that sets `at`.
    """

    def __init__(
        self,
        clock: Clock,
        started_at: float,
        reserve: Reserve,
        budget_secs: float | None,
        date: datetime.datetime | None,
    ) -> None:
        self._clock = clock
        self.started_at = started_at
        self.reserve = reserve
        self.at = self._hard_at = math.inf
        self.stop = Stop.TIME_BUDGET
        self._limits: list[_Limit] = []
        self._has_thawed = False

        if budget_secs:
            self.limit(started_at + budget_secs, Stop.TIME_BUDGET)
        if date:
            self.limit(self._moment("deadline", date.timestamp()), Stop.DEADLINE)
        self._slurm_end = slurm.end_at_the_start()
        self._slurm = _Limit(self._moment("The Slurm job's end", self._slurm_end), Stop.DEADLINE)
        self._limits.append(self._slurm)
        self._find_the_first()
        self.harden()

    def _moment(self, name: str, wall: float) -> float:
        if (ahead := wall - self._clock.wall()) <= 0:
            raise UsageError(
                f"{name}: expected a time in the future, got one {format_secs(-ahead)} ago."
            )
        return self._clock.now() + ahead

    def follow_slurm(self, end: float | None) -> float:
        """Takes on the end that Slurm gives now, and returns how much more time that offers.

        A lower one holds at once. A higher one is only room for a `move`, which all workers make.
        """
        if end is None or end == self._slurm_end or end <= self._clock.wall():
            return 0.0
        at, self._slurm_end = self._clock.now() + end - self._clock.wall(), end
        gain = at - self.at if self._slurm.at - self.at < _TIE_SECS and at > self.at else 0.0
        if gain:
            self._limits.append(dataclasses.replace(self._slurm))
        self._slurm.at = at
        self._find_the_first()
        return gain

    def limit(self, at: float, stop: Stop) -> None:
        """Adds a limit. The earliest wins; of two that are equal, the later one added."""
        self._limits.append(_Limit(at, stop))
        added = [limit for limit in self._limits if not limit.is_hard]
        if len(added) > _MOST_ADDED:  # A hook may add one at every loop.
            self._limits.remove(max(added, key=lambda limit: limit.at))
        if at <= self.at:
            self.at, self.stop = at, stop

    def lift(self, stop: Stop) -> None:
        """Takes away the limits of one kind."""
        self._limits = [limit for limit in self._limits if limit.stop is not stop]
        self.at, self.stop = math.inf, Stop.TIME_BUDGET
        self._find_the_first()

    def room_to_move(self, secs: float) -> float:
        """How much of a `move` by `secs` leaves time to close, and is within the scheduler's."""
        if self.at == math.inf:
            return 0.0
        room = self._slurm.at - self.at if secs > 0 else self.training_secs
        return max(0.0, min(room, abs(secs)))

    def move(self, secs: float) -> list[Stop]:
        """Moves the earliest limit, or all that tie for that, and returns which they are."""
        moved = [limit for limit in self._limits if limit.at - self.at < _TIE_SECS]
        if any(limit is self._slurm for limit in moved):  # It stays as the bound of a later move.
            self._slurm = dataclasses.replace(self._slurm)
            self._limits.append(self._slurm)
        for limit in moved:
            limit.at += secs
        self._find_the_first()
        return [limit.stop for limit in moved]

    def _find_the_first(self) -> None:
        first = min(reversed(self._limits), key=lambda limit: limit.at)
        self._hard_at = min((one.at for one in self._limits if one.is_hard), default=math.inf)
        if first.at < math.inf:
            self.at, self.stop = first.at, first.stop

    @property
    def time_left(self) -> float:
        return self.at - self._clock.now()

    @property
    def time_limit(self) -> float:
        return self.at - self.started_at

    @property
    def hard_at(self) -> float:
        """When a binary leaves, come what may. One that was frozen gets time to save."""
        after_thaw = self._clock.thawed_at + _THAW_SECS + self.reserve.rescue_secs
        # Only once, and only if the freeze took the time to save: a busy thread can look like one.
        if after_thaw > self._hard_at + _THAW_SECS and not self._has_thawed:
            self._hard_at, self._has_thawed = after_thaw, True
        return self._hard_at

    def harden(self) -> None:
        """Makes the limits so far ones that a binary never passes."""
        self._hard_at = self.at
        for limit in self._limits:
            limit.is_hard = True

    def cutoff(self, *, save: bool = True, evaluate: bool = True) -> float:
        """When the work in hand must end, if the export and the work named are still to come."""
        own = self.reserve.secs(self.time_limit, save=save, evaluate=evaluate)
        return self.at - max(own, self.reserve.of_peers if save and evaluate else 0.0)

    @property
    def reserve_secs(self) -> float:
        return self.reserve.secs(self.time_limit)

    @property
    def training_secs(self) -> float:
        """The time left before the reserve."""
        return self.cutoff() - self._clock.now()

    def steps_that_fit(self, step_secs: float | None, cutoff: float) -> float:
        """How many steps to run at most before `cutoff`. 0 means that time is up."""
        left = cutoff - self._clock.now()
        secs = step_secs or 0.0
        if left < max(_CRUMB_SECS, secs, _STEP_CAUTION * secs - OVERRUN_SECS):
            return 0
        if left == math.inf:
            return math.inf
        return max(1, math.floor(_FILL * left / step_secs)) if step_secs else 1

    def too_small(self, doing: str = "", step_secs: float = 0.0) -> UsageError:
        """The error for a job whose time ran out before its first step."""
        step = f", a step took {format_secs(step_secs)} in the last job" if step_secs else ""
        return UsageError(
            f"The time limit ({self.stop.reason}) of {format_secs(self.time_limit)} is too small "
            f"to take a step: start-up took {format_secs(self._clock.now() - self.started_at)}"
            f"{doing}{step}, and closing needs {format_secs(self.reserve_secs)}. Allow more time."
        )
