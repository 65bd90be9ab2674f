"""The processes that train one model together."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from budget.errors import UsageError, first_line


@dataclasses.dataclass(frozen=True)
class Cluster:
    """All of them must make the same calls. The default is one process.

    Attributes:
        exchange: Takes equally many bytes from each, and gives all of them, a row for each.
    """

    index: int = 0
    size: int = 1
    exchange: Callable[[np.ndarray], np.ndarray] = lambda own: own[None]

    def least(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        own = np.array(values, np.float64).view(np.uint8)
        return self._rows(own).view(np.float64).min(axis=0).tolist()

    def gather(self, content: bytes) -> list[bytes]:
        """Each one's content, by its index."""
        sizes = self._rows(np.array([len(content)], np.int64).view(np.uint8)).view(np.int64)[:, 0]
        padded = np.frombuffer(content.ljust(max(1, *sizes)), np.uint8).copy()
        return [row[:size].tobytes() for row, size in zip(self._rows(padded), sizes, strict=True)]

    def _rows(self, own: np.ndarray) -> np.ndarray:
        try:
            return np.ascontiguousarray(self.exchange(own))
        except RuntimeError as error:
            raise UsageError(
                f"Lost contact with another worker ({first_line(error)[:100]}). Start all workers "
                "again with the same command, to resume from the last checkpoint."
            ) from None
