"""What a resume compares, and whose learning rate it takes."""

import json
import shutil
import zlib
from pathlib import Path

import keras
import numpy as np
import pytest
from keras.callbacks import LearningRateScheduler
from keras.layers import Dense
from keras.optimizers import SGD, Adam, AdamW
from keras.optimizers.schedules import CosineDecay

import budget
import tpu
from tests.simulation import At, column
from tests.tpu.helpers import fit, make_data, make_model
from tpu.keras.settings import Settings


def values(
    seed=0,
    policy="float32",
    frozen=False,
    optimizer="adam",
    loss="mse",
    own=0.1,
    callbacks=(),
    stages=(),
    **options,
):
    keras.utils.set_random_seed(seed)
    keras.mixed_precision.set_global_policy(policy)
    layers = [keras.layers.Dense(2), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((6,)), *layers])
    model.layers[0].trainable = not frozen
    model.own = {"critic": SGD(own)}
    model.compile(optimizer, loss, **options)
    return Settings(tpu.Task(model, None, callbacks=callbacks, stages=stages)).values


def scaled_by(factor):
    return lambda y, predicted: factor * (y - predicted)


def two_stages(last=5, **options):
    return [budget.Stage(steps=5), budget.Stage(steps=last, **options)]


OPPOSITES = (lambda epoch, rate: rate * 0.5, lambda epoch, rate: rate / 0.5)
STAGE_2 = ["stage 2", "stage 2 learning_rate"]


def plateau(**options):
    return [keras.callbacks.ReduceLROnPlateau(**options)]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({}, {"seed": 1}, {"seed": 1}),
        ({}, {"policy": "mixed_bfloat16"}, {"precision": "mixed_bfloat16"}),
        ({}, {"jit_compile": True}, {"jit_compile": True}),
        ({}, {"optimizer": "adamax"}, {"optimizer": "Adamax()"}),
        ({}, {"optimizer": Adam(beta_1=0.8)}, {"optimizer": "Adam(beta_1=0.8)"}),
        ({}, {"optimizer": Adam(1e-5)}, {"learning_rate": 1e-5}),
        ({}, {"own": 0.2}, {"own.critic.learning_rate": 0.2}),
        ({}, {"loss": keras.losses.Huber(2.0)}, {"loss": "Huber(delta=2.0)"}),
        ({}, {"loss_weights": [0.5]}, {"loss": "mse, loss_weights=[0.5]"}),
        ({}, {"callbacks": plateau(factor=0.5)}, {"callbacks": "ReduceLROnPlateau(factor=0.5)"}),
        ({}, {"frozen": True}, ["frozen layers", "trainable weights"]),
        ({"loss": scaled_by(1)}, {"loss": lambda y, p: y - p}, {}),
        (*({"callbacks": [LearningRateScheduler(scaled_by(n))]} for n in (1, 2)), ["callbacks"]),
        (*({"callbacks": [LearningRateScheduler(one)]} for one in OPPOSITES), ["callbacks"]),
        (*({"optimizer": SGD(CosineDecay(0.1, n))} for n in (5, 6)), ["learning_rate"]),
        ({"stages": two_stages()}, {"stages": two_stages(optimizer="sgd")}, STAGE_2),
        ({"stages": two_stages()}, {"stages": two_stages(last=6)}, {}),
        ({}, {"optimizer": Adam(), "metrics": ["mae"], "stages": [budget.Stage(steps=3)]}, {}),
        ({}, {"callbacks": [keras.callbacks.CSVLogger("log.csv")]}, {}),
    ],
)
def test_a_change_in_the_code_changes_its_own_value_alone(old, new, expected):
    before, after = values(**old), values(**new)
    changed = {name: value for name, value in after.items() if value != before.get(name, value)}
    assert (changed if isinstance(expected, dict) else list(changed)) == expected


def elaborate():
    class Own(keras.Loss):
        def __init__(self, table, marker):
            super().__init__()
            self.table, self.marker = table, marker

    optimizer = AdamW(tpu.BudgetSchedule(0.1))
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta", "scale"])
    heads = [keras.layers.Dense(1).name for _ in range(2)]
    losses = [Own(np.arange(20), object()), lambda y, _: y in {"a", "b", "c", "d"}]
    return values(
        policy="mixed_float16",
        optimizer=optimizer,
        loss=dict(zip(heads, losses, strict=True)),
        callbacks=[keras.callbacks.LearningRateScheduler(scaled_by(0.5))],
        stages=two_stages(optimizer=SGD(CosineDecay(0.1, 5)), setup=lambda engine: None),
    )


def test_the_words_are_those_that_checkpoints_hold_whatever_the_process():
    elaborate()  # From here on, Keras gives other numbers to its names.
    found = {name: one for name, one in elaborate().items() if not name.endswith("version")}
    # Each version of Python has bytecode of its own.
    codes = (zlib.crc32(one.__code__.co_code) for one in (scaled_by(0.5), lambda engine: None))
    schedule, setup = (f"a function of your own ({crc:08x})" for crc in codes)
    assert found == {
        "seed": 0,
        "loss": "{dense#1: a function of your own, "
        "dense: Own(marker=object(), table=20 items #b703573f)}",
        "precision": "mixed_float16",
        "jit_compile": False,
        "frozen layers": "none",
        "trainable weights": "all",
        "optimizer": "LossScaleOptimizer(inner_optimizer="
        "AdamW(exclude_from_weight_decay=[beta, bias, gamma, scale]))",
        "learning_rate": "BudgetSchedule(peak=0.1)",
        "own.critic": "SGD()",
        "own.critic.learning_rate": 0.1,
        "callbacks": f"LearningRateScheduler(schedule={schedule} with [0.5])",
        "stages": 2,
        "stage 1": "Stage()",
        "stage 1 learning_rate": "not set",
        "stage 2": f"Stage(optimizer=SGD(), setup={setup} with [])",
        "stage 2 learning_rate": "CosineDecay(decay_steps=5, initial_learning_rate=0.1)",
    }


def job(model, last, **options):
    fit(model, make_data(examples=16), max_steps=last, loop_form="graph", **options)
    return pytest.approx(column("run/loops.csv", "learning_rate", float)[-1])


def halve_at(step):
    def halve(engine):
        optimizer = engine.runner.model.optimizer
        optimizer.learning_rate = optimizer.learning_rate / 2

    return [At(step, halve)]


def test_what_a_job_did_to_a_model_object_is_no_change_and_what_the_code_did_is():
    model = make_model()
    stages = [
        budget.Stage(steps=1),
        budget.Stage(optimizer=SGD(0.5), setup=lambda _: setattr(model.layers[0], "trainable", 0)),
    ]
    options = {"stages": stages, "callbacks": plateau(monitor="loss")}
    before = Settings(tpu.Task(model, None, **options)).values
    assert job(model, 4, hooks=halve_at(2), **options) == 0.25
    assert Settings(tpu.Task(model, None, **options)).values == before
    model.optimizer.learning_rate = 0.125
    assert job(model, 5, **options) == 0.125


def test_a_resume_with_another_train_step_is_not_exact():
    def model(scale):
        class Scaled(keras.Sequential):
            def train_step(self, batch):
                return super().train_step((batch[0] * scale, batch[1]))

        if scale is None:
            del Scaled.train_step
        made = Scaled([keras.Input((6,)), Dense(1)])
        made.compile("sgd", "mse")
        return made

    def job(scale, last, folder="run"):
        return fit(model(scale), max_steps=last, model_dir=folder, loop_form="graph")

    assert job(1, 1).exact and job(1, 2).exact
    shutil.copytree("run", "copy")
    for result in (job(2, 3), job(None, 3, "copy")):
        assert result.exact is False and "The train step has changed" in result.changes[0]


def test_a_changed_rate_wins_and_an_unchanged_one_keeps_what_was_made_of_it():
    def model(rate, own=0.5):
        made = make_model(optimizer=SGD(rate))
        made.own = {"critic": SGD(own)}
        return made

    assert job(model(0.1), 2, hooks=halve_at(1)) == 0.05
    assert job(changed := model(0.1, own=0.25), 3) == 0.05
    assert changed.own["critic"].learning_rate.numpy() == 0.25
    assert job(model(1e-5), 4) == 1e-5
    assert job(model(CosineDecay(0.5, 10**6)), 5) == 0.5
    assert job(model(0.2), 6) == 0.2


def test_only_the_rate_that_holds_in_the_current_stage_wins():
    def staged(last, first_rate, second_rate, **options):
        stages = [budget.Stage(steps=1), budget.Stage(steps=9, learning_rate=second_rate)]
        return job(make_model(optimizer=SGD(first_rate)), last, stages=stages, **options)

    assert staged(3, 0.1, 0.2, hooks=halve_at(2)) == 0.1
    assert staged(4, 0.3, 0.2) == 0.1
    assert staged(5, 0.3, 0.4) == 0.4


@pytest.mark.parametrize(
    ("hooks", "rate", "words"),
    [([], 0.2, "was 0.1, and is now 0.2"), ([budget.Hook()], 0.1, "stays at the checkpoint's 0.1")],
)
def test_without_a_record_the_code_wins_if_nothing_else_sets_rates(hooks, rate, words, caplog):
    job(make_model(optimizer=SGD(0.1)), 1)
    [path] = Path("run").glob("checkpoints/*/runner.json")
    notes = json.loads(path.read_text())
    del notes["settings"], notes["variable_keys"], notes["traits"]
    path.write_text(json.dumps(notes))
    path.with_name(".checksums.json").unlink()
    assert job(make_model(optimizer=SGD(0.2)), 2, hooks=hooks) == rate
    assert words in caplog.text
