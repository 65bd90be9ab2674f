"""Callbacks that act on scores, add scores, or change what the traced step is bound to."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import budget
from tests.simulation import column, rows
from tests.tpu.helpers import X, fit
from tpu.keras import monitors

QUICK = {"loop_form": "graph", "steps_per_loop": 50}


def line(rate=0.01):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model


def slope(factor):
    """Ten batches. Training on one slope makes the opposite one ever worse."""
    return tf.data.Dataset.from_tensor_slices((X[:80], factor * X[:80, :1])).batch(8)


def test_early_stopping_ends_a_run_for_good_and_the_result_is_of_the_best_weights(caplog):
    def job(patience):
        stopping = callbacks.EarlyStopping(patience=patience, restore_best_weights=True)
        return fit(line(), slope(5), slope(-5), max_epochs=9, callbacks=[stopping], **QUICK)

    first, again = job(2), job(2)
    assert (first.step, again.step, again.stop_reason) == (30, 30, "requested")
    assert "Nothing to do" in caplog.text
    best = column("run/evals.csv", "val_loss", float)[0]
    exported = keras.saving.load_model("run/model.keras")(X[:80])
    assert first.metrics["val_loss"] == pytest.approx(best)
    assert np.mean((exported + 5 * X[:80, :1]) ** 2) == pytest.approx(best, rel=1e-5)
    assert job(3).step == 40


def test_monitors_act_only_on_a_score_of_the_present_weights(caplog):
    def saver(name, **options):
        path = name + "{epoch}.weights.h5"
        return callbacks.ModelCheckpoint(
            path, save_best_only=True, save_weights_only=True, **options
        )

    # Evaluations come at steps 15 and 30: none in epoch 1, a stale one in 2, a fresh one in 3.
    stopping = callbacks.EarlyStopping(patience=9)
    given = [saver("epoch"), saver("steps", save_freq=4), stopping]
    with pytest.warns(UserWarning, match="not available"):
        fit(
            line(),
            slope(5),
            slope(-5),
            max_epochs=3,
            eval_every="15steps",
            callbacks=given,
            **QUICK,
        )
    assert [path.name for path in Path().glob("*.h5")] == ["epoch3.weights.h5"]
    assert stopping.best_epoch == 2
    before_step_1 = caplog.text.partition("step=")[0]
    assert before_step_1.count("keep_best='val_loss'") == 3


def test_evaluations_by_time_are_a_caveat_unless_each_epoch_has_one_too():
    plateau = callbacks.ReduceLROnPlateau()
    both = budget.EverySeconds(600) | budget.EveryEpoch()
    assert not list(monitors.caveats_about([plateau], [both]))
    assert not list(monitors.warnings_about([plateau], [budget.SeveralIteration(20)], 10))
    result = fit(
        line(), slope(5), slope(5), max_steps=1, eval_every="9h", callbacks=[plateau], **QUICK
    )
    assert not result.exact and "ReduceLROnPlateau acts only if" in result.changes[0]


def test_what_callbacks_add_reaches_the_logs_the_result_and_keep_best():
    class Steps(callbacks.Callback):
        joins_closing_evaluation = True

        def on_epoch_end(self, epoch, logs):
            logs.update(val_steps=int(self.model.optimizer.iterations), note="text")

    adder = callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: logs.update(batch=batch),
        on_test_end=lambda logs: logs.update(scheduled=1),
        trigger=budget.SeveralIteration(10),
    )
    given = [Steps(), adder, callbacks.LearningRateScheduler(lambda _, rate: rate)]
    options = {"max_steps": 25, "keep_best": "val_steps:max", **QUICK}
    result = fit(line(), slope(5), slope(5), callbacks=given, **options)
    assert column("run/evals.csv", "val_steps", float) == [10, 20, 25]
    assert (result.metrics["val_steps"], result.best["step"]) == (25, 25)
    assert (result.metrics["batch"], float(rows("run/evals.csv")[0]["val_scheduled"])) == (9, 1)
    assert not {"val_scheduled", "learning_rate", "note"} & result.metrics.keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.compile("adam", "mse"), "compiled the model again.*budget.Stage"),
        (lambda model: setattr(model.layers[0], "trainable", False), "trainable.*budget.Stage"),
        (lambda model: setattr(model.optimizer, "learning_rate", 0.1), "has a schedule"),
    ],
)
def test_a_change_that_cannot_work_gets_our_message(change, message):
    model = line(keras.optimizers.schedules.CosineDecay(0.01, 100))
    changer = callbacks.LambdaCallback(on_epoch_end=lambda *_: change(model))
    with pytest.raises(budget.UsageError, match=f"LambdaCallback.on_epoch_end .*{message}"):
        fit(model, slope(5), max_epochs=2, callbacks=[changer], **QUICK)


def test_backup_and_restore_is_refused():
    with pytest.raises(budget.UsageError, match="Leave out BackupAndRestore"):
        fit(line(), slope(5), max_steps=1, callbacks=[callbacks.BackupAndRestore("backup")])
