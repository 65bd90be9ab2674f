"""What a traced step computes, whatever its parts are called and however its code is written."""

from __future__ import annotations

import collections
import graphlib
import hashlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

# A constant with this many values may be data that the step's code has captured.
DATA_VALUES = 1024


class Operation(NamedTuple):
    """An operation, a constant, or an input of the step.

    Attributes:
        label: What it does, with its settings. For a variable, only its type and shape.
        inputs: For each operand, the operation that gives it, and which of its outputs it is.
        commutes: Whether the order of the operands is of no account.
        is_data: Whether it is a part of the batch.
    """

    label: object
    inputs: Sequence[tuple[Hashable, object]] = ()
    commutes: bool = False
    is_data: bool = False


class Role(NamedTuple):
    """What a step does with a variable, as two checksums.

    Attributes:
        whole: Of all that it takes part in. It holds only while the step computes the same.
        first: Of the place where it first meets the batch. It outlasts another loss or optimizer.
    """

    whole: str | None = None
    first: str | None = None


class Computation:
    """The operations that lead to `results`. Others, such as those of a metric, do not count."""

    def __init__(self, operations: Mapping[Hashable, Operation], results: Collection[Hashable]):
        needs: dict[Hashable, list[Hashable]] = {}
        waiting = list(results)
        while waiting:
            if (key := waiting.pop()) not in needs:
                needs[key] = [source for source, _ in operations[key].inputs]
                waiting += needs[key]
        self._operations = operations
        self._order = list(graphlib.TopologicalSorter(needs).static_order())
        self._sums: dict[Hashable, str] = {}
        for key in self._order:
            label, inputs, commutes, _ = operations[key]
            operands = [f"{self._sums[source]}:{output}" for source, output in inputs]
            self._sums[key] = checksum(label, sorted(operands) if commutes else operands)
        self.checksum = checksum(sorted(self._sums[key] for key in results))

    def roles(self) -> dict[Hashable, Role]:
        """Those of the operations that have no operands, among them the variables."""
        depths: dict[Hashable, int] = {}  # Of all that follows from the batch.
        for key in self._order:
            operation = self._operations[key]
            known = [depths[source] for source, _ in operation.inputs if source in depths]
            if known or operation.is_data:
                depths[key] = 1 + max(known, default=0)

        uses = collections.defaultdict[Hashable, list[str]](list)
        meetings = collections.defaultdict[Hashable, list[tuple[int, str]]](list)
        roles = {}
        for key in reversed(self._order):
            operation, own = self._operations[key], self._sums[key]
            whole = checksum(own, sorted(uses.pop(key, [])))
            first = min(meetings.pop(key, []), default=None)
            if not operation.inputs:
                roles[key] = Role(whole, first[1] if first else None)
            for index, (source, output) in enumerate(operation.inputs):
                place = f"{output}>{'' if operation.commutes else index}"
                uses[source].append(whole + place)
                if meeting := (depths[key], own + place) if key in depths else first:
                    meetings[source].append(meeting)
        return roles


def checksum(*values: object) -> str:
    """Of values whose `repr` is the same in every process."""
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()
