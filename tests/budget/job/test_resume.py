import contextlib
import errno
import json
import math
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from budget import Hook, MaxIteration, MaxScore, SeveralIteration, UsageError
from budget.errors import DeviceLostError
from budget.store.files import Location
from budget.store.lock import Lock
from tests.simulation import At, Device, Killed, column, contents, kill_at, simulate, summary

TENS = {"steps_per_loop": 10, "step_secs": 1}


def checkpoints():
    return sorted(Path("run/checkpoints").iterdir())


def send(number):
    return lambda engine: os.kill(os.getpid(), number)


def test_after_a_kill_each_step_is_logged_once_and_the_dropped_time_is_lost():
    options = {**TENS, "startup_secs": 7, "checkpoint_every": "30steps", "max_steps": 60}
    kill_at(45, **options)
    result = simulate(**options).result
    assert column("run/loops.csv", "step") == [10, 20, 30, 40, 50, 60]
    assert [result.time_secs[name] for name in ("startup", "train", "lost")] == [14, 60, 15]
    assert [(job["secs"], job["stop_reason"]) for job in result.jobs] == [
        (52, None),
        (37, "max_steps"),
    ]


def test_a_kill_before_the_first_checkpoint_starts_again_and_says_so(caplog):
    kill_at(20, **TENS)
    assert simulate(**TENS, max_steps=30).result.time_secs["lost"] == 20
    assert column("run/loops.csv", "step") == [10, 20, 30]
    assert "died before its first checkpoint" in caplog.text


def test_limits_given_now_win_and_a_run_that_has_reached_them_changes_nothing(caplog):
    simulate(max_steps=20)
    before = contents()
    again = simulate(max_steps=10)
    assert (again.loop_sizes, again.result.step, again.result.finished) == ([], 20, True)
    assert contents() == before
    assert "Nothing to do" in caplog.text
    assert simulate(max_steps=25).device.step == 25


@pytest.mark.parametrize("end", [{"max_steps": 20}, {"stop_when": SeveralIteration(20)}])
def test_a_job_that_dies_after_its_last_checkpoint_is_closed_by_the_next(end):
    class Dies(Device):
        def finalize(self):
            raise Killed

    with pytest.raises(Killed):
        simulate(device=Dies, eval_secs=1, **end)
    run = simulate(eval_secs=1, **end)
    assert (run.loop_sizes, run.evaluated_at, run.result.finished) == ([], [20], True)


def test_only_the_newest_checkpoints_are_kept():
    simulate(checkpoint_every="10steps", keep_checkpoints=2, max_steps=50)
    assert [(path / "weight").read_text() for path in checkpoints()] == ["40", "50"]


def test_a_half_written_checkpoint_does_not_count_and_is_cleared_away():
    simulate(checkpoint_every="10steps", max_steps=30)
    (checkpoints()[-1] / "state.json").unlink()
    run = simulate(checkpoint_every="10steps", max_steps=30)
    assert sum(run.loop_sizes) == 10
    assert [(path / "state.json").exists() for path in checkpoints()] == [True] * 3


@pytest.mark.parametrize(
    "damage", [lambda text: text[:40], lambda text: text.replace('"step": 30', '"step": 31')]
)
def test_a_damaged_checkpoint_gives_a_warning_and_the_one_before(damage, caplog):
    simulate(checkpoint_every="10steps", max_steps=30)
    state = checkpoints()[-1] / "state.json"
    state.write_text(damage(state.read_text()))
    assert sum(simulate(max_steps=40).loop_sizes) == 20
    assert "is damaged" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.write_text("{"), "No checkpoint can be read"),
        (lambda state: state.unlink(), "saved at step 5, but no checkpoint"),
        (lambda state: state.write_text(json.dumps({"format_version": 9})), "format version 9"),
    ],
)
def test_a_run_never_starts_over_unasked(spoil, message):
    simulate(max_steps=5)
    spoil(checkpoints()[0] / "state.json")
    before = contents()
    with pytest.raises(UsageError, match=message):
        simulate(max_steps=9)
    assert contents() == before


def test_someone_elses_files_and_a_file_in_place_of_the_folder_are_refused():
    Path("run").mkdir()
    Path("run/loops.csv").write_text("theirs")
    with pytest.raises(UsageError, match=r"holds loops\.csv"):
        simulate(max_steps=1)
    with pytest.raises(UsageError, match="it is a file"):
        simulate(max_steps=1, model_dir="run/loops.csv")
    assert Path("run/loops.csv").read_text() == "theirs"


def test_a_live_job_holds_the_folder_and_a_gone_one_does_not():
    Path("run").mkdir()
    with (
        contextlib.closing(Lock(Location.at("run"))),
        pytest.raises(UsageError, match="Another job is running"),
    ):
        simulate(max_steps=1)
    assert simulate(max_steps=1).result.finished


def test_a_full_disk_leaves_the_earlier_checkpoints_whole():
    class Fills(Device):
        def save(self, folder):
            super().save(folder)
            if self.step == 20:
                raise OSError(errno.ENOSPC, "No space left on device")

    options = {"checkpoint_every": "10steps", "keep_checkpoints": 1, "max_steps": 30}
    with pytest.raises(UsageError, match=r"Cannot save a checkpoint .* No space left"):
        simulate(device=Fills, **options)
    assert len(checkpoints()) == 1
    assert sum(simulate(**options).loop_sizes) == 20


def test_hooks_get_their_state_back_and_no_point_twice():
    class Counter(Hook):
        def before_launch(self, engine):
            self.seen = {"points": [], "array": np.zeros(2)}

        def before_stage(self, engine):
            self.seen["points"].append("stage")

        def before_train_epoch(self, engine):
            self.seen["points"].append(engine.epoch)
            self.seen["array"] += 1

        def get_state(self):
            return self.seen

        def set_state(self, state):
            self.seen = state

    for last in (5, 10, 25):
        simulate(epoch=10, max_steps=last, hooks=[hook := Counter()])
    assert hook.seen["points"] == ["stage", 0, 1, 2]
    assert hook.seen["array"].tolist() == [3, 3]


def test_a_non_finite_loss_stops_at_its_loop_and_saves_nothing_of_it():
    run = simulate(
        **TENS,
        loss=lambda step: math.nan if step > 25 else 1,
        checkpoint_every="10steps",
        eval_secs=1,
    )
    assert (run.result.stop_reason, run.result.exit_status, run.result.step) == (
        "non_finite",
        3,
        30,
    )
    assert (run.saved_at, run.evaluated_at) == ([10, 20], [])


@pytest.mark.parametrize(
    ("number", "reason"), [(signal.SIGTERM, "preempted"), (signal.SIGUSR1, "interrupted")]
)
def test_a_signal_ends_the_loop_in_hand_saves_and_restores_the_handler(number, reason):
    def step_secs(step):
        if step == 29:
            os.kill(os.getpid(), number)
        return 1

    handler = signal.getsignal(number)
    run = simulate(step_secs=step_secs, steps_per_loop=100, max_steps=100, eval_secs=1)
    assert (run.saved_at, run.evaluated_at) == ([30], [])
    assert (run.result.stop_reason, run.result.exit_status) == (reason, 128 + number)
    assert signal.getsignal(number) is handler
    assert simulate(max_steps=100).result.exit_status == 0


def test_ctrl_c_saves_then_raises_and_a_second_one_does_not_wait():
    with pytest.raises(KeyboardInterrupt):
        simulate(hooks=[At(10, send(signal.SIGINT))])
    assert (summary()["saved_step"], summary()["stop_reason"]) == (10, "interrupted")
    with pytest.raises(KeyboardInterrupt):
        simulate(hooks=[At(20, lambda engine: [send(signal.SIGINT)(engine) for _ in "12"])])
    assert summary()["saved_step"] == 10


def test_an_evaluation_that_a_signal_cuts_off_runs_first_on_resume():
    def eval_secs(step):
        if step == 10:
            os.kill(os.getpid(), signal.SIGTERM)
        return 1

    assert simulate(eval_secs=eval_secs, eval_every="10steps", max_steps=20).evaluated_at == []
    assert simulate(eval_secs=1, eval_every="10steps", max_steps=20).evaluated_at == [10, 20]


def test_a_run_works_from_another_thread():
    thread = threading.Thread(target=simulate, kwargs={"max_steps": 5})
    thread.start()
    thread.join()
    assert summary()["finished"]


class Replays(Device):
    def seek(self, step):
        for done in range(0, step + 1, 10) if step else ():
            yield done
            self.clock.advance(10)


def test_a_binary_leaves_with_143_when_its_device_is_gone_and_the_call_hangs():
    program = """
from budget.control.signals import Signals
from tests.simulation import Simulation

def step_secs(step):
    if step == 25:
        run.engine.report_device_lost()
        for _ in range(100):
            run.clock.advance(1)
    return 1

host = {"signals": Signals(owns_process=True)}
run = Simulation(step_secs=step_secs, max_steps=30, checkpoint_every="20steps", host=host)
run.run()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 143
    assert (summary()["stop_reason"], summary()["saved_step"]) == ("preempted", 20)
    assert summary()["elapsed_secs"] == 32


@pytest.mark.parametrize("on_step", [MaxIteration(200), SeveralIteration(100)])
@pytest.mark.parametrize(("good", "end"), [((100, 500), 500), ((200, 300), 200)])
def test_a_signal_before_an_evaluation_does_not_move_an_end_on_the_score(on_step, good, end):
    options = {
        "stop_when": MaxIteration(200) & on_step & MaxScore(0.5),
        "score": lambda step: float(step in good),
        "eval_every": "100steps",
        "eval_secs": 1,
    }
    assert simulate(hooks=[At(200, send(signal.SIGTERM))], **options).result.exit_status == 143
    assert simulate(**options).result.step == end


def test_a_spent_total_budget_stays_spent_until_it_is_raised():
    first = simulate(total_time_budget=100, eval_secs=20).result
    assert simulate(total_time_budget=100, eval_secs=20).result == first
    assert simulate(total_time_budget=200, eval_secs=20).result.step > first.step


def test_an_evaluation_that_no_job_can_fit_is_an_error_and_not_an_endless_requeue():
    options = {"eval_secs": 70, "eval_every": "100steps", "max_steps": 1000}
    assert simulate(time_budget=60, **options).result.exit_status == 75
    with pytest.raises(UsageError, match="due at step 100 must come first"):
        simulate(time_budget=60, **options)


def test_a_last_evaluation_that_was_skipped_is_made_up_for():
    options = {"eval_secs": 70, "eval_every": "100steps", "max_steps": 100}
    assert simulate(time_budget=60, **options).evaluated_at == []
    assert simulate(**options).evaluated_at == [100]


def test_a_clean_restart_loses_neither_time_nor_the_closing_evaluation():
    options = {"step_secs": 0.0123456789, "eval_secs": 5}
    first = simulate(max_steps=100, **options).result
    second = simulate(hooks=[At(150, send(signal.SIGTERM))], **options).result
    assert (second.time_secs["lost"], second.metrics) == (0, first.metrics | {"loss": 1 / 150})


def test_an_end_that_the_run_has_gone_past_does_not_return_after_a_kill():
    simulate(hooks=[At(100, lambda engine: engine.request_stop())])
    kill_at(300)
    assert simulate(max_steps=400).result.step == 400


def test_state_that_cannot_be_saved_is_refused_before_the_first_step():
    class Odd(Hook):
        def get_state(self):
            return np.array([object()])

    with pytest.raises(UsageError, match="get_state"):
        simulate(hooks=[Odd()])
    assert summary()["step"] == 0


@pytest.mark.parametrize("method", ["restore", "prepare", "export"])
def test_a_device_that_is_lost_outside_a_loop_is_a_preemption_too(method):
    def lose(self, _):
        if method != "export" or self.step == 20:
            raise DeviceLostError("Gone.")

    simulate(max_steps=10)
    lost = simulate(device=type("Lost", (Device,), {method: lose}), max_steps=20).result
    assert (lost.stop_reason, lost.exit_status) == ("preempted", 143)
    assert simulate(max_steps=20).result.finished


@pytest.mark.parametrize(
    ("method", "secs", "stalls"),
    [
        ("reset_metrics", 9, False),
        ("reset_metrics", 11, True),
        ("weights_are_finite", 99, False),
        ("weights_are_finite", 101, True),
    ],
)
def test_each_host_call_is_watched_and_a_rare_one_gets_longer(method, secs, stalls, caplog):
    def slow(self):
        self.clock.advance(secs)
        return True

    simulate(device=type("Slow", (Device,), {method: slow}), max_steps=1, stall_timeout=10)
    assert ("Stalled" in caplog.text) == stalls


def test_a_long_replay_is_no_stall(caplog):
    simulate(max_steps=500)
    assert simulate(device=Replays, max_steps=501, stall_timeout=2).result.finished
    assert "Stalled" not in caplog.text
