"""What a job keeps back for closing, and which steps it dares to begin."""

import random

import numpy as np
import pytest

import budget
from budget import Hook, UsageError
from budget.store.files import Location
from tests.simulation import Device, Simulation, simulate, summary


@pytest.mark.parametrize("seed", range(10))
def test_closing_is_expected_to_slow_down_with_the_steps(seed):
    rng = random.Random(seed)
    since, factor = rng.uniform(50, 200), rng.uniform(1.5, 3)

    def slowed(secs):
        return lambda step: secs * (factor if run.clock.now() > since else 1)

    run = Simulation(
        step_secs=slowed(0.5), eval_secs=slowed(10), target_loop_secs=5, time_budget=300
    )
    run.run()
    assert run.evaluated_at == [run.result.step]
    assert 290 < run.ended_at <= 300


def test_one_frozen_save_is_forgotten():
    class Freezes(Device):
        def save(self, folder):
            self.clock.advance(40 * (self.step == 10))
            super().save(folder)

    run = simulate(
        device=Freezes, step_secs=1, save_secs=1, checkpoint_every="10steps", time_budget=150
    )
    assert 148 < run.ended_at <= 150


@pytest.mark.parametrize("compiles", [1, 2])
def test_compiling_is_no_part_of_an_evaluations_cost(compiles):
    class Compiles(Device):
        left = compiles

        def evaluate(self, first, count):
            compiled, self.left = self.left > 0, self.left - 1
            self.clock.advance(20 * compiled)
            loop = super().evaluate(first, count)
            return budget.Loop(loop.steps, loop.metrics, compiled, loop.exhausted)

    run = simulate(device=Compiles, step_secs=1, eval_secs=8, time_budget=70)
    assert run.evaluated_at == [run.result.step]
    assert 66 < run.ended_at <= 70


def test_a_step_that_may_not_fit_is_not_begun_in_this_job_or_the_next():
    long_steps = {"step_secs": 30, "compile_secs": 0.1}
    for step in (1, 2):
        run = simulate(time_budget=45, **long_steps)
        assert (run.result.step, run.ended_at) == (step, 30.1)
    run = Simulation(time_budget=10, **long_steps)
    with pytest.raises(UsageError, match=r"a step took 30\.1s in the last job"):
        run.run()
    assert run.ended_at == 0


def test_a_job_whose_compiling_takes_all_its_time_is_an_error():
    class Slow(Device):
        def prepare(self, engine):
            self.clock.advance(60)

    with pytest.raises(UsageError, match="too small to take a step"):
        simulate(device=Slow, time_budget=60)
    assert (summary()["exit_status"], summary()["finished"]) == (1, False)


def test_a_limit_that_passes_during_start_up_ends_the_job_with_no_rehearsal():
    class Slow(Device):
        def seek(self, step):
            self.clock.advance(41)
            return iter(())

    run = Simulation(device=Slow, time_budget=40, eval_secs=15, save_secs=5)
    with pytest.raises(UsageError, match="start-up took 41s"):
        run.run()
    assert run.ended_at == 41


class SlowEnd(Hook):
    def after_launch(self, engine):
        engine.runner.clock.advance(8)


def test_a_slow_last_hook_is_remembered_or_reserved_by_hand():
    options = {"step_secs": 1, "time_budget": 60}
    assert [simulate(hooks=[SlowEnd()], **options).ended_at for _ in range(3)] == [67, 57, 57]
    assert simulate(hooks=[SlowEnd()], reserve="8s", model_dir="b", **options).ended_at == 59


@pytest.fixture
def slow_store(monkeypatch):
    """Makes each write of the engine's take a time for the request, and a time for each MB."""

    def slow_down(run, request_secs, megabyte_secs):
        def sync(location):
            if not location.is_folder() and "/.draft-" in location.url:
                run.clock.advance(request_secs + megabyte_secs * location.size() / 1e6)

        monkeypatch.setattr(Location, "sync", sync)
        return run.run()

    return slow_down


def test_a_slow_stores_small_writes_are_reserved(slow_store):
    run = slow_store(Simulation(step_secs=1, eval_secs=1, time_budget=100), 0.4, 0)
    assert run.evaluated_at == [run.result.step]
    assert 85 < run.ended_at <= 100


def test_state_that_a_hook_gains_midway_is_reserved(slow_store):
    class KeepsWeights(Hook):
        best = None

        def after_loop(self, engine):
            self.best = np.zeros(10**6) if engine.iter > 20 else None

        def get_state(self):
            return self.best

    run = slow_store(Simulation(step_secs=1, time_budget=100, hooks=[KeepsWeights()]), 0, 1)
    assert 96 < run.ended_at <= 100


@pytest.mark.parametrize(
    "options",
    [
        {"save_secs": 12, "checkpoint_every": "10s"},
        {"eval_secs": 12, "eval_every": "10s"},
        {"save_secs": 6, "checkpoint_every": "10s", "eval_secs": 6, "eval_every": "7s"},
    ],
)
def test_what_is_due_by_the_clock_leaves_half_of_the_time_to_training(options, caplog):
    run = simulate(step_secs=1, time_budget=900, **options)
    assert 0.5 <= run.result.goodput < 0.6
    assert "at least half of the time" in caplog.text


def test_what_is_due_at_a_step_is_never_put_off():
    run = simulate(step_secs=1, save_secs=12, checkpoint_every="3steps,10s", max_steps=12)
    assert set(run.saved_at) >= {3, 6, 9, 12}


def test_steps_that_slow_down_alone_cost_neither_the_evaluation_nor_the_budget():
    for folder, slow_from in [("early", 3), ("midway", 3000)]:
        run = simulate(
            step_secs=lambda step, since=slow_from: 0.1 if step < since else 0.5,
            eval_secs=60,
            time_budget=600,
            model_dir=folder,
        )
        assert run.evaluated_at == [run.result.step]
        assert 580 < run.ended_at <= 600


@pytest.mark.parametrize("frozen", ["save", "step", "hook"])
def test_a_freeze_in_one_job_does_not_block_the_next(frozen):
    class Freezes(Device):
        def save(self, folder):
            self.clock.advance(100 * (frozen == "save" and self.step > 0))
            super().save(folder)

    class Hangs(Hook):
        def after_launch(self, engine):
            engine.runner.clock.advance(100 * (frozen == "hook"))

    def step_secs(step):
        return 90 if (frozen, step) == ("step", 20) else 1

    simulate(device=Freezes, step_secs=step_secs, hooks=[Hangs()], time_budget=60)
    done = [sum(simulate(step_secs=1, time_budget=60).loop_sizes) for _ in range(2)]
    assert done == [59 if frozen == "step" else 30, 59]


def test_a_whole_evaluation_replaces_the_guess_from_a_few_cold_batches():
    options = {"step_secs": 1, "time_budget": 300, "eval_every": "100steps"}
    run = simulate(eval_secs=lambda step: 10 if step else 25, **options)
    assert run.result.costs["eval"] == pytest.approx(10)
    assert 296 < run.ended_at <= 300


def test_a_runners_worker_state_is_part_of_the_rehearsed_save():
    class Slow(Device):
        def worker_state(self):
            self.clock.advance(8)

    assert 96 < simulate(device=Slow, step_secs=1, time_budget=100).ended_at <= 100
