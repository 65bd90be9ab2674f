import dataclasses
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from budget import Hook
from budget.report.command import main
from tests.budget.store.test_logs import as_a_spreadsheet_saves
from tests.simulation import At, Device, kill_at, simulate, summary

HEALTHY = {
    "step_secs": 0.05,
    "call_secs": 0.002,
    "startup_secs": 8,
    "compile_secs": 3,
    "save_secs": 0.5,
    "eval_secs": 1,
    "eval_every": "500steps",
    "checkpoint_every": "30s",
    "max_steps": 2000,
    "verbose": False,
}


class EachStep(Hook):
    def after_train_iter(self, engine):
        pass


class Slow(Hook):
    def after_loop(self, engine):
        engine.runner.clock.advance(1)


def waits(share):
    def train(self, steps):
        loop = Device.train(self, steps)
        return dataclasses.replace(loop, input_wait_secs=share * 0.05 * loop.steps)

    return type("Waits", (Device,), {"train": train})


class Recompiles(Device):
    def train(self, steps):
        self.compile_secs = 2.0 * (len(self.loop_sizes) % 3 == 0)
        return super().train(steps)


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ({}, []),
        ({"max_steps": 3}, []),
        ({"hooks": [EachStep()]}, ["one_step_hook"]),
        ({"hooks": [Slow()]}, ["hooks"]),
        ({"checkpoint_every": "50steps"}, ["checkpoint"]),
        ({"eval_every": "50steps"}, ["eval"]),
        ({"call_secs": 0.4}, ["short_loops"]),
        ({"step_secs": 1e-4, "steps_per_loop": 2, "eval_secs": 0, "save_secs": 0}, ["short_loops"]),
        ({"step_secs": lambda step: 0.02 if step < 1500 else 0.1}, []),
        ({"device": Recompiles}, ["recompiling"]),
        ({"device": waits(0.05)}, []),
        ({"device": waits(0.8)}, ["input_bound"]),
        ({"startup_secs": 60}, ["start_up"]),
    ],
)
def test_each_fault_gets_its_advice_and_a_healthy_run_none(fault, advice, report):
    simulate(**{**HEALTHY, **fault})
    assert [one["kind"] for one in report()["advice"]] == advice


def test_advice_says_what_a_cure_would_gain(report):
    simulate(**HEALTHY | {"device": waits(0.8), "startup_secs": 97})
    figures = report()
    waiting, starting = (one["text"] for one in figures["advice"])
    assert figures["input_wait_secs"] == summary()["input_wait_secs"] == pytest.approx(79.96)
    assert "for 80% of the training time" in waiting and "would give 5.0 x the steps" in waiting
    assert "73% of the time would train, in place of 48%" in starting


@pytest.mark.parametrize(("batch_secs", "advice"), [(0.001, []), (0.04, ["replay"])])
def test_a_long_replay_gets_its_advice(batch_secs, advice, report):
    class Replays(Device):
        def seek(self, step):
            self.clock.advance(step * batch_secs)
            return iter(())

    for steps in (1500, 3000):
        simulate(**HEALTHY | {"device": Replays, "max_steps": steps})
    figures = report()
    assert [one["kind"] for one in figures["advice"]] == advice
    assert figures["replay_secs"] == pytest.approx(1500 * batch_secs)


def test_several_runs_are_compared_with_the_options_in_which_they_differ(report, capsys):
    simulate(**HEALTHY)
    simulate(**HEALTHY | {"model_dir": "b\x1b", "max_steps": 1000, "device": waits(0.8)})
    assert report("b\x1b")["differing_options"] == ["max_steps"]
    assert main(["run", "b\x1b"]) == 0
    table = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert (table[0], table[-1]) == (["run", "b\\x1b"], ["max_steps", "2000", "1000"])
    assert ["val_accuracy", "2", "1"] in table and ["advice", "-", "input_bound"] in table


def test_a_killed_run_and_its_resume_add_up_to_the_wall_clock(report):
    options = {
        "step_secs": 1,
        "steps_per_loop": 2,
        "startup_secs": 8,
        "checkpoint_every": "30steps",
    }
    kill_at(54, **options)
    killed = report()
    assert (killed["state"], killed["step"], killed["saved_step"]) == ("killed", 54, 30)
    assert (killed["elapsed_secs"], killed["time_secs"]["train"]) == (62, 54)
    simulate(max_steps=60, **options)
    done = report()
    assert (done["state"], done["restarts"], done["goodput"]) == ("finished", 1, 0.6)
    assert sum(done["time_secs"].values()) == done["elapsed_secs"] == 100
    assert [one["kind"] for one in done["advice"]] == ["lost"]


def test_a_live_run_is_reported_as_live(report):
    states = []
    simulate(max_steps=20, hooks=[At(10, lambda engine: states.append(report()["state"]))])
    assert states == ["live"]


def test_percentiles_stalls_and_changes_of_speed(report):
    simulate(
        step_secs=lambda step: 30.1 if step == 150 else 0.1 if step < 401 else 0.2, max_steps=600
    )
    figures = report()
    assert figures["step_secs"]["p50"] == pytest.approx(0.1)
    assert figures["step_secs"]["p90"] == pytest.approx(0.2)
    assert figures["stalls"] == [{"step": 151, "secs": pytest.approx(30)}]
    assert figures["speed_changes"] == [
        pytest.approx({"step": 401, "from_secs": 0.1, "to_secs": 0.2})
    ]
    assert figures["on_target"] == pytest.approx(1 - 2 / (figures["loops"] - 1))


def test_a_log_saved_in_a_spreadsheet_gives_the_same_report(report):
    simulate(**HEALTHY)
    clean = report()
    table = [line.split(",") for line in Path("run/loops.csv").read_text().splitlines()]
    for seed in range(6):
        Path("run/loops.csv").write_bytes(as_a_spreadsheet_saves(table, random.Random(seed)))
        assert report() == clean, seed


def test_the_text_fits_80_columns_the_plot_is_drawn_and_tensorflow_is_not_imported():
    simulate(**{**HEALTHY, "hooks": [EachStep()], "model_dir": "my $run$ été"})
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "budget.report",
        "my $run$ été",
        "--plot=a.png",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Hook 'EachStep' forces one-step loops" in done.stdout
    assert max(map(len, done.stdout.splitlines())) <= 80
    assert "tensorflow" not in done.stderr
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_with_no_loop_yet_is_reported_and_drawn(report):
    simulate(max_steps=1)
    Path("run/loops.csv").unlink()
    assert report("--plot=a.png")["loops"] == 0


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (None, ["nowhere"], "is not a folder"),
        (None, [], "required: DIR"),
        (None, ["run", "--plot=nowhere/a.png"], "cannot write"),
        (
            lambda text: text.replace("\n1,", "\none,").encode(),
            ["run"],
            "line 2: expected a plain number in `step`",
        ),
        (
            lambda text: text.replace("loop_secs", "x").encode(),
            ["run"],
            "expected a column `loop_secs`",
        ),
        (lambda text: text.replace("\n5,", "\n5.000,").encode(), ["run"], "thousands separator"),
        (lambda text: text.encode("utf-16"), ["run"], "not UTF-8"),
    ],
)
def test_bad_input_gets_one_message(spoil, arguments, message, capsys):
    simulate(max_steps=5, verbose=False)
    if spoil:
        Path("run/loops.csv").write_bytes(spoil(Path("run/loops.csv").read_text()))
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_log_past_the_limit_is_refused_unread(capsys):
    simulate(max_steps=5, verbose=False)
    os.truncate("run/loops.csv", (2 << 30) + 1)  # A sparse file, which takes no room.
    assert main(["run"]) == 1
    assert "the limit is 2 GiB" in capsys.readouterr().err
