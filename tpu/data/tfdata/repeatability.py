"""Finds the parts of an input pipeline that cannot give the same batches twice."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from budget.errors import UsageError
from tpu.data.tfdata.graph import DatasetGraph, Scope, functions_of, parts_of

# Each of these operations keeps a random state of its own, and has its seeds as attributes.
DRAWS = re.compile(
    r"Random(?!Dataset|Index)|(Parameterized)?TruncatedNormal|Multinomial|SampleDistorted"
    r"|(?!All)\w+CandidateSampler"
)
# A `tf.random.Generator`, and the seed of a Keras random layer, live in variables.
_WRITES = re.compile(r"Rng|Stateful(Uniform|Standard|Truncated|Random)|Assign\w*VariableOp")
_PARALLEL = re.compile(r"(Parallel(Map|Interleave|Filter|Batch)|ParseExample)Dataset")
# The index of the first of the two seeds among an operation's inputs.
_SEED_INPUT = {"ShuffleDataset": 2, "ShuffleDatasetV3": 2, "RandomDataset": 0, "RandomDatasetV2": 0}
_STATELESS = "use a tf.random.stateless_* or tf.image.stateless_* op, seeded from Dataset.random"
_SHARED_SHUFFLE = (
    "Training and validation read one shuffle, so each evaluation changes the order of later "
    "passes. "
)
_SPLIT_AFTER_A_SHUFFLE = (
    "Training and validation are split from one shuffle that draws a new order in each pass, so "
    "the model would be scored on examples that it has trained on. "
)
_CURE = "Give it reshuffle_each_iteration=False, and shuffle the training data again on its own."


def caveats(graph: DatasetGraph, options: tf.data.Options, *, is_replayed: bool) -> list[str]:
    """A sentence for each such part, with its cure."""
    found = [*_unseeded(graph)]
    if not tensorflow_keeps_order():
        found += [*_races(graph), *_unordered(graph, options)]
    if not is_replayed and (op := _first_draw(graph.operations)):
        found.append(
            f"The input draws from {op}, which starts over each time `train` is called, so a "
            f"resumed run will differ. To cure it, {_STATELESS}."
        )
    return list(dict.fromkeys(found))


def _unseeded(graph: DatasetGraph) -> Iterator[str]:
    for scope, node in graph.operations:
        if (first := _SEED_INPUT.get(node.op)) is not None:
            seeds = [scope.number(node, first), scope.number(node, first + 1)]
        elif DRAWS.match(node.op):
            seeds = [node.attr[name].i for name in ("seed", "seed2") if name in node.attr]
        else:
            continue
        if not any(seed != 0 for seed in seeds):
            yield (
                f"The input's {node.op} has no seed, so a resumed run will differ. Give it one, "
                "or call keras.utils.set_random_seed before the dataset is built."
            )


def _races(graph: DatasetGraph) -> Iterator[str]:
    for node in _parallel(graph):
        if op := _first_draw(list(graph.called_by(node))):
            yield (
                f"The input draws from {op} in a parallel {_method(node)}, where threads race for "
                f"the numbers, so no two runs match. Drop num_parallel_calls, or {_STATELESS}."
            )


def _unordered(graph: DatasetGraph, options: tf.data.Options) -> Iterator[str]:
    unordered = [b"false", b"default"] if options.deterministic is False else [b"false"]
    for node in _parallel(graph):
        if "deterministic" in node.attr and node.attr["deterministic"].s in unordered:
            yield (
                f"The input's parallel {_method(node)} gives its elements as they come, so no two "
                "runs match. Give it deterministic=True."
            )


def _first_draw(operations: list[tuple[Scope, Any]]) -> str | None:
    ops = sorted({node.op for _, node in operations})
    if draws := list(filter(DRAWS.match, ops)):
        return draws[0]
    writes = list(filter(_WRITES.match, ops))
    return f"a variable, such as a random layer's seed ({writes[0]})" if writes else None


def _parallel(graph: DatasetGraph) -> Iterator[Any]:
    for scope, node in graph.operations:
        if _PARALLEL.match(node.op):
            index = {"batch": 2, "parseexample": 1}.get(_method(node), -1)
            # An interleave runs its inputs ahead on other threads, whatever it is given.
            if _method(node) == "interleave" or scope.number(node, index) != 1:
                yield node


def _method(node: Any) -> str:
    return node.op.removeprefix("Parallel").partition("Dataset")[0].lower()


def tensorflow_keeps_order() -> bool:
    """Whether `enable_op_determinism` was called. Nothing public says so, but the clock refuses."""
    try:
        tf.timestamp()
    except tf.errors.FailedPreconditionError:
        return True
    return False


class Shared:
    """What moves the input behind a resume's back: a validation set, or a variable.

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
