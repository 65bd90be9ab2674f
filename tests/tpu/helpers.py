"""Small models and data for the tests."""

import contextlib
import functools

import keras
import numpy as np
import tensorflow as tf

import budget
import tpu
from budget.timing.clock import Clock
from tpu.backends.tensorflow.backend import TensorFlowBackend
from tpu.options import FitOptions
from tpu.runner import TaskRunner

X = np.random.default_rng(0).normal(size=(156, 6)).astype("float32")
Y = (X[:, 0] * X[:, 1] > 0).astype("int32")
EPOCH = 20  # Nineteen batches of 8, and one of 4.


@functools.cache
def mirrored():
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def scope(distributed):
    return mirrored().scope() if distributed else contextlib.nullcontext()


def make_model(dropout=0.0, optimizer="adam", units=8, **options):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((6,)), keras.layers.Dense(units, activation="tanh")]
    layers += [keras.layers.Dropout(dropout)] if dropout else []
    model = keras.Sequential([*layers, keras.layers.Dense(2, activation="softmax")])
    options.setdefault("metrics", ["accuracy"])
    optimizer = optimizer() if callable(optimizer) else optimizer
    model.compile(optimizer, "sparse_categorical_crossentropy", **options)
    return model


def make_data(shuffle=False, examples=None):
    dataset = tf.data.Dataset.from_tensor_slices((X[:examples], Y[:examples]))
    return (dataset.shuffle(200, seed=1) if shuffle else dataset).batch(8)


def unknown_length(dataset):
    return dataset.filter(lambda *_: True)


def fit(model, train=None, validation=None, **options):
    options.setdefault("model_dir", "run")
    return tpu.fit(model, make_data() if train is None else train, validation, **options)


def weights(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def assert_identical(one, other):
    np.testing.assert_array_equal(weights(one), weights(other))


class Tape(keras.Model):
    """Writes the first value and the size of each batch that it trains on into a variable."""

    def __init__(self, **options):
        super().__init__(**options)
        self.tape = self.add_weight((1200, 2), "zeros", trainable=False)
        self.count = self.add_weight((), "zeros", "int64", trainable=False)
        self.traces = 0
        self.built = True

    def train_step(self, batch):
        self.traces += 1
        first = tf.nest.flatten(batch)[0]
        row = [
            tf.cast(tf.reshape(first, [-1])[0], tf.float32),
            tf.cast(tf.shape(first)[0], tf.float32),
        ]
        self.tape.assign(tf.tensor_scatter_nd_update(self.tape.value, [[self.count.value]], [row]))
        self.count.assign_add(1)
        return {"loss": row[0]}

    @property
    def seen(self):
        return [tuple(row) for row in self.tape.numpy()[: int(self.count)].astype(int).tolist()]


def make_tape(**options):
    tape = Tape()
    tape.compile(**options)
    return tape


class Cuts(budget.Trigger):
    def __init__(self, steps):
        self.steps = sorted(steps)

    def fires(self, before, after):
        return after.step in self.steps

    def next_step(self, now):
        return next((step for step in self.steps if step > now.step), None)


def runner_for(task, form="graph", clock=None, **options):
    options, clock = FitOptions.from_keywords({"loop_form": form, **options}), clock or Clock()
    return TaskRunner(task, TensorFlowBackend(task, options, clock), options, clock)
