"""The metrics and the optimizers of a model with steps of its own."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tpu
from tests.simulation import column, rows
from tests.tpu.helpers import fit, scope

VALUES = np.arange(10, dtype="float32")
DATA = tf.data.Dataset.from_tensor_slices(VALUES).batch(4)


class Reporter(keras.Model):
    def __init__(self):
        super().__init__()
        self.squares = keras.metrics.Mean(name="squares")
        self.built = True
        self.compile()

    def report(self, batch):
        self.squares.update_state(batch**2)
        return {"loss": tf.reduce_mean(batch), "root": tf.sqrt(self.squares.result())}

    def train_step(self, batch):
        return self.report(batch)

    def test_step(self, batch):
        return tf.function(self.report)(batch)


def test_plain_values_are_means_over_examples_and_running_ones_are_left_as_they_are():
    result = fit(Reporter(), DATA, DATA, max_steps=3, steps_per_loop=3, loop_form="graph")
    expected = {"loss": VALUES.mean(), "root": np.sqrt(np.mean(VALUES**2))}
    for name, value in expected.items():
        assert column("run/loops.csv", name, float) == [pytest.approx(value, rel=1e-5)]
        assert result.metrics[f"val_{name}"] == pytest.approx(value)


def test_replicas_weigh_by_their_examples_too():
    with scope(distributed=True):
        model = Reporter()
    data = tf.data.Dataset.from_tensor_slices(VALUES[:9]).batch(4)
    fit(model, data, max_steps=3, steps_per_loop=3)
    assert column("run/loops.csv", "loss", float) == [pytest.approx(4)]


class Rivals(keras.Model):
    """The critic is updated twice in each step. Both optimizers are given one schedule."""

    def __init__(self, schedule):
        super().__init__()
        self.places = [self.add_weight((), "zeros") for _ in range(2)]
        self.own = {name: keras.optimizers.SGD(schedule) for name in ("artist", "critic")}
        self.built = True
        self.compile()

    def train_step(self, batch):
        for name, index in (("artist", 0), ("critic", 1), ("critic", 1)):
            self.own[name].apply([tf.constant(-1.0)], [self.places[index]])
        return {"loss": tf.constant(0.0)}


def test_each_optimizer_is_paced_and_logged(clock):
    clock.step_secs["graph"] = 1
    model = Rivals(tpu.BudgetSchedule(1.0, warmup=0.1, decay="linear"))
    fit(model, DATA, time_budget="100s", max_steps=60, steps_per_loop=10, loop_form="graph")
    artist = column("run/loops.csv", "learning_rate", float)[2:]
    critic = column("run/loops.csv", "learning_rate_own.critic", float)[2:]
    assert artist == pytest.approx([(1 - step / 60) / 0.9 for step in (30, 40, 50, 60)], abs=0.03)
    assert critic == pytest.approx(artist, abs=1e-4)
    assert sum(name.startswith("learning_rate") for name in rows("run/loops.csv")[0]) == 2
    assert float(model.places[1]) > float(model.places[0]) > 20
