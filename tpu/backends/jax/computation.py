"""A jaxpr as a `Computation`."""

from __future__ import annotations

import enum
import numbers
import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tpu.state.computation import Computation, Operation

_COMMUTING = ("add", "add_any", "mul", "max", "min")
_Operand = tuple[Hashable, int]


def of(
    program: Any, inputs: Sequence[Operation], wanted: Sequence[int], *, are_leaves: bool = False
) -> Computation:
    """What leads to the outputs that are `wanted`. Each input has its index for its key.

    Args:
        are_leaves: Whether each is the new value of the input of its index. Their order is then
            of no account.
    """
    operations: dict[Hashable, Operation] = dict(enumerate(inputs))
    outputs = _add(operations, program, [(index, 0) for index in range(len(inputs))])
    results: dict[Hashable, Operation] = (
        {f"new {one}": Operation("new", [(one, 0), outputs[one]]) for one in wanted}
        if are_leaves
        else {"outputs": Operation("outputs", [outputs[one] for one in wanted])}
    )
    return Computation(operations | results, results)


def _add(
    operations: dict[Hashable, Operation], program: Any, given: Sequence[_Operand]
) -> list[_Operand]:
    """Adds a jaxpr's operations, and returns its outputs. A `jax.jit` within it is no boundary."""

    def new(operation: Operation) -> Hashable:
        operations[key := len(operations)] = operation
        return key

    def operand(atom: Any) -> _Operand:
        if isinstance(atom, core.Literal):
            return new(Operation(_constant(atom.val))), 0
        return values[atom]

    jaxpr = getattr(program, "jaxpr", program)
    values = dict(zip(jaxpr.invars, given, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=False):
        values[variable] = new(Operation(_constant(value))), 0
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(operand, equation.invars))
        if name == "jit":
            outputs = _add(operations, equation.params["jaxpr"], operands)
        else:
            key = new(Operation((name, _settings(equation.params)), operands, name in _COMMUTING))
            outputs = [(key, index) for index in range(len(equation.outvars))]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(operand, jaxpr.outvars))


def _settings(value: Any) -> Any:
    """What is no plain value, such as a function or a sharding, would differ between processes."""
    if isinstance(value, dict):
        return [(name, _settings(one)) for name, one in sorted(value.items()) if name != "name"]
    if isinstance(value, tuple | list):
        return list(map(_settings, value))
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        jaxpr = getattr(value, "jaxpr", value)
        inputs = [Operation(index) for index in range(len(jaxpr.invars))]
        return of(value, inputs, range(len(jaxpr.outvars))).checksum
    return str(value) if isinstance(value, numbers.Number | str | np.dtype | enum.Enum) else None


def _constant(value: Any) -> object:
    if not getattr(value, "is_fully_addressable", True):
        return value.shape
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.prng_key
    )
    array = np.asarray(jax.random.key_data(value) if is_key else value)
    return array.shape, zlib.crc32(array.tobytes())
