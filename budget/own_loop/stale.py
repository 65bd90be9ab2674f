"""Notices a JAX loop that trains on variables of its own, past the dictionary.

JAX's arrays cannot change, so nothing else would show it, and each job would start from scratch.
"""

from __future__ import annotations

import itertools
import weakref

import numpy as np

from budget.errors import UsageError
from budget.frameworks import loaded
from budget.own_loop.tree import Flat, Leaf

_LEAVES, _VALUES = 16, 256
# After this many steps, one more cannot bring the weights this much nearer to their first values.
_FAR_STEPS, _NEARER = 10, 4


class StaleCheck:
    def __init__(self, flat: Flat) -> None:
        self._new: dict[str, np.ndarray] = {}
        self.note_the_restored(flat)

    def note_the_new(self, flat: Flat) -> None:
        """Before a restore. Zeros say nothing: an accumulator may go back to them."""
        samples = ((name, _sample(leaf)) for name, leaf in _weights(flat).items())
        self._new = dict(itertools.islice(((name, x) for name, x in samples if x.any()), _LEAVES))

    def note_the_restored(self, flat: Flat) -> None:
        self._restored = {name: _sample(flat.leaves[name]) for name in self._new}
        self._first = [weakref.ref(leaf.array) for leaf in _weights(flat).values()]

    def require_the_restored(self, flat: Flat, steps_apart: int) -> None:
        """After the first step that follows a restore, which has moved the state by so many."""
        votes = []
        for name, new in self._new.items() if steps_apart >= _FAR_STEPS else ():
            now, restored = _sample(flat.leaves[name]), self._restored[name]
            if now.shape == new.shape == restored.shape and (new != restored).any():
                votes.append(_NEARER * np.abs(now - new).sum() < np.abs(now - restored).sum())
        if 2 * sum(votes) > len(votes):
            raise UsageError(
                "After a restore, a step went on from other weights than the checkpoint's. "
                "Expected the loop to read its arrays from the `state` dictionary, inside the "
                "block. With rewind or tune_rate, it must do so at each step. Nothing was saved."
            )

    def caveats(self, flat: Flat) -> list[str]:
        """After some steps."""
        arrays = [leaf.array for leaf in _weights(flat).values()]
        is_same = all(one is first() for one, first in zip(arrays, self._first, strict=False))
        others = [leaf for leaf in flat.leaves.values() if leaf.framework.name != "jax"]
        if not (is_same and 0 < len(arrays) == len(self._first)) or others:
            return []
        return [
            "The arrays in `state` are still those from before these steps, so no save holds what "
            "they have trained. Put each step's results back into the dictionary."
        ]


def _weights(flat: Flat) -> dict[str, Leaf]:
    of_jax = {name: x for name, x in flat.leaves.items() if x.framework.name == "jax"}
    return {
        name: x for name, x in of_jax.items() if "float" in x.about["dtype"] and x.about["shape"]
    }


def _sample(leaf: Leaf) -> np.ndarray:
    about = {"dtype": leaf.about["dtype"], "shape": [-1]}
    return loaded.NUMPY.from_raw(leaf.framework.sample(leaf.array, _VALUES), about, None).astype(
        float
    )
