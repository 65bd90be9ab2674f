"""A pure step as a jaxpr, and what that shows of it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from budget.errors import UsageError
from tpu.backends.jax import computation, cpu_layouts
from tpu.state.computation import DATA_VALUES, Computation, Operation
from tpu.state.matching import Entry

# From the state's leaves and a batch to the new leaves and the metrics.
Step = Callable[[list[Any], Any], tuple[list[Any], dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Traced:
    """A step, for one shape of batch.

    Attributes:
        written: The indices of the leaves that it changes.
        metrics: The shape of each, in the step's own order.
        running: The metrics that are computed from metric variables, and so cover earlier batches.
        batch_shapes: That of each array in the batch, by its path.
    """

    closed: core.ClosedJaxpr
    written: list[int]
    metrics: dict[str, tuple[int, ...]]
    running: Collection[str]
    batch_shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, step: Step, entries: Sequence[Entry], leaves: Sequence[Any], batch: Any) -> Traced:
        names: list[str] = []

        def flat(leaves: list[Any], batch: Any) -> list[Any]:
            new, metrics = step(leaves, batch)
            names.extend(metrics)
            return [*new, *(jax.numpy.asarray(one, "float32") for one in metrics.values())]

        specs = [type_of(leaf, leaf.sharding) for leaf in leaves]
        closed, count = jax.make_jaxpr(flat)(specs, batch), len(specs)
        given, made = closed.jaxpr.invars, closed.jaxpr.outvars
        for entry, old, new in zip(entries, specs, closed.out_avals, strict=False):
            if (old.shape, old.dtype) != (new.shape, new.dtype):
                raise UsageError(
                    f"train_step: expected {entry.key} to stay {old.dtype} of the shape "
                    f"{old.shape}, got {new.dtype} of the shape {new.shape}."
                )
        sums = [one for one, entry in zip(given, entries, strict=False) if entry.group == "metrics"]
        derived = _computed_from(sums, closed.jaxpr)
        results = dict(zip(names, made[count:], strict=True))
        return cls(
            closed,
            [index for index in range(count) if made[index] is not given[index]],
            {name: result.aval.shape for name, result in results.items()},
            {name for name, result in results.items() if id(result) in derived},
            {jax.tree_util.keystr(at): one.shape for at, one in jax.tree.leaves_with_path(batch)},
        )

    def step(self, *, on_a_cpu: bool) -> Step:
        """The same step again, which runs none of the user's Python."""
        closed = cpu_layouts.rewritten(self.closed) if on_a_cpu else self.closed

        def step(leaves: list[Any], batch: Any) -> tuple[list[Any], dict[str, Any]]:
            given = map(_as_typed, [*leaves, *jax.tree.leaves(batch)], closed.in_avals)
            results = core.jaxpr_as_fun(closed)(*given)
            metrics = zip(self.metrics, results[len(leaves) :], strict=True)
            return list(map(_as_typed, results[: len(leaves)], closed.in_avals)), dict(metrics)

        return step

    @property
    def has_effects(self) -> bool:
        """Whether it prints or calls back into Python."""
        return bool(self.closed.effects)

    @functools.cached_property
    def holds_data(self) -> bool:
        return _holds_data(self.closed)

    def computation(self, entries: Sequence[Entry]) -> Computation:
        """Its metrics aside. Each leaf has its index for its key."""
        written = [index for index in self.written if entries[index].group != "metrics"]
        return computation.of(self.closed, self._inputs, written, are_leaves=True)

    @functools.cached_property
    def loss_checksum(self) -> str:
        names = enumerate(self.metrics, len(self.closed.out_avals) - len(self.metrics))
        losses = [index for index, name in names if name == "loss"]
        return computation.of(self.closed, self._inputs, losses).checksum

    @property
    def _inputs(self) -> list[Operation]:
        batch = [Operation(path, is_data=True) for path in self.batch_shapes]
        leaves = self.closed.in_avals[: len(self.closed.in_avals) - len(batch)]
        return [*(Operation((one.shape, str(one.dtype))) for one in leaves), *batch]


def type_of(array: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    """A sharding is a part of it only on a mesh with explicit axes."""
    is_explicit = isinstance(sharding, jax.NamedSharding) and sharding.mesh.explicit_axes
    return jax.ShapeDtypeStruct(
        array.shape, array.dtype, sharding=sharding if is_explicit else None
    )


def _is_sharded(aval: Any) -> bool:
    return any(aval.sharding.spec)


def _as_typed(array: Any, aval: Any) -> Any:
    is_so = jax.typeof(array).sharding.spec == aval.sharding.spec
    return array if is_so else jax.sharding.reshard(array, aval.sharding.spec)


def _holds_data(program: Any) -> bool:
    equations = getattr(program, "jaxpr", program).eqns
    literals = [
        one.val for each in equations for one in each.invars if isinstance(one, core.Literal)
    ]
    inner = jax.tree.leaves([equation.params for equation in equations])
    return any(
        np.size(one) >= DATA_VALUES for one in [*getattr(program, "consts", ()), *literals]
    ) or any(_holds_data(one) for one in inner if isinstance(one, core.ClosedJaxpr | core.Jaxpr))


def _computed_from(sources: Sequence[Any], jaxpr: core.Jaxpr) -> set[int]:
    found = set(map(id, sources))
    for equation in jaxpr.eqns:
        if not found.isdisjoint(map(id, equation.invars)):
            found.update(map(id, equation.outvars))
    return found
