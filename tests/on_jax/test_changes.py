"""A resume goes by what is computed and what is read, and not by how the code is written."""

import random
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest

import budget
import tpu
from budget.store.files import Location
from tests import towers
from tests.on_jax.helpers import X, Y, batches, fit, make_plain, make_tape, seen_by
from tests.simulation import At, contents


@pytest.mark.parametrize("make", [towers.functional, towers.Attributes])
@pytest.mark.parametrize(
    ("is_named", "beta", "is_refused"),
    [(False, 0.9, False), (True, 0.5, False), (False, 0.5, True)],
)
def test_towers_that_change_places_get_their_own_values_or_a_refusal(
    make, is_named, beta, is_refused
):
    towers.assert_right_or_refused(make, is_named, beta, is_refused)


def two_weights(keys, make=dict, rate=0.1, wrap=lambda step: step):
    first, second = keys

    def step(state, batch):
        def loss(state):
            return jnp.mean(
                (jnp.tanh(batch[0] * state[first]).sum(1) * state[second] - batch[1]) ** 2
            )

        return jax.tree.map(lambda w, g: w - rate * g, state, jax.grad(loss)(state)), {}

    state = {first: jnp.ones(1), second: -jnp.ones(1)}
    return tpu.JaxModel(state if make is dict else [state[0], state[1]], wrap(step))


@pytest.mark.parametrize(("old", "new", "make"), [("ab", "zy", dict), ((0, 1), (1, 0), list)])
def test_a_plain_state_that_is_laid_out_anew_resumes_exactly(old, new, make):
    fit(unbroken := two_weights(old, make), max_steps=30, model_dir="unbroken", loop_form="xla")
    fit(two_weights(old, make), max_steps=19, loop_form="xla")  # The next batch is a short one.
    assert fit(model := two_weights(new, make, wrap=jax.jit), max_steps=30).exact
    assert [model.state[key] for key in new] == [unbroken.state[key] for key in old]


@pytest.mark.parametrize(("new", "rate"), [("ba", 0.1), ("ba", 0.2)])
def test_keys_that_say_one_thing_and_uses_another_are_refused(new, rate):
    fit(two_weights("ab"), max_steps=3, loop_form="xla")
    with pytest.raises(budget.UsageError, match="not certain"):
        fit(two_weights(new, rate=rate), max_steps=6)


def squared(y, predicted):
    gap = y - predicted[:, 0]
    return gap * gap


def tidied(labels, outputs):
    return (lambda error: error * error)(labels - outputs[:, 0])


def deep(loss=squared, rate=0.1, activation="tanh", between=(), metrics=()):
    keras.utils.set_random_seed(0)
    first, *rest = (keras.layers.Dense(6, activation) for _ in range(3))
    layers = [keras.Input((6,)), first, *between, keras.layers.Dropout(rate), *rest]
    (model := keras.Sequential(layers)).compile("rmsprop", loss, metrics=list(metrics))
    return model


@pytest.mark.parametrize(
    ("options", "is_exact"),
    [
        ({"loss": tidied, "metrics": ["sparse_categorical_accuracy"]}, True),
        ({"between": [keras.layers.Identity()]}, True),
        ({"between": [keras.layers.ReLU()]}, False),
        ({"loss": lambda y, predicted: 2 * squared(y, predicted)}, False),
        ({"rate": 0.2}, False),
        ({"activation": "relu"}, False),
    ],
)
def test_only_a_change_in_what_is_computed_is_named_and_the_job_goes_on(options, is_exact):
    fit(first := deep(), max_steps=19, loop_form="xla")
    restored, hook = [], budget.Hook()
    hook.before_launch = lambda engine: restored.extend(engine.runner.model.get_weights())
    result = fit(deep(**options), max_steps=21, hooks=[hook])
    assert [change[:26] for change in result.changes] == ["The train step has changed"][is_exact:]
    assert all(map(np.array_equal, restored, first.get_weights()))


def with_rate(rate):
    optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=rate)

    def step(state, batch):
        change, slots = optimizer.update(-jnp.ones(()), state["slots"])
        return {"total": state["total"] + change, "slots": slots}, {}

    return tpu.JaxModel({"total": jnp.zeros(()), "slots": optimizer.init(jnp.zeros(()))}, step)


def test_a_rate_in_the_state_follows_the_code_only_when_the_code_changes():
    def halve(engine):
        engine.runner.model.state["slots"].hyperparams["learning_rate"] /= 2

    fit(model := with_rate(4.0), max_steps=2, hooks=[At(1, halve)])
    assert (fit(model, max_steps=3).exact, model.state["total"]) == (True, 8)
    assert (fit(model := with_rate(4.0), max_steps=4).exact, model.state["total"]) == (True, 10)
    [change] = fit(model := with_rate(0.5), max_steps=5).changes
    assert ("it was 4.0, and is now 0.5" in change, model.state["total"]) == (True, 10.5)


def test_an_update_that_is_skipped_for_a_bad_loss_stops_nothing():
    def step(state, batch):
        return jnp.where(jnp.isnan(batch[0].sum()), state, state + 1), {"loss": batch[0].sum()}

    data = [(np.full(2, np.nan if index == 5 else 1.0),) for index in range(12)]
    assert (fit(model := tpu.JaxModel(0.0, step), data, max_epochs=2).exact, model.state) == (
        True,
        22,
    )


class Loader:
    def __init__(self, listed):
        self.listed = listed

    def __iter__(self):
        return iter(self.listed)


class Indexed(keras.utils.PyDataset):
    def __init__(self, listed):
        super().__init__()
        self.listed = listed

    def __len__(self):
        return len(self.listed)

    def __getitem__(self, index):
        return self.listed[index]


def spoilt(index):
    return [(x, 1 - y) if at == index % 4 else (x, y) for at, (x, y) in enumerate(batches(32))]


@pytest.mark.parametrize(("kind", "index"), [(list, 1), (Loader, 0), (Indexed, -1)])
def test_a_finished_run_is_refused_for_other_data(kind, index):
    def job(train, validation):
        options = {"max_epochs": 1, "shuffle": False, "loop_form": "xla"}
        return fit(make_plain(), kind(train), kind(validation), **options)

    first, before = job(batches(32), batches(32)), contents()
    with pytest.raises(budget.UsageError, match="this is another run"):
        job(spoilt(index), batches(32))
    with pytest.raises(budget.UsageError, match="data of validation has changed"):
        job(batches(32), spoilt(2))
    regrouped = [(X[at : at + 16], Y[at : at + 16]) for at in (16, 0)]
    assert (job(batches(32), regrouped), contents()) == (first, before)


def test_a_change_in_any_batch_that_is_replayed_is_named():
    fit(make_plain(), Loader(batches(32)), max_steps=3, loop_form="xla")
    [change] = fit(make_plain(), Loader(spoilt(1)), max_steps=5).changes
    assert "The data has changed" in change


class Shuffling:
    """Like a torch loader, it shuffles and augments with the process's own generators."""

    def __iter__(self):
        for number in np.random.permutation(12):
            yield (np.full(2, 100 * random.randrange(9) + number),)


def test_a_loaders_order_follows_from_the_first_job_alone():
    def job(last, seed, **options):
        keras.utils.set_random_seed(0)
        np.random.seed(seed), random.seed(seed)
        (tape := make_tape()).eval_step = lambda state, batch: {"loss": batch[0].sum()}
        result = fit(tape, Shuffling(), Shuffling(), max_steps=last, loop_form="xla", **options)
        assert result.exact
        return seen_by(tape)

    expected = job(40, 1, model_dir="unbroken")
    assert expected[:12] != expected[12:24]
    job(17, 1, eval_every="3steps", hooks=[At(12, lambda engine: np.random.rand())])
    assert job(40, 2, eval_every="5steps") == expected


class Buffering:
    """Its iterator's state holds the records that it has read ahead."""

    def __iter__(self):
        return self.Iterator()

    class Iterator:
        done = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.done += 1
            return (np.full(2, self.done),)

        def get_state(self):
            return {"done": self.done, "buffer": "PATIENT"}

        def set_state(self, state):
            self.done = state["done"]


@pytest.mark.parametrize("folder", ["run", "memory://buffers/run"])
def test_an_iterators_state_is_its_owners_alone_and_stays_out_of_a_bucket(folder, caplog):
    for last in (5, 9):
        fit(tape := make_tape(), Buffering(), max_steps=last, model_dir=folder, loop_form="xla")
    root = Location.at(folder)
    holders = [name for name in root.files() if b"PATIENT" in (root / name).read()]
    assert [Path(folder, name).stat().st_mode & 0o077 for name in holders] == [0, 0] * root.is_local
    assert (seen_by(tape), "Replaying" in caplog.text) == (list(range(1, 10)), not root.is_local)


def test_a_program_with_data_compiled_in_is_private_and_stays_out_of_a_bucket():
    def cached(folder, table):
        model = tpu.JaxModel(0.0, lambda total, batch: (total + jnp.take(table, batch[1][0]), {}))
        fit(model, max_steps=20, model_dir=folder, loop_form="xla")
        return Location.at(f"{folder}/compile_cache").names()

    records = np.arange(4096.0)
    assert cached("memory://programs/small", records[:4])
    assert cached("memory://programs/large", records) == []
    assert {
        Path("run/compile_cache", one).stat().st_mode & 0o077 for one in cached("run", records)
    } == {0}


def regression():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.01), "mse")
    return model


def keepers():
    stopping = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    return [stopping, keras.callbacks.ModelCheckpoint("mine.keras", save_best_only=True)]


def scores(validation):
    models = map(keras.saving.load_model, ("run/model.keras", "mine.keras"))
    return [np.mean((model(validation[0]) - validation[1]) ** 2) for model in models]


TARGET = X.sum(axis=1, keepdims=True)


@pytest.mark.parametrize(("sign", "best_step"), [(1, 35), (-1, 20)])
def test_callbacks_that_keep_the_best_see_the_end_of_a_run_inside_an_epoch(sign, best_step):
    validation, options = (X, sign * TARGET), {"loop_form": "xla"}
    best = fit(regression(), (X, TARGET), validation, max_steps=best_step, model_dir="a", **options)
    result = fit(
        regression(), (X, TARGET), validation, max_steps=35, callbacks=keepers(), **options
    )
    assert [*scores(validation), result.metrics["val_loss"]] == pytest.approx(
        [best.metrics["val_loss"]] * 3
    )


def test_callbacks_forget_the_scores_of_another_validation_set():
    options = {"train": (X, TARGET), "loop_form": "xla"}
    fit(
        regression(), validation=(X / 99, TARGET / 99), max_epochs=1, callbacks=keepers(), **options
    )
    result = fit(regression(), validation=(X, TARGET), max_epochs=6, callbacks=keepers(), **options)
    assert result.stop_reason == "max_epochs"
    assert scores((X, TARGET)) == pytest.approx([result.metrics["val_loss"]] * 2, abs=1e-6)


@pytest.mark.parametrize(
    "callback",
    [
        keras.callbacks.ModelCheckpoint("./run/model.keras"),
        keras.callbacks.CSVLogger("run/loops.csv"),
    ],
)
def test_a_callback_that_would_write_one_of_the_runs_files_is_refused(callback):
    with pytest.raises(budget.UsageError, match="and so does the run itself"):
        fit(regression(), max_steps=1, callbacks=[callback])


def test_branches_of_one_input_are_not_swapped():
    towers.assert_branches_of_one_input_are_not_swapped()


def test_scores_of_two_loss_functions_are_never_compared():
    options = {"validation": (X, Y), "keep_best": "val_loss", "loop_form": "xla"}
    fit(deep(lambda *given: squared(*given) / 100), max_epochs=1, **options)
    assert fit(deep(), max_epochs=2, **options).best["step"] == 40


def test_a_finished_run_whose_weights_now_score_otherwise_is_refused():
    def job(scale):
        model = tpu.JaxModel(1.0, lambda w, batch: (w, {}), lambda w, batch: {"size": scale * w})
        return fit(model, validation=(X, Y), max_steps=1)

    assert job(1) == job(1.01)
    with pytest.raises(budget.UsageError, match="scored val_size=1, and now score 2"):
        job(2)


class InShards:
    def __iter__(self):
        for _ in range(4):
            yield from ((np.full(2, number),) for number in np.random.randint(1 << 30, size=3))


class Augmenting(Indexed):
    def __getitem__(self, index):
        return (np.full(2, np.random.randint(1 << 30)),)


@pytest.mark.parametrize("make", [InShards, lambda: Augmenting(range(12))])
def test_a_loader_never_gets_the_same_numbers_twice_and_a_resume_gets_them_again(make):
    expected = None
    for folder, last in [("unbroken", 30), ("run", 17), ("run", 30), ("run", 30)]:
        keras.utils.set_random_seed(0)
        result = fit(tape := make_tape(), make(), max_steps=last, loop_form="xla", model_dir=folder)
        expected = expected or seen_by(tape)
        assert (result.exact, seen_by(tape)) == (True, expected[:last])
    assert len({*expected, np.random.randint(1 << 30)}) == 31


def test_a_loader_that_an_earlier_job_left_hanging_holds_up_no_later_job():
    class Hanging:
        def __iter__(self):
            yield from ((np.full(2, np.random.randint(9)),) for _ in range(3))
            released.wait()

    released = threading.Event()
    fit(make_tape(), Hanging(), max_steps=3, steps_per_epoch=9, loop_form="xla", model_dir="hung")
    assert fit(make_tape(), InShards(), max_steps=3, loop_form="xla").finished
    released.set()
