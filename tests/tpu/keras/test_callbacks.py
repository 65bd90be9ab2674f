"""Keras callbacks do here what they do in `model.fit`."""

import contextlib
import csv
import functools
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import budget
from budget.callbacks import FineCSVLogger, TimeStopping
from tests.simulation import column, rows
from tests.tpu import helpers
from tests.tpu.helpers import EPOCH, X, make_data, make_model, unknown_length, weights

# Trials of other forms would only take time.
fit = functools.partial(helpers.fit, loop_form="graph")


def both(make_callbacks, epochs, optimizer="adam"):
    """Trains with `model.fit` into `theirs/` and `tpu.fit` into `ours/`, which must agree."""
    histories = [callbacks.History(), callbacks.History()]
    validation = make_data(examples=40)
    for folder in ("theirs", "ours"):
        Path(folder).mkdir()
    theirs, ours = make_model(optimizer=optimizer), make_model(optimizer=optimizer)
    theirs.fit(
        make_data(),
        epochs=epochs,
        validation_data=validation,
        verbose=0,
        shuffle=False,
        callbacks=[*make_callbacks("theirs"), histories[0]],
    )
    result = fit(
        ours,
        validation=validation,
        max_epochs=epochs,
        steps_per_loop=7,
        callbacks=[*make_callbacks("ours"), histories[1]],
    )
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=1e-5)
    assert histories[1].history.keys() == histories[0].history.keys()
    for name, values in histories[0].history.items():
        assert histories[1].history[name] == pytest.approx(values, abs=1e-5)
    return result, histories[1].history


def test_early_stopping_and_reduce_lr_on_plateau():
    def given(_):
        stopping = callbacks.EarlyStopping(min_delta=1, patience=2, restore_best_weights=True)
        return [stopping, callbacks.ReduceLROnPlateau(min_delta=1, patience=1)]

    result, history = both(given, 9)
    assert (result.epoch, result.stop_reason) == (3, "requested")
    assert history["learning_rate"] == pytest.approx([1e-3, 1e-3, 1e-4])


def test_learning_rate_scheduler_csv_logger_and_model_checkpoint_by_steps():
    both(
        lambda folder: [
            callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
            callbacks.CSVLogger(f"{folder}/log.csv"),
            callbacks.ModelCheckpoint(folder + "/{epoch}-{batch}.keras", save_freq=24),
        ],
        4,
    )
    assert rows("ours/log.csv")[0].keys() == rows("theirs/log.csv")[0].keys()
    rates = column("ours/log.csv", "learning_rate", float)
    assert rates == pytest.approx([5e-4, 2.5e-4, 1.25e-4, 6.25e-5])
    names = [sorted(path.name for path in Path(one).glob("*.keras")) for one in ("ours", "theirs")]
    assert names[0] == names[1] == ["2-4.keras", "3-8.keras", "4-12.keras"]
    assert int(keras.saving.load_model("ours/3-8.keras").optimizer.iterations) == 48


def test_model_checkpoint_by_steps_needs_no_epochs():
    saver = callbacks.ModelCheckpoint("{batch}.keras", save_freq=32)
    fit(make_model(), make_data().repeat(), steps_per_loop=20, max_steps=70, callbacks=[saver])
    assert sorted(path.name for path in Path().glob("*.keras")) == ["32.keras", "64.keras"]


@pytest.mark.parametrize("on_epoch", [False, True])
def test_swap_ema_weights(on_epoch):
    both(
        lambda _: [callbacks.SwapEMAWeights(on_epoch), callbacks.EarlyStopping(patience=9)],
        3,
        lambda: keras.optimizers.Adam(0.01, use_ema=True),
    )


def test_terminate_on_nan(capsys):
    x = X.copy()
    x[8 * 5] = np.nan
    data = tf.data.Dataset.from_tensor_slices((x, x[:, :2])).batch(8)
    said = []
    for train in (
        lambda model, **options: model.fit(data, verbose=0, **options),
        lambda model, **options: fit(model, data, steps_per_loop=1, verbose=False, **options),
    ):
        model = make_model()
        model.compile("sgd", "mse")
        with pytest.raises(budget.DivergedError) if said else contextlib.nullcontext():
            train(model, callbacks=[callbacks.TerminateOnNaN()])
        said.append((capsys.readouterr().out, int(model.optimizer.iterations)))
    assert said == [("Batch 5: Invalid loss, terminating training\n", 6)] * 2


def test_an_epoch_gets_the_logs_of_its_last_evaluation():
    history = callbacks.History()
    fit(
        make_model(), validation=make_data(), eval_every="7steps", max_epochs=2, callbacks=[history]
    )
    logged = {int(row["step"]): float(row["val_loss"]) for row in rows("run/evals.csv")}
    assert history.history["val_loss"] == pytest.approx([logged[14], logged[35]])


def test_a_schedule_is_logged_and_a_callback_that_sets_the_rate_is_then_refused():
    def halving():
        return keras.optimizers.SGD(
            keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5, staircase=True)
        )

    fit(make_model(optimizer=halving), steps_per_loop=10, max_steps=20)
    assert column("run/loops.csv", "learning_rate", float) == pytest.approx([0.05, 0.025])
    for refused in (
        {"callbacks": [callbacks.ReduceLROnPlateau()]},
        {"stages": [budget.Stage(learning_rate=0.1)]},
    ):
        with pytest.raises(budget.UsageError, match="has a schedule"):
            fit(make_model(optimizer=halving), max_steps=30, **refused)


def test_time_stopping_stops_model_fit_inside_an_epoch(monkeypatch, capsys):
    model = make_model()
    clock = type("time", (), {"monotonic": lambda: 1000.0 + int(model.optimizer.iterations)})
    monkeypatch.setattr("budget.callbacks.time", clock)
    model.fit(make_data(), epochs=9, verbose=0, callbacks=[timer := TimeStopping(25, verbose=1)])
    assert (int(model.optimizer.iterations), timer.stopped_epoch) == (25, 1)
    assert "epoch 2, after 25s" in capsys.readouterr().out


def test_time_stopping_is_a_limit_of_the_engine(clock):
    result = fit(make_model(), target_loop_secs=600, callbacks=[timer := TimeStopping(2)])
    assert (result.stop_reason, result.finished, timer.stopped_epoch) == (
        "time_budget",
        True,
        result.epoch,
    )
    fit(make_model(), max_steps=1, callbacks=[timer := TimeStopping()], model_dir="b")
    assert timer.stopped_epoch is None


def test_time_stopping_checks_its_arguments_and_serializes():
    again = keras.saving.deserialize_keras_object(
        keras.saving.serialize_keras_object(TimeStopping("2m", 1))
    )
    assert again.get_config() == {"seconds": 120, "verbose": 1}
    for bad in ({"seconds": -1}, {"seconds": "soon"}, {"verbose": "yes"}):
        with pytest.raises(ValueError, match="TimeStopping"):
            TimeStopping(**bad)


def log_epochs(*epochs, first=0, **options):
    logger = FineCSVLogger("log.csv", **options)
    logger.set_model(make_model())
    logger.on_train_begin()
    for epoch, logs in enumerate(epochs, first):
        logger.on_epoch_end(epoch, logs)
    return Path("log.csv").read_text().splitlines()


def test_fine_csv_logger_aligns_gains_columns_and_appends():
    assert log_epochs({"loss": 0.5}, {"loss": np.float32(0.25), "acc": 1.0}) == [
        "epoch,   acc,  loss",
        "-----,------,------",
        "    1,    NA,0.5000",
        "    2,1.0000,0.2500",
    ]
    assert log_epochs({"val": 10.0}, {"acc": 0.0}, first=2, append=True)[::5] == [
        "epoch,   acc,  loss,    val",
        "    4,0.0000,    NA,     NA",
    ]
    assert log_epochs({"b": 1.0}, aligned=False, separator=";") == ["epoch;b", "1;1.0000"]


def test_fine_csv_logger_keeps_names_as_text():
    logs = {'=1+1,"x"': 123456789012345.0, "a\nb": 1.0}
    log_epochs(logs)
    header, _, *cells = csv.reader(log_epochs(logs, first=1, append=True))
    assert [name.strip() for name in header] == ["epoch", '\'=1+1,"x"', "a\\nb"]
    assert [len(row) for row in cells] == [3, 3]


@pytest.mark.parametrize("ours", [False, True])
def test_fine_csv_logger_with_validation_every_second_epoch(ours):
    logger, model, validation = (
        FineCSVLogger("log.csv", aligned=False),
        make_model(),
        make_data(examples=8),
    )
    if ours:
        fit(model, validation=validation, max_epochs=4, eval_every="2epochs", callbacks=[logger])
    else:
        model.fit(
            make_data(),
            epochs=4,
            validation_data=validation,
            validation_freq=2,
            callbacks=[logger],
            verbose=0,
        )
    assert [cell != "NA" for cell in column("log.csv", "val_loss", str)] == [
        False,
        True,
        False,
        True,
    ]
    assert len(logger.history["loss"]) == 4


def test_a_loop_that_only_finds_the_end_of_a_pass_ends_no_batch():
    seen = []
    watcher = callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(batch))
    data = unknown_length(make_data())
    fit(make_model(), data, steps_per_loop=10, max_steps=30, callbacks=[watcher])
    assert seen == [*range(EPOCH), *range(10)]
