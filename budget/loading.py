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
from budget.own_loop.rounds import Rounds
from budget.own_loop.state import Saved, require_names
from budget.own_loop.tree import Builder, Flat, name_of
from budget.store.kept import Kept, KeptSteps
from budget.store.shelf import Shelf

# What builds the entries to load, and their nodes.
_Way = tuple[Builder, dict[str, Any]]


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
        read = _from_a_checkpoint if kept.files is None else _from_an_export
        with _undone_on_error(state) as rounds:
            rounds.build(*read(state, Flat(dict(state)), folder))

    return KeptSteps(model_dir).load(step, take)


def _from_a_checkpoint(state: dict[str, Any], flat: Flat, folder: str) -> _Way:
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
    return saved.builder(flat, state), {name: saved.entries[name] for name in state}


def _from_an_export(state: dict[str, Any], flat: Flat, folder: str) -> _Way:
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
    if left:
        listed = ", ".join(map(name_of, left))
        logger.warning("The best step has only the exported arrays. Left as it was: %s.", listed)
    return Builder(array, skipped), {x: node for x, node in _nodes(flat).items() if x in names}


def _imported(name: str) -> Framework:
    """NumPy stands in for a framework that the program has not imported."""
    return next((one for one in loaded.frameworks() if one.name == name), loaded.NUMPY)


def _nodes(flat: Flat) -> dict[str, Any]:
    return dict(zip(flat.nodes["keys"]["parts"], flat.nodes["parts"], strict=True))


@contextlib.contextmanager
def _undone_on_error(state: dict[str, Any]) -> Iterator[Rounds]:
    """A `load_state_dict` may refuse after it has taken some of the values."""
    flat = Flat(dict(state))
    size, nodes, shelf = flat.size, _nodes(flat), Shelf(flat.size)
    before = {name: x.framework.shelved(x.array, shelf) for name, x in flat.leaves.items()}
    builder = Builder(lambda node, like: before[node["name"]](like), {}, flat.ids, before)
    del flat
    rounds = Rounds(state, size)
    try:
        yield rounds
    except BaseException:
        # Until the first round is over, the dictionary has its own entries still.
        Rounds(state if rounds.has_begun else dict(state), size).build(builder, nodes, strict=False)
        raise
