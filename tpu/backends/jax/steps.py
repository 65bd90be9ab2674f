"""A model's state and compiled steps, which last for one stage."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection
from typing import Any

import jax

from budget import Engine
from tpu.backends.jax import auto
from tpu.backends.jax.executor import Context, Executor, Traces
from tpu.backends.jax.program import looked_up
from tpu.backends.jax.state import State
from tpu.backends.jax.tracing import Traced
from tpu.backends.jax.trainee import Trainee
from tpu.state.matching import Traits

# What each of TensorFlow's loop forms comes to on JAX.
FORMS = {"graph": "xla", "xla": "xla", "fused": "fused", "unrolled": "fused"}


class Steps:
    """Builds the model at once, and traces and compiles only what is asked for.

    Args:
        batch: Any one of the training data.
        arrays: As `Feed` has them.

    Attributes:
        trace_secs: What tracing the train step took.
        shapes: Those of the batch for which `computation` is traced. A checkpoint brings its own.
    """

    def __init__(self, trainee: Trainee, batch: Any, arrays: Any, context: Context) -> None:
        entries = trainee.build(jax.eval_shape(looked_up, batch, arrays))
        self.state = State(trainee, entries, context.devices)
        self.training = Traces(trainee.train_step, entries, trainee.is_eager, arrays)
        self.testing = Traces(trainee.test_step, entries, trainee.is_eager)
        self._trainee, self._batch, self._context = trainee, batch, context
        self.shapes = [list(leaf.shape) for leaf in jax.tree.leaves(batch)]
        self.executor = functools.cache(self._executor)
        self.trace_secs = 0.0

    @functools.cached_property
    def traced(self) -> Traced | None:
        if self.training.is_eager:
            return None
        began = self._context.clock.now()
        traced = self.training.of(self.state.take(), self._batch)
        self.trace_secs = self._context.clock.now() - began
        return traced

    @property
    def written(self) -> Collection[int]:
        """The indices of the leaves that training changes."""
        return set(traced.written if (traced := self.traced) else range(len(self.state.entries)))

    @functools.cached_property
    def computation(self) -> tuple[str | None, dict[str | None, Traits]]:
        """The checksum of what the train step computes, and the traits of each leaf, by key."""
        entries, names, traced = self.state.entries, self._trainee.given_names(), self._as_stored()
        computation = traced.computation(entries) if traced else None
        roles = computation.roles(range(len(entries))) if computation else {}
        return computation.checksum if computation else None, {
            entry.key: Traits(names.get(index), *roles.get(index, ()))
            for index, entry in enumerate(entries)
        }

    def _as_stored(self) -> Traced | None:
        """A job may begin at a batch of another shape, such as an epoch's last."""
        leaves, structure = jax.tree.flatten(self._batch)
        if self.traced:
            with contextlib.suppress(Exception):  # The step or the data is no longer of that kind.
                pairs = zip(self.shapes, leaves, strict=True)
                specs = [jax.ShapeDtypeStruct(shape, leaf.dtype) for shape, leaf in pairs]
                return self.training.of(self.state.take(), jax.tree.unflatten(structure, specs))
        self.shapes = [list(leaf.shape) for leaf in leaves]
        return self.traced

    def fastest_form(self, engine: Engine) -> str:
        if not (traced := self.traced) or traced.has_effects:  # A trial would repeat the effects.
            return "xla"
        return auto.choose(self.executor, self.state.take(), self._batch, engine, self._context)

    def compile(self, form: str) -> Executor:
        executor = self.executor(form)
        executor.program(self.state.take(), self._batch)
        return executor

    def _executor(self, form: str) -> Executor:
        return Executor(self.training, self._context, is_fused=form == "fused", donates=True)
