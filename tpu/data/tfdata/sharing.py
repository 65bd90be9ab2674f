"""Finds what the training input shares with things that move it behind a resume's back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from budget.errors import UsageError
from tpu.data.tfdata.pipeline import functions_of, parts_of

_SHARED_SHUFFLE = (
    "Training and validation read one shuffle, so each evaluation changes the order of later "
    "passes. "
)
_SPLIT_AFTER_A_SHUFFLE = (
    "Training and validation are split from one shuffle that draws a new order in each pass, so "
    "the model would be scored on examples that it has trained on. "
)
_CURE = "Give it reshuffle_each_iteration=False, and shuffle the training data again on its own."


class Shared:
    """Shuffles that a validation set reads too, and settings that are kept in variables.

    Args:
        validation: The validation sets, of any kind.
    """

    def __init__(self, train: tf.data.Dataset, validation: Iterable[Any]) -> None:
        datasets = [one for one in validation if isinstance(one, tf.data.Dataset)]
        self._shares_a_shuffle = any(_shuffles_in(train) & _shuffles_in(one) for one in datasets)
        for dataset in datasets:
            # With `take` on both sides, the validation data is meant to be training data.
            for ours, theirs in (("Take", "Skip"), ("Skip", "Take"), ("Shard", "Shard")):
                if _shuffles_in(train, before=ours) & _shuffles_in(dataset, before=theirs):
                    raise UsageError(_SPLIT_AFTER_A_SHUFFLE + _CURE)
        # A seed is no scalar. The pipeline moves that by itself, and so does a replay.
        self._settings = [
            (variable, variable.numpy())
            for function in functions_of(train)
            for variable in function.variables
            if variable.shape.rank == 0
        ]

    def caveats(self) -> list[str]:
        moved = [one.name for one, first in self._settings if one.numpy() != first]
        return [_SHARED_SHUFFLE + _CURE] * self._shares_a_shuffle + [
            f"The input reads the variable {name}, which has changed. Batches are made ahead of "
            "their steps, so no two runs match. Use the variable in the model instead."
            for name in moved[:1]
        ]


def _shuffles_in(dataset: tf.data.Dataset, before: str | None = None) -> set[int]:
    """Those that draw anew for each pass. With `before`, only those that lead to such a part."""
    ends = [one for one in parts_of(dataset) if type(one).__name__ == f"_{before}Dataset"]
    parts = (part for end in (ends if before else [dataset]) for part in parts_of(end))
    return {id(part) for part in parts if getattr(part, "_reshuffle_each_iteration", False)}
