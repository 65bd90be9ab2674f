"""A `JaxModel` in processes that cannot import Keras or TensorFlow."""

from pathlib import Path

import numpy as np
import pytest

from tests.processes import run
from tests.simulation import summary

PROGRAM = """
import sys
import jax, jax.numpy as jnp, numpy as np
import tpu

def loss(weights, batch):
    return jnp.mean((batch[0] @ weights - batch[1]) ** 2)

def train_step(weights, batch):
    value, gradient = jax.value_and_grad(loss)(weights, batch)
    return weights - 0.05 * gradient, {"loss": value}

def make_task():
    x = np.random.default_rng(0).normal(size=(100, 4))
    model = tpu.JaxModel(jnp.zeros(4), train_step, lambda *given: {"loss": loss(*given)})
    return tpu.Task(model, (x, x.sum(axis=1)), [(x, x.sum(axis=1))])

if sys.argv[1:]:
    from absl import app
    tpu.define_flags()
    app.run(lambda argv: tpu.train_from_flags(make_task, argv))
tpu.connect(seed=0)
for folder, steps in [("run", 7), ("run", 40), ("unbroken", 40)]:
    task = make_task()
    options = {"model_dir": folder, "max_steps": steps, "loop_form": "xla"}
    tpu.fit(task.model, task.train, task.validation, **options)
"""


@pytest.fixture(autouse=True)
def neither_can_be_imported(monkeypatch):
    monkeypatch.delenv("KERAS_BACKEND")
    for name in ("keras", "tensorflow"):
        Path(f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}')")


def exported(folder):
    return np.load(f"{folder}/state.npz")[""].tolist()


def test_a_script_and_a_binary_train_evaluate_resume_and_export_the_same_run():
    status, log = run("-c", PROGRAM)
    assert status == 0, log
    assert summary()["exact"] and summary()["metrics"]["val_loss"] < 0.1
    for steps in (9, 40):
        flags = ["--model_dir=binary", f"--max_steps={steps}", "--loop_form=xla"]
        status, log = run("-c", PROGRAM, *flags)
        assert status == 0, log
    assert exported("run") == exported("unbroken") == exported("binary")
