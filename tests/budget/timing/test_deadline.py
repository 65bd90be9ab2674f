import datetime
import random
import re
import sys

import pytest

from budget import Engine, Hook, Loop, ManualClock, UsageError
from budget.stops import Stop
from budget.timing.deadline import Deadline
from budget.timing.reserve import Reserve
from tests.simulation import Device, Simulation, column, rows, simulate

WALL = 1_900_000_000


def test_loops_settle_on_the_target_and_follow_a_change_of_speed():
    run = simulate(
        step_secs=lambda step: 0.01 if step < 302 else 0.05, compile_secs=30, max_steps=562
    )
    assert run.loop_sizes == [1, 1, 100, 100, 100, *[23] * 3, *[20] * 9, 11]
    assert column("run/loops.csv", "cut_by", str)[4:9] == ["", *["target"] * 3, ""]
    assert run.result.time_secs["compile"] == pytest.approx(30.01)


@pytest.mark.parametrize("seed", range(3))
def test_no_loop_runs_long_on_a_machine_whose_speed_comes_and_goes(seed):
    rng = random.Random(seed)
    speeds = [rng.choice([0.001, 0.002, 0.005]) for _ in range(20)]
    simulate(step_secs=lambda step: speeds[step // 1000], target_loop_secs=0.5, max_steps=20_000)
    assert max(column("run/loops.csv", "loop_secs", float)) <= 0.6
    assert sum(column("run/loops.csv", "steps")) == 20_000


class Uninterruptible(Device):
    can_interrupt = False


@pytest.mark.parametrize("options", [{"steps_per_loop": 100}, {"device": Uninterruptible}])
def test_a_loop_of_a_named_size_or_of_many_workers_runs_to_its_end(options):
    run = simulate(step_secs=lambda step: 0.01 if step < 150 else 0.05, max_steps=400, **options)
    assert run.loop_sizes.count(100) >= 3


class Starved(Device):
    """The batch of each step in `waits` is that late, and an interrupt ends the wait for it."""

    waits = due = None

    def train(self, steps):
        self.interrupted, done, waited = False, 0, 0.0
        while done < steps and not self.interrupted:
            self.due = self.due or self.clock.now() + self.waits.get(self.step, 0)
            is_there = self.clock.now() >= self.due
            self.clock.advance(0.01)
            if is_there:
                self.step, self.due, done = self.step + 1, None, done + 1
            else:
                waited += 0.01
        self.loop_sizes.append(done)
        return Loop(done, {"loss": 1.0}, input_wait_secs=waited)


def starved(waits, **options):
    return simulate(device=type("Starved", (Starved,), {"waits": waits}), **options)


@pytest.mark.parametrize("step", [201, 250])
def test_a_long_wait_for_input_ends_one_loop_empty_and_all_of_it_is_in_the_log(step):
    run = starved({step: 5}, max_steps=600, time_budget=60)
    assert run.loop_sizes.count(0) == 1
    assert sum(column("run/loops.csv", "input_wait_secs", float)) == pytest.approx(5, abs=0.02)
    in_rows = sum(column("run/loops.csv", "loop_secs", float))
    assert in_rows == pytest.approx(run.result.time_secs["train"])


@pytest.mark.parametrize(("step", "secs"), [(6001, 30), (6050, 30), (7550, 4), (8550, 1.5)])
@pytest.mark.parametrize("is_of_input", [True, False])
def test_one_stall_is_not_taken_for_a_slow_machine(step, secs, is_of_input):
    options = {"time_budget": 120, "save_secs": 10}
    if is_of_input:
        run = starved({step: secs}, **options)
    else:
        run = simulate(step_secs=lambda at: secs if at == step else 0.01, **options)
    assert 116 < run.ended_at < 120 and len(run.loop_sizes) < 120


def test_loops_stay_short_when_every_batch_takes_longer_than_the_target():
    run = starved(dict.fromkeys(range(250, 999), 2), time_budget=60)
    assert max(column("run/loops.csv", "loop_secs", float)) < 4.1 and run.ended_at < 60


def test_input_that_hangs_is_waited_for_only_until_the_reserve():
    run = starved({250: 1e9}, time_budget=30)
    assert (run.result.step, run.result.saved_step) == (250, 250) and 29 < run.ended_at < 30


def test_the_last_loops_shrink_to_fit():
    run = simulate(step_secs=1, target_loop_secs=30, time_budget=100)
    assert run.loop_sizes == [1, 30, 30, 30, 7, 1]
    assert column("run/loops.csv", "cut_by", str)[-2:] == ["deadline", "deadline"]
    assert (run.ended_at, run.result.stop_reason, run.result.exit_status) == (99, "time_budget", 0)


def test_start_up_and_the_measured_save_come_out_of_the_budget():
    run = simulate(step_secs=1, startup_secs=30, save_secs=5, time_budget=100)
    assert (run.saved_at, run.ended_at) == ([58], 98)  # The rehearsed save took 5 s as well.


def test_time_is_kept_for_the_closing_evaluation_and_the_exit():
    run = simulate(step_secs=1, eval_secs=20, time_budget=100, host={"exit_secs": 3})
    assert run.evaluated_at == [67]
    assert run.ended_at == 91


def test_a_loop_that_overruns_is_interrupted_between_steps():
    run = simulate(
        step_secs=lambda step: 0.01 if step < 50 else 0.1, target_loop_secs=10, time_budget=20
    )
    assert rows("run/loops.csv")[-1]["cut_by"] == "interrupt"
    assert 19 < run.ended_at < 20


def test_a_due_evaluation_that_does_not_fit_is_skipped_and_runs_first_on_resume(caplog):
    class Slowed(Device):
        def train(self, steps):
            self.clock.advance(50 * (self.step == 4))
            return super().train(steps)

    options = {"step_secs": 1, "eval_secs": 30, "eval_every": "5steps", "max_steps": 8}
    first = simulate(device=Slowed, time_budget=63, **options)
    assert "Skipping the evaluation" in caplog.text
    assert (first.saved_at, first.evaluated_at, first.ended_at) == ([5], [], 61)
    assert simulate(**options).evaluated_at == [5, 8]


def test_an_evaluation_that_overruns_is_cut_off_in_time_to_save(caplog):
    run = simulate(
        step_secs=1,
        eval_secs=lambda step: 1 + step / 2,
        eval_every="20steps",
        time_budget=65,
        save_secs=16,
    )
    assert "cut off" in caplog.text
    assert (run.saved_at, run.evaluated_at) == ([20], [])
    assert run.ended_at <= 65


def test_saving_beats_evaluating_when_both_cannot_fit(caplog):
    run = simulate(step_secs=1, eval_secs=100, time_budget=60)
    assert (run.saved_at, run.evaluated_at) == ([39], [])
    assert "leaves no time to train" in caplog.text


def test_a_budget_too_small_to_start_says_how_long_start_up_took():
    run = Simulation(startup_secs=12, time_budget=5)
    with pytest.raises(UsageError, match=r"of 5s is too small .* start-up took 12s"):
        run.run()
    assert not run.folder.exists()


def test_the_earliest_limit_wins(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(WALL + 40))
    assert simulate(step_secs=1, time_budget=90, model_dir="a").result.step == 39
    deadline = datetime.datetime.fromtimestamp(WALL + 20, datetime.UTC).isoformat()
    result = simulate(step_secs=1, deadline=deadline, max_steps=99, model_dir="b").result
    assert (result.step, result.stop_reason, result.exit_status) == (19, "deadline", 75)
    assert not result.finished


def test_a_past_deadline_and_slurm_without_a_folder_are_refused(monkeypatch):
    with pytest.raises(UsageError, match="in the future"):
        simulate(deadline="2001-01-01T00:00")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("PATH", "")  # No real `squeue` is asked.
    with pytest.raises(UsageError, match="required under Slurm"):
        Engine(Device(None))


def test_each_job_has_its_own_budget_and_the_total_spans_them():
    assert simulate(step_secs=1, time_budget=60.5).result.step == 60
    assert simulate(step_secs=1, time_budget=60.5).result.step == 120
    options = {
        "step_secs": 1,
        "startup_secs": 10,
        "time_budget": 60.5,
        "total_time_budget": 100.5,
        "model_dir": "b",
    }
    results = [simulate(**options).result for _ in range(3)]
    assert [(result.step, result.exit_status) for result in results] == [(50, 75), (80, 0), (80, 0)]
    assert results[1].stop_reason == "total_time_budget"


@pytest.mark.parametrize("seed", range(40))
def test_any_job_ends_on_time_saved_evaluated_and_accounted_for(seed):
    rng = random.Random(seed)
    base, eval_secs, save_secs = rng.uniform(0.05, 1), rng.uniform(0, 8), rng.uniform(0, 4)
    run = simulate(
        step_secs=lambda step: base * rng.uniform(0.8, 1.2),
        call_secs=rng.uniform(0, 0.1),
        compile_secs=rng.uniform(0, 10),
        startup_secs=rng.uniform(0, 20),
        eval_secs=eval_secs,
        save_secs=save_secs,
        target_loop_secs=rng.uniform(0.5, 60),
        checkpoint_every="37steps",
        time_budget=100,
    )
    assert 100 - 2 - 0.25 * eval_secs - 1.25 * save_secs <= run.ended_at <= 100
    assert run.saved_at[-1] == run.evaluated_at[-1] == run.result.step
    assert sum(run.result.time_secs.values()) == pytest.approx(run.ended_at)


def test_the_log_line_is_readable_for_quick_and_slow_steps(caplog):
    simulate(step_secs=5e-5, target_loop_secs=0.1, max_steps=2001, model_dir="a")
    simulate(step_secs=lambda step: 5 + step / 5, target_loop_secs=10, max_steps=2, model_dir="b")
    lines = [
        dict(re.findall(r"(\w+)=(\S+)", line)) for line in caplog.messages if "next_steps" in line
    ]
    assert lines[1] == {
        "step": "2001",
        "loss": "0.0004998",
        "target_runtime": "100ms",
        "last_runtime": "100ms",
        "mean_runtime": "50ms",
        "last_step_time": "50us",
        "std_step_time": "0s",
        "mean_step_time": "50us",
        "delta_steps": "0",
        "prev_steps": "2000",
        "next_steps": "2000",
    }
    assert lines[3]["std_step_time"] == "100ms"  # Of two steps, of 5 s and 5.2 s.
    assert (lines[2]["mean_step_time"], lines[2]["delta_steps"]) == ("5s", "1")


def test_a_silent_call_is_reported_with_the_stacks(caplog, capfd):
    simulate(step_secs=lambda step: 6 if step == 20 else 0.01, stall_timeout=5, max_steps=30)
    assert caplog.text.count("Stalled") == 1
    assert "most recent call first" in capfd.readouterr().err


def test_time_is_kept_for_a_hook_that_is_slow_again_and_again():
    class Slow(Hook):
        def after_train_epoch(self, engine):
            engine.runner.clock.advance(3)

    assert 17 < simulate(epoch=100, time_budget=22, hooks=[Slow()]).ended_at <= 22


def test_a_limit_that_a_hook_sets_at_launch_also_puts_training_before_a_long_evaluation():
    class Timer(Hook):
        def before_launch(self, engine):
            engine.limit_time(10.5)

    run = simulate(hooks=[Timer()], step_secs=1, eval_secs=60)
    assert (run.result.step, run.evaluated_at) == (10, [])


def test_the_watch_sees_a_limit_either_before_or_after_a_move(monkeypatch):
    """It looks between any two lines of the move, as another thread may."""
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(WALL + 100))
    deadline, seen = Deadline(ManualClock(WALL), 0, Reserve(), 100, None), set()

    def look(frame, event, argument):
        seen.add((deadline.at, deadline.hard_at))
        return look

    before = sys.gettrace()
    sys.settrace(look)
    try:
        moved = [deadline.move(-30), deadline.move(20)]
    finally:
        sys.settrace(before)
    assert moved == [[Stop.TIME_BUDGET, Stop.DEADLINE]] * 2
    assert seen == {(100, 100), (70, 70), (90, 90)}
