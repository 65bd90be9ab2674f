"""An Optuna search on the handwritten digits, all of which is over by one deadline.

pip install optuna
python examples/optuna_search.py runs/search "$(date -Iseconds -d '2 minutes')" 10

The last argument is each trial's time in seconds. `step-budget-report runs/search/*` compares them.
"""

import sys
import time
from datetime import datetime, timedelta

import keras
import optuna

import budget
import tpu
from tpu.tasks import digits

EXIT_SECS = 3  # For the last lines, and for Python's own exit.
TRAIN, VALIDATION = digits.load()


def make_model(trial):
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(trial.suggest_int("units", 32, 512, log=True), activation="relu"),
            keras.layers.Dropout(trial.suggest_float("dropout", 0, 0.6)),
            keras.layers.Dense(10),
        ]
    )
    optimizer = keras.optimizers.SGD(trial.suggest_float("rate", 1e-3, 10, log=True), momentum=0.9)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"])
    return model


def search(study, folder, deadline, trial_secs):
    deadline -= timedelta(seconds=EXIT_SECS)

    def objective(trial):
        result = tpu.fit(
            make_model(trial),
            TRAIN,
            VALIDATION,
            model_dir=f"{folder}/{trial.number}",
            time_budget=trial_secs,
            deadline=deadline,
            anneal=True,  # The rate reaches zero as the trial's time ends, however fast its model.
            loop_form="graph",  # A trial this short has no time to compile other forms.
            verbose=False,
        )
        return result.metrics.get("val_loss")  # Optuna counts None as a failed trial.

    # Only trials of equal time can be compared, so none begins that the deadline would cut short.
    while time.time() + trial_secs < deadline.timestamp():
        study.optimize(objective, n_trials=1, catch=budget.DivergedError)


if __name__ == "__main__":
    folder, deadline, trial_secs = sys.argv[1:]
    study = optuna.create_study(direction="minimize")
    search(study, folder, datetime.fromisoformat(deadline), float(trial_secs))
    if not study.best_trials:
        sys.exit("No trial gave a model. Allow more time.")
    print(f"Best: {folder}/{study.best_trial.number}/model.keras, with {study.best_params}")
