"""The wait for input. Each bound holds on a machine of any speed, since sleeps are never short."""

import time

import pytest
import tensorflow as tf

import tpu
from tests.tpu.helpers import make_tape, runner_for
from tpu.backends.tensorflow import device_loop
from tpu.data.tfdata import blocks

SLEEP = 0.01


def sleep(value):
    time.sleep(SLEEP)
    return value


def sleeping(batch):
    return tf.ensure_shape(
        tf.numpy_function(sleep, [batch], batch.dtype, stateful=False), batch.shape
    )


def timed_loop(tape, data, form, steps):
    """The wait that a loop reports once all is compiled, and how long the loop took."""
    runner = runner_for(tpu.Task(tape, data), form)
    list(runner.seek(0))
    runner.train(20)
    began = time.time()
    waited = runner.train(steps).input_wait_secs
    secs = time.time() - began
    runner.close()
    return waited, secs


def numbers():
    return tf.data.Dataset.range(999).batch(1, drop_remainder=True)


@pytest.mark.parametrize("form", ["graph", "fused"])
def test_input_that_sleeps_is_waited_for(form, monkeypatch):
    # Nothing is read ahead, so that every sleep falls in a wait.
    monkeypatch.setattr(tf.data.Dataset, "prefetch", lambda dataset, _: dataset)
    monkeypatch.setattr(blocks, "_MAX_BATCHES", 4)
    monkeypatch.setattr(blocks, "_MAX_FILL_SECS", 1e9)
    options = tf.data.Options()
    options.autotune.enabled = False
    waited, secs = timed_loop(make_tape(), numbers().map(sleeping).with_options(options), form, 20)
    assert 20 * SLEEP <= waited <= secs


def test_a_step_that_sleeps_is_no_wait():
    tape = make_tape()
    tape.train_step = lambda batch, step=tape.train_step: step(sleeping(batch))
    waited, secs = timed_loop(tape, numbers(), "graph", 20)
    assert 0 < waited <= secs - 20 * SLEEP


def test_it_is_unknown_where_tensorflow_refuses_to_read_the_clock(monkeypatch):
    monkeypatch.setattr(device_loop, "tensorflow_keeps_order", lambda: True)
    assert timed_loop(make_tape(), numbers(), "graph", 1)[0] is None
