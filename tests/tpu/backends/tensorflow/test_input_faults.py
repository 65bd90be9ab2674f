"""Input that fails or blocks loses no step before it."""

import signal
import threading
import time
import types
from pathlib import Path

import pytest
import tensorflow as tf
from tensorflow.data import Dataset

import budget
import tpu
from tests.simulation import summary
from tests.tpu.backends.tensorflow.jobs import arrays, bare_job, job, runner_of
from tests.tpu.helpers import fit, make_tape, runner_for
from tpu.data.source import OTHER_PIPELINE
from tpu.data.tfdata import bookmark


def with_a_bad_record(bad):
    def read(number):
        return tf.strings.to_number(tf.where(number == bad, "x", tf.as_string(number)))

    return Dataset.range(1000).map(read).batch(1)


@pytest.mark.parametrize(("form", "fewest"), [("graph", 300), ("fused", 300 - 256)])
def test_the_steps_before_a_bad_record_are_saved(form, fewest):
    with pytest.raises(tf.errors.InvalidArgumentError, match="convert string"):
        job(with_a_bad_record(300), 400, loop_form=form, steps_per_loop=170)
    assert fewest <= summary()["saved_step"] <= 300
    assert job(with_a_bad_record(-1), 400, loop_form=form) == [(n, 1) for n in range(400)]


def test_a_bad_record_that_was_read_ahead_into_a_checkpoint_can_be_mended():
    def lines(sixth):
        Path("lines").write_text("\n".join([*"01234", sixth, *"6789"]))
        return tf.data.TextLineDataset("lines").batch(1).prefetch(9).map(tf.strings.to_number)

    with pytest.raises(tf.errors.InvalidArgumentError):
        job(lines("x"), 9, checkpoint_every="5steps")
    assert job(lines("5"), 9) == [(n, 1) for n in range(9)]


def test_an_error_in_the_step_saves_nothing():
    tape = make_tape()
    tape.count.assign(1195)  # Five more rows fit.
    with pytest.raises(tf.errors.InvalidArgumentError):
        fit(tape, arrays(), max_steps=9, steps_per_loop=9, loop_form="graph")
    assert not Path("run/checkpoints").exists()


@pytest.fixture
def gate():
    """Data whose eighth batch waits until `gate.opened` is set."""
    gate = types.SimpleNamespace(reached=threading.Event(), opened=threading.Event())

    def read(number):
        if number == 7:
            gate.reached.set()
            gate.opened.wait()
        return number

    def data():
        return (
            Dataset.range(100)
            .batch(1)
            .map(lambda n: tf.reshape(tf.numpy_function(read, [n], tf.int64, stateful=False), [1]))
        )

    gate.data = data
    yield gate
    gate.opened.set()


def test_a_call_that_waits_for_input_is_saved_from_another_thread_and_takes_no_more_steps(gate):
    hung, loops = runner_of(gate.data()), []
    list(hung.seek(0))
    hung.train(2)
    assert hung.steps_before_hang() is None
    (call := threading.Thread(target=lambda: loops.append(hung.train(50)))).start()
    while hung.backend.steps_while_waiting() != 5:
        time.sleep(0.01)
    assert hung.steps_before_hang() is None  # It would go on.
    hung.interrupt()
    assert (hung.steps_before_hang(), hung.weights_are_finite()) == (5, True)
    hung.save(".")
    gate.opened.set()
    call.join()
    hung.close()
    assert loops[0].steps == 5
    assert bare_job(gate.data(), 10) == [(n, 1) for n in range(10)]


def test_an_evaluation_that_waits_for_input_is_saved_with_no_trace_of_it(gate):
    data = tf.data.Dataset.range(20).batch(1)
    tape = make_tape()
    tape.test_step = tape.train_step
    hung = runner_for(tpu.Task(tape, data, gate.data()), "graph")
    list(hung.seek(0))
    hung.train(3)
    (call := threading.Thread(target=hung.evaluate, args=(0, 50))).start()
    gate.reached.wait()
    while hung.backend.steps_while_waiting() != 7:
        time.sleep(0.01)
    assert hung.steps_before_hang() is None
    hung.interrupt()
    assert hung.steps_before_hang() == 0
    hung.save(".")
    gate.opened.set()
    call.join()
    hung.close()
    assert bare_job(data, 6) == [(n, 1) for n in range(6)]


def test_a_bad_record_met_by_a_look_ahead_is_trained_on_once_it_is_mended():
    def lines(fourth):
        Path("lines").write_text(f"0\n1\n2\n{fourth}\n4\n")
        return tf.data.TextLineDataset("lines").map(tf.strings.to_number).batch(1)

    runner = runner_of(lines("?"))
    list(runner.seek(0))
    runner.train(3)
    runner.look_ahead()
    runner.save(".")
    assert isinstance(runner.train(1).error, tf.errors.InvalidArgumentError)
    runner.close()
    assert bare_job(lines(3), 5, caveats=[OTHER_PIPELINE]) == [(n, 1) for n in range(5)]


def test_a_save_does_not_wait_for_a_thread_that_reads_ahead_and_is_blocked(gate, monkeypatch):
    class Stop(budget.Hook):
        def after_loop(self, engine):
            gate.reached.wait()
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(bookmark, "WAIT_SECS", 0.05)
    with pytest.raises(budget.Stopped):
        job(gate.data().prefetch(9), 50, hooks=[Stop()], steps_per_loop=3)
    assert summary()["saved_step"] == 3
    gate.opened.set()
    assert job(gate.data().prefetch(9), 10) == [(n, 1) for n in range(10)]


def test_a_bookmark_that_fails_leaves_the_data_as_it_was_for_an_unrolled_loop(monkeypatch):
    def fails(*_):
        raise tf.errors.DataLossError(None, None, "It does not fit.")

    bare_job(arrays(), 17, "unrolled")
    monkeypatch.setattr(bookmark.Bookmark, "put_into", fails)
    unbroken = [(batch[0], 4) for batch in arrays().repeat().take(30).as_numpy_iterator()]
    assert bare_job(arrays(), 30, "unrolled") == unbroken
