"""The means of what a loop logs, taken with one wait for the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from budget.errors import UsageError, shown
from budget.frameworks import loaded
from budget.frameworks.base import Framework


class _Series(NamedTuple):
    name: str
    framework: Framework
    kept: list[Any]


class Means:
    def __init__(self) -> None:
        self._series: list[_Series] = []
        # For each name: the type of its last value, what keeps such a one, and where.
        self._ways: dict[str, tuple[type, Callable[[Any], Any], list[Any]]] = {}

    def add(self, metrics: Mapping[str, Any]) -> None:
        """It runs at every step, so it does as little as it can."""
        for name in metrics:
            value, way = metrics[name], self._ways.get(name)
            try:
                if way and way[0] is type(value):
                    way[2].append(way[1](value))
                    continue
            except (RuntimeError, TypeError, ValueError):
                pass  # It is unlike the last.
            self._begin_a_series(name, value)

    def take(self) -> dict[str, float]:
        """Those since the last call."""
        totals: dict[str, tuple[float, int]] = {}
        for name, framework, kept in self._series:
            total, count = totals.get(name, (0.0, 0))
            totals[name] = total + framework.total(kept), count + len(kept)
        self._series, self._ways = [], {}
        return {name: total / count for name, (total, count) in totals.items()}

    def _begin_a_series(self, name: str, value: Any) -> None:
        framework = loaded.of_array(value) or loaded.NUMPY
        try:
            kept = [(keep := framework.keeper(value))(value)]
        except (TypeError, ValueError):
            raise UsageError(
                f"{name}: expected a number or an array of numbers, got {shown(value)}."
            ) from None
        self._series.append(_Series(name, framework, kept))
        self._ways[name] = type(value), keep, kept
