"""Gives a loader its own copy of the process's random generators: Python's, NumPy's and torch's.

A loader shuffles and augments with them, and so does the validation set's, at moments that depend
on the clock. With a copy, its order follows from where it began alone.
"""

from __future__ import annotations

import functools
import random
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_END = object()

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
    """The copy is made at once. With `repeats`, every pass of every job begins from one seed.

    A pass's first read shows which generators the loader draws from. Others cost nothing after it.

    Args:
        turn: Held while the copy stands in for the process's generators. A job's loaders share it.
    """

    def __init__(self, turn: threading.Lock, *, repeats: bool) -> None:
        self._generators, self._turn, self.repeats = _generators(), turn, repeats
        self._first = {name: one.get() for name, one in self._generators.items()}
        self._states = dict(self._first)
        self._used: set[str] = set()

    def get_state(self) -> States:
        """How those that the loader has drawn from stood before its first pass."""
        return {name: self._first[name] for name in sorted(self._used)}

    def set_state(self, states: States) -> None:
        """Gives the first pass, which must not have begun, those of the run's first job."""
        self._first |= {name: state for name, state in states.items() if name in self._first}
        self._states = dict(self._first)

    def lent_to(self, batches: Iterator[Any]) -> Iterator[Any]:
        """One pass, which must not have begun."""
        read = functools.partial(next, batches, _END)
        batch = self.call(read, seed=0 if self.repeats else None, is_first=True)
        while batch is not _END:
            yield batch
            batch = self.call(read)

    def call(
        self, read: Callable[[], Any], *, seed: int | None = None, is_first: bool = False
    ) -> Any:
        """With a `seed`, what it draws follows from that. If it `repeats`, later calls go on so."""
        lent = {
            name: one for name, one in self._generators.items() if is_first or name in self._used
        }
        if not lent:
            return read()
        with self._turn:
            usual = {name: one.get() for name, one in lent.items()}
            for name, generator in lent.items():
                if seed is None:
                    generator.set(self._states[name])
                else:
                    generator.seed(seed)
            before = {name: one.get() for name, one in lent.items() if is_first}
            try:
                return read()
            finally:
                for name, generator in lent.items():
                    after = generator.get()
                    generator.set(usual[name])
                    if seed is None or self.repeats:
                        self._states[name] = after
                    if before.get(name, after) != after and name not in self._used:
                        self._used.add(name)
                        if not self.repeats:  # Or the process would draw the copy's numbers again.
                            generator.seed(zlib.crc32(repr(after).encode()))
