"""Where the state and the batches go: one device, or a mesh over one or many processes."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

from budget.errors import UsageError
from budget.frameworks.jax_host import on_the_host
from budget.log import flush_streams
from tpu.backends import workers
from tpu.state.checkpoint import raw

_AXIS = "batch"
_OF_A_PEER = ("Gloo", "NCCL", "UNAVAILABLE", "Connection")


@dataclasses.dataclass(frozen=True)
class Devices:
    """A `Cluster`. Every process reads each whole batch, and hands its own devices their rows.

    Attributes:
        mesh: None for one device.
        axis: The axis of the mesh along which a batch is split.
    """

    mesh: Any = None
    axis: str = _AXIS

    @classmethod
    def all(cls) -> Devices:
        return (
            cls(_automatic(np.array(jax.devices()), (_AXIS,))) if jax.device_count() > 1 else cls()
        )

    @classmethod
    def of_the_user(cls, leaves: Iterable[Any]) -> Devices | None:
        """Those of a `keras.distribution`, or of the arrays' own shardings, or of `jax.set_mesh`.

        Inside that, a step may count on the types of the mesh's axes, so they stay as they are.
        """
        if (keras := sys.modules.get("keras")) and (
            distribution := keras.distribution.distribution()
        ):
            return cls(distribution.device_mesh.backend_mesh, distribution.batch_dim_name)
        shardings = [getattr(leaf, "sharding", None) for leaf in leaves]
        named = [one for one in shardings if isinstance(one, NamedSharding) and one.mesh.size > 1]
        if (mesh := jax.sharding.get_mesh()).empty:
            if not named:
                return None
            mesh = _automatic(named[0].mesh.devices, named[0].mesh.axis_names)
        taken = set(jax.tree.leaves([tuple(one.spec) for one in named]))
        return cls(mesh, min(mesh.axis_names, key=taken.__contains__))

    @property
    def count(self) -> int:
        return self.mesh.size if self.mesh else 1

    def describe(self) -> str:
        """As in `2 x 4 TPU v4 in 2 processes`."""
        shape = " x ".join(map(str, self.mesh.devices.shape if self.mesh else [1]))
        hosts = f" in {jax.process_count()} processes" if self.many_workers else ""
        return f"{shape} {jax.devices()[0].device_kind}{hosts}"

    @functools.cached_property
    def many_workers(self) -> bool:
        return jax.process_count() > 1

    @property
    def index(self) -> int:
        return jax.process_index()

    @property
    def can_leave_a_loop(self) -> bool:
        return not self.many_workers

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not (self.many_workers and any(word in str(error) for word in _OF_A_PEER)):
                raise
            # At exit JAX would wait minutes for the worker that is gone, and then abort.
            atexit.register(os._exit, 1)
            atexit.register(flush_streams)  # The last comes first.
            raise workers.lost(error) from error

    @functools.cached_property
    def replicated(self) -> jax.sharding.Sharding:
        if self.mesh:
            return NamedSharding(self.mesh, PartitionSpec())
        return SingleDeviceSharding(jax.numpy.zeros(()).device)

    def sharding_for(self, leaf: Any) -> jax.sharding.Sharding:
        """A leaf keeps the sharding that the user gave it."""
        own = getattr(leaf, "sharding", None)
        is_given = self.mesh and isinstance(own, NamedSharding) and own.mesh.size > 1
        return NamedSharding(self.mesh, own.spec) if own and is_given else self.replicated

    def sharding_by_rows(self, shape: Sequence[int], *, leading: int = 0) -> jax.sharding.Sharding:
        """Each device computes the whole of a batch that cannot be split evenly."""
        if not (self.mesh and shape) or shape[0] % self.mesh.shape[self.axis]:
            return self.replicated
        return NamedSharding(self.mesh, PartitionSpec(*[None] * leading, self.axis))

    @property
    def is_explicit(self) -> bool:
        """Whether it is a part of a batch's type that it is split, and so matters to a trace."""
        return bool(self.mesh) and self.axis in self.mesh.explicit_axes

    def sharding_of_a_block(self, shape: Sequence[int]) -> jax.sharding.Sharding:
        """For batches of this shape. On explicit axes, it is for the step's call to split them."""
        return self.replicated if self.is_explicit else self.sharding_by_rows(shape, leading=1)

    def put_block(self, block: np.ndarray) -> Any:
        """A call takes NumPy arrays by itself, and faster, where there is one device."""
        if not self.mesh:
            return block
        sharding = self.sharding_of_a_block(block.shape[1:])
        return jax.make_array_from_callback(block.shape, sharding, block.__getitem__)

    def copy(self, leaf: Any, sharding: jax.sharding.Sharding) -> jax.Array:
        """A copy that may be donated. It has a strong type, as it would after a restore.

        It waits, since the leaf's memory is not free for the next copy until this one is done.
        """
        is_array = isinstance(leaf, jax.Array)
        if not is_array or leaf.weak_type or (self.many_workers and leaf.is_fully_addressable):
            leaf, is_array = on_the_host(leaf), False
        placed = self.put(leaf, sharding)
        # JAX keeps to `may_alias=False` only for an array that has the sharding already.
        if is_array or _is_lent(leaf, placed):
            placed = jax.device_put(placed, sharding, may_alias=False)
        return placed.block_until_ready()

    def put(self, leaf: Any, sharding: jax.sharding.Sharding) -> jax.Array:
        """It may share the leaf's memory. A CPU does that with NumPy's too, if it is aligned."""
        if not self.many_workers or isinstance(leaf, jax.Array):
            return jax.device_put(leaf, sharding)
        # `device_put` would compare too, but by gathering a copy from every process.
        mark = zlib.crc32(raw(leaf))
        if self.agree([mark, -mark]) != [mark, -mark]:
            raise UsageError(
                "The processes hold different weights or arrays. Give all of them the same seed "
                "and the same data."
            )
        return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)

    def agree(self, values: Sequence[float]) -> Sequence[float]:
        if not self.many_workers:
            return values
        # As bits, since JAX would round them to float32.
        bits = multihost_utils.process_allgather(np.array(values, np.float64).view(np.uint32))
        return np.ascontiguousarray(bits).view(np.float64).min(axis=0).tolist()


def _is_lent(memory: np.ndarray, array: jax.Array) -> bool:
    shards = (one.data for one in array.addressable_shards if one.device.platform == "cpu")
    return any(np.may_share_memory(memory, on_the_host(shard)) for shard in shards)


def _automatic(devices: np.ndarray, names: Sequence[str]) -> Mesh:
    """With automatic axes, which `jax.make_mesh` does not give: XLA places all that is left."""
    return Mesh(devices, names, (AxisType.Auto,) * len(names))
