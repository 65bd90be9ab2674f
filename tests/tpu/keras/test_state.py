"""Every variable comes back to its own place, and an evaluation moves none."""

import errno
import sys
import types
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import budget
import tpu
from tests.tpu.helpers import (
    assert_identical,
    fit,
    make_data,
    make_model,
    runner_for,
    scope,
    weights,
)
from tpu.backends.tensorflow import bundle, gfile, steps
from tpu.backends.tensorflow.replicas import Replicas
from tpu.backends.tensorflow.state import Variables
from tpu.keras.export import Exporter
from tpu.state.checkpoint import Saves, Stored

SPEC = make_data().element_spec


def state_of(model):
    with steps.built(model, SPEC, replicas := Replicas(model.distribute_strategy)):
        return Variables(model, steps.Step(model, "train_step", SPEC, replicas), replicas)


def writer_of(state, copies=False):
    saves = Saves(state, "tensorflow", gfile.drivers())
    return saves.writer({"traits": state.traits}, {}, copies=copies)


def saved(model, folder="saved"):
    writer_of(state_of(model))(folder)
    return folder


def read(folder):
    return Stored(folder, "tensorflow", gfile.drivers(), lambda *given: bundle.read(*given[:2]))


def restore(state, folder):
    read(folder).restore(state, state.traits)


def as_release_1(folder):
    Path(folder, "runner.json").write_text("{}")
    return folder


def unnamed(*values):
    return [tf.Variable(value, trainable=False) for value in values]


class Toucher(keras.Model):
    """Its step calls `touch`, which is all that it does."""

    def __init__(self, touch=lambda model: None, run_eagerly=False, **attributes):
        super().__init__()
        self.touch = touch
        for name, value in attributes.items():
            setattr(self, name, value)
        self.built = True
        self.compile(run_eagerly=run_eagerly)

    def train_step(self, batch):
        self.touch(self)
        return {"loss": 0.0}


def add_one(variables):
    for variable in variables:
        variable.assign_add(tf.ones_like(variable))


class Drifting(keras.layers.Layer):
    """Has each kind of state that Keras does not list, and moves it in evaluations too."""

    def __init__(self):
        super().__init__()
        self.noise = tf.random.Generator.from_seed(1)
        self.pair = unnamed(0.1, 0.2)
        self.named = dict(zip("ab", unnamed(0.3, 0.4), strict=True))
        self.calls = self.add_weight((), "zeros", trainable=False)
        self.tests = tf.Variable(0.0)

    def call(self, x, training=False):
        self.calls.assign_add(1)
        if not training:
            self.tests.assign_add(1)
        for index, variable in enumerate([*self.pair, *self.named.values()], 1):
            x = tf.tanh(x + variable.assign_add(0.01 * index))
        return x + 0.1 * self.noise.normal(tf.shape(x)) + 0.01 * self.calls


def test_unlisted_state_resumes_exactly_and_evaluations_leave_no_trace_in_it():
    def job(folder, last, validation=None):
        keras.utils.set_random_seed(0)
        alpha, beta, seen = unnamed(0.9, 0.1, 0.0)

        def loss(y, predicted):
            error = tf.cast(y, tf.float32) - predicted[:, 0]
            return alpha.assign_sub(0.01) * error**2 + beta.assign_add(0.02) * tf.abs(error)

        class Model(keras.Sequential):
            def test_step(self, batch):
                seen.assign_add(1)
                return super().test_step(batch)

        layers = [keras.Input((6,), 8), Drifting(), keras.layers.Reshape((2, 3))]
        model = Model([*layers, keras.layers.LSTM(1, stateful=True, unroll=True)])
        model.compile("sgd", loss)
        options = {"eval_every": "3steps"} if validation else {}
        data = make_data(examples=80)
        fit(model, data, validation, max_steps=last, model_dir=folder, loop_form="graph", **options)
        return model, [float(one) for one in (alpha, beta, seen, model.layers[0].tests)]

    unbroken, values = job("unbroken", 9)
    job("run", 4, make_data(examples=16))
    resumed, resumed_values = job("run", 9, make_data(examples=16))
    assert_identical(resumed, unbroken)
    assert resumed_values == values == pytest.approx([0.81, 0.28, 0, 0])


@pytest.mark.parametrize("distributed", [False, True])
def test_captured_variables_keep_their_values_when_the_code_uses_them_in_another_order(distributed):
    def make(values, order):
        with scope(distributed):
            alpha, beta, inside = unnamed(*values)
            config = types.SimpleNamespace(gamma=inside)
            model = Toucher(lambda _: sum([alpha, beta, config.gamma][::order]))
        return model, (alpha, beta, inside)

    folder = saved(make([1.0, 2.0, 3.0], 1)[0])
    model, captured = make([0.0] * 3, -1)
    restore(state := state_of(model), folder)
    assert ([one.numpy() for one in captured], state.caveats()) == ([1, 2, 3], [])


def test_optimizers_in_a_dict_or_a_sub_model_resume_whatever_keras_has_numbered_them():
    def make(rates):
        parts = [keras.layers.Dense(1) for _ in range(3)]
        for part in parts:
            part.build((None, 1))
        *kept, last = (keras.optimizers.Adam(rate) for rate in rates)
        inner = keras.Sequential([parts[2]])
        inner.compile(last)

        def touch(model):
            for part, one in zip(parts, [*model.kept.values(), inner.optimizer], strict=True):
                one.apply([tf.ones_like(weight) for weight in part.weights], part.weights)

        by_name = {part.name: one for part, one in zip(parts, kept, strict=False)}
        return Toucher(touch, parts=parts, kept=by_name, inner=inner), [*kept, last]

    folder = saved(make([0.25, 0.5, 0.75])[0])
    model, optimizers = make([1.0] * 3)
    restore(state := state_of(model), folder)
    assert [float(one.learning_rate) for one in optimizers] == [0.25, 0.5, 0.75]
    assert state.caveats() == []


def test_a_variable_that_this_stage_does_not_touch_is_kept_and_may_come_or_go():
    folder = saved(Toucher(later=unnamed(1.0), gone=unnamed(2.0)))
    restore(state_of(model := Toucher(later=unnamed(0.0), added=unnamed(3.0))), folder)
    assert (model.later[0].numpy(), model.added[0].numpy()) == (1, 3)


def test_variables_that_nothing_leads_to_come_back_only_while_the_step_is_the_same(monkeypatch):
    def make(*values, times=1):
        monkeypatch.setattr(sys, "hidden", unnamed(*values), raising=False)
        return Toucher(lambda _: add_one(sys.hidden * times))

    folder = saved(make(*map(float, range(8))))
    restore(state := state_of(make(*[0.0] * 8)), folder)
    assert [one.numpy() for one in sys.hidden] == list(range(8))
    assert state.caveats() == []
    with pytest.raises(budget.UsageError, match="not certain"):
        restore(state_of(make(*[0.0] * 8, times=2)), folder)


def test_state_that_cannot_be_seen_gets_a_caveat():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    one = tf.constant(1, tf.int64)
    for model, words in [
        (Toucher(run_eagerly=True), "run_eagerly"),
        (Toucher(lambda _: table.insert(one, one)), "LookupTableInsert"),
    ]:
        [caveat] = state_of(model).caveats()
        assert words in caveat
    assert state_of(make_model(0.2)).caveats() == []


@pytest.mark.parametrize(("values", "caveats"), [((1.0, 2.0), 1), ((1.0, 1.0), 0), ((1, 2.5), 0)])
def test_release_1s_order_gets_a_caveat_only_where_it_may_be_wrong(values, caveats):
    folder = as_release_1(saved(Toucher(lambda model: add_one(model.all), all=unnamed(*values))))
    model = Toucher(lambda model: add_one(model.all[::-1]), all=unnamed(*(0 * v for v in values)))
    restore(state := state_of(model), folder)
    assert len(state.caveats()) == caveats
    assert caveats or tuple(one.numpy() for one in model.all) == values


def test_layers_with_no_role_go_by_their_keys_and_are_refused_once_renamed():
    def make(*names):
        model = Toucher(**{name: keras.layers.Dense(2) for name in names})
        for layer in model.layers:
            layer.build((None, 2))
        return model

    folder = saved(first := make("one", "two"))
    with pytest.raises(budget.UsageError, match="not certain"):
        restore(state_of(make("z", "y")), folder)
    restore(state_of(reordered := make("two", "one")), folder)
    np.testing.assert_array_equal(reordered.one.kernel, first.one.kernel)


def test_nested_layers_go_by_name_too_though_an_optimizer_has_a_shorter_way_to_them():
    def make(*names, optimizer="sgd"):
        layers = [keras.Input((2,)), keras.layers.Dense(2)]
        towers = {name: keras.models.clone_model(keras.Sequential(layers)) for name in names}
        model = Toucher(**towers)
        model.compile(optimizer)
        model.optimizer.build(model.trainable_variables)
        return model

    folder = saved(first := make("user", "video"))
    restore(state_of(reordered := make("video", "user")), folder)
    assert_identical(reordered.user, first.user)
    folder = saved(make("user", "video", optimizer="adam"))
    with pytest.raises(budget.UsageError, match=r"not certain .* optimizer"):
        restore(state_of(make("video", "user", optimizer="adam")), folder)


def test_a_new_metric_does_not_take_the_sums_of_an_old_one():
    (first := make_model(metrics=["accuracy"])).test_on_batch(*next(iter(make_data())))
    model = make_model(metrics=["sparse_categorical_crossentropy", "accuracy"])
    restore(state_of(model), saved(first))
    expected = {**first.get_metrics_result(), "sparse_categorical_crossentropy": 0}
    assert model.get_metrics_result() == expected
    assert expected["accuracy"] > 0


def test_state_that_the_step_has_gained_is_refused_and_nothing_is_assigned():
    folder = saved(Toucher(lambda model: add_one(model.all), all=unnamed(1.0)))
    model = Toucher(lambda model: add_one(model.all), all=unnamed(5.0, 6.0))
    with pytest.raises(budget.UsageError, match="no longer fits"):
        restore(state_of(model), folder)
    assert model.all[0].numpy() == 5


def test_variables_of_any_type_are_restored_and_rolled_back():
    numbers = [(1.5, tf.bfloat16), (2**32 - 1, tf.uint32), (2**62 + 1, tf.int64), (True, tf.bool)]
    values = [tf.constant(*one) for one in [*numbers, (b"a\0",), ([b"b\0", b""],)]]
    folder = saved(Toucher(all=unnamed(*values)))
    state = state_of(model := Toucher(all=unnamed(*map(tf.zeros_like, values))))
    empty = state.snapshot()
    restore(state, folder)
    assert state.snapshot().equals(state.snapshot()) and not state.snapshot().equals(empty)
    roll_back = state.snapshot()
    empty()
    roll_back()
    assert all(tf.reduce_all(one == value) for one, value in zip(model.all, values, strict=True))


@pytest.mark.parametrize("name", ["layers=[64,64]", "a*b?\\c", "ram://patterns/layers=[64,64]"])
def test_a_folders_name_is_never_a_pattern(name):
    folder = saved(Toucher(all=unnamed(1.0)), name)
    read(folder)
    restore(state_of(model := Toucher(all=unnamed(0.0))), folder)
    assert model.all[0].numpy() == 1


@pytest.mark.parametrize(
    "name", ["variables.index", "variables.data-00000-of-00001", "runner.json"]
)
def test_a_file_that_is_cut_or_gone_is_damage_and_one_out_of_reach_is_not(name):
    path = Path(folder := saved(Toucher(all=unnamed(1.0))), name)
    for spoil in (lambda: path.write_bytes(path.read_bytes()[:3]), path.unlink):
        spoil()
        with pytest.raises(budget.DamagedCheckpointError):
            read(folder)
    path.symlink_to(name)  # Unlike a permission, a circle of links stops root too.
    with pytest.raises(OSError, match=name) as caught:
        read(folder)
    assert caught.value.errno == errno.ELOOP


def test_a_store_that_fails_for_a_moment_is_not_damage(monkeypatch):
    folder, real = saved(Toucher(), "ram://flaky/saved"), tf.compat.v1.train.NewCheckpointReader

    def reader(prefix):
        if prefix.startswith("ram://"):
            raise tf.errors.OpError(None, None, "connection reset", tf.errors.UNKNOWN)
        return real(prefix)

    def copy(*_, **__):
        raise tf.errors.UnavailableError(None, None, "connection reset")

    monkeypatch.setattr(tf.compat.v1.train, "NewCheckpointReader", reader)
    read(folder)
    monkeypatch.setattr(tf.io.gfile, "copy", copy)
    with pytest.raises(OSError, match="connection reset"):
        read(folder)


def test_an_evaluation_copies_no_weight_that_it_only_reads():
    layers = [keras.Input((6,)), keras.layers.Reshape((2, 3)), keras.layers.GRU(2)]
    model = keras.Sequential([*layers, keras.layers.BatchNormalization()])
    model.compile("sgd", "sparse_categorical_crossentropy")
    written = steps.Step(model, "test_step", SPEC, Replicas(model.distribute_strategy)).written
    assert written
    assert not {id(one.value) for one in model.weights} & set(map(id, written))


@pytest.mark.parametrize("one_shape", [False, True])
def test_an_evaluation_compiles_only_at_its_first_batch(one_shape):
    model, data = make_model(jit_compile=True), make_data().unbatch().batch(8, one_shape)
    runner = runner_for(tpu.Task(model, data, data))
    first, rest = runner.evaluate(0, 1), runner.evaluate(1, 100)
    assert (first.compiled, rest.compiled, rest.exhausted) == (True, False, True)
    assert runner.validation.sets[0].evaluation.loop.form.jit == one_shape


def unsavable():
    def get_config():
        raise NotImplementedError("Layer Odd was made with a lock\nthat is no plain value.")

    model = make_model()
    model.layers[0].get_config = get_config
    return model


@pytest.mark.parametrize("make", [make_model, unsavable])
def test_a_spoiled_export_is_damage_and_leaves_the_weights_as_they_were(make):
    Exporter(make()).write(".")
    [path] = Path().iterdir()
    whole, model = path.read_bytes(), make()
    model.set_weights([one + 1 for one in model.get_weights()])
    before, kernel = weights(model), make().get_weights()[2].tobytes()
    flipped = [whole.replace(kernel, kernel[::-1])] if path.suffix == ".keras" else []
    for spoiled in (whole[:4000], b"", *flipped, None):
        path.unlink() if spoiled is None else path.write_bytes(spoiled)
        with pytest.raises(budget.DamagedCheckpointError):
            Exporter(model).load_weights(".")
        np.testing.assert_array_equal(weights(model), before)
    path.write_bytes(whole)
    Exporter(model).load_weights(".")
    assert_identical(model, make())


def test_a_model_that_keras_cannot_save_gets_the_whole_cause(caplog):
    Exporter(unsavable()).write(".")
    assert "made with a lock that is no plain value." in caplog.text
    assert [path.name for path in Path().iterdir()] == ["model.weights.h5"]


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.int64])
def test_a_copy_of_a_large_variable_keeps_its_value(dtype):
    value = tf.cast(tf.random.stateless_normal((2049, 1025), (0, 0)) * 100, dtype)
    state = state_of(model := Toucher(all=unnamed(value)))
    for wanted in (value, -value):
        model.all[0].assign(wanted + 0)
        write = writer_of(state, copies=True)
        model.all[0].assign_add(tf.ones_like(value))
        write("saved")
        restore(state, "saved")
        np.testing.assert_array_equal(model.all[0].numpy(), wanted.numpy())
