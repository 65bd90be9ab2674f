"""What becomes of a batch on its way to a Keras model: `model.fit`'s rules."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from budget.errors import UsageError
from tpu.data.batches import Rules, holds_text, lists_examples, with_rows
from tpu.task import Task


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


class KerasRules(Rules):
    """Takes `(x[, y[, weights]])` as `model.fit` does."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        model, unpack = task.model, keras.utils.unpack_x_y_sample_weight
        # keras-hub's tasks have both, and do this in their own `fit`.
        if hasattr(model, "preprocess_samples") and getattr(model, "preprocessor", 1) is not None:
            self.preprocess = lambda batch: model.preprocess_samples(*unpack(batch))
        if task.class_weight is not None:
            self.class_weight = _ClassWeights.read(task.class_weight, model)

    def batch(self, name: str, data: Any) -> Any:
        return self.map(np.asarray, self.examples(name, data))

    def examples(self, name: str, data: Any) -> Any:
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


@dataclasses.dataclass(frozen=True)
class _ClassWeights:
    """Gives each label the sample weight of its class. One that is not named has the weight 1."""

    weights: Mapping[int, float]
    model: keras.Model

    @classmethod
    def read(cls, given: Any, model: keras.Model) -> _ClassWeights:
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            weights = {int(key): float(weight) for key, weight in given.items()}
            if min(weights) >= 0 and all(map(math.isfinite, weights.values())):
                return cls(dict(sorted(weights.items())), model)
        raise UsageError(
            "class_weight: expected a weight for each class index, such as {0: 1.0, 1: 5.0}, got "
            f"{given!r}."
        )

    def __repr__(self) -> str:
        return repr(self.weights)

    def __call__(self, batch: Any) -> Any:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        if weights is not None:
            raise UsageError(
                "class_weight: the data has sample weights too. Give one or the other."
            )
        if y is None or keras.tree.is_nested(y):
            raise _no_labels(f"one array of labels, got {'none' if y is None else 'several'}")
        classes = ops.cast(y, "float32")
        if len(y.shape) > 1 and (y.shape[-1] == 1 or self._ends_in_classes(y)):
            is_one_hot = ops.shape(y)[-1] > 1
            classes = ops.where(is_one_hot, ops.cast(ops.argmax(y, -1), "float32"), classes[..., 0])
        classes = ops.cast(ops.round(classes), "int32")
        other = max(self.weights) + 1  # The last entry serves every class that is not named.
        table = np.array(
            [self.weights.get(one, 1.0) for one in range(other + 1)], keras.config.floatx()
        )
        return x, y, ops.take(table, ops.where((classes >= 0) & (classes < other), classes, other))

    def _ends_in_classes(self, y: Any) -> bool:
        """Whether the last axis of the labels is one-hot. Otherwise it counts tokens or pixels."""
        loss = str(
            getattr(self.model.loss, "name", getattr(self.model.loss, "__name__", self.model.loss))
        )
        if "categorical" in loss.lower():
            return "sparse" not in loss.lower()
        with contextlib.suppress(AttributeError, ValueError):  # It is not built from an `Input`.
            [output] = self.model.outputs
            return len(output.shape) == len(y.shape)
        if keras.backend.is_float_dtype(y.dtype) and "binary" not in loss.lower():
            return True
        raise _no_labels(
            f"a loss whose name says whether labels of the shape {tuple(y.shape)} are one-hot, "
            f"got {loss!r}"
        )


def _no_labels(expected: str) -> UsageError:
    return UsageError(
        f"class_weight: expected {expected}. Give sample weights instead: (x, y, weights)."
    )
