"""Decides how long each loop is, what is due, and when to stop. It needs no framework."""

import importlib
from types import ModuleType

from budget.engine import Engine
from budget.errors import DamagedCheckpointError, DivergedError, Stopped, UsageError
from budget.hooks import Hook
from budget.loading import load
from budget.progress import Progress
from budget.run import Run
from budget.runner import Loop, Runner
from budget.stages import Stage
from budget.table import StreamTableFormatter
from budget.timing.clock import ManualClock
from budget.timing.estimator import IterationCountEstimator
from budget.triggers import (
    And,
    EveryEpoch,
    EverySeconds,
    MaxEpoch,
    MaxIteration,
    MaxScore,
    MinLoss,
    Or,
    SeveralIteration,
    Trigger,
)

__all__ = [
    "And",
    "DamagedCheckpointError",
    "DivergedError",
    "Engine",
    "EveryEpoch",
    "EverySeconds",
    "Hook",
    "IterationCountEstimator",
    "Loop",
    "ManualClock",
    "MaxEpoch",
    "MaxIteration",
    "MaxScore",
    "MinLoss",
    "Or",
    "Progress",
    "Run",
    "Runner",
    "SeveralIteration",
    "Stage",
    "Stopped",
    "StreamTableFormatter",
    "Trigger",
    "UsageError",
    "load",
]


def __getattr__(name: str) -> ModuleType:
    """These import their trainers, and so wait until they are asked for."""
    if name in ("lightning", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
