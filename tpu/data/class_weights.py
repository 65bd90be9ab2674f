"""`class_weight`: a sample weight for each label, from its class."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from budget.errors import UsageError


@dataclasses.dataclass(frozen=True)
class ClassWeights:
    """A class that is not named has the weight 1."""

    weights: Mapping[int, float]
    model: keras.Model

    @classmethod
    def read(cls, given: Any, model: keras.Model) -> ClassWeights:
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

    def added_to(self, batch: Any) -> Any:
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
