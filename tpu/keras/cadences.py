"""What is known of the batch methods of Keras's, MLflow's and W&B's callbacks."""

from __future__ import annotations

import math
import string
from collections.abc import Callable

from keras.callbacks import Callback

from budget.overrides import overrides
from tpu.keras import internals
from tpu.keras.executions import Cadence, Executions

BEGIN = ("on_train_batch_begin", "on_batch_begin")
END = ("on_train_batch_end", "on_batch_end")
TEST = ("on_test_batch_begin", "on_test_batch_end")


def cadence_of(callback: Callback, size: int) -> Cadence | None:
    """None if its train batch methods never need a call. `size` is `steps_per_execution`."""
    authors = _authors(callback, *BEGIN, *END)
    if len(authors) == 1 and (known := _KNOWN.get(min(authors))):
        return known(callback, size)
    return Cadence() if authors else None


def goes_by_steps(callback: Callback, size: int) -> bool:
    """Whether it is a known callback with a frequency in steps, which needs no epochs."""
    return type(cadence_of(callback, size)) not in (Cadence, type(None))


def watches_test_batches(callback: Callback) -> bool:
    """During training, the known callbacks do nothing there that shows."""
    return bool(_authors(callback, *TEST) - _KNOWN.keys())


def _authors(callback: Callback, *methods: str) -> set[str]:
    """The package and class that define each of `methods`, since a subclass may do more."""
    authors = set()
    for method in methods:
        if method in vars(callback):
            authors.add("the instance")
        elif overrides(callback, Callback, method):
            owner = next(base for base in type(callback).__mro__ if method in vars(base))
            authors.add(f"{owner.__module__.partition('.')[0]}.{owner.__name__}")
    return authors


class _Saves(Cadence):
    """A checkpoint callback saves once it has seen `save_freq` batches, and counts afresh."""

    def __init__(self, callback: Callback, size: int) -> None:
        self._callback = callback
        self._interval = max(1, math.ceil(callback.save_freq / size))
        pattern = string.Formatter().parse(getattr(callback, "filepath", ""))
        metrics = {field for _, field, _, _ in pattern} - {None, "epoch", "batch"}
        self.reads_logs = bool(callback.save_best_only or metrics)

    def wants(self, number: int) -> bool:
        return number % self._interval == 0

    def next_after(self, number: int, executions: Executions) -> int:
        return _next_multiple(number, self._interval)

    def catch_up(self, executions: Executions) -> None:
        done = executions.done
        internals.make_save_due(self._callback, executions.last_batch(done), done * executions.size)


class _Board(Cadence):
    """TensorBoard writes every `update_freq` executions, and profiles a range of them."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self._interval = None if callback.update_freq == "epoch" else callback.update_freq
        self._profiled = internals.profiled_by(callback)
        self.reads_logs = self._interval is not None

    def wants(self, number: int) -> bool:
        return number in self._profiled or bool(self._interval and number % self._interval == 0)

    def next_after(self, number: int, executions: Executions) -> int | None:
        numbers = [_next_multiple(number, self._interval)] if self._interval else []
        if (profiled := max(number + 1, self._profiled.start)) in self._profiled:
            numbers.append(profiled)
        return min(numbers, default=None)

    def catch_up(self, executions: Executions) -> None:
        internals.set_executions_seen(self._callback, executions.done)


class _Mlflow(Cadence):
    """MLflow logs when the optimizer's `iterations` is a multiple of `log_every_n_steps`."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback

    def next_after(self, number: int, executions: Executions) -> int:
        if getattr(self._callback, "model", None) is None:  # It is new, and has not begun yet.
            return number + 1
        optimizer = internals.innermost(self._callback.model.optimizer)
        accumulated = optimizer.gradient_accumulation_steps or 1
        period = accumulated * self._callback.log_every_n_steps
        phase = (int(internals.schedule_count(optimizer)) + 1) % period
        return executions.number_after(0 if phase < accumulated else period - phase)


class _Wandb(Cadence):
    """W&B logs when the batch's index in its epoch is a multiple of `log_freq`."""

    def __init__(self, callback: Callback) -> None:
        self._interval = callback.log_freq

    def next_after(self, number: int, executions: Executions) -> int | None:
        # One round of remainders in this epoch and one in the next: if none is 0, none ever is.
        ahead = range(number + 1, number + 1 + 2 * self._interval)
        return next((n for n in ahead if executions.last_batch(n) % self._interval == 0), None)


def _next_multiple(number: int, interval: int) -> int:
    return (number // interval + 1) * interval


def _of_checkpoint(callback: Callback, size: int) -> Cadence | None:
    return None if callback.save_freq == "epoch" else _Saves(callback, size)


def _of_board(callback: Callback, size: int) -> Cadence | None:
    is_idle = callback.update_freq == "epoch" and not internals.profiled_by(callback)
    return None if is_idle else _Board(callback)


_KNOWN: dict[str, Callable[[Callback, int], Cadence | None]] = {
    "keras.ModelCheckpoint": _of_checkpoint,
    "keras.OrbaxCheckpoint": _of_checkpoint,
    "keras.ProgbarLogger": lambda *_: None,  # The engine shows the progress.
    "keras.TensorBoard": _of_board,
    "keras.TerminateOnNaN": lambda *_: None,  # The engine looks at each loop's loss.
    "mlflow.MlflowCallback": lambda one, _: _Mlflow(one) if one.log_every_n_steps else None,
    "wandb.WandbMetricsLogger": lambda one, _: _Wandb(one) if one.log_freq else None,
    "wandb.WandbModelCheckpoint": _of_checkpoint,
}
