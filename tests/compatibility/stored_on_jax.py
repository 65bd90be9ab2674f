"""The stored runs on JAX, and the code that made them. It needs no TensorFlow. See `folders`."""

import sys

import jax
import jax.numpy as jnp
import keras
import numpy as np

import tpu
from tests.compatibility.folders import Run, X, Y, write
from tests.compatibility.models import best_weights, frozen_table, network, weights


def fit(model, train=(X, Y), **options):
    options = {"batch_size": 8, **options} if isinstance(train, tuple) else options
    return tpu.fit(model, train, model_dir="run", steps_per_loop=5, loop_form="fused", **options)


def on_keras(hooks=()):
    result = fit(model := network(), max_epochs=5, hooks=hooks)
    return result, weights(model)


def keep_best(hooks=()):
    options = {"validation": (X, -Y), "keep_best": "val_loss", "patience": 4, "max_epochs": 20}
    result = fit(model := network(), checkpoint_every="1epoch", hooks=hooks, **options)
    return result, {**weights(model), **best_weights()}


def frozen(hooks=()):
    model, data = frozen_table()
    result = fit(model, data, max_steps=20, checkpoint_every="10steps", hooks=hooks)
    return result, weights(model)


class Loader:
    """It can only be replayed."""

    def __iter__(self):
        return ((X[at : at + 4], Y[at : at + 4]) for at in range(0, 44, 4))


def jax_model(hooks=(), train=(X, Y), **options):
    def loss_of(params, x, y):
        return jnp.mean((jnp.tanh(x @ params["hidden"]) @ params["head"] - y) ** 2)

    def train_step(state, batch):
        params, velocity, key = state
        key, noise = jax.random.split(key)
        x = batch[0] + 0.1 * jax.random.normal(noise, batch[0].shape)
        loss, slope = jax.value_and_grad(loss_of)(params, x, batch[1])
        velocity = jax.tree.map(lambda old, new: 0.9 * old - 0.05 * new, velocity, slope)
        return (jax.tree.map(jnp.add, params, velocity), velocity, key), {"loss": loss}

    keras.utils.set_random_seed(0)
    params = {"hidden": X[:4, :3], "head": X[4:7, :1]}
    state = params, jax.tree.map(np.zeros_like, params), jax.random.key(1)
    model = tpu.JaxModel(state, train_step, lambda now, batch: {"loss": loss_of(now[0], *batch)})
    result = fit(model, train, max_steps=30, hooks=hooks, **options)
    return result, {name: np.asarray(array) for name, array in model.state[0].items()}


def replayed(hooks=()):
    return jax_model(hooks, Loader())


def evaluated(hooks=()):
    return jax_model(hooks, validation=(X, Y))


UNFINISHED = {
    "format_2/jax_keras": Run(on_keras, terminated_at=14),
    "format_2/jax_keep_best": Run(keep_best, killed_at=20),
    "format_2/jax_frozen": Run(frozen, killed_at=15),
    "format_2/jax_model": Run(jax_model, terminated_at=14),
    "format_2/jax_replayed": Run(replayed, terminated_at=14),
}
RUNS = {**UNFINISHED, "format_2/jax_finished": Run(evaluated)}

if __name__ == "__main__":
    write(RUNS, sys.argv[1:])
