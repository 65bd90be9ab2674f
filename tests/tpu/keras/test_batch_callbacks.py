"""Batch methods are called at `model.fit`'s steps, and cut loops nowhere else."""

import itertools
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import budget
from budget.progress import Progress
from tests.simulation import column
from tests.tpu.helpers import EPOCH, X, Y, fit, make_data, make_model, weights
from tpu.keras.batch_methods import Ends, cadence_of

QUICK = {"loop_form": "graph", "steps_per_loop": 50}


class Diary(callbacks.Callback):
    """Notes each call, and lets the loss steer the rate, so that a wrong call moves the weights."""

    def __init__(self):
        super().__init__()
        self.calls, self.numbers = [], []

    def note(self, method, index, logs):
        self.calls.append((method, index, {name: np.shape(one) for name, one in logs.items()}))
        self.numbers += [number for one in logs.values() for number in np.ravel(one)]

    def on_train_batch_begin(self, batch, logs):
        self.note("begin", batch, logs)

    def on_batch_end(self, batch, logs):
        self.note("end", batch, logs)
        self.model.optimizer.learning_rate = logs["loss"] / 20

    def on_test_batch_begin(self, batch, logs):
        self.note("test begin", batch, logs)

    def on_test_batch_end(self, batch, logs):
        self.note("test end", batch, logs)

    def on_epoch_end(self, epoch, logs):
        self.note("epoch", epoch, logs)


def scalars(folder):
    events = itertools.chain.from_iterable(
        tf.compat.v1.train.summary_iterator(str(path)) for path in Path(folder).glob("*/events*")
    )
    return {
        (value.tag, event.step, round(float(tf.make_ndarray(value.tensor)), 4))
        for event in events
        for value in event.summary.value
        if value.tag == "batch_loss"
    }


@pytest.mark.parametrize("size", [1, 3])
def test_calls_logs_and_weights_are_model_fits_also_over_a_stop(size, caplog):
    data = tf.data.Dataset.from_tensor_slices((X[:60], np.eye(2)[Y[:60]])).batch(8)
    diaries = {"theirs": Diary(), "ours": Diary()}

    def parts(side):
        model = make_model()
        f1 = keras.metrics.F1Score(name="f1")
        model.compile("sgd", "mse", metrics=[f1], steps_per_execution=size)
        name = side + "/{epoch}-{batch}.weights.h5"
        saver = callbacks.ModelCheckpoint(name, save_weights_only=True, save_freq=5)
        return model, [diaries[side], saver]

    theirs, given = parts("theirs")
    theirs.fit(data, validation_data=data, epochs=2, verbose=0, shuffle=False, callbacks=given)
    for steps in (10, 16):
        ours, given = parts("ours")
        result = fit(ours, data, data, max_steps=steps, callbacks=given, **QUICK)

    assert diaries["ours"].calls == diaries["theirs"].calls
    np.testing.assert_allclose(diaries["ours"].numbers, diaries["theirs"].numbers, atol=1e-5)
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=1e-6)
    saved = [{path.name for path in Path(side).glob("*.h5")} for side in diaries]
    assert saved[0] == saved[1] and len(saved[0]) == 3
    assert result.metrics["val_f1"] == pytest.approx(np.mean(diaries["ours"].numbers[-3:-1]))
    assert ("Hook 'Diary.on_train_batch_end'" if size == 1 else "Diary has a batch") in caplog.text


class Mailbox:
    """Takes the place of `requests`."""

    def __init__(self):
        self.posts = []

    def post(self, url, data, headers):
        self.posts.append(json.loads(data["data"]))


def test_stock_callbacks_cut_loops_only_where_they_act(monkeypatch, caplog):
    def parts(side):
        monkeypatch.setattr(f"{callbacks.RemoteMonitor.__module__}.requests", box := Mailbox())
        return box.posts, [
            callbacks.TensorBoard(side, update_freq=15, write_graph=False),
            callbacks.TerminateOnNaN(),
            callbacks.ProgbarLogger(),
            callbacks.RemoteMonitor(),
            callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: None),
        ]

    expected, given = parts("theirs")
    make_model().fit(make_data(), epochs=2, verbose=0, shuffle=False, callbacks=given)
    posts, given = parts("ours")
    fit(make_model(), max_epochs=2, callbacks=given, **QUICK)
    assert posts == [pytest.approx(post, abs=1e-5) for post in expected] != []
    assert column("run/loops.csv", "step") == [14, 15, EPOCH, 29, 30, 2 * EPOCH]
    assert "WARNING" not in caplog.text
    assert scalars("ours") == scalars("theirs") != set()


def test_each_callback_that_keras_ships_has_a_test():
    tested = {
        "test_batch_callbacks": "LambdaCallback ProgbarLogger RemoteMonitor TensorBoard",
        "test_callbacks": "CSVLogger EarlyStopping History LearningRateScheduler ModelCheckpoint "
        "ReduceLROnPlateau SwapEMAWeights TerminateOnNaN",
        "test_monitors": "BackupAndRestore",
        "test_trackers": "OrbaxCheckpoint",
    }
    shipped = {name for name, one in vars(callbacks).items() if isinstance(one, type)}
    assert shipped - {"Callback", "CallbackList"} <= set(" ".join(tested.values()).split())


def test_a_trigger_picks_the_steps_and_endless_data_is_one_long_epoch(caplog):
    def watcher(seen, **attributes):
        return callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: seen.update({batch: logs["loss"]}), **attributes
        )

    expected, seen, data = {}, {}, make_data().repeat()
    make_model().fit(
        data, steps_per_epoch=30, verbose=0, shuffle=False, callbacks=[watcher(expected)]
    )
    given = watcher(seen, trigger=budget.SeveralIteration(12))
    fit(make_model(), data, max_steps=30, steps_per_loop=7, loop_form="graph", callbacks=[given])
    assert seen == pytest.approx({batch: expected[batch] for batch in (11, 23)}, abs=1e-5)
    assert column("run/loops.csv", "steps") == [7, 5, 7, 5, 6]
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("size", "log_freq", "cuts"),
    [(1, 4, [1, 5, 9, 11, 15, 19]), (3, 4, [9, 19]), (2, 4, []), (1, None, False)],
)
def test_wandb_is_known_by_name_and_counts_batches_within_the_epoch(size, log_freq, cuts):
    members = {"__module__": "wandb.keras", "log_freq": log_freq, "on_batch_end": lambda *_: None}
    cadence = cadence_of(type("WandbMetricsLogger", (callbacks.Callback,), members)(), size)
    found = cadence.acts and {Ends(cadence).next_step(Progress(step, 10)) for step in range(19)}
    assert (found and sorted(found - {None})) == cuts


def test_a_subclass_with_a_batch_method_of_its_own_gets_every_call():
    class Quiet(callbacks.TerminateOnNaN):
        pass

    class Busy(callbacks.TerminateOnNaN):
        def on_train_batch_begin(self, batch, logs): ...

    assert not cadence_of(Quiet(), 1).acts
    assert Ends(cadence_of(Busy(), 1)).next_step(Progress(3, 10)) == 4
