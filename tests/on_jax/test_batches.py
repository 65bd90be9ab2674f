"""A plain step gets its batch as it was given, and a Keras model as `model.fit` would."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental import sparse

import budget
import tpu
from tests.on_jax.helpers import X, Y, fit


class Pair(NamedTuple):
    x: Any
    y: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    x: Any
    y: Any


def as_seen(batch):
    return jax.tree.structure(batch), [jax.typeof(leaf) for leaf in jax.tree.leaves(batch)]


def seen_in_training(train, **options):
    seen = []
    model = tpu.JaxModel(0.0, lambda state, batch: (seen.append(as_seen(batch)) or state, {}))
    fit(model, train, max_steps=3, loop_form="fused", **options)
    return seen


BATCHES = [
    Pair(X[:8], Y[:8]),
    Record(X[:8].astype("float16"), None),
    (X[:8], Y[:8], Y[:8] > 0, Y[:8].astype("uint8")),
    (X[:8],),
    [X[:8], {"edges": Y[:5], "more": [Y[:2], Y[:3]]}],
    {"x": X[:8], "scale": 0.5, "count": 3, "flag": True, "exact": np.float32(2)},
]


@pytest.mark.parametrize("devices", ["default", "mirrored"])
@pytest.mark.parametrize("index", range(len(BATCHES) + 1))
def test_a_plain_step_sees_what_it_would_under_jit(index, devices):
    batch, wanted = [*BATCHES, {"x": X[:8], "key": jax.random.key(1)}][index], []
    jax.jit(lambda given: wanted.append(as_seen(given)))(batch)
    tpu.connect(devices)
    assert seen_in_training([batch] * 2 if index % 2 else iter([batch] * 3)) == wanted


def test_arrays_keep_their_tree_shapes_and_types_when_they_are_cut_into_batches():
    table = pd.DataFrame({"a": X[:, 0], "b": Y > 0})
    [(tree, types)] = seen_in_training(Pair({"table": table, "half": X.astype("float16")}, table.a))
    assert tree == jax.tree.structure(Pair({"table": 0, "half": 0}, 0))
    assert list(map(str, types)) == ["float16[8,6]", "float32[8,2]", "float32[8]"]


def test_a_python_number_keeps_its_value():
    model = tpu.JaxModel(jnp.zeros(()), lambda total, batch: (total + batch["scale"], {}))
    fit(model, [{"scale": 0.25}, {"scale": 2.0}], max_epochs=2)
    assert model.state == 4.5


@pytest.mark.parametrize(
    ("sizes", "says", "expected"),
    [
        ([(1, 1), (3, 3)], False, 2.5),
        ([(1, 4), (3, 4)], False, 2),
        ([(1, 1), (3, 4)], False, 2),
        ([(1, 4), (3, 12), (0, 0)], True, 2.5),
    ],
)
def test_batches_weigh_their_examples_or_the_same_or_what_the_step_says(sizes, says, expected):
    def measure(state, batch):
        weight = {"batch_weight": len(batch["z"])} if says else {}
        return {"loss": batch["a"].mean(), **weight}

    data = [{"a": np.full(a, float(a)), "z": np.ones(z)} for a, z in sizes]
    model = tpu.JaxModel(jnp.zeros(()), lambda state, batch: (state, {}), measure)
    assert fit(model, data[:1], data, max_steps=1).metrics == {"val_loss": expected}


def linear(shape, units, loss):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape), keras.layers.Dense(units, "sigmoid")])
    model.compile(keras.optimizers.SGD(0.5), loss)
    return model


def assert_same_weights(one, other):
    for ours, theirs in zip(one.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


SPARSE = X[:40] * (X[:40] > 0.5)
MIXED = pd.DataFrame(SPARSE).assign(flag=Y[:40] > 0, count=Y[:40])


@pytest.mark.parametrize(
    ("given", "dense"),
    [
        (lambda: MIXED, MIXED.to_numpy("float32")),
        (lambda: MIXED.to_numpy(), MIXED.to_numpy("float32")),
        (lambda: scipy.sparse.csc_matrix(SPARSE), SPARSE),
        (lambda: sparse.BCOO.fromdense(SPARSE), SPARSE),
    ],
    ids=["table", "objects", "scipy", "jax"],
)
def test_tables_and_sparse_arrays_train_as_their_dense_values(given, dense):
    models = [linear(dense.shape[1:], 1, "mse") for _ in range(2)]
    for folder, model, x in zip("ab", models, (given(), dense), strict=True):
        fit(
            model,
            (x, Y[:40]),
            validation_split=0.2,
            max_epochs=2,
            loop_form="xla",
            model_dir=folder,
        )
    assert_same_weights(*models)


@pytest.mark.parametrize(
    ("units", "loss"), [(2, "sparse_categorical_crossentropy"), (1, "binary_crossentropy")]
)
def test_class_weights_apply_to_each_token(units, loss):
    x, y, table = X[:128].reshape(16, 8, 6), Y[:128].reshape(16, 8), np.array([0.2, 3.0])
    theirs, ours = (linear((8, 6), units, loss) for _ in range(2))
    theirs.fit(x, y, sample_weight=table[y], batch_size=8, shuffle=False, verbose=0)
    fit(ours, (x, y), class_weight=dict(enumerate(table)), shuffle=False, max_epochs=1)
    assert_same_weights(ours, theirs)


def test_class_weights_are_refused_where_nothing_says_what_the_last_axis_is():
    model = keras.Sequential([keras.layers.Dense(8)])
    model.compile("sgd", "mse")
    with pytest.raises(budget.UsageError, match="Give sample weights"):
        fit(model, (X[:16], Y[:128].reshape(16, 8)), class_weight={1: 2.0}, max_epochs=1)


def test_an_optional_input_reaches_the_model_as_none():
    class Optional(keras.Model):
        def call(self, x):
            seen.append(x["mask"])
            return self.head(x["a"])

    seen, model = [], Optional()
    model.head = keras.layers.Dense(1)
    model.compile("sgd", "mse")
    fit(model, ({"a": X, "mask": None}, Y), validation_split=0.1, max_steps=1, export="none")
    assert seen and not any(seen)
