"""`anneal`, `tune_rate` and `rewind` on JAX: in `tpu.fit`, and in a loop of one's own."""

import functools

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest

import budget
import tpu
from tests.learner import annealed
from tests.on_jax.helpers import assert_identical, batches, fit, loss_of, make_model
from tests.simulation import column

BATCHES = batches(152)
FIRST = jnp.full((6, 4), 0.1, "float32")
INJECTED = optax.chain(optax.clip(9.0), optax.inject_hyperparams(optax.adam)(0.01))


def batch_at(step, bad):
    x, y = BATCHES[step % len(BATCHES)]
    return x * np.float32(np.nan if step in bad else 1), y


def poisoned(*bad):
    return lambda first: (batch_at(step, bad) for step in range(first, 999))


def update(optimizer, state, batch, factor=1.0):
    loss, gradient = jax.value_and_grad(loss_of)(state[0], *batch)
    updates, moments = optimizer.update(gradient, state[1])
    return (state[0] + factor * updates, moments), {"loss": loss}


def by_hand(steps, without=()):
    state, step = (FIRST, optax.adam(0.01).init(FIRST)), jax.jit(update, static_argnums=0)
    for at in sorted({*range(steps)} - {*without}):
        state, _ = step(PLAIN, state, batch_at(at, ()), annealed(steps)(at))
    return state[0]


PLAIN = optax.adam(0.01)
STEPS = {
    "injected": (INJECTED, lambda state, batch: update(INJECTED, state, batch)),
    "by hand": (PLAIN, lambda state, batch, rate_factor: update(PLAIN, state, batch, rate_factor)),
}


@pytest.mark.parametrize(("kind", "form"), [("injected", "fused"), ("by hand", "xla")])
def test_a_jax_model_is_annealed_and_rewound_the_same_for_any_loops(kind, form):
    def job(**options):
        optimizer, step = STEPS[kind]
        model = tpu.JaxModel((FIRST, optimizer.init(FIRST)), step)
        options |= {"anneal": True, "rewind": 1, "max_steps": 40, "loop_form": form}
        return model, fit(model, poisoned(25), **options)

    model, _ = job(model_dir="other")
    job(steps_per_loop=3, stop_when=budget.MaxIteration(11))
    again, result = job(steps_per_loop=7)
    np.testing.assert_allclose(model.state[0], by_hand(40, without=[25]), atol=1e-6)
    np.testing.assert_array_equal(again.state[0], model.state[0])
    assert (result.exact, result.rewinds[0]["step"]) == (True, 25)
    if kind == "injected":
        assert again.state[1][1].hyperparams["learning_rate"] == np.float32(0.01)
        assert column("run/loops.csv", "learning_rate", lambda x: float(x or 0))[
            0
        ] == pytest.approx(0.0075)


def test_a_step_that_would_not_follow_the_factor_is_refused():
    scheduled = optax.inject_hyperparams(optax.adam)(optax.cosine_decay_schedule(0.1, 9))
    for optimizer, why in [(PLAIN, "nothing would use"), (scheduled, "has a schedule")]:
        model = tpu.JaxModel((FIRST, optimizer.init(FIRST)), functools.partial(update, optimizer))
        with pytest.raises(budget.UsageError, match=why):
            fit(model, anneal=True, max_steps=9)


def test_a_keras_model_is_tuned_and_rewound_the_same_for_any_loops():
    def job(folder, **options):
        model = make_model(keras.optimizers.Adam(1e-4))
        options |= {"tune_rate": True, "rewind": 1, "max_steps": 336, "loop_form": "fused"}
        return model, fit(model, poisoned(125), model_dir=folder, **options)

    (model, result), (again, _) = job("run"), job("other", steps_per_loop=17)
    assert_identical(model, again)
    assert (result.exact, result.rewinds[0]["step"], result.rate_factor > 3) == (True, 125, True)
    assert float(model.optimizer.learning_rate) == pytest.approx(1e-4)


class Data:
    def __iter__(self):
        return poisoned(25)(0)


def test_an_own_loop_is_annealed_and_rewound_with_no_new_compile():
    traces = []
    step = jax.jit(lambda *both: (traces.append(1), update(INJECTED, *both))[1], donate_argnums=0)
    state = {"all": (FIRST + 0, INJECTED.init(FIRST))}
    with budget.Run("run", state=state, anneal=True, rewind=1, max_steps=40) as run:
        for batch in run.batches(Data()):
            state["all"], metrics = step(state["all"], batch)
            run.log(**metrics)
    np.testing.assert_allclose(state["all"][0], by_hand(40, without=[25]), atol=1e-6)
    assert state["all"][1][1].hyperparams["learning_rate"] == np.float32(0.01)
    assert (run.result.exact, len(traces)) == (True, 1)


def test_an_nnx_optimizer_is_annealed(nnx):
    model = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.inject_hyperparams(optax.sgd)(0.5), wrt=nnx.Param)
    state = {"model": model, "optimizer": optimizer}
    with budget.Run("run", state=state, anneal=True, max_steps=20) as run:
        for _ in run.batches(range(5)):
            optimizer.update(model, nnx.grad(lambda model: model.kernel[...].sum())(model))
    assert model.kernel[0, 0] == pytest.approx(-0.5 * sum(map(annealed(20), range(20))))


@pytest.mark.parametrize("option", [{"tune_rate": True}, {"rewind": 3}])
def test_a_loop_that_keeps_its_arrays_to_itself_is_refused(option):
    state, step = {"all": (FIRST, INJECTED.init(FIRST))}, jax.jit(STEPS["injected"][1])
    with (
        pytest.raises(budget.UsageError, match="at each step"),
        budget.Run("run", state=state, max_steps=900, **option) as run,
    ):
        own = state["all"]
        for batch in run.batches(BATCHES if "tune_rate" in option else Data()):
            own, metrics = step(own, batch)
            state["all"] = own
            run.log(**metrics)
