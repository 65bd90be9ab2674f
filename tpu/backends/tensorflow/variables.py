"""Every variable that training changes: snapshot, saved and restored."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from budget.store.checkpoints import LEAST_PART_BYTES, frozen_name
from tpu.backends.tensorflow import bundle
from tpu.backends.tensorflow.copier import Copier
from tpu.backends.tensorflow.inventory import Inventory
from tpu.backends.tensorflow.replicas import Replicas
from tpu.backends.tensorflow.steps import Step
from tpu.state.matching import Entry, Side, match

_SAME_ON_ALL_REPLICAS = ("weights", "optimizer")


class State:
    """The variables of a model and its traced train step.

    `tf.train.Checkpoint(model=model)` would leave out dropout's seeds and the metrics, and a
    resumed run would be another run.
    """

    def __init__(self, model: keras.Model, step: Step, replicas: Replicas) -> None:
        self._model, self._step, self._strategy = model, step, replicas.strategy
        self._io_device = replicas.io_device
        self._found: Inventory | None = None
        self._doubts: list[str] = []
        self._copier = Copier()
        self._frozen: tuple[str, dict[Entry, tf.Variable]] | None = None

    @property
    def _inventory(self) -> Inventory:
        if self._found is None or self._step.is_eager:  # An eager step may add variables.
            self._found = Inventory(self._model, self._step, self._strategy)
        return self._found

    @property
    def groups(self) -> dict[str, list[tf.Variable]]:
        return self._inventory.groups

    def caveats(self) -> list[str]:
        """Why a resume may not bring each value back to its place, or this one may not have."""
        return [*self._inventory.caveats(), *self._doubts]

    def snapshot(self, *names: str) -> Snapshot:
        groups = {name: self.groups[name] for name in names or self.groups}
        same = [one for name in _SAME_ON_ALL_REPLICAS for one in groups.pop(name, [])]
        return self._snapshot((one for group in groups.values() for one in group), same)

    def snapshot_for(self, test_step: Step) -> Snapshot:
        """All that an evaluation may change, which is seldom a weight."""
        groups, written = self.groups, test_step.written
        if test_step.is_eager:
            untrained = [variable for variable in groups["weights"] if not variable.trainable]
            written = [*untrained, *groups["idle"]]
        return self._snapshot([*groups["metrics"], *groups["other"], *written])

    def _snapshot(
        self, variables: Iterable[tf.Variable], same: Iterable[tf.Variable] = ()
    ) -> Snapshot:
        """Of each replica's own part, so that other workers need not take part.

        Of those that are the `same` on all replicas, one copy comes to the host, and not hundreds.
        """
        parts_of = self._strategy.experimental_local_results
        apart = {id(part): [part] for variable in variables for part in parts_of(variable)}
        return Snapshot([*apart.values(), *map(parts_of, same)])

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        snapshot = self.snapshot()
        yield
        snapshot.roll_back()

    def parts(self) -> dict[str, Callable[[str], None]]:
        """The frozen weights, if they are worth a part. The next `save` then leaves them out."""
        written = set(map(id, self._step.written))
        untrained = {id(weight.value) for weight in self._model.non_trainable_weights} - written
        frozen = {
            entry: variable
            for entry, variable in self._inventory.entries.items()
            if id(variable) in untrained and entry.shape is not None and entry.dtype != "string"
        }
        self._frozen = None
        if _size(frozen.values()) < LEAST_PART_BYTES:
            return {}
        name = frozen_name(
            (entry, np.ascontiguousarray(variable.numpy()).view(np.uint8).data)
            for entry, variable in frozen.items()
        )
        self._frozen = name, frozen
        return {name: lambda folder: bundle.write(folder, frozen, self._io_device(folder))}

    @property
    def bytes_for_a_copy(self) -> int:
        """The memory that `copy_writer` needs, beyond what it holds already."""
        _, frozen = self._frozen or (None, {})
        saved = (one for entry, one in self._inventory.entries.items() if entry not in frozen)
        return _size(saved) - self._copier.size

    def writer(self, notes: Mapping[str, Any]) -> bundle.Write:
        """Writes the variables as they are when it is called."""
        variables, text = self._to_save(notes)
        return lambda folder: bundle.write(folder, variables, self._io_device(folder), text)

    def copy_writer(self, notes: Mapping[str, Any]) -> bundle.Write:
        """Writes them as they are now. It must have ended before the next one is made."""
        variables, text = self._to_save(notes)
        with self._strategy.scope():
            values = {entry: variable.read_value() for entry, variable in variables.items()}
        values = {entry: self._copier.copy(entry, value) for entry, value in values.items()}
        return lambda folder: bundle.write_values(folder, values, self._io_device(folder), text)

    def _to_save(self, notes: Mapping[str, Any]) -> tuple[dict[Entry, tf.Variable], str]:
        entries = self._inventory.entries
        part, frozen = self._frozen or (None, {})
        unfrozen = {entry: variable for entry, variable in entries.items() if entry not in frozen}
        return unfrozen, bundle.notes_text(
            {**notes, "traits": self._inventory.traits}, entries, part
        )

    def restore(self, stored: bundle.Stored) -> None:
        """Checks every shape before it assigns anything, so that a misfit changes nothing."""
        inventory = self._inventory
        present = Side(inventory.entries, inventory.traits)
        pairs = match(present, Side(stored.entries, stored.notes.get("traits")), stored.folder)
        with stored.values() as take, self._strategy.scope():
            for entry, source in pairs.items():
                variable = inventory.entries[entry]
                variable.assign(tf.cast(take(source), variable.dtype))
        self._doubts = list(self._doubts_about(pairs, inventory))

    def _doubts_about(self, pairs: Mapping[Entry, Entry], inventory: Inventory) -> Iterator[str]:
        """Format 1 has only the order to go by."""
        by_order = [entry for entry, source in pairs.items() if source.key is None]
        for alike in inventory.look_alikes(by_order):
            first, *others = (Snapshot([[inventory.entries[entry]]]) for entry in alike)
            if not all(map(first.equals, others)):  # Else no order is wrong.
                yield (
                    f"The checkpoint does not tell {', '.join(str(one.key) for one in alike)} "
                    "apart, so they may have come back with each other's values."
                )


class Snapshot:
    """The values of some variables, to go back to. Those of one group have one value."""

    def __init__(self, groups: Iterable[Sequence[tf.Variable]]) -> None:
        self._values = [(group, group[0].numpy()) for group in groups]

    def equals(self, other: Snapshot) -> bool:
        """Whether two snapshots hold the same bits."""
        pairs = zip(self._values, other._values, strict=True)
        return all(_bits(one) == _bits(two) for (_, one), (_, two) in pairs)

    def roll_back(self) -> None:
        for group, value in self._values:
            for variable in group:
                variable.assign(value)


def _bits(value: Any) -> Any:
    array = np.asarray(value)
    return array.tolist() if array.dtype.hasobject else array.tobytes()


def _size(variables: Iterable[tf.Variable]) -> int:
    return sum((variable.shape.num_elements() or 0) * variable.dtype.size for variable in variables)
