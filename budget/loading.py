"""Gives a state the values of a step that a `Run` has kept."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from budget.errors import UsageError, suggestion
from budget.frameworks import loaded
from budget.frameworks.base import Framework
from budget.log import logger
from budget.own_loop import export
from budget.own_loop.state import Saved, require_names
from budget.own_loop.tree import Builder, Flat, Leaf, name_of
from budget.store.kept import Kept, KeptSteps


def load(state: dict[str, Any], model_dir: str | os.PathLike[str], step: int | str = "last") -> int:
    """Loads a step of a `Run` into `state`, and returns that step. The folder is only read.

    >>> load({"model": model}, "runs/mine", step="best")

    Args:
        state: The run's dictionary, or some of its entries. As in a resume, objects are restored
            in place, and other entries are replaced in the dictionary.
        model_dir: A folder or a bucket's URL. A job may be live in it.
        step: `last`, `best` or a number. The best step has only the exported arrays. What it
            lacks, such as a torch optimizer, stays as it is, and a warning names it.

    Raises:
        budget.UsageError: If that step is not kept, or does not fit. `state` is then as it was.
    """
    require_names(state)
    if not state:
        raise UsageError("state: expected the entries to load, such as {'model': model}, got {}.")

    def take(kept: Kept, folder: str) -> None:
        with _undone_on_error(state, flat := Flat(dict(state))):
            read = _from_a_checkpoint if kept.files is None else _from_an_export
            state.update(read(state, flat, folder))

    return KeptSteps(model_dir).load(step, take)


def _from_a_checkpoint(state: dict[str, Any], flat: Flat, folder: str) -> dict[str, Any]:
    if not Saved.is_in(folder):
        raise UsageError(
            f"The checkpoint {folder!r} was not made by budget.Run. For a run of tpu.fit, use "
            "tpu.load."
        )
    saved = Saved(folder, 0, _imported)
    if name := next((name for name in state if name not in saved.entries), None):
        raise UsageError(
            f"state: the checkpoint {folder!r} has no {name!r}. It has "
            f"{', '.join(map(repr, saved.entries))}.{suggestion(name, saved.entries)}"
        )
    builder = saved.builder(flat, state)
    return {name: builder.build(saved.entries[name], x, (name,)) for name, x in state.items()}


def _from_an_export(state: dict[str, Any], flat: Flat, folder: str) -> dict[str, Any]:
    """An export has no plain values, and some objects would be only half loaded without them."""
    skipped = flat.of_torch("optimizer") | flat.of_torch("scheduler")
    skipped |= {at: x for at, x in flat.objects.items() if (one := loaded.access(x)) and one.seed}
    if not (raws := export.read(flat, folder, list(skipped))):
        raise UsageError(f"state: {folder!r} holds only a model's arrays, and none was given.")

    def array(node: Mapping[str, Any], like: Any) -> Any:
        name, framework = node["name"], loaded.named(node["of"])
        if name not in raws:
            return like
        if framework.name != "torch":
            return framework.from_raw(raws.pop(name), node, like)
        if framework.is_shared(like):
            raise UsageError(f"{name} is sharded, and {folder!r} is not. Load it before sharding.")
        # In place, since an optimizer may hold the tensor.
        return framework.refilled(like, framework.from_raw(raws.pop(name), node, None))

    names = {flat.leaves[name].path[0] for name in raws}
    left = [(name,) for name in state if name not in names] + [x for x in skipped if x[0] in names]
    builder, nodes = Builder(array, skipped), dict(zip(state, flat.nodes["parts"], strict=True))
    made = {name: builder.build(nodes[name], state[name], (name,)) for name in names}
    if left:
        listed = ", ".join(map(name_of, left))
        logger.warning("The best step has only the exported arrays. Left as it was: %s.", listed)
    return made


def _imported(name: str) -> Framework:
    """NumPy stands in for a framework that the program has not imported."""
    return next((one for one in loaded.frameworks() if one.name == name), loaded.NUMPY)


@contextlib.contextmanager
def _undone_on_error(state: dict[str, Any], flat: Flat) -> Iterator[None]:
    """A `load_state_dict` may refuse after it has taken some of the values."""
    before = {name: _kept(leaf) for name, leaf in flat.leaves.items()}
    try:
        yield
    except BaseException:
        builder = Builder(lambda node, _: before[node["name"]], {}, flat.ids, before)
        for (name, entry), node in zip(state.items(), flat.nodes["parts"], strict=True):
            builder.build(node, entry, (name,), strict=False)
        raise


def _kept(leaf: Leaf) -> Any:
    """A copy on the host. JAX's arrays never change."""
    if leaf.framework.name == "torch":
        return leaf.array.detach().to("cpu", copy=True)
    return leaf.array if leaf.framework.name == "jax" else leaf.array.copy()
