"""Gives a loader its own copy of the process's random generators: Python's, NumPy's and torch's.

A loader shuffles and augments with them, and so do the validation set's loader and a user's hooks,
at moments that depend on the clock. With a copy, its order follows from where it began alone.
"""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_END = object()
# Held while a loader's copy stands in for the process's generators.
_STANDING_IN = threading.RLock()

States = Mapping[str, Any]


class _Generator(NamedTuple):
    """`get` gives its state as JSON values."""

    get: Callable[[], Any]
    set: Callable[[Any], object]
    seed: Callable[[int], object]


def _generators() -> dict[str, _Generator]:
    def of_python() -> list[Any]:
        version, words, spare = random.getstate()
        return [version, list(words), spare]

    def of_numpy() -> dict[str, Any]:
        state: Any = np.random.get_state(legacy=False)
        return state | {"state": {key: np.asarray(x).tolist() for key, x in state["state"].items()}}

    found = {
        "python": _Generator(
            of_python, lambda x: random.setstate((x[0], tuple(x[1]), x[2])), random.seed
        ),
        "numpy": _Generator(of_numpy, np.random.set_state, np.random.seed),
    }
    if torch := sys.modules.get("torch"):
        found["torch"] = _Generator(
            lambda: torch.get_rng_state().numpy().tobytes().hex(),
            lambda x: torch.set_rng_state(
                torch.frombuffer(bytearray.fromhex(x), dtype=torch.uint8)
            ),
            torch.default_generator.manual_seed,
        )
    return found


class OwnGenerators:
    """The copy is made at once. With `repeats`, every pass of every job begins from one seed."""

    def __init__(self, *, repeats: bool) -> None:
        self._generators, self._repeats = _generators(), repeats
        with _STANDING_IN:
            usual = {name: one.get() for name, one in self._generators.items()}
            for generator in self._generators.values() if repeats else ():
                generator.seed(0)
            self._first = self._swap(usual)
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
        replaced = {name: self._generators[name].get() for name in states}
        for name, state in states.items():
            self._generators[name].set(state)
        return replaced
