"""Sorts out what kind of data a task was given, and refuses options that do not apply to it."""

from __future__ import annotations

import dataclasses
import inspect
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from budget.errors import UsageError, require_count
from tpu.data import checksums
from tpu.data.arrays import Arrays
from tpu.data.batches import Rules
from tpu.data.iterables import Iterated, Listed
from tpu.data.order import Order
from tpu.data.py_dataset import PyDatasetReader
from tpu.task import Task

BATCH_SIZE = 32
_KINDS = (
    "arrays as a tuple (x, y), a batched tf.data.Dataset, a keras.utils.PyDataset, or an "
    "iterable of batches"
)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A task's data. Each part is a `Reader`, or a dataset or function as it was given.

    Attributes:
        validation: The sets by name. A single one has the name "".
    """

    train: Any
    validation: Mapping[str, Any]
    shuffle: bool
    rules: Rules

    @classmethod
    def of(cls, task: Task, rules: Rules) -> Inputs:
        size = BATCH_SIZE if task.batch_size is None else task.batch_size
        require_count("batch_size", size)
        train = _train(task, int(size), rules)
        validation = {
            name: _validation(label(name), data, int(size), rules)
            for name, data in _named(task.validation).items()
        }
        if task.validation_split:
            train, validation[""] = _split(task, train)
        has_arrays = any(isinstance(one, Arrays) for one in (train, *validation.values()))
        if task.batch_size is not None and not has_arrays:
            raise _not_for("batch_size", "arrays", task, "which comes in batches already")
        return cls(train, validation, _shuffles(task, train), rules)

    def order(self, seed: int | None, agree: Callable[[Sequence[float]], Sequence[float]]) -> Order:
        """That of the training data."""
        return Order.shuffled(seed, agree) if self.shuffle else Order()

    def get_ready_to_go_back(self) -> str | None:
        """Returns why the training data cannot be read again, if there is a reason."""
        if isinstance(self.train, Iterated) and self.train.is_read_once:
            return (
                "`train` is a generator, which cannot be read again. Give a function from a step "
                "to the batches from there on, or an object whose __iter__ starts over"
            )
        return self.train.keep_the_start() if isinstance(self.train, PyDatasetReader) else None

    def start_over(self) -> None:
        """Makes the training data as a new job would find it."""
        if isinstance(self.train, Iterated | PyDatasetReader):
            self.train.start_over()

    def close(self) -> None:
        """Tells each `PyDataset` that its last epoch has ended."""
        for data in (self.train, *self.validation.values()):
            if isinstance(data, PyDatasetReader):
                data.close()

    def settings(self) -> dict[str, Any]:
        """What the weights depend on. None stands for what is not known."""
        arrays = self.train if isinstance(self.train, Arrays) else None
        is_counted = isinstance(self.train, PyDatasetReader | Listed)
        found: dict[str, Any] = {
            "shuffle": self.shuffle,
            "class_weight": str(self.rules.class_weight or "not set"),
            "the number of examples": arrays and arrays.examples,
            "the number of batches": self.train.length if is_counted else None,
        }
        if isinstance(self.train, Arrays | Listed):
            # Format 2 has a checksum by the first name of large arrays too, from a few rows.
            what = "examples" if arrays and arrays.are_small else "data"
            found[f"the checksum of the {what}"] = self.train.checksum
        for name, data in self.validation.items():
            if isinstance(data, Arrays):  # Other data is known only once it has been evaluated on.
                found |= checksums.of_validation(label(name), data.checksum)
        return found


def is_a_function(data: Any) -> bool:
    return callable(data) and not isinstance(data, Iterable)


def is_a_dataset(data: Any) -> bool:
    """Nothing can be one unless the user has imported TensorFlow."""
    return bool((tf := sys.modules.get("tensorflow")) and isinstance(data, tf.data.Dataset))


def _is_a_py_dataset(data: Any) -> bool:
    return bool((keras := sys.modules.get("keras")) and isinstance(data, keras.utils.PyDataset))


def label(name: str) -> str:
    """What messages call a validation set."""
    return f"validation[{name!r}]" if name else "validation"


def empty_dataset(name: str) -> UsageError:
    return UsageError(f"{name}: the dataset is empty; expected at least one batch.")


def _train(task: Task, batch_size: int, rules: Rules) -> Any:
    data = task.train
    if inspect.isgeneratorfunction(data) and not _takes_a_step(data):
        raise UsageError("train: expected a generator, got the function that makes it. Call it.")
    if is_a_function(data):
        return data
    if _is_a_py_dataset(data):
        return PyDatasetReader("train", data, rules, task.steps_per_epoch)
    return _reader("train", data, batch_size, rules)


def _takes_a_step(function: Any) -> bool:
    """One whose arguments all have defaults was more likely meant to be called."""
    return any(one.default is one.empty for one in inspect.signature(function).parameters.values())


def _validation(name: str, data: Any, batch_size: int, rules: Rules) -> Any:
    if _is_a_py_dataset(data):
        if data.num_batches is None:
            raise UsageError(f"{name}: expected a finite dataset, got an endless one.")
        return PyDatasetReader(name, data, rules)
    if isinstance(data, Iterator):
        return Listed.keeping(name, data, rules)
    return _reader(name, data, batch_size, rules)


def _reader(name: str, data: Any, batch_size: int, rules: Rules) -> Any:
    if is_a_dataset(data):
        return data
    if isinstance(data, tuple):
        return Arrays(name, rules.examples(name, data), batch_size, rules)
    is_list = isinstance(data, list)
    if is_list and all(map(_is_a_nest, data)):
        return Listed(name, data, rules)
    if is_list or hasattr(data, "shape") or isinstance(data, Mapping):
        raise UsageError(
            f"{name}: expected {_KINDS}, got {type(data).__name__}. Arrays go in one tuple, as in "
            "tpu.fit(model, (x, y), validation=(x_val, y_val)), and so does each batch of a list."
        )
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise UsageError(f"{name}: expected {_KINDS}, got {type(data).__name__}.")
    return Iterated(name, data, rules)


def _is_a_nest(batch: Any) -> bool:
    """A list of anything else could as well be `[x, y]`."""
    if isinstance(batch, list):
        return any(hasattr(part, "shape") or isinstance(part, Mapping) for part in batch)
    return isinstance(batch, tuple | Mapping) or dataclasses.is_dataclass(batch)


def _named(validation: Any) -> Mapping[str, Any]:
    if not isinstance(validation, Mapping):
        return {} if validation is None else {"": validation}
    if not (validation and all(isinstance(name, str) and name for name in validation)):
        raise UsageError(f"validation: expected names of sets as keys, got {list(validation)}.")
    return validation


def _split(task: Task, train: Any) -> tuple[Arrays, Arrays]:
    share = task.validation_split
    if not (isinstance(share, numbers.Real) and 0 < float(share) < 1):
        raise UsageError(f"validation_split: expected a share between 0 and 1, got {share!r}.")
    if task.validation is not None:
        raise UsageError("validation_split: validation is given too. Give one or the other.")
    if not isinstance(train, Arrays):
        raise _not_for("validation_split", "arrays", task, "so give validation instead")
    return train.split(float(share))


def _shuffles(task: Task, train: Any) -> bool:
    if task.shuffle not in (None, True, False):
        raise UsageError(f"shuffle: expected True or False, got {task.shuffle!r}.")
    is_finite = isinstance(train, PyDatasetReader) and task.train.num_batches is not None
    can = is_finite or isinstance(train, Arrays)
    if task.shuffle and not can:
        raise _not_for("shuffle", "arrays and a finite PyDataset", task, "which has its own order")
    return can and task.shuffle in (None, True)


def _not_for(option: str, kinds: str, task: Task, remark: str) -> UsageError:
    got = type(task.train).__name__.lstrip("_")
    return UsageError(f"{option} applies to {kinds}, and train is a {got}, {remark}.")
