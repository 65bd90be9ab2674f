"""Passes over the validation data, which leave the training state as they found it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from budget import Loop
from budget.runner import Checksum
from tpu.backends.protocols import Backend, Evaluation, Program
from tpu.data import checksums
from tpu.data.arrays import Arrays
from tpu.data.inputs import empty_dataset, label
from tpu.data.source import Cursor


class Validation:
    """One pass goes through the sets in turn.

    Each metric has its set's name before it, and is NaN until the pass reaches that set.

    Attributes:
        length: The batches of all sets, if that is known.
    """

    def __init__(self, backend: Backend, program: Callable[[], Program]) -> None:
        given = backend.inputs.validation
        self.sets = [_Set(name, data, backend, program) for name, data in given.items()]
        lengths = [one.data.length or 0 for one in self.sets]
        self.length = sum(lengths) if lengths and all(lengths) else None
        self._left: list[_Set] = []
        self._metrics: dict[str, Any] = {}

    def run(self, first: int, count: int) -> Loop:
        compiled = not self._metrics
        if compiled and self.sets[0].name:
            self._try_each()
        if first == 0 or not self._left:
            self.leave()
            self._left, self._metrics = list(self.sets), dict.fromkeys(self._metrics, math.nan)
        steps = 0
        while self._left:
            loop = self._left[0].run(count - steps)
            steps, compiled = steps + loop.steps, compiled or loop.compiled
            self._metrics |= loop.metrics
            if not loop.exhausted:
                break
            del self._left[0]
        return Loop(steps, dict(self._metrics), compiled, exhausted=not self._left)

    @property
    def loss(self) -> tuple[str | None, object]:
        """As `Evaluation.loss`, once there has been one."""
        evaluation = self.sets[0].evaluation if self.sets else None
        return evaluation.loss if evaluation else (None, None)

    def settings(self) -> dict[str, Checksum]:
        return {name: checksum for one in self.sets for name, checksum in one.setting().items()}

    def forget_traces(self) -> None:
        self._metrics = {}
        for one in self.sets:
            one.evaluation = None

    def leave(self) -> None:
        """Ends the pass in hand, if there is one, and undoes what it did to the state."""
        self._left = []
        for one in self.sets:
            one.leave()

    def close(self) -> None:
        """It leaves the state alone, since the device may be gone."""
        for one in self.sets:
            one.close()

    def _try_each(self) -> None:
        """A rehearsal takes only the first batches, and must compile and name all there is."""
        for one in self.sets:
            loop = one.run(1)
            self._metrics |= loop.metrics
            one.leave()
            if loop.exhausted and not loop.steps:
                raise empty_dataset(label(one.name))


class _Set:
    """Unless it is arrays, it is known by a sum over its examples, as evaluations read them."""

    def __init__(
        self, name: str, data: Any, backend: Backend, program: Callable[[], Program]
    ) -> None:
        self.name, self._program = name, program
        self.data = backend.validation_set(label(name), data)
        self.evaluation: Evaluation | None = None
        self._cursor: Cursor | None = None
        self._is_summed = not isinstance(data, Arrays)
        self._sum = [0]
        self._sums: list[int] = []  # A second pass shows whether the set is the same in each.

    def run(self, count: int) -> Loop:
        evaluation = self.evaluation = self.evaluation or self._program().evaluation(self.data)
        wants_a_sum = self._is_summed and len(self._sums) < 2
        if self._cursor is None:
            evaluation.begin()
            self._sum = [0]  # A new one, since a thread may still be reading for the last pass.
            self._cursor = self.data.open(
                functools.partial(_add, self._sum) if wants_a_sum else None
            )
        ran = evaluation.run(self._cursor, count)
        if ran.error:
            raise ran.error
        prefix = f"{self.name}_" if self.name else ""
        metrics = {prefix + name: value for name, value in evaluation.metrics().items()}
        if ran.ended:
            self.leave()
            self._sums += self._sum if wants_a_sum else []
        return Loop(ran.steps, metrics, ran.compiled, ran.ended)

    def setting(self) -> dict[str, Checksum]:
        name = label(self.name)
        if not self._is_summed:
            return {}
        if fingerprint := self.data.fingerprint:
            return checksums.of_validation(name, fingerprint, "TPU")
        if len(set(self._sums)) > 1:
            return checksums.of_validation(name, "any", "it differs from pass to pass")
        return checksums.of_validation(name, f"{self._sums[0]:x}" if self._sums else None)

    def leave(self) -> None:
        if self._cursor and self.evaluation:
            self.evaluation.undo()
        self.close()

    def close(self) -> None:
        if self._cursor:
            self._cursor.close()
        self._cursor = None


def _add(total: list[int], batch: Sequence[np.ndarray]) -> None:
    total[0] = (total[0] + checksums.of_examples(batch)) % (1 << 64)
