"""Calls callbacks' batch methods where `model.fit` would, and cuts loops only where they act.

`model.fit` calls them around each *execution*: `steps_per_execution` steps, counted from the start
of the epoch, or as many as the epoch has left. Executions are numbered from 1, over the whole run.
"""

from __future__ import annotations

import dataclasses
import math
import string
from collections.abc import Iterator

from keras.callbacks import Callback

from budget import Engine, Hook, Trigger
from budget.log import logger
from budget.overrides import overrides
from budget.progress import Progress
from tpu.keras import internals
from tpu.keras.caller import Caller
from tpu.metrics import Logs

_BEGIN = ("on_train_batch_begin", "on_batch_begin")
_END = ("on_train_batch_end", "on_batch_end")
_TEST = ("on_test_batch_begin", "on_test_batch_end")


@dataclasses.dataclass(frozen=True)
class Executions:
    """Executions of `size` steps, as seen from `now`."""

    size: int
    now: Progress

    @property
    def done(self) -> int:
        return self.now.epoch * self._per_epoch + self._steps_in_epoch // self.size

    @property
    def is_between_two(self) -> bool:
        return self._steps_in_epoch % self.size == 0

    def first_batch(self, number: int) -> int:
        return self._place(number)[1]

    def last_batch(self, number: int) -> int:
        """As Keras counts it, even where the epoch ends before that batch."""
        return self.first_batch(number) + self.size - 1

    def steps_before(self, number: int) -> int:
        epoch, batch = self._place(number)
        return (self.now.step_at(epoch) or 0) + batch

    def number_after(self, steps: int) -> int:
        """The execution that takes the next step, once `steps` more are done."""
        later = dataclasses.replace(self.now, step=self.now.step + steps)
        return Executions(self.size, later).done + 1

    def _place(self, number: int) -> tuple[int, int]:
        if not self._per_epoch:
            return self.now.epoch, (number - 1) * self.size
        epoch, index = divmod(number - 1, self._per_epoch)
        return epoch, index * self.size

    @property
    def _per_epoch(self) -> int:
        """0 while no epoch has an end."""
        return math.ceil((self.now.steps_per_epoch or 0) / self.size)

    @property
    def _steps_in_epoch(self) -> int:
        return self.now.step - (self.now.step_at(self.now.epoch) or 0)


class Cadence:
    """The executions around which a callback does something. This one stands for all of them.

    Attributes:
        size: The steps in an execution.
        acts: Whether its train batch methods ever need a call.
        reads_logs: Whether what it does there depends on the logs.
    """

    acts = reads_logs = True

    def __init__(self, callback: Callback, size: int) -> None:
        self.callback, self.size = callback, size

    def next_after(self, number: int, executions: Executions) -> int | None:
        """The next execution around which it is called."""
        return number + 1

    def wants(self, number: int, executions: Executions) -> bool:
        return self.next_after(number - 1, executions) == number

    def catch_up(self, executions: Executions) -> None:
        """Makes up for the calls that were left out, just before the next one."""


class _Never(Cadence):
    acts = False


class _Saves(Cadence):
    """A checkpoint callback saves once it has seen `save_freq` batches, and counts afresh."""

    def __init__(self, callback: Callback, size: int) -> None:
        super().__init__(callback, size)
        self.acts = callback.save_freq != "epoch"
        pattern = string.Formatter().parse(getattr(callback, "filepath", "") if self.acts else "")
        metrics = {field for _, field, _, _ in pattern} - {None, "epoch", "batch"}
        self.reads_logs = bool(callback.save_best_only or metrics)

    def next_after(self, number: int, executions: Executions) -> int:
        return _next_multiple(number, max(1, math.ceil(self.callback.save_freq / self.size)))

    def catch_up(self, executions: Executions) -> None:
        done = executions.done
        internals.make_save_due(self.callback, executions.last_batch(done), done * self.size)


class _Board(Cadence):
    """TensorBoard writes every `update_freq` executions, and profiles a range of them."""

    def __init__(self, callback: Callback, size: int) -> None:
        super().__init__(callback, size)
        self._interval = None if callback.update_freq == "epoch" else callback.update_freq
        self._profiled = internals.profiled_by(callback)
        self.reads_logs = self._interval is not None
        self.acts = self.reads_logs or bool(self._profiled)

    def next_after(self, number: int, executions: Executions) -> int | None:
        numbers = [_next_multiple(number, self._interval)] if self._interval else []
        if (profiled := max(number + 1, self._profiled.start)) in self._profiled:
            numbers.append(profiled)
        return min(numbers, default=None)

    def catch_up(self, executions: Executions) -> None:
        internals.set_executions_seen(self.callback, executions.done)


class _Mlflow(Cadence):
    """MLflow logs when the optimizer's `iterations` is a multiple of `log_every_n_steps`."""

    def __init__(self, callback: Callback, size: int) -> None:
        super().__init__(callback, size)
        self.acts = bool(callback.log_every_n_steps)

    def next_after(self, number: int, executions: Executions) -> int:
        if getattr(self.callback, "model", None) is None:  # It is new, and has not begun yet.
            return number + 1
        optimizer = internals.innermost(self.callback.model.optimizer)
        accumulated = optimizer.gradient_accumulation_steps or 1
        period = accumulated * self.callback.log_every_n_steps
        phase = (int(internals.update_count(optimizer)) + 1) % period
        return executions.number_after(0 if phase < accumulated else period - phase)

    def wants(self, number: int, executions: Executions) -> bool:
        return True  # The optimizer only tells what is still to come. MLflow looks for itself.


class _Wandb(Cadence):
    """W&B logs when the batch's index in its epoch is a multiple of `log_freq`."""

    def __init__(self, callback: Callback, size: int) -> None:
        super().__init__(callback, size)
        self.acts = bool(callback.log_freq)

    def next_after(self, number: int, executions: Executions) -> int | None:
        interval = self.callback.log_freq
        # One round of remainders in this epoch and one in the next: if none is 0, none ever is.
        ahead = range(number + 1, number + 1 + 2 * interval)
        return next((n for n in ahead if executions.last_batch(n) % interval == 0), None)


_KNOWN: dict[str, type[Cadence]] = {
    "keras.ModelCheckpoint": _Saves,
    "keras.OrbaxCheckpoint": _Saves,
    "keras.ProgbarLogger": _Never,  # The engine shows the progress.
    "keras.TensorBoard": _Board,
    "keras.TerminateOnNaN": _Never,  # The engine looks at each loop's loss.
    "mlflow.MlflowCallback": _Mlflow,
    "wandb.WandbMetricsLogger": _Wandb,
    "wandb.WandbModelCheckpoint": _Saves,
}


def cadence_of(callback: Callback, size: int) -> Cadence:
    authors = _authors(callback, *_BEGIN, *_END)
    if not authors:
        return _Never(callback, size)
    return (_KNOWN.get(min(authors), Cadence) if len(authors) == 1 else Cadence)(callback, size)


def goes_by_steps(callback: Callback, size: int) -> bool:
    """Whether it is a known callback with a frequency in steps, which needs no epochs."""
    return (cadence := cadence_of(callback, size)).acts and type(cadence) is not Cadence


def watches_test_batches(callback: Callback) -> bool:
    """During training, the known callbacks do nothing there that shows."""
    return bool(_authors(callback, *_TEST) - _KNOWN.keys())


def hooks_for(
    name: str, callback: Callback, size: int, caller: Caller, logs: Logs
) -> Iterator[Hook]:
    """The hooks that `callback` needs, if any. `size` is the model's `steps_per_execution`."""
    trigger = one if isinstance(one := getattr(callback, "trigger", None), Trigger) else None
    # Its own trigger names single steps, as a hook's does.
    cadence = Cadence(callback, 1) if trigger else cadence_of(callback, size)
    wants_all = type(cadence) is Cadence
    if wants_all and cadence.size > 1:  # With single steps, the engine gives this warning.
        logger.warning(
            "%s has a batch method, so each loop is at most the %d steps of steps_per_execution, "
            "which may be slow. Give it a trigger that says which steps it wants.",
            name,
            size,
        )
    for methods, kind, edges in ((_BEGIN, _Begin, Begins), (_END, _End, Ends)):
        if cadence.acts and overrides(callback, Callback, *methods):
            hook = kind(f"{name}.{methods[0]}", cadence, caller, logs)
            hook.trigger = trigger if wants_all and cadence.size == 1 else edges(cadence)
            yield hook


@dataclasses.dataclass(frozen=True)
class Begins(Trigger):
    """Fires on the first step of each execution that `cadence` wants."""

    cadence: Cadence

    def fires(self, before: Progress, after: Progress) -> bool:
        executions = Executions(self.cadence.size, before)
        return executions.is_between_two and self.cadence.wants(executions.done + 1, executions)

    def next_step(self, now: Progress) -> int | None:
        executions = Executions(self.cadence.size, now)
        begun = executions.done + (not executions.is_between_two)
        number = self.cadence.next_after(begun, executions)
        return None if number is None else executions.steps_before(number) + 1


@dataclasses.dataclass(frozen=True)
class Ends(Trigger):
    """Fires on the last step of each execution that `cadence` wants."""

    cadence: Cadence

    def fires(self, before: Progress, after: Progress) -> bool:
        executions = Executions(self.cadence.size, after)
        return executions.is_between_two and self.cadence.wants(executions.done, executions)

    def next_step(self, now: Progress) -> int | None:
        executions = Executions(self.cadence.size, now)
        number = self.cadence.next_after(executions.done, executions)
        return None if number is None else executions.steps_before(number + 1)


class _BatchHook(Hook):
    def __init__(self, name: str, cadence: Cadence, caller: Caller, logs: Logs) -> None:
        super().__init__(name)
        self.wants_running_metrics = cadence.reads_logs
        self._cadence, self._caller, self._logs = cadence, caller, logs

    def _catch_up(self, engine: Engine) -> Executions:
        executions = Executions(self._cadence.size, engine.progress)
        self._cadence.catch_up(executions)
        return executions


class _Begin(_BatchHook):
    def before_train_iter(self, engine: Engine) -> None:
        executions, callback = self._catch_up(engine), self._cadence.callback
        batch = executions.first_batch(executions.done + 1)
        logs = self._logs.shared("begin", engine.iter, {})
        self._caller.call(engine, [callback], "on_train_batch_begin", batch, logs=logs)


class _End(_BatchHook):
    def after_train_iter(self, engine: Engine) -> None:
        executions, callback = self._catch_up(engine), self._cadence.callback
        batch = executions.last_batch(executions.done)
        logs = self._logs.shared("end", engine.iter, self._logs.of_training(engine))
        self._caller.call(engine, [callback], "on_train_batch_end", batch, logs=logs)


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


def _next_multiple(number: int, interval: int) -> int:
    return (number // interval + 1) * interval
