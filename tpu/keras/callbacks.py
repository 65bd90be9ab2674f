"""Runs Keras callbacks from the engine's hook points, as `model.fit` would call them."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
from keras.callbacks import Callback

from budget import Engine, EveryEpoch, Hook, Runner, Trigger
from budget.callbacks import FineCSVLogger, TimeStopping
from budget.errors import UsageError
from budget.log import logger
from budget.overrides import overrides
from budget.stops import Stop
from budget.store.files import Drivers, Location
from tpu.keras import batch_methods, export, internals, monitors
from tpu.keras.caller import Caller
from tpu.metrics import Logs, in_order
from tpu.task import Task

_LOGGERS = (keras.callbacks.CSVLogger, FineCSVLogger)
_EPOCH = ("on_epoch_begin", "on_epoch_end")


class Callbacks(Hook):
    """The hook that stands for a task's Keras callbacks, apart from their train batch methods.

    If a job stops inside an epoch, the job that finishes the epoch calls `on_epoch_end`. It first
    calls `on_epoch_begin` again for callbacks without `set_state`, and undoes what that does to the
    model. `on_epoch_end` gets the `val_` logs of the epoch's last scheduled evaluation.

    Args:
        eval_every: As the user gave it.
        unchanged: Undoes what its block does to the training state.

    Attributes:
        batch_hooks: For those methods. They go after this hook.
        eval_every: Each epoch, if none was given and a callback acts on epochs or evaluations.
        caveats: Why the callbacks make the weights depend on timing.
    """

    def __init__(
        self,
        task: Task,
        runner: Runner,
        logs: Logs,
        eval_every: Trigger | None,
        unchanged: Callable[[], contextlib.AbstractContextManager[None]],
        drivers: Drivers | None,
    ) -> None:
        super().__init__("callbacks")
        self._model, self._logs, self._unchanged = task.model, logs, unchanged
        self._size = int(task.model.steps_per_execution)
        self._timers = _Timers([one for one in task.callbacks if isinstance(one, TimeStopping)])
        others = [one for one in task.callbacks if not isinstance(one, TimeStopping)]
        _check(others, runner, self._size)
        self._is_chief = runner.is_chief
        self._callbacks = [one for one in others if self._is_chief or not isinstance(one, _LOGGERS)]
        self._caller, self._memory = Caller(task.model), _Memory(self._callbacks, drivers)
        self.batch_hooks = [
            hook
            for name, count, one in _counted(others)
            for hook in batch_methods.hooks_for(
                f"{name}#{count + 1}" if count else name, one, self._size, self._caller, logs
            )
        ]
        self._wants_epochs = runner.has_epochs and _any_has(others, *_EPOCH)
        self._watchers = list(filter(batch_methods.watches_test_batches, others))
        self._joiners = [one for one in others if getattr(one, "joins_closing_evaluation", False)]
        self.joins_closing_evaluation = bool(self._joiners)
        self._keepers = [
            one for one in others if monitors.keeps_weights(one) and one not in self._joiners
        ]
        self.wants_finite_loss = any(
            isinstance(one, keras.callbacks.TerminateOnNaN) for one in others
        )
        self.replaces_last_weights = bool(self._keepers) and export.may_finalize(task.model, others)

        wants_tests = self._watchers or _any_has(others, *_EPOCH, "on_test_begin", "on_test_end")
        by_default = wants_tests and runner.has_epochs and runner.has_validation
        self.eval_every = eval_every or (EveryEpoch() if by_default else None)
        schedules = [stage.eval_every or self.eval_every for stage in task.stages]
        self._schedules = list(filter(None, schedules or [self.eval_every]))
        self.caveats = list(monitors.caveats_about(others, self._schedules))

        self._open_epoch: int | None = None
        self._unended_epoch: tuple[int, dict[str, Any]] | None = None
        self._val_logs: dict[str, Any] = {}  # Of the last evaluation in this epoch.
        self._epoch_logs: dict[str, Any] = {}
        self._eras: dict[str, int] = {}  # For each metric that is monitored: see `Engine.era_of`.
        self._scored_step: int | None = None  # Where an epoch last ended with a fresh evaluation.
        self._has_begun = False
        self._cleanup = contextlib.ExitStack()

    def listens_to(self, point: str) -> bool:
        if point.endswith("_train_epoch"):
            return self._wants_epochs
        if point.endswith("_val_iter"):
            return bool(self._watchers)
        if point == "judge_last_step":
            return bool(self._keepers)
        return super().listens_to(point)

    def before_launch(self, engine: Engine) -> None:
        self._engine = engine
        self._timers.start(engine)
        length = engine.iters_in_epoch
        for warning in monitors.warnings_about(self._callbacks, self._schedules, length):
            logger.warning("%s", warning)
        for callback in self._callbacks:
            if isinstance(callback, keras.callbacks.ModelCheckpoint) and not self._is_chief:
                scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory())
                callback.filepath = os.path.join(scratch, os.path.basename(callback.filepath))
        if not engine.is_resumed:
            self._begin()

    def before_loop(self, engine: Engine) -> None:
        self._begin()

    def _begin(self) -> None:
        """Calls `on_train_begin`. On a resume, that waits until the log files are cut back."""
        if self._has_begun:
            return
        engine, self._has_begun = self._engine, True
        self._model.stop_training = False
        epochs = engine.max_epochs or sys.maxsize
        for callback in self._callbacks:
            callback.set_model(self._model)
            callback.set_params({"verbose": 0, "epochs": epochs, "steps": engine.iters_in_epoch})
        self._send("on_train_begin")
        if not self._wants_epochs:
            self._send("on_epoch_begin", engine.epoch)

    def after_launch(self, engine: Engine) -> None:
        with self._cleanup:
            if engine.stop is Stop.NON_FINITE:  # The others might save the broken weights.
                for callback in self._callbacks:
                    if isinstance(callback, keras.callbacks.TerminateOnNaN):
                        callback.on_batch_end(engine.iter_in_epoch - 1, engine.train_metrics)
            if self._has_begun:
                self._end_training(self._epoch_logs or engine.metrics)
        self._timers.stop(engine)

    def _end_training(self, logs: dict[str, Any]) -> None:
        """Each gets to close its files, whichever fails."""
        errors = []
        for callback in self._callbacks:
            try:
                self._send("on_train_end", logs=logs, to=[callback])
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def before_train_epoch(self, engine: Engine) -> None:
        self._open_epoch = engine.epoch
        self._send("on_epoch_begin", engine.epoch)

    def after_train_epoch(self, engine: Engine) -> None:
        # Keras ends an epoch after its evaluation, which may only come in the next job.
        self._unended_epoch = engine.epoch, self._logs.of_training(engine)
        if not engine.evaluation_due:
            self._end_epoch(stale=self._val_logs)

    def before_val_epoch(self, engine: Engine) -> None:
        self._send("on_test_begin", to=self._joiners if engine.stop else None)

    def after_val_epoch(self, engine: Engine) -> None:
        to = self._joiners if engine.stop else None
        self._forget_void_scores()
        self._send("on_test_end", logs=self._logs.of_testing(), to=to)
        val_logs = self._logs.of_testing("val_")
        if engine.stop:  # Most callbacks that measure something do so in `on_epoch_end`.
            self._end_the_last_epoch(val_logs, self._joiners)
        else:
            self._val_logs = val_logs
            self._scored_step = engine.iter if self._unended_epoch else self._scored_step
            self._end_epoch(stale={})

    def judge_last_step(self, engine: Engine) -> None:
        """`model.fit` too ends the epoch in which it is stopped, with an evaluation."""
        is_in_an_epoch = self._open_epoch is not None
        if engine.iter and self._scored_step != engine.iter:
            self._forget_void_scores()
            due = [
                one for one in self._keepers if is_in_an_epoch or monitors.needs_evaluations(one)
            ]
            self._end_the_last_epoch(engine.val_metrics if engine.is_evaluated else {}, due)

    def _end_the_last_epoch(self, val_logs: dict[str, Any], to: Sequence[Callback]) -> None:
        engine = self._engine
        logs = in_order({**self._logs.of_training(engine), **val_logs})
        self._send(
            "on_epoch_end", engine.progress.epochs_at(max(0, engine.iter - 1)), logs=logs, to=to
        )

    def _forget_void_scores(self) -> None:
        self._begin()
        scorers = list(filter(monitors.needs_evaluations, self._callbacks))
        eras = {one.monitor: self._engine.era_of(one.monitor) for one in scorers}
        for callback in scorers:
            if eras[callback.monitor] != self._eras.get(callback.monitor, 0):
                monitors.forget_the_best(callback)
        self._eras = eras

    def before_val_iter(self, engine: Engine) -> None:
        if engine.iter_in_epoch % self._size == 0:
            self._send("on_test_batch_begin", engine.iter_in_epoch, to=self._watchers)

    def after_val_iter(self, engine: Engine) -> None:
        batch = engine.iter_in_epoch
        last = batch - batch % self._size + self._size - 1
        if batch == last or self.last_iter_in_epoch(engine):
            self._send("on_test_batch_end", last, logs=self._logs.of_testing(), to=self._watchers)

    def _end_epoch(self, stale: dict[str, Any]) -> None:
        if self._unended_epoch:
            (epoch, logs), self._unended_epoch = self._unended_epoch, None
            self._epoch_logs, self._val_logs = in_order({**logs, **self._val_logs}), {}
            self._open_epoch = None
            self._send("on_epoch_end", epoch, logs=self._epoch_logs, stale=stale)

    def _send(
        self,
        method: str,
        *index: int,
        logs: dict[str, Any] | None = None,
        stale: dict[str, Any] | None = None,
        to: Sequence[Callback] | None = None,
    ) -> None:
        self._begin()
        callbacks, logs = self._callbacks if to is None else to, {} if logs is None else logs
        self._caller.call(self._engine, callbacks, method, *index, logs=logs, stale=stale)

    def get_state(self) -> dict[str, Any]:
        return {
            "open_epoch": self._open_epoch,
            "unended_epoch": self._unended_epoch,
            "train_logs": self._logs.training,
            "val_logs": self._val_logs,
            "eras": self._eras,
            "scored_step": self._scored_step,
            "callbacks": self._memory.get_state(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        # In a job that goes back, the loggers have their files open.
        loggers = [one for one in self._callbacks if self._has_begun and isinstance(one, _LOGGERS)]
        for one in loggers:
            one.on_train_end()
        self._memory.cut_logs(state["callbacks"])
        for one in loggers:
            one.on_train_begin()
        self._open_epoch = None
        self._begin()  # It wipes what the callbacks have learned, so it comes first.
        if state["open_epoch"] is not None and self._wants_epochs:
            self._reopen_epoch(state["open_epoch"])
        self._unended_epoch, self._val_logs = state["unended_epoch"], state["val_logs"]
        self._logs.training = state.get("train_logs", {})
        self._eras, self._scored_step = state.get("eras", {}), state.get("scored_step")
        self._memory.set_state(state["callbacks"])

    def keeps_run_ended(self, state: dict[str, Any]) -> bool:
        return self._memory.has_stopped_early(state["callbacks"])

    def _reopen_epoch(self, epoch: int) -> None:
        """Lets callbacks note again what `on_epoch_end` will read. The model has had its turn."""
        self._open_epoch = epoch
        forgetful = [one for one in self._callbacks if not hasattr(one, "set_state")]
        with self._unchanged():
            self._send("on_epoch_begin", epoch, to=forgetful)


class _Timers:
    """Each `TimeStopping` becomes a time limit of the engine, and so needs no batch calls."""

    def __init__(self, timers: Sequence[TimeStopping]) -> None:
        self._timers = timers
        self._earliest: TimeStopping | None = None

    def start(self, engine: Engine) -> None:
        for timer in self._timers:
            timer.on_train_begin()
            if engine.limit_time(timer.seconds):
                self._earliest = timer

    def stop(self, engine: Engine) -> None:
        for timer in self._timers:
            if engine.stop is Stop.TIME_BUDGET and timer is self._earliest:
                timer.stopped_epoch = engine.epoch
            timer.on_train_end()


def _any_has(callbacks: Iterable[Callback], *methods: str) -> bool:
    return any(overrides(callback, Callback, *methods) for callback in callbacks)


def _check(callbacks: Iterable[Callback], runner: Runner, size: int) -> None:
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            raise UsageError("Leave out BackupAndRestore: the run resumes from model_dir.")
        needs_epochs = _any_has([callback], *_EPOCH) and not batch_methods.goes_by_steps(
            callback, size
        )
        if needs_epochs and not runner.has_epochs:
            raise UsageError(
                f"{type(callback).__name__} acts on epochs, but the training data is endless. "
                "Give steps_per_epoch."
            )


class _Memory:
    """What callbacks have learned and logged, by class and count: a new kind mixes nothing up."""

    def __init__(self, callbacks: Iterable[Callback], drivers: Drivers | None) -> None:
        self._callbacks = {f"{name}:{count}": one for name, count, one in _counted(callbacks)}
        self._drivers = drivers

    def get_state(self) -> dict[str, Any]:
        return {key: self._state_of(callback) for key, callback in self._callbacks.items()}

    def cut_logs(self, states: Mapping[str, Any]) -> None:
        """Drops the rows that were written after the checkpoint. Do it before the logs open."""
        for callback, state in self._paired(states):
            if "lines" in state:
                _keep_lines(self._log_of(callback), state["lines"])
                callback.append = True

    def set_state(self, states: Mapping[str, Any]) -> None:
        for callback, state in self._paired(states):
            learned = state["attributes"]
            vars(callback).update(learned)
            if "stopped_epoch" in learned and not monitors.has_stopped(callback, learned):
                callback.stopped_epoch = 0  # It has been given more patience.
            if "own" in state:
                callback.set_state(state["own"])

    def has_stopped_early(self, states: Mapping[str, Any]) -> bool:
        pairs = self._paired(states)
        return any(monitors.has_stopped(callback, state["attributes"]) for callback, state in pairs)

    def _paired(self, states: Mapping[str, Any]) -> list[tuple[Callback, Any]]:
        return [(one, states[key]) for key, one in self._callbacks.items() if key in states]

    def _state_of(self, callback: Callback) -> dict[str, Any]:
        state: dict[str, Any] = {"attributes": internals.learned_by(callback)}
        if hasattr(callback, "get_state"):
            state["own"] = callback.get_state()
        if isinstance(callback, _LOGGERS) and (log := self._log_of(callback)).exists():
            state["lines"] = log.read().count(b"\n")
        return state

    def _log_of(self, logger: Callback) -> Location:
        return Location.at(str(logger.filename), self._drivers)


def _counted(callbacks: Iterable[Callback]) -> Iterator[tuple[str, int, Callback]]:
    """Each callback with the name of its class, and how many of that name came before it."""
    names: list[str] = []
    for callback in callbacks:
        name = type(callback).__name__
        yield name, names.count(name), callback
        names.append(name)


def _keep_lines(log: Location, count: int) -> None:
    if log.exists():
        with log.replacing() as target, log.reading() as source:
            target.writelines(itertools.islice(source, count))
