"""Callbacks that need other packages, against `model.fit`. `make test-trackers` runs them."""

from pathlib import Path

import keras
import pytest

from tests.simulation import column
from tests.tpu.helpers import fit, make_data, make_model

QUICK = {"loop_form": "graph", "steps_per_loop": 50, "max_epochs": 2}


@pytest.mark.parametrize(
    ("accumulated", "cuts"), [(None, [15, 20, 30, 40]), (2, [1, 20, 30, 31, 40])]
)
def test_mlflow_logs_the_same_steps_and_values(accumulated, cuts, monkeypatch):
    for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.setenv(name, "true")
    mlflow = pytest.importorskip("mlflow")
    tracker = pytest.importorskip("mlflow.keras.callback").MlflowCallback
    mlflow.set_tracking_uri(Path("mlruns").resolve().as_uri())
    mlflow.set_experiment("both")

    def logged(train):
        model = make_model(
            optimizer=lambda: keras.optimizers.SGD(gradient_accumulation_steps=accumulated)
        )
        with mlflow.start_run() as run:
            train(model, callbacks=[tracker(log_every_epoch=False, log_every_n_steps=15)])
            mlflow.flush_async_logging()
        history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
        return sorted((metric.step, round(metric.value, 5)) for metric in history)

    theirs = logged(lambda model, **given: model.fit(make_data(), epochs=2, verbose=0, **given))
    assert logged(lambda model, **given: fit(model, **QUICK, **given)) == theirs != []
    assert column("run/loops.csv", "step") == cuts


def test_orbax_saves_the_same_steps():
    pytest.importorskip("orbax.checkpoint")

    def saver(folder):
        options = {"save_freq": 15, "max_to_keep": 9, "save_on_background": False}
        return [keras.callbacks.OrbaxCheckpoint(str(Path(folder).resolve()), **options)]

    make_model().fit(make_data(), epochs=2, verbose=0, callbacks=saver("theirs"))
    fit(make_model(), callbacks=saver("ours"), **QUICK)
    saved = [sorted(path.name for path in Path(side).iterdir()) for side in ("ours", "theirs")]
    assert saved[0] == saved[1] == ["15", "30"]
    assert column("run/loops.csv", "step") == [15, 20, 30, 40]
