"""The report as plain text: one run in 80 columns, or several side by side."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich.cells import cell_len

from budget.report.advice import advise
from budget.report.figures import ON_TARGET, Figures
from budget.text import best_line, format_metrics, printable
from budget.timing.durations import format_secs

_BAR = 40
_MOST_LISTED = 3
_MOST_JOBS = 10
_MOST_CHARACTERS = 40
_ROWS: dict[str, Callable[[Figures], object]] = {
    "state": lambda run: f"{run.state} ({run.stop_reason})" if run.stop_reason else run.state,
    "step": lambda run: f"{run.step:,}",
    "time": lambda run: format_secs(run.elapsed_secs),
    "goodput": lambda run: f"{run.goodput:.0%}",
    "step time": lambda run: format_secs(run.step_secs["p50"]) if run.step_secs else None,
    "waiting for input": lambda run: run.input_wait_secs and f"{run.input_wait_share:.0%}",
    "restarts": lambda run: run.restarts,
    "rewinds": lambda run: len(run.rewinds) or None,
    "trials": lambda run: len(run.trials) or None,
    "rate factor": lambda run: None if run.rate_factor == 1 else run.rate_factor,
    "exact": lambda run: {True: "yes", False: "no", None: None}[run.exact],
    "best step": lambda run: run.best and f"{run.best['step']:,}",
}


def render(runs: Mapping[str, Figures]) -> str:
    return _side_by_side(runs) if len(runs) > 1 else _alone(*next(iter(runs.items())))


def _alone(folder: str, figures: Figures) -> str:
    advice = advise(figures)
    sections = {
        "Run": _run(folder, figures),
        "Trials of the learning rate": _trials(figures),
        "Rewinds": _rewinds(figures),
        "Time": _time(figures),
        "Loops": _loops(figures),
        "Jobs": _jobs(figures),
        "Advice": [f"- {one.text}" for one in advice] or ["None: nothing here is worth changing."],
    }
    bodies = {title: "\n".join(map(_wrapped, lines)) for title, lines in sections.items()}
    return "\n\n".join(f"{title}\n{body}" for title, body in bodies.items() if body)


def _wrapped(line: str) -> str:
    return textwrap.fill(
        printable(line), 80, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )


def _run(folder: str, figures: Figures) -> Iterator[str]:
    why = f" ({figures.stop_reason})" if figures.stop_reason else ""
    form = f", loop form {figures.loop_form}" if figures.loop_form else ""
    yield f"{folder}: {figures.state}{why} at step {figures.step:,}{form}"
    if figures.metrics:
        yield format_metrics(figures.metrics)
    if figures.best:
        yield f"Best: {best_line(figures.best)}"
    if figures.rate_factor != 1:
        yield f"The peak learning rate is {figures.rate_factor:.3g} x that in the code."
    if figures.changes:
        yield "It may differ from an unbroken run:"
        yield from (f"- {change}" for change in figures.changes[-_MOST_JOBS:])
    if figures.state == "unknown":
        yield "There is no summary.json, so only the loops' own time is known."
    elif figures.state != "live" and figures.step > (figures.saved_step or 0):
        yield f"A resume goes on from step {figures.saved_step or 0:,}; later work is lost."


def _trials(figures: Figures) -> Iterator[str]:
    if figures.trials:
        yield f"{'factor':>9}{'rate':>10}{'steps':>11}{'loss':>11}"
    for trial in figures.trials:
        rate = "-" if trial["learning_rate"] is None else f"{trial['learning_rate']:.3g}"
        loss = "nan" if trial["loss"] is None else f"{trial['loss']:.4g}"
        numbers = f"{trial['factor']:>9.3g}{rate:>10}{trial['steps']:>11,}{loss:>11}"
        yield f"{numbers}  {trial['outcome']}"
    whole = [
        one for one in figures.trials if one["outcome"] != "hopeless" and one["loss"] is not None
    ]
    best = min(whole, key=lambda one: one["loss"], default=None)
    if best and any(one["outcome"] == "won" and one is not best for one in whole):
        yield "The notch below the lowest loss has won, since a long run wants a lower rate."


def _rewinds(figures: Figures) -> Iterator[str]:
    for number, rewind in list(enumerate(figures.rewinds, start=1))[-_MOST_JOBS:]:
        cause = "Blew up" if rewind["cause"] == "blow_up" else "Not finite"
        skipped = f", skipped {rewind['skipped']:,}" if rewind["skipped"] else ""
        halved = ", halved the rate" if rewind["halved"] else ""
        back = f"went back to {rewind['back_to']:,}"
        yield f"{number}. {cause} at step {rewind['step']:,}: {back}{skipped}{halved}."


def _time(figures: Figures) -> Iterator[str]:
    for category, secs in figures.time_secs.items():
        if category == "tuning" and not secs:
            continue
        share = secs / figures.elapsed_secs if figures.elapsed_secs else 0.0
        yield f"{category:<11}{format_secs(secs):>8}{share:>8.1%}  {'#' * round(share * _BAR)}"
    yield f"{'total':<11}{format_secs(figures.elapsed_secs):>8}   goodput {figures.goodput:.1%}"


def _loops(figures: Figures) -> Iterator[str]:
    yield f"{figures.loops:,} loops, {figures.compiled_loops:,} of which compiled."
    if figures.step_secs:
        times = ", ".join(f"{name} {format_secs(secs)}" for name, secs in figures.step_secs.items())
        yield f"Step time: {times}."
    if figures.input_wait_secs is not None:
        waited = format_secs(figures.input_wait_secs)
        yield f"Waiting for input: {waited}, {figures.input_wait_share:.0%} of the training time."
    if figures.on_target is not None and figures.target_secs:
        yield (
            f"{figures.on_target:.0%} of uncut loops were within {ON_TARGET:.0%} of the target of "
            f"{format_secs(figures.target_secs)}."
        )
    cuts = ", ".join(f"{name} {count:,}" for name, count in figures.cut_by.items())
    yield f"Cut short by: {cuts or 'nothing'}."
    stalls = ", ".join(
        f"{format_secs(stall['secs'])} before step {stall['step']:,}"
        for stall in figures.stalls[:_MOST_LISTED]
    )
    yield (
        f"Stalls: {format_secs(figures.stalled_secs)} in all; {stalls}."
        if stalls
        else "Stalls: none."
    )
    changes = ", ".join(
        f"{format_secs(change['from_secs'])} to {format_secs(change['to_secs'])} a step at step "
        f"{change['step']:,}"
        for change in figures.speed_changes[-_MOST_LISTED:]
    )
    yield f"Changes of speed: {changes or 'none'}."


def _jobs(figures: Figures) -> Iterator[str]:
    yield f"Restarts: {figures.restarts:,}."
    numbered = list(enumerate(figures.jobs, start=1))
    for number, job in numbered[-_MOST_JOBS:]:
        is_live = number == len(numbered) and figures.state == "live"
        last = figures.step if number == len(numbered) else job["last_step"]
        ending = job["stop_reason"] or ("live" if is_live else "killed")
        steps = f"steps {job['first_step']:,} to {last:,}"
        yield f"{number}. {job['started_at']}, {format_secs(job['secs'])}, {steps}, {ending}"


def differing_options(runs: Mapping[str, Figures]) -> list[str]:
    """A run that recorded no options has no say."""
    recorded = [run.options for run in runs.values() if run.options]
    names = dict.fromkeys(name for options in recorded for name in options if name != "model_dir")
    return [name for name in names if len({json.dumps(one.get(name)) for one in recorded}) > 1]


def _side_by_side(runs: Mapping[str, Figures]) -> str:
    """One table, with a column for each run."""
    rows = [[_text(cell) for cell in row] for row in _rows(runs)]
    rows.insert(0, ["", *map(printable, runs)])
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in rows
    )


def _rows(runs: Mapping[str, Figures]) -> Iterator[list[Any]]:
    every = list(runs.values())
    for label, cell in _ROWS.items():
        if any(cell(run) is not None for run in every):
            yield [label, *map(cell, every)]
    for name in dict.fromkeys(name for run in every for name in run.metrics):
        yield [name, *(run.metrics.get(name) for run in every)]
    yield ["advice", *(", ".join(one.kind for one in advise(run)) or None for run in every)]
    yield [""] * (1 + len(every))
    options = differing_options(runs)
    yield ["Options that differ" if options else "No option differs", *[""] * len(every)]
    for name in options:
        yield [name, *(run.options.get(name) for run in every)]


def _text(cell: object) -> str:
    text = "-" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else str(cell)
    return printable(
        text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."
    )
