"""Real processes, threads and signals: a binary leaves whatever hangs, and saves if it can."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation import column, simulate, summary

PROGRAM = Path(__file__).with_name("program.py")
PATIENCE_SECS = 300  # Only keeps a hang from holding up the tests.


@pytest.fixture
def start():
    def start(*arguments):
        started.append(subprocess.Popen([sys.executable, PROGRAM, *arguments]))
        return started[-1]

    started = []
    yield start
    for process in started:
        process.kill()


def left_at():
    """By the program's own clock, which stands at 0 until something hangs."""
    return float(Path("ticks").read_text().split()[-1])


@pytest.mark.parametrize(
    ("fault", "saved_step"), [("input", 25), ("hook", 25), ("step", 20), ("store", 20)]
)
def test_a_binary_leaves_at_its_deadline_and_the_next_job_goes_on(fault, saved_step, start):
    process = start(fault, "time_budget=3", "checkpoint_every=20steps")
    assert process.wait(PATIENCE_SECS) == 75
    assert 2 < left_at() < 3
    run = simulate(max_steps=50)
    assert run.result.jobs[-1]["first_step"] == saved_step
    assert sum(column("run/loops.csv", "steps")) == 50


@pytest.mark.parametrize(
    ("fault", "secs", "saved_step"), [("input", 2, 25), ("hook", 5, 25), ("step", 5, None)]
)
def test_a_binary_leaves_soon_after_sigterm(fault, secs, saved_step, start):
    assert start(fault, f"signal={signal.SIGTERM:d}").wait(PATIENCE_SECS) == 143
    assert secs <= left_at() < secs + 1
    assert (summary()["saved_step"], summary()["stop_reason"]) == (saved_step, "preempted")


def test_a_stall_in_the_store_ends_a_binary_that_cannot_even_say_so(start):
    assert start("store", "stall_timeout=0.2").wait(PATIENCE_SECS) == 4
    assert left_at() >= 2  # A save gets ten times as long as a loop.


def test_a_job_that_was_frozen_for_longer_than_a_stall_goes_on(start):
    process = start("frozen", "stall_timeout=15")
    os.waitpid(process.pid, os.WUNTRACED)
    process.send_signal(signal.SIGCONT)
    assert (process.wait(PATIENCE_SECS), summary()["step"]) == (0, 50)


def test_a_fork_that_is_terminated_ends_alone(start):
    assert (start("fork").wait(PATIENCE_SECS), summary()["step"]) == (0, 50)


@pytest.mark.parametrize("stderr", [None, subprocess.STDOUT])
def test_a_closed_pipe_does_not_change_the_exit_status(stderr):
    process = subprocess.Popen(
        [sys.executable, PROGRAM, "none"], stdout=subprocess.PIPE, stderr=stderr
    )
    process.stdout.close()
    assert (process.wait(PATIENCE_SECS), summary()["finished"]) == (0, True)


def test_the_wait_after_sigterm_does_not_grow_with_a_compile_that_is_over():
    program = """if True:
        import signal
        from budget.control.signals import Signals
        from tests.simulation import Simulation

        def step_secs(step):
            if step == 25:
                signal.raise_signal(signal.SIGTERM)
                for _ in range(200):
                    run.clock.advance(1)
            return 0.01

        host = {"signals": Signals(owns_process=True)}
        (run := Simulation(step_secs=step_secs, compile_secs=60, host=host)).run()"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 143
    assert 65 < summary()["elapsed_secs"] < 68
