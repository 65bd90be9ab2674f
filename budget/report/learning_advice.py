"""What to change so that the model learns better. Each piece is a kind and a text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from budget.report.figures import Figures

# The ends that are known ahead, so that a rate can fall towards them.
_PLANNED_ENDS = ("max_steps", "max_epochs", "time_budget", "total_time_budget", "deadline")


def advise(figures: Figures) -> Iterator[tuple[str, str]]:
    """At most one piece: a later one would be beside the point until the earlier is cured."""
    found = figures.learning
    if found.diverged:
        yield "diverged", _diverged(figures, found.diverged)
    elif found.stalled:
        yield "stalled", _stalled(figures, found.stalled)
    elif found.overfitted and not _improves_otherwise(figures, found.overfitted):
        yield "overfitted", _overfitted(figures, found.overfitted)
    elif found.constant_rate and _could_anneal(figures):
        cure = "a schedule that lowers it to zero" if figures.has_a_trainer else "--anneal"
        yield (
            "constant_rate",
            f"The learning rate was {found.constant_rate:.3g} to the end. A rate that falls "
            f"usually gives a better model in the same time: try {cure} in a new run.",
        )


def _diverged(figures: Figures, found: Mapping[str, Any]) -> str:
    if found["cause"] == "blow_up":
        what = f"The loss blew up after step {found['step']:,}, {_span(found)}, and stayed up."
    elif figures.stop_reason == "diverged":
        what = f"Training diverged, and ended with the last good model, of step {found['step']:,}."
    else:
        what = f"The loss or the weights stopped being finite by step {found['step']:,}."
    allowed, rewind = figures.options.get("rewind"), ""
    if allowed and len(figures.rewinds) >= allowed:
        rewind = f" The run has used up --rewind={allowed}: a higher number lets it go back again."
    elif not (allowed or figures.has_a_trainer):
        rewind = " With --rewind=3, a run goes back from a divergence and trains on."
    rate = f"lower the learning rate{_or_tune(figures)}"
    if figures.options.get("tune_rate"):
        rate = "anneal from a lower rate than the trials chose"
    return f"{what} Look for bad input, or {rate}.{rewind}"


def _stalled(figures: Figures, found: Mapping[str, Any]) -> str:
    rate = f" If they are right, try another learning rate{_or_tune(figures)}."
    return (
        f"The loss never fell: it went {_span(found)} in {found['step']:,} steps. Check the "
        "labels, the scale of the inputs, and that the weights are trainable."
        + ("" if figures.options.get("tune_rate") else rate)
    )


def _overfitted(figures: Figures, found: Mapping[str, Any]) -> str:
    cures = []
    if figures.has_a_trainer:
        cures.append("The trainer's best checkpoint, if it keeps one, is the model to use.")
    elif figures.best:
        cures.append(f"The model of step {figures.best['step']:,} is in best/.")
    elif not figures.options.get("keep_best"):
        cures.append("--keep_best=val_loss keeps the best model.")
    has_stopped_early = figures.stop_reason == "requested"
    if not (figures.options.get("patience") or has_stopped_early or figures.has_a_trainer):
        cures.append("--patience=5 ends a run that no longer improves.")
    return (
        f"The model has overfitted: since step {found['step']:,} the validation loss rose "
        f"{_span(found)}, while the training loss fell. {' '.join(cures)} To get further, it "
        "needs more data or more regularization."
    )


def _improves_otherwise(figures: Figures, overfitted: Mapping[str, Any]) -> bool:
    """An accuracy that the run goes by may still rise while the validation loss does."""
    halfway = (overfitted["step"] + figures.step) / 2
    return bool(figures.best and figures.best["step"] > halfway)


def _could_anneal(figures: Figures) -> bool:
    has_ended = figures.state == "finished" and figures.stop_reason in _PLANNED_ENDS
    return has_ended and not (figures.options.get("anneal") or figures.options.get("tune_rate"))


def _or_tune(figures: Figures) -> str:
    return "" if figures.has_a_trainer else " (--tune_rate finds one)"


def _span(found: Mapping[str, Any]) -> str:
    return f"from {found['from']:.4g} to {found['to']:.4g}"
