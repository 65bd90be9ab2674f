"""A traced step as a `Computation`."""

from __future__ import annotations

import functools
import graphlib
import math
import zlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import tensorflow as tf

from tpu.state.computation import DATA_VALUES, Computation, Operation, checksum

READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
_COMMUTING = ("AddN", "AddV2", "Mul", "Maximum", "Minimum")
# These hold names and numbers that are made anew in each process.
_MADE_ANEW = {"container", "message", "seed", "seed2", "shared_name", "table_name", "token"}
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_OF_SHAPES = ("Shape", "ShapeN", "Size", "Rank")
# What XLA does not check, and which operand is checked. A bad label of a sparse cross-entropy is
# not among them: XLA makes its loss and its gradient NaN, which ends the run as well.
_CHECKED = {
    **dict.fromkeys(["Assert", "CheckNumerics", "CheckNumericsV2"], 0),
    **dict.fromkeys(["Gather", "GatherV2", "GatherNd", "ResourceGather", "ResourceGatherNd"], 1),
    **dict.fromkeys(["UnsortedSegmentSum", "UnsortedSegmentMax", "UnsortedSegmentMin"], 1),
    **dict.fromkeys(["TensorScatterAdd", "TensorScatterUpdate", "StridedSlice"], 1),
    **dict.fromkeys(["ResourceScatterAdd", "ResourceScatterUpdate", "ResourceScatterNdAdd"], 1),
    "ScatterNd": 0,
}


class StepGraph:
    """The graph of a step that takes one batch. Each operation has its name for its key."""

    def __init__(self, function: Any, spec: Any) -> None:
        definition = function.graph.as_graph_def()
        self._nodes = definition.node
        self._functions = {one.signature.name: one for one in definition.library.function}
        self._captured = {inner.op.name: outer for outer, inner in function.graph.captures}
        self._batch = [one.op.name for one in function.inputs if one.op.name not in self._captured]
        self._layout = repr(tf.nest.map_structure(lambda _: None, spec))
        self._of_function = functools.cache(self._checksum_of)

    def computation(self, counts: Callable[[str], bool], variables: dict[str, Any]) -> Computation:
        """All that leads to a write to a variable.

        Args:
            counts: Whether the writes to the input of this name do.
            variables: Those of the inputs that are variables.
        """
        operations = self._operations(self._nodes)
        for index, name in enumerate(self._batch):
            operations[name] = Operation((self._layout, index), is_data=True)
        for name, outer in self._captured.items():
            variable = variables.get(name)
            label = _value(outer) if variable is None else (variable.dtype, variable.shape)
            operations[name] = Operation(label)
        for node in self._nodes:
            if node.op == "LookupTableFindV2" and (table := node.input[0]) in self._captured:
                operations[table] = Operation(_contents(self._captured[table], node))
        held = {name for name, outer in self._captured.items() if outer.dtype == tf.resource}
        held = {name for name in held if counts(name)}
        writes: list[str] = []
        for node in self._nodes:
            noted = node.attr.get("_read_only_resource_inputs")
            is_read = noted.list.i if noted else ()
            used = {name for index, (name, _) in enumerate(_inputs(node)) if index not in is_read}
            if node.op not in READS and not held.isdisjoint(used):
                # On a TPU, a variable passes through other operations on its way to the step.
                passes_it_on = "T" in node.attr and node.attr["T"].type == tf.resource
                (held.add if passes_it_on else writes.append)(node.name)
        return Computation(operations, writes)

    @property
    def _all_nodes(self) -> list[Any]:
        return [*self._nodes, *(node for one in self._functions.values() for node in one.node_def)]

    @property
    def op_types(self) -> set[str]:
        return {node.op for node in self._all_nodes}

    def holds_data(self) -> bool:
        tensors = (node.attr["value"].tensor for node in self._all_nodes if node.op == "Const")
        # One that is a single value throughout, such as zeros, has no content.
        return any(
            one.tensor_content
            and math.prod(dim.size for dim in one.tensor_shape.dim) >= DATA_VALUES
            for one in tensors
        )

    def sources_of(self, tensor: str) -> set[str]:
        """The names of all the nodes whose values lead to the tensor of this name."""
        return self._sources({node.name: node for node in self._nodes}, tensor)

    def _sources(self, nodes: dict[str, Any], tensor: str) -> set[str]:
        """It looks into function calls. A branch or a loop counts as using all of its inputs."""
        seen, waiting = {_operand(tensor)}, [_operand(tensor)]
        while waiting:
            name, output = waiting.pop()
            node = nodes.get(name)  # A function's arguments are no nodes.
            inputs = _inputs(node) if node and node.op not in _OF_SHAPES else []
            if node and node.op in _CALLS:
                [function] = self._called_by(node)
                result = function.ret[function.signature.output_arg[_index(output)].name]
                used = self._sources({one.name: one for one in function.node_def}, result)
                pairs = zip(inputs, function.signature.input_arg, strict=True)
                inputs = [operand for operand, argument in pairs if argument.name in used]
            waiting += set(inputs) - seen
            seen.update(inputs)
        return {name for name, _ in seen}

    def check_that_xla_drops(self) -> str | None:
        """An operation that fails on some values, and not only on some shapes."""
        return self._check_in(self._nodes, set(self._batch))

    def _check_in(self, nodes: Iterable[Any], data: set[str]) -> str | None:
        by_name = {node.name: node for node in nodes}
        needs = {name: [one for one, _ in _inputs(node)] for name, node in by_name.items()}
        order = graphlib.TopologicalSorter(needs).static_order()
        for node in filter(None, map(by_name.get, order)):
            given = [name in data for name in needs[node.name]]
            if node.op in _CHECKED and given[_CHECKED[node.op]]:
                return node.op
            for function in self._called_by(node) if any(given) else ():
                # A branch takes the last operands: the first is its condition.
                pairs = zip(reversed(function.signature.input_arg), reversed(given), strict=False)
                inner = {argument.name for argument, is_data in pairs if is_data}
                if found := self._check_in(function.node_def, inner):
                    return found
            if any(given) and node.op not in _OF_SHAPES:
                data.add(node.name)
        return None

    def _called_by(self, node: Any) -> list[Any]:
        names = [
            one.name
            for _, value in sorted(node.attr.items())
            for one in (value.func, *value.list.func)
        ]
        return [self._functions[name] for name in names if name in self._functions]

    def _operations(self, nodes: Iterable[Any]) -> dict[Hashable, Operation]:
        """An optimizer passes all gradients through one `IdentityN`, in the weights' order."""
        passed = {node.name: _inputs(node) for node in nodes if node.op == "IdentityN"}

        def origin(operand: tuple[Any, Any]) -> tuple[Any, Any]:
            name, output = operand
            return origin(passed[name][_index(output)]) if name in passed else operand

        operations = {node.name: self._operation(node) for node in nodes}
        return {
            name: one._replace(inputs=list(map(origin, one.inputs)))
            for name, one in operations.items()
        }

    def _operation(self, node: Any) -> Operation:
        if node.op.startswith("Collective"):  # Its other operands count the process's calls.
            return Operation(node.op, _inputs(node)[:1])
        called = [self._of_function(one.signature.name) for one in self._called_by(node)]
        # Text is mostly a message, which may hold the numbered name of a layer.
        settings = [
            (name, zlib.crc32(value.SerializeToString(deterministic=True)))
            for name, value in sorted(node.attr.items())
            if not (name[0] == "_" or name in _MADE_ANEW or value.tensor.dtype == tf.string)
            and not (value.func.name or value.list.func)
        ]
        return Operation((node.op, settings, called), _inputs(node), node.op in _COMMUTING)

    def _checksum_of(self, name: str) -> str:
        function = self._functions[name]
        operations = self._operations(function.node_def)
        for index, argument in enumerate(function.signature.input_arg):
            operations[argument.name] = Operation(index)
        outputs = [_operand(function.ret[one.name]) for one in function.signature.output_arg]
        operations[""] = Operation("outputs", outputs)
        return Computation(operations, ["", *function.control_ret.values()]).checksum


def _inputs(node: Any) -> list[tuple[str, str]]:
    return [_operand(name) for name in node.input if not name.startswith("^")]


def _index(output: str) -> int:
    return int(output.rpartition(":")[2] or 0)


def _operand(tensor: str) -> tuple[str, str]:
    name, _, output = tensor.partition(":")
    return name, output


def _contents(table: Any, look_up: Any) -> object:
    """A vocabulary says which row of an embedding is whose."""
    kinds = {"Tkeys": look_up.attr["Tin"].type, "Tvalues": look_up.attr["Tout"].type}
    keys, values = tf.raw_ops.LookupTableExportV2(table_handle=table, **kinds)
    return checksum(sorted(zip(keys.numpy().tolist(), values.numpy().tolist(), strict=True)))


def _value(tensor: Any) -> object:
    value = tf.get_static_value(tensor) if tensor.dtype.is_numeric else None
    return None if value is None else zlib.crc32(value.tobytes())
