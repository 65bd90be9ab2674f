"""Loops that are interrupted for running over their target."""

from __future__ import annotations

import dataclasses

from budget.runner import Loop

# A loop is interrupted once it has lasted this many times its target.
OVERDUE = 1.1
# One stall can slow two loops: the one that it begins in, and the one that it ends in.
_MOST_PARTS = 3


class Remainder:
    """What an overdue loop has left undone.

    Timed by itself, such a loop would make a stall look like a slow machine, and the job would end
    early. So it is timed together with the loops that do the rest of its steps.
    """

    def __init__(self) -> None:
        self._planned = 0
        self._parts: list[tuple[int, float]] = []
        self._empty: tuple[Loop, float] | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether the last loop was overdue before its first step, as when it waits for input."""
        return self._empty is not None

    def row(self, loop: Loop, secs: float, planned: int, *, is_overdue: bool) -> tuple[Loop, float]:
        """Takes each loop. One with no step has no row in the log, so its time goes to the next."""
        if is_overdue and loop.steps < planned and not self._planned:
            self._planned = planned
        if self._empty:
            earlier, earlier_secs = self._empty
            waits = [one.input_wait_secs for one in (earlier, loop)]
            waited = None if loop.input_wait_secs is None else sum(filter(None, waits))
            compiled, secs = earlier.compiled or loop.compiled, earlier_secs + secs
            loop = dataclasses.replace(loop, compiled=compiled, input_wait_secs=waited)
        self._empty = (loop, secs) if not loop.steps and (is_overdue or self._empty) else None
        return loop, secs

    def timing(self, steps: int, secs: float) -> tuple[int, float] | None:
        """The steps and the time to judge the speed by, or None until more steps are done."""
        self._parts.append((steps, secs))
        steps, secs = sum(one for one, _ in self._parts), sum(one for _, one in self._parts)
        if steps < self._planned and len(self._parts) < _MOST_PARTS:
            return None
        self._planned, self._parts = 0, []
        return steps, secs
