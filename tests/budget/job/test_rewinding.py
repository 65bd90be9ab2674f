"""`rewind`."""

import math
from pathlib import Path

import numpy as np
import pytest

import budget
from tests.cluster import Worker, run_pair
from tests.learner import Learner, by_hand, clean, in_jobs, poison
from tests.simulation import Device, column, rows, simulate


def spans(job):
    return [(one["step"], one["skipped"], one["halved"]) for one in job.result.rewinds]


@pytest.mark.parametrize("steps_per_loop", [None, 1, 13, 400])
@pytest.mark.parametrize("stops", [[], [40, 150, 230, 20, 260, 300]], ids=["unbroken", "stopped"])
def test_exactly_the_bad_batches_are_left_out_whatever_the_loops_and_stops(steps_per_loop, stops):
    bad = 0, 137, 138, 399
    job = in_jobs(stops, 0.02, poison(*bad), rewind=4, max_steps=400, steps_per_loop=steps_per_loop)
    assert spans(job) == [(step, 1, False) for step in bad]
    assert job.weights.tobytes() == by_hand(400, without=bad).tobytes()
    assert (job.result.exact, job.result.finished, job.result.step) == (True, True, 400)


def test_the_logs_the_hooks_and_the_account_go_back_too(caplog):
    class Counter(budget.Hook):
        trigger, steps = budget.SeveralIteration(50), ()

        def after_train_iter(self, engine):
            self.steps = [*self.steps, engine.iter + 1]

        def get_state(self):
            return list(self.steps)

        def set_state(self, state):
            self.steps = state

    options = {"eval_every": "epoch", "checkpoint_every": "1h", "hooks": [counter := Counter()]}
    job = Learner(0.02, poison(249), rewind=1, max_steps=300, **options)
    assert "at step 249 (batch 56 of epoch 3)" in caplog.text
    assert counter.steps == [50, 100, 150, 200, 250, 300]
    assert column("run/evals.csv", "step") == [97, 194, 291, 300]
    assert sum(column("run/loops.csv", "steps")) == 300
    assert [row["step"] for row in rows("run/loops.csv") if row["loss"] in ("", "nan")] == ["250"]
    assert job.result.time_secs["train"] == pytest.approx(2.99)
    assert job.result.time_secs["lost"] == pytest.approx(0.01 * len(job.seen) - 3)
    assert not [one for one in Path("run/checkpoints").iterdir() if one.name.startswith(".")]


@pytest.mark.parametrize("steps_per_loop", [1, 50])
def test_a_gradient_that_is_not_finite_under_a_finite_loss_is_laid_to_its_own_batch(steps_per_loop):
    def spoil(job, run):
        job.state["weights"] = job.weights * (math.nan if run.step == 113 else 1)

    job = Learner(body=spoil, rewind=1, max_steps=200, steps_per_loop=steps_per_loop)
    assert spans(job) == [(113, 1, False)]


def kick(step):
    def body(job, run):
        job.state["weights"] = job.weights + 1e3 * (run.step == step)

    return body


@pytest.mark.parametrize("steps_per_loop", [None, 1, 300])
@pytest.mark.parametrize(
    ("harm", "span"),
    [
        ({"spoil": poison(700, by=300)}, (700, 1)),
        ({"spoil": poison(*range(700, 705), by=30)}, (700, 5)),
        ({"body": kick(700)}, (700, 1)),
        ({"body": kick(1180)}, (1180, 1)),
    ],
    ids=["a vast batch", "a burst", "a bad update", "at the very end"],
)
def test_a_blow_up_is_undone_by_leaving_out_as_little_as_can_be(harm, span, steps_per_loop):
    job = Learner(0.005, rewind=1, max_steps=1200, steps_per_loop=steps_per_loop, **harm)
    assert (spans(job), job.result.rewinds[0]["cause"]) == ([(*span, False)], "blow_up")
    wanted = by_hand(1200, 0.005, without=range(span[0], sum(span)))
    assert job.weights.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("steps_per_loop", [None, 1])
def test_too_high_a_rate_is_halved_until_it_holds(steps_per_loop):
    job = Learner(2.5, rewind=5, max_steps=400, steps_per_loop=steps_per_loop)
    assert job.result.rate_factor in (0.25, 0.125)
    assert (job.result.finished, job.result.metrics["val_loss"] < 1) == (True, True)


def test_a_nan_that_comes_of_the_rate_alone_halves_it_when_it_returns():
    def overflow(job, run):
        is_too_much = run.step >= 100 and run.rate_factor > 0.6
        job.state["weights"] = job.weights * (math.nan if is_too_much else 1)

    job = Learner(body=overflow, rewind=3, max_steps=300)
    assert spans(job) == [(100, 1, False), (101, 0, True)]


@pytest.mark.parametrize("steps_per_loop", [None, 1, 500])
def test_with_no_rewind_left_the_last_good_model_is_exported(steps_per_loop):
    options = {"max_steps": 400, "steps_per_loop": steps_per_loop}
    for _ in range(2):
        job = Learner(0.02, poison(50, 300), rewind=1, **options)
        assert (job.result.exit_status, job.result.stop_reason) == (3, "diverged")
        assert "at step 300" in str(job.raised) and "--rewind" in str(job.raised)
        exported = np.load("run/state.npz")["weights"]
        assert exported.tobytes() == by_hand(300, without=[50]).tobytes()
        assert job.result.metrics["val_loss"] < 0.2
    job = Learner(0.02, poison(50, 300), rewind=2, **options)
    assert job.weights.tobytes() == by_hand(400, without=[50, 300]).tobytes()


def test_without_the_option_the_message_names_it():
    assert "--rewind" in str(Learner(0.02, poison(50), max_steps=99).raised)


def test_a_search_that_the_deadline_cuts_off_ends_in_time_on_a_sound_model():
    job = Learner(0.02, poison(900), rewind=1, time_budget=10)
    assert (job.raised, job.result.finished, job.clock.now() < 10) == (None, True, True)
    assert 700 < job.result.step <= 900 and job.result.metrics["val_loss"] < 0.2


def another_task(step, x, y):
    return x, y + 30 * (step >= 500)


def climbing(step, x, y):
    return x, y + np.clip((step - 500) / 50, 0, 8)


def one_outlier(step, x, y):
    return x, y + 100 * (np.arange(len(y)) == 0) * (step == 500)


@pytest.mark.parametrize("steps_per_loop", [None, 1, 300])
@pytest.mark.parametrize("spoil", [clean, another_task, climbing, one_outlier])
def test_a_healthy_run_is_never_rewound_and_is_the_same_run(spoil, steps_per_loop):
    plain = Learner(0.02, spoil, max_steps=1200, model_dir="plain")
    job = Learner(0.02, spoil, rewind=3, max_steps=1200, steps_per_loop=steps_per_loop)
    assert (job.result.rewinds, job.result.exact) == ([], True)
    assert job.weights.tobytes() == plain.weights.tobytes()
    assert sum(column("run/loops.csv", "steps")) == 1200


def test_a_new_stage_may_have_another_loss_and_no_rewind_goes_back_past_it():
    def spoil(step, x, y):
        return poison(502)(step, *another_task(step, x, y))

    stages = [budget.Stage(steps=500), budget.Stage(steps=100)]
    job = Learner(0.02, spoil, rewind=3, stages=stages, checkpoint_every="1h", keep_checkpoints=1)
    assert (spans(job), job.result.rewinds[0]["back_to"]) == ([(502, 1, False)], 500)


def test_a_state_that_grows_goes_back_too():
    def note(job, run):
        job.state.setdefault("history", []).append(np.array(run.step))

    job = Learner(0.02, poison(30), body=note, rewind=1, max_steps=40)
    assert job.state["history"] == [*range(30), *range(31, 40)]


class Rewindable(Worker):
    scales_rate = True

    def train(self, steps):
        first, loop = self.step, super().train(steps)
        is_bad = self.index == 1 and first <= 137 < self.step
        return budget.Loop(loop.steps, {"loss": math.nan if is_bad else 1 + abs(self.peak - 0.3)})

    def pace(self, pace):
        self.peak = pace.peak

    def skip(self, steps):
        self.note("skip", self.step, steps)
        self.step += steps
        return budget.Loop(steps)


def test_two_workers_tune_and_rewind_in_step_though_only_one_meets_the_bad_batch(monkeypatch):
    monkeypatch.setattr("tests.cluster.Worker", Rewindable)
    pair = run_pair({}, {"clock_speed": 1.1}, tune_rate=True, rewind=1, max_steps=560)
    assert pair[0].device.calls == pair[1].device.calls
    for worker in pair:
        assert (worker.result.step, spans(worker)) == (560, [(137, 1, False)])
        assert worker.result.rate_factor == pytest.approx(0.1)


class SlowToGoBack(Device):
    def train(self, steps):
        first, loop = self.step, super().train(steps)
        is_bad = any(first <= step < self.step for step in self.bad)
        return budget.Loop(loop.steps, {"loss": math.nan if is_bad else 1.0})

    def restore(self, folder):
        self.clock.advance(3)
        super().restore(folder)

    def skip(self, steps):
        self.step += steps
        return budget.Loop(steps)


@pytest.mark.parametrize("second", range(1100, 1700, 100))
def test_time_is_kept_for_going_back_once_that_has_been_timed(second):
    device = type("Bad", (SlowToGoBack,), {"bad": (100, second)})
    run = simulate(device=device, rewind=3, time_budget=30, checkpoint_every="100steps")
    assert (run.ended_at < 30, run.result.finished) == (True, True)


@pytest.mark.parametrize(
    ("bad", "end"),
    [
        (2930, {"time_budget": 30}),
        (2820, {"time_budget": 30}),
        (1198, {"max_steps": 1200}),
        (700, {"max_steps": 1200, "patience": 3, "eval_every": "10steps", "rate": 0.001}),
        (
            590,
            {
                "max_steps": 1200,
                "stages": [budget.Stage(share=0.5), budget.Stage()],
                "time_budget": 99,
            },
        ),
    ],
)
def test_no_end_of_a_run_or_a_stage_leaves_a_blown_up_model(bad, end):
    job = Learner(**{"rate": 0.005, **end}, spoil=poison(bad, by=300), rewind=1)
    assert (job.result.finished, len(job.result.rewinds)) == (True, 1)
    assert (job.result.metrics["val_loss"] < 0.5, job.clock.now() < 30) == (True, True)


def test_a_run_that_loses_most_of_its_steps_to_a_last_divergence_has_not_finished():
    job = Learner(0.02, poison(2900), rewind=1, time_budget=30, checkpoint_every="1h")
    assert (job.result.exit_status, job.result.step, job.clock.now() < 30) == (3, 0, True)
    assert "most of its steps had not been saved" in str(job.raised)
    assert [one.name[0] for one in Path("run/checkpoints").iterdir()] == ["0", "0"]


def test_blocks_of_hard_batches_are_not_left_out():
    def hard(step, x, y):
        return x, y + 20 * np.sin(np.arange(len(y))) * (step // 300 % 2)

    assert Learner(0.002, hard, rewind=3, max_steps=2400, steps_per_loop=500).result.rewinds == []


def test_a_break_in_a_loop_that_has_diverged_ends_on_a_sound_model():
    state = {"weight": np.zeros(1)}
    options = {"rewind": 1, "checkpoint_every": "10steps", "verbose": False}
    with budget.Run("run", state=state, **options) as run:
        for _ in run.batches(range(9)):
            state["weight"] = state["weight"] + (math.nan if run.step == 43 else 1)
            run.log(loss=1.0)
            if run.step == 45:
                break
    assert (state["weight"], run.result.step, len(run.result.rewinds)) == (40, 40, 1)
