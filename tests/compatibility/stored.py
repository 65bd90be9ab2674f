"""The stored runs on TensorFlow and on a runner of one's own, and their code. See `folders`."""

import sys

import keras
import numpy as np
import tensorflow as tf

import budget
import tpu
from tests.compatibility.folders import Run, X, Y, write
from tests.compatibility.models import best_weights, dense, frozen_table, network, weights
from tests.simulation import rows


def batches(shuffle=False):
    """An epoch of six steps, the last of them short."""
    examples = tf.data.Dataset.from_tensor_slices((X, Y))
    return (examples.shuffle(44, seed=1) if shuffle else examples).batch(8)


def fit(model, train, loop_form="graph", **options):
    result = tpu.fit(
        model, train, model_dir="run", steps_per_loop=5, loop_form=loop_form, **options
    )
    return result, weights(model)


def stages(hooks=()):
    model = network()

    def train_base(trainable):
        return lambda engine: setattr(model.layers[0], "trainable", trainable)

    frozen = budget.Stage(name="frozen", epochs=2, setup=train_base(False))
    thawed = budget.Stage(name="thawed", steps=15, learning_rate=0.01, setup=train_base(True))
    return fit(model, batches(), stages=[frozen, thawed], checkpoint_every="12steps", hooks=hooks)


class ScriptedLoss(keras.callbacks.Callback):
    """Makes the second epoch the best, so that no callback's decision hangs on rounding."""

    def on_epoch_end(self, epoch, logs):
        logs["val_loss"] = 1.0 + abs(epoch - 1)


def callbacks(hooks=()):
    result, numbers = fit(
        network(),
        batches(),
        validation=batches(),
        callbacks=[
            ScriptedLoss(),
            keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
            keras.callbacks.EarlyStopping(patience=6, restore_best_weights=True),
            keras.callbacks.CSVLogger("run/epochs.csv"),
        ],
        max_epochs=20,
        checkpoint_every="33steps",
        hooks=hooks,
    )
    epochs = [[float(cell) for cell in row.values()] for row in rows("run/epochs.csv")]
    return result, {**numbers, "epochs.csv": epochs}


class Averager(budget.Hook):
    trigger = budget.SeveralIteration(4)

    def __init__(self):
        super().__init__()
        self.steps, self.sums = [], {"kernel": np.zeros((4, 5), "float32")}

    def after_train_iter(self, engine):
        self.steps.append(engine.iter)
        self.sums["kernel"] += engine.runner.model.get_weights()[0]

    def get_state(self):
        return {"steps": self.steps, "sums": self.sums}

    def set_state(self, state):
        self.steps, self.sums = state["steps"], state["sums"]


def hook_state(hooks=()):
    averager = Averager()
    result, numbers = fit(network(), batches(), max_steps=24, hooks=[averager, *hooks])
    return result, {**numbers, "steps": averager.steps, **averager.sums}


def fused(hooks=(), loop_form="fused"):
    return fit(network(), batches(shuffle=True), loop_form, max_epochs=5, hooks=hooks)


def custom_step(hooks=()):
    # The step reaches these two, and the model does not know them.
    warmth = tf.Variable(0.0, trainable=False, name="warmth")
    drift = tf.Variable(1.0, trainable=False, name="drift")

    class Noisy(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = dense(1, 1)
            self.head.build((None, 4))
            self.own_optimizer = keras.optimizers.Adam(0.05)
            self.noise = keras.random.SeedGenerator(2)

        def train_step(self, batch):
            x, y = batch
            warmth.assign_add(0.05)
            drift.assign(0.9 * drift)
            y += drift + warmth * keras.random.uniform(tf.shape(y), seed=self.noise)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.head(x) - y) ** 2)
            self.own_optimizer.apply(tape.gradient(loss, self.head.weights), self.head.weights)
            return {"loss": loss}

    model = Noisy()
    model.compile()
    return fit(model, batches(), max_steps=20, hooks=hooks)


class Mixer(budget.Runner):
    """Mixes each step's batch into whole numbers, which are the same on any machine."""

    steps_per_epoch = 10

    def __init__(self, clock):
        self.clock, self.weights, self.batch = clock, np.arange(3), 0

    def train(self, steps):
        for _ in range(steps):
            self.weights = (31 * self.weights + self.batch) % 1009
            self.batch += 1
            self.clock.advance(1)
        return budget.Loop(steps, {"loss": self.weights[0]})

    def evaluate(self, first, count):
        return budget.Loop(1, {"loss": self.weights[1]}, exhausted=True)

    def save(self, folder):
        np.save(f"{folder}/weights.npy", self.weights)

    def restore(self, folder):
        self.weights = np.load(f"{folder}/weights.npy")

    def seek(self, step):
        self.batch = step
        return iter(())


def own_runner(hooks=()):
    runner = Mixer(clock := budget.ManualClock(wall=1_900_000_000))
    engine = budget.Engine(
        runner,
        clock=clock,
        model_dir="run",
        total_time_budget="200s",
        max_steps=50,
        steps_per_loop=4,
        eval_every="1epoch",
        checkpoint_every="12steps",
        hooks=hooks,
    )
    return engine.run(), {"weights": runner.weights}


def averaged(hooks=()):
    model = network(use_ema=True, ema_momentum=0.5)
    return fit(model, batches(), validation=batches(), max_epochs=2, hooks=hooks)


def arrays(hooks=()):
    return fit(network(), (X, Y), batch_size=8, max_epochs=5, hooks=hooks)


def keep_best(hooks=()):
    options = {"validation": (X, -Y), "keep_best": "val_loss", "patience": 4, "max_epochs": 20}
    result, numbers = fit(network(), batches(), checkpoint_every="1epoch", hooks=hooks, **options)
    return result, {**numbers, **best_weights()}


def frozen(hooks=()):
    model, data = frozen_table()
    return fit(model, data, batch_size=8, max_steps=20, checkpoint_every="10steps", hooks=hooks)


def iterator(hooks=()):
    return fit(network(), batches(shuffle=True), max_epochs=5, hooks=hooks)


def scheduled(hooks=()):
    """Its rate is the same at every share, so the weights do not depend on timing."""
    model = network()
    model.optimizer.learning_rate = tpu.BudgetSchedule(0.01, warmup=0, floor=0.01, decay="linear")
    return fit(model, batches(), max_steps=20, time_budget="1h", hooks=hooks)


_IN_BOTH_FORMATS = {
    "between_stages": Run(stages, killed_at=15),
    "second_stage": Run(stages, terminated_at=17),
    "callbacks": Run(callbacks, killed_at=45),
    "hook_state": Run(hook_state, terminated_at=10),
    "fused": Run(fused, terminated_at=15),
    "custom_step": Run(custom_step, terminated_at=9),
    "own_runner": Run(own_runner, killed_at=35),
}
UNFINISHED = {
    **{f"format_{n}/{name}": run for name, run in _IN_BOTH_FORMATS.items() for n in (1, 2)},
    "format_2/arrays": Run(arrays, terminated_at=14),
    "format_2/keep_best": Run(keep_best, killed_at=20),
    "format_2/frozen": Run(frozen, killed_at=15),
    "format_2/iterator": Run(iterator, terminated_at=14),
}
FINISHED = {f"format_{n}/finished": Run(averaged) for n in (1, 2)}
SCHEDULED = {f"format_{n}/scheduled": Run(scheduled, terminated_at=10) for n in (1, 2)}

if __name__ == "__main__":
    write(UNFINISHED | FINISHED | SCHEDULED, sys.argv[1:])
