"""Why a job stops."""

from __future__ import annotations

import enum
import signal

OUT_OF_TIME_STATUS = 75  # EX_TEMPFAIL: run the same command again.


class Stop(enum.Enum):
    """The reasons to stop, with their exit statuses. Where several hold, the first listed wins."""

    ERROR = ("error", 1)
    STALLED = ("stalled", 4)
    NON_FINITE = ("non_finite", 3)
    DIVERGED = ("diverged", 3)  # The rewinds are used up. The job closes on the last good step.

    PREEMPTED = ("preempted", 128 + signal.SIGTERM)
    HUNG_UP = ("interrupted", 128 + signal.SIGHUP)
    INTERRUPTED = ("interrupted", 128 + signal.SIGINT)
    WARNED = ("interrupted", 128 + signal.SIGUSR1)
    PAUSED = ("paused", 76)

    MAX_STEPS = ("max_steps", 0)
    MAX_EPOCHS = ("max_epochs", 0)
    MAX_SCORE = ("max_score", 0)
    MIN_LOSS = ("min_loss", 0)
    PATIENCE = ("patience", 0)
    TRIGGER = ("trigger", 0)
    REQUESTED = ("requested", 0)
    END_OF_DATA = ("end_of_data", 0)
    SHARES_SPENT = ("time_budget", 0)
    TOTAL_TIME_BUDGET = ("total_time_budget", 0)

    # These two give status 0 instead when the run has no other end.
    TIME_BUDGET = ("time_budget", OUT_OF_TIME_STATUS)
    DEADLINE = ("deadline", OUT_OF_TIME_STATUS)

    def __init__(self, reason: str, status: int) -> None:
        self.reason = reason
        self.status = status

    @property
    def is_signal(self) -> bool:
        """Whether it comes from outside and waits for no evaluation. A pause is like a signal."""
        return self.status > 128 or self is Stop.PAUSED

    @property
    def is_failure(self) -> bool:
        """Whether the job ends with no closing evaluation and no export."""
        return self in (Stop.ERROR, Stop.STALLED, Stop.NON_FINITE)

    @property
    def is_time_limit(self) -> bool:
        return self in (Stop.TOTAL_TIME_BUDGET, Stop.TIME_BUDGET, Stop.DEADLINE)


def first(*stops: Stop | None) -> Stop | None:
    """The one that is listed earliest."""
    return next((stop for stop in Stop if stop in stops), None)
