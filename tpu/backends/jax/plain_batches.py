"""A plain step gets its batch as `jax.jit` would hand it over: the same tree, shapes and types."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from tpu.data.batches import Rules, as_array, lists_examples, with_rows


@functools.partial(jax.tree_util.register_dataclass, data_fields=["data"], meta_fields=["key_kind"])
@dataclasses.dataclass(frozen=True)
class _Boxed:
    """What NumPy has no type for: a random key, or a Python number, which takes on other types."""

    data: Any
    key_kind: Any = None


class PlainRules(Rules):
    def batch(self, name: str, data: Any) -> Any:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, _Boxed):
                return leaf
            if type(leaf) in (int, float):
                return _Boxed(np.asarray(leaf))
            return _converted(leaf, convert, functools.partial(as_array, name))

        return jax.tree.map(convert, data, is_leaf=_is_boxed)

    def examples(self, name: str, data: Any) -> Any:
        def convert(leaf: Any) -> Any:
            return _converted(leaf, convert, functools.partial(with_rows, name))

        return jax.tree.map(convert, data, is_leaf=lists_examples)

    def map(self, function: Callable[[Any], Any], nest: Any) -> Any:
        return jax.tree.map(function, nest)

    def leaves(self, nest: Any) -> list[Any]:
        return jax.tree.leaves(nest)


def unboxed(batch: Any) -> Any:
    def of(leaf: Any) -> Any:
        if not _is_boxed(leaf):
            return leaf
        if leaf.key_kind:
            return jax.random.wrap_key_data(leaf.data, impl=leaf.key_kind)
        return jax.lax.full_like(0.0 if leaf.data.dtype.kind == "f" else 0, leaf.data)

    return jax.tree.map(of, batch, is_leaf=_is_boxed)


def examples_in(batch: Any) -> float:
    """NaN unless all its arrays have one length."""
    leaves = [one for one in jax.tree.leaves(batch, is_leaf=_is_boxed) if not _is_boxed(one)]
    lengths = {len(leaf) for leaf in leaves if leaf.ndim}
    return lengths.pop() if len(lengths) == 1 else np.nan


def _converted(leaf: Any, convert: Callable[[Any], Any], as_numpy: Callable[[Any], Any]) -> Any:
    if isinstance(leaf, Mapping):  # One that JAX does not know, such as a tokenizer's.
        return jax.tree.map(convert, dict(leaf), is_leaf=lists_examples)
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return _Boxed(np.asarray(jax.random.key_data(leaf)), str(jax.random.key_impl(leaf)))
    return as_numpy(leaf)


def _is_boxed(leaf: Any) -> bool:
    return isinstance(leaf, _Boxed)
