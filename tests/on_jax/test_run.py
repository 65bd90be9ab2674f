"""`budget.Run` on Flax NNX, on trees of JAX arrays, and in two processes."""

import functools
import json
import runpy
import sys
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import budget
from examples.two_workers import free_address
from tests.on_jax.own_loop import Flax, Plain
from tests.processes import ROOT, finish, start
from tests.simulation import summary


@pytest.mark.parametrize("make", [Flax, Plain])
def test_signals_and_evaluations_leave_the_bits_of_the_bare_loop(make, request):
    if make is Flax:
        request.getfixturevalue("nnx")
    for step in (2, 5, 8):
        with pytest.raises(budget.Stopped):
            make().run(step, max_steps=12)
    last = make().run(max_steps=12)
    assert (last.bits(), last.result.changes) == (make().bare(12).bits(), [])
    assert len(np.load("run/state.npz").files) == len(last.bits())


def test_a_rate_that_lives_in_the_state_follows_the_code():
    Plain(0.5).run(max_steps=2)
    last = Plain(0.25).run(max_steps=3)
    assert (last.state["others"][0] * last.state["others"][1]).dtype == jnp.bfloat16
    assert last.state["train"][1].hyperparams["learning_rate"] == 0.25
    assert "['learning_rate'] has changed: it was 0.5, and is now 0.25" in last.result.changes[0]


def run_on(state, data, body, steps):
    with budget.Run("run", state=state, max_steps=steps, verbose=False) as run:
        for batch in run.batches(data):
            body(batch)
    return run.result


def test_results_that_are_not_put_back_into_the_state_are_named():
    state = {"w": jnp.zeros(2)}
    assert (
        "Put each step's results back" in run_on(state, [1], lambda x: state["w"] + x, 2).changes[0]
    )
    with pytest.raises(budget.UsageError, match=r"state\['w'\].*was donated"):
        run_on(state, [1], lambda x: jax.jit(jnp.add, donate_argnums=0)(state["w"], x), 3)


def test_grain_resumes_at_once():
    read, seen = [], []
    data = grain.MapDataset.range(50).shuffle(1).map(lambda x: read.append(x) or x)
    data = data.to_iter_dataset(grain.ReadOptions(num_threads=0))
    run_on({}, data, seen.append, 40)
    read.clear()
    assert run_on({}, data, seen.append, 45).exact
    assert (len(read), seen) == (6, list(data)[:45])


def test_two_processes_stop_together_and_each_gets_its_shards_and_its_key_back():
    address = free_address()
    workers = [start("-m", "tests.on_jax.own_loop", address, n, log=f"log-{n}") for n in range(2)]
    assert list(map(finish, workers)) == [0, 0], (
        Path("log-0").read_text() + Path("log-1").read_text()
    )
    for index in range(2):
        assert json.loads(Path(f"found-{index}.json").read_text()) == [143, 3, True, True]


def test_the_flax_example_learns(monkeypatch, nnx):
    monkeypatch.setattr(budget, "Run", functools.partial(budget.Run, max_epochs=10))
    monkeypatch.setattr(sys, "argv", ["flax_loop.py", "run", "1h"])
    run = runpy.run_path(str(ROOT / "examples/flax_loop.py"))["run"]
    assert run.result.metrics["val_accuracy"] > 0.9


def test_a_loop_that_goes_on_from_its_own_variable_is_refused_after_a_resume():
    def job(steps):
        own = {"w": jnp.ones(3)}
        state = dict(own)
        run_on(state, [1], lambda x: (own.update(w=own["w"] + x), state.update(own)), steps)

    job(20)
    with pytest.raises(budget.UsageError, match="went on from other weights"):
        job(30)
    assert summary()["saved_step"] == 20


def test_flaxs_generators_alone_come_back(nnx):
    drawn = []
    for steps in (2, 4):
        state = {"rngs": nnx.Rngs(0)}
        run_on(state, [1], lambda _, rngs=state["rngs"]: drawn.append(float(rngs.normal())), steps)
    assert len(set(drawn)) == 4
