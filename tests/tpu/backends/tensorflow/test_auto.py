"""Which forms TensorFlow puts into the race, with real trials on a manual clock."""

import pytest
import tensorflow as tf

import budget
from tests.tpu.helpers import Tape, assert_identical, fit, make_data, make_model
from tpu.tasks import digits


def until(steps):
    """An end that `auto` cannot see coming, so that every trial seems to pay."""
    return {"stop_when": budget.MaxIteration(steps)}


def test_trials_leave_no_trace_and_the_choice_is_kept_for_the_run(clock):
    clock.step_secs["fused"] = 0.003
    assert fit(make_model(), make_data(shuffle=True), **until(25)).loop_form == "fused"
    clock.step_secs["fused"], clock.forms = 0.09, []
    fit(tried := make_model(), make_data(shuffle=True), **until(50))
    assert clock.forms == ["fused"]
    fit(
        named := make_model(),
        make_data(shuffle=True),
        max_steps=50,
        loop_form="fused",
        model_dir="b",
    )
    assert_identical(tried, named)


def test_a_form_that_draws_other_numbers_is_advertised_but_not_taken(clock, caplog):
    clock.step_secs["fused"] = 0.005
    assert fit(tried := make_model(dropout=0.2), **until(30)).loop_form == "graph"
    assert "jit_compile=True would make it 2.0 x as fast" in caplog.text
    fit(named := make_model(dropout=0.2), max_steps=30, loop_form="graph", model_dir="b")
    assert_identical(tried, named)


def test_a_jit_compiled_model_starts_from_xla_and_takes_only_a_clear_gain(clock):
    clock.step_secs.update(xla=0.001, fused=0.00099, unrolled=0.0005)
    assert fit(make_model(dropout=0.2, jit_compile=True), **until(9)).loop_form == "unrolled"
    assert clock.forms[:3] == ["xla", "fused", "unrolled"]


@pytest.mark.parametrize(("fused_secs", "is_tried"), [(0.007, False), (0.02, True)])
def test_a_long_step_is_unrolled_only_if_the_fused_loop_slows_it(fused_secs, is_tried, clock):
    clock.step_secs["fused"] = fused_secs
    fit(make_model(dropout=0.2, jit_compile=True), **until(2))
    assert ("unrolled" in clock.forms) == is_tried


def test_a_step_with_side_effects_is_not_tried(clock):
    calls = []

    class Noisy(Tape):
        def train_step(self, batch):
            tf.numpy_function(lambda: calls.append(1), [], [])
            return super().train_step(batch)

    model = Noisy()
    model.compile()
    fit(model, **until(5))
    assert (len(calls), clock.forms) == (5, ["graph"])


def test_arrays_on_the_device_can_be_unrolled_as_a_dataset_can(caplog):
    model = digits.make_model("mlp")
    fit(model, digits.load()[0], max_steps=9, loop_form="unrolled")
    assert "Loop form: unrolled" in caplog.text and "XLA rounds" not in caplog.text
