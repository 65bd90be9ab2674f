"""The stock callbacks that act on a score: they stop, lower the rate, or save the best."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback, EarlyStopping, ReduceLROnPlateau

from budget import triggers
from budget.triggers import Trigger

_STEERING = (EarlyStopping, ReduceLROnPlateau)
_SAVERS = tuple(
    getattr(keras.callbacks, name)
    for name in ("ModelCheckpoint", "OrbaxCheckpoint")
    if hasattr(keras.callbacks, name)
)


def saves_the_best(callback: Callback) -> bool:
    return isinstance(callback, _SAVERS) and callback.save_best_only


def keeps_weights(callback: Callback) -> bool:
    """Whether it saves or remembers the weights as an epoch ends."""
    if isinstance(callback, EarlyStopping):
        return callback.restore_best_weights
    return isinstance(callback, _SAVERS) and callback.save_freq == "epoch"


def forget_the_best(callback: Callback) -> None:
    """From here on it acts as if it had seen no score."""
    fresh = {"best": None, "best_weights": None, "wait": 0}
    vars(callback).update({name: value for name, value in fresh.items() if name in vars(callback)})


def lacks_its_score(
    callback: Callback, method: str, logs: Mapping[str, Any], stale: Mapping[str, Any]
) -> bool:
    """Whether `method` is about to act on a score that is missing, or is of earlier weights."""
    if method != _acts_in(callback):
        return False
    score = logs.get(callback.monitor)
    return score is None or score is stale.get(callback.monitor)


def _acts_in(callback: Callback) -> str | None:
    if saves_the_best(callback):
        return "on_epoch_end" if callback.save_freq == "epoch" else "on_train_batch_end"
    return "on_epoch_end" if isinstance(callback, _STEERING) else None


def warnings_about(
    callbacks: Iterable[Callback], schedules: Sequence[Trigger], steps_per_epoch: int | None
) -> Iterator[str]:
    """One for each callback that will miss evaluations, if they come as `schedules` say."""
    parts = [part for schedule in schedules for part in triggers.leaves(schedule)]
    all_end_epochs = all(_ends_epochs(part, steps_per_epoch) for part in parts)
    for callback in filter(needs_evaluations, callbacks):
        if _acts_in(callback) == "on_train_batch_end":
            sees = "no evaluation, since it saves by steps"
        elif all_end_epochs:
            continue
        else:
            sees = "only the evaluations that fall on an epoch's end, and eval_every has others"
        yield (
            f"{type(callback).__name__} sees {sees}. keep_best={callback.monitor!r} and patience "
            "act on every evaluation."
        )


def caveats_about(callbacks: Iterable[Callback], schedules: Sequence[Trigger]) -> Iterator[str]:
    """One for each callback through which the times of evaluations reach the weights."""
    timed = [
        parts
        for parts in (list(triggers.leaves(schedule)) for schedule in schedules)
        if any(isinstance(part, triggers.EverySeconds | triggers.MinLoss) for part in parts)
    ]
    may_miss_epochs = any(triggers.EveryEpoch() not in parts for parts in timed)
    for callback in callbacks:
        name = type(callback).__name__
        if may_miss_epochs and isinstance(callback, _STEERING) and needs_evaluations(callback):
            yield (
                f"{name} acts only if an evaluation by time happens to end an epoch, so the "
                "weights depend on timing. Add 1epoch to eval_every."
            )
        if timed and isinstance(callback, keras.callbacks.SwapEMAWeights):
            yield (
                f"{name} rounds the weights at each evaluation, and evaluations come by time, so "
                "the weights depend on timing. Evaluate by steps or epochs."
            )


def needs_evaluations(callback: Callback) -> bool:
    return bool(_acts_in(callback)) and callback.monitor.startswith("val_")


def _ends_epochs(trigger: Trigger, steps_per_epoch: int | None) -> bool:
    if isinstance(trigger, triggers.SeveralIteration) and steps_per_epoch:
        return trigger.interval % steps_per_epoch == 0
    return isinstance(trigger, triggers.EveryEpoch)


def has_stopped(callback: Callback, learned: Mapping[str, Any]) -> bool:
    """Whether an `EarlyStopping` that had learned this ended the run, and still would."""
    if not isinstance(callback, EarlyStopping):
        return False
    wait = learned.get("wait", 0)
    # Format 1 has only the wait, which under a baseline also grows with no stop.
    stopped = learned.get("stopped_epoch", wait if callback.baseline is None else 0)
    return bool(stopped) and wait >= callback.patience


def restore_best_weights(model: keras.Model, callbacks: Iterable[Callback]) -> bool:
    """Does early what `EarlyStopping.on_train_end` will, and says whether the weights changed."""
    kept = [
        one.best_weights
        for one in callbacks
        if isinstance(one, EarlyStopping) and one.restore_best_weights and one.best_weights
    ]
    if not kept or all(map(np.array_equal, kept[-1], model.weights)):
        return False
    model.set_weights(kept[-1])
    return True
