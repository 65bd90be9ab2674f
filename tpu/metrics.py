"""The values that a step reports, on any back end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from budget import Engine

# A step may return this beside its metrics, to say what its batch weighs in their means.
BATCH_WEIGHT = "batch_weight"


def flat(logs: Any) -> Iterator[tuple[str, Any]]:
    """The named values in a step's logs, which Keras allows to be nested."""
    for name, value in logs.items() if isinstance(logs, dict) else ():
        if isinstance(value, dict):
            yield from flat(value)
        elif value is not None and not isinstance(value, str):
            yield name, value


def settled(values: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Floats, and arrays where there are several numbers, as Keras gives them to callbacks."""
    return {name: value.item() if value.size == 1 else value for name, value in values.items()}


class Logs:
    """What the steps last reported, for callbacks. It keeps vectors whole.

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
