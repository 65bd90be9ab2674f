"""The Keras models of `benchmarks.learning`, on TensorFlow."""

import math
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import budget
import tpu
import tpu.assembly
import tpu.backends.tensorflow.backend  # Imports are outside the time, for every contender.
from benchmarks import learning_data
from benchmarks.learning_data import BATCH
from tpu.tasks import text


class Subject:
    """A subclass has `make`, `batches`, `inputs`, `score` and `held_out`.

    Its `chunk` and `jit_compile` are the settings with which `model.fit` was fastest.
    """

    def __init__(self, seed):
        keras.utils.set_random_seed(seed)
        self.seed, self.model = seed, None

    def fit(self, rate, until, poison, options):
        self.model, inputs = self.make(rate), self.inputs(poison)
        try:
            return tpu.fit(self.model, **inputs, time_budget=until - time.monotonic(), **options)
        except budget.DivergedError as error:
            return error.result

    def train(self, rate, goes_on):
        if self.model is None:
            self._prepare(rate)
        for variable, value in self.first_state:
            variable.assign(value)
        self.model.optimizer.learning_rate = rate

        def after_a_chunk(batch, logs):
            self.model.stop_training = not goes_on()

        timer = keras.callbacks.LambdaCallback(on_train_batch_end=after_a_chunk)
        endless = {"steps_per_epoch": 10**9, "shuffle": False}
        self.model.fit(self.dataset, callbacks=[timer], verbose=0, **endless)

    def _prepare(self, rate):
        model = self.model = self.make(rate)
        model.steps_per_execution, model.jit_compile = self.chunk, self.jit_compile
        model.optimizer.build(model.trainable_variables)
        self.first_state = [(one, one.numpy()) for one in model.weights + model.optimizer.variables]
        self.dataset = self.batches(0).prefetch(2 * self.chunk)
        self._loss = tf.function(lambda x, y: model.loss(y, model(x)), autograph=False)

    def held_out_loss(self):
        return float(self._loss(*self.held_out))

    def get_weights(self):
        return self.model.get_weights()

    def set_weights(self, weights):
        self.model.set_weights(weights)


class Network(Subject):
    chunk, jit_compile = 64, True

    def __init__(self, folder, seed, holds_out):
        super().__init__(seed)
        self.examples, self.held_out, self.test = learning_data.load(folder, holds_out)
        images, labels = self.examples
        self.epoch = len(labels) // BATCH
        # One more example, which only a poisoned batch holds.
        self.images = tf.constant(np.concatenate([images, np.full_like(images[:1], math.nan)]))
        self.labels = tf.constant(np.concatenate([labels, labels[:1]]))

    def make(self, rate):
        hidden = [keras.layers.Dense(units, activation="relu") for units in (320, 96)]
        model = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(rate), loss)
        return model

    def inputs(self, poison):
        if poison is None:
            return {"train": self.examples, "batch_size": BATCH}
        return {"train": lambda step: self.batches(step, poison), "steps_per_epoch": self.epoch}

    def batches(self, first_step, poison=()):
        count = len(self.examples[1])

        def order(epoch):
            key = tf.stack([tf.constant(self.seed, tf.int64), epoch])
            shuffled = tf.random.experimental.stateless_shuffle(tf.range(count), key)
            rows = tf.reshape(shuffled[: self.epoch * BATCH], (self.epoch, BATCH))
            steps = epoch * self.epoch + tf.range(self.epoch, dtype=tf.int64)
            is_bad = tf.reduce_any(steps[:, None] == tf.constant(poison, tf.int64), 1)
            rows = tf.where(is_bad[:, None] & (tf.range(BATCH) == 0), count, rows)
            return tf.data.Dataset.from_tensor_slices(rows)

        first_epoch, offset = divmod(first_step, self.epoch)
        rows = tf.data.Dataset.counter(first_epoch).flat_map(order).skip(offset)
        return rows.map(lambda at: (tf.gather(self.images, at), tf.gather(self.labels, at)))

    def score(self):
        images, labels = self.test
        return 100 * float(np.mean(np.argmax(self.model(images), 1) == labels))


class Text(Subject):
    chunk, jit_compile = 8, True

    def __init__(self, folder, seed, holds_out):
        task = text.make_task(seed=seed)
        self.test = self._whole(task.validation)
        if holds_out:  # A task on the training text alone holds the end of that out.
            trained = text.load(None)[: -len(self.test[0]) * (text.CONTEXT + 1)]
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, "text")
                path.write_text(trained.tobytes().decode(errors="ignore"), encoding="utf-8")
                task = text.make_task(str(path), seed=seed)
            self.held_out = [part[::4] for part in self._whole(task.validation)]
        self.make, self.batches, self.epoch = text.make_model, task.train, task.steps_per_epoch
        super().__init__(seed)

    @staticmethod
    def _whole(batches):
        return [np.concatenate(parts) for parts in zip(*batches, strict=True)]

    def inputs(self, poison):
        return {"train": self.batches, "steps_per_epoch": self.epoch}

    def score(self):
        tokens, targets = self.test
        return float(self.model.loss(targets, self.model(tokens)))
