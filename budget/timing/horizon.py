"""The share of the run's budget that is spent, which paces schedules and stages."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

# A job that stops on time ends just short of 1. From here on, the budget counts as spent.
_SPENT = 0.99


class Horizon:
    """Maps the run's elapsed time onto a share from 0 to 1.

    The budget is `total_time_budget` if there is one, and else the first job's limit. The share
    rises in a straight line from when a job begins to train until the budget leaves only the
    reserve. Each job draws that line anew from where the last one left off, so a restart or a
    new total makes no jump.

    Attributes:
        total_secs: The run's `total_time_budget`, with any extension from before this job.
    """

    def __init__(self, total_secs: float | None) -> None:
        self.total_secs = total_secs
        self._budget_secs = total_secs
        self._start_share = 0.0
        self._start_secs = 0.0
        self._end_secs = math.inf

    def get_state(self, secs: float) -> dict[str, Any]:
        return {"budget_secs": self._budget_secs, "share": self.share_at(secs)}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._budget_secs = self.total_secs or state["budget_secs"]
        self._start_share = state["share"]
        if self._start_share >= _SPENT and self.total_secs and state["budget_secs"]:
            # A spent budget has been raised: the schedule opens up again, in proportion.
            self._start_share *= min(1.0, state["budget_secs"] / self.total_secs)

    def begin(self, secs: float, time_left: float, reserve_secs: float) -> None:
        """Draws this job's line, from the run's elapsed time `secs` on."""
        if self._budget_secs is None and time_left < math.inf:
            self._budget_secs = secs + time_left
        self._start_secs = secs
        self._end_secs = self._budget_secs - reserve_secs if self._budget_secs else math.inf

    def stretch(self, secs: float, by: float) -> None:
        """Makes the budget longer or shorter, and bends the line at the run's time `secs`."""
        if self._budget_secs:
            self._start_share, self._start_secs = self.share_at(secs), secs
            self._budget_secs = max(secs, self._budget_secs + by)
            self._end_secs += by

    def aim(self, secs: float, reserve_secs: float) -> None:
        """Bends the line at the run's time `secs`, to end where that reserve begins."""
        if self._budget_secs and self._budget_secs - reserve_secs > secs:
            self._start_share, self._start_secs = self.share_at(secs), secs
            self._end_secs = self._budget_secs - reserve_secs

    def hold(self, since: float, until: float) -> None:
        """That time was no training, so the share stays as it was. The line gets steeper."""
        self._start_share, self._start_secs = self.share_at(since), until

    def secs_left(self, secs: float) -> float:
        return self._end_secs - secs

    @property
    def has_budget(self) -> bool:
        return self._budget_secs is not None

    @property
    def share_per_sec(self) -> float:
        return (1 - self._start_share) / max(self._end_secs - self._start_secs, 1e-9)

    def share_at(self, secs: float) -> float:
        return min(1.0, self._start_share + max(0.0, secs - self._start_secs) * self.share_per_sec)

    def secs_at(self, share: float) -> float | None:
        """When `share` is spent, or None while that cannot be said."""
        if min(share, 1.0) <= self._start_share or (share >= 1 and self._start_share >= _SPENT):
            return 0.0
        if self._end_secs == math.inf:
            return None
        return self._start_secs + (min(share, 1.0) - self._start_share) / self.share_per_sec

    def is_spent(self, secs: float) -> bool:
        return self.share_at(secs) >= _SPENT or secs >= (self._budget_secs or math.inf)
