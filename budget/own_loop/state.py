"""The user's dictionary, on its way into a checkpoint and back."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from budget.errors import UsageError, shown
from budget.frameworks import loaded
from budget.frameworks.base import Framework
from budget.frameworks.cluster import Cluster
from budget.own_loop import tensor_file, tree
from budget.own_loop.rates import Rates
from budget.own_loop.rounds import Rounds
from budget.own_loop.stale import StaleCheck
from budget.own_loop.tensor_file import Reader
from budget.own_loop.tree import Flat, Leaf

Write = Callable[[str], None]

_STATE = "state.safetensors"
_OF_A_WORKER = "state-{}.safetensors"
_GRADIENTS = ".gradients"
# What differs from the chief's state travels to it through memory.
_MOST_OWN_BYTES = 256 << 20


class State:
    """
    Attributes:
        entries: The user's own dictionary.
    """

    def __init__(self, entries: dict[str, Any]) -> None:
        require_names(entries)
        self.entries = entries
        self.caveats: list[str] = []
        flat = self.flat()
        self.rates = Rates(flat)
        self._names = list(entries)
        self._first = {
            name: (x.about["dtype"], x.about["shape"]) for name, x in flat.leaves.items()
        }
        # A best loss so far, or an attention mask.
        self._never_finite = {name for name, one in flat.leaves.items() if not _is_finite(one)}
        self._note_the_start(flat)
        self.stale = StaleCheck(flat)

    def flat(self) -> Flat:
        return Flat(dict(self.entries))

    def is_finite(self) -> bool:
        """What a list has gained since the start is no weight."""
        flat = self.flat()
        names = (name for name in flat.leaves if name in self._first or name not in flat.ids)
        return all(_is_finite(flat.leaves[x]) for x in names if x not in self._never_finite)

    def writer(self, gradients: Mapping[Any, Any], cluster: Cluster, *, copies: bool) -> Write:
        """All workers call this together. Unless it `copies`, they must call the result too."""
        flat = Flat({**self.entries, _GRADIENTS: gradients})
        notes = {"nodes": json.dumps(flat.nodes), "rates": json.dumps(self.rates.get_state(flat))}
        notes["late"] = json.dumps([name for name in self.entries if name not in self._names])
        notes["in_place"] = json.dumps(
            [x for x, one in flat.ids.items() if one == self._ids.get(x)]
        )
        forms = {name: (x.about["dtype"], x.about["shape"]) for name, x in flat.leaves.items()}
        notes["reshaped"] = json.dumps([x for x, one in self._first.items() if one != forms.get(x)])
        shards = flat.shards
        whole = {name: one for name, one in flat.leaves.items() if name not in shards}
        of_others = self._differences(whole, notes, cluster)
        if copies and cluster.index:
            tree.give_parts(whole.values())
        is_copied = copies and not cluster.index
        tensors = {name: one.copy() if is_copied else one.tensor for name, one in whole.items()}
        to_give = list(whole.values()) if cluster.index else []

        def write(folder: str) -> None:
            if cluster.index:
                tree.give_parts(to_give)
            else:
                with open(os.path.join(folder, _STATE), "wb") as file:
                    tensor_file.write(file, tensors, notes)
            for index, content in of_others.items():
                with open(os.path.join(folder, _OF_A_WORKER.format(index)), "wb") as file:
                    file.write(content)
            if shards:
                from budget.frameworks import torch_shards

                torch_shards.write(folder, shards, cluster)

        return write

    def restore(self, folder: str, worker: int, *, goes_back: bool) -> dict[Any, Any]:
        """Returns the gradients that were saved with it.

        Args:
            goes_back: Whether this job has trained the state, which may so have grown in any way.
        """
        if not Saved.is_in(folder):
            raise UsageError(
                "The run in this model_dir was not made by budget.Run, so it cannot be resumed "
                "here. Nothing was changed. Choose a new model_dir."
            )
        saved = Saved(folder, worker, loaded.named)
        for name in self.entries.keys() - saved.entries.keys() if goes_back else ():
            del self.entries[name]
        flat = self.flat()
        late = dict.fromkeys(saved.note("late"))  # They were added inside the block.
        tree.require_keys((), saved.entries, late | self.entries)
        builder, rates = saved.builder(flat, [*saved.entries, _GRADIENTS]), saved.note("rates")
        builder.instead = self.rates.changed(rates, flat)
        builder.reshaped = set(flat.leaves) if goes_back else builder.reshaped
        self.stale.note_the_new(flat)
        rounds = Rounds(self.entries, flat.size)
        del flat
        rounds.build(builder, saved.entries, strict=not goes_back)
        self.rates.follow_the_peak(rates, self.flat())
        self._note_the_start(flat := self.flat())
        self.stale.note_the_restored(flat)
        return tree.Builder(builder.array).build(saved.gradients, strict=False)

    def _note_the_start(self, flat: Flat) -> None:
        """An id may pass to another object, but only once the user holds the first no more."""
        self._ids = flat.ids

    def _differences(
        self, leaves: Mapping[str, Leaf], notes: Mapping[str, str], cluster: Cluster
    ) -> dict[int, bytes]:
        """For the chief: a file of each worker's state, with only the arrays that are its own."""
        if cluster.size == 1:
            return {}
        sums = {name: tree.checksum(x.array) for name, x in leaves.items() if not x.is_shared}
        of_the_chief = json.loads(
            cluster.gather(json.dumps({} if cluster.index else sums).encode())[0]
        )
        own = {name: leaves[name].tensor for name in sums if sums[name] != of_the_chief.get(name)}
        file = io.BytesIO()
        if (
            cluster.index
            and sum(one.size for one in own.values()) * cluster.size <= _MOST_OWN_BYTES
        ):
            tensor_file.write(file, own, notes)
        found = dict(list(enumerate(cluster.gather(file.getvalue())))[1:])
        if not all(found.values()):
            self.caveats.append(
                "The workers' states differ from the chief's by over "
                f"{_MOST_OWN_BYTES >> 20} MiB, so only the chief's is saved."
            )
        return {} if cluster.index else {index: one for index, one in found.items() if one}


class Saved:
    """One worker's state, in a checkpoint.

    Attributes:
        entries, gradients: Their nodes.
    """

    def __init__(self, folder: str, worker: int, framework: Callable[[str], Framework]) -> None:
        self._folder, self._framework = folder, framework
        self._own = self._of_all = Reader(os.path.join(folder, _STATE))
        if os.path.exists(path := os.path.join(folder, _OF_A_WORKER.format(worker))):
            self._own = Reader(path)
        nodes = self.note("nodes")
        self._nodes = dict(zip(nodes["keys"]["parts"], nodes["parts"], strict=True))
        self.entries = dict(self._nodes)
        self.gradients = self.entries.pop(_GRADIENTS)

    @staticmethod
    def is_in(folder: str) -> bool:
        return os.path.exists(os.path.join(folder, _STATE))

    def note(self, name: str) -> Any:
        return json.loads(self._own.notes[name])

    def builder(self, flat: Flat, names: Iterable[str]) -> tree.Builder:
        """For the entries of these names, after the pattern of `flat`, which it does not hold."""
        shards = _read_shards(self._folder, {"parts": [self._nodes[x] for x in names]}, flat)
        modules = list(flat.of_torch("module"))
        paths = {name: leaf.path for name, leaf in flat.leaves.items()}
        in_modules = {name for name, path in paths.items() if tree.is_under(path, modules)}

        def array(node: Mapping[str, Any], like: Any) -> Any:
            # A module copies for itself, and the device need not hold its weights twice.
            name, framework = node["name"], self._framework(node["of"])
            like = None if name in in_modules else like
            if name in shards:
                return shards[name]
            if like is not None and framework.name == "torch" and framework.is_shared(like):
                raise tree.misfit(paths[name], "not sharded", like)
            file = self._own if name in self._own.spans else self._of_all
            return framework.from_raw(file.raw(name), node, like)

        return tree.Builder(array, {}, set(self.note("in_place")), set(self.note("reshaped")))


def require_names(entries: object) -> None:
    if not (isinstance(entries, dict) and all(isinstance(name, str) for name in entries)):
        raise UsageError(
            "state: expected a dictionary with names as its keys, such as "
            f"{{'model': model, 'optimizer': optimizer}}, got {shown(entries)}."
        )


def _is_finite(leaf: Leaf) -> bool:
    return leaf.framework.is_finite(leaf.array)


def _read_shards(folder: str, nodes: Any, flat: Flat) -> dict[str, Any]:
    def sharded(node: Any) -> list[Any]:
        if not isinstance(node, dict):
            return []
        below = [*node.get("parts", ()), node.get("state")]
        return [node] if "placements" in node else [one for x in below for one in sharded(x)]

    if not (stored := {node["name"]: node for node in sharded(nodes)}):
        return {}
    from budget.frameworks import torch_shards

    # What has no id is an object's, which is restored in place.
    return torch_shards.read(folder, stored, flat.shards, flat.leaves.keys() - flat.ids.keys())
