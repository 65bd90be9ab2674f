"""Every kind of input as a reader of NumPy batches."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from budget.errors import UsageError
from tpu.backends.jax.batches import for_the_device, length_for, part_of
from tpu.backends.jax.plain_batches import PlainRules
from tpu.data.batches import Rules
from tpu.data.inputs import READERS, Inputs
from tpu.data.iterables import FromStep, Iterated
from tpu.data.stream import Reader
from tpu.jax_model import JaxModel
from tpu.task import Task

if TYPE_CHECKING:
    from tpu.backends.tensorflow.passes import Passes


def inputs_of(task: Task) -> Inputs:
    rules = PlainRules() if isinstance(task.model, JaxModel) else Rules()
    return Inputs.of(task, _dataset_type(), rules)


def reader_of(name: str, data: Any, rules: Rules) -> tuple[Reader, Passes | None]:
    """The reader and, for a `tf.data.Dataset`, what more is known of it."""
    if isinstance(data, READERS):
        return data, None
    if isinstance(data, _dataset_type()):
        from tpu.backends.tensorflow.passes import Passes

        return Iterated(name, passes := Passes(name, data), rules), passes
    return FromStep(name, functools.partial(_from_step, data), rules), None


def prepared(name: str, inputs: Inputs, batches: Iterable[Any]) -> Iterator[Any]:
    """Through the model's preprocessor, if it has one. Class weights are added on the device."""
    return (for_the_device(name, inputs.for_validation(batch)) for batch in batches)


def as_blocks(batches: Iterable[Any]) -> Iterator[Any]:
    return (part_of(batch, None) for batch in batches)


def blocks_of(name: str, passes: Passes, rules: Rules) -> Iterator[Any]:
    return (for_the_device(name, rules.batch(name, block)) for block in passes.blocks(length_for))


def _from_step(function: Callable[[int], Any], first: int) -> Iterable[Any]:
    batches = function(first)
    if not isinstance(batches, Iterable):
        raise UsageError(f"train: expected it to return batches, got {type(batches).__name__}.")
    return batches.as_numpy_iterator() if isinstance(batches, _dataset_type()) else batches


def _dataset_type() -> Any:
    """Nothing can be a dataset unless the user has imported TensorFlow."""
    tensorflow = sys.modules.get("tensorflow")
    return tensorflow.data.Dataset if tensorflow else type("NoDataset", (), {})
