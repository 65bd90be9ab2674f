import contextlib
import functools
import os
import signal
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import budget
from tests.simulation import At, column, contents, rows
from tests.tpu.helpers import (
    EPOCH,
    assert_identical,
    fit,
    make_data,
    make_model,
    make_tape,
    scope,
    unknown_length,
    weights,
)
from tpu.backends.tensorflow import bundle


def terminate(engine):
    os.kill(os.getpid(), signal.SIGTERM)


def job(folder, stop_at=None, distributed=False, prepare=lambda data: data, **options):
    """One job of a run with dropout, shuffling, EMA and a rate that falls on plateaus."""
    with scope(distributed):
        model = make_model(0.2, lambda: keras.optimizers.Adam(0.05, use_ema=True))
    plateau = keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=1)
    run = functools.partial(
        fit,
        model,
        prepare(make_data(shuffle=True)),
        make_data(examples=16),
        max_epochs=6,
        model_dir=folder,
        callbacks=[plateau, keras.callbacks.SwapEMAWeights()],
        hooks=[At(stop_at, terminate)] if stop_at else [],
        **options,
    )
    with pytest.raises(budget.Stopped, match="143") if stop_at else contextlib.nullcontext():
        run()
    return model


@pytest.mark.parametrize(
    ("options", "stops"),
    [
        ({"loop_form": "graph"}, [7, 2 * EPOCH]),
        pytest.param({"loop_form": "unrolled"}, [EPOCH + 7], marks=pytest.mark.slow),
        pytest.param({"distributed": True}, [EPOCH + 7], marks=pytest.mark.slow),
        pytest.param(
            {"loop_form": "fused", "prepare": unknown_length},
            [7, 2 * EPOCH],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["graph", "unrolled", "mirrored", "unknown length"],
)
def test_a_run_stopped_again_and_again_ends_as_an_unbroken_one(options, stops):
    unbroken = job("unbroken", **options)
    for stop_at in (*stops, None):
        resumed = job("broken", stop_at, **options)
    assert_identical(resumed, unbroken)
    assert resumed.optimizer.learning_rate.numpy() == pytest.approx(0.0125)
    assert column("broken/evals.csv", "val_loss", str) == column(
        "unbroken/evals.csv", "val_loss", str
    )
    assert rows("broken/loops.csv")[-1]["loss"] == rows("unbroken/loops.csv")[-1]["loss"]
    assert_identical(keras.saving.load_model("broken/model.keras"), unbroken)


def test_a_generator_is_replayed_to_its_place_with_a_notice(caplog):
    spec = tf.TensorSpec([], tf.int64)
    numbers = tf.data.Dataset.from_generator(lambda: range(100), output_signature=spec).batch(1)
    fit(make_tape(), numbers, max_steps=30)
    fit(tape := make_tape(), numbers, max_steps=50)
    assert [first for first, _ in tape.seen] == list(range(50))
    assert "Replaying 30 batches" in caplog.text


def test_a_function_is_asked_once_and_only_its_last_batch_is_read_again(caplog):
    asked = []

    def train(first_step):
        asked.append(first_step)
        return tf.data.Dataset.counter(first_step).batch(1)

    fit(make_tape(), train, max_steps=30)
    fit(tape := make_tape(), train, max_steps=50)
    assert (asked, [first for first, _ in tape.seen]) == ([0, 29], list(range(50)))
    assert "Replaying" not in caplog.text


def test_the_best_score_patience_and_log_rows_outlive_a_stop():
    class Scores(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs["val_loss"] = [0.2, 0.3, 0.35, 0.4, 0.5][epoch]

    def one_job(steps):
        stopping = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
        best = keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True)
        callbacks = [Scores(), stopping, best, keras.callbacks.CSVLogger("log.csv")]
        return fit(
            model := make_model(), callbacks=callbacks, max_steps=steps, checkpoint_every="1epoch"
        ), model

    one_job(3 * EPOCH)
    tf.io.gfile.rmtree(str(sorted(Path("run/checkpoints").iterdir())[-1]))
    result, model = one_job(1000)
    fit(first_epoch := make_model(), max_epochs=1, model_dir="b")
    assert (result.step, result.stop_reason) == (4 * EPOCH, "requested")
    assert column("log.csv", "epoch") == [0, 1, 2, 3]
    assert_identical(keras.saving.load_model("best.keras"), first_epoch)
    assert_identical(model, first_epoch)


@pytest.mark.parametrize("stop_at", [10, 15])
def test_stages_freeze_unfreeze_and_resume(stop_at):
    def one_job(folder, steps):
        model, frozen = make_model(0.2), []

        def unfreeze(engine):
            frozen.append(model.layers[0].kernel.numpy())
            model.layers[0].trainable = True

        stages = [
            budget.Stage(
                steps=10, setup=lambda engine: setattr(model.layers[0], "trainable", False)
            ),
            budget.Stage(steps=10, setup=unfreeze, learning_rate=0.01),
            budget.Stage(steps=10, optimizer=keras.optimizers.SGD(0.1)),
        ]
        fit(model, stages=stages, max_steps=steps, steps_per_loop=5, model_dir=folder)
        return model, frozen

    unbroken, [frozen] = one_job("a", 30)
    np.testing.assert_array_equal(frozen, make_model().layers[0].kernel)
    assert not np.array_equal(frozen, unbroken.layers[0].kernel)
    assert column("a/loops.csv", "learning_rate", float) == pytest.approx(
        [0.001] * 2 + [0.01] * 2 + [0.1] * 2
    )
    assert column("a/loops.csv", "compiled") == [1, 0] * 3
    one_job("b", stop_at)
    assert_identical(one_job("b", 30)[0], unbroken)


def test_unfreezing_keeps_the_optimizers_settings_and_its_averages_sound():
    optimizer = keras.optimizers.AdamW(1e-5, weight_decay=1e3, use_ema=True)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    model = make_model(optimizer=optimizer)
    stages = [
        budget.Stage(steps=5, setup=lambda _, on=on: setattr(model.layers[0], "trainable", on))
        for on in (False, True)
    ]
    fit(model, stages=stages)
    np.testing.assert_allclose(weights(model), weights(make_model()), atol=1e-3)


def test_a_model_with_optimizers_of_its_own_resumes_exactly():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            keras.utils.set_random_seed(0)
            self.part = keras.layers.Dense(1)
            self.part.build((None, 6))
            self.own = keras.optimizers.Adam(0.1)
            self.noise = keras.random.SeedGenerator(1)
            self.compile()

        def train_step(self, batch):
            with tf.GradientTape() as tape:
                target = keras.random.normal((), seed=self.noise)
                loss = tf.reduce_mean((self.part(batch[0]) - target) ** 2)
            self.own.apply(tape.gradient(loss, self.part.weights), self.part.weights)
            return {"part_loss": loss}

    fit(unbroken := Pair(), max_steps=12, model_dir="a")
    fit(Pair(), max_steps=5)
    fit(resumed := Pair(), max_steps=12)
    assert_identical(resumed, unbroken)
    assert Path("run/model.keras").exists()


def test_an_optimizer_that_only_an_earlier_stage_has_built_keeps_its_averages():
    class Turns(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = {name: self.add_weight((), "ones") for name in "ab"}
            self.own = {name: keras.optimizers.Adam(0.1) for name in "ab"}
            self.compile()

        def train_step(self, batch):
            part = self.parts[self.turn]
            self.own[self.turn].apply([part * tf.reduce_mean(batch[0])], [part])
            return {"loss": part}

    def one_job(steps, folder):
        model = Turns()
        stages = [
            budget.Stage(steps=3, setup=lambda _, turn=turn: setattr(model, "turn", turn))
            for turn in "aba"
        ]

        def train(first_step):
            return make_data().repeat().skip(first_step)

        assert fit(model, train, stages=stages, max_steps=steps, model_dir=folder).exact
        return model

    one_job(4, "broken")
    assert_identical(one_job(9, "broken"), one_job(9, "unbroken"))


def test_a_sampled_loss_is_named_as_random_state_that_is_not_saved():
    def loss(y, predicted):
        labels, inputs = tf.cast(y[:, None], tf.int64), predicted
        return tf.nn.nce_loss(tf.ones((5, 2)), tf.zeros(5), labels, inputs, 2, 5)

    (model := make_model()).compile("sgd", loss)
    assert "LogUniformCandidateSampler" in fit(model, max_steps=1).changes[0]


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("variables.data-00000-of-00001", lambda data: bytes(reversed(data))),
        ("variables.data-00000-of-00001", lambda data: data[:20]),
        ("variables.index", lambda data: data[:20]),
    ],
)
def test_damaged_weights_give_a_warning_and_the_checkpoint_before(name, spoil, caplog):
    fit(unbroken := make_model(), max_steps=20, checkpoint_every="10steps")
    path = sorted(Path("run/checkpoints").iterdir())[-1] / name
    path.write_bytes(spoil(path.read_bytes()))
    fit(resumed := make_model(), max_steps=20)
    assert "is damaged" in caplog.text
    assert_identical(resumed, unbroken)


@pytest.mark.parametrize("change", [{"units": 9}, {"optimizer": "sgd"}])
def test_a_model_that_no_longer_fits_is_refused_and_nothing_changes(change):
    fit(make_model(), max_steps=3)
    before, model = contents(), make_model(**change)
    with pytest.raises(budget.UsageError, match="no longer fits"):
        fit(model, max_steps=9)
    assert contents() == before
    assert_identical(model, make_model(**change))


def test_a_new_metric_gets_its_column():
    fit(make_model(metrics=None), max_steps=1)
    fit(make_model(), max_steps=2)
    assert [bool(cell) for cell in column("run/loops.csv", "accuracy", str)] == [False, True]


def test_a_finished_run_hands_back_its_final_weights():
    def ema():
        return keras.optimizers.Adam(use_ema=True)

    fit(first := make_model(optimizer=ema), max_steps=9)
    assert fit(again := make_model(optimizer=ema), max_steps=9).finished
    assert_identical(again, first)


def test_weights_that_diverge_under_a_finite_loss_are_not_saved():
    def spoil(engine):
        model.layers[0].bias.assign(np.full(8, np.inf))

    with pytest.raises(budget.DivergedError, match="checkpoint is of step 5"):
        fit(model := make_model(), checkpoint_every="5steps", hooks=[At(10, spoil)])
    assert not Path("run/model.keras").exists()


def test_a_run_lives_and_resumes_on_a_remote_file_system(tmp_path):
    folder = f"ram://{tmp_path.name}/run"
    options = {
        "steps_per_loop": 1,
        "checkpoint_every": "1steps",
        "validation": make_data(examples=8),
        "keep_best": "val_loss",
    }
    fit(make_model(0.2), max_steps=9, model_dir=folder, **options)
    fit(resumed := make_model(0.2), max_steps=12, model_dir=folder, **options)
    assert not any(tmp_path.iterdir())
    for name in ("loops.csv", "model.keras"):
        tf.io.gfile.copy(f"{folder}/{name}", name)
    assert column("loops.csv", "step") == list(range(1, 13))
    assert sorted(tf.io.gfile.listdir(f"{folder}/best")) == ["best.json", "model.keras"]
    assert len(tf.io.gfile.glob(f"{folder}/checkpoints/*/state.json")) == 3
    fit(unbroken := make_model(0.2), max_steps=12)
    np.testing.assert_array_equal(weights(resumed), weights(unbroken))
    assert_identical(keras.saving.load_model("model.keras"), unbroken)


@pytest.mark.parametrize("form", ["graph", "fused"])
def test_an_unknown_length_is_learned_after_a_stop_on_the_last_batch_of_the_first_pass(form):
    for limit in ({"max_steps": EPOCH}, {"max_epochs": 3}):
        result = fit(make_model(), unknown_length(make_data()), loop_form=form, **limit)
    assert (result.step, result.epoch) == (3 * EPOCH, 3)


def test_a_callback_sees_a_resumed_epoch_begin_but_changes_the_model_once():
    class Halver(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            self.begun = epoch
            self.model.optimizer.learning_rate = self.model.optimizer.learning_rate / 2

        def on_epoch_end(self, epoch, logs):
            ended.append((self.begun, epoch))

    ended = []
    for steps in (EPOCH + 5, 2 * EPOCH):
        fit(resumed := make_model(), callbacks=[Halver()], max_steps=steps)
    assert ended == [(0, 0), (1, 1)]
    fit(unbroken := make_model(), callbacks=[Halver()], max_epochs=2, model_dir="b")
    assert_identical(resumed, unbroken)


def test_float16_resumes_with_its_loss_scale():
    def one_job(steps, folder):
        keras.mixed_precision.set_global_policy("mixed_float16")
        model = make_model(optimizer=lambda: scaled(keras.optimizers.Adam(), 8.0, 4))
        fit(model, max_steps=steps, loop_form="graph", model_dir=folder)
        return model

    scaled = keras.optimizers.LossScaleOptimizer
    one_job(6, "broken")
    resumed, unbroken = one_job(13, "broken"), one_job(13, "unbroken")
    assert_identical(resumed, unbroken)
    assert resumed.optimizer.dynamic_scale.numpy() == 64


def test_a_model_that_keras_cannot_save_leaves_its_weights(caplog):
    def unsavable():
        model = make_model()
        model.layers[0].get_config = lambda: {"lock": threading.Lock()}
        return model

    fit(trained := unsavable(), max_steps=5)
    assert "will leave model.weights.h5" in caplog.text
    (plain := make_model()).load_weights("run/model.weights.h5")
    assert_identical(plain, trained)


@pytest.mark.parametrize("distributed", [False, True])
def test_a_snapshot_that_is_written_late_holds_its_own_step(distributed, monkeypatch):
    trained_on, write, written = threading.Event(), bundle.write, []

    def late(*arguments):
        if threading.current_thread() is not threading.main_thread():
            assert trained_on.wait(600)
            written.append(arguments[0])
        write(*arguments)

    def one_job(*hooks):
        with scope(distributed):
            model = make_model(0.2)
        options = {"max_steps": 50, "checkpoint_every": "30steps", "loop_form": "graph"}
        return fit(model, make_data(shuffle=True), hooks=hooks, **options), model

    monkeypatch.setattr(bundle, "write", late)
    _, unbroken = one_job(At(45, lambda _: trained_on.set()))
    behind, closing = sorted(Path("run/checkpoints").iterdir())
    tf.io.gfile.rmtree(str(closing))
    assert [Path(folder).name for folder in written] == [behind.name]
    kernel = tf.Variable(tf.zeros((6, 8)))
    tf.train.Checkpoint(weights={"0": kernel}).read(str(behind / "variables")).expect_partial()
    assert np.all(kernel.numpy())
    result, resumed = one_job()
    assert result.jobs[-1]["first_step"] == 30
    assert_identical(resumed, unbroken)
