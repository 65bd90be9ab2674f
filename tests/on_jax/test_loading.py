"""`tpu.load` and `budget.load` on JAX."""

import importlib.util

import jax
import keras
import numpy as np
import pytest

import budget
import tpu
from tests.compatibility import models
from tests.compatibility.folders import HERE
from tests.on_jax.helpers import X, Y, assert_identical, fit, make_model, make_plain, steps_of
from tests.on_jax.own_loop import Flax, Plain
from tests.on_jax.test_processes import finish_both, start_workers

KEEPING = {"max_steps": 6, "checkpoint_every": "2steps", "eval_every": "3steps"}


def assert_same_weights(one, other):
    for ours, theirs in zip(one.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_keras_model_gets_its_weights_and_starts_a_new_run():
    fit(trained := make_model(), validation=(X, Y), keep_best="val_loss", **KEEPING)
    for step in ("last", "best", 6):
        bare = keras.models.clone_model(trained)
        assert tpu.load(bare, "run", step) == 6
        assert_same_weights(bare, trained)
    tpu.load(model := make_model(), "run")
    assert steps_of(model) == 0
    assert fit(model, model_dir="next", max_steps=2).step == steps_of(model) == 2


def test_a_jax_model_gets_its_state_with_the_sharding_that_it_has():
    result = fit(trained := make_plain(), validation=(X, Y), keep_best="val_loss:max", **KEEPING)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("all",))
    sharding = jax.NamedSharding(mesh, jax.P("all"))
    for step, found in [(4, 4), ("best", result.best["step"]), ("last", 6)]:
        model = make_plain()
        model.state["weights"] = jax.device_put(model.state["weights"], sharding)
        assert tpu.load(model, "run", step) == steps_of(model) == found
        assert model.state["weights"].sharding == sharding
    assert_identical(model, trained)
    tpu.load(model := make_plain(), "run")
    fit(model, model_dir="next", max_steps=2)
    assert steps_of(model) == 8

    model.state = before = {**model.state, "weights": np.zeros(3), "step": 0}
    for step in ("last", "best"):
        with pytest.raises(budget.UsageError, match="state/weights is float32 of the shape"):
            tpu.load(model, "run", step)
        assert model.state is before
    with pytest.raises(budget.UsageError, match=r"has exported state\.npz"):
        tpu.load(make_model(), "run", "best")


def test_a_run_on_tensorflow_needs_it_for_a_checkpoint_and_not_for_an_export():
    run = HERE / "format_2/keep_best"
    tpu.load(model := models.network(), run, "best")
    assert_same_weights(model, keras.saving.load_model(run / "best/model.keras"))
    if importlib.util.find_spec("tensorflow"):
        assert tpu.load(model, run) == 18
    else:
        with pytest.raises(budget.UsageError, match="install tensorflow"):
            tpu.load(model, run)


@pytest.mark.slow
def test_one_process_loads_what_two_have_sharded():
    assert finish_both(start_workers("--sharded", "--max_steps=10")) == [0, 0]
    assert tpu.load(model := make_model(), "run", 10) == 10
    assert_same_weights(model, keras.saving.load_model("run/model.keras"))


@pytest.mark.parametrize("kind", [Plain, Flax])
def test_a_state_gets_all_its_arrays_from_a_checkpoint_and_from_the_best(kind, request):
    if kind is Flax:
        request.getfixturevalue("nnx")
    trained = kind().run(max_steps=3, keep_best="loss")
    assert trained.bits() != kind().bits()
    for step in ("last", "best"):
        assert budget.load((new := kind()).state, "run", step) == 3
        assert new.bits() == trained.bits()
        first = next(iter(new.state))
        budget.load(part := {first: kind().state[first]}, "run", step)
        new.state.update(part)
        assert new.bits() == trained.bits()
