"""Which frameworks the program has imported, and which of them a value belongs to."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from budget.frameworks.base import Access, Framework
from budget.frameworks.cluster import Cluster

NUMPY = Framework()


@functools.cache
def named(name: str) -> Framework:
    if name in ("torch", "jax"):
        return importlib.import_module(f"budget.frameworks.{name}").FRAMEWORK
    return NUMPY


def frameworks() -> list[Framework]:
    """NumPy comes last, since its rules are the most general."""
    return [*(named(name) for name in ("torch", "jax") if sys.modules.get(name)), NUMPY]


def of_array(value: object) -> Framework | None:
    return next((one for one in frameworks() if one.is_array(value)), None)


def access(value: Any) -> Access | None:
    return next(filter(None, (one.access(value) for one in frameworks())), None)


def cluster() -> Cluster:
    return next(filter(None, (one.cluster() for one in frameworks())), Cluster())
