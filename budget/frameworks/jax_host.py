"""JAX's arrays on their way to the host and back, with no copy left behind.

An array remembers the value that it has once brought to the host, and so does each of its shards,
for as long as it lives. So all that reads a state goes through here.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from budget.store.shelf import Shelf


def alias(array: jax.Array) -> jax.Array:
    """Another array over the same memory. What it remembers goes with it."""
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def is_spread(array: jax.Array) -> bool:
    """Whether no one process holds all of it."""
    return not (array.is_fully_addressable or array.is_fully_replicated)


def on_the_host(array: Any, *, copies: bool = False) -> np.ndarray:
    """All processes must ask for one that is spread.

    Args:
        copies: Whether the result must outlast the array. A CPU would else lend its own memory.
    """
    if isinstance(array, jax.Array) and is_spread(array):
        from jax.experimental import multihost_utils

        array = multihost_utils.process_allgather(array, True)
    if not isinstance(array, jax.Array):
        return np.array(array) if copies else np.asarray(array)
    is_lent = array.is_fully_replicated and next(iter(array.devices())).platform == "cpu"
    value = (np.array if copies and is_lent else np.asarray)(alias(array))
    gc.collect(0)  # JAX 0.12 holds each copy until the next step, or a collection of any kind.
    return value


def placed_like(value: np.ndarray, like: Any) -> jax.Array:
    """With the sharding of `like`, if that was given one."""
    if not getattr(like, "committed", False):
        return jax.numpy.asarray(value)
    return jax.make_array_from_callback(value.shape, like.sharding, value.__getitem__)


def shelved(array: jax.Array, shelf: Shelf) -> Callable[[], jax.Array]:
    """Returns a function that gives the array back, and that holds nothing on a device."""
    shape, sharding, is_committed = array.shape, array.sharding, array.committed
    shards = {str(shard.index): shard.data for shard in array.addressable_shards}
    parts = {index: shelf.put(on_the_host(data)) for index, data in shards.items()}
    first = weakref.ref(array)

    def take_down() -> jax.Array:
        if (same := first()) is not None and not same.is_deleted():
            return same
        if len(parts) == 1 and not is_committed:
            return jax.device_put(*(read() for read in parts.values()))
        places = sharding.addressable_devices_indices_map(shape).items()
        made = [jax.device_put(parts[str(index)](), device) for device, index in places]
        return jax.make_array_from_single_device_arrays(shape, sharding, made)

    return take_down
