"""Each kind of input, on real TensorFlow and against `model.fit`."""

import itertools
from pathlib import Path
from unittest.mock import Mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import budget
import tpu
from tests.resident import copies_for_input
from tests.simulation import summary
from tests.tpu.helpers import EPOCH, X, Y, fit, make_data, make_model, make_tape, scope, weights
from tpu.data import arrays, order
from tpu.data.order import Order
from tpu.keras import internals

NUMBERS = np.arange(22, dtype="float32")[:, None]
BATCHES = [(X[at : at + 8], Y[at : at + 8]) for at in range(0, len(X), 8)]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        return BATCHES[index]


class Rotating(keras.utils.PyDataset):
    """Five batches, whose values tell their index and how many epochs have ended."""

    def __init__(self, **options):
        super().__init__(**options)
        self.calls, self.read = "", []

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.read.append(index)
        return np.full((2, 1), 10 * self.calls.count(")") + index, "float32")

    def on_epoch_begin(self):
        self.calls += "("

    def on_epoch_end(self):
        self.calls += ")"


class Loader:
    """Another order each time that it is iterated over."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)

    def __iter__(self):
        return (np.full((2, 1), value, "float32") for value in self.random.permutation(5))


def taped(train, steps, seed=0, distributed=False, **options):
    """The first value and the size of each batch of a run, after one more job, and its result."""
    keras.utils.set_random_seed(seed)
    with scope(distributed):
        tape = make_tape()
    result = fit(tape, train, max_steps=steps, **{"loop_form": "graph", **options})
    return tape.seen, result


def shuffled_batches(seed, epochs, size=4):
    orders = [Order(seed).of(epoch, len(NUMBERS)) for epoch in epochs]
    return [(one[at], len(one[at : at + size])) for one in orders for at in range(0, 22, size)]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: (X.astype("float64"), Y), {"batch_size": 8, "loop_form": "fused"}),
        (lambda: Batches(workers=2), {}),
        (lambda: BATCHES, {}),
        (make_data, {}),
    ],
    ids=["arrays", "PyDataset", "list", "dataset"],
)
def test_the_weights_are_those_of_model_fit(make, options, keras_weights):
    options = {"loop_form": "graph", "class_weight": {1: 3.0}, "shuffle": False, **options}
    result = fit(model := make_model(), make(), max_epochs=2, **options)
    assert (result.step, result.exact) == (2 * EPOCH, True)
    np.testing.assert_allclose(weights(model), keras_weights, atol=1e-5)


@pytest.fixture(scope="module")
def keras_weights():
    model = make_model()
    model.fit(X, Y, 8, epochs=2, shuffle=False, class_weight={1: 3.0}, verbose=0)
    return weights(model)


def test_nests_sample_weights_and_a_split_are_as_in_model_fit():
    def make():
        keras.utils.set_random_seed(0)
        inputs = {name: keras.Input((3,), name=name) for name in "ab"}
        joined = keras.layers.Concatenate()(list(inputs.values()))
        model = keras.Model(inputs, [keras.layers.Dense(1)(joined) for _ in range(2)])
        model.compile("sgd", ["mse", "mae"])
        return model

    x, y, by = {"a": X[:, :3], "b": X[:, 3:]}, [X[:, :1], X[:, 1:2]], np.abs(X[:, 5])
    options = {"validation_split": 0.25, "shuffle": False}
    history = (theirs := make()).fit(x, y, sample_weight=by, verbose=0, **options).history
    result = fit(ours := make(), (x, y, by), max_epochs=1, loop_form="graph", **options)
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=1e-5)
    assert result.metrics["val_loss"] == pytest.approx(history["val_loss"][0], rel=1e-5)


@pytest.mark.parametrize("where", ["device", "host"])
def test_arrays_resume_in_the_order_of_the_first_job_s_seed(where, monkeypatch):
    monkeypatch.setattr(internals, "global_seed", lambda: None)
    drawn = itertools.count(7)
    monkeypatch.setattr(order, "random", Mock(getrandbits=lambda _: next(drawn)))
    if where == "host":
        monkeypatch.setattr(arrays, "MAX_DEVICE_BYTES", 8)
    for steps in (11, 20):
        seen, result = taped((NUMBERS,), steps, batch_size=4, loop_form="fused")
    assert seen == shuffled_batches(7, range(4))[:20]
    assert (result.exact, result.changes) == (True, [])


def test_another_batch_size_goes_on_at_the_same_share_of_the_epoch():
    taped((NUMBERS,), 9, seed=3, batch_size=4)
    seen, result = taped((NUMBERS,), 16, seed=3, batch_size=2, class_weight=None)
    assert seen[:9] == shuffled_batches(3, range(2))[:9]
    assert seen[9:] == shuffled_batches(3, [1, 2], size=2)[5:12]
    assert any("batch_size has changed: it was 4, and is now 2" in one for one in result.changes)


def test_replicas_share_each_batch_of_arrays():
    options = {"batch_size": 8, "max_epochs": 1, "loop_form": "graph", "validation": (X, Y)}
    one = fit(alone := make_model(optimizer="sgd"), (X, Y), model_dir="one", **options)
    with scope(True):
        shared = make_model(optimizer="sgd")
    two = fit(shared, (X, Y), **options)
    np.testing.assert_allclose(weights(shared), weights(alone), atol=1e-5)
    assert two.metrics["val_accuracy"] == pytest.approx(one.metrics["val_accuracy"])


@pytest.mark.parametrize("workers", [{}, {"workers": 2, "use_multiprocessing": True}])
def test_a_py_dataset_is_told_of_each_epoch_and_resumes_without_a_replay(workers):
    taped(Rotating(**workers), 10)
    seen, result = taped(data := Rotating(**workers), 15)
    assert [value for value, _ in seen] == [
        10 * epoch + index for epoch in range(3) for index in Order(0).of(epoch, 5)
    ]
    assert (data.calls, result.exact) == ("()()()", True)
    assert len(data.read) <= 2 + 1 + 5  # For the shapes, to check the place, and to train on.


def test_an_iterable_is_opened_for_each_epoch_and_a_replay_is_checked():
    loader = Loader()
    expected = [int(batch[0, 0]) for _ in range(4) for batch in loader]
    taped(Loader(), 7)
    seen, result = taped(Loader(), 13)
    assert ([value for value, _ in seen], result.exact) == (expected[:13], True)
    _, result = taped(Loader(seed=2), 15)
    assert not result.exact
    assert "Batch 13 of the input is not the one" in result.changes[0]


def test_a_generator_that_refills_its_buffer_is_read_once_to_its_end():
    def generate(buffer):
        for buffer[:] in range(30):
            yield buffer

    seen, result = taped(generate(np.zeros((2, 1), "float32")), 99)
    assert (seen, result.step) == ([(value, 2) for value in range(30)], 30)


def test_a_batch_of_another_shape_is_named_and_the_steps_before_it_are_saved():
    with pytest.raises(Exception, match=r"expected every batch to be like.*\(2, 3\)"):
        taped(iter([NUMBERS[:2]] * 40 + [np.zeros((2, 3))]), 99)
    assert summary()["saved_step"] == 40


def test_named_sets_are_scored_apart():
    sets = {"news": (X[:40], Y[:40]), "chat": iter(BATCHES[5:]), "all": Batches()}
    options = {"eval_every": "2steps", "keep_best": "val_all_loss", "loop_form": "graph"}
    result = fit(model := make_model(), (X, Y), sets, max_steps=2, **options)
    for name, rows in [("news", slice(40)), ("chat", slice(40, None)), ("all", slice(None))]:
        loss, accuracy = model.evaluate(X[rows], Y[rows], verbose=0)
        assert result.metrics[f"val_{name}_loss"] == pytest.approx(loss, rel=1e-5)
        assert result.metrics[f"val_{name}_accuracy"] == pytest.approx(accuracy)


class Texts(keras.Sequential):
    """Has a preprocessor, as a task of keras-hub does."""

    def preprocess_samples(self, x, y=None, sample_weight=None):
        return tf.cast(tf.strings.length(x)[:, None], tf.float32), y


@pytest.mark.parametrize("kind", [list, np.array, "dataset"])
def test_a_model_s_preprocessor_gets_the_raw_strings(kind):
    texts, labels = ["a", "bb", "é", "dddd"], [1.0, 2.0, 2.0, 5.0]
    model = Texts([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    dataset = tf.data.Dataset.from_tensor_slices((texts, labels)).batch(2)
    data = dataset if kind == "dataset" else (kind(texts), labels)
    result = fit(model, data, data, max_epochs=1, loop_form="graph")
    assert (result.metrics["val_loss"], result.exact) == (0.25, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": X, "validation": Y}, r"got ndarray. Arrays go in one tuple"),
        ({"train": [X, Y]}, "got list. Arrays go in one tuple"),
        ({"validation": {"input": X}}, r"validation\['input'\]: expected arrays as a tuple"),
        ({"train": None, "x": X, "epochs": 2}, r"for x, give train=.*for epochs, give max_epochs"),
        ({"train": (X, Y[1:])}, r"same number of examples.*\[156, 155\]"),
        ({"train": (X, Y, Y, Y)}, "got 4 parts"),
        ({"train": ([[1], [2, 3]], [0, 1])}, "no ragged rows"),
        ({"train": ([0.5, None], [0, 1])}, "or missing values"),
        ({"train": []}, "train: the dataset is empty"),
        ({"train": Loader.__iter__, "batch_size": 0}, "batch_size: expected a whole number"),
        ({"train": make_data(), "batch_size": 8}, "batch_size applies to arrays"),
        ({"train": BATCHES, "shuffle": True}, "shuffle applies to arrays and a finite PyDataset"),
        ({"train": Batches(), "validation_split": 0.1}, "validation_split applies to arrays"),
        ({"validation_split": 10}, "between 0 and 1, got 10"),
        ({"validation_split": 0.999}, "leaves one side empty"),
        ({"validation_split": 0.1, "validation": (X, Y)}, "one or the other"),
        ({"validation": itertools.repeat((np.zeros(1 << 23),))}, "kept in memory"),
        ({"class_weight": [1, 2]}, "a weight for each class index"),
        ({"train": (X, Y, Y), "class_weight": {0: 2}}, "has sample weights too"),
    ],
)
def test_bad_input_gets_one_message(arguments, message, monkeypatch):
    monkeypatch.setattr("tpu.data.iterables._MAX_KEPT_BYTES", 1 << 20)
    with pytest.raises(budget.UsageError, match=message):
        tpu.fit(make_model(), **{"train": (X, Y), "model_dir": "run", "max_steps": 1, **arguments})
    assert not Path("run").exists()


def test_a_task_explains_the_keywords_of_model_fit_too():
    with pytest.raises(budget.UsageError, match="for validation_data, give validation"):
        tpu.Task(make_model(), (X, Y), validation_data=(X, Y))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_arrays_are_copied_once(dtype):
    copies, x, source = copies_for_input(make_model(), dtype)
    x[:] = 2
    batch = source.look_up(tf.constant([len(x) - 1]))[0].numpy()
    assert 0.9 <= copies <= 1.2 and batch.dtype == dtype and (batch == 1).all()
