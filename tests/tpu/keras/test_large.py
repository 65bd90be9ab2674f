"""What is written of a model that is mostly frozen."""

import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import budget
import tpu
from tests.simulation import At
from tests.tpu.helpers import assert_identical, fit, make_data, make_model
from tpu.state import checkpoint


def adapted():
    """2 MB of frozen weights, with a small adapter."""
    keras.utils.set_random_seed(0)
    wide = [keras.layers.Dense(700, "tanh", trainable=False), keras.layers.Dense(700, "tanh")]
    model = keras.Sequential([keras.Input((6,)), *wide, keras.layers.Dense(2, "softmax")])
    wide[1].enable_lora(2)
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def megabytes(pattern):
    return round(sum(path.stat().st_size for path in Path("run").glob(pattern)) / 1e6)


def test_frozen_weights_are_written_once_and_again_only_if_they_change():
    def job(steps, folder="run"):
        model = adapted()
        hooks = [At(5, lambda engine: model.layers[0].bias.assign_add(np.ones(700)))]
        options = {"checkpoint_every": "2steps", "keep_checkpoints": 9, "export": "trainable"}
        fit(model, max_steps=steps, hooks=hooks, model_dir=folder, loop_form="graph", **options)
        return model

    job(4)
    assert (megabytes("checkpoints/parts/*/*"), megabytes("checkpoints/0*/*")) == (2, 0)
    job(6)
    resumed = job(8)
    assert (megabytes("checkpoints/parts/*/*"), megabytes("*.*")) == (4, 0)
    assert_identical(resumed, job(8, "unbroken"))

    shutil.rmtree("run/checkpoints/parts")
    with pytest.raises(budget.UsageError, match=r"its frozen weights, .* are gone"):
        job(9)


def test_frozen_weights_are_hashed_again_only_after_a_change_of_any_kind(monkeypatch):
    def hashing(weights):
        names.append(frozen_name(weights))
        return names[-1]

    names, frozen_name, model = [], checkpoint.frozen_name, adapted()
    monkeypatch.setattr(checkpoint, "frozen_name", hashing)
    kernel = model.layers[0].kernel.value
    changes = {
        3: lambda _: kernel.assign(-kernel),
        5: lambda _: kernel.assign(kernel[::-1]),
        7: lambda _: kernel[0, 0].assign(np.nextafter(kernel[0, 0].numpy(), np.float32(1))),
        9: lambda _: tf.function(lambda: kernel.scatter_nd_add([[1, 1]], [1.0]))(),
    }
    options = {"max_steps": 10, "checkpoint_every": "1steps", "loop_form": "graph"}
    fit(model, hooks=[At(*one) for one in changes.items()], export="none", **options)
    assert len(set(names)) == len(names) == 1 + len(changes)
    tpu.load(loaded := adapted(), "run", 10)
    np.testing.assert_array_equal(loaded.layers[0].kernel, kernel)


@pytest.mark.parametrize(
    ("export", "name"),
    [("weights", "model.weights.h5"), ("trainable", "trainable.npz"), ("none", None)],
)
def test_export_chooses_what_is_published_and_a_finished_run_hands_it_back(export, name):
    options = {"max_steps": 3, "export": export, "loop_form": "graph"}
    fit(trained := make_model(), **options)
    assert [one for one in os.listdir("run") if one.startswith(("model", "train"))] == [
        name
    ] * bool(name)
    assert len(fit(again := make_model(), **options).jobs) == 1
    assert_identical(again, trained)
    if export == "trainable":
        arrays = np.load("run/trainable.npz").values()
        for weight, value in zip(trained.trainable_weights, arrays, strict=True):
            np.testing.assert_array_equal(weight, value)


def test_the_best_model_is_the_one_that_scored_and_a_last_hook_is_evaluated():
    class Spoils(budget.Hook):
        def after_val_epoch(self, engine):
            if engine.iter == 20:
                model.layers[-1].bias.assign([9.0, -9.0])

        def after_launch(self, engine):
            model.layers[-1].bias.assign([-20.0, 20.0])

    model, data = make_model(), make_data()
    options = {"max_steps": 30, "eval_every": "10steps", "loop_form": "graph"}
    result = fit(model, validation=data, hooks=[Spoils()], keep_best="val_loss", **options)
    assert result.best["step"] == 20
    for path, metrics in [
        ("best/model.keras", result.best["metrics"]),
        ("model.keras", result.metrics),
    ]:
        loaded = keras.saving.load_model(f"run/{path}")
        loaded.compile(loss=model.loss)
        assert loaded.evaluate(data, verbose=0) == pytest.approx(metrics["val_loss"], rel=1e-5)
