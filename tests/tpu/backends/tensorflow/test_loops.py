import keras
import numpy as np
import pytest
import tensorflow as tf

import budget
from tests.simulation import column
from tests.tpu.helpers import (
    EPOCH,
    Cuts,
    X,
    Y,
    assert_identical,
    fit,
    make_data,
    make_model,
    make_tape,
    scope,
    unknown_length,
    weights,
)
from tpu.backends.tensorflow import forms
from tpu.data.tfdata import blocks
from tpu.data.tfdata.blocks import Sample
from tpu.data.tfdata.reading import Reading
from tpu.options import FORMS


@pytest.mark.parametrize("distributed", [False, True])
def test_graph_matches_model_fit(distributed):
    theirs = make_model()
    history = theirs.fit(
        make_data(), epochs=15, validation_data=make_data(), verbose=0, shuffle=False
    )
    with scope(distributed):
        ours = make_model()
    result = fit(ours, validation=make_data(), max_epochs=15, loop_form="graph")
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=1e-5)
    for name in ("val_loss", "val_accuracy"):
        assert result.metrics[name] == pytest.approx(history.history[name][-1], abs=1e-5)
    assert list(result.metrics) == ["loss", "val_loss", "val_accuracy"]


NUMBERS = tf.data.Dataset.range(43).batch(4)
ONE_PASS = [*((first, 4) for first in range(0, 40, 4)), (40, 3)]


@pytest.mark.parametrize(
    ("form", "train"),
    [
        *((form, NUMBERS) for form in FORMS),
        ("graph", unknown_length(NUMBERS)),
        ("fused", unknown_length(NUMBERS)),
        ("fused", NUMBERS.map(lambda batch: {"a": tf.cast(batch, tf.uint8)})),
    ],
)
def test_each_batch_is_trained_on_once_an_epoch_in_order(form, train):
    result = fit(tape := make_tape(), train, max_epochs=30, steps_per_loop=17, loop_form=form)
    assert tape.seen == ONE_PASS * 30
    assert (result.step, result.epoch) == (330, 30)


@pytest.mark.parametrize("form", ["graph", "fused"])
def test_a_loop_that_ends_with_the_first_pass_knows_that_the_epoch_has(form):
    result = fit(
        make_tape(), unknown_length(NUMBERS), max_steps=11, steps_per_loop=11, loop_form=form
    )
    assert (result.epoch, column("run/loops.csv", "epoch")) == (1, [1])


@pytest.mark.parametrize("form", ["graph", "fused"])
def test_data_that_runs_out_ends_the_run(form):
    result = fit(tape := make_tape(), lambda step: NUMBERS, loop_form=form)
    assert (tape.seen, result.stop_reason, result.finished) == (ONE_PASS, "end_of_data", True)


@pytest.mark.parametrize("form", ["graph", "fused"])
def test_the_step_is_traced_once_for_all_loop_sizes(form):
    ends, traces = [1, 9, 73, 78, 110, 143, 1143], []

    class Count(budget.Hook):
        def after_loop(self, engine):
            traces.append(tape.traces)

    numbers = tf.data.Dataset.range(2**40).batch(2, drop_remainder=True)
    options = {"max_steps": 1143, "steps_per_loop": 1000, "loop_form": form}
    fit(tape := make_tape(), numbers, hooks=[Count(trigger=Cuts(ends))], **options)
    assert len(set(traces)) == 1
    assert column("run/loops.csv", "step") == ends
    assert column("run/loops.csv", "compiled") == [1] + [0] * 6


@pytest.mark.parametrize("eager", [False, True])
def test_what_a_custom_step_returns_is_averaged_over_each_loop(eager):
    result = fit(make_tape(run_eagerly=eager), NUMBERS, max_steps=6, steps_per_loop=3)
    assert column("run/loops.csv", "loss", float) == [4, 16]
    assert result.loop_form == ("eager" if eager else "graph")


def test_a_custom_steps_logs_may_be_nested_renamed_and_without_a_plain_loss():
    class Custom(keras.Model):
        def __init__(self):
            super().__init__()
            self.tracker = keras.metrics.Mean(name="total")

        def train_step(self, batch):
            first = tf.cast(batch[0], tf.float32)
            self.tracker.update_state(first)
            return {"mean": self.tracker.result(), "parts": {"d_loss": tf.sqrt(14 - first)}}

    model = Custom()
    model.compile(metrics=["accuracy"])
    with pytest.raises(budget.DivergedError, match="stayed not finite between steps 3 and 11"):
        fit(model, NUMBERS, steps_per_loop=3, max_steps=11)
    assert column("run/loops.csv", "mean", float)[:2] == [4, 16]


@pytest.mark.parametrize(
    ("form", "distributed"), [("graph", False), ("fused", False), ("graph", True)]
)
def test_dict_inputs_sample_weights_and_an_unbuilt_subclassed_model(form, distributed):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1, kernel_initializer="ones")

        def call(self, inputs):
            return self.dense(inputs["a"] + inputs["b"])

    data = tf.data.Dataset.from_tensor_slices(({"a": X, "b": X**2}, Y * 1.0, X[:, 0] ** 2)).batch(8)
    theirs = Net()
    theirs.compile("sgd", "mse")
    theirs.fit(data, epochs=2, verbose=0, shuffle=False)
    with scope(distributed):
        ours = Net()
        ours.compile("sgd", "mse")
    fit(ours, unknown_length(data), max_epochs=2, loop_form=form)
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=1e-5)


def test_an_eager_model_trains_as_a_graph_does():
    fit(
        eager := make_model(run_eagerly=True),
        validation=make_data(examples=16),
        max_steps=EPOCH + 2,
    )
    fit(graph := make_model(), max_steps=EPOCH + 2, model_dir="b")
    np.testing.assert_allclose(weights(eager), weights(graph), atol=1e-6)


@pytest.mark.parametrize("form", FORMS[1:])
def test_a_form_that_cannot_serve_replicas_is_refused_by_name(form):
    with scope(True), pytest.raises(budget.UsageError, match="several replicas"):
        fit(make_model(), loop_form=form, max_steps=1)


@pytest.mark.parametrize("exact", [True, False])
def test_unrolling_is_turned_off_where_it_would_change_the_bits(exact, monkeypatch, caplog):
    real = forms.Unrolled.advance

    def rounds_differently(self, *arguments):
        advance = real(self, *arguments)
        model.optimizer.variables[-1].assign_add([1e-9 * tf.cast(advance.steps > 1, tf.float32), 0])
        return advance

    if not exact:
        monkeypatch.setattr(forms.Unrolled, "advance", rounds_differently)
    fit(model := make_model(), max_steps=30, steps_per_loop=30, loop_form="unrolled")
    fit(single := make_model(), max_steps=30, loop_form="xla", model_dir="b")
    assert ("one step to each XLA call" in caplog.text) != exact
    assert_identical(model, single)


class BuildsLate(keras.Layer):
    def build(self, shape):
        self.dense = keras.layers.Dense(1)

    def call(self, x):
        return self.dense(x)

    def compute_output_shape(self, shape):
        return (*shape[:-1], 1)


@pytest.mark.parametrize(
    "outputs", [lambda x: [keras.layers.Dense(1)(x)], lambda x: BuildsLate()(x)]
)
def test_a_functional_model_whose_outputs_hide_something_matches_model_fit(outputs):
    def model():
        keras.utils.set_random_seed(0)
        made = keras.Model(inputs := keras.Input(X.shape[1:]), outputs(inputs))
        made.compile("sgd", "mse")
        return made

    (theirs := model()).fit(X, X[:, :1], shuffle=False, verbose=0)
    fit(ours := model(), (X, X[:, :1]), shuffle=False, max_epochs=1, export="none")
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=1e-5)


def test_changing_shapes_are_refused_by_fused_and_passed_over_by_auto():
    growing = tf.data.Dataset.range(1, 5).map(lambda n: tf.fill([2, n], n))
    with pytest.raises(budget.UsageError, match="from batch to batch"):
        fit(make_tape(), growing, loop_form="fused", max_steps=4)
    assert fit(tape := make_tape(), growing, max_steps=4).loop_form == "graph"
    assert tape.seen == [(1, 2), (2, 2), (3, 2), (4, 2)]


@pytest.mark.parametrize(
    ("megabytes", "secs", "length", "ahead"),
    [
        (0.001, 0, 256, 4),
        (1 / 32, 0, 256, 2),
        (1, 0, 16, 1),
        (64, 0, 1, 1),
        (0.001, 0.02, 5, 4),
        (0.001, 1, 1, 4),
    ],
)
def test_blocks_are_capped_by_bytes_and_by_the_time_to_fill_them(megabytes, secs, length, ahead):
    batch = tf.zeros([1, int(megabytes * 2**20)], tf.uint8)
    sample = Sample([batch], secs)
    most = blocks.most_batches(sample, None)
    layout = blocks.Blocks.for_sample(tf.TensorSpec.from_tensor(batch), sample, most, None, None)
    assert (layout.length, layout.ahead) == (length, ahead)


@pytest.mark.parametrize(("rows", "length"), [(1, 2048), (32, 2048), (4096, 64), (2**19, 1)])
def test_blocks_of_row_numbers_are_capped_by_their_bytes_alone(rows, length):
    assert blocks.most_row_batches(Sample([tf.range(rows)], 1.0)) == length


def test_later_jobs_keep_the_length_of_a_block_unless_the_input_has_changed_much(monkeypatch):
    """Another length would be another program, which the compile cache does not have."""
    lengths, sample = [], Reading.sample

    class Note(budget.Hook):
        def after_loop(self, engine):
            lengths.append(engine.runner.feed.source.reading.block_length)

    for step, secs in enumerate([0.002, 0.003, 0.001, 0.02], 1):
        monkeypatch.setattr(Reading, "sample", lambda s, secs=secs: Sample(sample(s).batches, secs))
        fit(
            make_tape(),
            lambda _: NUMBERS.repeat(),
            hooks=[Note()],
            max_steps=step,
            loop_form="fused",
        )
    assert lengths == [50, 50, 50, 5]


@pytest.mark.parametrize("cap", [1, (forms.UNROLL + 1) * 32])
def test_small_blocks_change_nothing(cap, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BYTES", cap)
    fit(tape := make_tape(), NUMBERS, max_epochs=4, steps_per_loop=30, loop_form="unrolled")
    assert tape.seen == ONE_PASS * 4


def test_autotuning_is_left_on_for_any_pipeline_that_computes():
    def tunes(batches):
        stacked = blocks.Blocks(batches.element_spec, 4, 8, 1).stack(batches)
        return stacked.options().autotune.enabled is not False

    plain = make_data(shuffle=True).repeat()
    assert not tunes(plain)
    assert tunes(plain.map(lambda x, y: (x + 1, y)).take(9))
    assert tunes(plain.prefetch(tf.data.AUTOTUNE))


def test_the_length_of_a_block_does_not_change_the_weights(monkeypatch):
    def train(cap):
        monkeypatch.setattr(blocks, "MAX_BYTES", cap)
        model = make_model(0.2, lambda: keras.optimizers.Adam(0.05, use_ema=True))
        fit(model, max_steps=50, loop_form="fused", model_dir=str(cap))
        return model

    assert_identical(train(1), train(10_000))


def test_a_block_never_cuts_a_narrow_part_that_is_longer_than_the_others():
    pixels = tf.data.Dataset.from_tensor_slices(np.ones(400, "uint8")).batch(4)
    data = tf.data.Dataset.zip(tf.data.Dataset.range(398).batch(4), pixels)
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in length"):
        fit(make_tape(), data, max_epochs=1, loop_form="fused")
