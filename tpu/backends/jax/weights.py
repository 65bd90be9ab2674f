"""A `JaxModel`'s state, as `tpu.load` fills it."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from budget.errors import DamagedCheckpointError
from budget.frameworks.jax_host import placed_like, shelved
from budget.store.shelf import Shelf
from tpu.backends.jax.plain_trainee import EXPORT, PlainTrainee
from tpu.jax_model import JaxModel
from tpu.options import FitOptions
from tpu.state.checkpoint import Stored, size_of
from tpu.state.matching import Entry, Side, match
from tpu.task import Task


class PlainWeights:
    exported = (EXPORT,)

    def __init__(self, model: JaxModel) -> None:
        self._model, self._trainee = model, PlainTrainee(Task(model, None), FitOptions())
        given = model.state  # Building turns plain numbers into arrays.
        self.entries = [one for one in self._trainee.build(None) if one.group == "weights"]
        model.state = given
        self.traits: dict[str, Any] = {}
        self._shelf = Shelf(size_of(self.entries))
        self._old: dict[int, Callable[[], Any]] = {}

    def snapshot(self) -> Callable[[], None]:
        """A leaf leaves the device only as it is replaced."""

        def undo() -> None:
            if old := self._old:
                self._trainee.write((index, old.pop(index)()) for index in list(old))

        return undo

    def assign(self, values: Iterable[tuple[Entry, Entry, Any]]) -> None:
        def replace(entry: Entry, value: Any) -> tuple[int, jax.Array]:
            leaf = leaves.pop(entry.index)
            is_large = isinstance(leaf, jax.Array) and leaf.ndim
            self._old.setdefault(
                entry.index, shelved(leaf, self._shelf) if is_large else lambda: leaf
            )
            return entry.index, placed_like(value.astype(entry.dtype, copy=False), leaf)

        leaves = dict(enumerate(self._trainee.read()))
        self._trainee.write(replace(entry, value) for entry, _, value in values)

    def load_export(self, path: str, load_newest: Callable[[], Stored]) -> None:
        try:
            with np.load(path) as archive:
                arrays = {
                    Entry("weights", index, f"state/{name}", one.shape, one.dtype.name): one
                    for index, (name, one) in enumerate(archive.items())
                }
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise DamagedCheckpointError(str(error)) from None
        pairs = match(Side(self.entries, {}), Side(arrays, None), path)
        self.assign((entry, source, arrays[source]) for entry, source in pairs.items())
