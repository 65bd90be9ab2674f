"""What to change, where the figures show that it would pay. It is never what the run did."""

from __future__ import annotations

import dataclasses

from budget.report import learning_advice, time_advice
from budget.report.figures import Figures


@dataclasses.dataclass(frozen=True)
class Advice:
    kind: str
    text: str


def advise(figures: Figures) -> list[Advice]:
    """A model that does not learn matters more than a lost second, so it comes first."""
    found = [*learning_advice.advise(figures), *time_advice.advise(figures)]
    return [Advice(kind, text) for kind, text in found]
