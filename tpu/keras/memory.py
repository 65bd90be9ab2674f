"""What callbacks have learned and logged, for a checkpoint to keep."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
from keras.callbacks import Callback

from budget.callbacks import FineCSVLogger
from budget.store.files import Drivers, Location
from tpu.keras import internals, monitors

LOGGERS = (keras.callbacks.CSVLogger, FineCSVLogger)


class Memory:
    """Keeps each callback's state by its class and count, so that a new kind mixes nothing up."""

    def __init__(self, callbacks: Iterable[Callback], drivers: Drivers | None) -> None:
        self._callbacks = {f"{name}:{count}": one for name, count, one in counted(callbacks)}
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
        if isinstance(callback, LOGGERS) and (log := self._log_of(callback)).exists():
            state["lines"] = log.read().count(b"\n")
        return state

    def _log_of(self, logger: Callback) -> Location:
        return Location.at(str(logger.filename), self._drivers)


def counted(callbacks: Iterable[Callback]) -> Iterator[tuple[str, int, Callback]]:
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
