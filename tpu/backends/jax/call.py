"""One compiled call: some steps over a block of batches, and the sums of their metrics."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu.backends.jax.devices import Devices
from tpu.backends.jax.plain_batches import examples_in
from tpu.backends.jax.tracing import Step, Traced
from tpu.metrics import BATCH_WEIGHT

# Without it, a loop on a CPU copies each weight once a step. It changes no bit.
_CPU_LOOP_OPTIONS = {"xla_cpu_copy_insertion_use_region_analysis": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tally:
    """The metrics so far. It is never donated, so it also shows when a call has ended.

    Attributes:
        latest: Of those that keep their own sums.
        examples: Two counts: of the examples, and of the batches. The first is NaN after a batch
            that has no one number of examples, and all batches then weigh the same.
        sums: Of all others, over each of the two.
    """

    examples: Any
    latest: dict[str, Any]
    sums: dict[str, Any]

    @classmethod
    def empty(cls, shapes: Mapping[str, tuple[int, ...]], running: Collection[str]) -> Tally:
        latest = {name: np.zeros(shapes[name], np.float32) for name in {*running} - {BATCH_WEIGHT}}
        sums = {name: np.zeros(2, np.float32) for name in shapes.keys() - {*running, BATCH_WEIGHT}}
        return cls(np.zeros(2, np.float32), latest, sums)

    @classmethod
    def from_lists(cls, examples: Any, latest: Mapping[str, Any], sums: Mapping[str, Any]) -> Tally:
        def pair(value: Any) -> np.ndarray:  # Format 2 has only the first.
            return np.full(2, value, np.float32)

        held = {name: np.array(value, np.float32) for name, value in latest.items()}
        return cls(pair(examples), held, {name: pair(value) for name, value in sums.items()})

    def add(self, metrics: Mapping[str, Any], running: Collection[str], batch: Any) -> Tally:
        metrics = dict(metrics)
        weight = jnp.sum(metrics.pop(BATCH_WEIGHT, examples_in(batch)))
        weights = jnp.array([weight, 1], "float32")
        # A batch that weighs nothing may have NaN for a mean.
        sums = {
            name: self.sums.get(name, 0.0) + jnp.where(weights == 0, 0, jnp.mean(value) * weights)
            for name, value in metrics.items()
            if name not in running
        }
        latest = {name: value for name, value in metrics.items() if name in running}
        return Tally(self.examples + weights, latest, sums)

    def read(self) -> dict[str, np.ndarray]:
        """It waits for the device."""
        held = jax.tree.map(np.array, self)
        by = int(np.isnan(held.examples[0]))
        count = held.examples[by] or np.float32(1)
        return held.latest | {name: one[by] / count for name, one in held.sums.items()}


class Call:
    """A step for one shape of batch, in a device loop whose count is given at run time.

    Args:
        batch: One batch or, with `arrays`, its row numbers.
        arrays: The examples, on the device.
        length: The batches in a block. With 1 there is no loop, and a call is one step.
        donates: Whether a call uses up the leaves that it replaces.
    """

    def __init__(
        self,
        traced: Traced,
        leaves: list[Any],
        batch: Any,
        arrays: Any,
        length: int,
        devices: Devices,
        *,
        donates: bool,
        platform: str,
    ) -> None:
        self.length = length
        self.empty = Tally.empty(traced.metrics, traced.running)
        self._traced, self._arrays, self._devices = traced, arrays, devices
        self._fixed = sorted(set(range(len(leaves))) - set(traced.written))
        is_cpu_loop = length > 1 and platform == "cpu"
        self._step = traced.step(on_a_cpu=platform == "cpu")
        self._options = _CPU_LOOP_OPTIONS if is_cpu_loop else None

        def spec(array: Any, sharding: Any = devices.replicated, *first: int) -> Any:
            return jax.ShapeDtypeStruct((*first, *array.shape), array.dtype, sharding=sharding)

        def block(array: Any) -> Any:
            return spec(array, devices.sharding_of_a_block(array.shape), length)

        carry, fixed = self._split([spec(leaf, leaf.sharding) for leaf in leaves])
        shared = jax.tree.map(spec, (self.empty, arrays, np.int32(0)))
        self.arguments = carry, fixed, jax.tree.map(block, batch), *shared
        self.function = jax.jit(
            self._run,
            donate_argnums=(0,) if donates else (),
            out_shardings=([one.sharding for one in carry], devices.replicated),
        )

    def compile(self) -> None:
        self._call = self.function.lower(*self.arguments).compile(self._options)

    def can_add_to(self, tally: Tally) -> bool:
        return jax.tree.map(np.shape, tally) == jax.tree.map(np.shape, self.empty)

    def __call__(self, leaves: list[Any], tally: Tally, block: Any, count: int) -> Tally:
        """Starts `count` steps, and puts the leaves that they will give into `leaves`."""
        block = jax.tree.map(self._padded, block)
        carry, tally = self._call(*self._split(leaves), block, tally, self._arrays, np.int32(count))
        for index, leaf in zip(self._traced.written, carry, strict=True):
            leaves[index] = leaf
        return tally

    def _split(self, leaves: list[Any]) -> tuple[list[Any], list[Any]]:
        return [leaves[one] for one in self._traced.written], [leaves[one] for one in self._fixed]

    def _padded(self, batches: np.ndarray) -> Any:
        if len(batches) < self.length:
            # A new one each time: a call that is still running may read the last one in place.
            block = np.empty((self.length, *batches.shape[1:]), batches.dtype)
            block[: len(batches)], batches = batches, block
        return self._devices.put_block(batches)

    def _run(
        self, carry: list[Any], fixed: list[Any], block: Any, tally: Tally, arrays: Any, count: Any
    ) -> tuple[list[Any], Tally]:
        written = self._traced.written

        def one_step(index: Any, state: tuple[list[Any], Tally]) -> tuple[list[Any], Tally]:
            by_index = dict(zip([*written, *self._fixed], [*state[0], *fixed], strict=True))
            batch = jax.tree.map(
                lambda one: jax.lax.dynamic_index_in_dim(
                    one, index, keepdims=False, allow_negative_indices=False
                ),
                block,
            )
            batch = looked_up(batch, arrays)
            new, metrics = self._step([by_index[one] for one in sorted(by_index)], batch)
            added = state[1].add(metrics, self._traced.running, batch)
            return [new[one] for one in written], added

        if self.length == 1:
            return one_step(0, (carry, tally))
        return jax.lax.fori_loop(0, count, one_step, (carry, tally))


class Eager:
    """The same call with nothing traced or compiled."""

    length = 1
    empty = Tally.empty({}, ())

    def __init__(self, step: Step, arrays: Any) -> None:
        self._step, self._arrays = step, arrays

    def can_add_to(self, tally: Tally) -> bool:
        return True

    def __call__(self, leaves: list[Any], tally: Tally, block: Any, count: int) -> Tally:
        batch = looked_up(jax.tree.map(lambda one: jnp.asarray(one[0]), block), self._arrays)
        leaves[:], metrics = self._step(leaves, batch)
        return tally.add(metrics, metrics, batch)


def looked_up(batch: Any, arrays: Any) -> Any:
    if arrays is None:
        return batch
    return jax.tree.map(
        lambda one: one.at[batch].get(mode="promise_in_bounds", wrap_negative_indices=False), arrays
    )
