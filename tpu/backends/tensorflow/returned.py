"""The values that a custom step returns, which no metric may be tracking."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tpu.backends.tensorflow.computation import StepGraph
from tpu.backends.tensorflow.replicas import Replicas
from tpu.metrics import BATCH_WEIGHT, flat


class Returned:
    """Adds the values up on the device, and tells a batch's own value from a running one.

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
