"""A dataset as TensorFlow serializes it: the one description that leaves nothing out."""

from __future__ import annotations

import functools
import graphlib
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

IGNORE_EXTERNAL_STATE = 1
# These name things that are made anew in each process.
_NAMES = {"metadata", "token", "shared_name", "container", "table_name"}
# The last input of these says how fast the data comes, not what comes.
_TUNED = re.compile(r"(Prefetch|ParallelMap|ParallelInterleave|ParallelFilter)Dataset")


class Scope:
    """The operations of a dataset, or of a function in it.

    Args:
        outputs: The names of what it gives.
        arguments: The names of what it takes.
    """

    def __init__(
        self, nodes: Iterable[Any], outputs: Iterable[str], arguments: Iterable[str] = ()
    ) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.outputs = list(outputs)
        self.arguments = list(arguments)

    def inputs(self, node: Any) -> list[Any]:
        """The node behind each input, or None for an argument."""
        return [self.nodes.get(_node_name(name)) for name in _data_inputs(node)]

    def number(self, node: Any, index: int) -> int | None:
        """The value of an input, if it is one constant number."""
        source = self.inputs(node)[index]
        if source is None or source.op != "Const":
            return None
        value = tf.make_ndarray(source.attr["value"].tensor)
        return int(value.item()) if value.size == 1 else None


class DatasetGraph:
    """The operations of a dataset and of all its functions.

    Attributes:
        top: The dataset's own operations.
        last: The operation that gives the batches.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=IGNORE_EXTERNAL_STATE,
        ).numpy()
        graph = tf.compat.v1.GraphDef.FromString(serialized)
        [result] = [node for node in graph.node if node.op == "_Retval"]
        self.top = Scope(graph.node, result.input)
        [self.last] = self.top.inputs(result)
        self._functions = {
            function.signature.name: Scope(
                function.node_def,
                [function.ret[output.name] for output in function.signature.output_arg],
                [argument.name for argument in function.signature.input_arg],
            )
            for function in graph.library.function
        }
        self._digests: dict[Scope, bytes] = {}

    @functools.cached_property
    def operations(self) -> list[tuple[Scope, Any]]:
        """Every operation, with the scope that it is in."""
        top = list(self.top.nodes.values())
        return [(self.top, node) for node in top] + list(self.called_by(*top))

    def called_by(self, *nodes: Any) -> Iterator[tuple[Scope, Any]]:
        """The operations in the functions that these call, however deep."""
        waiting, seen = list(nodes), set()
        while waiting:
            for attribute in waiting.pop().attr.values():
                for scope in self._scopes(attribute):
                    if scope not in seen:
                        seen.add(scope)
                        waiting.extend(scope.nodes.values())
                        yield from ((scope, node) for node in scope.nodes.values())

    def fingerprint(self) -> str:
        """The same for the same pipeline in any process, whatever its parts are called."""
        return self._digest(self.top).hex()[:16]

    def _scopes(self, attribute: Any) -> list[Scope]:
        names = [function.name for function in (attribute.func, *attribute.list.func)]
        return [self._functions[name] for name in names if name in self._functions]

    def _digest(self, scope: Scope) -> bytes:
        """A hash of all that flows into the outputs, which assertions and their texts do not.

        At the top, a control input is what fills a table or a variable.
        """
        if scope in self._digests:
            return self._digests[scope]
        digests = {name: b"%d" % index for index, name in enumerate(scope.arguments)}

        def of(name: str) -> bytes:
            return digests[_node_name(name)] + name.partition(":")[2].encode()

        def sources(node: Any) -> list[str]:
            return list(node.input) if scope is self.top else _data_inputs(node)

        needs = {name: map(_node_name, sources(node)) for name, node in scope.nodes.items()}
        ordered = graphlib.TopologicalSorter({name: list(ones) for name, ones in needs.items()})
        for node in filter(None, map(scope.nodes.get, ordered.static_order())):
            inputs = sources(node)[: -1 if _TUNED.match(node.op) else None]
            digests[node.name] = _hash([node.op.encode(), *map(of, inputs), *self._settings(node)])
        self._digests[scope] = _hash(map(of, scope.outputs))
        return self._digests[scope]

    def _settings(self, node: Any) -> Iterator[bytes]:
        for name, attribute in sorted(node.attr.items()):
            if scopes := self._scopes(attribute):
                yield from map(self._digest, scopes)
            elif not (name[0] == "_" or name in _NAMES or attribute.tensor.dtype == tf.resource):
                yield attribute.SerializeToString(deterministic=True)


def parts_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    yield dataset
    for source in dataset._inputs():  # noqa: SLF001
        yield from parts_of(source)


def functions_of(dataset: tf.data.Dataset) -> Iterator[Any]:
    """The traced functions of its transformations, such as a `map`'s."""
    for part in parts_of(dataset):
        yield from (wrapper.function for wrapper in part._functions())  # noqa: SLF001


def static_batch_size(spec: Any) -> int | None:
    """The size of every batch, if the spec fixes it."""
    shapes = [getattr(leaf, "shape", tf.TensorShape([])) for leaf in tf.nest.flatten(spec)]
    sizes = {shape[0] if shape.rank else None for shape in shapes if shape.rank != 0}
    return sizes.pop() if len(sizes) == 1 else None


def runs_python(dataset: tf.data.Dataset) -> bool:
    return any("PyFunc" in op for one in functions_of(dataset) for op in _op_types_of(one))


def _op_types_of(function: Any) -> set[str]:
    """The kinds of operation in a traced function, and in all that it calls."""
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for one in graph.library.function for node in one.node_def)]
    return {node.op for node in nodes}


def _data_inputs(node: Any) -> list[str]:
    return [name for name in node.input if not name.startswith("^")]


def _node_name(name: str) -> str:
    return name.removeprefix("^").partition(":")[0]


def _hash(parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
