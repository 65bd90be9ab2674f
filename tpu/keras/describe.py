"""Puts a loss, an optimizer or a callback into words that are the same in every process."""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
import zlib
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tpu.keras.places import captured_by, is_library, renumbered

OWN_FUNCTION = "a function of your own"
_MAX_DEPTH = 6  # Objects may refer to each other in a circle.
_MAX_SHOWN = 8  # More numbers than this are given by their checksum.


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
        return call(inner(value.func), dict(enumerate(value.args)) | value.keywords, depth)
    if inspect.isroutine(function := inspect.unwrap(value)):
        # What a user's function does shows in the traced step, and its name is of no account.
        return function.__name__ if is_library(function) else OWN_FUNCTION
    if isinstance(value, type):
        return value.__name__
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.size > _MAX_SHOWN and not array.dtype.hasobject:
            return f"{array.size} items #{zlib.crc32(array.tobytes()):08x}"
        return inner(array.tolist())
    return call(type(value).__name__, arguments_of(value), depth)


def call(name: str, arguments: Mapping[Any, Any], depth: int = 0) -> str:
    shown = sorted(f"{key}={describe(value, depth + 1)}" for key, value in arguments.items())
    return f"{name}({', '.join(shown)})"


def arguments_of(value: Any) -> dict[str, Any]:
    """What an object was made with, as far as its config and its attributes tell."""
    defaults, arguments = defaults_of(type(value)), {}
    with contextlib.suppress(Exception):  # It has no config, or Keras cannot serialize it.
        arguments = dict(value.get_config())
    arguments |= {
        name: one for name, one in getattr(value, "__dict__", {}).items() if name in defaults
    }
    return {
        name: one
        for name, one in arguments.items()
        if name not in ("name", "dtype", "fn") and not is_default(one, defaults.get(name))
    }


def defaults_of(kind: type) -> dict[str, Any]:
    """Each parameter of its constructor and of its bases', with the default."""
    defaults: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            parameters = inspect.signature(constructor).parameters
            defaults |= {name: parameter.default for name, parameter in parameters.items()}
    return defaults


def is_default(value: Any, default: Any) -> bool:
    are_plain = all(isinstance(one, str | numbers.Number) for one in (value, default))
    return value is default or (are_plain and value == default)


def untraced(function: Any) -> str:
    """For a function that is not traced: its operations, and the numbers that it holds or names."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function) or is_library(function):
        return describe(function)
    found = [*function.__code__.co_consts, *captured_by(function).values()]
    held = describe([one for one in found if type(one) in (int, float)])
    return f"{OWN_FUNCTION} ({zlib.crc32(function.__code__.co_code):08x}) with {held}"


def checksum(text: str) -> str:
    return f"#{zlib.crc32(text.encode()):08x}"
