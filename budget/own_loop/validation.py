"""Calls the user's `evaluate`, so that it leaves no trace and can be cut short."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from budget.errors import UsageError, shown
from budget.frameworks import loaded
from budget.frameworks.cluster import Cluster
from budget.own_loop import tree
from budget.own_loop.batches import length_of
from budget.own_loop.means import Means
from budget.runner import Checksum, Loop
from budget.timing.clock import Clock
from budget.timing.trial import Pricer, Trial

_CHANGED = "The validation data has changed, so earlier scores are not compared with new ones."


class _CutShort(BaseException):
    """Unwinds `evaluate`, which must not take a part of the data for all of it."""


class Handed:
    """What `evaluate` is given. It has the data's length and attributes, such as `dataset`."""

    def __init__(self, data: Any, read: Callable[[], Iterator[Any]]) -> None:
        self._data, self._read = data, read

    def __iter__(self) -> Iterator[Any]:
        return self._read()

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, key: Any) -> Any:
        return self._data[key]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data, name)


class Validation:
    """
    Args:
        aside: Wraps each call, and undoes what it has done to the run.
    """

    def __init__(
        self,
        evaluate: Callable[..., Mapping[str, Any]],
        data: Any,
        aside: Callable[[], contextlib.AbstractContextManager[object]],
        clock: Clock,
    ) -> None:
        _check(evaluate, data)
        self.length = 1 if data is None else length_of(data)
        self._evaluate, self._data, self._aside = evaluate, data, aside
        self._pricer = Pricer(clock)
        self._sum: int | None = None
        self._repeats = True

    def disturbs(self, data: Any) -> bool:
        """Whether to read the validation data would move the place in that training data."""
        is_one = getattr(data, "persistent_workers", False) or loaded.access(data)
        return data is self._data and bool(is_one)

    def run(self, is_interrupted: Callable[[], bool]) -> Loop:
        count, total = 0, None

        def read() -> Iterator[Any]:
            nonlocal count, total
            count = total = 0
            for batch in self._data:
                if is_interrupted():
                    raise _CutShort
                count, total = count + 1, tree.checksum(batch, total)
                yield batch

        try:
            metrics = self._call(read)
        except _CutShort:
            return Loop(0)
        self._repeats, self._sum = self._repeats and self._sum in (None, total), total
        return Loop(1 if total is None else count, metrics, exhausted=True)

    def time(self, secs: float, cluster: Cluster, wait: Callable[[], None]) -> tuple[Loop, float]:
        metrics: dict[str, float] = {}

        def attempt(trial: Trial) -> None:
            metrics.update(self._call(functools.partial(self._read_for, trial, wait)))

        least = cluster.least if cluster.size > 1 else None
        trial, whole_secs = self._pricer.price(attempt, self.length, secs, least)
        return Loop(max(1, trial.batches), metrics, exhausted=not trial.is_cut), whole_secs

    def settings(self) -> dict[str, Checksum]:
        """Data that differs from pass to pass cannot be known again."""
        is_known = self._repeats and self._sum is not None
        return {"validation": Checksum(f"{self._sum:08x}" if is_known else None, _CHANGED)}

    def _read_for(self, trial: Trial, wait: Callable[[], None]) -> Iterator[Any]:
        trial.begin_pass()
        for batch in self._data:
            if not trial.allows_a_batch():
                return
            yield batch
            wait()
            trial.note_time()
        if not trial.batches:
            raise UsageError("The validation data is empty: expected at least one batch.")

    def _call(self, read: Callable[[], Iterator[Any]]) -> dict[str, float]:
        with self._aside():
            found = self._evaluate(*([] if self._data is None else [Handed(self._data, read)]))
        if not isinstance(found, Mapping):
            raise UsageError(
                "evaluate: expected it to return a dictionary such as {'loss': 0.1}, got "
                f"{shown(found)}."
            )
        means = Means()
        means.add({str(name).removeprefix("val_"): value for name, value in found.items()})
        return means.take()


def _check(evaluate: Any, data: Any) -> None:
    if data is not None and (not isinstance(data, Iterable) or isinstance(data, Iterator | str)):
        raise UsageError(
            "validation: expected a loader, a list or other batches that can be read again and "
            f"again, got {shown(data)}."
        )
    try:
        inspect.signature(evaluate).bind(*([] if data is None else [data]))
    except TypeError:
        wanted = "no argument, since there is no validation" if data is None else "the batches"
        raise UsageError(
            f"evaluate: expected a function that takes {wanted}, got {shown(evaluate)}."
        ) from None
