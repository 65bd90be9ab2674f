"""The figures of a run. `--json` prints them as they are here."""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Any

import numpy as np

from budget.report.learning import Learning, learning_of
from budget.report.reading import Log, Run
from budget.timing.ledger import CATEGORIES

# A loop meets its target if it is this near.
ON_TARGET = 0.2
# Speeds are compared between this many loops on either side of a point.
_NEIGHBOURS = 5
_STALL_FACTOR = 3.0
_STALL_SECS = 0.5
_CHANGE_FACTOR = 1.5
_MOST_LISTED = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Figures:
    """`docs/reference.md` lists these fields.

    Attributes:
        elapsed_secs, time_secs, goodput: For a live or killed job, they extend to the last row.
        step_secs: Percentiles over the steps, each of which is given its loop's mean.
        median_loop_secs, input_wait_secs: Of the loops that did not compile.
        on_target: It leaves out loops that compiled, or were cut short before their time.
        call_overhead_secs: Our own work for a loop, plus the call to the device, which is
            estimated by comparing short loops with usual ones.
        stalls: Loops that were far slower than their neighbours.
        speed_changes: Points where the median step time of a few loops moved and stayed.
    """

    state: str
    stop_reason: str | None
    step: int
    saved_step: int | None
    loop_form: str | None
    metrics: dict[str, float | None]
    elapsed_secs: float
    time_secs: dict[str, float]
    goodput: float
    step_secs: dict[str, float]
    loops: int
    compiled_loops: int
    median_loop_secs: float
    target_secs: float | None
    on_target: float | None
    cut_by: dict[str, int]
    call_overhead_secs: float
    evaluations: int
    saves: int
    stalls: list[dict[str, float]]
    stalled_secs: float
    speed_changes: list[dict[str, float]]
    restarts: int
    jobs: list[dict[str, Any]]
    best: dict[str, Any] | None
    learning: Learning
    rate_factor: float
    trials: list[dict[str, Any]]
    rewinds: list[dict[str, Any]]
    exact: bool | None
    changes: list[str]
    options: dict[str, Any]
    replay_secs: float
    input_wait_secs: float | None

    @property
    def input_wait_share(self) -> float:
        """Of the training time."""
        return min(1.0, (self.input_wait_secs or 0.0) / (self.time_secs["train"] or math.inf))

    @property
    def has_a_trainer(self) -> bool:
        """Whether Lightning or transformers ran it, which take few of our options."""
        return self.options.get("checkpoint_every") == "the trainer's"


def figures_of(run: Run) -> Figures:
    summary, loops = run.summary, run.loops
    time_secs = _time_account(run)
    elapsed = math.fsum(time_secs.values())
    ran = (loops["compiled"] != 1) & (loops.cut_by != "rewind")  # Skipped steps take no time.
    targeted = ran & np.isin(loops.cut_by, ["", "target"]) & (loops["target_secs"] > 0)
    off = np.abs(loops["loop_secs"][targeted] / loops["target_secs"][targeted] - 1)
    targets = loops["target_secs"][loops["target_secs"] > 0]
    stalls, changes = _irregularities(loops, ran)
    waits = loops["input_wait_secs"][ran]
    ended = "finished" if summary.finished else "stopped"
    unended = "killed" if summary.jobs else "unknown"
    return Figures(
        state=ended if summary.stop_reason else "live" if run.is_live else unended,
        stop_reason=summary.stop_reason,
        step=int(max(summary.step, loops["step"].max(initial=0))),
        saved_step=summary.saved_step,
        loop_form=summary.loop_form,
        metrics=summary.metrics,
        elapsed_secs=elapsed,
        time_secs=time_secs,
        goodput=time_secs["train"] / elapsed if elapsed else 0.0,
        step_secs=_percentiles(loops["loop_secs"][ran], loops["steps"][ran]),
        loops=len(loops),
        median_loop_secs=float(np.median(loops["loop_secs"][ran])) if ran.any() else 0.0,
        compiled_loops=int((loops["compiled"] == 1).sum()),
        target_secs=float(targets[-1]) if len(targets) else None,
        on_target=float((off <= ON_TARGET).mean()) if len(off) else None,
        cut_by=dict(collections.Counter(filter(None, loops.cut_by)).most_common()),
        call_overhead_secs=_call_overhead(loops, ran) + time_secs["other"] / max(1, len(loops)),
        evaluations=len(run.evals),
        saves=summary.saves,
        stalls=sorted(stalls, key=lambda stall: -stall["secs"])[:_MOST_LISTED],
        stalled_secs=math.fsum(stall["secs"] for stall in stalls),
        speed_changes=changes[-_MOST_LISTED:],
        restarts=max(0, len(summary.jobs) - 1),
        jobs=summary.jobs,
        best=summary.best,
        learning=learning_of(run),
        rate_factor=summary.rate_factor,
        trials=summary.trials,
        rewinds=summary.rewinds,
        exact=summary.exact,
        changes=summary.changes,
        options=summary.options,
        replay_secs=summary.replay_secs,
        input_wait_secs=round(float(np.nansum(waits)), 6) if np.isfinite(waits).any() else None,
    )


def _time_account(run: Run) -> dict[str, float]:
    """The summary's account, carried on to the last row of a live or killed job."""
    secs = {category: run.summary.time_secs.get(category, 0.0) for category in CATEGORIES}
    if run.summary.stop_reason is None:
        loops, counted = run.loops, math.fsum(secs.values())
        unseen = np.clip(loops["elapsed_secs"] - counted, 0, loops["loop_secs"])
        secs["compile"] += float(unseen[loops["compiled"] == 1].sum())
        secs["train"] += float(unseen[loops["compiled"] != 1].sum())
        latest = max(log["elapsed_secs"].max(initial=0) for log in (loops, run.evals))
        secs["other"] += max(0.0, float(latest) - math.fsum(secs.values()))
    return secs


def _percentiles(secs: np.ndarray, steps: np.ndarray) -> dict[str, float]:
    """Over steps, each of which counts with the mean step time of its loop."""
    if not len(steps):
        return {}
    order = np.argsort(secs / steps)
    places = np.searchsorted(np.cumsum(steps[order]), np.array([0.5, 0.9, 0.99]) * steps.sum())
    found = (secs / steps)[order][places]
    return dict(zip(("p50", "p90", "p99"), found.tolist(), strict=True))


def _call_overhead(loops: Log, ran: np.ndarray) -> float:
    """The fixed cost of a host call: where the line through short and usual loops meets zero."""
    steps, secs = loops["steps"][ran], loops["loop_secs"][ran]
    if not len(steps):
        return 0.0
    usual_steps, usual_secs = np.median(steps), np.median(secs)
    # Short in time too: a loop with few steps that is on target only shows a slower speed.
    short = (steps <= usual_steps / 2) & (secs < (1 - ON_TARGET) * usual_secs)
    if not short.any():
        return 0.0
    slopes = (usual_secs - secs[short]) / (usual_steps - steps[short])
    # The lower quartile, since a run's first loops are slow for other reasons too.
    return float(np.clip(np.quantile(secs[short] - slopes * steps[short], 0.25), 0, secs.min()))


def _irregularities(loops: Log, ran: np.ndarray) -> tuple[list[dict], list[dict]]:
    """Stalls, which are single slow loops, and changes of speed, which last."""
    step, steps, secs = (loops[name][ran] for name in ("step", "steps", "loop_secs"))
    if len(steps) <= _NEIGHBOURS:
        return [], []
    rate = secs / steps
    # A loop that is short in both steps and time is mostly the cost of its call.
    full = (steps >= np.median(steps) / 2) | (secs >= np.median(secs) / 2)
    step, steps, secs, rate = step[full], steps[full], secs[full], rate[full]
    padded = np.pad(rate, _NEIGHBOURS, mode="reflect")
    medians = np.median(np.lib.stride_tricks.sliding_window_view(padded, _NEIGHBOURS), axis=1)
    before, after = medians[: len(rate)], medians[_NEIGHBOURS + 1 :]

    usual = np.maximum(before, after)
    waited = secs - steps * usual
    stalled = np.flatnonzero((rate > _STALL_FACTOR * usual) & (waited > _STALL_SECS))
    stalls = [{"step": int(step[index]), "secs": float(waited[index])} for index in stalled]

    changes: list[dict] = []
    jump = np.log(np.maximum(after, 1e-12) / np.maximum(before, 1e-12))
    changed = np.abs(jump) > math.log(_CHANGE_FACTOR)
    changed[:_NEIGHBOURS] = changed[-_NEIGHBOURS:] = False
    # Several neighbouring loops see one change. It came with the first that is at the new speed.
    arrived = changed & (np.abs(rate - after) < np.abs(rate - before))
    for index in np.flatnonzero(arrived & ~np.roll(arrived, 1))[-_MOST_LISTED:]:
        at = int(step[index] - steps[index])
        changes.append(
            {"step": at, "from_secs": float(before[index]), "to_secs": float(after[index])}
        )
    return stalls, changes
