"""Every variable that training changes, and the key that each has in every process."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tpu.backends.tensorflow import bundle
from tpu.backends.tensorflow.replicas import Replicas
from tpu.backends.tensorflow.steps import Step, trace
from tpu.keras import export
from tpu.keras.places import Reach, places_of, renumbered
from tpu.keras.state import given_names, groups_of, weights_are_finite
from tpu.state.checkpoint import State, Write, size_of
from tpu.state.matching import Entry, Traits

_SAME_ON_ALL_REPLICAS = ("weights", "optimizer")
_EAGER_CHECKS = 8
# These keep state in something that is no variable.
_TABLE_WRITES = ("LookupTableInsert", "LookupTableRemove", "QueueEnqueue")


class _Inventory:
    """The variables that Keras lists, that the step touches, or that the model holds besides.

    Attributes:
        groups: The first four hold what they did in format 1, in its order, since its checkpoints
            have no keys. `idle` is what the model holds and this step does not touch, and the
            pace: a checkpoint may lack those.
        entries: Each variable of the groups, by its description.
    """

    def __init__(self, model: keras.Model, step: Step, strategy: tf.distribute.Strategy) -> None:
        self._model, self._step, self._strategy = model, step, strategy
        self._seen: set[int] = set()
        holders = (tf.Module, tf.random.Generator)
        places = list(places_of(model, leaves=(tf.Variable,), holders=holders))
        places = [one for one in places if isinstance(one.value, keras.Variable | tf.Variable)]

        listed: dict[str, list[Any]] = {**groups_of(model)}
        listed["metrics"] = [*listed["metrics"], *step.sums.values()]
        attributes = [one for _, one in sorted(vars(model).items()) if isinstance(one, tf.Variable)]
        listed["other"] = [*listed["other"], *attributes]
        paced = step.pacing.variables if step.pacing else {}
        of_the_pace = self._new(paced.values())
        self.groups = {name: self._new(variables) for name, variables in listed.items()}
        self._unlisted = self._new(sorted(step.variables, key=lambda variable: variable.name))
        self.groups["other"] += self._unlisted
        self.groups["idle"] = self._new(one.value for one in places if one.reach < Reach.BORROWED)
        self.groups["idle"] += of_the_pace

        paths = {id(sums): f"logs.{name}" for name, sums in step.sums.items()}
        paths |= {id(variable.value): key for key, variable in paced.items()}
        for path, value, _ in places:
            whole = _unwrapped(value)
            paths.setdefault(id(whole), path)
            for index, part in enumerate(strategy.experimental_local_results(whole)):
                paths.setdefault(id(part), f"{path}.{index}")
        pathless = [one for group in self.groups.values() for one in group if id(one) not in paths]
        names = renumbered([variable.name.removesuffix(":0") for variable in pathless])
        paths |= {id(one): f"<{name}>" for one, name in zip(pathless, names, strict=True)}
        self.entries = {
            Entry(name, index, paths[id(one)], _fixed_shape(one), one.dtype.name): one
            for name, group in self.groups.items()
            for index, one in enumerate(group)
        }

    @functools.cached_property
    def traits(self) -> dict[str | None, Traits]:
        _, roles = self._step.computation
        names = {id(variable.value): name for variable, name in given_names(self._model)}
        return {
            entry.key: Traits(names.get(id(variable)), *roles.get(id(variable), ()))
            for entry, variable in self.entries.items()
        }

    def _new(self, variables: Iterable[Any]) -> list[tf.Variable]:
        found = []
        for variable in map(_unwrapped, variables):
            if id(variable) not in self._seen:
                parts = self._strategy.experimental_local_results(variable)
                self._seen.update(map(id, [variable, *parts]))
                found.append(variable)
        return found

    def look_alikes(self, entries: Iterable[Entry]) -> list[list[Entry]]:
        """Those of `entries` that Keras does not list, and that share a name, shape and type."""
        unlisted, kinds = set(map(id, self._unlisted)), collections.defaultdict(list)
        for entry in entries:
            if id(variable := self.entries[entry]) in unlisted:
                kinds[variable.name, entry.shape, entry.dtype].append(entry)
        return [alike for alike in kinds.values() if len(alike) > 1]

    def caveats(self) -> Iterator[str]:
        if self._step.is_eager:
            yield (
                "With run_eagerly=True, nothing shows which state the step touches. Only the "
                "variables that the model holds are saved, and a resume needs them built before "
                "its first step: call `build` on any optimizer of your own."
            )
        for op in sorted(op for op in self._step.op_types if op.startswith(_TABLE_WRITES)):
            yield f"The step keeps state with {op}, which is not saved. Keep it in a variable."


class Variables(State):
    """The variables of a model and its traced train step.

    `tf.train.Checkpoint(model=model)` would leave out dropout's seeds and the metrics, and a
    resumed run would be another run.
    """

    def __init__(self, model: keras.Model, step: Step, replicas: Replicas) -> None:
        self._model, self._step, self._replicas = model, step, replicas
        self._strategy = replicas.strategy
        self._found: _Inventory | None = None
        self._doubts: list[str] = []
        self._copier = bundle.Copier()
        self._checks, self._traced_check = 0, None
        self._fingerprints: dict[Entry, bytes] = {}

    @property
    def _inventory(self) -> _Inventory:
        if self._found is None or self._step.is_eager:  # An eager step may add variables.
            self._found = _Inventory(self._model, self._step, self._strategy)
        return self._found

    @property
    def entries(self) -> list[Entry]:
        return list(self._inventory.entries)

    @property
    def traits(self) -> dict[str | None, Traits]:
        return self._inventory.traits

    def caveats(self) -> list[str]:
        """Why a resume may not bring each value back to its place, or this one may not have."""
        return [*self._inventory.caveats(), *self._doubts]

    def snapshot(self, *names: str) -> Snapshot:
        """Of these groups, or of all."""
        found = self._inventory.groups
        groups = {name: found[name] for name in names or found}
        same = [one for name in _SAME_ON_ALL_REPLICAS for one in groups.pop(name, [])]
        return self._snapshot((one for group in groups.values() for one in group), same)

    def snapshot_for(self, test_step: Step) -> Snapshot:
        """All that an evaluation may change, which is seldom a weight."""
        groups, written = self._inventory.groups, test_step.written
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

    def weights(self) -> list[np.ndarray]:
        return [one.numpy() for one in self._inventory.groups["weights"] if one.dtype.is_floating]

    def weights_are_finite(self) -> bool:
        """With `rewind` it is asked after each loop, and a graph soon pays for its tracing."""
        self._checks += 1
        check = functools.partial(weights_are_finite, self._model)
        if self._checks == _EAGER_CHECKS and not self._step.is_eager:
            self._traced_check = trace(check)
        return bool((self._traced_check or check)())

    def checksum(self) -> object:
        return export.checksum(self._model)

    def frozen(self) -> dict[Entry, Callable[[], Any]]:
        written = set(map(id, self._step.written))
        untrained = {id(weight.value) for weight in self._model.non_trainable_weights} - written
        return {
            entry: variable.numpy
            for entry, variable in self._inventory.entries.items()
            if id(variable) in untrained and size_of([entry])
        }

    def has_changed(self, entries: Collection[Entry]) -> bool:
        """TensorFlow counts no writes, so this reads each value: in place, at the speed of memory.

        To hold on to the tensors would need no reading, but a `set_weights` would then double them.
        """
        variables, seen = self._inventory.entries, self._fingerprints
        self._fingerprints = {entry: _fingerprint(variables[entry]) for entry in entries}
        return self._fingerprints != seen

    def bytes_for_a_copy(self, entries: Collection[Entry]) -> float:
        return size_of(entries) - self._copier.size

    def writer(self, entries: Collection[Entry], *, copies: bool) -> Write:
        """A copy must have been written before the next one is made."""
        variables = self._inventory.entries
        with self._strategy.scope():
            values = {entry: variables[entry].read_value() for entry in entries}
        if copies:
            values = {entry: self._copier.copy(entry, value) for entry, value in values.items()}
        return lambda folder: bundle.write(folder, values, self._replicas.io_device(folder))

    def index(self, frozen: Collection[Entry]) -> dict[str, Any]:
        return bundle.index(self.entries)

    def assign(self, values: Iterable[tuple[Entry, Entry, Any]], folder: str) -> None:
        inventory, by_order = self._inventory, []
        with self._strategy.scope():
            for entry, source, value in values:
                variable = inventory.entries[entry]
                variable.assign(tf.cast(value, variable.dtype))
                by_order += [entry] * (source.key is None)
        self._doubts = list(_doubts_about(sorted(by_order, key=lambda one: one.index), inventory))


class Snapshot:
    """Variables' values, to which a call goes back. Those of one group have one value."""

    def __init__(self, groups: Iterable[Sequence[tf.Variable]]) -> None:
        self._values = [(group, group[0].numpy()) for group in groups]

    def equals(self, other: Snapshot) -> bool:
        """Whether two snapshots hold the same bits."""
        pairs = zip(self._values, other._values, strict=True)
        return all(_bits(one) == _bits(two) for (_, one), (_, two) in pairs)

    def __call__(self) -> None:
        for group, value in self._values:
            for variable in group:
                variable.assign(value)


def _bits(value: Any) -> Any:
    array = np.asarray(value)
    return array.tolist() if array.dtype.hasobject else array.tobytes()


def _fingerprint(variable: tf.Variable) -> bytes:
    value = variable.read_value()
    with tf.device("CPU:0"):
        return tf.fingerprint(tf.reshape(value, [1, -1])).numpy().tobytes()


def _doubts_about(by_order: Iterable[Entry], inventory: _Inventory) -> Iterator[str]:
    """Format 1 has only the order to go by."""
    for alike in inventory.look_alikes(by_order):
        first, *others = (Snapshot([[inventory.entries[entry]]]) for entry in alike)
        if not all(map(first.equals, others)):  # Else no order is wrong.
            yield (
                f"The checkpoint does not tell {', '.join(str(one.key) for one in alike)} "
                "apart, so they may have come back with each other's values."
            )


def _unwrapped(variable: Any) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def _fixed_shape(variable: tf.Variable) -> tuple[int, ...] | None:
    return tuple(variable.shape) if variable.shape.is_fully_defined() else None
