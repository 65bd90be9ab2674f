"""What the code says of a model's training, so that a resume can tell if that has changed.

The values are words that are the same in every process. Checkpoints hold them, so a change in
their wording would make each stored run look like another.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import numbers
import sys
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from budget import Stage
from budget.log import logger
from budget.overrides import overrides
from tpu.keras import internals
from tpu.keras.places import captured_by, is_library, renumbered
from tpu.keras.stages import RATE_SETTERS
from tpu.keras.state import optimizers_by_path
from tpu.task import Task

_RATE = "learning_rate"
_OWN_FUNCTION = "a function of your own"
_MAX_DEPTH = 6  # Objects may refer to each other in a circle.
_MAX_SHOWN = 8  # More numbers than this are given by their checksum.
_Values = Mapping[str, Any]
# For each model that a job has trained in this process: what the code said, and what the job left.
_AFTERMATH = weakref.WeakKeyDictionary[keras.Model, tuple[_Values, _Values]]()


class Settings:
    """Reads the model as the user's code made it, before a stage or a checkpoint changes it.

    Attributes:
        values: JSON values by name. None stands for one that is not known.
        caveats: What `override_restored` has changed, where no record shows it.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        now = _read(task)
        said, left = _AFTERMATH.get(task.model, ({}, {}))
        # What is still as the last job left it is the doing of callbacks and stages.
        untouched = {name: value for name, value in said.items() if now.get(name) == left.get(name)}
        edited = {name: value for name, value in now.items() if (name, value) not in left.items()}
        self.values: dict[str, Any] = untouched | edited
        self.caveats: list[str] = []

    @property
    def shaping(self) -> list[tuple[str, Any]]:
        """Those that show in the traced step too."""
        return sorted((item for item in self.values.items() if _shows_in_the_step(*item)), key=str)

    def note_the_end(self) -> None:
        """Lets a later job on this model object tell the code's changes from this job's own."""
        with contextlib.suppress(Exception):  # The device may be gone, and the rates with it.
            _AFTERMATH[self._task.model] = self.values, _read(self._task)

    def override_restored(self, earlier: _Values | None, stages_entered: int) -> None:
        """Lets a learning rate that was changed in the code win over the checkpoint's."""
        for path, optimizer in optimizers_by_path(self._task.model).items():
            names = [_rate_name(path)]
            if path == "optimizer":
                names += [f"stage {number + 1} {_RATE}" for number in range(stages_entered)]
            name, rate = _last_rate(self.values, names)
            if not isinstance(rate, float) or internals.schedule_of(optimizer):
                continue  # A schedule is code, and no checkpoint holds it.
            if earlier:
                wins = _last_rate(earlier, names) != (name, rate)
            else:
                wins = self._wins_without_a_record(name, rate, _rate_of(optimizer))
            if wins:
                internals.innermost(optimizer).learning_rate = rate

    def _wins_without_a_record(self, name: str, rate: float, restored: float) -> bool:
        """Format 1 has no record. A rate that nothing else can have changed, the code has."""
        task = self._task
        if np.float32(rate) == np.float32(restored):
            return False
        has_setup = any(stage.setup for stage in task.stages)
        has_own_step = overrides(task.model, keras.Model, "train_step")
        if task.callbacks or task.hooks or has_setup or has_own_step:
            logger.warning(
                "%s stays at the checkpoint's %s, and the code says %s. The checkpoint is too old "
                "to tell which of the two has changed. After this job, a change in the code wins.",
                name,
                restored,
                rate,
            )
            return False
        self.caveats.append(f"{name} was {restored}, and is now {rate}.")
        return True


def _shows_in_the_step(name: str, value: object) -> bool:
    is_a_variable = name.endswith(_RATE) and isinstance(value, float)
    # The count of trainable weights is not known before a model is built.
    return not (is_a_variable or name.startswith(("seed", "callbacks", "stage", "trainable")))


def _read(task: Task) -> dict[str, Any]:
    model, backend = task.model, keras.backend.backend()
    layers = internals.layers_of(model)
    return {
        "seed": internals.global_seed(),
        "loss": _loss(model),
        "precision": ", ".join(sorted({layer.dtype_policy.name for layer in layers})),
        "jit_compile": bool(model.jit_compile),
        "frozen layers": share_of([not layer.trainable for layer in layers]),
        "trainable weights": share_of([one.trainable for one in model.weights])
        if model.built
        else None,
        **dict(_optimizer_values(model)),
        "callbacks": ", ".join(_callbacks(task.callbacks)) or "none that sets weights or rates",
        **dict(_stage_values(task.stages)),
        "keras version": keras.__version__,
        f"{backend} version": sys.modules[backend].__version__,
    }


def share_of(flags: list[bool]) -> str:
    if all(flags) or not any(flags):
        return "all" if any(flags) else "none"
    return f"{sum(flags)} of {len(flags)} {checksum(str(flags))}"


def _loss(model: keras.Model) -> str:
    """The compiled loss, and those that a model keeps for its own `train_step`."""
    own = [
        f"{name}={describe(value)}"
        for name, value in internals.attributes_of(model)
        if isinstance(value, keras.Loss) and name != "loss" and not name.startswith("_")
    ]
    weights = internals.loss_weights_of(model)
    weighed = [] if weights is None else [f"loss_weights={describe(weights)}"]
    return ", ".join([describe(model.loss), *weighed, *own])


def _optimizer_values(model: keras.Model) -> Iterator[tuple[str, Any]]:
    for path, optimizer in optimizers_by_path(model).items():
        yield path, _optimizer(optimizer)
        yield _rate_name(path), _rate_of(optimizer)


def _optimizer(optimizer: keras.Optimizer) -> str:
    arguments = _arguments_of(optimizer) | internals.exclusions_of(optimizer)
    arguments.pop(_RATE, None)
    if (inner := internals.innermost(optimizer)) is not optimizer:
        arguments["inner_optimizer"] = _optimizer(inner)
    return _call(type(optimizer).__name__, arguments)


def _rate_name(path: str) -> str:
    return _RATE if path == "optimizer" else f"{path}.{_RATE}"


def _rate_of(optimizer: keras.Optimizer) -> Any:
    if schedule := internals.schedule_of(optimizer):
        return describe(schedule)
    # By way of text, so that float32's 0.001 does not read 0.0010000000474974513.
    return float(str(keras.ops.convert_to_numpy(internals.innermost(optimizer).learning_rate)))


def _last_rate(values: _Values, names: Sequence[str]) -> tuple[str, Any]:
    """The last of these rates that is given, and its name."""
    given = [(name, values[name]) for name in names if values.get(name, "not set") != "not set"]
    return given[-1] if given else ("", None)


def _callbacks(callbacks: Sequence[keras.callbacks.Callback]) -> Iterator[str]:
    for callback in callbacks:
        if isinstance(callback, (*RATE_SETTERS, keras.callbacks.SwapEMAWeights)):
            plain = copy.copy(callback)
            vars(plain).pop("verbose", None)
            if isinstance(plain, keras.callbacks.ReduceLROnPlateau):
                plain.min_delta = abs(plain.min_delta)  # Training may turn its sign.
            if isinstance(plain, keras.callbacks.LearningRateScheduler):
                plain.schedule = _untraced(plain.schedule)
            yield _call(type(plain).__name__, _arguments_of(plain))


def _stage_values(stages: Sequence[Stage]) -> Iterator[tuple[str, Any]]:
    yield "stages", len(stages) or 1
    for number, stage in enumerate(stages or [Stage()], 1):
        arguments: dict[str, Any] = {}  # The engine compares the lengths.
        rate: Any = "not set"
        if stage.setup:
            arguments["setup"] = _untraced(stage.setup)
        if stage.optimizer is not None:
            optimizer = keras.optimizers.get(stage.optimizer)
            arguments["optimizer"], rate = _optimizer(optimizer), _rate_of(optimizer)
        if (given := stage.learning_rate) is not None:
            rate = describe(given) if callable(given) else float(given)
        yield f"stage {number}", _call("Stage", arguments)
        yield f"stage {number} {_RATE}", rate


def describe(value: Any, depth: int = 0) -> str:
    """Much as the code would write it, without the arguments that are at their default.

    >>> describe(keras.losses.Huber(delta=2.0))
    'Huber(delta=2.0)'
    """
    inner = functools.partial(describe, depth=depth + 1)
    if value is None or isinstance(value, str | numbers.Number):
        return str(value)
    if hasattr(value, "assign"):
        return "a variable"  # Its value is state, which the checkpoint holds.
    if depth > _MAX_DEPTH or isinstance(value, keras.Layer | keras.KerasTensor):
        return type(value).__name__
    if isinstance(value, Mapping):
        keys = renumbered([inner(key) for key in value])
        items = sorted(
            f"{key}: {inner(one)}" for key, one in zip(keys, value.values(), strict=True)
        )
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        text = ", ".join(map(inner, value))
        return f"[{text}]" if len(value) <= _MAX_SHOWN else f"{len(value)} items {checksum(text)}"
    if isinstance(value, functools.partial):
        return _call(inner(value.func), dict(enumerate(value.args)) | value.keywords, depth)
    if inspect.isroutine(function := inspect.unwrap(value)):
        # What a user's function does shows in the traced step, and its name is of no account.
        return function.__name__ if is_library(function) else _OWN_FUNCTION
    if isinstance(value, type):
        return value.__name__
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.size > _MAX_SHOWN and not array.dtype.hasobject:
            return f"{array.size} items #{zlib.crc32(array.tobytes()):08x}"
        return inner(array.tolist())
    return _call(type(value).__name__, _arguments_of(value), depth)


def _call(name: str, arguments: Mapping[Any, Any], depth: int = 0) -> str:
    shown = sorted(f"{key}={describe(value, depth + 1)}" for key, value in arguments.items())
    return f"{name}({', '.join(shown)})"


def _arguments_of(value: Any) -> dict[str, Any]:
    """What an object was made with, as far as its config and its attributes tell."""
    defaults, arguments = _defaults_of(type(value)), {}
    with contextlib.suppress(Exception):  # It has no config, or Keras cannot serialize it.
        arguments = dict(value.get_config())
    arguments |= {
        name: one for name, one in getattr(value, "__dict__", {}).items() if name in defaults
    }
    return {
        name: one
        for name, one in arguments.items()
        if name not in ("name", "dtype", "fn") and not _is_default(one, defaults.get(name))
    }


def _defaults_of(kind: type) -> dict[str, Any]:
    """Each parameter of its constructor and of its bases', with the default."""
    defaults: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            parameters = inspect.signature(constructor).parameters
            defaults |= {name: parameter.default for name, parameter in parameters.items()}
    return defaults


def _is_default(value: Any, default: Any) -> bool:
    are_plain = all(isinstance(one, str | numbers.Number) for one in (value, default))
    return value is default or (are_plain and value == default)


def _untraced(function: Any) -> str:
    """For a function that is not traced: its operations, and the numbers that it holds or names."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function) or is_library(function):
        return describe(function)
    found = [*function.__code__.co_consts, *captured_by(function).values()]
    held = describe([one for one in found if type(one) in (int, float)])
    return f"{_OWN_FUNCTION} ({zlib.crc32(function.__code__.co_code):08x}) with {held}"


def checksum(text: str) -> str:
    return f"#{zlib.crc32(text.encode()):08x}"
