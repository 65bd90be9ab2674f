"""What becomes of a batch on its way to a model: a nest of NumPy arrays."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from budget.errors import UsageError
from tpu.data.sparse import SparseRows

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
