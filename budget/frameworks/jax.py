"""JAX's arrays, keys and trees, Flax NNX objects, and `jax.distributed`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from budget.frameworks import jax_host
from budget.frameworks.base import Access, Framework
from budget.frameworks.cluster import Cluster
from budget.store.shelf import Shelf

# What `train()` and `eval()` set on an NNX module.
_MODES = ("deterministic", "use_running_average")


class _Jax(Framework):
    name = "jax"

    def is_array(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def describe(self, array: Any) -> dict[str, Any]:
        if array.is_deleted():
            raise ValueError("it was donated to a step. Put that step's result in its place")
        about = {"key": str(jax.random.key_impl(array))} if _is_key(array) else {}
        data = _data(array)
        is_weak = getattr(data, "weak_type", False) and not data.ndim
        return {**about, "dtype": data.dtype.name, "shape": list(data.shape), "weak": is_weak}

    def raw(self, array: Any, *, copies: bool = False) -> np.ndarray:
        return super().raw(jax_host.on_the_host(_data(array), copies=copies))

    def from_raw(self, raw: np.ndarray, about: Mapping[str, Any], like: Any) -> Any:
        value = super().from_raw(raw, about, None)
        if about["weak"] and (like is None or not like.committed):
            array = jnp.asarray(value.item())  # A weak type takes on the type of what it meets.
        else:
            array = jax_host.placed_like(value, like if like is None else _data(like))
        return jax.random.wrap_key_data(array, impl=about["key"]) if "key" in about else array

    def shelved(self, array: Any, shelf: Shelf) -> Callable[[Any], Any]:
        if _is_key(array) or not array.ndim:  # They are small, and would lose their kind.
            return lambda like: array
        take_down = jax_host.shelved(array, shelf)
        return lambda like: take_down()

    def sample(self, array: Any, count: int) -> np.ndarray:
        """On the host, since an operation on the device would compile."""
        own = jax_host.on_the_host(_data(array).addressable_data(0))
        return Framework().sample(own, count)

    def is_shared(self, array: Any) -> bool:
        return not array.is_fully_addressable

    def is_finite(self, array: Any) -> bool:
        shards = (one.data for one in _data(array).addressable_shards if not one.replica_id)
        return all(np.isfinite(jax_host.on_the_host(shard)).all() for shard in shards)

    def keeper(self, example: Any) -> Callable[[Any], Any]:
        return lambda value: value.mean() if value.ndim else value

    def total(self, kept: Sequence[Any]) -> float:
        return float(np.array(jax.device_get(list(kept)), np.float64).sum())

    def wait(self, arrays: Callable[[], Iterable[Any]]) -> None:
        jax.block_until_ready([one for one in arrays() if self.is_array(one)])

    def access(self, value: Any) -> Access | None:
        if not (nnx := _nnx_of(value)):
            return None

        def put(pure: Any) -> None:
            nnx.replace_by_pure_dict(state := nnx.state(value), pure)
            nnx.update(value, state)

        return Access(lambda: nnx.to_pure_dict(nnx.state(value)), put, is_complete=True)

    def children(self, value: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]] | None:
        found, tree = jax.tree_util.tree_flatten_with_path(value, lambda one: one is not value)
        if jax.tree_util.treedef_is_leaf(tree) and found:
            return None
        named = {jax.tree_util.keystr(path, simple=True): one for path, one in found}
        return named, tree.unflatten

    def generators(self) -> dict[str, Any]:
        return {}

    @contextlib.contextmanager
    def kept(self, entries: dict[str, Any], objects: Sequence[Any]) -> Iterator[None]:
        keys = {name: x for name, x in entries.items() if self.is_array(x) and _may_be_a_key(x)}
        with contextlib.ExitStack() as undo:
            undo.callback(entries.update, keys)
            for model in objects:
                if nnx := _nnx_of(model):
                    drawn = nnx.state(model, nnx.Any(nnx.RngState, nnx.BatchStat))
                    undo.callback(nnx.update, model, jax.tree.map(lambda one: one, drawn))
                    for _, node in nnx.iter_graph(model):
                        for mode in _MODES if isinstance(node, nnx.Module) else ():
                            if hasattr(node, mode):
                                undo.callback(setattr, node, mode, getattr(node, mode))
            yield

    def cluster(self) -> Cluster | None:
        if not jax.distributed.is_initialized() or jax.process_count() == 1:
            return None
        return Cluster(jax.process_index(), jax.process_count(), _all_gather)

    def platform(self) -> str:
        return f"JAX {jax.__version__}"


def _all_gather(array: Any) -> np.ndarray:
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array)


def _nnx_of(value: object) -> Any:
    """Flax's module, for one of its objects."""
    nnx = sys.modules.get("flax.nnx")
    return nnx if nnx and isinstance(value, nnx.Pytree) else None


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _may_be_a_key(array: Any) -> bool:
    return _is_key(array) or (array.dtype, array.shape) == (np.uint32, (2,))


def _data(array: Any) -> Any:
    return jax.random.key_data(array) if _is_key(array) else array


FRAMEWORK = _Jax()
