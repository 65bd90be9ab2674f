"""The runners that the contract is held against. Each imports its framework only when it runs."""

import dataclasses
import functools
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import budget

EPOCH = 19  # Steps, for the subjects that have epochs.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a job ended.

    Attributes:
        result: What the front door returned.
        steps: How many steps the run has taken, by the subject's own count.
        state: Every array that later steps would depend on, as bytes.
    """

    result: Any
    steps: int
    state: list[bytes]


@dataclasses.dataclass(frozen=True)
class Subject:
    """A runner, with a model and data of its own.

    Attributes:
        job: Builds everything afresh, as a new process would, runs one job, and returns its
            `Outcome`. It takes the keywords of `budget.Engine` and, if it can evaluate,
            `validate=True`.
        abilities: What it can do beside training. One that evaluates also has epochs.
    """

    name: str
    job: Callable[..., Outcome]
    abilities: tuple[str, ...] = ("resume", "interrupt", "evaluate")


def bits(arrays):
    return [np.asarray(array).tobytes() for array in arrays]


def keras_on_tensorflow(loop_form, distributed=False, arrays=False, *, validate=False, **options):
    pytest.importorskip("tensorflow")
    import keras

    import tpu
    from tests.tpu.helpers import X, Y, make_data, scope

    with scope(distributed):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((6,))
        # It draws in an evaluation too, which must then put the seed back.
        dropped = keras.layers.Dropout(0.2)(inputs, training=True)
        model = keras.Model(inputs, keras.layers.Dense(1)(dropped))
        model.compile("adam", "mse")
    # Whole batches alone: XLA would compile the step again for a short one.
    train = make_data(shuffle=True, examples=8 * EPOCH)
    validation = make_data(examples=16) if validate else None
    if arrays:
        train, options["batch_size"] = (X[: 8 * EPOCH], Y[: 8 * EPOCH]), 8
    result = tpu.fit(model, train, validation, loop_form=loop_form, **options)
    assert result.loop_form == loop_form
    state = bits(variable.numpy() for variable in [*model.variables, *model.optimizer.variables])
    return Outcome(result, int(model.optimizer.iterations.numpy()), state)


def on_jax(kind, loop_form, strategy="default", arrays=True, *, validate=False, **options):
    import tpu
    from tests.on_jax.helpers import X, Y, batches, leaves_of, make_model, make_plain, steps_of

    tpu.connect(strategy, seed=0)
    model = make_model(always_drops=True) if kind == "keras" else make_plain()
    train = (X[: 8 * EPOCH], Y[: 8 * EPOCH]) if arrays else batches(8 * EPOCH)
    options |= {"batch_size": 8} if arrays else {}
    result = tpu.fit(
        model, train, batches(16) if validate else None, loop_form=loop_form, **options
    )
    assert result.loop_form == loop_form
    return Outcome(result, steps_of(model), bits(leaves_of(model)))


class Regression(budget.Runner):
    """Least squares with momentum, on noisy batches."""

    steps_per_epoch = EPOCH
    has_validation = False
    data = np.random.default_rng(0).normal(size=(EPOCH, 8, 3))

    def __init__(self):
        self.weights, self.velocity = np.zeros(3), np.zeros(3)
        self.noise = np.random.default_rng(1)
        self.step, self.loss_sum, self.loss_count = 0, 0.0, 0
        self.interrupted = False

    def errors(self, x):
        return x @ self.weights - x.sum(axis=-1)

    def train(self, steps):
        first, self.interrupted = self.step, False
        while self.step < first + steps and not self.interrupted:
            x = self.data[self.step % EPOCH]
            errors = self.errors(x) + self.noise.normal(size=len(x))
            self.velocity = 0.9 * self.velocity + errors @ x
            self.weights = self.weights - 1e-3 * self.velocity
            self.loss_sum += np.mean(errors**2)
            self.step, self.loss_count = self.step + 1, self.loss_count + 1
        return budget.Loop(self.step - first, {"loss": self.loss_sum / max(1, self.loss_count)})

    def evaluate(self, first, count):
        return budget.Loop(EPOCH, {"loss": np.mean(self.errors(self.data) ** 2)}, exhausted=True)

    def reset_metrics(self):
        self.loss_sum, self.loss_count = 0.0, 0

    def interrupt(self):
        self.interrupted = True

    def save(self, folder):
        Path(folder, "state.pickle").write_bytes(pickle.dumps(vars(self)))

    def restore(self, folder):
        vars(self).update(pickle.loads(Path(folder, "state.pickle").read_bytes()))


def numpy_runner(*, validate=False, **options):
    runner = Regression()
    runner.has_validation = validate
    result = budget.Engine(runner, **options).run()
    return Outcome(result, runner.step, bits([runner.weights, runner.velocity]))


def third_backend(**options):
    from tests.numpy_backend import NumpyBackend

    result = (backend := NumpyBackend()).fit(loop_form="graph", **options)
    return Outcome(result, int(backend.values[3]), bits([backend.values[:4]]))


def jax_example(**options):
    pytest.importorskip("jax")
    from examples.jax_runner import LinearRunner

    runner = LinearRunner()
    result = budget.Engine(runner, **options).run()
    return Outcome(result, runner.step, bits([runner.weights]))


ON_JAX = [
    Subject(f"{kind}-jax-{name}", functools.partial(on_jax, kind, *setting))
    for kind in ("keras", "plain")
    for name, setting in {
        "xla": ("xla",),
        "fused": ("fused",),
        "streamed": ("fused", "default", False),
        "all-devices": ("fused", "mirrored"),
    }.items()
]
OTHERS = [
    *(
        Subject(f"tensorflow-{form}", functools.partial(keras_on_tensorflow, form))
        for form in ("graph", "xla", "fused", "unrolled")
    ),
    Subject("tensorflow-mirrored", functools.partial(keras_on_tensorflow, "graph", True)),
    Subject(
        "tensorflow-arrays",
        functools.partial(keras_on_tensorflow, "fused", arrays=True),
        abilities=("resume",),
    ),
    Subject("numpy", numpy_runner),
    Subject("third-backend", third_backend),
    Subject("jax-example", jax_example, abilities=("resume",)),
]
SUBJECTS = ON_JAX if os.environ.get("KERAS_BACKEND") == "jax" else OTHERS
