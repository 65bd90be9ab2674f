"""Passes over the validation data, which leave the training state as they found it."""

from __future__ import annotations

import functools
from typing import Any

import keras
import tensorflow as tf

from budget import Loop
from budget.errors import UsageError
from budget.runner import Checksum
from budget.timing.clock import Clock
from tpu.backends.tensorflow import forms, steps
from tpu.backends.tensorflow.cursor import Cursor
from tpu.backends.tensorflow.datasets import added_up, require_dataset
from tpu.backends.tensorflow.device_loop import DeviceLoop
from tpu.backends.tensorflow.pipeline import Pipeline
from tpu.backends.tensorflow.program import Program
from tpu.backends.tensorflow.replicas import Replicas
from tpu.backends.tensorflow.variables import Snapshot
from tpu.data.checksums import PassSums, of_validation


class Validation:
    """One validation set, and the pass over it that is in hand.

    Attributes:
        length: The number of batches, if it is known.
    """

    def __init__(
        self,
        model: keras.Model,
        dataset: tf.data.Dataset,
        program: Program,
        replicas: Replicas,
        stop: tf.Variable,
        clock: Clock,
        sums: PassSums | None = None,
    ) -> None:
        require_dataset("validation", dataset)
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise UsageError("validation: expected a finite dataset, got an endless one.")
        replicas.check_dataset("validation", dataset)
        self.length = length if (length := replicas.length_of(dataset)) > 0 else None
        self._model = model
        self._dataset = dataset
        self._program = program
        self._replicas = replicas
        self._stop = stop
        self._clock = clock
        self._sums = sums
        self._cursor: Cursor | None = None
        self._unfinished: Cursor | None = None
        self._before: Snapshot | None = None

    @functools.cached_property
    def batches(self) -> Any:
        dataset, sums = self._dataset, None if self._replicas.is_tpu else self._sums
        return self._replicas.distribute(added_up(dataset, sums) if sums else dataset)

    @property
    def traced_step(self) -> steps.Step | None:
        return self.loop.form.step if "loop" in vars(self) else None

    def setting(self) -> dict[str, Checksum]:
        """A TPU's hosts may not reach this process, so there the pipeline stands for its data."""
        if self._sums and self._replicas.is_tpu:
            return of_validation(
                self._sums.name, self._pipeline.setting()["the pipeline"].value, "TPU"
            )
        return self._sums.setting() if self._sums else {}

    @functools.cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline.of(self._dataset, is_replayed=True)

    @functools.cached_property
    def loop(self) -> DeviceLoop:
        _ = self._program.step  # It builds the model.
        step = steps.Step(self._model, "test_step", self.batches.element_spec, self._replicas)
        # XLA compiles for each shape, and a short last batch comes long after the rehearsal.
        specs = tf.nest.flatten(self._dataset.element_spec)
        jit = self._model.jit_compile and all(map(_has_one_shape, specs))
        jit = jit and not forms.why_not("xla", step, self._replicas, None)
        form = forms.make("xla" if jit else "graph", step, self._replicas, None)
        return DeviceLoop(form, self._stop, self._clock, waiting=self._program.waiting)

    def forget_traces(self) -> None:
        vars(self).pop("loop", None)

    def run(self, first: int, count: int) -> Loop:
        step = self.loop.form.step
        if first == 0 or self._cursor is None:
            self.leave()
            self._before = self._program.state.snapshot_for(step)
            step.reset_metrics()
            if self._unfinished:
                self._unfinished.wait_for_release()
            if self._sums:
                self._sums.begin()
            self._cursor = self._unfinished = Cursor(self.batches)
        ran = self.loop.run(self._cursor, count)
        if ran.error:
            raise ran.error
        metrics, _ = step.read_metrics()
        if ran.ended:
            self.leave()
            self._unfinished = None
            if self._sums:
                self._sums.end()
        return Loop(ran.steps, metrics, ran.compiled, ran.ended)

    def leave(self) -> None:
        """Ends the pass in hand, if there is one, and undoes what it did to the state."""
        if self._before:
            self._before.roll_back()
        self._before = None
        self.close()

    def close(self) -> None:
        if self._cursor:
            self._cursor.close()
        self._cursor = None


def _has_one_shape(spec: Any) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined()
