"""A model's own train and test steps, each traced once for every loop form to call.

On a TPU and with `run_eagerly=True`, a metric's result cannot be told from a value of one batch, so
a step that updates any metric has all its values reported by the last. There, trainable weights
that a test step changes are not put back either.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from budget.errors import first_line
from budget.overrides import overrides
from tpu.backends.tensorflow.computation import READS, StepGraph
from tpu.backends.tensorflow.replicas import Replicas
from tpu.backends.tensorflow.startup import stable_names
from tpu.keras import internals, state
from tpu.keras.inputs import with_nones
from tpu.keras.pacing import Pacing
from tpu.metrics import BATCH_WEIGHT, flat, settled
from tpu.state.computation import Role


def trace(function: Callable[..., Any], *specs: Any) -> Any:
    """`function` as a graph for these specs, which nothing can cause to be traced again."""
    return tf.function(function, autograph=False, jit_compile=False).get_concrete_function(*specs)


def trace_for_xla(label: str, function: Callable[..., Any], *specs: Any) -> Any:
    """The same as one XLA call, which the compile cache knows by `label`."""
    with stable_names(label):
        compiled = tf.function(function, autograph=False, jit_compile=True)
        return compiled.get_concrete_function(*specs)


@contextlib.contextmanager
def built(model: keras.Model, spec: Any, replicas: Replicas) -> Iterator[None]:
    """Creates the variables of the model, its metrics and its optimizer, for a block that traces.

    That reads no batch, and fails for some models whose real step works, such as one with ragged
    input. If the block fails too, its error is the better one, and this one goes with it.
    """
    failure = _build_symbolically(model, spec, replicas)
    try:
        yield
    except Exception as error:
        if failure:
            error.add_note(f"Before that, building the model had failed: {first_line(failure)}")
        raise


def _build_symbolically(model: keras.Model, spec: Any, replicas: Replicas) -> Exception | None:
    if overrides(model, keras.Model, "train_step") and replicas.is_local and not model.run_eagerly:
        return None  # It may have no `call`, or other optimizers. Tracing builds what it does use.

    class Forward(keras.Operation):
        def call(self, batch: Any) -> Any:
            x, y, weight = keras.utils.unpack_x_y_sample_weight(with_nones(batch))
            predicted = model(x)
            model.compute_metrics(x, y, predicted, sample_weight=weight)
            return model.compute_loss(x, y, predicted, weight)

    def symbol(leaf: Any) -> Any:
        return keras.KerasTensor(leaf.shape, leaf.dtype.name) if hasattr(leaf, "shape") else None

    failure = None
    with replicas.strategy.scope():
        try:
            Forward().compute_output_spec(tf.nest.map_structure(symbol, spec))
        except Exception as error:
            failure = error
        if model.built and model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
    return failure


class Step:
    """`train_step` or `test_step` under the strategy, and the metrics that it gives.

    Attributes:
        run: Takes one batch, as `spec` describes it. A graph, unless the model runs eagerly.
    """

    def __init__(
        self,
        model: keras.Model,
        method: str,
        spec: Any,
        replicas: Replicas,
        pacing: Pacing | None = None,
    ) -> None:
        self.spec, self.pacing = spec, pacing
        self._paced = pacing.applied if pacing else contextlib.nullcontext
        self.is_eager = bool(model.run_eagerly)
        self._model = model
        self._method = method
        self._strategy = replicas.strategy
        self._is_tpu = replicas.is_tpu
        self._is_custom = overrides(model, keras.Model, method)
        self._returned = _Returned(replicas)
        self.run: Any = self._run
        if not self.is_eager:
            # With AutoGraph, as in `model.fit`, so that a custom step may branch on a tensor.
            function = tf.function(self._run, autograph=self._is_custom)
            with stable_names(method):
                self.run = function.get_concrete_function(spec)

    def _run(self, batch: Any) -> None:
        with self._paced():
            logs = self._strategy.run(self._on_a_replica, args=(with_nones(batch),))
        if self._is_custom:
            self._returned.add(logs, batch)

    def _on_a_replica(self, batch: Any) -> Any:
        logs = getattr(self._model, self._method)(batch)
        if self.pacing:
            self.pacing.advance()
        return logs

    @functools.cached_property
    def compiled(self) -> Any:
        """`run` as one XLA call. Forms share it, and so share what it has compiled."""
        return trace_for_xla(f"one {self._method}", lambda batch: self.run(batch), self.spec)

    @functools.cached_property
    def op_types(self) -> set[str]:
        """The kinds of operation in the step."""
        return set() if self.is_eager else self._graph.op_types

    @functools.cached_property
    def variables(self) -> list[tf.Variable]:
        """Every variable that the step touches, as far as its graph shows, by first use."""
        if self.is_eager:
            return []
        order = {id(handle): index for index, (handle, _) in enumerate(self.run.graph.captures)}

        def first_use(variable: tf.Variable) -> int:
            return min(order.get(handle, len(order)) for handle in self._handles(variable))

        return sorted(self.run.variables, key=first_use)

    @functools.cached_property
    def written(self) -> list[tf.Variable]:
        """Those of `variables` that the graph does more with than to read them."""
        if self._is_tpu:  # Its graph hides the handles, and to copy all weights would be slow.
            return [variable for variable in self.variables if not variable.trainable]
        captures = () if self.is_eager else self.run.graph.captures
        is_read = {id(handle): _is_only_read(inner) for handle, inner in captures}
        return [
            variable
            for variable in self.variables
            if not all(is_read.get(handle, True) for handle in self._handles(variable))
        ]

    @functools.cached_property
    def _graph(self) -> StepGraph:
        return StepGraph(self.run, self.spec)

    @functools.cached_property
    def computation(self) -> tuple[str | None, dict[int, Role]]:
        """The checksum of what it computes, its metrics aside, and each variable's role, by id."""
        if self.is_eager:
            return None, {}
        names = {id(outer): inner.op.name for outer, inner in self.run.graph.captures}
        inputs = {
            names[handle]: variable
            for variable in self.variables
            for handle in self._handles(variable)
            if handle in names
        }
        left_out = self._inputs_for(state.metric_variables_of(self._model))
        left_out |= self._inputs_for(self.sums.values())
        computation = self._graph.computation(lambda name: name not in left_out, inputs)
        roles = computation.roles(inputs)
        return computation.checksum, {
            id(one): roles[name] for name, one in inputs.items() if name in roles
        }

    @functools.cached_property
    def loss_checksum(self) -> str | None:
        """Of how it computes the loss that it reports."""
        if self.is_eager:
            return None
        tracked = [v for one in self._model.metrics if one.name == "loss" for v in one.variables]
        inputs = self._inputs_for(tracked) or self._inputs_for(
            [self.sums[n] for n in self.sums.keys() & {"loss"}]
        )
        return self._graph.computation(inputs.__contains__, {}).checksum

    @functools.cached_property
    def holds_data(self) -> bool:
        return not self.is_eager and self._graph.holds_data()

    def check_that_xla_drops(self) -> str | None:
        return None if self.is_eager else self._graph.check_that_xla_drops()

    def _handles(self, variable: tf.Variable) -> list[int]:
        return [id(part.handle) for part in self._strategy.experimental_local_results(variable)]

    @property
    def sums(self) -> Mapping[str, tf.Variable]:
        """The variables in which the values that a custom step returns are added up."""
        return self._returned.sums

    def reset_metrics(self) -> None:
        self._reset()

    def read_metrics(self) -> tuple[dict[str, Any], dict[str, float]]:
        """The metrics, as floats or arrays, and the learning rates. It waits for the device."""
        tracked, sums, rates = tf.nest.map_structure(np.asarray, self._read())
        metrics = self._returned.metrics(sums, tracked, self._running) if sums else tracked
        return settled(metrics), settled(rates)

    @functools.cached_property
    def _running(self) -> set[str] | None:
        """The returned values that are computed from a metric, if the graph shows that."""
        if self.is_eager or self._is_tpu:
            return None
        inputs = self._inputs_for(state.metric_variables_of(self._model))
        return self._returned.computed_from(inputs, self._graph) if inputs else set()

    def _inputs_for(self, variables: Iterable[Any]) -> set[str]:
        """The names by which the graph knows those of `variables` that it touches."""
        whole = (one.value if isinstance(one, keras.Variable) else one for one in variables)
        handles = {handle for one in whole for handle in self._handles(one)}
        return {inner.op.name for outer, inner in self.run.graph.captures if id(outer) in handles}

    def _optimizers(self) -> dict[str, keras.Optimizer]:
        """Those that the step uses, by the columns of their rates."""
        held = state.optimizers_by_path(self._model) if self._method == "train_step" else {}
        return state.by_rate_column({path: one for path, one in held.items() if self._uses(one)})

    def _uses(self, optimizer: keras.Optimizer) -> bool:
        if self.is_eager or self._is_tpu:
            return optimizer.built
        return bool(self._inputs_for([internals.update_count(optimizer)]))

    @functools.cached_property
    def _reset(self) -> Callable[[], None]:
        def reset() -> None:
            with self._strategy.scope():
                self._model.reset_metrics()
            self._returned.reset()

        return reset if self.is_eager else trace(reset)

    @functools.cached_property
    def _read(self) -> Callable[[], Any]:
        def read(optimizers: Mapping[str, keras.Optimizer]) -> Any:
            with self._strategy.scope(), self._paced():
                tracked = dict(flat(self._tracked()))
                rates = {name: one.learning_rate for name, one in optimizers.items()}
            tracked = {name: tf.cast(value, tf.float32) for name, value in tracked.items()}
            return (
                tracked,
                self._returned.read(),
                tf.nest.map_structure(tf.convert_to_tensor, rates),
            )

        if self.is_eager:
            return lambda: read(self._optimizers())
        optimizers = self._optimizers()
        return trace(lambda: read(optimizers))

    def _tracked(self) -> dict[str, Any]:
        try:
            return self._model.get_metrics_result()
        except ValueError:  # Compiled metrics that a custom step never updates are not built.
            built = (one for one in self._model.metrics if getattr(one, "built", True))
            return {metric.name: metric.result() for metric in built}


def _is_only_read(handle: tf.Tensor) -> bool:
    def reads(op: tf.Operation) -> bool:
        # TensorFlow notes this on a call, a branch or a loop. Without the note, it may write.
        noted = op.node_def.attr["_read_only_resource_inputs"].list.i
        return op.type in READS or any(op.inputs[index] is handle for index in noted)

    return all(map(reads, handle.consumers()))


class _Returned:
    """The values that a custom step returns, which no metric may be tracking.

    It adds them up on the device, and tells a batch's own value from a running one.

    Attributes:
        sums: For each name: the sum over the examples and their count, the same with all batches
            weighing alike, and the last value. The count is NaN after a batch that has none.
    """

    def __init__(self, replicas: Replicas) -> None:
        self.sums: dict[str, tf.Variable] = {}
        self._replicas = replicas
        self._tensors: dict[str, str] = {}  # Each value's name in the step's graph.

    def add(self, logs: Any, batch: Any) -> None:
        local = self._replicas.strategy.experimental_local_results
        named = dict(flat(logs))
        if BATCH_WEIGHT in named:
            sizes = [tf.cast(part, tf.float32) for part in local(named.pop(BATCH_WEIGHT))]
        else:
            sizes = [_examples_in(part) for part in local(batch)]
        for name, value in named.items():
            parts = [_of_one_shape(tf.cast(part, tf.float32)) for part in local(value)]
            if name not in self.sums:
                with tf.init_scope():
                    self.sums[name] = tf.Variable(tf.zeros([5, *parts[0].shape]), trainable=False)
            if not tf.executing_eagerly():
                self._tensors[name] = tf.identity(parts[0]).name
            # A replica with no example gives NaN for a mean.
            added, mean = sum(map(tf.math.multiply_no_nan, parts, sizes)), sum(parts) / len(parts)
            total, count, even, batches, _ = tf.unstack(self.sums[name])
            self.sums[name].assign(
                [total + added, count + sum(sizes), even + mean, batches + 1, mean]
            )

    def reset(self) -> None:
        for sums in self.sums.values():
            sums.assign(tf.zeros(sums.shape))

    def read(self) -> dict[str, tf.Tensor]:
        return {name: self._over_workers(sums) for name, sums in self.sums.items()}

    def _over_workers(self, sums: tf.Variable) -> tf.Tensor:
        """Workers must read the same numbers, or callbacks and triggers would part them."""
        own, strategy = tf.identity(sums), self._replicas.strategy
        if not self._replicas.many_workers:
            return own
        return strategy.reduce("MEAN", strategy.run(lambda: own + 0), axis=None)

    def computed_from(self, inputs: set[str], graph: StepGraph) -> set[str]:
        """The names of the values that depend on any of these inputs of the step's graph."""
        return {name for name, tensor in self._tensors.items() if graph.sources_of(tensor) & inputs}

    def metrics(
        self,
        sums: Mapping[str, np.ndarray],
        tracked: Mapping[str, np.ndarray],
        running: Collection[str] | None,
    ) -> dict[str, np.ndarray]:
        """What to report for each value.

        Args:
            sums: What `read` gave.
            tracked: The results of the model's metrics.
            running: The values that are computed from a metric, and so cover earlier batches
                already. With None, any may be, if the step updates a metric at all.
        """
        updated = {name for name, result in tracked.items() if result.any()}
        if running is None:
            running = sums.keys() if updated else ()
        # Keras reports the metrics if the names agree. And a replica sees only its own part of one.
        prefers_metrics = sums.keys() == tracked.keys() or self._replicas.count > 1
        metrics = {}
        for name in self.sums:
            total, count, even, batches, last = sums[name]
            total, count = (even, batches) if np.isnan(count).any() else (total, count)
            if name in updated and (prefers_metrics or name not in running):
                metrics[name] = tracked[name]
            else:
                metrics[name] = last if name in running else total / np.where(count > 0, count, 1)
        return metrics


def _of_one_shape(value: tf.Tensor) -> tf.Tensor:
    """A value whose shape may follow the batch's can only be added up as its mean."""
    is_fixed = value.shape.is_fully_defined() and not tf.executing_eagerly()
    return value if is_fixed else tf.reduce_mean(value)


def _examples_in(batch: Any) -> tf.Tensor:
    """NaN unless all its arrays have one length."""
    leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None and leaf.shape.rank]
    rows = tf.cast(tf.stack([tf.shape(leaf)[0] for leaf in leaves] or [1]), tf.float32)
    return tf.where(tf.reduce_all(rows == rows[0]), rows[0], np.nan)
