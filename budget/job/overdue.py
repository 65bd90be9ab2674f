"""Loops that are interrupted for running over their target."""

from __future__ import annotations

import dataclasses

from budget.runner import Loop

# A loop is interrupted once it has lasted this many times its target.
OVERDUE = 1.1
# One stall can slow this many loops: the one that it begins in, and the one that it ends in.
_LOOPS_OF_A_STALL = 2


class Overdue:
    """Holds back the timings of such loops, until it is clear what has slowed them.

    Taken at once, they would make one stall look like a slow machine or like one long step, and the
    job would end early.
    """

    def __init__(self) -> None:
        self._in_a_row = 0
        self._held: list[tuple[int, float]] = []
        self._empty: tuple[Loop, float] | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether the last loop was overdue before its first step, as when it waits for input."""
        return self._empty is not None

    def row(self, loop: Loop, secs: float, *, is_overdue: bool) -> tuple[Loop, float]:
        """Takes each loop. One with no step has no row in the log, so its time goes to the next."""
        if self._empty:
            (earlier, earlier_secs), is_overdue = self._empty, True
            waits = [one.input_wait_secs for one in (earlier, loop)]
            waited = None if loop.input_wait_secs is None else sum(filter(None, waits))
            compiled, secs = earlier.compiled or loop.compiled, earlier_secs + secs
            loop = dataclasses.replace(loop, compiled=compiled, input_wait_secs=waited)
        self._empty = (loop, secs) if is_overdue and not loop.steps else None
        if loop.steps:
            self._in_a_row = self._in_a_row + 1 if is_overdue else 0
        return loop, secs

    def timings(self, steps: int, secs: float) -> list[tuple[int, float]]:
        """Takes that of the last row, and gives the steps and times to judge the speed by."""
        self._held.append((steps, secs))
        if 0 < self._in_a_row <= _LOOPS_OF_A_STALL:
            return []
        held, self._held = self._held, []
        if self._in_a_row:
            return held
        return [(sum(steps for steps, _ in held), sum(secs for _, secs in held))]
