"""Gives a loader its own copy of the process's random generators: Python's, NumPy's and torch's.

A loader shuffles and augments with them, and so do the validation set's loader and a user's hooks,
at moments that depend on the clock. With a copy, its order follows from where it began alone.
"""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

_END = object()
# Held while a loader's copy stands in for the process's generators.
_STANDING_IN = threading.RLock()

States = Mapping[str, Any]


def _generators() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    """How to get each one's state as JSON values, and how to set it."""

    def of_python() -> list[Any]:
        version, words, spare = random.getstate()
        return [version, list(words), spare]

    def of_numpy() -> dict[str, Any]:
        state: Any = np.random.get_state(legacy=False)
        return state | {
            "state": {name: np.asarray(x).tolist() for name, x in state["state"].items()}
        }

    found: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
        "python": (of_python, lambda state: random.setstate((state[0], tuple(state[1]), state[2]))),
        "numpy": (of_numpy, np.random.set_state),
    }
    if torch := sys.modules.get("torch"):
        found["torch"] = (
            lambda: torch.get_rng_state().numpy().tobytes().hex(),
            lambda state: torch.set_rng_state(
                torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)
            ),
        )
    return found


class OwnGenerators:
    """The copy is made at once. With `repeats`, each pass begins from that same state."""

    def __init__(self, *, repeats: bool) -> None:
        self._generators, self._repeats = _generators(), repeats
        with _STANDING_IN:
            self._first = {name: get() for name, (get, _) in self._generators.items()}
        self._states = dict(self._first)
        self._used: set[str] = set()

    def get_state(self) -> States:
        """How those that the loader has drawn from stood before its first pass."""
        return {name: self._first[name] for name in sorted(self._used)}

    def set_state(self, states: States) -> bool:
        """Goes back to before the first pass, and returns whether this job began otherwise."""
        known = {name: state for name, state in states.items() if name in self._first}
        if differs := any(self._first[name] != state for name, state in known.items()):
            self._first |= known
            self._states = dict(self._first)
        self._used |= known.keys()
        return differs

    def lent_to(self, batches: Iterator[Any]) -> Iterator[Any]:
        """One pass, which must not have begun. It pays only for as long as it goes on drawing."""
        if self._repeats:
            self._states = dict(self._first)
        drawing = list(self._states)
        while drawing:
            with _STANDING_IN:
                batch, drawing = self._next(batches, drawing)
            if batch is _END:
                return
            yield batch
        yield from batches

    def _next(self, batches: Iterator[Any], names: list[str]) -> tuple[Any, list[str]]:
        usual, before = self._swap({name: self._states[name] for name in names}), dict(self._states)
        try:
            batch = next(batches, _END)
        finally:
            self._states |= self._swap(usual)
        drawn = [name for name in names if self._states[name] != before[name]]
        self._used.update(drawn)
        return batch, drawn

    def _swap(self, states: States) -> dict[str, Any]:
        replaced = {name: self._generators[name][0]() for name in states}
        for name, state in states.items():
            self._generators[name][1](state)
        return replaced
