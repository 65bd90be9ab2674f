"""What a dataset's operations say about the ways back to a place in it."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from budget.errors import first_line
from budget.runner import Checksum
from tpu.data.source import OTHER_PIPELINE
from tpu.data.tfdata import files, repeatability, shuffles
from tpu.data.tfdata.graph import DatasetGraph, parts_of
from tpu.data.tfdata.shuffles import Generator

# To read a graph takes a few copies of the arrays in it, for a moment.
MAX_ARRAY_BYTES = 1 << 30
# What an example of unknown size is taken to need in a buffer.
_GUESSED_BYTES = 256

# TensorFlow calls these stateful, but they keep nothing from one element to the next.
_HARMLESS = re.compile(
    r"(?!DataService|Snapshot|Sql|Generator)\w+Dataset(V\d)?|Dummy\w+|If|While|Case"
    r"|StatefulPartitionedCall|Assert|PrintV2|ReadFile|ReadVariableOp|ResourceGather"
    r"|LookupTable(Find|Size)V2"
)
_BATCHES = {"Batch", "PaddedBatch", "ParallelBatch", "Rebatch"}
# How a transformation makes its length: `=` keeps it, `e` makes any number of elements from each
# one, and `n` goes by their number alone.
_LENGTH_RULES = {
    **dict.fromkeys(["Map", "ParallelMap", "Prefetch", "Shuffle", "Options"], "="),
    **dict.fromkeys(["ParseExample", "AssertCardinality"], "="),
    **dict.fromkeys(["Filter", "FlatMap", "Interleave", "ParallelInterleave", "Unbatch"], "e"),
    **dict.fromkeys(["Batch", "PaddedBatch", "ParallelBatch", "Take", "Skip", "Shard", "Zip"], "n"),
}


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Facts about a dataset. The defaults are those of one that cannot be read.

    Attributes:
        fingerprint: Differs if the code, the arrays, the seeds or the names of the files do.
        files: Differs if what those files hold does.
        batch_size: What the last `batch` was given.
        generators: Those that seed its shuffles anew for each pass.
        is_storable: Whether an iterator and the generators hold all the state that there is.
        is_skippable: Whether a pass leaves nothing behind but one draw from each generator, and
            is as long as any other.
        is_fair: Whether each pass shuffles all the examples anew.
        buffer_bytes: About what its shuffles and caches hold.
        caveats: A sentence for each reason why it cannot give the same batches again.
    """

    fingerprint: str | None = None
    files: str | None = None
    batch_size: int | None = None
    generators: tuple[Generator, ...] = ()
    is_storable: bool = False
    is_skippable: bool = False
    is_fair: bool = False
    buffer_bytes: int = 0
    caveats: tuple[str, ...] = ()

    @classmethod
    def of(cls, dataset: tf.data.Dataset, *, is_replayed: bool) -> Pipeline:
        """Reads the facts. `is_replayed` is false where a resume builds another dataset."""
        parts = list(parts_of(dataset))
        if sum(map(_array_bytes, parts)) > MAX_ARRAY_BYTES:
            return cls(caveats=(_unread(f"it holds over {MAX_ARRAY_BYTES >> 30} GB of arrays"),))
        try:
            graph = DatasetGraph(dataset)
        except tf.errors.OpError as error:
            return cls(caveats=(_unread(first_line(error.message)[:200]),))
        caveats = tuple(repeatability.caveats(graph, dataset.options(), is_replayed=is_replayed))
        paths = list(_paths(graph, [graph.last]))
        found = cls(batch_size=_batch_size(graph, paths), caveats=caveats)
        if not is_replayed:
            return found
        found = dataclasses.replace(
            found, fingerprint=graph.fingerprint(), files=files.checksum_of(graph)
        )
        seeded = [path for path in paths if shuffles.draws_for_each_pass(path[-1])]
        if seeded and not shuffles.are_within_reach():
            return found
        # A dataset that is used twice is in the graph twice, with one generator.
        handles = [graph.top.inputs(path[-1])[-1].attr["value"].tensor for path in seeded]
        distinct = dict.fromkeys(handle.SerializeToString() for handle in handles)
        # A cache keeps the order of the first pass that filled it, which a new job cannot know.
        is_pure = not _keeps_state(graph) and not any("Cache" in map(_kind, one) for one in seeded)
        return dataclasses.replace(
            found,
            generators=tuple(Generator(tf.io.parse_tensor(one, tf.resource)) for one in distinct),
            is_storable=is_pure and not _caches_to_a_file(graph),
            is_skippable=is_pure
            and len(distinct) == len(seeded)
            and all(_keeps_its_length(graph, path) for path in seeded),
            is_fair=bool(seeded) and _shuffles_all(dataset),
            buffer_bytes=sum(map(_buffer_bytes, parts)),
        )

    def setting(self) -> dict[str, Checksum]:
        """Another batch size is named as that."""
        value = self.fingerprint and f"{self.fingerprint} {self.files}"
        return {"the pipeline": Checksum(value, OTHER_PIPELINE, str(self.batch_size))}


def _shuffles_all(dataset: tf.data.Dataset) -> bool:
    """Whether a shuffle holds all that reaches it, and nothing after it makes many from one."""
    kind, sources = type(dataset).__name__.strip("_").removesuffix("Dataset"), dataset._inputs()  # noqa: SLF001
    if kind == "Shuffle" and getattr(dataset, "_reshuffle_each_iteration", False):
        size = int(getattr(dataset, "_buffer_size", 0))
        if size == tf.data.UNKNOWN_CARDINALITY or 0 < sources[0].cardinality() <= size:
            return True
    passes_it_on = _LENGTH_RULES.get(kind, "?") in "=n" or kind in ("Filter", "Repeat")
    return passes_it_on and any(map(_shuffles_all, sources))


def _unread(cause: str) -> str:
    return f"The input pipeline could not be checked for parts that do not repeat: {cause}."


def _kind(node: Any) -> str | None:
    """`Batch` for `BatchDatasetV2`, and None for an operation that makes no dataset."""
    match = re.fullmatch(r"(\w+)Dataset(V\d)?", node.op)
    return match[1] if match else None


def _paths(graph: DatasetGraph, path: list[Any]) -> Iterator[list[Any]]:
    """Each way from the batches back to a transformation or a source, the nearest first."""
    yield path
    for node in graph.top.inputs(path[-1]):
        if node.op != "Const":
            yield from _paths(graph, [*path, node])


def _keeps_its_length(graph: DatasetGraph, path: list[Any]) -> bool:
    """Whether each pass opens the path's shuffle once, and has one length in any order."""
    rules = ""
    for node, source in itertools.pairwise(path):
        is_captured = _kind(node) != "Zip" and graph.top.inputs(node)[0].name != source.name
        rules += "?" if is_captured else _LENGTH_RULES.get(_kind(node) or "", "?")
    return bool(re.fullmatch("[=n]*[=e]*", rules))


def _keeps_state(graph: DatasetGraph) -> bool:
    registry = tf.Graph()
    return any(
        not _HARMLESS.fullmatch(op)
        and (op.startswith("__") or registry.op_def_for_type(op).is_stateful)
        for op in {node.op for _, node in graph.operations} - {"_Retval"}
    )


def _caches_to_a_file(graph: DatasetGraph) -> bool:
    names = [scope.inputs(node)[1] for scope, node in graph.operations if _kind(node) == "Cache"]
    return any(
        name is None or name.op != "Const" or any(name.attr["value"].tensor.string_val)
        for name in names
    )


def _batch_size(graph: DatasetGraph, paths: list[list[Any]]) -> int | None:
    for *_, last in paths:
        for scope, node in [(graph.top, last), *graph.called_by(last)]:
            if _kind(node) in _BATCHES:
                return scope.number(node, 1)
    return None


def _array_bytes(dataset: tf.data.Dataset) -> int:
    arrays = getattr(dataset, "_tensors", ())
    return sum(array.shape.num_elements() * array.dtype.size for array in arrays)


def _buffer_bytes(dataset: tf.data.Dataset) -> int:
    if not type(dataset).__name__.endswith(("ShuffleDataset", "CacheDataset")):
        return 0
    limits = [int(dataset.cardinality()), int(getattr(dataset, "_buffer_size", 0))]
    return min((limit for limit in limits if limit > 0), default=0) * sum(
        spec.shape.num_elements() * spec.dtype.size
        if isinstance(spec, tf.TensorSpec)
        and spec.shape.is_fully_defined()
        and spec.dtype.is_numeric
        else _GUESSED_BYTES
        for spec in tf.nest.flatten(dataset.element_spec)
    )
