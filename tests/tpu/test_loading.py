"""`tpu.load` on TensorFlow. `tests/budget/test_loading.py` has the folders that change."""

import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import budget
import tpu
from budget import UsageError
from budget.store.files import Location
from tests.compatibility import models
from tests.compatibility.folders import HERE, X, Y
from tests.simulation import contents, simulate
from tests.tpu.helpers import assert_identical, scope, weights


def towers(order="ab", units=3, frozen=""):
    """Two layers of one shape. It is not compiled, and has other weights each time."""
    layers = [keras.layers.Dense(4, name=name, trainable=name not in frozen) for name in order]
    return keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(units)])


class Record(budget.Hook):
    trigger = budget.SeveralIteration(1)

    def __init__(self):
        super().__init__()
        self.weights = {}

    def after_loop(self, engine):
        self.weights[engine.iter] = weights(engine.runner.model)
        engine.log_metrics({"val_error": abs(engine.iter - 3)})


def train(model, folder="run", optimizer="sgd", **options):
    """Returns the weights after each step. The third is the best."""
    model.compile(optimizer, "mse")
    options = {"max_steps": 6, "checkpoint_every": "2steps", "keep_best": "val_error", **options}
    hooks = [record := Record()]
    tpu.fit(model, (X, Y), model_dir=folder, hooks=hooks, loop_form="graph", **options)
    return record.weights


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept") / "run"
    average = keras.optimizers.SGD(use_ema=True, ema_momentum=0.5)
    seen = train(model := towers(), folder, average)
    return folder, {**seen, "final": weights(model)}


def assert_loads(model, folder, step, found, expected):
    assert tpu.load(model, folder, step) == found
    np.testing.assert_array_equal(weights(model), expected)


def assert_refuses(model, folder, step, message):
    before = weights(model)
    with pytest.raises(UsageError, match=message):
        tpu.load(model, folder, step)
    np.testing.assert_array_equal(weights(model), before)


@pytest.mark.parametrize("distributed", [False, True])
def test_each_kept_step_is_loaded_and_the_last_is_the_model_that_was_reported(run, distributed):
    folder, seen = run
    before = contents(folder)
    with scope(distributed):
        model = towers()
    assert (seen["final"] != seen[6]).any()
    assert_loads(model, folder, "last", 6, seen["final"])
    for step, found in [(6, 6), ("Best", 3), (" 4 ", 4), (np.int32(3), 3)]:
        assert_loads(model, folder, step, found, seen[found])
    assert_refuses(model, folder, 5, r"3 \(the best\), 4, 6")
    assert contents(folder) == before


def test_values_follow_the_names_of_layers_and_an_export_refuses_to(run):
    folder, _ = run
    tpu.load(same := towers(), folder, 4)
    tpu.load(swapped := towers("ba"), folder, 4)
    for name in "ab":
        assert_identical(same.get_layer(name), swapped.get_layer(name))
    assert_refuses(towers("ba"), folder, "best", "has moved")


@pytest.mark.parametrize("step", ["last", "best", 4])
def test_another_model_is_refused_and_stays_as_it_was(run, step):
    assert_refuses(towers(units=2), run[0], step, r"shape \(4, 2\), and was .* \(4, 3\)")
    assert_refuses(towers("abc"), run[0], step, "holds 6 variables in 'weights'")


def test_what_is_no_built_model_or_no_run_of_ours_is_refused(run):
    class Half(keras.Model):
        def __init__(self):
            super().__init__()
            self.scale, self.head = self.add_weight(()), keras.layers.Dense(1)

        def call(self, x):
            return self.scale * self.head(x)

    for model in (keras.Sequential([keras.layers.Dense(1)]), Half()):
        with pytest.raises(UsageError, match="not built"):
            tpu.load(model, run[0])
    with pytest.raises(UsageError, match=r"got dict\. .* use budget\.load"):
        tpu.load({}, run[0])
    with pytest.raises(UsageError, match=r"use tpu\.load"):
        budget.load({"n": 0}, run[0])
    simulate(max_steps=3)
    assert_refuses(towers(), "run", "last", r"not made by tpu\.fit")


def test_the_last_falls_back_from_damage_and_the_best_needs_no_checkpoint(run, caplog):
    folder, seen = shutil.copytree(run[0], Path("run")), run[1]
    (folder / "model.keras").write_bytes(b"mine")
    assert_loads(towers(), folder, "last", 6, seen[6])
    assert "model.keras is not as the run wrote it" in caplog.text
    max(folder.glob("checkpoints/*/variables.data*")).write_bytes(b"cut")
    assert_loads(towers(), folder, "last", 4, seen[4])
    assert_refuses(towers(), folder, 6, "is damaged")
    shutil.rmtree(folder / "checkpoints")
    assert_loads(towers(), folder, "best", 3, seen[3])
    assert_refuses(towers(units=2), folder, "best", r"does not fit 'run/best/model\.keras'")


def test_a_loaded_model_starts_a_new_run_here_in_a_store_of_tensorflows(run):
    tpu.load(model := towers(), run[0], "best")
    seen = train(model, "ram://loading/run", keras.optimizers.SGD(0.0), export="weights")
    np.testing.assert_array_equal(seen[1], run[1][3])
    for step, found in [("last", 6), ("best", 3), (4, 4)]:
        assert_loads(towers(), "ram://loading/run", step, found, seen[1])


def test_an_export_of_the_trainable_weights_gets_the_others_from_a_checkpoint(tmp_path):
    seen = train(towers(frozen="a"), folder := f"memory://{tmp_path.name}", export="trainable")
    assert_loads(towers(frozen="a"), folder, "best", 3, seen[3])
    for frozen in ("", "b"):
        assert_refuses(towers(frozen=frozen), folder, "best", "Freeze the same layers")


def test_the_last_has_the_weights_that_early_stopping_put_back():
    stop = keras.callbacks.EarlyStopping("loss", patience=9, mode="max", restore_best_weights=True)
    seen = train(model := towers(), callbacks=[stop], keep_best=None)
    assert (weights(model) != seen[6]).any()
    assert_loads(towers(), "run", "last", 6, weights(model))


def test_the_reader_of_jax_checkpoints_needs_no_jax():
    code = "import sys; sys.modules['jax'] = None; import tpu.backends.jax.archive"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_export_that_the_run_has_left_behind_is_not_the_last():
    train(towers(), keep_best=None, max_steps=2)
    for steps, export in [(3, "none"), (4, "model")]:
        seen = train(towers(), export=export, keep_best=None, max_steps=steps)
        assert_loads(towers(), "run", "last", steps, seen[steps])


@pytest.mark.parametrize(
    "name", ["format_1/hook_state", "format_2/hook_state", "format_2/jax_keras"]
)
def test_earlier_formats_and_the_other_back_end(name):
    assert tpu.load(model := models.network(), HERE / name) == (14 if "jax" in name else 10)
    assert_identical(model, keras.saving.load_model(HERE / name / "model.keras"))


@pytest.mark.parametrize(
    ("name", "step", "file"),
    [
        ("format_1/finished", "last", "model.keras"),
        ("format_2/finished", "last", "model.keras"),
        ("format_2/keep_best", "best", "best/model.keras"),
        ("format_2/jax_keep_best", "best", "best/model.keras"),
    ],
)
def test_the_exports_of_earlier_formats(name, step, file):
    tpu.load(model := models.network(), HERE / name, step)
    assert_identical(model, keras.saving.load_model(HERE / name / file))


@pytest.mark.parametrize("name", ["frozen", "jax_frozen"])
def test_frozen_weights_come_from_their_part_also_in_a_bucket(name, tmp_path):
    stored = HERE / "format_2" / name
    Location.at(bucket := f"memory://{tmp_path.name}").upload(str(stored))
    for folder in (stored, bucket):
        model, _ = models.frozen_table()
        table, *head = model.get_weights()
        model.set_weights([0 * table, *head])
        assert tpu.load(model, folder) == 10
        np.testing.assert_array_equal(model.get_weights()[0], table)
        assert (model.get_weights()[1] != head[0]).all()
