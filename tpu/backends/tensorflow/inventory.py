"""Which variables make up the training state, and the key that each has in every process."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tpu.backends.tensorflow.steps import Step
from tpu.keras.places import Reach, places_of, renumbered
from tpu.keras.state import given_names, groups_of
from tpu.state.matching import Entry, Traits

# These keep state in something that is no variable.
_TABLE_WRITES = ("LookupTableInsert", "LookupTableRemove", "QueueEnqueue")


class Inventory:
    """The variables that Keras lists, that the step touches, or that the model holds besides.

    Attributes:
        groups: The first four hold what they did in format 1, in its order, since its checkpoints
            have no keys. `idle` is what the model holds and this step does not touch.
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
        self.groups = {name: self._new(variables) for name, variables in listed.items()}
        self._unlisted = self._new(sorted(step.variables, key=lambda variable: variable.name))
        self.groups["other"] += self._unlisted
        self.groups["idle"] = self._new(one.value for one in places if one.reach < Reach.BORROWED)

        paths = {id(sums): f"logs.{name}" for name, sums in step.sums.items()}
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


def _unwrapped(variable: Any) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def _fixed_shape(variable: tf.Variable) -> tuple[int, ...] | None:
    return tuple(variable.shape) if variable.shape.is_fully_defined() else None
