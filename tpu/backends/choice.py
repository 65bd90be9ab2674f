"""Which back end a process uses, and the settings that come before its model."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import random
import sys

from budget.errors import UsageError, extra

_VARIABLE = "KERAS_BACKEND"

_seed: int | None = None


def settle(name: str | None) -> str:
    """Imports Keras on this back end, or on its own if that is None, and returns the back end.

    Where Keras cannot be imported it is JAX, which may train a `JaxModel`.
    """
    if keras := sys.modules.get("keras"):
        if name not in (None, loaded := keras.backend.backend()):
            raise UsageError(
                f"backend={name} comes too late: Keras is imported already, on {loaded}. "
                f"Set {_VARIABLE}={name} in the environment."
            )
        return loaded
    wanted = name or os.environ.get(_VARIABLE) or (None if is_installed("tensorflow") else "jax")
    if wanted == "jax" and not is_installed("jax"):
        raise UsageError(f"JAX is not installed. Install {extra('jax')}")
    if wanted:
        os.environ[_VARIABLE] = wanted
    try:
        return importlib.import_module("keras").backend.backend()
    except ImportError:
        if name == "tensorflow" or not is_installed("jax"):
            raise
        return "jax"


def set_defaults(precision: str | None, seed: int | None) -> None:
    global _seed
    if keras := sys.modules.get("keras"):
        from tpu.keras import internals

        if name := precision and precision.removeprefix("mixed_"):
            keras.mixed_precision.set_global_policy(name if name == "float32" else f"mixed_{name}")
        if seed is not None:
            internals.set_global_seed(seed)
    elif seed is not None:
        _seed = seed
        random.seed(seed)
        importlib.import_module("numpy").random.seed(seed)


def seed() -> int | None:
    """The one that the process was last given, by the user's code or by `set_defaults`."""
    if not sys.modules.get("keras"):
        return _seed
    from tpu.keras import internals

    return _seed if (of_keras := internals.global_seed()) is None else of_keras


def is_installed(name: str) -> bool:
    with contextlib.suppress(ImportError):
        return bool(importlib.util.find_spec(name))
    return False
