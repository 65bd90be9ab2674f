"""Where the values of a state wait while they may still be wanted back."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Callable

import numpy as np

from budget.store import headroom


class Shelf:
    """Room for `size` bytes: in the host's memory or, if that is short, in a file with no name."""

    def __init__(self, size: int) -> None:
        self._file = None if headroom.has_room_for(size) else tempfile.TemporaryFile()  # noqa: SIM115
        if self._file:
            weakref.finalize(self, self._file.close)

    def put(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        """Returns a function that gives a new array with these values, each time it is called."""
        if not self._file:
            return array.copy().copy
        start, shape, dtype = self._file.seek(0, os.SEEK_END), array.shape, array.dtype
        self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

        def read() -> np.ndarray:
            assert self._file
            self._file.seek(start)
            self._file.readinto((found := np.empty(shape, dtype)).reshape(-1).view(np.uint8).data)
            return found

        return read
