"""Finds what a model holds, and gives each thing a path that is the same in every process."""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import inspect
import re
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras

from tpu.keras import internals

_KERAS_PARTS = (
    keras.Layer,
    keras.Loss,
    keras.Metric,
    keras.Optimizer,
    keras.Regularizer,
    keras.optimizers.schedules.LearningRateSchedule,
    keras.random.SeedGenerator,
)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_PLAIN = (str, int, float, type(None), type, types.ModuleType)
_LIBRARIES = {*sys.stdlib_module_names, "budget", "jax", "keras", "numpy", "tensorflow", "tpu"}
_MAX_ITEMS = 10_000  # A longer container is data, such as a vocabulary.
_NUMBER = re.compile(r"_(\d+)(?![^\W_])")


class Reach(enum.IntEnum):
    """How closely a thing belongs to the model."""

    HELD = 0  # Through attributes and containers.
    NAMED = 1  # The code of a part of the model, such as a loss function, refers to it.
    BORROWED = 2  # It is inside an object that such code refers to, or an optimizer trains it.


class Place(NamedTuple):
    path: str
    value: Any
    reach: Reach


def places_of(
    model: keras.Model, *, leaves: tuple[type, ...] = (), holders: tuple[type, ...] = ()
) -> Iterator[Place]:
    """Each thing once, by its shortest path, and those of a closer `Reach` first.

    Args:
        leaves: The back end's own kinds of variable.
        holders: Its kinds of object that have such variables as attributes.
    """
    leaves = (keras.Variable, *leaves)
    holders = (*_KERAS_PARTS, types.SimpleNamespace, *holders)
    queues = [collections.deque[Place]() for _ in Reach]
    queues[Reach.HELD].append(Place("", model, Reach.HELD))
    seen: dict[int, Any] = {}  # Keeps each value alive, so that its id stays its own.
    for queue in queues:
        while queue:
            place = queue.popleft()
            if id(place.value) in seen:
                continue
            seen[id(place.value)] = place.value
            yield place
            for name, part, reach in (
                () if isinstance(place.value, leaves) else _parts(place, holders)
            ):
                if not isinstance(part, _PLAIN):
                    queues[reach].append(Place(f"{place.path}.{name}".lstrip("."), part, reach))


def _parts(place: Place, holders: tuple[type, ...]) -> Iterator[tuple[str, Any, Reach]]:
    _, value, reach = place
    if isinstance(value, _CONTAINERS):
        yield from ((name, item, reach) for name, item in _items(value))
        return
    if isinstance(value, holders) or not is_library(type(value)):
        for name, item in internals.attributes_of(value):
            is_held = reach is Reach.HELD and not internals.is_lent(value, name)
            yield name, item, Reach.HELD if is_held else Reach.BORROWED
    if callable(value) or isinstance(value, _KERAS_PARTS):
        yield from ((name, item, max(reach, Reach.NAMED)) for name, item in _code_of(value))


def _items(container: Any) -> list[tuple[str, Any]]:
    if len(container) > _MAX_ITEMS or isinstance(container, set | frozenset):
        return []  # A set has no order that another process would share.
    if isinstance(container, dict):
        if all(isinstance(key, str) for key in container):
            return sorted(zip(renumbered(list(container)), container.values(), strict=True))
        container = container.values()
    if all(isinstance(item, keras.Metric) for item in container):
        # By name, so that a metric never takes the sums of one that stood there before.
        return list(zip(renumbered([one.name for one in container]), container, strict=True))
    return [(str(index), item) for index, item in enumerate(container)]


def _code_of(value: Any) -> Iterator[tuple[str, Any]]:
    """What a function refers to, or the functions that make up another kind of callable."""
    if isinstance(value, functools.partial):
        yield from {"func": value.func, "args": value.args, **value.keywords}.items()
    elif inspect.ismethod(value):
        yield from {"self": value.__self__, "func": value.__func__}.items()
    elif inspect.isfunction(value) and not is_library(value):
        yield from sorted(captured_by(value).items())
    for base in type(value).__mro__:
        yield from () if is_library(base) else sorted(vars(base).items())
    yield "wrapped", getattr(value, "__dict__", {}).get("__wrapped__")


def captured_by(function: types.FunctionType) -> dict[str, Any]:
    """The globals, enclosed variables and default arguments that a function's code names."""
    code, scope = function.__code__, function.__globals__
    found = {name: scope[name] for name in _globals_in(code) if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has not been assigned yet.
            found[name] = cell.cell_contents
    arguments = code.co_varnames[: code.co_argcount]
    found.update(zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False))
    return found | (function.__kwdefaults__ or {})


def _globals_in(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif inspect.iscode(instruction.argval):
            yield from _globals_in(instruction.argval)


def is_library(definition: Any) -> bool:
    """Whether a class or function comes with Python or a framework, and not from the user."""
    return (definition.__module__ or "").partition(".")[0] in _LIBRARIES


def renumbered(names: Sequence[str]) -> list[str]:
    """Distinct names that do not depend on how many layers the process has made before.

    >>> renumbered(["dense_10", "dense_9", "norm_3"])
    ['dense#1', 'dense', 'norm']
    """
    result, counts = list(names), collections.Counter[str]()
    numbers = [[int(number) for number in _NUMBER.findall(name)] for name in names]
    for index in sorted(range(len(names)), key=numbers.__getitem__):
        stem = _NUMBER.sub("", names[index])
        result[index] = f"{stem}#{counts[stem]}" if counts[stem] else stem
        counts[stem] += 1
    return result
