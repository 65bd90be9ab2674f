"""`anneal`, `tune_rate` and `rewind` on TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import budget
from tests.learner import annealed
from tests.simulation import column, contents
from tests.tpu.helpers import X, Y, assert_identical, fit, make_model, scope, weights

BATCHES = [(X[at : at + 8], Y[at : at + 8]) for at in range(0, 152, 8)]


def by_hand(steps, rate, factor=lambda step: 1.0, without=()):
    model = make_model(optimizer=keras.optimizers.Adam(rate))
    for step in sorted({*range(steps)} - {*without}):
        model.optimizer.learning_rate = rate * float(factor(step))
        model.train_on_batch(*BATCHES[step % len(BATCHES)])
    return model


@pytest.mark.parametrize(
    ("form", "distributed"), [("graph", False), ("fused", False), ("graph", True)]
)
def test_the_rate_is_annealed_at_each_step_and_the_run_is_exact(form, distributed):
    def job(folder, steps_per_loop, **options):
        with scope(distributed):
            model = make_model(optimizer=keras.optimizers.Adam(0.01))
        options |= {"model_dir": folder, "loop_form": form, "steps_per_loop": steps_per_loop}
        return model, fit(model, BATCHES, anneal=True, max_steps=40, time_budget="1h", **options)

    model, result = job("run", 100)
    np.testing.assert_allclose(weights(model), weights(by_hand(40, 0.01, annealed(40))), atol=1e-5)
    job("other", 7, stop_when=budget.MaxIteration(17))
    again, result = job("other", 3)
    assert_identical(again, model)
    assert (result.exact, model.optimizer.learning_rate.numpy()) == (True, pytest.approx(0.01))
    logged = zip(
        *(column("other/loops.csv", x, float) for x in ("step", "learning_rate")), strict=True
    )
    for step, rate in list(logged)[:-1]:
        assert rate == pytest.approx(0.01 * annealed(40)(int(step)), rel=1e-4)


class TwoOptimizers(keras.Model):
    """Each weight falls by its optimizer's rate, and the second does so twice a step."""

    def __init__(self):
        super().__init__()
        self.one, self.two = (self.add_weight((), "zeros") for _ in range(2))
        self.second = keras.optimizers.SGD(0.5)

    def train_step(self, batch):
        self.optimizer.apply([tf.constant(1.0)], [self.one])
        for _ in range(2):
            self.second.apply([tf.constant(1.0)], [self.two])
        return {"loss": tf.constant(1.0)}


def test_every_optimizer_is_scaled_however_often_it_steps_and_callbacks_see_the_rate():
    model, seen = TwoOptimizers(), []
    model.compile(keras.optimizers.SGD(0.25))
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(float(model.optimizer.learning_rate))
    )
    fit(model, BATCHES, anneal=True, max_steps=20, callbacks=[note], loop_form="graph")
    total = sum(map(annealed(20), range(20)))
    assert model.get_weights() == pytest.approx([-0.25 * total, -total])
    assert seen == pytest.approx([0.25 * annealed(20)(19)], rel=1e-4)


@pytest.mark.parametrize(
    "setter",
    [
        lambda model: keras.callbacks.ReduceLROnPlateau("loss"),
        lambda model: keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: setattr(model.optimizer, "learning_rate", 0.5)
        ),
        lambda model: keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_: model.optimizer.learning_rate.assign(0.5)
        ),
    ],
)
def test_a_callback_that_sets_the_rate_is_refused_before_the_first_step(setter):
    model = make_model()
    with pytest.raises(budget.UsageError, match=r"anneal.*(too|Use one)"):
        fit(model, anneal=True, max_steps=9, callbacks=[setter(model)], loop_form="graph")
    assert int(model.optimizer.iterations) == 0


def test_a_schedule_and_a_generator_are_refused_and_leave_nothing():
    scheduled = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9))
    with pytest.raises(budget.UsageError, match="CosineDecay sets the learning rate too"):
        fit(make_model(optimizer=scheduled), tune_rate=True, max_steps=9)
    with pytest.raises(budget.UsageError, match="generator, which cannot be read again"):
        fit(make_model(), iter(BATCHES), rewind=1, max_steps=9)
    assert contents() == {}


def batch_at(step, bad=(25,)):
    x, y = BATCHES[step % len(BATCHES)]
    return x * np.float32(np.nan if step in bad else 1), y


def from_python(first):
    yield from map(batch_at, range(first, 99))


def as_dataset(first=0):
    parts = zip(*map(batch_at, range(first, 99)), strict=True)
    return tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, parts)))


class Again:
    def __iter__(self):
        return from_python(0)


class Indexed(keras.utils.PyDataset):
    num_batches = 99

    def __getitem__(self, index):
        return batch_at(index)


def rewound(train, form="graph", distributed=False, **options):
    with scope(distributed):
        model = make_model(optimizer=keras.optimizers.Adam(0.01))
    result = fit(model, train, rewind=1, max_steps=40, loop_form=form, **options)
    assert [(one["step"], one["skipped"]) for one in result.rewinds] == [(25, 1)]
    assert result.exact, result.changes
    return model


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


ARRAYS = tuple(map(np.concatenate, zip(*from_python(0), strict=True)))


@pytest.fixture(scope="module")
def without_it():
    return weights(by_hand(40, 0.01, without=[25]))


@pytest.mark.parametrize(
    ("train", "options"),
    [
        (lambda: ARRAYS, {"batch_size": 8, "shuffle": False, "form": "fused"}),
        (lambda: from_python, {"form": "fused"}),
        (lambda: as_dataset, {}),
        (as_dataset, {"form": "fused", "checkpoint_every": "10steps"}),
        (as_dataset, {"distributed": True}),
        (Again, {"checkpoint_every": "10steps"}),
        slow(lambda: list(from_python(0)), {"form": "unrolled"}),
        slow(lambda: ARRAYS, {"batch_size": 8, "shuffle": False, "distributed": True}),
        slow(Indexed, {"shuffle": False, "checkpoint_every": "10steps"}),
        slow(lambda: as_dataset, {"form": "fused", "checkpoint_every": "10steps"}),
    ],
)
def test_each_kind_of_input_goes_back_and_leaves_out_the_bad_batch(train, options, without_it):
    np.testing.assert_allclose(weights(rewound(train(), **options)), without_it, atol=1e-5)


def test_callbacks_and_their_files_go_back_with_the_run():
    history, logger = keras.callbacks.History(), keras.callbacks.CSVLogger("log.csv")
    options = {"steps_per_epoch": 10, "checkpoint_every": "1h", "validation": BATCHES[:2]}
    rewound(from_python, callbacks=[history, logger], **options)
    assert history.epoch == column("log.csv", "epoch") == [0, 1, 2, 3]
    assert np.isfinite(history.history["loss"]).all()


def test_trials_compile_nothing_and_the_winner_trains_as_if_it_had_been_given():
    class Counted(keras.Sequential):
        traces = 0

        def train_step(self, batch):
            Counted.traces += 1
            return super().train_step(batch)

    def job(folder, rate, **options):
        model = Counted(make_model(dropout=0.1).layers)
        model.compile(keras.optimizers.SGD(rate), "sparse_categorical_crossentropy")
        data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(200, seed=1).batch(12)
        Counted.traces = 0
        result = fit(model, data, model_dir=folder, max_steps=560, loop_form="graph", **options)
        return model, result, Counted.traces

    tuned, result, traces = job("tuned", 0.01, tune_rate=True)
    given, _, usual_traces = job("given", 0.01 * result.rate_factor, anneal=True)
    np.testing.assert_allclose(weights(tuned), weights(given), atol=1e-3)
    assert (len(result.trials) > 3, result.rate_factor > 1) == (True, True)
    assert (result.exact, traces) == (True, usual_traces)


class Reshuffled(keras.utils.PyDataset):
    num_batches = 10

    def __init__(self):
        super().__init__()
        self.order, self.random = np.arange(10), np.random.default_rng(0)

    def __getitem__(self, index):
        return batch_at(self.order[index], bad=[3])

    def on_epoch_end(self):
        self.random.shuffle(self.order)


def test_a_py_dataset_that_reshuffles_itself_goes_back_past_its_epochs():
    options = {"shuffle": False, "checkpoint_every": "1h", "loop_form": "graph"}
    result = fit(make_model(), Reshuffled(), rewind=3, max_epochs=3, **options)
    data, met = Reshuffled(), []
    for first in (0, 10, 20):
        met.append(first + list(data.order).index(3))
        data.on_epoch_end()
    assert ([one["step"] for one in result.rewinds], result.exact) == (met, True)
