"""What the panels of the picture share."""

from __future__ import annotations

import dataclasses

import numpy as np

from budget.report.figures import Figures
from budget.report.reading import Run
from budget.text import printable

COLORS = (
    *("#1f6fb4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#a6761d"),
    *("#17becf", "#66a61e", "#e6ab02", "#444444", "#8c564b", "#f781bf"),
)
MAIN, SECOND, MUTED, ALARM = COLORS[0], COLORS[1], "#9a9a9a", "#c0182b"
_MOST_POINTS = 3000
_MOST_CHARACTERS = 60


@dataclasses.dataclass(frozen=True)
class Drawn:
    """A run in the picture.

    Attributes:
        color: What tells it from other runs. None if it is alone, and has all colors to itself.
    """

    run: Run
    figures: Figures
    color: str | None


def plain(name: str) -> str:
    """A leading underscore would hide a name from a legend, and `$` begins a formula."""
    name = printable(name).lstrip("_")
    short = name if len(name) <= _MOST_CHARACTERS else "..." + name[3 - _MOST_CHARACTERS :]
    return short.replace("$", r"\$")


def thinned(values: np.ndarray) -> np.ndarray:
    """The rows to draw: evenly spread ones, the last, and the largest, so that no spike hides."""
    even = np.arange(len(values) - 1, -1, -max(1, len(values) // _MOST_POINTS))
    return np.union1d(even, np.argsort(values)[-50:])
