"""Each kind of input gives the same batches, however the run is cut."""

import signal
import threading
from unittest import mock

import numpy as np
import pytest

import budget
from tests.inputs import INPUTS, NUMBERS, Counting, Shuffled, grain_dataset
from tests.on_jax.helpers import fit, make_tape, seen_by
from tests.simulation import column, summary
from tpu.backends.jax.input import Ahead
from tpu.data import arrays


def job(train, steps, folder="run", **options):
    tape = make_tape()
    options |= {"batch_size": 4} if isinstance(train, tuple) else {}
    result = fit(tape, train, max_steps=steps, model_dir=folder, loop_form="fused", **options)
    return seen_by(tape), result


@pytest.mark.parametrize("kind", INPUTS)
def test_a_resume_inside_a_pass_and_at_its_end_gives_the_batches_of_an_unbroken_run(kind, caplog):
    for steps in (4, 6, 12, 15):
        job(INPUTS[kind](), steps)
    seen, result = job(INPUTS[kind](), 20)
    assert ("Replaying" in caplog.text) == (kind in ("an iterable", "a generator"))
    assert seen == job(INPUTS[kind](), 20, "unbroken")[0]
    assert len(set(seen)) > 5 and result.exact
    is_endless = kind in ("a generator", "a function", "a stateful iterator", "Grain")
    assert result.epoch == (0 if is_endless else 3)


def test_other_data_behind_a_stored_iterator_state_is_named():
    job(grain_dataset(), 4)
    assert "Batch 4 of the input is not the one" in job(grain_dataset(seed=2), 6)[1].changes[0]


def test_a_run_that_used_up_its_data_opens_again():
    for _ in range(2):
        seen, result = job(lambda first: INPUTS["a list"]()[first:], None)
        assert (seen, result.stop_reason) == ([0, 4, 8, 12, 16, 20], "end_of_data")


def test_arrays_that_stay_on_the_host_give_the_same_batches(monkeypatch):
    on_the_device, _ = job((NUMBERS,), 20, "device")
    monkeypatch.setattr(arrays, "MAX_DEVICE_BYTES", 0)
    job((NUMBERS,), 8)
    assert job((NUMBERS,), 20)[0] == on_the_device


def test_an_epochs_length_is_learned_and_a_generator_ends_the_run():
    assert len(job(Shuffled(), None, max_epochs=2)[0]) == 12
    seen, result = job(iter(INPUTS["a list"]()), None, "once")
    assert (seen, result.stop_reason) == ([0, 4, 8, 12, 16, 20], "end_of_data")


def test_input_that_does_not_repeat_is_named_and_a_fresh_pass_may_be_asked_for():
    job(Shuffled(), 8)
    other = Shuffled()
    other.random = np.random.default_rng(1)
    assert "Batch 8 of the input is not the one" in job(other, 9)[1].changes[0]
    job(INPUTS["a generator"](), 5, "fresh")
    job(INPUTS["a generator"](), 7, "fresh", data_resume="restart")
    assert job(INPUTS["a generator"](), 9, "fresh")[0] == [0, 1, 2, 3, 4, 0, 1, 2, 3]


def test_the_steps_before_an_error_in_the_input_are_saved():
    def broken():
        yield from (np.full(4, number) for number in range(7))
        raise KeyError("a bad record")

    with pytest.raises(KeyError, match="a bad record"):
        job(broken(), 20, steps_per_loop=20)
    assert summary()["saved_step"] == 7


@pytest.mark.parametrize("epochs", [None, 2])
def test_input_that_hangs_does_not_hold_up_a_stop(epochs):
    has_hung, released = threading.Event(), threading.Event()

    class Hanging:
        def __iter__(self):
            yield from (np.full(4, number) for number in range(5))
            released.wait()

    def head(ahead):
        if len(taken) == 5 and not has_hung.is_set():
            has_hung.set()
            signal.raise_signal(signal.SIGTERM)
        return real_head(ahead)

    def take(ahead, most):
        taken.append(real_take(ahead, 1))
        return taken[-1]

    taken, real_head, real_take = [], Ahead.head, Ahead.take
    with mock.patch.multiple(Ahead, head=head, take=take), pytest.raises(budget.Stopped) as stop:
        job(Hanging(), 20, steps_per_loop=20, max_epochs=epochs)
    released.set()
    assert (stop.value.code, stop.value.result.saved_step) == (143, 5)
    assert sum(column("run/loops.csv", "input_wait_secs", float)) > 0


def test_an_iterator_whose_state_cannot_be_stored_is_replayed(caplog):
    class Opaque(Counting):
        def get_state(self):
            return object()

    job(Opaque(), 4)
    assert job(Opaque(), 7)[0] == list(range(1, 8))
    assert "Replaying" in caplog.text


class Refusing(Counting):
    def set_state(self, state):
        raise ValueError("It is of another source.")


class Augmenting(Counting):
    def __next__(self):
        return super().__next__() + np.random.randint(99)


class ShuffledAndAugmenting(Shuffled):
    def __iter__(self):
        return (batch + np.random.randint(99) for batch in super().__iter__())


@pytest.mark.parametrize("make", [Refusing, Augmenting, ShuffledAndAugmenting])
def test_a_loader_that_no_bookmark_can_serve_is_replayed_as_it_began(make):
    np.random.seed(0)
    unbroken, _ = job(make(), 15, "unbroken")
    np.random.seed(0)
    job(make(), 7)
    np.random.seed(1)
    seen, result = job(make(), 15)
    assert (seen, result.exact) == (unbroken, True)


def test_a_function_is_asked_for_the_runs_step_and_the_batch_before_it():
    def function(first):
        asked.append(first)
        return INPUTS["a function"]()(first)

    asked = []
    job(function, 3, "fresh")
    job(INPUTS["a generator"](), 7)
    job(INPUTS["a generator"](), 9, data_resume="restart")
    job(function, 12)
    job(function, 15)
    assert asked == [0, 9, 11, 12]
