"""`checkpoint_every=auto`: how far apart saves should be."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from budget.log import logger
from budget.timing.durations import format_secs

# A run begins as if it had lived this long and then been killed. The longer it lives, and the more
# often it is killed, the less that guess counts. Wrongly hopeful, it would lose a short life whole.
_FIRST_LIFE_SECS = 600.0
_LONGEST_LIFE_SECS = 86400.0
# No save is taken to be cheaper, since each also wears a disk or is billed by a store.
_LEAST_COST_SECS = 0.05
# With `rewind`, going back costs this share of the run so far, unless saves would take the second.
_REWOUND_SHARE, _SAVING_SHARE = 0.01, 0.03
_TIMINGS = 5
_WORTH_SAYING = 2.0


class Spacing:
    """With kills M apart and saves that cost C, an interval of sqrt(2 M C) loses least (Young).

    All times are the run's elapsed seconds.

    Attributes:
        secs: The interval, once one has been chosen.
    """

    def __init__(self, *, rewinds: bool = False) -> None:
        self._rewinds = rewinds
        self.secs: float | None = None
        self._kills = 0
        self._costs: collections.deque[float] = collections.deque(maxlen=_TIMINGS)
        self._saved_at = 0.0
        self._said_secs = math.inf

    def recall(self, jobs: Sequence[Mapping[str, Any]], saved_step: int, cost: float) -> None:
        """Takes on the run's earlier jobs. One that lost steps had no notice worth the name."""
        resumed_at = [*(job.get("first_step") for job in jobs[1:]), saved_step]
        self._kills = sum(
            not job.get("stop_reason") or job.get("last_step") != step
            for job, step in zip(jobs, resumed_at, strict=False)
        )
        self._costs.extend([cost] if cost else [])

    @property
    def cost(self) -> float:
        """The training time that a save takes away, or 0 while none has been timed."""
        return statistics.median_low(self._costs) if self._costs else 0.0

    def note_cost(self, secs: float) -> None:
        self._costs.append(secs)

    def nothing_to_lose(self, now: float) -> None:
        self._saved_at = now

    def expected_life(self, now: float) -> float:
        """The mean time between kills, once there has been one."""
        return self._life(now) if self._kills else math.inf

    def _life(self, now: float) -> float:
        lives = self._kills + 1
        return min(_LONGEST_LIFE_SECS, (now + _FIRST_LIFE_SECS / lives) / lives)

    def choose(self, now: float, rehearsed_secs: float) -> float:
        """Says what it chooses: the first time, and whenever that is very different."""
        cost = self.cost or rehearsed_secs
        secs = math.sqrt(2 * self._life(now) * max(_LEAST_COST_SECS, cost))
        if self._rewinds:
            secs = min(secs, max(_REWOUND_SHARE * now, cost / _SAVING_SHARE, 10 * _LEAST_COST_SECS))
        self.secs = secs
        if not 1 / _WORTH_SAYING < secs / self._said_secs < _WORTH_SAYING:
            self._said_secs = secs
            logger.info(
                "Saving every %s: a save costs %s, and the run has had %s without notice in %s.",
                format_secs(secs),
                format_secs(cost),
                "1 kill" if self._kills == 1 else f"{self._kills or 'no'} kills",
                format_secs(now),
            )
        return secs

    def is_due(self, now: float, loop_secs: float, rehearsed_secs: float) -> bool:
        """Whether this is the loop's end that is nearest to the interval's. It cuts no loop."""
        return now - self._saved_at + loop_secs / 2 >= self.choose(now, rehearsed_secs)
