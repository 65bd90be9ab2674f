"""What becomes of a batch on its way to a Keras model: `model.fit`'s rules."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from budget.errors import UsageError
from tpu.data.sparse import SparseRows

_SCALARS = (str, bytes, int, float, np.generic)


class _Absent(NamedTuple):
    """Stands for an optional input that is None. No tree has a leaf here."""


def with_nones(batch: Any) -> Any:
    """The batch as the step is to get it."""
    if isinstance(batch, _Absent):
        return None
    if type(batch) is dict:
        return {key: with_nones(part) for key, part in batch.items()}
    return (
        getattr(batch, "_make", tuple)(map(with_nones, batch))
        if isinstance(batch, tuple)
        else batch
    )


class Rules:
    """Takes `(x[, y[, weights]])` as `model.fit` does. Another kind of model has a subclass.

    Attributes:
        turn: For the loaders of the job that these rules were made for. See `OwnGenerators`.
    """

    def __init__(self) -> None:
        self.turn = threading.Lock()

    def batch(self, name: str, data: Any) -> Any:
        """The same nest with NumPy arrays in it. None is copied."""
        return self.map(np.asarray, self.examples(name, data))

    def examples(self, name: str, data: Any) -> Any:
        """The same for arrays that are yet to be cut into batches."""
        parts = list(data) if isinstance(data, tuple | list) else [data]
        if not 1 <= len(parts) <= 3:
            raise UsageError(
                f"{name}: expected (x,), (x, y) or (x, y, weights), got {len(parts)} parts."
            )
        while len(parts) > 1 and parts[-1] is None:
            parts.pop()
        x, y, weights = (*(_nest(name, part) for part in parts), None, None)[:3]
        if isinstance(weights, np.ndarray) and keras.tree.is_nested(y):
            weights = self.map(lambda _: weights, y)
        return keras.utils.pack_x_y_sample_weight(x, y, weights)

    def cast(self, examples: np.ndarray) -> np.ndarray:
        is_float = examples.dtype.kind == "f"
        return examples.astype(keras.config.floatx(), copy=False) if is_float else examples

    def map(self, function: Callable[[Any], Any], nest: Any) -> Any:
        return keras.tree.map_structure(function, nest)

    def leaves(self, nest: Any) -> list[Any]:
        return keras.tree.flatten(nest)


def _nest(name: str, part: Any) -> Any:
    if part is None or isinstance(part, _Absent):
        return _Absent()
    if isinstance(part, Mapping) and not hasattr(part, "shape"):
        return {key: _nest(name, value) for key, value in part.items()}
    if isinstance(part, tuple | list) and not lists_examples(part):
        return getattr(part, "_make", tuple)(_nest(name, value) for value in part)
    array = with_rows(name, part)
    is_series = hasattr(part, "iloc") and array.ndim == 1 and not holds_text(array)
    return array[:, None] if is_series else array  # `model.fit` takes a Series for a column.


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
