"""Multiplies the rates in a user's state by the factor. Between loops they are the user's own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from budget.errors import UsageError
from budget.frameworks import loaded
from budget.own_loop.tree import Flat, Path, name_of
from budget.pace import SET_BY_ANOTHER

_INJECTED = ("hyperparams", "learning_rate")


class TorchRates:
    """Those of each group of some optimizers."""

    def __init__(self, optimizers: Iterable[Any]) -> None:
        self._optimizers = list(optimizers)
        self._held: list[list[Any]] = []  # Each group, its own rate, and what it was given.

    def __bool__(self) -> bool:
        return bool(self._groups())

    @property
    def first(self) -> float | None:
        return next((float(group["lr"]) for group in self._groups()), None)

    def scale(self, factor: float) -> None:
        if not self._held:
            self._held = [[one, float(one["lr"]), one["lr"]] for one in self._groups()]
        for held in self._held:
            group, own, given = held
            if group["lr"] is not given and group["lr"] != given:
                self._held = []
                raise UsageError(SET_BY_ANOTHER.format("the loop"))
            if hasattr(given, "fill_"):  # A compiled step reads this very tensor.
                given.fill_(own * factor)
            else:
                group["lr"] = held[2] = own * factor

    def undo(self) -> None:
        if self._held:
            self.scale(1.0)
        self._held = []

    @contextlib.contextmanager
    def scaled_in_steps(self, factor: Callable[[], float]) -> Iterator[None]:
        """Only while an optimizer steps, so that schedulers and saves see the own rates."""
        with contextlib.ExitStack() as hooks:
            for optimizer in self._optimizers:
                own = TorchRates([optimizer])
                hooks.callback(own.undo)
                before = functools.partial(lambda own, *_: own.scale(factor()), own)
                hooks.enter_context(optimizer.register_step_pre_hook(before))
                after = functools.partial(lambda own, *_: own.undo(), own)
                hooks.enter_context(optimizer.register_step_post_hook(after))
            yield

    def _groups(self) -> list[dict[str, Any]]:
        groups = (group for one in self._optimizers for group in one.param_groups)
        return list({id(one): one for one in groups if one.get("lr") is not None}.values())


class InjectedRates:
    """Those of `optax.inject_hyperparams`. Each step brings a new state, so they go by path.

    Attributes:
        is_set_by_the_loop: Whether a rate has ever differed from what it was left at.
    """

    def __init__(self, entries: dict[str, Any], flat: Flat) -> None:
        paths = [leaf.path for leaf in flat.leaves.values()]
        self._entries, self._paths = entries, [at for at in paths if at[-2:] == _INJECTED]
        self.is_set_by_the_loop = False
        self._own: list[np.ndarray] = []
        self._given: list[np.ndarray] = []

    def __bool__(self) -> bool:
        return bool(self._paths)

    @property
    def first(self) -> float | None:
        return float(self._read(self._paths[0])) if self._paths else None

    def begin(self) -> None:
        self._own = self._given = list(map(self._read, self._paths))

    def scale(self, factor: float) -> None:
        self._given = [np.asarray(own * factor, own.dtype) for own in self._own]
        for path, rate in zip(self._paths, self._given, strict=True):
            self._write(path, rate)

    def undo(self) -> None:
        for path, own, given in zip(self._paths, self._own, self._given, strict=False):
            if self._read(path) != given:
                self.is_set_by_the_loop = True
            elif given is not own:
                like = self._array(path)
                framework = loaded.of_array(like) or loaded.NUMPY
                self._write(
                    path, framework.from_raw(loaded.NUMPY.raw(own), framework.describe(like), like)
                )
        self._own = self._given = []

    def _holder(self, path: Path) -> Any:
        found: Any = self._entries
        for key in path[:-1]:
            is_an_item = isinstance(found, Mapping) or not isinstance(key, str)
            found = found[key] if is_an_item else getattr(found, key)
        return found

    def _array(self, path: Path) -> Any:
        value = self._holder(path)[path[-1]]
        return value if loaded.of_array(value) else value[...]  # Else a variable of Flax NNX.

    def _read(self, path: Path) -> np.ndarray:
        return np.array(self._array(path))

    def _write(self, path: Path, rate: Any) -> None:
        holder = self._holder(path)
        if loaded.of_array(holder[path[-1]]):
            holder[path[-1]] = rate
        else:
            holder[path[-1]][...] = rate


def schedule_in(flat: Flat) -> str | None:
    """The name of something in the state that sets a rate, if there is one."""
    paths: Sequence[Path] = [
        *flat.of_torch("scheduler"),
        *(at for at in flat.values if at[-1] == "initial_lr"),
        *(
            x.path
            for x in flat.leaves.values()
            if {"hyperparams_states", _INJECTED[1]} <= {*x.path}
        ),
    ]
    return name_of(paths[0]) if paths else None
