"""What a traced step computes, whatever its parts are called and however its code is written."""

from __future__ import annotations

import collections
import graphlib
import hashlib
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

# A constant with this many values may be data that the step's code has captured.
DATA_VALUES = 1024
# Enough to get from a kernel past its bias and its activation.
_NEXT_OPERATIONS = 3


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
    """What a step does with a variable, as checksums.

    Attributes:
        whole: Of all that it takes part in. It holds only while the step computes the same.
        first: Of the place where it first meets the batch. It outlasts another loss or optimizer.
        next: Of the few operations that follow there. They tell apart branches from one input.
    """

    whole: str | None = None
    first: str | None = None
    next: str | None = None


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

    def roles(self, keys: Iterable[Hashable]) -> dict[Hashable, Role]:
        """Those of the variables with these keys that take part."""
        depths: dict[Hashable, int] = {}  # Of all that follows from the batch.
        for key in self._order:
            operation = self._operations[key]
            known = [depths[source] for source, _ in operation.inputs if source in depths]
            if known or operation.is_data:
                depths[key] = 1 + max(known, default=0)

        users = collections.defaultdict[Hashable, list[tuple[Hashable, str]]](list)
        wholes: dict[Hashable, str] = {}
        meetings: dict[Hashable, tuple[int, str, Hashable]] = {}
        for key in reversed(self._order):
            operation = self._operations[key]
            wholes[key] = checksum(self._sums[key], sorted(wholes[u] + at for u, at in users[key]))
            found = [
                (depths[user], self._sums[user] + at, user) if user in depths else meetings[user]
                for user, at in users[key]
                if user in depths or user in meetings
            ]
            if found and key not in depths:
                meetings[key] = min(found, key=lambda meeting: meeting[:2])
            for index, (source, output) in enumerate(operation.inputs):
                users[source].append((key, f"{output}>{'' if operation.commutes else index}"))

        def after(key: Hashable, depth: int) -> list[str]:
            near = [(user, at) for user, at in users[key] if depths[user] <= depth]
            return sorted(checksum(self._sums[user], at, after(user, depth)) for user, at in near)

        def role(key: Hashable) -> Role:
            if key not in meetings:
                return Role(wholes[key])
            depth, first, meeting = meetings[key]
            return Role(
                wholes[key], first, checksum(first, after(meeting, depth + _NEXT_OPERATIONS))
            )

        return {key: role(key) for key in keys if key in wholes}


def checksum(*values: object) -> str:
    """Of values whose `repr` is the same in every process."""
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()
