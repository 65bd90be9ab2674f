"""Trains Keras and JAX models to a time target and a time budget."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tpu.backends import choice
from tpu.backends.tensorflow import startup
from tpu.binary import define_flags, train_from_flags
from tpu.jax_model import JaxModel
from tpu.library import connect, fit
from tpu.loading import load
from tpu.task import Task

if TYPE_CHECKING:
    from tpu.schedule import BudgetSchedule

__all__ = [
    "BudgetSchedule",
    "JaxModel",
    "Task",
    "connect",
    "define_flags",
    "fit",
    "load",
    "train_from_flags",
]

# TensorFlow takes these two only before its first operation. The import changes nothing else.
if choice.is_installed("tensorflow"):
    startup.lift_the_arena_limit()
    startup.turn_the_cache_on()


def __getattr__(name: str) -> Any:
    # It imports Keras, which takes seconds. A binary first checks its flags and catches signals.
    if name == "BudgetSchedule":
        from tpu.schedule import BudgetSchedule

        return BudgetSchedule
    raise AttributeError(f"module 'tpu' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
