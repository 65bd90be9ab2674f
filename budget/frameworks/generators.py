"""The random generators that a loop may draw from, taken as one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from budget.frameworks import loaded


class Generators:
    """The process's own, and those that are added."""

    def __init__(self) -> None:
        self._all: dict[str, Any] = {}
        for framework in loaded.frameworks():
            self.add(framework.generators())

    def add(self, candidates: Mapping[str, Any]) -> None:
        """Takes those that are generators. Each must have the same name in every job."""
        found = {name: loaded.access(one) for name, one in candidates.items()}
        self._all |= {name: one for name, one in found.items() if one and one.seed}

    def get(self) -> dict[str, Any]:
        return {name: one.get() for name, one in self._all.items()}

    def set(self, states: Mapping[str, Any]) -> None:
        for name in self._all.keys() & states.keys():
            self._all[name].set(states[name])

    @contextlib.contextmanager
    def kept(self, seed: int | None = None) -> Iterator[None]:
        """What the block draws is given back. With a `seed`, it draws the same each time."""
        before = self.get()
        try:
            for offset, one in enumerate(() if seed is None else self._all.values()):
                one.seed(1000 * (seed or 0) + offset)
            yield
        finally:
            self.set(before)
