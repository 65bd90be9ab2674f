"""How a loop's steps move through the run's budget, and what that makes of the learning rate."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

# The share of the budget in which an annealed rate rises to its peak.
WARM_UP = 0.05
SET_BY_ANOTHER = (
    "anneal sets the learning rate, and {} has changed it too. Expected one rate in the code, "
    "which is the peak. Take that change out, or do without anneal."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pace:
    """A straight line of the share over the steps. A device follows it with no new compile.

    Where steps end the run, the line is the same in every loop, so each step gets the same bits
    whatever the loop sizes are.

    Attributes:
        steps: Those between the line's origin and the loop's first step.
        share, span: The share that is spent at the origin, and how many steps would add 1 to it.
        peak: What every optimizer's own rate is multiplied by, at the most.
        anneals: Whether that factor rises from 0 and falls to 0 with the share.
        follows_the_clock: Whether the line depends on timing.
    """

    steps: int = 0
    share: float = 0.0
    span: float = math.inf
    peak: float = 1.0
    anneals: bool = False
    follows_the_clock: bool = False

    @property
    def line(self) -> tuple[float, float, float, float]:
        """For `share_on` and `factor_on`."""
        annealed, constant = (self.peak, 0.0) if self.anneals else (0.0, self.peak)
        return self.share, self.span, annealed, constant

    def share_after(self, steps: int) -> float:
        """Once so many of the loop's steps are done."""
        return share_on(self.line, self.steps + steps, min)

    def factor_after(self, steps: int) -> float:
        """For the step that follows so many of the loop's."""
        return factor_on(self.line, self.steps + steps, min)


# What a device follows until it is told otherwise: a factor near 1, which moves as a real one does.
WHILE_COMPILING = Pace(share=0.5, span=9999, peak=1.9, anneals=True)


def share_on(line: Any, steps: Any, minimum: Callable[[Any, Any], Any]) -> Any:
    """For numbers, or for a framework's arrays with its `minimum`."""
    return minimum(line[0] + steps / line[1], 1.0)


def factor_on(line: Any, steps: Any, minimum: Callable[[Any, Any], Any]) -> Any:
    """It goes by the middle of the step, so that neither the first nor the last is wasted."""
    share = share_on(line, steps + 0.5, minimum)
    return line[2] * minimum(share / WARM_UP, (1 - share) / (1 - WARM_UP)) + line[3]
