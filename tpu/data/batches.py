"""What becomes of a batch on its way to a model: a nest of NumPy arrays."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from budget.errors import UsageError

_SCALARS = (str, bytes, int, float, np.generic)


class Rules(abc.ABC):
    """How a kind of model takes its batches.

    Attributes:
        preprocess: What the model's own `fit` would do to each batch, if anything.
        class_weight: Adds sample weights to a training batch, if that was asked for.
        turn: For the loaders of the job that these rules were made for. See `OwnGenerators`.
    """

    preprocess: Callable[[Any], Any] | None = None
    class_weight: Callable[[Any], Any] | None = None

    def __init__(self) -> None:
        self.turn = threading.Lock()

    @abc.abstractmethod
    def batch(self, name: str, data: Any) -> Any:
        """The same nest with NumPy arrays in it. None is copied."""

    @abc.abstractmethod
    def examples(self, name: str, data: Any) -> Any:
        """The same for arrays that are yet to be cut into batches."""

    @abc.abstractmethod
    def map(self, function: Callable[[Any], Any], nest: Any) -> Any: ...

    @abc.abstractmethod
    def leaves(self, nest: Any) -> list[Any]: ...

    def cast(self, examples: np.ndarray) -> np.ndarray:
        """Rows that are taken from arrays, in the type that the model wants."""
        return examples


def lists_examples(part: Any) -> bool:
    """Whether this is one array written as Python lists, and no list of a model's inputs."""
    if not isinstance(part, tuple | list):
        return False
    if not part or isinstance(part[0], _SCALARS):
        return True
    return isinstance(part, list) and isinstance(part[0], list) and lists_examples(part[0])


def with_rows(name: str, part: Any) -> Any:
    """An array with a row for each example. A sparse one stays so until rows are taken from it."""
    array = SparseRows.of(part) or as_array(name, part)
    if not array.ndim:
        raise UsageError(f"{name}: expected arrays with a row for each example, got {part!r}.")
    return array


def as_array(name: str, part: Any) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):
        # As objects, or each string would take the room of the longest.
        is_text = isinstance(part, tuple | list) and part and _is_text(part[0])
        array = np.asarray(
            part.detach() if hasattr(part, "detach") else part, object if is_text else None
        )
        if array.dtype != object or all(map(_is_text, array.flat)):
            return array
        if all(isinstance(one, int | float | np.number | np.bool_) for one in array.flat):
            return np.array(array.tolist())  # A table whose columns differ in type.
    raise UsageError(
        f"{name}: expected arrays of numbers or of strings, with no ragged rows or missing values, "
        f"got {type(part).__name__}: {str(part)[:60]!r}. Pad or fill them, or give a "
        "tf.data.Dataset."
    )


def _is_text(value: object) -> bool:
    return isinstance(value, str | bytes)


def holds_text(array: np.ndarray) -> bool:
    return array.dtype.kind in "OSUT"


class SparseRows:
    """A sparse array of SciPy, TensorFlow or JAX, which becomes dense a batch at a time.

    It is like a NumPy array, as far as rows are taken from it. `np.asarray` makes it dense.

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
