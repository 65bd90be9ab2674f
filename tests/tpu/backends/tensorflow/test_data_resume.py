"""The place in the data: stored, skipped to or replayed, and never silently another."""

import itertools
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.data import Dataset

import budget
import tpu
from tests.inputs import INPUTS
from tests.simulation import summary
from tests.tpu.backends.tensorflow.jobs import arrays, bare_job, job, runner_of
from tests.tpu.helpers import fit, make_tape, runner_for, scope, unknown_length
from tpu.data.tfdata import bookmark
from tpu.data.tfdata.cursor import Cursor
from tpu.data.tfdata.pipeline import Pipeline

PASS = 12


def files():
    """The second shuffle has used up the first, and dropped it, long before a pass ends."""
    names = Dataset.range(6).shuffle(6, seed=1)
    records = names.interleave(lambda n: Dataset.range(8 * n, 8 * n + 8), 2, num_parallel_calls=2)
    return records.shuffle(30, seed=2).batch(4).prefetch(2)


def with_options(dataset, **values):
    options = tf.data.Options()
    for name, value in values.items():
        setattr(options, name, value)
    return dataset.with_options(options)


def as_image(number):
    return tf.reshape(tf.cast([number, number + 100], tf.float32), (1, 2, 1))


def flipped(**parallel):
    images = Dataset.range(48).shuffle(48, seed=1).map(as_image)
    flips = images.map(lambda image: tf.image.random_flip_left_right(image, seed=2), **parallel)
    return with_options(flips.batch(4), experimental_symbolic_checkpoint=True)


def flipped_by_a_layer(**parallel):
    flip = keras.layers.RandomFlip("horizontal", seed=2)
    return Dataset.range(48).map(as_image).batch(4).map(lambda images: flip(images), **parallel)


def counted_in_python():
    numbers = iter(range(10**6))
    return arrays().map(
        lambda batch: batch + tf.reshape(tf.numpy_function(lambda: next(numbers), [], tf.int64), [])
    )


def stateless_noise():
    seeds = Dataset.random(3, rerandomize_each_iteration=True).batch(2)
    return (
        Dataset.zip(Dataset.range(48), seeds)
        .map(
            lambda _, seed: tf.random.stateless_uniform([], seed, 0, 999, tf.int64),
            num_parallel_calls=2,
        )
        .batch(4)
    )


@pytest.fixture
def replayed(monkeypatch):
    """Gives how many batches have been replayed since it was last asked."""
    counts, skip = [], Cursor.skip
    monkeypatch.setattr(Cursor, "skip", lambda *given: counts.append(skip(*given)) or counts[-1])
    return lambda: sum(counts.pop() for _ in counts[:])


def stream(data, steps):
    """What an unbroken run trains on: one pass, and then an iterator over all the others."""
    batches = [*data.take(steps), *data.repeat().take(steps)][:steps]
    return [(int(np.ravel(batch)[0]), len(batch)) for batch in batches]


STOPS = (PASS, 3 * PASS + 9)


@pytest.mark.parametrize(
    ("make", "form", "replays"),
    [
        (files, "graph", (0, 0)),
        (files, "fused", (0, 0)),
        (arrays, "unrolled", (0, 0)),
        (lambda: files().repeat(), "xla", (0, 0)),
        (lambda: Dataset.range(48).batch(4).cache().shuffle(9, seed=1), "graph", (0, 0)),
        (stateless_noise, "graph", (0, 0)),
        (flipped, "graph", STOPS),
        (flipped, "fused", STOPS),
        (flipped_by_a_layer, "graph", STOPS),
        (lambda: arrays().cache(), "graph", STOPS),
    ],
)
def test_a_run_resumed_again_and_again_gets_the_batches_of_an_unbroken_one(
    make, form, replays, replayed
):
    counts = []
    for steps in (*STOPS, 6 * PASS):
        seen = bare_job(make(), steps, form)
        counts.append(replayed())
    assert seen == stream(make(), 6 * PASS)
    assert counts == [0, *replays]


def test_state_in_python_is_replayed(replayed):
    job(counted_in_python(), 30)
    assert job(counted_in_python(), 40) == job(counted_in_python(), 40, model_dir="b")
    assert replayed() == 30


@pytest.mark.parametrize(("make", "form"), [(files, "fused"), (stateless_noise, "graph")])
def test_a_state_over_the_cap_is_measured_once_and_whole_passes_are_skipped(
    make, form, replayed, monkeypatch
):
    monkeypatch.setattr(bookmark, "MAX_BYTES", 500)
    states, get_state = [], bookmark.get_state
    monkeypatch.setattr(bookmark, "get_state", lambda one: states.append(id(one)) or get_state(one))
    bare_job(make(), 3 * PASS + 5, form)
    assert states
    states.clear()
    assert bare_job(make(), 6 * PASS, form) == stream(make(), 6 * PASS)
    assert (replayed(), states, list(Path().glob("iterator*"))) == (5, [], [])


@pytest.mark.parametrize(
    "make", [files, lambda: Dataset.range(48).shuffle(48, seed=1).batch(4, drop_remainder=True)]
)
def test_replicas_skip_whole_passes(make, replayed):
    def trained(steps, **options):
        with scope(True):
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile("adam", "mse")
        data = make().map(lambda numbers: (tf.cast(numbers, tf.float32)[:, None],) * 2)
        fit(model, data, max_steps=steps, **options)
        return [weight.tolist() for weight in model.get_weights()]

    trained(3 * PASS + 5)
    assert trained(5 * PASS + 1) == trained(5 * PASS + 1, model_dir="b")
    assert replayed() == 5


def test_a_dataset_that_was_looked_at_or_trained_on_before_resumes_exactly():
    data, twin = arrays(), arrays()
    next(iter(data)), next(iter(twin))
    bare_job(data, 15)
    assert bare_job(data, 40) == stream(twin, 40)


@pytest.mark.parametrize(
    ("folder", "asked", "replay"),
    [("layers=[64,64]", False, 0), ("ram://data/run", True, 0), ("ram://data/closed", False, 5)],
)
def test_the_state_is_its_owners_alone_and_goes_into_a_bucket_only_when_asked(
    folder, asked, replay, replayed
):
    options = {"model_dir": folder, "records_in_bucket": asked}
    job(files(), 17, **options)
    assert (job(files(), 30, **options), replayed()) == (stream(files(), 30), replay)
    stored = [name for *_, names in tf.io.gfile.walk(folder) for name in names]
    assert ("iterator.index" in stored) == (not replay)
    assert {path.stat().st_mode & 0o077 for path in Path().rglob("iterator.*")} <= {0}


def test_a_damaged_state_is_not_used(replayed, caplog):
    bare_job(files(), 17)
    [path] = Path().glob("iterator.data*")
    path.write_bytes(path.read_bytes()[:-9] + b"123456789")
    assert (bare_job(files(), 30), replayed()) == (stream(files(), 30), 5)
    assert "iterator's state" in caplog.text


def test_a_changed_pipeline_is_named_and_read_at_the_same_place():
    job(arrays(), 17)
    assert job(arrays(seed=2), 30)[17:] == stream(arrays(seed=2), 30)[17:]
    assert "input pipeline is not the one" in str(summary()["changes"])


def test_another_batch_size_goes_on_at_the_same_share_of_the_pass():
    job(arrays(), PASS + 7)
    assert job(arrays(8), PASS + 12)[PASS + 7 :] == stream(arrays(8), 14)[6 + 3 :]
    [change] = [line for line in summary()["changes"] if "batch_size" in line]
    assert "4" in change and "8" in change


def test_another_batch_size_of_unknown_length_begins_a_pass_and_learns_its_length():
    job(unknown_length(arrays()), PASS + 7)
    result = fit(tape := make_tape(), unknown_length(arrays(8)), max_epochs=3, loop_form="graph")
    assert tape.seen[PASS + 7 :] == stream(arrays(8), 24)[12:]
    assert result.epoch == 3


def test_a_restart_begins_a_new_order_which_later_jobs_go_on_with():
    make = files
    for folder in ("a", "b"):
        job(make(), 5, model_dir=folder)
    whole = job(make(), 45, model_dir="a", data_resume="restart")
    job(make(), 25, model_dir="b", data_resume="restart")
    assert job(make(), 45, model_dir="b") == whole
    assert whole[5:10] != whole[:5]


def test_a_replay_that_is_given_up_leaves_no_trace_in_the_fresh_pass():
    bare_job(flipped(), 40)

    def after_a_restart(yields):
        runner = runner_of(flipped(), resumes=True)
        seeking = runner.seek(40)
        for _ in range(yields):
            next(seeking)
        seeking.close()
        assert runner.restart_data()
        runner.train(30)
        runner.close()
        return runner.model.seen

    assert after_a_restart(2) == after_a_restart(0)


def test_the_fingerprint_goes_by_what_a_pipeline_does_and_not_by_its_names_or_threads():
    def fingerprint(words=("a", "b"), scale=2, threads=2, vocabulary="abcdefgh"):
        lookup = keras.layers.StringLookup(vocabulary=list(vocabulary))
        data = Dataset.from_tensor_slices(list(words)).batch(2).prefetch(threads)
        data = data.map(lambda word: lookup(word) * scale, num_parallel_calls=threads)
        data = data.map(lambda n: tf.numpy_function(lambda n: n, [n], tf.int64))
        return Pipeline.of(data, is_replayed=True).fingerprint

    assert fingerprint() == fingerprint(threads=3)
    others = [fingerprint(scale=3), fingerprint(words="ba"), fingerprint(vocabulary="bacdefgh")]
    assert len({fingerprint(), *others}) == 4


def test_a_random_layer_whose_seed_is_not_where_it_began_is_another_pipeline():
    job(data := flipped_by_a_layer(), 5)
    job(data, 9)
    assert "input pipeline is not the one" in str(summary()["changes"])


@pytest.mark.parametrize("reshuffles", [False, True])
def test_a_shuffle_that_validation_reads_too_is_named(reshuffles):
    data = Dataset.range(48).shuffle(48, seed=1, reshuffle_each_iteration=reshuffles)
    task = tpu.Task(make_tape(), data.shuffle(9, seed=2).batch(4), data.take(8).batch(4))
    caveats = runner_for(task, "graph").caveats()
    assert ["read one shuffle" in one for one in caveats] == [True] * reshuffles


def test_a_variable_that_the_input_reads_is_named_once_it_changes():
    strength = tf.Variable(1, dtype=tf.int64, name="strength")
    runner = runner_of(arrays().map(lambda batch: batch * strength))
    assert runner.caveats() == []
    strength.assign(2)
    assert "strength:0, which has changed" in runner.caveats()[0]


def test_a_learned_epoch_is_learned_again_when_the_data_has_grown():
    def numbers(batches):
        return unknown_length(Dataset.range(batches).batch(1))

    job(numbers(10), 14)
    result = fit(make_tape(), numbers(20), max_epochs=5, loop_form="graph")
    assert (result.step, result.epoch) == (10 + 20 + 2 * 20, 5)


@pytest.mark.parametrize(
    "data",
    [
        lambda: arrays().filter(lambda batch: batch[0] > 9),
        lambda: arrays().repeat(2),
        lambda: Dataset.zip(*[arrays()] * 2),
    ],
)
def test_passes_that_differ_in_length_or_draw_twice_are_not_skipped(data):
    assert not Pipeline.of(data(), is_replayed=True).is_skippable


def test_a_large_buffer_is_known_without_filling_it():
    images = Dataset.range(10**6).map(lambda _: tf.zeros((224, 224, 3)))
    pipeline = Pipeline.of(images.shuffle(1000, seed=1).batch(8), is_replayed=True)
    assert pipeline.buffer_bytes == 1000 * 224 * 224 * 3 * 4


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: flipped(num_parallel_calls=2), "RandomUniform in a parallel map"),
        (lambda: flipped_by_a_layer(num_parallel_calls=2), "random layer's seed"),
        (
            lambda: arrays().map(abs, num_parallel_calls=2, deterministic=False),
            "deterministic=True",
        ),
        (lambda: with_options(files(), deterministic=False), "parallel interleave"),
        (lambda: arrays(seed=None), "ShuffleDatasetV3 has no seed"),
        (lambda: arrays().map(lambda _: tf.random.normal([4])), "RandomStandardNormal has no seed"),
    ],
)
def test_input_that_cannot_repeat_is_named(make, words):
    tf.random.set_seed(None)
    [caveat] = Pipeline.of(make(), is_replayed=True).caveats
    assert words in caveat


def test_such_input_is_named_before_the_first_step_and_the_run_is_not_exact(caplog):
    class Look(budget.Hook):
        def before_loop(self, engine):
            assert "stateless" in caplog.text

    job(flipped(num_parallel_calls=2), 1, hooks=[Look()])
    assert not summary()["exact"]


@pytest.mark.parametrize(
    ("kind", "form", "replays"),
    [
        ("Grain's loader", "graph", 1),
        ("a stateful iterator", "fused", 1),
        ("a function", "graph", 0),
    ],
)
def test_an_iterator_with_a_state_and_a_function_of_the_step_resume_at_once(
    kind, form, replays, replayed
):
    """A loader's pass ends at step 6. The last batch of an iterator is read again, and checked."""
    for steps in (6, 9):
        bare_job(INPUTS[kind](), steps, form)
    replayed()
    seen = bare_job(INPUTS[kind](), 20, form)
    assert replayed() == replays
    data = INPUTS[kind]()
    batches = data(0) if callable(data) else itertools.chain.from_iterable([data] * 4)
    assert seen == [(batch[0], len(batch)) for batch in itertools.islice(batches, 20)]
