"""Keras on JAX, against `model.fit`."""

from pathlib import Path

import jax
import keras
import numpy as np
import pytest

import budget
import tpu
from tests.on_jax.helpers import EPOCH, X, Y, assert_close, assert_identical, fit, make_model
from tests.simulation import At, column
from tpu.backends.jax import cpu_layouts

OPTIMIZERS = {
    "adam": "adam",
    "ema": lambda: keras.optimizers.AdamW(0.01, use_ema=True),
    "accumulation": lambda: keras.optimizers.SGD(0.1, 0.9, gradient_accumulation_steps=3),
}


def keras_fit(model, epochs=2, **options):
    return model.fit(X, Y, 8, epochs, verbose=0, shuffle=False, **options).history


@pytest.mark.parametrize("form", ["xla", "fused"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_it_gives_the_weights_of_model_fit(optimizer, form):
    ours, theirs = make_model(optimizer), make_model(optimizer)
    fit(ours, shuffle=False, max_epochs=2, loop_form=form)
    keras_fit(theirs)
    assert_identical(ours, theirs)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_resumes_to_the_weights_of_model_fit(precision):
    tpu.connect("default", precision=precision)
    fit(make_model(), shuffle=False, max_steps=7, loop_form="xla")
    ours, theirs = make_model(), make_model()
    assert fit(ours, shuffle=False, max_epochs=2).exact
    keras_fit(theirs)
    assert_identical(ours, theirs)


def test_callbacks_and_class_weights_act_as_in_model_fit_over_a_resume():
    def options():
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        predict = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: predict.model.predict(X[:8], verbose=0)
        )
        callbacks = [halve, predict, keras.callbacks.History()]
        return {"callbacks": callbacks, "class_weight": {0: 1.0, 1: 3.0}}

    ours, theirs, given = make_model(), make_model(), options()
    fit(make_model(), validation=(X, Y), shuffle=False, max_steps=EPOCH + 3, **options())
    fit(ours, validation=(X, Y), shuffle=False, max_epochs=3, **given)
    expected = keras_fit(theirs, 3, validation_data=(X, Y), **options())
    assert_close(ours, theirs)
    history = given["callbacks"][-1].history
    assert history.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(history[name], values, rtol=1e-5)


def test_a_train_step_of_ones_own_has_its_plain_values_averaged_over_examples():
    class Own(keras.Model):
        def train_step(self, state, data):
            logs, state = super().train_step(state, data)
            return {**logs, "first_feature": data[0][:, 0].mean()}, state

    ours, theirs = make_model(kind=Own), make_model(kind=Own)
    fit(ours, shuffle=False, max_epochs=1, steps_per_loop=EPOCH)
    assert column("run/loops.csv", "first_feature", float) == [pytest.approx(X[:, 0].mean(), 1e-4)]
    keras_fit(theirs, 1)
    assert_identical(ours, theirs)


def test_a_train_step_for_tensorflow_is_refused():
    class Own(keras.Model):
        def train_step(self, data):
            return {}

    with pytest.raises(budget.UsageError, match=r"expected train_step\(self, state, data\)"):
        fit(make_model(kind=Own), max_steps=1)


def test_a_variable_that_a_loss_captures_is_no_constant_and_is_saved():
    def job(steps, hooks=()):
        weight = keras.Variable(1.0, trainable=False)

        def loss(y, predicted):
            return weight * keras.losses.sparse_categorical_crossentropy(y, predicted)

        hooks = [At(3, lambda engine: weight.assign(0.0)) for _ in hooks]
        fit(make_model(loss=loss), max_steps=steps, steps_per_loop=3, hooks=hooks)

    job(6, hooks=["sets it to zero"])
    job(9)
    first, *later = column("run/loops.csv", "loss", float)
    assert first > 0 and later == [0, 0]


def test_a_variable_of_64_bits_comes_back():
    for steps, first in ((2, 7), (4, 0)):
        model = make_model()
        model.count = keras.Variable(first, dtype="int64", trainable=False)
        fit(model, max_steps=steps)
    assert model.count.numpy() == 7


def test_a_budget_schedule_moves_inside_the_compiled_step():
    schedule = tpu.BudgetSchedule(0.1, warmup=0, decay="linear")
    ours = make_model(keras.optimizers.SGD(schedule))
    fit(ours, shuffle=False, max_steps=10, steps_per_loop=5, time_budget="1h", loop_form="fused")
    linear = keras.optimizers.schedules.PolynomialDecay(0.1, 10, 0.0)
    theirs = make_model(keras.optimizers.SGD(linear))
    theirs.fit(X[:80], Y[:80], 8, verbose=0, shuffle=False)
    assert_close(ours, theirs)
    assert column("run/loops.csv", "learning_rate", float) == pytest.approx([0.05, 0], abs=1e-6)


def test_stages_resume_exactly_and_frozen_weights_are_written_once():
    def job(folder, steps):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(600), keras.layers.Dense(600), keras.layers.Dense(1)]
        model = keras.Sequential(layers)  # It is built only from the first batch.
        model.compile("adam", "mse")
        stages = [
            budget.Stage(steps=8, setup=lambda engine: setattr(layers[1], "trainable", False)),
            budget.Stage(steps=8, setup=lambda engine: setattr(layers[1], "trainable", True)),
        ]
        fit(model, stages=stages, max_steps=steps, model_dir=folder, checkpoint_every="2steps")
        return model

    job("run", 5)
    [part] = list(Path("run/checkpoints/parts").iterdir())
    sizes = [one.stat().st_size for one in Path("run/checkpoints").glob("0*/arrays.zip")]
    assert len(sizes) == 3 and max(sizes) < (part / "arrays.zip").stat().st_size / 10
    job("run", 11)
    assert_identical(job("run", 16), job("unbroken", 16))


def test_the_best_and_the_last_model_are_exported_and_a_finished_run_loads_its_own():
    model, sets = make_model(OPTIMIZERS["ema"]), {"all": (X, Y), "few": (X[:20], Y[:20])}
    result = fit(model, validation=sets, max_epochs=3, keep_best="val_all_loss")
    last, best = (keras.saving.load_model(f"run/{one}model.keras") for one in ("", "best/"))
    for loaded, metrics in ((last, result.metrics), (best, result.best["metrics"])):
        loaded.compile(loss="sparse_categorical_crossentropy")
        loss = loaded.evaluate(X[:20], Y[:20], verbose=0)
        assert loss == pytest.approx(metrics["val_few_loss"], 1e-5)
    again = make_model(OPTIMIZERS["ema"])
    fit(again, validation=sets, max_epochs=3, keep_best="val_all_loss")
    np.testing.assert_array_equal(again.predict(X, verbose=0), model.predict(X, verbose=0))


def test_a_model_that_runs_eagerly_trains_and_resumes():
    fit(make_model(run_eagerly=True), validation=(X[:8], Y[:8]), shuffle=False, max_steps=2)
    ours, theirs = make_model(run_eagerly=True), make_model(run_eagerly=True)
    assert fit(ours, shuffle=False, max_steps=4).loop_form == "eager"
    theirs.fit(X[:32], Y[:32], 8, verbose=0, shuffle=False)
    assert_identical(ours, theirs)


def test_convolutions_in_a_loop_give_the_bits_of_single_calls():
    def job(form):
        keras.utils.set_random_seed(0)
        layers = [
            keras.Input((6, 5, 2)),
            keras.layers.Conv2D(4, (3, 2), strides=(2, 1), padding="same"),
            keras.layers.DepthwiseConv2D(2),
            keras.layers.Reshape((8, 4)),
            keras.layers.Conv1D(3, 2, dilation_rate=2),
            keras.layers.Flatten(),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential(layers)
        model.compile("adam", "mse")
        images = np.random.default_rng(0).normal(size=(64, 6, 5, 2))
        fit(model, (images, Y[:64]), max_steps=12, loop_form=form, model_dir=form)
        return model

    assert_identical(job("fused"), job("xla"))


def test_a_model_of_sequences_learns_what_model_fit_teaches_it():
    """On a CPU its gradients are computed otherwise, as products of matrices."""

    def make():
        keras.utils.set_random_seed(0)
        layers = [
            keras.Input((6,)),
            keras.layers.Reshape((3, 2)),
            keras.layers.EinsumDense("abc,cde->abde", (3, 4, 5), "tanh"),
            keras.layers.Dense(3),
            keras.layers.Flatten(),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential(layers)
        model.compile(keras.optimizers.SGD(0.1), "mse")
        return model

    fit(ours := make(), (X[:64], Y[:64]), max_epochs=1, shuffle=False, loop_form="xla")
    (theirs := make()).fit(X[:64], Y[:64], 8, verbose=0, shuffle=False)
    assert_close(ours, theirs)
    gradient = jax.grad(lambda weights, x: (x @ weights).sum())
    program = jax.make_jaxpr(gradient)(np.ones((2, 5)), np.ones((8, 3, 2)))
    assert "[0, 1], [0, 1]" in str(program)
    assert "[0, 1], [0, 1]" not in str(cpu_layouts.rewritten(program))


def test_a_profile_is_written_and_a_changed_rate_wins():
    fit(make_model(keras.optimizers.Adam(0.01)), max_steps=4, profile_steps="1:3")
    assert list(Path("run").rglob("*.xplane.pb"))
    result = fit(make_model(keras.optimizers.Adam(0.02)), max_steps=8)
    assert column("run/loops.csv", "learning_rate", float)[-1] == pytest.approx(0.02)
    assert not result.exact and jax.config.jax_compilation_cache_dir is None
