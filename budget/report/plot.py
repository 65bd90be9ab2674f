"""The report as a picture: curves over the steps on the left, and small panels on the right."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from budget.errors import UsageError
from budget.report import learning_panels, time_panels
from budget.report.drawing import COLORS, Drawn, plain
from budget.report.figures import Figures
from budget.report.reading import Run
from budget.timing.durations import format_secs

_Panel = Callable[[Axes, Sequence[Drawn]], None]


def draw(runs: Sequence[tuple[Run, Figures]], path: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # It is drawn as a box.
            figure_of(runs).savefig(path)
    except (OSError, ValueError) as error:
        raise UsageError(f"--plot: cannot write {path!r}: {error}") from None


def figure_of(given: Sequence[tuple[Run, Figures]]) -> Figure:
    colors = itertools.cycle(COLORS if len(given) > 1 else [None])
    runs = [Drawn(run, figures, next(colors)) for run, figures in given]
    figure = Figure(figsize=(12, 7.5), dpi=110, layout="constrained")
    sides = figure.add_gridspec(1, 2, width_ratios=[7, 4])
    left, right = map(figure.add_subfigure, (sides[0], sides[1]))

    curves: dict[_Panel, float] = {learning_panels.losses: 3}
    if any(one.run.evals.score for one in runs):
        curves[learning_panels.scores] = 1.6
    if any(len(one.run.loops.curve("learning_rate")[0]) for one in runs):
        curves[learning_panels.rates] = 1
    column = left.subplots(
        len(curves), sharex=True, squeeze=False, height_ratios=[*curves.values()]
    )
    for panel, axes in zip(curves, column.flat, strict=True):
        panel(axes, runs)
        if not axes.lines:
            axes.text(0.5, 0.5, "Nothing is logged.", ha="center", transform=axes.transAxes)
            axes.set_yticks([])
        # The first legend explains the events, and all else if colors stand for runs.
        is_first = panel is learning_panels.losses
        if len(runs) == 1 and not is_first:
            _legend(axes, runs)
        learning_panels.events(axes, runs)
        if is_first:
            _legend(axes, runs)
        axes.grid(axis="y", alpha=0.25)
    axes.set(xlabel="step", xlim=(0, None if axes.dataLim.x1 > 0 else 1))
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")

    small: list[_Panel] = [time_panels.loop_sizes, time_panels.account]
    if any(one.figures.trials for one in runs):
        small.insert(0, learning_panels.trials)
    for panel, axes in zip(small, right.subplots(len(small)), strict=True):
        panel(axes, runs)
        is_a_row = panel is not time_panels.account
        _legend(axes, runs, **({"loc": "upper center", "ncols": 4} if is_a_row else {}))

    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
        axes.title.set_fontsize(11)
    if len(runs) == 1:
        figure.suptitle(_name(runs[0]))
    else:
        names = [Patch(color=one.color, label=_name(one)) for one in runs]
        across = max(1, 160 // (8 + max(len(_name(one)) for one in runs)))
        figure.legend(handles=names, loc="outside upper center", ncols=across, fontsize=9)
    return figure


def _name(one: Drawn) -> str:
    figures = one.figures
    return f"{plain(one.run.folder)}: {figures.step:,} steps in {format_secs(figures.elapsed_secs)}"


def _legend(axes: Axes, runs: Sequence[Drawn], **place: Any) -> None:
    """Each label once. Where colors stand for runs, its keys are grey."""
    handles, labels = axes.get_legend_handles_labels()
    if keys := dict(zip(labels, handles, strict=True)):
        legend = axes.legend(
            keys.values(), keys, fontsize=8, columnspacing=0.8, handletextpad=0.4, **place
        )
        for key in legend.legend_handles:
            if len(runs) > 1 and isinstance(key, Line2D):
                key.set_color("#555555")
