"""The panels that show how runs have learned."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from budget.report.drawing import ALARM, COLORS, MAIN, MUTED, SECOND, Drawn, plain, thinned
from budget.report.learning import validation_losses
from budget.report.reading import Log

_MOST_MARKERS = 60
# Values that span this factor get a logarithmic axis.
_WIDE = 20
# The share of a run's steps in which a score may lie outside its panel.
_START = 0.05
# An axis cannot span all floats.
_LARGEST = 1e100
_STAR: dict[str, Any] = {"marker": "*", "ms": 13, "mec": "black", "mew": 0.6, "ls": "", "zorder": 4}


def losses(axes: Axes, runs: Sequence[Drawn]) -> None:
    """Of several runs, only the first training loss and the first validation loss of each."""
    for one in runs:
        colors = itertools.cycle([one.color] if one.color else COLORS)
        for log in (one.run.loops, one.run.evals):
            for name in log.losses[: 1 if one.color else None]:
                _metric(axes, one, log, name, next(colors))
    _scale(axes)
    axes.set_title("Loss")


def scores(axes: Axes, runs: Sequence[Drawn]) -> None:
    """The first run that has a score says which it is."""
    name = next(one.run.evals.score for one in runs if one.run.evals.score)
    for one in runs:
        for log, color in [(one.run.loops, MAIN), (one.run.evals, SECOND)]:
            if log.score and one.run.evals.score == name:
                _metric(axes, one, log, log.score, one.color or color)
    _scale(axes, wide=_WIDE**2)  # An accuracy, too, may rise twentyfold.
    _leave_out_the_start(axes)
    axes.set_title(plain(name.removeprefix("val_")))


def rates(axes: Axes, runs: Sequence[Drawn]) -> None:
    for one in runs:
        _line(axes, one.run.loops, "learning_rate", color=one.color or MAIN)
    peaks = [np.asarray(line.get_ydata()).max() for line in axes.lines]
    if 0 < _WIDE * min(peaks) < max(peaks):
        _logarithmic(axes)
        axes.set_ylim(min(peaks) / _WIDE, 2 * max(peaks))
    else:
        axes.set_ylim(0, 1.1 * max(peaks) or 1)
    axes.set_title("Learning rate")


def events(axes: Axes, runs: Sequence[Drawn]) -> None:
    """A line at each rewind and each divergence that ended a run, and at a lone run's restarts."""
    for one in runs:
        figures, diverged = one.figures, one.figures.learning.diverged
        restarts = [] if one.color else [job["first_step"] for job in figures.jobs[1:]]
        for label, steps, color, style in [
            ("restart", restarts, MUTED, ":"),
            ("rewind", [rewind["step"] for rewind in figures.rewinds], ALARM, "--"),
            ("diverged", [diverged["step"]] if diverged else [], ALARM, "-."),
        ]:
            for step in steps:
                axes.axvline(step, color=one.color or color, ls=style, lw=1, label=label, zorder=1)


def trials(axes: Axes, runs: Sequence[Drawn]) -> None:
    """Only trials of one length can be compared, so a line joins those."""
    every = [trial for one in runs for trial in one.figures.trials]
    x = "learning_rate" if all(trial["learning_rate"] for trial in every) else "factor"
    for one in runs:
        tried = sorted(one.figures.trials, key=lambda trial: trial[x])
        hopeless = [t for t in tried if t["outcome"] == "hopeless" or t["loss"] is None]
        whole = [trial for trial in tried if trial not in hopeless]
        colors = itertools.cycle([one.color] if one.color else COLORS)
        for steps, color in zip(sorted({trial["steps"] for trial in whole}), colors, strict=False):
            points = [(trial[x], trial["loss"]) for trial in whole if trial["steps"] == steps]
            label = None if one.color else f"{steps:,} steps"
            axes.plot(*zip(*points, strict=True), "o-", ms=4, lw=1, color=color, label=label)
        for trial in whole:
            if trial["outcome"] == "won":
                axes.plot(trial[x], trial["loss"], color=one.color or "gold", label="won", **_STAR)
        if hopeless:  # Above the others: their losses would squash them, or are not finite.
            at, color = [trial[x] for trial in hopeless], one.color or ALARM
            above = axes.get_xaxis_transform()
            axes.plot(at, [0.76] * len(at), "x", color=color, label="hopeless", transform=above)
    axes.margins(0.08)
    low, high = axes.get_ylim()
    axes.set_ylim(low - 0.03 * (high - low), high + 0.45 * (high - low))  # Room for the legend too.
    name = "peak rate" if x == "learning_rate" else "factor on the code's rate"
    axes.set(title="Trials of the learning rate", xscale="log", xlabel=name, ylabel="loss")


def _metric(axes: Axes, one: Drawn, log: Log, name: str, color: str) -> None:
    is_validation = log is one.run.evals
    kind = "validation" if is_validation else "training"
    style = {"color": color, "gid": kind, "label": kind if one.color else plain(name)}
    if not is_validation:
        alpha = 0.45 if one.color and len(one.run.evals) > 1 else 1.0
        _line(axes, log, name, lw=1.2, alpha=alpha, **style)
        return
    marker = "o" if len(log) <= _MOST_MARKERS else ""
    _line(axes, log, name, lw=1.8, marker=marker, ms=4, zorder=3, **style)
    if name in (*log.losses[:1], log.score) and (best := _best_step(one)) is not None:
        steps, values = log.curve(name)
        label = "best step" if one.figures.best else "lowest validation loss"
        label += "" if one.color else f": {'' if one.figures.best else 'step '}{best:,}"
        # After a kill, the logs may have lost the row of the best step.
        if best in steps:
            axes.plot(
                best, values[steps == best][0], color=one.color or "gold", label=label, **_STAR
            )
        else:
            axes.axvline(best, color=one.color or "goldenrod", lw=1, label=label)


def _best_step(one: Drawn) -> int | None:
    if one.figures.best:
        return one.figures.best["step"]
    steps, values = validation_losses(one.run)
    return int(steps[values.argmin()]) if len(steps) > 1 else None


def _line(axes: Axes, log: Log, name: str, **style: Any) -> None:
    steps, values = log.curve(name)
    if len(rows := thinned(values)):
        style |= {"marker": "o", "ms": 4} if len(rows) == 1 else {}
        axes.plot(steps[rows], values[rows].clip(-_LARGEST, _LARGEST), **style)


def _scale(axes: Axes, wide: float = _WIDE) -> None:
    low, high = axes.dataLim.intervaly
    if np.isfinite(low) and 0 < wide * low < high:
        _logarithmic(axes)


def _leave_out_the_start(axes: Axes) -> None:
    """The first steps' climb would else squash all that follows. Every evaluation stays in view."""
    curves = [(np.asarray(line.get_xydata()), line.get_gid()) for line in axes.lines]
    kept = [
        xy[xy[:, 0] >= (gid == "training") * _START * xy[-1, 0], 1] for xy, gid in curves if gid
    ]
    if kept and axes.get_yscale() == "linear" and (span := np.ptp(values := np.concatenate(kept))):
        axes.set_ylim(values.min() - 0.1 * span, values.max() + 0.1 * span)


def _logarithmic(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
