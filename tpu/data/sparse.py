"""Sparse arrays of SciPy, TensorFlow and JAX, which become dense a batch at a time."""

from __future__ import annotations

from typing import Any

import numpy as np


class SparseRows:
    """Like a NumPy array, as far as rows are taken from it. `np.asarray` makes it dense.

    Args:
        places: For each of `values`, its index along each axis.
    """

    def __init__(self, places: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> None:
        order = np.argsort(places[:, 0], kind="stable")
        self.places, self.values = places[order], values[order]
        self.shape, self.ndim, self.dtype = shape, len(shape), values.dtype
        self.nbytes = int(np.prod(shape)) * values.itemsize
        self._starts = np.searchsorted(self.places[:, 0], np.arange(shape[0] + 1))

    @classmethod
    def of(cls, array: Any) -> SparseRows | None:
        if hasattr(array, "tocoo"):
            array = array.tocoo()
            return cls(np.stack([array.row, array.col], axis=1), array.data, array.shape)
        if hasattr(array, "dense_shape"):
            return cls(np.asarray(array.indices), np.asarray(array.values), tuple(array.shape))
        if hasattr(array, "nse"):
            return cls(np.asarray(array.indices), np.asarray(array.data), array.shape)
        return None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray | slice) -> SparseRows:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        counts = self._starts[rows + 1] - self._starts[rows]
        offsets = np.repeat(self._starts[rows] - (np.cumsum(counts) - counts), counts)
        taken = offsets + np.arange(counts.sum())
        places = self.places[taken]
        places[:, 0] = np.repeat(np.arange(len(rows)), counts)
        return SparseRows(places, self.values[taken], (len(rows), *self.shape[1:]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        dense = np.zeros(self.shape, dtype or self.dtype)
        np.add.at(dense, tuple(self.places.T), self.values)
        return dense
