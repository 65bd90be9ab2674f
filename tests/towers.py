"""A model with two towers of one shape, written in many ways. For either back end."""

import keras
import numpy as np
import pytest

import budget
import tpu
from tests.simulation import contents

X = {name: np.sin(np.arange(64.0) ** n).reshape(16, 4) for n, name in enumerate("ab", 2)}
Y = 3 * X["a"][:, :1] - 2 * X["b"][:, 1:2]


def tower(key, is_named):
    kernel = keras.initializers.Constant(ord(key) - 97.5)
    return keras.layers.Dense(
        1, "tanh", kernel_initializer=kernel, name=key * 2 if is_named else None
    )


def functional(order, is_named):
    inputs = {key: keras.Input((4,), name=key) for key in X}
    outputs = [tower(key, is_named)(inputs[key]) for key in order]
    return keras.Model(inputs, keras.layers.Add()(outputs))


class Attributes(keras.Model):
    def __init__(self, order, is_named):
        super().__init__()
        self.names = {key: f"{key}_of_{order}" for key in order}
        for key, name in self.names.items():
            setattr(self, name, tower(key, is_named))

    def call(self, x):
        return getattr(self, self.names["a"])(x["a"]) - getattr(self, self.names["b"])(x["b"])


def job(make, order, is_named, last, beta=0.9, folder="run"):
    keras.utils.set_random_seed(0)
    model = make(order, is_named)
    model(X)
    model.compile(keras.optimizers.Adam(0.1, beta_1=beta), "mse")
    options = {"batch_size": 8, "loop_form": "graph", "export": "none", "model_dir": folder}
    return tpu.fit(model, (X, Y), max_steps=last, **options), np.asarray(model(X))


def assert_right_or_refused(make, is_named, beta, is_refused):
    """The second job has its towers in the other order, and perhaps another setting too."""
    job(make, "ab", is_named, 4, folder="same")
    _, expected = job(make, "ab", is_named, 8, beta, folder="same")
    job(make, "ab", is_named, 4)
    before = contents()
    if is_refused:
        with pytest.raises(budget.UsageError, match="not certain which stored values belong"):
            job(make, "ba", is_named, 8, beta)
        assert contents() == before
    else:
        np.testing.assert_allclose(job(make, "ba", is_named, 8, beta)[1], expected, atol=1e-6)


def assert_branches_of_one_input_are_not_swapped():
    """Only their activations tell them apart, and the loss changes in the same job."""

    def job(order, loss, last):
        keras.utils.set_random_seed(0)
        given = keras.Input((4,))
        branches = [keras.layers.Dense(3, one)(given) for one in ("relu", "tanh")][::order]
        model = keras.Model(given, keras.layers.Dense(1)(keras.layers.Add()(branches)))
        model.compile("sgd", loss)
        tpu.fit(
            model, (X["a"], Y), max_steps=last, loop_form="graph", export="none", model_dir="run"
        )

    job(1, "mse", 2)
    with pytest.raises(budget.UsageError, match="not certain"):
        job(-1, "mae", 3)
    job(1, "mae", 3)
