"""A `JaxModel` as leaves and pure steps."""

from __future__ import annotations

import collections
import contextlib
import inspect
import numbers
import os
import sys
import weakref
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from budget import Stage
from budget.errors import DamagedCheckpointError, UsageError, shown
from budget.frameworks.jax_host import on_the_host, placed_like
from budget.pace import WHILE_COMPILING, Pace, factor_on, share_on
from budget.store.arrays import write_npz
from tpu.backends import choice
from tpu.backends.jax.plain_batches import PlainRules, unboxed
from tpu.jax_model import JaxModel
from tpu.metrics import flat
from tpu.options import FitOptions
from tpu.state.matching import Entry
from tpu.task import Task

EXPORT = "state.npz"
_SHARE, _FACTOR = "budget_share", "rate_factor"
_INJECTED, _SCHEDULED = {"hyperparams", "learning_rate"}, {"hyperparams_states", "learning_rate"}
# A step may write these back as they were, as `optax.inject_hyperparams` does.
_ALWAYS = {"hyperparams", "learning_rate"}
# What the last job in this process left in each model's state, which is then not the code's doing.
_LEFT = weakref.WeakKeyDictionary[JaxModel, Mapping[str, Any]]()


class PlainTrainee:
    """A random key is a leaf of plain numbers. The last two leaves hold the pace."""

    is_eager = False
    caveats = ()
    shaping = jax.__version__

    def __init__(self, task: Task, options: FitOptions) -> None:
        self._model, model, kind = task.model, task.model, options.export
        self._scales = options.has_a_rate_factor
        if (task.validation is not None or task.validation_split) and not model.eval_step:
            raise UsageError("validation is given, and the JaxModel has no eval_step.")
        if kind == "trainable":
            raise UsageError("export=trainable is for Keras models. Expected model or none.")
        if any(one.optimizer is not None or one.learning_rate is not None for one in task.stages):
            raise UsageError(
                "A stage's optimizer and learning_rate are for Keras models. Change the JaxModel's "
                "state or train_step in the stage's setup."
            )
        self.rules = PlainRules()
        self._exports = kind != "none"
        self._seed = choice.seed()
        self._hyperparameters = _Hyperparameters(model)
        self._steps: Any
        self._line: Any
        self.pace(WHILE_COMPILING)
        self._keys: dict[int, Any] = {}
        self._names: list[str] = []
        self._rates: list[int] = []
        self._structure: Any = None

    @property
    def follows_the_budget(self) -> bool:
        return self._takes(_SHARE)

    @property
    def scales_rate(self) -> bool:
        return self.why_not_anneal() is None

    def why_not_anneal(self) -> str | None:
        if self._takes(_FACTOR) or self._injected():
            return None
        if self._leaves_named(_SCHEDULED):
            return "inject_hyperparams has a schedule for the rate. Give it the peak as a number"
        return (
            "nothing would use its factor. Make the optimizer with optax.inject_hyperparams, or "
            "give train_step an argument `rate_factor`, and multiply the rate by that"
        )

    def _takes(self, argument: str) -> bool:
        return argument in inspect.signature(self._model.train_step).parameters

    def _injected(self) -> list[int]:
        """The leaves that are rates for us to scale."""
        is_theirs = self._takes(_FACTOR) or self._leaves_named(_SCHEDULED)
        return [] if is_theirs else self._leaves_named(_INJECTED)

    def _leaves_named(self, words: set[str]) -> list[int]:
        names = self._names or [_name(at) for at, _ in jax.tree.leaves_with_path(self._model.state)]
        return [index for index, name in enumerate(names) if words <= {*name.split("/")}]

    @property
    def settings(self) -> Mapping[str, Any]:
        return {"seed": self._seed, "jax version": jax.__version__, **self._hyperparameters.values}

    def given_names(self) -> Mapping[int, str]:
        return {}

    def arrays(self) -> list[Any]:
        return jax.tree.leaves(self._model.state)

    def build(self, batch: Any) -> list[Entry]:
        _refuse_ties(self._model.state)
        leaves, self._structure = jax.tree.flatten_with_path(self._model.state)
        self._names = [_name(path) for path, _ in leaves]
        for name, (_, leaf) in zip(self._names, leaves, strict=True):
            if not isinstance(leaf, jax.Array | np.ndarray | np.generic | numbers.Number):
                raise UsageError(
                    f"state: expected a pytree of arrays, got {shown(leaf)} at {name}."
                )
        self._keys = {
            index: jax.random.key_impl(leaf)
            for index, (_, leaf) in enumerate(leaves)
            if jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        }
        self._model.state = jax.tree.map(
            lambda leaf: leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf),
            self._model.state,
        )
        entries = [
            Entry("weights", index, f"state/{name}", leaf.shape, leaf.dtype.name)
            for index, (name, leaf) in enumerate(zip(self._names, self.read(), strict=False))
        ]
        self._rates = self._injected()
        steps = Entry("idle", 0, "pace.steps", (), "int32")
        return [*entries, steps, Entry("idle", 1, "pace.line", (4,), "float32")]

    def read(self) -> Iterator[Any]:
        own = self._leaves_of(self._model.state, "model.state")
        left = collections.deque([*own, self._steps, self._line])
        return (left.popleft() for _ in range(len(left)))

    def write(self, leaves: Iterable[tuple[int, Any]]) -> None:
        new, self._model.state = list(self.read()), None
        try:
            for index, leaf in leaves:
                new[index] = leaf
        finally:
            *own, self._steps, self._line = new
            self._model.state = self._state_of(own)

    @contextlib.contextmanager
    def holding(self, leaves: Sequence[Any]) -> Iterator[None]:
        kept, self._model.state = self._model.state, self._state_of(leaves[:-2])
        try:
            yield
        finally:
            self._model.state = kept

    def train_step(self, leaves: list[Any], batch: Any) -> tuple[list[Any], dict[str, Any]]:
        *own, steps, line = leaves
        formulas = {_SHARE: share_on, _FACTOR: factor_on}
        extra = {x: of(line, steps, jnp.minimum) for x, of in formulas.items() if self._takes(x)}
        rates, given = self._rates if self._scales else [], list(own)
        factor = factor_on(line, steps, jnp.minimum) if rates else 1.0
        for index in rates:
            given[index] = (own[index] * factor).astype(own[index].dtype)
        result = self._model.train_step(self._state_of(given), unboxed(batch), **extra)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UsageError(
                f"train_step: expected it to return (state, metrics), got {type(result).__name__}."
            )
        metrics, new = _metrics("train_step", result[1]), self._leaves_of(result[0], "train_step")
        for index in rates:  # The state keeps its own rate, or what the step has made of it.
            unscaled = (new[index] / factor).astype(own[index].dtype)
            new[index] = jnp.where(new[index] == given[index], own[index], unscaled)
        return [*new, steps + 1 if extra or rates else steps, line], metrics

    def test_step(self, leaves: list[Any], batch: Any) -> tuple[list[Any], dict[str, Any]]:
        metrics = self._model.eval_step(self._state_of(leaves[:-2]), unboxed(batch))
        return leaves, _metrics("eval_step", metrics)

    def _leaves_of(self, state: Any, name: str) -> list[Any]:
        leaves, structure = jax.tree.flatten(state)
        if structure != self._structure:
            raise UsageError(
                f"{name}: expected a state of the same structure as before, "
                f"{str(self._structure)[:200]}, got {str(structure)[:200]}."
            )
        for index in self._keys:
            leaves[index] = jax.random.key_data(leaves[index])
        return leaves

    def _state_of(self, leaves: Sequence[Any]) -> Any:
        leaves = list(leaves)
        for index, kind in self._keys.items():
            leaves[index] = jax.random.wrap_key_data(leaves[index], impl=kind)
        return jax.tree.unflatten(self._structure, leaves)

    def reset_metrics(self) -> None:
        pass

    def enter(self, stage: Stage) -> None:
        pass

    def pace(self, pace: Pace) -> None:
        self._steps, self._line = np.array(pace.steps, np.int32), np.array(pace.line, np.float32)

    def own_rates(self) -> list[float]:
        leaves = list(self.read()) if self._rates else []
        return [float(np.asarray(leaves[index])) for index in self._rates]

    def rates(self) -> dict[str, float]:
        if not (rates := self.own_rates()):
            return {}
        return {"learning_rate": rates[0] * factor_on(np.array(self._line), int(self._steps), min)}

    def override_restored(self, earlier: Mapping[str, Any] | None) -> None:
        self._hyperparameters.override_restored(earlier or {})

    def note_written(self, indices: Collection[int]) -> None:
        self._hyperparameters.leave_out(
            [name for at, name in enumerate(self._names) if at in indices]
        )

    def finalize(self) -> bool:
        return False

    def export(self, folder: str) -> None:
        """By each leaf's path. NumPy's format lacks bfloat16, and float32 holds it exactly."""
        if self._exports:
            arrays = (
                (name, array.astype(np.float32) if array.dtype.isbuiltin == 2 else array)
                for name, array in zip(self._names, map(on_the_host, self.read()), strict=False)
            )
            write_npz(os.path.join(folder, EXPORT), arrays)

    def load_export(self, folder: str) -> None:
        if not self._exports:
            return
        try:
            with np.load(os.path.join(folder, EXPORT)) as archive:
                arrays = [archive[name] for name in self._names]
        except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise DamagedCheckpointError(f"{EXPORT}: {error}") from None
        pairs = zip(arrays, self.read(), strict=False)
        self.write(enumerate(placed_like(x.astype(old.dtype, copy=False), old) for x, old in pairs))

    def close(self) -> None:
        self._hyperparameters.note_the_end()
        del self._model, self._hyperparameters  # The device may be wanted for another model.


def _refuse_ties(state: Any) -> None:
    """As a pytree, a Flax variable that stands in two places would become two."""
    kind, seen = getattr(sys.modules.get("flax.nnx"), "Variable", ()), dict[int, str]()
    for path, node in jax.tree.leaves_with_path(state, lambda node: isinstance(node, kind)):
        name = _name(path)
        if isinstance(node, kind) and seen.setdefault(id(node), name) != name:
            raise UsageError(
                f"state: {seen[id(node)]} and {name} are one variable, and a pytree would untie "
                "them. Expected the state from nnx.split, with nnx.merge inside the steps."
            )


def _metrics(name: str, metrics: Any) -> dict[str, Any]:
    if not isinstance(metrics, Mapping):
        raise UsageError(
            f'{name}: expected metrics as a dictionary, such as {{"loss": loss}}, got '
            f"{type(metrics).__name__}."
        )
    return dict(flat(dict(metrics)))


class _Hyperparameters:
    """The single numbers in the state that the step only reads, as the code gave them.

    They are settings, which a checkpoint would else silently replace.

    Attributes:
        values: By key. None stands for one that is not known.
    """

    def __init__(self, model: JaxModel) -> None:
        self._model, left = model, _LEFT.get(model, {})
        self.values = {key: None if left.get(key) == x else x for key, x in _numbers(model).items()}

    def leave_out(self, written: Iterable[str]) -> None:
        for name in written:
            if _ALWAYS.isdisjoint(name.split("/")):
                self.values.pop(f"state/{name}", None)

    def override_restored(self, earlier: Mapping[str, Any]) -> None:
        """One that was changed in the code wins. Any other keeps what a hook has made of it."""
        given = self.values.items()
        edited = {key: x for key, x in given if x is not None and earlier.get(key) not in (None, x)}
        self.values = {key: earlier.get(key) if x is None else x for key, x in given}
        if edited:
            self._model.state = jax.tree.map_with_path(
                lambda path, leaf: (
                    np.array(edited[key], leaf.dtype) if (key := _key(path)) in edited else leaf
                ),
                self._model.state,
            )

    def note_the_end(self) -> None:
        with contextlib.suppress(Exception):  # The device may be gone, and the state with it.
            _LEFT[self._model] = _numbers(self._model)


def _numbers(model: JaxModel) -> dict[str, Any]:
    found = {}
    for path, leaf in jax.tree.leaves_with_path(model.state):
        dtype = getattr(leaf, "dtype", float if isinstance(leaf, numbers.Real) else object)
        if jax.dtypes.issubdtype(dtype, np.number) and not np.ndim(leaf):
            # By way of text, so that float32's 0.001 does not read 0.0010000000474974513.
            with contextlib.suppress(ValueError):
                found[_key(path)] = float(str(np.asarray(leaf)))
    return {key: value for key, value in found.items() if np.isfinite(value)}


def _key(path: Any) -> str:
    return f"state/{_name(path)}"


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
