"""Requests from another process, at exact times on a manual clock."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import budget
from budget.store.files import Location
from budget.store.mailbox import Action, Mailbox, Outcome, Request
from tests.cluster import run_pair
from tests.simulation import At, Device, Simulation, column, kill_at, simulate, summary


class Asks(At):
    """Leaves a request once `step` steps are done. On this clock, to find it and to cut the loop
    take a step each.
    """

    def __init__(self, step, action, secs=0.0, job=None):
        def ask(engine):
            if engine.runner.is_chief:
                self.mailbox = Mailbox(root := Location.at(engine.model_dir))
                live = json.loads((root / "summary.json").read())["live"]
                self.ticket = self.mailbox.ask(Request(job or live["job"], action, secs), step)

        super().__init__(step, ask)

    answer = property(lambda self: self.mailbox.read_answer(self.ticket))


def steered(*requests, **options):
    return simulate(hooks=requests, **{"step_secs": 1, "target_loop_secs": 50} | options)


@pytest.mark.parametrize("folder", ["run", "memory://steered"])
def test_a_checkpoint_cuts_the_loop_in_hand_and_is_made_once(folder):
    ask = Asks(10, Action.CHECKPOINT)
    run = steered(ask, max_steps=100, step_secs=5, target_loop_secs=500, model_dir=folder)
    assert ask.answer.text == "The checkpoint of step 12 is complete."
    assert (run.result.saves, ask.mailbox.tickets("request")) == (2, [])


def test_an_evaluation_is_logged_and_changes_nothing_of_the_run():
    ask, seen = Asks(10, Action.EVALUATE), []

    class Watches(budget.Hook):
        def after_val_epoch(self, engine):
            seen.append(engine.iter)

    options = {"eval_secs": 1, "eval_every": "20steps", "patience": 2, "score": lambda step: 0.5}
    run = steered(ask, Watches(), **options)
    assert ask.answer.text == "At step 12: val_loss=0.5 val_accuracy=0.5"
    assert (run.evaluated_at, seen) == ([12, 20, 40, 60], [20, 40, 60])
    assert run.result.step == steered(model_dir="plain", **options).result.step


def test_an_evaluation_without_data_is_refused_and_the_job_goes_on():
    ask = Asks(10, Action.EVALUATE)
    assert steered(ask, max_steps=30).result.step == 30
    assert ask.answer.outcome is Outcome.REFUSED


def test_a_pause_saves_and_the_same_command_resumes():
    paused = steered(Asks(10, Action.PAUSE), max_steps=30, eval_secs=1)
    assert (paused.result.exit_status, paused.result.stop_reason) == (76, "paused")
    assert (paused.saved_at, paused.evaluated_at) == ([12], [])
    assert steered(max_steps=30, eval_secs=1).result.step == 30


def test_a_stop_finishes_the_run_saved_and_evaluated():
    run = steered(Asks(10, Action.STOP), max_steps=30, eval_secs=1)
    assert (run.result.exit_status, run.saved_at, run.evaluated_at) == (0, [12], [12])


@pytest.mark.parametrize(("secs", "steps"), [(0, 99), (60, 159), (-40, 59), (-500, 12)])
def test_extend_moves_the_end_but_leaves_time_to_close(secs, steps):
    asks = [Asks(10, Action.EXTEND, secs)] if secs else []
    run = steered(*asks, time_budget=100)
    assert (run.result.step, run.result.exit_status) == (steps, 0)


def test_extend_never_passes_the_schedulers_limit(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(1_900_000_000 + 130))
    first, second = Asks(10, Action.EXTEND, 60), Asks(20, Action.EXTEND, 60)
    assert steered(first, second, time_budget=100).result.step == 129
    assert "by 30s. The scheduler's own limit allows no more." in first.answer.text
    assert second.answer.outcome is Outcome.REFUSED


def test_extend_with_no_limit_is_refused():
    ask = Asks(10, Action.EXTEND, 60)
    steered(ask, max_steps=20)
    assert ask.answer.text == "The job has no time limit to move."


@pytest.mark.parametrize("limit", ["time_budget", "total_time_budget"])
@pytest.mark.parametrize("secs", [100, -30])
def test_extend_bends_the_share_of_the_budget_with_no_jump(limit, secs):
    shares = []

    class Watches(budget.Hook):
        def before_loop(self, engine):
            shares.append(engine.budget_share)

    steered(Asks(50, Action.EXTEND, secs), Watches(), target_loop_secs=1, **{limit: 100})
    rises = [later - earlier for earlier, later in itertools.pairwise(shares)]
    assert rises[:50] == pytest.approx([1 / 99.7] * 50)
    assert rises[51:] == pytest.approx([(1 - 51 / 99.7) / (48.7 + secs)] * (47 + secs))


def test_an_extended_total_outlives_a_kill_until_another_total_is_given():
    options = {"step_secs": 1, "total_time_budget": 100}
    kill_at(30, hooks=[Asks(10, Action.EXTEND, 60)], **options)
    assert 158 < simulate(**options).result.elapsed_secs <= 160
    assert 198 < simulate(step_secs=1, total_time_budget=200).result.elapsed_secs <= 200


def test_another_total_ends_the_extension_for_good():
    options = {"step_secs": 1, "max_steps": 30}
    simulate(hooks=[Asks(10, Action.EXTEND, 1000)], total_time_budget=100, **options)
    simulate(total_time_budget=200, **options | {"max_steps": 40})
    assert simulate(step_secs=1, total_time_budget=100).result.elapsed_secs <= 100


def test_the_share_ends_at_the_limit_that_is_first_after_an_extension():
    deadline = "2030-03-17T17:48:40+00:00"  # The clock's 120th second.
    run = steered(Asks(10, Action.EXTEND, 1800), time_budget=100, deadline=deadline)
    assert (run.result.step, run.engine.budget_share) == (119, pytest.approx(1, abs=0.01))


def test_an_evaluation_that_gave_way_is_back_after_an_extension():
    run = steered(Asks(5, Action.EXTEND, 600), eval_secs=45, time_budget=60)
    assert run.evaluated_at == [run.result.step]


def test_an_error_in_an_evaluation_on_request_waits_for_the_save():
    def score(step):
        return 1 / (step != 12)

    with pytest.raises(ZeroDivisionError):
        steered(Asks(10, Action.EVALUATE), eval_secs=1, score=score, max_steps=50)
    assert summary()["saved_step"] == 12


def test_a_runners_numpy_values_fit_into_the_heartbeat():
    class Numpy(Device):
        def train(self, steps):
            done = np.int64(super().train(steps).steps)
            return budget.Loop(done, {"loss": np.float32(1)}, np.False_, False, np.float32(0.5))

    beats = []
    steered(At(10, lambda _: beats.append(summary())), device=Numpy, max_steps=20)
    assert beats[0]["live"]["status"]["loop"]["learning_rate"] == 0.5


def test_a_request_to_an_earlier_job_is_refused():
    ask = Asks(10, Action.STOP, job="0123")
    assert steered(ask, max_steps=30).result.step == 30
    assert "meant for an earlier job" in ask.answer.text


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\xfe",
        b"[]",
        b"[" * 4000,
        b" " * 5000,
        b'{"job": "JOB", "action": "reboot"}',
        b'{"job": "JOB", "action": "extend", "secs": NaN}',
        b'{"job": "JOB", "action": "extend", "secs": 1e300}',
    ],
    ids=range(8),
)
def test_a_malformed_request_harms_no_job(content, caplog):
    def leave(engine):
        job = summary()["live"]["job"].encode()
        Path("run/.request-01.json").write_bytes(content.replace(b"JOB", job))

    assert steered(At(10, leave), time_budget=100).result.step == 99
    assert caplog.text.count("it is malformed") == 1


@pytest.mark.parametrize("action", Action)
def test_two_workers_carry_a_request_out_at_the_same_step(action):
    ask = Asks(10, action, 20)
    options = {"step_secs": 1, "eval_secs": 1, "time_budget": 60, "target_loop_secs": 2}
    chief, other = run_pair({"hooks": [ask]}, {"hooks": [Asks(10, action)]}, **options)
    assert chief.device.calls == other.device.calls
    assert chief.result.stop_reason == other.result.stop_reason
    expected = {
        Action.EXTEND: chief.result.step > 70,
        Action.CHECKPOINT: chief.saved_at[0] == 12,
        Action.EVALUATE: column("run/evals.csv", "step")[:1] == [12],
    }
    assert expected.get(action, chief.result.step == 12)


def test_only_a_live_job_has_a_heartbeat():
    beats = []
    job = Simulation(step_secs=1, max_steps=20, hooks=[At(10, lambda _: beats.append(summary()))])
    job.run()
    assert beats[0]["live"]["status"]["step"] in (8, 9, 10)
    assert summary()["live"] is None
