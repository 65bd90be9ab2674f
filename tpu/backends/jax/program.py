"""A stage's state and compiled steps."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from budget import Engine
from budget.log import logger
from tpu.backends.jax import connection
from tpu.backends.jax.call import Tally, looked_up
from tpu.backends.jax.executor import Context, Executor, Traces
from tpu.backends.jax.input import (
    POLL_SECS,
    Batches,
    Repeated,
    ValidationData,
    block_length,
    shape_of,
)
from tpu.backends.jax.state import Leaves, PureTrainee, changed
from tpu.backends.protocols import Program, Ran, Rival
from tpu.data.iterables import Iterated
from tpu.state.checkpoint import size_of
from tpu.state.matching import Traits

# A loop on the device saves about this much of a step, which is the cost of a call. The device
# hides that behind a step that is longer than the second.
_CALL_SECS, _LONG_STEP_SECS = 0.0001, 0.005
# Trials need copies of the state on the host.
_MAX_STATE_BYTES = 256 << 20
# Data that cannot be read from its end is searched this long for a second shape of batch.
_SEARCH_SECS = 2.0


class JaxProgram(Program):
    """It builds the model and traces its step at once, and compiles only what is asked for."""

    def __init__(self, trainee: PureTrainee, source: Any, context: Context) -> None:
        self._trainee, self._batch, self._context = trainee, source.example, context
        entries = trainee.build(jax.eval_shape(looked_up, self._batch, source.arrays))
        self._state = state = Leaves(trainee, entries, context.devices)
        shared = entries, trainee.is_eager, context.devices
        self._training = Traces(trainee.train_step, *shared, source.arrays)
        self._testing = Traces(trainee.test_step, *shared)
        began = context.clock.now()
        self._traced = None if trainee.is_eager else self._training.of(state.take(), self._batch)
        self.trace_secs = context.clock.now() - began
        self.compile_costs = {"xla": 1.0, "fused": 1.0}
        if self._traced:
            state.written = set(self._traced.written)
        trainee.note_written(state.written)
        self._executors = {
            form: Executor(self._training, context, is_fused=form == "fused", donates=True)
            for form in self.compile_costs
        }
        self._tally: Tally | None = None
        self._shapes = [list(leaf.shape) for leaf in jax.tree.leaves(self._batch)]

    @property
    def state(self) -> Leaves:
        return self._state

    @property
    def computation(self) -> tuple[str | None, object]:
        return self._computation.checksum if self._computation else None, self._shapes

    @functools.cached_property
    def traits(self) -> dict[str | None, Traits]:
        entries, names = self.state.entries, self._trainee.given_names()
        roles = self._computation.roles(range(len(entries))) if self._computation else {}
        return {
            entry.key: Traits(names.get(index), *roles.get(index, ()))
            for index, entry in enumerate(entries)
        }

    @functools.cached_property
    def _computation(self) -> Any:
        """For the checkpoint's shapes: a job may begin at others, as at an epoch's last batch."""
        (leaves, structure), traced = jax.tree.flatten(self._batch), self._traced
        if traced:
            try:
                pairs = zip(self._shapes, leaves, strict=True)
                specs = [jax.ShapeDtypeStruct(shape, leaf.dtype) for shape, leaf in pairs]
                traced = self._training.of(self.state.take(), jax.tree.unflatten(structure, specs))
            except Exception:  # The step or the data is no longer of that kind.
                self._shapes = [list(leaf.shape) for leaf in leaves]
        return traced and traced.computation(self.state.entries)

    @property
    def holds_data(self) -> bool:
        traces = [*self._training.done.values(), *self._testing.done.values()]
        return any(traced.holds_data for traced in traces)

    @property
    def first_form(self) -> str:
        return "xla"

    def compile(self, form: str, engine: Engine | None) -> None:
        executor = self._executors[form]
        executor.program(self.state.take(), self._batch)
        if engine:
            executor.may_compile = functools.partial(self._has_time_to_compile, engine)

    def run(self, form: str, cursor: Batches, count: int) -> Ran:
        executor, context, leaves = self._executors[form], self._context, self.state.take()
        executor.tally = self._tally
        try:
            return executor.run(leaves, cursor, count)
        finally:
            self.state.put(leaves)
            self._tally = executor.tally
            context.compile_secs = max(
                context.compile_secs, executor.compile_secs + self.trace_secs
            )

    def metrics(self) -> tuple[dict[str, Any], dict[str, float]]:
        return self._training.metrics(self._tally), self._trainee.rates()

    def reset_metrics(self) -> None:
        self._tally = None
        self._trainee.reset_metrics()

    def evaluation(self, data: ValidationData) -> JaxEvaluation:
        return JaxEvaluation(self.state, self._testing, data, self._context)

    def can_race(self) -> bool:
        """A trial would repeat a step's effects."""
        is_small = size_of(self.state.entries) <= _MAX_STATE_BYTES
        is_pure = self._traced and not self._traced.has_effects
        return bool(is_pure and is_small and block_length(self._batch) > 1)

    def rivals(self, step_secs: Mapping[str, float]) -> Iterator[Rival]:
        if step_secs["xla"] < _LONG_STEP_SECS:
            yield Rival("fused", _CALL_SECS)

    def trial_cursor(self, form: str) -> Repeated:
        return Repeated(self._batch)

    def get_state(self) -> dict[str, Any]:
        tally = self._tally and vars(jax.tree.map(lambda one: np.array(one).tolist(), self._tally))
        devices, secs = self._context.devices.describe(), self._context.compile_secs
        return {"devices": devices, "compile_secs": secs, "shapes": self._shapes, "metrics": tally}

    def set_state(self, notes: Mapping[str, Any]) -> None:
        context = self._context
        context.compile_secs, self._shapes = (
            notes["compile_secs"],
            notes.get("shapes", self._shapes),
        )
        self._tally = notes["metrics"] and Tally.from_lists(**notes["metrics"])
        if notes["devices"] != (devices := context.devices.describe()):
            context.caveats.append(
                f"The run was on {notes['devices']} and goes on with {devices}, so it will not "
                "match an unbroken run bit for bit."
            )
        if self._trainee.is_eager:
            context.caveats.append(
                "With run_eagerly=True or jit_compile=False nothing is traced, so a resume cannot "
                "tell whether the train step is the same."
            )

    def caveats(self) -> list[str]:
        return [*self._context.caveats, *connection.gpu_caveats()]

    def _has_time_to_compile(self, engine: Engine) -> bool:
        """A new shape of batch just before the deadline is left to the next job."""
        context = self._context
        if context.devices.agree([context.compile_secs < engine.time_to_train])[0]:
            return True
        while engine.time_to_train > 0 and not context.stop.is_set():
            context.clock.sleep(POLL_SECS)
        return False


class JaxEvaluation:
    """An `Evaluation`. What it changes is held aside, and dropped at its end."""

    def __init__(self, state: Leaves, traces: Traces, data: ValidationData, context: Context):
        self._state, self._traces, self._context = state, traces, context
        self._executor = Executor(traces, context, is_fused=False, donates=False)
        self._own: dict[int, Any] = {}
        # A short last batch would else be compiled in the closing evaluation.
        if isinstance(data.reader, Iterated):
            found = self._search(data)
        else:
            found = list(data.read(data.length - 1)) if data.length else []
        for batch in found:
            self._executor.program(state.take(), batch)

    @property
    def loss(self) -> tuple[str | None, object]:
        traced = next(iter(self._traces.done.values()), None)
        return (traced.loss_checksum, traced.batch_shapes) if traced else (None, None)

    def begin(self) -> None:
        self._own, self._executor.tally = self._state.fresh_metrics(), None

    def run(self, cursor: Batches, count: int) -> Ran:
        before = self._state.take()
        leaves = [self._own.get(index, leaf) for index, leaf in enumerate(before)]
        ran = self._executor.run(leaves, cursor, count)
        self._own = changed(before, leaves)
        return ran

    def metrics(self) -> dict[str, Any]:
        return self._traces.metrics(self._executor.tally)

    def undo(self) -> None:
        self._own = {}

    def _search(self, data: ValidationData) -> list[Any]:
        clock, found = self._context.clock, dict[Hashable, Any]()
        began = clock.now()
        for batch in data.read():
            found[shape_of(batch)] = batch
            [may_go_on] = self._context.devices.agree([clock.now() - began < _SEARCH_SECS])
            if len(found) > 2 or not may_go_on:
                logger.warning(
                    "%s: each new shape of batch is compiled when it first comes, which no time is "
                    "kept for. If its batches differ in shape, pad them, or give `reserve`.",
                    data.name,
                )
                break
        return list(found.values())[:2]
