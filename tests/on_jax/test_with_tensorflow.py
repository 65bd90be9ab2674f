"""What needs both frameworks to be installed."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

import tpu
from tests.on_jax.helpers import X, Y, assert_identical, fit, make_model, make_tape, seen_by
from tests.processes import run

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs it")


def test_a_shuffled_dataset_gives_the_weights_of_model_fit_and_resumes_at_once(caplog):
    import tensorflow as tf

    def dataset():
        return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(200, seed=1).batch(8)

    for steps in (7, 40, 65):
        fit(make_model(), dataset(), dataset(), max_steps=steps, loop_form="fused")
    ours, again = make_model(), make_model()
    caplog.clear()
    assert fit(ours, dataset(), max_epochs=4).exact
    assert "Replaying" not in caplog.text
    data = dataset()
    for _ in range(4):
        for batch in data.as_numpy_iterator():
            again.train_on_batch(*batch)
    assert_identical(ours, again)


def test_without_a_bookmark_only_the_pass_in_hand_is_read_again(monkeypatch):
    import tensorflow as tf

    monkeypatch.setattr("tpu.data.tfdata.bookmark.MAX_BYTES", 0)
    monkeypatch.setattr(tf.data.Dataset, "prefetch", lambda dataset, _: dataset)
    read = []

    def job(steps, folder="run"):
        def note(number):
            read.append(number)
            return number

        noted = tf.data.Dataset.range(10).map(
            lambda one: tf.reshape(tf.numpy_function(note, [one], tf.int64, stateful=False), [])
        )
        fit(
            tape := make_tape(),
            noted.filter(lambda _: True).shuffle(10, seed=1).batch(2),
            max_steps=steps,
            model_dir=folder,
        )
        return seen_by(tape)

    job(102)
    read.clear()
    seen = job(104)
    assert len(read) <= 20  # Twice: its first batch also shows the shapes.
    assert (
        seen == job(104, "unbroken") and len(np.unique(np.reshape(seen[:100], (20, 5)), axis=0)) > 9
    )


@pytest.mark.parametrize("kind", ["even", "uneven", "of any shape", "with a mask", "random"])
def test_a_dataset_is_read_in_blocks_and_gives_its_own_batches(kind):
    import tensorflow as tf

    def dataset(seed=1):
        data = tf.data.Dataset.range(22).shuffle(22, seed=seed)
        if kind == "with a mask":
            return data.map(lambda one: (one, one > 3)).batch(4)
        if kind == "random":  # No bookmark can hold its state, and each pass draws the same.
            return data.map(lambda one: one + tf.random.uniform([], 0, 1, tf.int64, 1)).batch(4)
        if kind == "of any shape":
            return data.map(lambda one: tf.fill([1 + one % 2], one)).padded_batch(4)
        return data.map(lambda one: {"x": one}).batch(4, drop_remainder=kind == "even")

    for steps in (3, 33, 300):
        assert fit(tape := make_tape(), dataset(), max_steps=steps).exact
    expected = [tf.nest.flatten(one)[0].numpy().flat[0] for one in dataset().repeat().take(300)]
    assert seen_by(tape) == expected
    changes = fit(make_tape(), dataset(seed=2), max_steps=301).changes
    assert "pipeline is not the one" in changes[0]


def test_a_learned_epoch_is_learned_again_when_the_data_has_grown():
    import tensorflow as tf

    def numbers(batches):
        return tf.data.Dataset.range(batches).filter(lambda _: True).batch(1)

    fit(make_tape(), numbers(10), max_steps=14)
    assert fit(make_tape(), numbers(20), max_epochs=5).step == 10 + 20 + 2 * 20


def test_a_shuffle_that_validation_reads_too_is_named():
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(200, seed=1)
    result = fit(make_model(), data.batch(8), data.take(8).batch(8), max_steps=1)
    assert "read one shuffle" in result.changes[0]


def test_jax_never_imports_tensorflow_and_each_refuses_the_others_checkpoint():
    def job(backend, folder, steps):
        flags = [f"--backend={backend}", f"--model_dir={folder}", f"--max_steps={steps}"]
        return run(
            "-X", "importtime", "-m", "tpu.train", *flags, env={"KERAS_BACKEND": "tensorflow"}
        )

    status, log = job("jax", "jax", 3)
    assert status == 0 and not re.search(r"\| +tensorflow$", log, re.MULTILINE)
    assert job("tensorflow", "tensorflow", 3)[0] == 0
    for backend, folder in (("jax", "tensorflow"), ("tensorflow", "jax")):
        before = sorted(Path(folder).rglob("*"))
        status, log = job(backend, folder, 6)
        assert status == 1 and f"is of a run on {folder}" in log and "Traceback" not in log
        assert sorted(Path(folder).rglob("*")) == before
    make_digits = importlib.import_module("tpu.tasks.digits").make_model
    make_digits("mlp").load_weights("tensorflow/model.keras")  # As that message says.


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_each_part_of_a_datasets_batch_keeps_its_own_shape():
    import tensorflow as tf

    def numbers(count, dtype):
        return tf.data.Dataset.from_tensor_slices(np.arange(1, count + 1).astype(dtype)).batch(4)

    def train_step(total, batch):
        return total + sum(leaf.sum().astype("float32") for leaf in batch), {"loss": 0.0}

    zipped = tf.data.Dataset.zip(numbers(10, "float64"), numbers(12, "uint8"))
    data = zipped.map(lambda x, y: (x, y, tf.ones((4, 2), tf.bfloat16), x[:, None][:, :0], x[0]))
    for epochs in (1, 3):
        fit(model := tpu.JaxModel(np.float32(0), train_step), data, max_epochs=epochs)
    assert model.state == 3 * (55 + 78 + 3 * 8 + 1 + 5 + 9)


def test_other_batches_from_python_inside_a_pipeline_are_noticed_after_the_first():
    import tensorflow as tf

    def generated(factor):
        spec = tf.TensorSpec([2], tf.int32)
        numbers = ([factor * n] * 2 for n in range(99))
        return tf.data.Dataset.from_generator(lambda: numbers, output_signature=spec)

    for steps in (3, 5):
        assert fit(make_tape(), generated(1), max_steps=steps).exact
    assert "Batch 5 of the input" in fit(make_tape(), generated(2), max_steps=7).changes[0]
