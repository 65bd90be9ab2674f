"""What the curves clearly show of how a run has learned. In doubt, they show nothing."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from budget.report.reading import Log, Run

# A run with fewer loops or steps than these has not shown how it learns.
_FEWEST_LOOPS, _FEWEST_STEPS = 20, 200
# A rise has lasted once it holds for this many loops and steps, or this many evaluations.
_LASTING_LOOPS, _LASTING_STEPS, _LASTING_EVALS = 5, 50, 3
# A loss has clearly moved if it has done so by this share, and by this many times its noise.
_CLEAR, _DEVIATIONS = 0.05, 4.0
# It has blown up if it has risen by this share of its lowest value and of its fall so far,
_BLOWN_UP = 0.5
# or to this many times its first value, however noisy it is there.
_FAR_OVER_THE_FIRST = 10.0
# It is flat if its last quarter is less than this share below its first quarter.
_FLAT = 0.01


@dataclasses.dataclass(frozen=True)
class Learning:
    """Each finding is None unless it holds.

    Attributes:
        diverged, stalled, overfitted: A `step`, and the loss that it went `from` and `to`.
            `diverged` also has a `cause`: `blow_up`, or `ended` for a run that a divergence
            ended, which has no losses.
        constant_rate: The learning rate, if it never changed.
    """

    diverged: dict[str, Any] | None
    stalled: dict[str, Any] | None
    overfitted: dict[str, Any] | None
    constant_rate: float | None


def learning_of(run: Run) -> Learning:
    since = _comparable_since(run)
    diverged = _diverged(run, since)
    _, rates = run.loops.curve("learning_rate")
    is_constant = _is_long(run.loops) and len(rates) and rates.min() == rates.max()
    return Learning(
        diverged=diverged,
        stalled=None if diverged else _stalled(run),
        overfitted=None if diverged else _overfitted(run, since),
        constant_rate=float(rates[0]) if is_constant else None,
    )


def _comparable_since(run: Run) -> float:
    """A new stage may have another loss, and a new job another loss or other validation data."""
    summary, loops, record = run.summary, run.loops, run.summary.record or {}
    ends = loops["step"][:-1][loops.cut_by[:-1] == "stage"]
    if len(ends) + 1 < summary.options.get("stages", 1):
        return np.inf  # A stage that ends between two loops leaves no mark.
    has_changed = summary.jobs and (record.get("loss_changes") or record.get("validation_changes"))
    return max(ends.max(initial=0), summary.jobs[-1]["first_step"] if has_changed else 0)


def _is_long(loops: Log) -> bool:
    steps, _ = loops.curve("loss")
    return len(steps) >= _FEWEST_LOOPS and steps[-1] >= _FEWEST_STEPS


def _diverged(run: Run, since: float) -> dict[str, Any] | None:
    summary = run.summary
    if summary.stop_reason in ("non_finite", "diverged"):
        return {"cause": "ended", "step": summary.step}
    steps, losses = run.loops.curve("loss", since)
    if len(losses) < 2 * _LASTING_LOOPS:
        return None
    first, low = losses[0], _medians(losses, _LASTING_LOOPS).min()
    bar = low + max(_BLOWN_UP * abs(low), _BLOWN_UP * (first - low), _DEVIATIONS * _noise(losses))
    if losses.min() > 0 and bar > _FAR_OVER_THE_FIRST * first:
        low, bar = min(low, first), _FAR_OVER_THE_FIRST * first
    good = np.flatnonzero(losses <= bar)[-1]
    if len(losses) - good <= _LASTING_LOOPS or steps[-1] - steps[good] < _LASTING_STEPS:
        return None
    last = float(np.median(losses[-_LASTING_LOOPS:]))
    return {"cause": "blow_up", "step": int(steps[good]), "from": float(low), "to": last}


def _stalled(run: Run) -> dict[str, Any] | None:
    steps, losses = run.loops.curve("loss")
    # A log that begins late has missed the fall.
    if not _is_long(run.loops) or run.loops["step"][0] > run.loops["steps"][0]:
        return None
    early, late = _ends(steps, losses)
    doubt = 2 * _noise(losses) / np.sqrt(len(losses) / 4)
    is_flat = early - late < _FLAT * abs(early) and doubt < _CLEAR * abs(early)
    _, validated = validation_losses(run)
    lowest = min(late, *(float(np.median(part)) for part in np.array_split(losses, 5)))
    has_fallen = len(validated) and _fell(validated[0], validated.min())
    if has_fallen or _fell(losses[0], lowest) or not is_flat:
        return None
    return {"step": int(steps[-1]), "from": float(losses[0]), "to": late}


def _overfitted(run: Run, since: float) -> dict[str, Any] | None:
    steps, losses = validation_losses(run, since)
    if len(losses) <= _LASTING_EVALS + 1:
        return None
    best, low = losses.argmin(), _medians(losses, _LASTING_EVALS).min()
    bar = max(losses[best] + _CLEAR * abs(losses[best]), low + _DEVIATIONS * _noise(losses))
    at, trained = run.loops.curve("loss", steps[best] - 1)
    if losses[-_LASTING_EVALS:].min() <= bar or not (len(at) and _fell(*_ends(at, trained))):
        return None
    return {"step": int(steps[best]), "from": float(losses[best]), "to": float(losses[-1])}


def validation_losses(run: Run, since: float = -1) -> tuple[np.ndarray, np.ndarray]:
    """Of the first validation set, if they have names."""
    return run.evals.curve(next(iter(run.evals.losses), "val_loss"), since)


def _ends(steps: np.ndarray, losses: np.ndarray) -> tuple[float, float]:
    """The medians in the first and the last quarter of the steps."""
    quarter = (steps[-1] - steps[0]) / 4
    early, late = losses[steps <= steps[0] + quarter], losses[steps >= steps[-1] - quarter]
    return float(np.median(early)), float(np.median(late))


def _fell(before: float, after: float) -> bool:
    return bool(after < before - _CLEAR * abs(before))


def _medians(values: np.ndarray, width: int) -> np.ndarray:
    return np.median(np.lib.stride_tricks.sliding_window_view(values, width), axis=1)


def _noise(values: np.ndarray) -> float:
    """The standard deviation around a smooth curve. Second differences leave the trend out."""
    return float(np.median(np.abs(np.diff(values, 2)))) / 1.65
