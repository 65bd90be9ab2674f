"""Whatever one worker alone sees or is asked, both make the same calls and end the same way."""

import datetime
import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import budget
from budget.stops import Stop
from tests.cluster import OutOfStep, PeerKilled, kill, run_pair, signal
from tests.simulation import At, Device, Killed, column, contents, summary

QUICK = {"step_secs": 0.01, "save_secs": 0.1, "eval_secs": 0.2, "date_error": -3600}
SLOW = {"step_secs": 0.03, "save_secs": 0.3, "eval_secs": 0.9, "clock_speed": 1.02, "head_start": 2}
BY_TIME = {"eval_every": "5s", "checkpoint_every": "7s"}


either_worker = pytest.mark.parametrize("who", ["chief", "other"])
with_ample_time_or_no_limit = pytest.mark.parametrize("ample", ["1h", None])


def skewed(who="chief", only=None, **shared):
    """Runs a quick chief and a slow other worker. Only `who` gets the options in `only`."""
    options = {"chief": QUICK, "other": SLOW}
    options[who] = options[who] | (only or {})
    return run_pair(**options, **shared)


def fail(engine):
    raise budget.UsageError("The hook's own.")


def ending(member):
    result = member.result
    return result.stop_reason, result.exit_status, result.step, result.saved_step, result.saves


def agreed(pair):
    """Checks that the two did the same, and that the files hold it once. Returns the result."""
    chief, other = pair
    assert (chief.error, other.error) == (None, None)
    assert chief.device.calls == other.device.calls
    assert ending(chief) == ending(other)
    assert chief.result.metrics == other.result.metrics
    if chief.loop_sizes:
        assert chief.device.step == summary()["saved_step"] == chief.result.step
        ends = list(itertools.accumulate(column("run/loops.csv", "steps")))
        assert (column("run/loops.csv", "step"), ends[-1]) == (ends, chief.result.step)
        assert chief.evaluated_at == sorted(set(chief.evaluated_at))
    return chief.result


def saves(member):
    """The steps at which a worker saved, without the rehearsal before the first."""
    return [call[1] for call in member.device.calls if call[0] == "save" and call[1]]


def test_steps_are_evaluated_and_saved_where_they_are_due():
    pair = skewed(max_steps=300, eval_every="120steps", checkpoint_every="100steps")
    assert agreed(pair).stop_reason == "max_steps"
    assert (pair[0].evaluated_at, saves(pair[1])) == ([120, 240, 300], [100, 200, 300])


def test_what_is_due_by_time_is_due_on_both_though_their_clocks_drift_apart():
    pair = skewed("other", {"clock_speed": 1.5}, max_steps=1500, **BY_TIME)
    assert agreed(pair).finished
    assert len(pair[0].evaluated_at) > 5 and len(saves(pair[1])) > 5


@either_worker
def test_one_workers_hook_saves_and_then_stops_both(who):
    hooks = [
        At(25, lambda engine: engine.request_checkpoint()),
        At(95, lambda engine: engine.request_stop()),
    ]
    pair = skewed(who, {"hooks": hooks}, steps_per_loop=10, max_steps=500)
    result = agreed(pair)
    assert (result.stop_reason, result.finished, pair[0].evaluated_at) == ("requested", True, [95])
    asked, closing = saves(pair[0])
    assert 25 <= asked <= 35 and closing == 95


@either_worker
def test_the_loss_is_low_enough_only_once_it_is_on_both(who):
    def falls_at(first):
        return {"loss": lambda step: 1.0 if step < first else 0.0}

    pair = skewed(who, falls_at(70), **falls_at(50), min_loss=0.5, steps_per_loop=10, max_steps=99)
    assert (agreed(pair).stop_reason, pair[0].result.step) == ("min_loss", 70)


@either_worker
def test_a_jump_in_one_workers_loss_keeps_the_checkpoint_before_it(who):
    only = {"loss": lambda step: 9.0 if step > 100 else 0.1}
    options = {"steps_per_loop": 10, "checkpoint_every": "50steps", "keep_checkpoints": 1}
    agreed(skewed(who, only, loss=lambda step: 0.1, max_steps=200, **options))
    kept = sorted(Path("run/checkpoints").glob("*/weight"))
    assert [path.read_text() for path in kept] == ["100", "200"]


@either_worker
def test_a_score_that_is_not_a_number_on_one_worker_is_never_the_best(who):
    only = {"score": lambda step: float("nan") if step == 20 else step / 1000}
    pair = skewed(who, only, eval_every="10steps", keep_best="accuracy", max_steps=20)
    assert pair[0].result.best["step"] == 10


@either_worker
@pytest.mark.parametrize("cause", ["weights", "hook"])
def test_a_bad_loss_that_only_one_worker_cannot_go_on_from_ends_both(who, cause, monkeypatch):
    def weights_are_finite(worker):
        return cause == "hook" or worker.is_chief != (who == "chief")

    monkeypatch.setattr(Device, "weights_are_finite", weights_are_finite)
    hook = budget.Hook()
    hook.wants_finite_loss = cause == "hook"
    options = {"loss": lambda step: float("nan"), "steps_per_loop": 10, "max_steps": 99}
    chief, other = skewed(who, {"hooks": [hook]}, **options)
    assert ending(chief) == ending(other) == ("non_finite", 3, 10, None, 0)


@either_worker
def test_neither_saves_once_one_workers_loss_is_not_finite(who):
    only = {"loss": lambda step: 1.0 if step < 50 else float("nan")}
    chief, other = skewed(who, only, checkpoint_every="10steps", max_steps=99)
    assert ending(chief) == ending(other) == ("non_finite", 3, 50, 40, 4)


@either_worker
def test_one_workers_time_budget_ends_both_in_time(who):
    pair = skewed(who, {"time_budget": "30s"}, max_steps=10**6, **BY_TIME)
    result = agreed(pair)
    assert (result.stop_reason, result.exit_status) == ("time_budget", 75)
    assert 27 < pair[who == "other"].ended_at <= 30
    assert pair[0].evaluated_at[-1] == result.step


def test_a_date_is_kept_by_the_worker_that_reaches_it_first():
    date = datetime.datetime.fromtimestamp(1_900_000_030, datetime.UTC)
    pair = skewed(deadline=date.isoformat(), max_steps=10**6)
    assert agreed(pair).stop_reason == "deadline"
    assert 27 < pair[1].ended_at <= 30


def test_a_deadline_is_kept_though_the_other_worker_takes_longer_to_save():
    pair = run_pair({"save_secs": 5}, {"time_budget": "30s"}, eval_secs=0.2, max_steps=10**6)
    assert agreed(pair).exit_status == 75
    assert pair[1].ended_at <= 30


@either_worker
@with_ample_time_or_no_limit
def test_both_do_without_an_evaluation_that_one_has_no_time_for(who, ample):
    pair = skewed(who, {"time_budget": "20s", "eval_secs": 40}, time_budget=ample, max_steps=10**6)
    assert agreed(pair).step > 200
    assert pair[0].evaluated_at == []
    assert pair[who == "other"].ended_at <= 20


@either_worker
@with_ample_time_or_no_limit
def test_both_refuse_a_budget_that_is_too_small_for_one(who, ample):
    for member in skewed(who, {"time_budget": 0.5}, time_budget=ample, max_steps=10):
        assert "too small" in str(member.error)
    assert contents() == {}


@either_worker
@with_ample_time_or_no_limit
def test_both_give_up_a_seek_that_one_has_no_time_for(who, ample, monkeypatch):
    agreed(skewed(max_steps=200))
    before = contents()
    options = {"time_budget": ample, "seek_secs": 0.1, "max_steps": 220}
    for member in skewed(who, {"time_budget": "15s"}, data_resume="exact", **options):
        assert "data_resume=exact cannot be kept" in str(member.error)
    assert contents() == before
    monkeypatch.setattr(Device, "has_fair_passes", True)
    assert agreed(skewed(who, {"time_budget": "15s"}, **options)).exact is False


@either_worker
def test_both_save_when_a_hook_fails_on_one(who):
    pair = skewed(who, {"hooks": [At(25, fail)]}, steps_per_loop=10, max_steps=500)
    faulty, other = pair if who == "chief" else reversed(pair)
    assert (str(faulty.error), other.result.exit_status) == ("The hook's own.", 1)
    assert faulty.device.calls == other.device.calls
    assert (summary()["saved_step"], summary()["stop_reason"]) == (25, "error")


def test_workers_that_find_different_checkpoints_both_refuse():
    agreed(skewed(max_steps=10))
    for member in skewed("other", {"model_dir": "elsewhere"}, max_steps=20):
        assert "different checkpoints" in str(member.error)


@pytest.mark.parametrize("head_start", [0, 2])
def test_stages_that_are_shares_of_the_budget_change_and_end_on_the_same_step(head_start):
    def staged(entries):
        def enter(engine):
            entries.append(engine.iter)

        return {"stages": [budget.Stage(share=share, setup=enter) for share in (0.25, 0.25, 0.5)]}

    here, there = [], []
    other = {"step_secs": 0.03, "head_start": head_start, **staged(there)}
    pair = run_pair(staged(here), other, time_budget="40s")
    result = agreed(pair)
    assert (result.stop_reason, result.finished) == ("time_budget", True)
    assert here == there == pytest.approx([0, result.step / 4, result.step / 2], abs=40)
    assert max(member.ended_at for member in pair) <= 40


# A resumed job with a little of everything: a slow seek, two stages, saves and evaluations.
BUSY = {
    "seek_secs": 0.01,
    "stages": [budget.Stage(steps=50), budget.Stage(steps=30)],
    "steps_per_loop": 25,
    "eval_every": "60steps",
    "checkpoint_every": "70steps",
}


def each_moment():
    """Yields the count of calls at each moment of a `BUSY` job, with `run/` ready for that job.

    Then it checks that the next job finishes, once for each state that a folder is left in.
    """
    agreed(skewed(**BUSY, max_steps=30))
    shutil.copytree("run", "begun")
    [chief, _], resumed = skewed(**BUSY), []
    for moment in range(len(chief.device.calls)):
        shutil.rmtree("run")
        shutil.copytree("begun", "run")
        yield moment
        left = [column(f"run/{log}.csv", "step") for log in ("loops", "evals")]
        left += [sorted(path for path in contents() if "tfevents" not in path)]
        left += [summary()[name] for name in ("step", "saved_step", "stop_reason")]
        if left not in resumed:
            resumed.append(left)
            pair = skewed(**BUSY)
            result = agreed(pair)
            assert (result.finished, result.step, pair[0].evaluated_at) == (True, 80, [30, 60, 80])


@either_worker
def test_a_signal_to_one_worker_at_any_moment_stops_both_and_loses_nothing(who):
    statuses = []
    for moment in each_moment():
        pair = skewed(who, {"events": {moment: signal(Stop.PREEMPTED)}}, **BUSY)
        statuses.append(agreed(pair).exit_status)
        # The loop that was being agreed on may still run.
        assert sum(call[0] == "train" for call in pair[0].device.calls[moment:]) <= 1
    # Only the very end of the job is too late for it.
    assert statuses == sorted(statuses, reverse=True)
    assert statuses.count(143) > 0.8 * len(statuses)


@either_worker
def test_a_kill_of_one_worker_at_any_moment_leaves_a_run_that_both_resume(who):
    for moment in each_moment():
        pair = skewed(who, {"events": {moment: kill}}, **BUSY)
        victim, survivor = pair if who == "chief" else reversed(pair)
        assert isinstance(victim.error, Killed)
        assert isinstance(survivor.error, PeerKilled) or survivor.result.step == 80


def random_worker(rng):
    step_secs, jitter = rng.uniform(0.005, 0.05), random.Random(rng.random())
    return {
        "step_secs": lambda step: step_secs * jitter.uniform(0.8, 1.2),
        "compile_secs": rng.uniform(0, 1),
        "save_secs": rng.uniform(0, 0.5),
        "eval_secs": rng.uniform(0.1, 1.5),
        "seek_secs": rng.uniform(0.0001, 0.002),
        "clock_speed": rng.uniform(0.9, 1.1),
        "head_start": rng.uniform(0, 3),
        "date_error": rng.uniform(-3600, 3600),
    }


@pytest.mark.parametrize("seed", range(12))
def test_a_run_of_jobs_that_end_at_random_reaches_its_end(seed):
    rng = random.Random(seed)
    shared = {
        "epoch": 70,
        "epoch_is_known": rng.random() < 0.5,
        "stages": [budget.Stage(epochs=2), budget.Stage(steps=260), budget.Stage(epochs=4)],
        "eval_every": rng.choice(["150steps", "2epochs", "4s", "250steps,6s"]),
        "checkpoint_every": rng.choice(["90steps", "1epoch", "3s"]),
        "time_budget": "20s",
    }
    for _ in range(30):
        workers = [random_worker(rng), random_worker(rng)]
        event = rng.choice([kill, signal(Stop.PREEMPTED), signal(Stop.WARNED), None])
        rng.choice(workers)["events"] = {rng.randrange(100): event}
        pair = run_pair(*workers, **shared)
        assert max(member.ended_at for member in pair) <= 20
        if not any(isinstance(member.error, Killed) for member in pair) and agreed(pair).finished:
            break
    assert (summary()["stop_reason"], summary()["step"]) == ("max_epochs", 630)


class Keeps(budget.Hook):
    restored = None

    def __init__(self, name, state):
        super().__init__(name)
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.restored = state


@pytest.mark.parametrize("every", ["7steps", "1h"], ids=["behind", "at once"])
def test_each_worker_gets_its_own_state_back(every, monkeypatch):
    def background_save(worker):
        return lambda folder, step=worker.step: Path(folder, "weight").write_text(str(step))

    def restore_worker_state(worker, state):
        worker.generator = state

    def job(last):
        hooks = [
            [Keeps("same", np.ones(1 << 19)), Keeps("own", {"seen": np.arange(index + 2)})]
            for index in range(2)
        ]
        options = {"max_steps": last, "checkpoint_every": every}
        return hooks, run_pair({"hooks": hooks[0]}, {"hooks": hooks[1]}, **options)

    monkeypatch.setattr(Device, "background_save", background_save)
    monkeypatch.setattr(Device, "worker_state", lambda worker: [worker.index, worker.step])
    monkeypatch.setattr(Device, "restore_worker_state", restore_worker_state)
    job(14)
    hooks, pair = job(20)
    assert [member.device.generator for member in pair] == [[0, 14], [1, 14]]
    assert [own.restored["seen"].tolist() for _, own in hooks] == [[0, 1], [0, 1, 2]]
    assert [same.restored.sum() for same, _ in hooks] == [1 << 19] * 2
    assert pair[0].result.exact


def test_a_workers_state_that_is_too_large_to_gather_makes_the_run_inexact():
    hooks = [{"hooks": [Keeps("own", np.full(1 << 19, index))]} for index in range(2)]
    result = agreed(run_pair(*hooks, max_steps=5))
    assert (result.exact, "is over 1 MiB" in result.changes[0]) == (False, True)


@pytest.mark.parametrize(
    ("only", "topics"),
    [
        ({"eval_every": "5steps"}, ["what follows step 5", "a stop"]),
        ({"epoch": 7, "epoch_is_known": False}, ["the loop that ended at step"] * 2),
    ],
)
def test_workers_at_different_agreements_both_say_so_and_save_nothing(only, topics):
    pair = skewed("other", only, max_steps=10, steps_per_loop=5, compares_places=False)
    for member, topic in zip(pair, topics, strict=True):
        assert f"out of step: this one is about to agree on {topic}" in str(member.error)
    assert summary()["saved_step"] is None


def test_the_simulation_notices_workers_at_different_agreements():
    with pytest.raises(OutOfStep, match=r"is at .*agree.*and the other at .*agree"):
        skewed("other", {"eval_every": "5steps"}, max_steps=10)


def test_the_simulation_notices_a_worker_that_is_left_waiting():
    def one_more(engine):
        engine.runner.export = lambda folder: engine.runner.agree([0])

    hook = budget.Hook()
    hook.after_launch = one_more
    with pytest.raises(OutOfStep, match="the other has ended"):
        skewed("other", {"hooks": [hook]}, max_steps=10)
