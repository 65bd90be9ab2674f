"""A Keras model as leaves and pure steps."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import keras

from budget.errors import UsageError
from tpu.keras import internals, state
from tpu.keras.inputs import with_nones
from tpu.keras.places import Reach, places_of
from tpu.keras.trainee import KerasTrainee
from tpu.metrics import flat
from tpu.options import FitOptions
from tpu.state.matching import Entry
from tpu.task import Task


class PureKerasTrainee(KerasTrainee):
    """The leaves are every variable that the model leads to, and not only those that Keras lists.

    A step would take any other for a constant, and a schedule or a loss weight would freeze.
    """

    def __init__(self, task: Task, options: FitOptions) -> None:
        model = task.model
        for method in (model.train_step, *([model.test_step] if task.validation else [])):
            if len(inspect.signature(method).parameters) == 1:
                raise UsageError(
                    f"On JAX, expected {method.__name__}(self, state, data), got one that takes "
                    "only the data, as on TensorFlow. Rewrite it, or set KERAS_BACKEND=tensorflow."
                )
        super().__init__(task, options)
        self._variables: list[keras.Variable] = []
        self._optimizers: dict[str, keras.Optimizer] = {}

    @property
    def is_eager(self) -> bool:
        return bool(self.model.run_eagerly or not self.model.jit_compile)

    def given_names(self) -> Mapping[int, str]:
        names = {id(variable): name for variable, name in state.given_names(self.model)}
        return {at: names[id(one)] for at, one in enumerate(self._variables) if id(one) in names}

    def arrays(self) -> list[Any]:
        return [variable.value for variable in self.model.variables]

    def build(self, batch: Any) -> list[Entry]:
        model = self.model
        internals.build_as_fit_does(model, jax.eval_shape(self._weighed, batch))
        self.stages.note_what_is_trained()
        places = list(places_of(model))
        paths = {id(place.value): place.path for place in places}
        groups = state.groups_of(model)
        # A variable inside an object that a loss refers to may be a setting, or another model.
        groups["idle"] = [
            value
            for _, value, reach in places
            if isinstance(value, keras.Variable) and (reach < Reach.BORROWED or not value.shape)
        ]
        for path, variable in self.stages.pacing.variables.items() if self.stages.pacing else ():
            groups["idle"].append(variable)
            paths[id(variable)] = path
        found: dict[int, tuple[Entry, keras.Variable]] = {}
        for group, variables in groups.items():
            new = {id(one): one for one in variables if id(one) not in found}
            for index, (key, one) in enumerate(new.items()):
                name = paths.get(key, f"<{group} {index}>")
                found[key] = Entry(group, index, name, tuple(one.shape), one.value.dtype.name), one
        self._variables = [variable for _, variable in found.values()]
        self._optimizers = state.by_rate_column(
            {path: one for path, one in state.optimizers_by_path(model).items() if one.built}
        )
        return [entry for entry, _ in found.values()]

    def read(self) -> Iterator[Any]:
        return (variable.value for variable in self._variables)

    def write(self, leaves: Iterable[tuple[int, Any]]) -> None:
        for index, leaf in leaves:
            if leaf is not self._variables[index].value:
                self._variables[index].assign(leaf)

    def holding(self, leaves: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        return internals.holding(self._variables, leaves)

    def train_step(self, leaves: list[Any], batch: Any) -> tuple[list[Any], dict[str, Any]]:
        optimizer = self.model.optimizer
        slots = optimizer.variables if optimizer else []
        return self._step(self._paced_step, [slots], leaves, self._weighed(batch))

    def _paced_step(self, state: Any, batch: Any) -> Any:
        with self._paced():
            results = self.model.train_step(state, batch)
        if self.stages.pacing:
            self.stages.pacing.advance()
        return results

    def _paced(self) -> contextlib.AbstractContextManager[None]:
        return self.stages.pacing.applied() if self.stages.pacing else contextlib.nullcontext()

    def test_step(self, leaves: list[Any], batch: Any) -> tuple[list[Any], dict[str, Any]]:
        return self._step(self.model.test_step, [], leaves, with_nones(batch))

    def _step(
        self, method: Any, slots: list[list[keras.Variable]], leaves: list[Any], batch: Any
    ) -> tuple[list[Any], dict[str, Any]]:
        model = self.model
        lists = [
            model.trainable_variables,
            model.non_trainable_variables,
            *slots,
            model.metrics_variables,
        ]
        with self.holding(leaves):
            logs, results = method(tuple([one.value for one in part] for part in lists), batch)
            new = {
                id(variable): keras.ops.convert_to_tensor(value, variable.dtype)
                for part, values in zip(lists, results, strict=True)
                for variable, value in zip(part, values, strict=True)
            }
            return [new.get(id(one), one.value) for one in self._variables], dict(flat(logs))

    def _weighed(self, batch: Any) -> Any:
        batch = with_nones(batch)
        return self.rules.class_weight(batch) if self.rules.class_weight else batch

    def reset_metrics(self) -> None:
        self.model.reset_metrics()

    def rates(self) -> dict[str, float]:
        with self._paced():
            rates = {name: one.learning_rate for name, one in self._optimizers.items()}
        return {name: float(keras.ops.convert_to_numpy(rate)) for name, rate in rates.items()}

    def note_written(self, indices: Collection[int]) -> None:
        pass
