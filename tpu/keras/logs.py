"""The `logs` that callbacks get. Unlike the engine's metrics, they hold vectors whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from budget import Engine


class Logs:
    """A runner notes here what its steps last reported.

    Attributes:
        training, testing: The metrics of the last loop, and of the last evaluation so far.
    """

    def __init__(self) -> None:
        self.training: Mapping[str, Any] = {}
        self.testing: Mapping[str, Any] = {}
        self._shared: tuple[object, dict[str, Any]] = None, {}

    def of_training(self, engine: Engine) -> dict[str, Any]:
        # A checkpoint of format 1 holds the engine's metrics alone.
        return in_order(self.training or engine.train_metrics)

    def of_testing(self, prefix: str = "") -> dict[str, Any]:
        return in_order({prefix + name: value for name, value in self.testing.items()})

    def shared(self, side: str, step: int, fresh: dict[str, Any]) -> dict[str, Any]:
        """One dictionary for all calls on one side of a step, so each sees what others added."""
        if self._shared[0] != (side, step):
            self._shared = (side, step), fresh
        return self._shared[1]


def in_order(logs: Mapping[str, Any]) -> dict[str, Any]:
    """Keras hands them over in this order."""
    return {name: logs[name] for name in sorted(logs)}
