"""The Keras models of the stored runs, for either back end."""

import keras
import numpy as np

from tests.compatibility.folders import Y


def dense(units, seed, activation=None):
    initializer = keras.initializers.GlorotUniform(seed)
    return keras.layers.Dense(units, activation, kernel_initializer=initializer)


def network(**adam):
    keras.utils.set_random_seed(0)
    layers = [dense(5, 1, "tanh"), keras.layers.Dropout(0.25, seed=2), dense(1, 3)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.Adam(0.02, **adam), "mse", metrics=["mae"])
    return model


def frozen_table():
    """A model with just enough frozen weights for a part of their own, and its data."""
    keras.utils.set_random_seed(0)
    table = keras.layers.Embedding(1 << 16, 4, trainable=False)
    model = keras.Sequential([keras.Input((), dtype="int32"), table, dense(1, 1)])
    table.set_weights([np.resize(np.arange(7.0) / 7, (1 << 16, 4))])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    return model, (np.arange(44, dtype="int32"), Y)


def weights(model, name="weights"):
    return {name: np.concatenate([array.ravel() for array in model.get_weights()])}


def best_weights():
    return weights(keras.saving.load_model("run/best/model.keras"), "best")
