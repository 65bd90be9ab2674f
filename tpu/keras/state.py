"""The variables that Keras knows a model to have."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras
from keras import ops

from tpu.keras import internals
from tpu.keras.places import Reach, places_of, renumbered


def optimizers_by_path(model: keras.Model) -> dict[str, keras.Optimizer]:
    """Each optimizer with a rate, wherever the model keeps it. The compiled one comes first."""
    found = _parts_by_path(model, keras.Optimizer)
    wrapped = [inner for one in found.values() if (inner := internals.innermost(one)) is not one]
    return {
        "optimizer" if one is model.optimizer else path: one
        for path, one in sorted(found.items(), key=lambda item: item[1] is not model.optimizer)
        if one not in wrapped and not internals.members_of(one)
    }


def by_rate_column(optimizers: Mapping[str, keras.Optimizer]) -> dict[str, keras.Optimizer]:
    """Optimizers by path, as those that hold their rates, by the names that the logs give them."""
    return {
        f"learning_rate_{path}" if index else "learning_rate": internals.innermost(one)
        for index, (path, one) in enumerate(optimizers.items())
    }


def metric_variables_of(model: keras.Model) -> list[keras.Variable]:
    """Also those of metrics that Keras does not list."""
    metrics = _parts_by_path(model, keras.Metric).values()
    return [*model.metrics_variables, *(variable for one in metrics for variable in one.variables)]


def _parts_by_path(model: keras.Model, kind: type) -> dict[str, Any]:
    places = itertools.takewhile(lambda place: place.reach < Reach.BORROWED, places_of(model))
    return {path: value for path, value, _ in places if isinstance(value, kind)}


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Those that the model holds directly, in the order that checkpoints of format 1 rely on."""
    found = [model.optimizer]
    for _, value in sorted(vars(model).items()):
        found += value if isinstance(value, list | tuple) else [value]
    return list({id(one): one for one in found if isinstance(one, keras.Optimizer)}.values())


def groups_of(model: keras.Model) -> dict[str, list[keras.Variable]]:
    """A variable belongs to the first group that lists it. `other` holds the random seeds."""
    return {
        "metrics": model.metrics_variables,
        "weights": model.weights,
        "optimizer": [variable for one in optimizers_of(model) for variable in one.variables],
        "other": model.variables,
    }


def weights_are_finite(model: keras.Model) -> Any:
    """As a tensor. An infinity in a weight that is not trained may be a mask, there on purpose."""
    faults = [
        ops.any(ops.logical_not(ops.isfinite(weight)) if weight.trainable else ops.isnan(weight))
        for weight in model.weights
        if keras.backend.is_float_dtype(weight.dtype)
    ]
    return ops.logical_not(ops.any(ops.stack([False, *faults])))


def given_names(model: keras.Model) -> Iterator[tuple[keras.Variable, str]]:
    """The weights of the layers that the user has named, and their optimizers' averages."""
    by_path = {}
    for layer in filter(_is_named, internals.layers_of(model)):
        weights = internals.own_weights_of(layer)
        for weight, own in zip(weights, renumbered([one.name for one in weights]), strict=True):
            by_path[weight.path.replace("/", "_")] = name = f"{layer.name}/{own}"
            yield weight, name
    for path, optimizer in optimizers_by_path(model).items():
        for average in optimizer.variables:  # Each is named after its weight's path.
            for cut in re.finditer("_", average.name):
                if of_weight := by_path.get(average.name[: cut.start()]):
                    yield average, f"{of_weight} {path}{average.name[cut.start() :]}"


def _is_named(layer: keras.Layer) -> bool:
    """Keras's own names are the class's, with a number that counts the layers of the process."""
    stem = re.sub(r"_\d+$", "", layer.name)
    return stem.replace("_", "") != type(layer).__name__.lower().replace("_", "")
