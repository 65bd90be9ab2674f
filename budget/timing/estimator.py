"""How many steps fit in a loop of a given length."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

# A step time this far from the estimate is of another speed, or of a stall.
_JUMP = 0.25
# The last few loops alone give the estimate, if they are this far from the mean of all.
_LAST_LOOPS, _DRIFT = 3, 0.04
# Step times are steady while their spread and their drift are both within this share.
_STEADY = 0.1
# A steady estimator keeps its answer while the last loop, or the mean loop, is this near.
_LAST_LOOP_BAND, _MEAN_LOOP_BAND = 0.1, 0.05
_LASTING_LOOPS, _LASTING_SECS = 3, 3.0


class _Sample(NamedTuple):
    secs: float
    steps: int


class IterationCountEstimator:
    """Learns the step time from recent loops, and sizes the next loop to a target.

    The step time is the total runtime over the total steps of up to `capacity` loops, or of the
    last three if those have drifted away from the rest. Two kinds of loop are treated apart:

    1. One that was cut to under half its size, before its time was up, is mostly the fixed cost
       of a call. It is left out, unless a whole buffer of such loops has come in a row.
    2. One that is much faster or slower replaces the loops before it. Nothing speeds a loop up by
       accident, but a slow one may be a stall, so it is believed only if the next is slow too.

    >>> estimator = IterationCountEstimator()
    >>> estimator.update(2.0, 4)
    >>> estimator.get(10)
    20
    """

    def __init__(self, capacity: int = 20) -> None:
        if not capacity >= 1:
            raise ValueError(f"capacity: expected a positive number of loops, got {capacity!r}.")
        self._capacity = capacity
        self._samples: collections.deque[_Sample] = collections.deque(maxlen=capacity)
        self._slow: _Sample | None = None
        self._cut_in_a_row = 0
        self._last_secs = 0.0
        self._answer = 0
        self._answered_for = math.inf

    @property
    def mean_step_secs(self) -> float | None:
        """The step time, or None before the first sample. Reading it changes nothing."""
        return _step_secs(self._current) if self._samples else None

    @property
    def std_step_secs(self) -> float:
        """The standard deviation of the recent step times."""
        if not self._samples:
            return 0.0
        mean = _step_secs(self._samples)
        squares = sum(steps * (secs / steps - mean) ** 2 for secs, steps in self._samples)
        return math.sqrt(squares / sum(sample.steps for sample in self._samples))

    @property
    def mean_loop_secs(self) -> float:
        """The mean runtime of the loops that give the step time."""
        loops = self._current if self._samples else ()
        return sum(one.secs for one in loops) / max(1, len(loops))

    def update(self, runtime_secs: float, count: int) -> None:
        """Records that `count` steps took `runtime_secs`, if both are positive and finite."""
        if not (0 < runtime_secs < math.inf and 0 < count < math.inf):
            return
        self._last_secs = runtime_secs
        full_size = min(self._answer, max((one.steps for one in self._samples), default=0))
        is_cut = count < full_size / 2 and runtime_secs < self._answered_for
        self._cut_in_a_row = self._cut_in_a_row + 1 if is_cut else 0
        if not 0 < self._cut_in_a_row < self._capacity:
            self._admit(_Sample(runtime_secs, count))

    def get(self, total_secs: float) -> int:
        """The number of steps that takes about `total_secs`: at least 1."""
        if not 0 < total_secs < math.inf:
            raise ValueError(f"total_secs: expected a positive number, got {total_secs!r}.")
        step_secs = self.mean_step_secs
        if step_secs is None:
            return 1
        if not (self._is_steady and self._answer_holds(total_secs)):
            self._answer = max(1, math.floor(total_secs / step_secs + 0.5))
            self._answered_for = total_secs
        return self._answer

    def _admit(self, sample: _Sample) -> None:
        off = _step_secs([sample]) / (self.mean_step_secs or math.inf) - 1
        earlier, self._slow = self._slow, None
        if off > _JUMP and earlier is None:
            self._slow = sample
            return
        if abs(off) > _JUMP:
            self._samples.clear()
            # Of two slow loops, the slower may hold a stall as well.
            sample = min(sample, earlier or sample, key=lambda one: _step_secs([one]))
        self._samples.append(sample)

    @property
    def _current(self) -> Sequence[_Sample]:
        last = list(self._samples)[-_LAST_LOOPS:]
        has_drifted = not _is_near(_step_secs(last), _step_secs(self._samples), _DRIFT)
        return last if has_drifted else self._samples

    @property
    def _is_steady(self) -> bool:
        mean = _step_secs(self._samples)
        return (
            len(self._samples) == self._capacity
            and _is_near(_step_secs(self._current), mean, _STEADY)
            and self.std_step_secs <= _STEADY * mean
        )

    def _answer_holds(self, target: float) -> bool:
        return _is_near(self._answered_for, target, _LAST_LOOP_BAND) and (
            _is_near(self._last_secs, target, _LAST_LOOP_BAND)
            or _is_near(self.mean_loop_secs, target, _MEAN_LOOP_BAND)
        )


def _step_secs(samples: Sequence[_Sample]) -> float:
    secs, steps = zip(*samples, strict=True)
    return sum(secs) / sum(steps)


def _is_near(value: float, other: float, share: float) -> bool:
    return abs(value / other - 1) <= share


class BestStepTime:
    """The lowest step time that has lasted. A few steps from a full buffer do not count."""

    def __init__(self) -> None:
        self.secs = math.inf
        self._loops = self._steps = 0
        self._stretch_secs = 0.0

    def update(self, secs: float, steps: int) -> None:
        self._loops, self._steps = self._loops + 1, self._steps + steps
        self._stretch_secs += secs
        if self._loops >= _LASTING_LOOPS and self._stretch_secs >= _LASTING_SECS:
            self.secs = min(self.secs, self._stretch_secs / self._steps)
            self._loops, self._steps, self._stretch_secs = 0, 0, 0.0
