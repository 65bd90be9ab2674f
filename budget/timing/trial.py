"""What a whole evaluation will take, from a call or two on its first few batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from budget.errors import UsageError
from budget.timing.clock import Clock

# The first batch has the cost of the opening, so it says nothing of the others.
_FEWEST_BATCHES = 3
# A start or an end of less than this is not worth another try.
_SLOW_SECS = 0.1
# A pass of unknown length that outlasts its trial is taken to need this many times as long.
_UNCOUNTED = 3.0


class Trial:
    """One call of an evaluation, which gets batches until it has had enough of them or of time.

    Attributes:
        batches: How many its first pass over the data has had. A further pass gets as many.
        is_cut: Whether it was refused one.
    """

    def __init__(self, clock: Clock, most: float = math.inf, secs: float = math.inf) -> None:
        self.batches = self._passes = self._index = 0
        self.is_cut = False
        self._now, self._most, self._secs = clock.now, most, secs
        self._began = self._asked_at = self._ended = clock.now()
        self._first_secs = self._later_secs = 0.0

    def begin_pass(self) -> None:
        self._passes, self._index = self._passes + 1, 0

    def note_time(self) -> None:
        """A batch is done."""
        last, self._asked_at = self._asked_at, self._now()
        if self._index == 1 and self._passes == 1:
            self._first_secs = self._asked_at - self._began
        elif self._index > 1:
            self._later_secs += self._asked_at - last

    def allows_a_batch(self) -> bool:
        if self._passes > 1:
            allows = self._index < self.batches or not self.is_cut
        else:
            has_time = self._index < _FEWEST_BATCHES or self._later_secs < self._secs
            allows = has_time and self._index < self._most
        self._index += allows
        self.batches, self.is_cut = max(self.batches, self._index), self.is_cut or not allows
        return allows

    def end(self) -> None:
        self._ended = self._now()

    @property
    def batch_secs(self) -> float:
        """Over all passes."""
        return self._later_secs / max(1, self.batches - 1)

    @property
    def tail_secs(self) -> float:
        return self._ended - self._asked_at

    @property
    def is_in_doubt(self) -> bool:
        """Whether its first batch may have compiled, or its end may grow with the batches."""
        has_compiled = self._first_secs > _SLOW_SECS + _FEWEST_BATCHES * self.batch_secs
        return has_compiled or (self.is_cut and self.tail_secs > _SLOW_SECS)

    def whole_secs(self, length: float | None, earlier: Trial | None) -> float:
        secs = self._ended - self._began
        if not self.is_cut:
            return secs
        if length is None or length == math.inf:
            return _UNCOUNTED * secs
        tail_secs, batches = (earlier.tail_secs, earlier.batches) if earlier else (0.0, 0)
        growth = max(0.0, self.tail_secs - tail_secs) / max(1, self.batches - batches)
        return secs + max(0, length - self.batches) * (self.batch_secs + growth)


class Pricer:
    """Tries one evaluation, as often as it is asked to."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._was_sure = False  # Then a slower machine is no reason for doubt, or a second trial.

    def price(
        self,
        attempt: Callable[[Trial], object],
        length: float | None,
        secs: float,
        least: Callable[[Sequence[float]], Sequence[float]] | None,
    ) -> tuple[Trial, float]:
        """Returns the last trial, and what a whole evaluation will take.

        Args:
            attempt: Evaluates as far as a trial allows.
            least: How workers agree, if there are several. Each batch may involve them all, and
                they cannot agree in between, so they go by a number of batches, not their clocks.
        """
        clock = self._clock

        def tried(trial: Trial) -> Trial:
            try:
                attempt(trial)
            except Exception as error:
                if isinstance(error, UsageError) or not trial.is_cut:
                    raise
                return tried(Trial(clock))  # It may compare its predictions with all the labels.
            trial.end()
            return trial

        first = tried(Trial(clock, _FEWEST_BATCHES) if least else Trial(clock, secs=secs))
        fit = secs / first.batch_secs if first.batch_secs else math.inf
        most = max(2 * first.batches, fit)
        is_sure = self._was_sure or not (first.is_in_doubt or (least and first.is_cut))
        if least:
            most, is_sure = least([most, is_sure])  # type: ignore[assignment]
        if is_sure:
            self._was_sure = True
            return first, first.whole_secs(length, None)
        second = tried(Trial(clock, most))
        return second, second.whole_secs(length, first)
