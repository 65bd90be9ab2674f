"""When the job must be over, and how much of its time is left for training."""

from __future__ import annotations

import datetime
import math
import threading
from typing import NamedTuple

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


class _Limit(NamedTuple):
    """A binary never passes one that `is_hard`, come what may."""

    at: float
    stop: Stop
    is_hard: bool = True


class Deadline:
    """The earliest of a job's time limits, less a reserve for closing.

    Any thread may read or change it. The limits are replaced all at once, never edited, so that the
    watch cannot see half of a change and leave early.
    """

    def __init__(
        self,
        clock: Clock,
        started_at: float,
        reserve: Reserve,
        budget_secs: float | None,
        date: datetime.datetime | None,
    ) -> None:
        self.started_at = started_at
        self.reserve = reserve
        self._clock = clock
        self._lock = threading.RLock()  # A user's signal handler may add a limit while it is held.
        self._limits: dict[str, _Limit] = {}
        self._thawed_until = -math.inf
        self._slurm_end = slurm.end_at_the_start()
        date_end = date.timestamp() if date else math.inf
        self._change(
            budget=_Limit(started_at + (budget_secs or math.inf), Stop.TIME_BUDGET),
            date=_Limit(self._moment("deadline", date_end), Stop.DEADLINE),
            slurm=_Limit(self._moment("The Slurm job's end", self._slurm_end), Stop.DEADLINE),
        )

    def _moment(self, name: str, wall: float) -> float:
        if (ahead := wall - self._clock.wall()) <= 0:
            raise UsageError(
                f"{name}: expected a time in the future, got one {format_secs(-ahead)} ago."
            )
        return self._clock.now() + ahead

    def _change(self, **limits: _Limit) -> None:
        with self._lock:
            self._limits = self._limits | limits

    @property
    def _first(self) -> _Limit:
        """Of two that are equal, the later one added."""
        return min(reversed(self._limits.values()), key=lambda limit: limit.at)

    def limit(self, at: float) -> None:
        """Adds a limit that a hook asks for. Only the earliest of these is kept."""
        with self._lock:
            if "asked" not in self._limits or at < self._limits["asked"].at:
                self._change(asked=_Limit(at, Stop.TIME_BUDGET, is_hard=False))

    def limit_total(self, secs: float) -> None:
        """Says how much of the run's total budget was left as this job started."""
        self._change(total=_Limit(self.started_at + secs, Stop.TOTAL_TIME_BUDGET, is_hard=False))

    def harden_total(self) -> None:
        if total := self._limits.get("total"):
            self._change(total=total._replace(is_hard=True))

    def follow_slurm(self, end: float | None) -> float:
        """Takes on the end that Slurm gives now, and returns how much more time that offers.

        A lower one holds at once. A higher one is only room for a `move`, which all workers make.
        """
        with self._lock:
            if end is None or end == self._slurm_end or end <= self._clock.wall():
                return 0.0
            at, self._slurm_end = self._clock.now() + end - self._clock.wall(), end
            old = self._limits["slurm"]
            gain = at - self.at if old.at - self.at < _TIE_SECS and at > self.at else 0.0
            self._change(slurm=old._replace(at=at), **({"within_slurm": old} if gain else {}))
            return gain

    def room_to_move(self, secs: float) -> float:
        """How much of a `move` by `secs` leaves time to close, and is within the scheduler's."""
        if self.at == math.inf:
            return 0.0
        room = self._limits["slurm"].at - self.at if secs > 0 else self.training_secs
        return max(0.0, min(room, abs(secs)))

    def move(self, secs: float) -> list[Stop]:
        """Moves the earliest limit, or all that tie for that, and returns which they are."""
        with self._lock:
            moved = {
                # Slurm's own stays, as the bound of a later move.
                "within_slurm" if name == "slurm" else name: limit._replace(at=limit.at + secs)
                for name, limit in self._limits.items()
                if limit.at - self.at < _TIE_SECS
            }
            self._change(**moved)
        return [limit.stop for limit in moved.values()]

    @property
    def at(self) -> float:
        """When the job must be over, on the clock's scale. Infinite if there is no limit."""
        return self._first.at

    @property
    def stop(self) -> Stop:
        """The limit that sets `at`."""
        return self._first.stop

    @property
    def time_left(self) -> float:
        return self.at - self._clock.now()

    @property
    def time_limit(self) -> float:
        return self.at - self.started_at

    @property
    def hard_at(self) -> float:
        """When a binary leaves, come what may. One that was frozen gets time to save."""
        at = min(limit.at for limit in self._limits.values() if limit.is_hard)
        after_thaw = self._clock.thawed_at + _THAW_SECS + self.reserve.rescue_secs
        # Only once, and only if the freeze took the time to save: a busy thread can look like one.
        if after_thaw > at + _THAW_SECS and self._thawed_until == -math.inf:
            self._thawed_until = after_thaw
        return max(at, self._thawed_until)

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
