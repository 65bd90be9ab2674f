"""`anneal` and `tune_rate`."""

import shutil

import numpy as np
import pytest

import budget
from budget import UsageError
from tests.learner import Learner, annealed, by_hand, in_jobs, poison
from tests.simulation import At, Device, Killed, column, contents, simulate


@pytest.mark.parametrize("steps_per_loop", [None, 1, 7])
@pytest.mark.parametrize("limit", [{}, {"time_budget": 5}], ids=["no limit", "a near limit"])
def test_where_steps_end_the_run_it_is_exact_whatever_the_loops_and_stops(steps_per_loop, limit):
    job = in_jobs([1, 50, 100], anneal=True, max_steps=300, steps_per_loop=steps_per_loop, **limit)
    assert job.weights.tobytes() == by_hand(300, factor=annealed(300)).tobytes()
    assert (job.result.exact, job.result.stop_reason) == (True, "max_steps")


def test_a_slow_compile_does_not_hand_the_run_to_the_clock():
    slow_start = lambda run: 0.01 if run.step else 20  # noqa: E731
    job = Learner(anneal=True, max_epochs=5, time_budget=60, step_secs=slow_start)
    assert (job.result.exact, job.result.step) == (True, 485)


@pytest.mark.parametrize("cap", [None, 10**6])
def test_by_the_clock_the_rate_rises_and_is_at_zero_as_the_time_ends(cap):
    job = Learner(anneal=True, time_budget=30, max_steps=cap, eval_every="5s")
    factors = np.array([factor for _, factor, _ in job.seen])
    assert factors.argmax() == pytest.approx(0.05 * len(factors), rel=0.1)
    assert (factors.max() > 0.98, factors[-1] < 0.005, (factors == 0).sum() < 9) == (True,) * 3
    assert (job.result.finished, job.result.exact, job.clock.now() < 30) == (True, False, True)


def test_it_carries_on_over_a_restart_and_ends_with_the_first_jobs_time():
    first = Learner(anneal=True, time_budget=30, stop_after=1500)
    second = Learner(anneal=True, time_budget=30)
    assert second.seen[0][1] == pytest.approx(first.seen[-1][1], abs=0.01)
    assert (second.seen[-1][1] < 0.005, second.result.finished) == (True, True)
    assert second.result.elapsed_secs == pytest.approx(30, abs=1)


def test_a_run_that_was_not_annealed_is_over_the_job_that_first_asks():
    Learner(time_budget=10)
    job = Learner(anneal=True, time_budget=20)
    assert (len(job.seen) > 1900, job.seen[-1][1] < 0.005) == (True, True)
    assert "anneal has changed" in " ".join(job.result.changes)


def test_a_finished_run_is_not_passed_off_for_an_annealed_one_nor_a_longer_one_for_exact():
    Learner(max_steps=50)
    with pytest.raises(UsageError, match="anneal has changed"):
        Learner(max_steps=50, anneal=True)
    Learner(max_steps=50, anneal=True, model_dir="other")
    assert Learner(max_steps=90, anneal=True, model_dir="other").result.exact is False


def test_what_cannot_anneal_is_refused_and_leaves_nothing():
    with pytest.raises(UsageError, match="none is known"):
        Learner(anneal=True)
    with pytest.raises(UsageError, match="anneal cannot serve: the runner has no pace"):
        simulate(anneal=True, max_steps=9)
    with pytest.raises(UsageError, match=r"rewind goes back .* the runner has no skip"):
        simulate(rewind=1, max_steps=9)
    assert contents() == {}
    with (
        pytest.raises(UsageError, match="nothing uses its factor"),
        budget.Run("run", state={}, anneal=True, max_steps=9) as run,
    ):
        for _ in run.batches(range(3)):
            pass
    assert run.step == 1


@pytest.mark.parametrize("given", [1e-3, 3e-2, 0.9])
def test_from_a_rate_30_times_off_the_peak_is_found_in_a_third_of_the_time(given):
    job = Learner(given, tune_rate=True, time_budget=30)
    [won] = [trial for trial in job.result.trials if trial["outcome"] == "won"]
    assert 0.02 < won["learning_rate"] == pytest.approx(given * won["factor"], rel=0.01)
    assert won["learning_rate"] < 0.35
    assert job.result.metrics["val_loss"] < 0.1
    assert 0 < job.result.time_secs["tuning"] < 10 and job.clock.now() < 30
    real = [factor for _, factor, is_trial in job.seen if not is_trial]
    assert (max(real) > 0.98 * won["factor"], real[-1] < 0.005 * won["factor"]) == (True, True)


def test_trials_have_equal_steps_unless_hopeless_and_leave_no_trace():
    class Watcher(budget.Hook):
        seen = ()

        def after_loop(self, engine):
            self.seen += (engine.iter,)

    options = {"max_steps": 1120, "eval_every": "100steps", "keep_best": "val_loss"}
    job = Learner(3.0, tune_rate=True, hooks=[watcher := Watcher()], **options)
    lengths = {(one["outcome"] == "hopeless", one["steps"]) for one in job.result.trials}
    assert {steps for is_hopeless, steps in lengths if not is_hopeless} == {40}
    assert {steps for is_hopeless, steps in lengths if is_hopeless} == {20}
    assert list(watcher.seen) == column("run/loops.csv", "step") == sorted({*watcher.seen})
    assert column("run/evals.csv", "step") == [*range(100, 1101, 100), 1120]
    wanted = by_hand(1120, 3.0, factor=lambda step: job.result.rate_factor * annealed(1120)(step))
    assert (job.weights.tobytes(), job.result.exact) == (wanted.tobytes(), True)


@pytest.mark.parametrize("is_killed", [False, True])
def test_tuning_that_is_cut_off_goes_on_to_the_same_result(is_killed):
    def kill(job, run):
        if len(job.seen) == 150:
            shutil.copytree("run", "as killed")
            raise Killed

    options = {"tune_rate": True, "max_steps": 1120}
    unbroken = Learner(1e-3, model_dir="unbroken", **options)
    if is_killed:
        with pytest.raises(Killed):
            Learner(1e-3, body=kill, **options)
        options["model_dir"] = "as killed"
    else:
        assert not Learner(1e-3, stop_after=150, **options).weights.any()
    job = Learner(1e-3, **options)
    assert job.weights.tobytes() == unbroken.weights.tobytes()
    assert job.result.trials == unbroken.result.trials
    assert len(job.seen) < len(unbroken.seen) - 100


def test_a_run_too_short_for_trials_says_so_and_anneals(caplog):
    job = Learner(tune_rate=True, max_steps=50)
    assert job.weights.tobytes() == by_hand(50, factor=annealed(50)).tobytes()
    assert "too short for trials" in caplog.text


def test_a_break_in_a_trial_is_refused_and_so_is_a_generator():
    options = {"state": {}, "tune_rate": True, "max_steps": 999}
    with pytest.raises(UsageError, match="within a trial"), budget.Run("a", **options) as run:
        for _ in run.batches(range(3)):
            break
    with pytest.raises(UsageError, match="a generator"), budget.Run("b", **options) as run:
        next(run.batches(iter(range(3))))


class Scaled(Device):
    scales_rate = True


def test_a_hook_sees_the_factor():
    seen = []
    hooks = [At(step, lambda engine: seen.append(engine.rate_factor)) for step in (2, 50)]
    simulate(device=Scaled, anneal=True, max_steps=100, hooks=hooks)
    assert seen == pytest.approx([0.5, 0.495 / 0.95])


def test_a_bad_batch_is_left_out_of_the_trials_and_of_the_run():
    job = Learner(1e-3, poison(25), tune_rate=True, rewind=1, max_steps=1120)
    assert (job.result.rate_factor > 9, job.result.rewinds[0]["step"]) == (True, 25)
    assert None not in [trial["loss"] for trial in job.result.trials]


def test_an_end_that_annealing_could_not_follow_is_refused_or_named(caplog):
    class Unknown:
        def __iter__(self):
            return iter(range(3))

    with (
        pytest.raises(UsageError, match="length of an epoch is not known"),
        budget.Run("a", state={}, anneal=True, max_epochs=2, time_budget="1h") as run,
    ):
        next(run.batches(Unknown()))
    with pytest.raises(UsageError, match="a later stage has a setup"):
        Learner(tune_rate=True, stages=[budget.Stage(steps=500), budget.Stage(steps=9, setup=id)])
    Learner(anneal=True, max_steps=1000, stop_when=budget.MaxIteration(100))
    assert "after 10% of its annealing" in caplog.text
