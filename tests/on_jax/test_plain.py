"""`tpu.JaxModel`, its checkpoints, and how it is compiled."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

import budget
import tpu
from tests.clock import manual_clock
from tests.manual import JAX, pages_with, run_page
from tests.on_jax.helpers import X, Y, assert_identical, batches, fit, loss_of, make_plain
from tests.processes import ROOT, run
from tests.simulation import At, column, summary
from tpu.backends.jax.program import JaxProgram


def test_it_gives_what_a_python_loop_gives_and_leaves_the_first_state_valid():
    model = make_plain()
    first = state = model.state
    result = fit(model, validation=(X, Y), shuffle=False, max_epochs=1, steps_per_loop=20)
    losses = []
    for batch in batches():
        state, metrics = jax.jit(model.train_step)(state, batch)
        losses += [metrics["loss"]] * len(batch[0])
    assert_identical(model, tpu.JaxModel(state, model.train_step))
    assert column("run/loops.csv", "loss", float) == [pytest.approx(np.mean(losses), 1e-5)]
    assert result.metrics["val_loss"] == pytest.approx(float(loss_of(state["weights"], X, Y)))
    assert not first["weights"].any()
    np.testing.assert_array_equal(np.load("run/state.npz")["weights"], state["weights"])
    again = make_plain()
    fit(again, validation=(X, Y), shuffle=False, max_epochs=1)
    assert_identical(again, model)


def test_budget_share_rises_with_each_step():
    def train_step(state, batch, budget_share):
        return (state[0].at[state[1]].set(budget_share), state[1] + 1), {"loss": 0.0}

    model = tpu.JaxModel((jnp.zeros(4), 0), train_step)
    fit(model, max_steps=4, steps_per_loop=3, time_budget="1h", loop_form="fused")
    assert model.state[0].tolist() == [0, 0.25, 0.5, 0.75]


def test_bfloat16_and_a_state_that_a_hook_replaced_survive_a_resume():
    def job(steps, hooks=()):
        model = tpu.JaxModel(jnp.ones(3, "bfloat16"), lambda state, _: (state * 2, {"loss": 1.0}))
        fit(model, max_steps=steps, hooks=hooks)
        return model.state

    job(3, [At(2, lambda engine: setattr(engine.runner.model, "state", np.full(3, 3, "bfloat16")))])
    assert (state := job(4)).dtype == "bfloat16" and state.tolist() == [12, 12, 12]


def test_a_rate_that_was_changed_in_a_closure_is_named():
    fit(make_plain(), max_steps=3)
    assert fit(make_plain(), max_steps=6).exact
    result = fit(make_plain(rate=0.02), max_steps=9)
    assert not result.exact and "operations or constants differ" in result.changes[0]


def test_that_rate_is_also_named_if_the_job_begins_on_a_new_shape():
    fit(make_plain(), max_steps=19, shuffle=False)
    assert not fit(make_plain(rate=0.02), max_steps=22, shuffle=False).exact


def test_a_metric_may_be_added_in_the_middle_of_an_epoch():
    def job(steps, **metrics):
        model = tpu.JaxModel(0, lambda state, batch: (state + 1, metrics))
        fit(model, max_steps=steps, hooks=[AtEpochs()])

    class AtEpochs(budget.Hook):
        def after_epoch(self, engine):
            pass

    job(3, loss=1.0)
    job(6, loss=2.0, other=3.0)
    assert column("run/loops.csv", "loss", float)[-1] == 2


def test_tied_flax_variables_are_refused(nnx):
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(budget.UsageError, match="0/bias and layers/1/bias are one variable"):
        fit(tpu.JaxModel(nnx.Sequential(layer, layer), print), max_steps=1)


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage):
    fit(make_plain(), max_steps=8, checkpoint_every="4steps", export="none")
    path = max(Path("run/checkpoints").glob("0*/arrays.zip"))
    content = bytearray(path.read_bytes())
    content[content.index(b"weights-3") + 40] ^= 1
    path.write_bytes(content if damage == "flip" else content[:99])
    if damage == "remove":
        path.unlink()
    resumed, unbroken = make_plain(), make_plain()
    assert fit(resumed, max_steps=12).jobs[-1]["first_step"] == 4
    fit(unbroken, max_steps=12, model_dir="unbroken")
    assert_identical(resumed, unbroken)


def test_weights_that_diverge_are_not_saved_and_a_mask_is_no_divergence():
    def train_step(state, batch):
        return (state[0] * 1e10, state[1]), {"loss": 1.0}

    model = tpu.JaxModel((jnp.ones(()), -jnp.inf), train_step)
    with pytest.raises(budget.DivergedError, match=r"between steps 3 and 4.* is of step 3"):
        fit(model, max_steps=9, checkpoint_every="1steps")


def step_that_returns(result):
    return tpu.JaxModel(jnp.zeros(2), lambda state, batch: result(state))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: step_that_returns(lambda s: s), {}, "return (state, metrics)"),
        (lambda: step_that_returns(lambda s: (s, s.sum())), {}, "metrics as a dictionary"),
        (lambda: step_that_returns(lambda s: ([s], {})), {}, "same structure"),
        (lambda: step_that_returns(lambda s: (s[:1], {})), {}, "to stay float32 of the shape (2,)"),
        (lambda: step_that_returns(None), {"validation": (X, Y)}, "no eval_step"),
        (lambda: tpu.JaxModel({"name": "net"}, print), {}, "got 'net' at name"),
        (lambda: tpu.JaxModel(0, None), {}, "train_step: expected a function"),
        (make_plain, {"callbacks": [keras.callbacks.History()]}, "hooks instead"),
        (make_plain, {"class_weight": {0: 2}}, "for Keras models"),
        (make_plain, {"stages": [budget.Stage(learning_rate=0.1)]}, "stage's setup"),
        (make_plain, {"train": (["a", "b"], [0, 1])}, "only numbers"),
        (make_plain, {"train": iter(())}, "empty"),
    ],
)
def test_bad_input_gets_one_message(model, options, message):
    with pytest.raises(budget.UsageError, match=re.escape(message)):
        fit(model(), max_steps=1, **options)


@pytest.fixture
def clock(monkeypatch):
    return manual_clock(monkeypatch, JaxProgram)


def slow_to_trace(clock, secs):
    model = make_plain()
    step = model.train_step
    model.train_step = lambda state, batch: (clock.advance(secs), step(state, batch))[1]
    return model


@pytest.mark.parametrize(
    ("step_secs", "trace_secs", "form"),
    [
        ({"xla": 1e-3, "fused": 1e-4}, 0, "fused"),
        ({"xla": 1e-2, "fused": 1e-3}, 0, "xla"),
        ({"xla": 1e-3, "fused": 1e-4}, 9, "xla"),
    ],
    ids=["calls cost most", "steps are long", "compiling costs more"],
)
def test_auto_takes_the_faster_form_where_a_trial_pays_and_the_trial_leaves_no_trace(
    clock, step_secs, trace_secs, form
):
    clock.step_secs = step_secs
    tried, named = slow_to_trace(clock, trace_secs), make_plain()
    assert fit(tried, max_steps=20_000, stop_when=budget.MaxIteration(30)).loop_form == form
    fit(named, max_steps=30, loop_form=form, model_dir="named")
    assert_identical(tried, named)


def test_a_shape_that_is_new_just_before_the_deadline_is_left_to_the_next_job(clock):
    clock.step_secs["xla"], options = 1.0, {"time_budget": "70s", "steps_per_loop": 1}
    result = fit(slow_to_trace(clock, 30), shuffle=False, max_steps=99, loop_form="xla", **options)
    assert (result.stop_reason, result.saved_step) == ("time_budget", 19)


def test_a_second_job_compiles_nothing_and_the_flax_example_learns(nnx):
    example = [ROOT / "examples/flax_nnx.py", "--time_budget=1h", "--model_dir=run"]
    assert len(example[0].read_text().splitlines()) < 50
    programs = []
    for steps in (200, 400):
        status, log = run(*example, f"--max_steps={steps}", "--loop_form=fused")
        assert status == 0, log
        programs.append(sorted(Path("run/compile_cache").iterdir()))
    assert programs[0] == programs[1]
    assert "Compiled programs found in the cache" in log
    assert summary()["metrics"]["val_accuracy"] > 0.5


@pytest.mark.parametrize("page", pages_with(JAX))
def test_the_code_in_the_manual_runs(page):
    assert {one["finished"] for one in run_page(page, JAX)} == {True}
