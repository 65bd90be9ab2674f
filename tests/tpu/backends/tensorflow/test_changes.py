"""What a resume notices of the step and of a pipeline's data, and what `auto` must not drop."""

import contextlib
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.data import Dataset

import budget
import tpu
from tests import towers
from tests.tpu.backends.tensorflow.jobs import arrays, job, runner_of
from tests.tpu.helpers import fit, make_data, make_model, make_tape, runner_for, unknown_length
from tpu.backends.tensorflow import steps
from tpu.backends.tensorflow.replicas import Replicas


@pytest.mark.parametrize(
    ("make", "is_named", "beta", "is_refused"),
    [
        (towers.functional, True, 0.9, False),
        (towers.functional, False, 0.5, True),
        (towers.Attributes, False, 0.9, False),
    ],
)
def test_towers_that_change_places_get_their_own_values_or_a_refusal(
    make, is_named, beta, is_refused
):
    towers.assert_right_or_refused(make, is_named, beta, is_refused)


def step_of(model, spec=None):
    spec, replicas = spec or make_data().element_spec, Replicas(model.distribute_strategy)
    with steps.built(model, spec, replicas):
        return steps.Step(model, "train_step", spec, replicas)


def with_loss(loss, dropout=0.1, **options):
    (model := make_model(dropout)).compile(options.pop("optimizer", "adam"), loss, **options)
    return step_of(model)


def own(y, predicted):
    gap = y - predicted[:, 0]
    return gap * gap


def test_the_checksum_of_a_step_follows_what_it_computes():
    def accumulating(beta):
        return keras.optimizers.Adam(beta_1=beta, gradient_accumulation_steps=2)

    same = [with_loss(own), with_loss(lambda *given: own(*given), metrics=["accuracy"])]
    in_a_branch = [with_loss(own, optimizer=accumulating(beta)) for beta in (0.9, 0.9, 0.8)]
    others = [with_loss(own, dropout=0.2), with_loss(lambda *given: 2 * own(*given))]
    sums = [step.computation[0] for step in same + in_a_branch + others]
    assert [sums.index(one) for one in sums] == [0, 0, 2, 2, 4, 5, 6]


def asserting(y, predicted):
    tf.debugging.assert_non_negative(y)
    return own(y, predicted)


def test_only_checks_of_values_keep_auto_from_xla():
    assert step_of(make_model()).check_that_xla_drops() is None
    assert with_loss(asserting).check_that_xla_drops() == "Assert"


def test_auto_fails_on_an_id_that_is_out_of_range_as_model_fit_does():
    ids = np.arange(64_000) % 50
    ids[-1] = 5000
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(50, 1)])
    model.compile("sgd", "mse")
    with pytest.raises(tf.errors.InvalidArgumentError, match="5000"):
        fit(model, (ids, ids % 2), shuffle=False, max_epochs=500)


def lines(numbers, folder):
    with tf.io.gfile.GFile(path := f"{folder}rows.txt", "w") as file:
        file.write("".join(f"{number}\n" for number in numbers))
    return tf.data.TextLineDataset([path, path]).map(tf.strings.to_number).batch(2)


@pytest.mark.parametrize("folder", ["", "ram://"])
def test_a_file_that_is_rewritten_is_named_and_no_record_is_torn(folder):
    job(lines(range(1000, 1020), folder), 3)
    changed = lines([7, *range(1000, 1020)], folder)
    with pytest.raises(budget.UsageError, match="files differ"):
        job(changed, 3)
    [change] = fit(tape := make_tape(), changed, max_steps=5).changes
    assert ("files differ" in change, tape.seen[3:]) == (True, [(1005, 2), (1007, 2)])


def test_a_file_that_is_copied_anew_is_the_same_data():
    for last in (3, 3, 5):
        assert fit(make_tape(), lines(range(20), ""), max_steps=last, loop_form="graph").exact
        Path("rows.txt").unlink()


def generated(first, stride=1):
    def batches():
        return ([n] * (1 if n % 4 == 3 else 2) for n in range(first, 8 * stride, stride))

    return Dataset.from_generator(batches, output_signature=tf.TensorSpec([None], tf.int32))


def test_other_data_from_python_inside_a_pipeline_is_noticed():
    for last in (3, 3, 5):
        assert fit(make_tape(), generated(0), max_steps=last, loop_form="graph").exact
    with pytest.raises(budget.UsageError, match="Batch 1 of the input"):
        job(generated(1), 5)
    assert not fit(make_tape(), generated(1), max_steps=7).exact


@pytest.mark.parametrize("form", ["graph", "fused"])
def test_it_is_noticed_too_if_only_later_batches_differ(form):
    """The jobs end on a short batch, at the end of a pass, and within the next."""
    for last in (4, 8, 10):
        assert fit(make_tape(), generated(0), max_steps=last, loop_form=form).exact
    [change] = fit(make_tape(), generated(0, stride=2), max_steps=12).changes
    assert "Batch 10 of the input" in change


@pytest.mark.parametrize("form", ["graph", "fused"])
def test_an_interrupted_loop_knows_the_last_batch_that_it_trained_on(form):
    def batches():
        for number in range(2000):
            if number == 700:
                runner.interrupt()
            yield [number]

    def last_batch(runner):
        return runner.settings()["the last batch"]

    data = Dataset.from_generator(batches, output_signature=tf.TensorSpec([1], tf.int32))
    with contextlib.closing(runner := runner_of(data, form)):
        list(runner.seek(0))
        steps = runner.train(1100).steps
        runner.save(".")
        assert 0 < steps <= 700
        assert last_batch(runner).value
    with contextlib.closing(resumed := runner_of(data, form, resumes=True)):
        list(resumed.seek(steps))
        assert last_batch(resumed) == last_batch(runner)


@pytest.mark.parametrize("form", ["graph", "fused"])
def test_other_data_from_a_function_that_returns_a_dataset_is_noticed(form):
    def counting(offset):
        return lambda first_step: Dataset.counter(first_step + offset).batch(1)

    for last in (3, 3, 5):
        assert fit(tape := make_tape(), counting(0), max_steps=last, loop_form=form).exact
    assert [first for first, _ in tape.seen] == list(range(5))
    with pytest.raises(budget.UsageError, match="Batch 5 of the input"):
        job(counting(1), 5, loop_form=form)
    [change] = fit(make_tape(), counting(1), max_steps=7).changes
    assert "Batch 5 of the input" in change


def test_a_replay_that_is_cut_short_says_nothing_of_the_last_batch():
    job(generated(0), 7)
    [checkpoint] = Path("run/checkpoints").glob("*-step-*")
    with contextlib.closing(runner := runner_of(generated(0))):
        runner.restore(str(checkpoint))
        seeking = runner.seek(7)
        assert next(seeking) == 0
        assert runner.feed.open().skip(1) == 1
        assert runner.settings()["the last batch"].value is None


@pytest.mark.parametrize("kind", [lambda data: data, Dataset.as_numpy_iterator])
def test_a_function_whose_data_now_ends_before_the_checkpoint_is_refused(kind):
    def until(end):
        return lambda step: kind(unknown_length(Dataset.range(step, end).batch(1)))

    job(until(9), 5)
    with pytest.raises(budget.UsageError, match="no batch for the last step"):
        job(until(3), 7)


def test_a_function_that_starts_over_in_each_job_is_not_exact():
    assert fit(make_tape(), lambda _: arrays(), max_steps=3, loop_form="graph").exact
    assert not fit(make_tape(), lambda _: arrays(), max_steps=5).exact


def test_a_validation_set_is_known_by_its_examples_in_any_order_and_batches():
    def checksum(labels, size=4):
        text = tf.strings.as_string(tf.range(8))
        examples = Dataset.from_tensor_slices(({"text": text, "none": tf.zeros((8, 0))}, labels))
        (tape := make_tape()).test_step = lambda _: {"loss": 0.0}
        runner = runner_for(tpu.Task(tape, make_data(), examples.shuffle(8).batch(size)))
        assert runner.evaluate(0, 9).exhausted
        return runner.settings()["validation"].value

    labels = np.arange(8) % 2
    assert checksum(labels) == checksum(labels, size=3) != checksum(1 - labels)


def test_a_finished_run_is_refused_for_another_validation_dataset():
    first = fit(make_model(), validation=make_data(), max_steps=2, loop_form="graph")
    assert fit(make_model(), validation=make_data(shuffle=True), max_steps=2) == first
    with pytest.raises(budget.UsageError, match="data of validation has changed"):
        fit(make_model(), validation=make_data(examples=150), max_steps=2)


def test_a_split_that_comes_after_a_reshuffle_is_refused():
    data = make_data(shuffle=True)
    with pytest.raises(budget.UsageError, match="scored on examples that it has trained on"):
        fit(make_model(), data.skip(4), data.take(4), max_steps=2)


@pytest.mark.parametrize(
    ("data", "is_fair"),
    [
        (lambda: Dataset.range(48).shuffle(48, seed=1).map(abs).batch(4), True),
        (lambda: Dataset.range(48).shuffle(16, seed=1).batch(4), False),
        (lambda: Dataset.range(48).shuffle(48, 1, reshuffle_each_iteration=False).batch(4), False),
        (
            lambda: Dataset.range(2).shuffle(2, 1).flat_map(lambda _: Dataset.range(9)).batch(4),
            False,
        ),
    ],
)
def test_a_fresh_pass_is_fair_only_after_a_shuffle_of_all_the_examples(data, is_fair):
    assert runner_of(data()).has_fair_passes == is_fair


def test_ragged_and_sparse_arrays_train_as_in_model_fit():
    def model():
        keras.utils.set_random_seed(0)
        rows, table = keras.Input((None,), ragged=True), keras.Input((3,), sparse=True)
        summed = keras.layers.Lambda(lambda x: tf.reduce_sum(x, 1)[:, None], (1,))(rows)
        made = keras.Model(
            [rows, table], keras.layers.Dense(1)(summed) + keras.layers.Dense(1)(table)
        )
        made.compile("sgd", "mse")
        return made

    x = tf.ragged.constant([[1.0], [2.0, 1.0], []]), tf.sparse.eye(3)
    (theirs := model()).fit(x, np.ones(3), batch_size=2, shuffle=False, verbose=0)
    fit(ours := model(), (x, np.ones(3)), batch_size=2, shuffle=False, max_epochs=1, export="none")
    np.testing.assert_allclose(ours(x), theirs(x), atol=1e-6)


def test_a_custom_steps_batches_weigh_the_same_if_their_arrays_differ_in_length():
    class Own(keras.Model):
        def train_step(self, batch):
            return {"loss": tf.reduce_mean(batch["a"])}

        test_step = train_step

    (model := Own()).compile()
    data = [{"a": np.full(size, size, "float32"), "z": np.ones(4)} for size in (1, 3)]
    result = fit(model, data, data, max_steps=1, loop_form="graph", export="none")
    assert result.metrics["val_loss"] == 2


def test_branches_of_one_input_are_not_swapped():
    towers.assert_branches_of_one_input_are_not_swapped()


def test_a_vocabulary_is_part_of_what_a_step_computes():
    def checksum(words):
        layers = [keras.layers.StringLookup(vocabulary=list(words)), keras.layers.Embedding(4, 1)]
        (model := keras.Sequential([keras.Input((), dtype="string"), *layers])).compile(
            "sgd", "mse"
        )
        return step_of(model, (tf.TensorSpec([8], tf.string), tf.TensorSpec([8, 1]))).computation[0]

    assert checksum("abc") == checksum("abc") != checksum("cba")
