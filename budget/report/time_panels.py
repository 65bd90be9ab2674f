"""The panels that show what runs have done with their time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from budget.report.drawing import MAIN, MUTED, SECOND, Drawn, thinned
from budget.timing.durations import format_secs
from budget.timing.ledger import CATEGORIES

_ALWAYS_SHOWN = ("startup", "compile", "train", "eval", "checkpoint", "other")


def loop_sizes(axes: Axes, runs: Sequence[Drawn]) -> None:
    scale, unit = _unit(runs)
    for one in runs:
        loops = one.run.loops
        shown = thinned(loops["loop_secs"])
        clock, steps = loops["elapsed_secs"][shown] / scale, loops["steps"][shown]
        compiled, cut = loops["compiled"][shown] == 1, loops.cut_by[shown] != ""
        for label, rows, color, marker, face in [
            ("uncut", ~cut & ~compiled, MAIN, "o", None),
            ("cut short", cut & ~compiled, MUTED, "o", "none"),
            ("compiled", compiled, SECOND, "x", None),
        ]:
            if rows.any():
                color = one.color or color
                axes.plot(clock[rows], steps[rows], marker, ms=3.5, c=color, mfc=face, label=label)
    if len(runs) == 1:
        for secs in itertools.accumulate(job["secs"] for job in runs[0].figures.jobs[:-1]):
            axes.axvline(secs / scale, color=MUTED, ls=":", lw=1, label="restart")
    end = max(one.figures.elapsed_secs for one in runs) / scale
    # The room at the top is for the legend.
    top = 1.35 * max(one.run.loops["steps"].max(initial=1) for one in runs)
    axes.set(title="Loop size", xlabel=f"wall-clock time ({unit})", ylabel="steps")
    axes.set(xlim=(0, 1.02 * end or 1), ylim=(0, top))


def account(axes: Axes, runs: Sequence[Drawn]) -> None:
    scale, unit = _unit(runs)
    used = {name for one in runs for name, secs in one.figures.time_secs.items() if secs}
    names = [name for name in CATEGORIES if name in used or name in _ALWAYS_SHOWN]
    height = 0.8 / len(runs)
    for index, one in enumerate(runs):
        secs = np.array([one.figures.time_secs[name] for name in names])
        at = np.arange(len(names)) - 0.4 + height * (index + 0.5)
        colors = one.color or [MAIN if name == "train" else MUTED for name in names]
        bars = axes.barh(at, secs / scale, height, color=colors)
    title, figures = "Where the time went", runs[0].figures
    if len(runs) == 1:
        title += f" (goodput {figures.goodput:.0%})"
        axes.bar_label(bars, list(map(format_secs, secs)), padding=3, fontsize=8)
        if waited := figures.input_wait_share * figures.time_secs["train"] / scale:
            axes.barh(names.index("train"), waited, color=SECOND, label="waiting for input")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.14)
    axes.set_xlim(left=0)
    axes.set(title=title, xlabel=f"time ({unit})")


def _unit(runs: Sequence[Drawn]) -> tuple[int, str]:
    return (3600, "h") if max(one.figures.elapsed_secs for one in runs) > 7200 else (1, "s")
