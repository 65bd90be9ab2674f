"""`step-budget-control` against a job in a real process."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import budget
from budget.control.command import main
from budget.report import reading
from tests.simulation import At, simulate, summary

JOB = """
import pathlib, sys, time, budget

class Sleeper(budget.Runner):
    def train(self, steps):
        time.sleep(0.01 * steps)
        return budget.Loop(steps, {"loss": 1.5})

    def evaluate(self, first, count):
        return budget.Loop(1, {"loss": 0.25}, exhausted=True)

    def save(self, folder):
        pathlib.Path(folder, "state").touch()

    def restore(self, folder):
        pass

options = {"time_budget": "1h", "max_steps": 10**9, "target_loop_secs": 0.05}
hook = budget.Hook()  # A save shows the job in the summary, well before the first heartbeat.
hook.after_loop = lambda engine: engine.iter == 1 and engine.request_checkpoint()
sys.exit(budget.Engine(Sleeper(), hooks=[hook], model_dir="run", **options).run().exit_status)
"""


@pytest.fixture
def control(capsys):
    def call(*arguments, clock=None):
        capsys.readouterr()
        status = main(arguments, clock)
        return status, "".join(capsys.readouterr())

    return call


@pytest.fixture
def job():
    process = subprocess.Popen([sys.executable, "-c", JOB], stderr=subprocess.DEVNULL)
    while not (Path("run/summary.json").exists() and summary()["step"]):
        assert process.poll() is None
        time.sleep(0.05)
    yield process
    process.kill()
    process.wait()


def test_a_live_job_is_shown_steered_and_paused(job, control):
    status, text = control("run", "status")
    assert status == 0
    assert re.search(rf"training, process {job.pid} on .*, heartbeat [\d.]+s ago", text)
    assert "loss=1.5" in text
    assert "on by 30m" in control("run", "extend", "30", "min")[1]
    assert "back by 1h" in control("run", " Extend", "-1h")[1]
    document = json.loads(control("run", "status", "--json")[1])
    assert (document["live"], document["pid"], round(document["time_limit"])) == (
        True,
        job.pid,
        1800,
    )
    assert control("run", "checkpoint") == (
        0,
        f"The checkpoint of step {summary()['saved_step']:,} is complete.\n",
    )
    assert "val_loss=0.25" in control("run", "evaluate")[1]
    assert control("run", "pause")[1].startswith(f"Paused and saved at step {summary()['step']:,}")
    assert job.wait(600) == 76
    assert not list(Path("run").glob(".*.json"))


def test_stop_returns_once_the_run_is_finished(job, control):
    status, text = control("run", "stop")
    assert (status, summary()["finished"], job.wait(600)) == (0, True, 0)
    assert text.endswith("val_loss=0.25\n")


def test_a_killed_job_is_not_live_and_no_request_is_left(job, control):
    job.kill()
    job.wait()
    status, text = control("run", "stop")
    assert (status, list(Path("run").glob(".request*"))) == (1, [])
    assert text.startswith("error: No job is live in 'run'. The last one was last heard of")
    assert json.loads(control("run", "status", "--json")[1])["live"] is False


def test_on_a_bucket_a_job_is_live_by_its_heartbeat_and_a_request_not_taken_is_withdrawn(control):
    said, folder = [], "memory://silent"

    def look(engine):
        for age, arguments in [(1, ["status"]), (1, ["stop", "--timeout=9"]), (999, ["status"])]:
            clock = budget.ManualClock(1_900_000_000 + age)
            said.append(control(folder, *arguments, clock=clock))

    run = simulate(max_steps=2000, model_dir=folder, hooks=[At(10, look)])
    assert [status for status, _ in said] == [0, 1, 1]
    assert "has not taken the request in 9s, so it is withdrawn" in said[1][1]
    assert run.result.step == 2000


@pytest.mark.parametrize(("age", "is_live"), [(1, True), (999, False)])
def test_the_report_goes_by_the_same_heartbeat(age, is_live, monkeypatch):
    found, folder = [], f"memory://reported-{age}"
    monkeypatch.setattr(reading, "Clock", lambda: budget.ManualClock(1_900_000_000 + age))
    look = At(10, lambda _: found.append(reading.read_run(folder).is_live))
    simulate(max_steps=20, model_dir=folder, hooks=[look])
    assert found == [is_live]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "status"], "'nowhere' is not a folder"),
        (["run"], "required: ACTION"),
        (["run", "halt"], "ACTION: expected"),
        (["run", "extend"], "extend: expected"),
        (["run", "extend", "1:30"], "could mean"),
        (["run", "stop", "now"], "takes nothing more"),
        (["run", "stop", "--json"], "are for status"),
        (["run", "pause"], "The last one ended at step 5 (max_steps). Nothing was asked."),
    ],
)
def test_what_cannot_be_done_gets_one_line(arguments, message, control):
    simulate(max_steps=5)
    status, text = control(*arguments)
    [line] = text.splitlines()
    assert status == 1
    assert message in line


def test_it_imports_no_framework():
    command = [sys.executable, "-X", "importtime", "-m", "budget.control", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "extend TIME" in done.stdout
    assert not re.search(r"\| +(tensorflow|keras|jax)$", done.stderr, re.MULTILINE)
