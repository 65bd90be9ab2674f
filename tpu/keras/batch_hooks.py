"""A hook for each batch method of a callback, so that the engine cuts loops where it is due."""

from __future__ import annotations

from collections.abc import Iterator

from keras.callbacks import Callback

from budget import Engine, Hook, Trigger
from budget.log import logger
from budget.overrides import overrides
from tpu.keras import cadences
from tpu.keras.caller import Caller
from tpu.keras.executions import Begins, Cadence, Ends, Executions
from tpu.keras.logs import Logs


def batch_hooks(
    name: str, callback: Callback, size: int, caller: Caller, logs: Logs
) -> Iterator[Hook]:
    """The hooks that `callback` needs, if any. `size` is the model's `steps_per_execution`."""
    trigger = getattr(callback, "trigger", None)
    cadence: Cadence | None
    if isinstance(trigger, Trigger):
        cadence, size = Cadence(), 1  # It names single steps, as a hook's does.
    else:
        cadence, trigger = cadences.cadence_of(callback, size), None
    if cadence is None:
        return
    wants_all = type(cadence) is Cadence
    if wants_all and size > 1:  # With single steps, the engine gives this warning.
        logger.warning(
            "%s has a batch method, so each loop is at most the %d steps of steps_per_execution, "
            "which may be slow. Give it a trigger that says which steps it wants.",
            name,
            size,
        )
    for methods, kind, edges in ((cadences.BEGIN, _Begin, Begins), (cadences.END, _End, Ends)):
        if overrides(callback, Callback, *methods):
            hook = kind(f"{name}.{methods[0]}", callback, size, cadence, caller, logs)
            hook.trigger = trigger if wants_all and size == 1 else edges(size, cadence)
            yield hook


class _BatchHook(Hook):
    def __init__(
        self, name: str, callback: Callback, size: int, cadence: Cadence, caller: Caller, logs: Logs
    ) -> None:
        super().__init__(name)
        self.wants_running_metrics = cadence.reads_logs
        self._callback, self._size, self._cadence = callback, size, cadence
        self._caller, self._logs = caller, logs

    def _catch_up(self, engine: Engine) -> Executions:
        executions = Executions(self._size, engine.progress)
        self._cadence.catch_up(executions)
        return executions


class _Begin(_BatchHook):
    def before_train_iter(self, engine: Engine) -> None:
        executions = self._catch_up(engine)
        batch = executions.first_batch(executions.done + 1)
        logs = self._logs.shared("begin", engine.iter, {})
        self._caller.call(engine, [self._callback], "on_train_batch_begin", batch, logs=logs)


class _End(_BatchHook):
    def after_train_iter(self, engine: Engine) -> None:
        executions = self._catch_up(engine)
        batch = executions.last_batch(executions.done)
        logs = self._logs.shared("end", engine.iter, self._logs.of_training(engine))
        self._caller.call(engine, [self._callback], "on_train_batch_end", batch, logs=logs)
