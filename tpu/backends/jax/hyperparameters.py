"""Settings that live in a `JaxModel`'s state, where a checkpoint would silently replace them."""

from __future__ import annotations

import contextlib
import numbers
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from tpu.jax_model import JaxModel

# A step may write these back as they were, as `optax.inject_hyperparams` does.
_ALWAYS = {"hyperparams", "learning_rate"}
# What the last job in this process left in each model's state, which is then not the code's doing.
_LEFT = weakref.WeakKeyDictionary[JaxModel, Mapping[str, Any]]()


class Hyperparameters:
    """The single numbers in the state that the step only reads, as the code gave them.

    Attributes:
        values: By key. None stands for one that is not known.
    """

    def __init__(self, model: JaxModel) -> None:
        self._model, left = model, _LEFT.get(model, {})
        self.values = {key: None if left.get(key) == x else x for key, x in _numbers(model).items()}

    def leave_out(self, written: Iterable[str]) -> None:
        for name in written:
            if _ALWAYS.isdisjoint(name.split("/")):
                self.values.pop(f"state/{name}", None)

    def override_restored(self, earlier: Mapping[str, Any]) -> None:
        """One that was changed in the code wins. Any other keeps what a hook has made of it."""
        given = self.values.items()
        edited = {key: x for key, x in given if x is not None and earlier.get(key) not in (None, x)}
        self.values = {key: earlier.get(key) if x is None else x for key, x in given}
        if edited:
            self._model.state = jax.tree.map_with_path(
                lambda path, leaf: (
                    np.array(edited[key], leaf.dtype) if (key := _key(path)) in edited else leaf
                ),
                self._model.state,
            )

    def note_the_end(self) -> None:
        with contextlib.suppress(Exception):  # The device may be gone, and the state with it.
            _LEFT[self._model] = _numbers(self._model)


def _numbers(model: JaxModel) -> dict[str, Any]:
    found = {}
    for path, leaf in jax.tree.leaves_with_path(model.state):
        dtype = getattr(leaf, "dtype", float if isinstance(leaf, numbers.Real) else object)
        if jax.dtypes.issubdtype(dtype, np.number) and not np.ndim(leaf):
            # By way of text, so that float32's 0.001 does not read 0.0010000000474974513.
            with contextlib.suppress(ValueError):
                found[_key(path)] = float(str(np.asarray(leaf)))
    return {key: value for key, value in found.items() if np.isfinite(value)}


def _key(path: Any) -> str:
    return "state/" + jax.tree_util.keystr(path, simple=True, separator="/")
