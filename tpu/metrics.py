"""The values that a step reports, on any back end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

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
