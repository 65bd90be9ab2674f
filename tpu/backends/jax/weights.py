"""A `JaxModel`'s state, as `tpu.load` fills it."""

from __future__ import annotations

import functools
import zipfile
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from budget.errors import DamagedCheckpointError
from tpu.backends.jax.plain_trainee import EXPORT, PlainTrainee
from tpu.jax_model import JaxModel
from tpu.options import FitOptions
from tpu.state.checkpoint import Stored
from tpu.state.matching import Entry, Side, match
from tpu.task import Task


class PlainWeights:
    exported = (EXPORT,)

    def __init__(self, model: JaxModel) -> None:
        # Building turns plain numbers into arrays, so it is done on a stand-in.
        self._model, self._copy = model, JaxModel(model.state, model.train_step)
        self._trainee = PlainTrainee(Task(self._copy, None), FitOptions())
        self.entries = [one for one in self._trainee.build(None) if one.group == "weights"]
        self.traits: dict[str, Any] = {}

    def snapshot(self) -> Callable[[], None]:
        return functools.partial(setattr, self._model, "state", self._model.state)

    def assign(self, values: Iterable[tuple[Entry, Entry, Any]]) -> None:
        leaves = list(self._trainee.read())
        self._trainee.write((one.index, _like(leaves[one.index], x)) for one, _, x in values)
        self._model.state = self._copy.state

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


def _like(leaf: jax.Array, value: np.ndarray) -> jax.Array:
    """With the leaf's type, and with its sharding if it was given one."""
    value = value.astype(leaf.dtype)
    if not leaf.committed:
        return jax.numpy.asarray(value)
    return jax.make_array_from_callback(value.shape, leaf.sharding, value.__getitem__)
