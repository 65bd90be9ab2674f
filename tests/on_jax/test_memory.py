"""How many copies of the state the device and the host hold, counted in live buffers."""

import functools
import gc
import threading
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest

import budget
import tpu
from benchmarks.accelerator import memory, on_jax
from budget.own_loop import rounds, tensor_file
from budget.store import checksums, headroom
from tests.on_jax.helpers import X, Y, fit, make_model, make_plain
from tests.resident import copies_for_input
from tests.simulation import At
from tpu.backends.jax import archive

SIZE, ARRAYS = 1 << 20, 16


@pytest.fixture(autouse=True)
def small_rounds_and_no_collector(monkeypatch):
    monkeypatch.setattr(rounds, "_LEAST_BYTES", 0)
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def short_of_memory(monkeypatch):
    monkeypatch.setattr(headroom, "_ALWAYS_BYTES", 0)
    monkeypatch.setattr(headroom, "room", lambda: 0)


def peak_of(action, size=SIZE):
    """The action makes its own model."""
    others = on_jax.live_bytes()
    with on_jax.device_peak() as peak:
        action()
    return (peak[0] - others) / size


def weights():
    return [jnp.full(SIZE // ARRAYS // 4, at, "float32") for at in range(ARRAYS)]


@pytest.mark.parametrize("way", on_jax.WAYS.values(), ids=on_jax.WAYS)
def test_a_sharded_state_is_held_once_at_a_start_a_resume_a_load_and_a_rewind(way):
    make = functools.partial(on_jax.ballast, SIZE, ARRAYS)
    for moment, action in memory.MOMENTS.items():
        assert 1 <= peak_of(functools.partial(action, way, make, "run")) <= 1.25, moment


def test_so_it_is_in_trials_and_stages_and_with_frozen_weights_on_a_host_short_of_memory(
    short_of_memory, monkeypatch
):
    def step(state, batch, rate_factor):
        trained = [one + rate_factor for one in state[: ARRAYS // 2]]
        return [*trained, *state[ARRAYS // 2 :]], {"loss": batch[0].mean()}

    def job():
        model, x = tpu.JaxModel(weights(), step), np.float32([1, 1, 1, np.nan, 1, 1, 1, 1])
        options = {"stages": [budget.Stage(steps=2), budget.Stage(steps=4)], "rewind": 1}
        result = fit(model, (x,), batch_size=1, shuffle=False, time_budget="1h", **options)
        assert result.rewinds and [one[0] for one in model.state[7:9]] == [7 + 5, 8]

    monkeypatch.setattr("tpu.state.checkpoint.LEAST_PART_BYTES", 0)
    monkeypatch.setattr("tpu.race.fastest_form", trial)
    assert 1 <= peak_of(job) <= 1.25
    assert Path("run/checkpoints/parts").exists()
    assert 1 <= peak_of(job) <= 1.25  # The run is over, so its export is read.


def trial(program, *_):
    """What a race does to the state, whatever the clock says."""
    roll_back = program.state.snapshot()
    for _ in range(2):
        program.run("xla", program.trial_cursor("xla"), 1)
        roll_back()
    return "xla"


def test_a_keras_model_is_held_once_with_callbacks_and_an_evaluation():
    def make():
        hidden = [keras.layers.Dense(128, use_bias=False) for _ in range(9)]
        model = keras.Sequential([keras.Input((6,)), *hidden, keras.layers.Dense(2)])
        model.compile(keras.optimizers.SGD(0.001, momentum=0.9), "sparse_categorical_crossentropy")
        return model

    def job(steps):
        options = {"callbacks": [keras.callbacks.History()], "loop_form": "xla", "export": "none"}
        fit(make(), (X[:64], Y[:64]), (X[:8], Y[:8]), max_steps=steps, **options)

    for steps in (2, 4):
        gc.collect()
        assert 1 <= peak_of(functools.partial(job, steps)) <= 1.25


def test_a_flax_module_is_held_once_as_it_is_restored_in_place(nnx):
    def job(steps):
        state = {"model": nnx.List([nnx.Param(one) for one in weights()])}
        with budget.Run("run", state=state, max_steps=steps, verbose=False) as run:
            for _ in run.batches([0]):
                for one in state["model"]:
                    one[...] += 1
        assert [one[0] for one in state["model"]] == list(range(steps, steps + ARRAYS))

    job(1)
    gc.collect()
    assert 1 <= peak_of(lambda: job(2)) <= 1.25


@pytest.mark.parametrize("way", on_jax.WAYS.values(), ids=on_jax.WAYS)
def test_a_load_that_fails_half_way_brings_the_old_arrays_back_from_the_disk(
    way, short_of_memory, monkeypatch
):
    def failing(read, calls):
        def counted(*arguments):
            if next(left, None) is None:
                raise MemoryError
            return read(*arguments)

        left = iter(range(calls))
        return counted

    way.train(on_jax.ballast(SIZE, ARRAYS), "run", max_steps=2, steps_per_loop=2)
    monkeypatch.setattr(tensor_file.Reader, "raw", failing(tensor_file.Reader.raw, 9))
    monkeypatch.setattr(archive, "_slot", failing(vars(archive)["_slot"], ARRAYS + 2 + 9))
    work = on_jax.ballast(SIZE, ARRAYS)
    sharding = work.model.state[0].sharding
    with pytest.raises(MemoryError):
        way.load(work, "run")
    state = work.model.state or work.state["all"]
    assert [set(one.tolist()) for one in state] == [{at} for at in range(ARRAYS)]
    assert {one.sharding for one in state} == {sharding}


@pytest.mark.parametrize("way", on_jax.WAYS.values(), ids=on_jax.WAYS)
def test_a_save_holds_one_copy_on_the_host_and_leaves_none(way, monkeypatch):
    """A CPU copies a sharded array to the host, as an accelerator does every array."""
    monkeypatch.setattr(checksums, "_CHUNK_BYTES", 1 << 16)
    if not np.asarray(on_jax.ballast(SIZE, 1).model.state[0]).flags.owndata:
        pytest.skip("From JAX 0.12 on, tracemalloc cannot see the copies. test-accelerator can.")
    work = on_jax.ballast(32 * SIZE, 2 * ARRAYS)
    options = {"steps_per_loop": 1, "checkpoint_every": "2steps", "max_steps": 3}
    try:
        way.train(work, "run", hooks=[At(1, lambda engine: tracemalloc.start())], **options)
        during, left = tracemalloc.get_traced_memory()[1], tracemalloc.take_snapshot().traces
    finally:
        tracemalloc.stop()
    assert 1 <= during / work.size <= 1.15
    assert sum(one.size for one in left if one.domain == np.lib.tracemalloc_domain) < SIZE / 16


def test_a_save_in_the_background_holds_nothing_on_the_device(monkeypatch):
    def write(*arguments, usual=tensor_file.write):
        assert threading.current_thread() is threading.main_thread() or may_write.wait(60)
        usual(*arguments)

    may_write, others, state = threading.Event(), on_jax.live_bytes(), {"all": weights()}
    monkeypatch.setattr(tensor_file, "write", write)
    options = {"checkpoint_every": "2steps", "max_steps": 4, "verbose": False}
    with budget.Run("run", state=state, **options) as run:
        for _ in run.batches([0]):
            state["all"] = jax.block_until_ready([one + 1 for one in state["all"]])
            if run.step == 3:
                held = on_jax.live_bytes() - others
                may_write.set()
    assert held == SIZE


@pytest.mark.parametrize(("make", "dtype"), [(make_plain, "float32"), (make_model, "float64")])
def test_arrays_that_are_input_are_copied_once(make, dtype):
    copies, x, source = copies_for_input(make(), dtype)
    x[:] = 2
    assert 0.9 <= copies <= 1.2 and (source.arrays[0][-1] == 1).all()
