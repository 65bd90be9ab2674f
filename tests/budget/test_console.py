"""What stands on an 80-column terminal after a run, as a terminal emulator draws it."""

import contextlib
import os
import pty
import subprocess
import sys
from pathlib import Path

import pyte
import pytest

PROGRAM = """
import os, sys
from absl import app
import budget
from tests.simulation import Device

class Talker(budget.Hook):
    def after_loop(self, engine):
        if engine.iter == 200:
            print("from a hook")
            if "die" in sys.argv:
                os._exit(0)

def train(verbose):
    clock = budget.ManualClock()
    budget.Engine(
        Device(clock, eval_secs=0.1), hooks=[Talker()], clock=clock, verbose=verbose,
        model_dir="run", max_steps=400, steps_per_loop=100, checkpoint_every="200steps",
    ).run()

app.run(lambda argv: train(None)) if sys.argv[1] == "binary" else train(True)
"""


def terminal_after(*arguments, stdout=None):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "40", "PYTHONUTF8": "1"}
    command = [sys.executable, "-c", PROGRAM, *arguments]
    process = subprocess.Popen(command, stdout=stdout or theirs, stderr=theirs, env=environment)
    os.close(theirs)
    screen = pyte.Screen(80, 40)
    stream = pyte.ByteStream(screen)
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while data := terminal.read(4096):
            stream.feed(data)
    assert process.wait() == 0
    return screen


def screen_after(front_door, stdout=None):
    screen = terminal_after(front_door, stdout=stdout)
    return [line.rstrip() for line in screen.display if line.strip()]


@pytest.mark.parametrize("front_door", ["binary", "library"])
def test_messages_scroll_above_one_display(front_door):
    lines = screen_after(front_door)
    display = next(index for index, line in enumerate(lines) if line.startswith("Run "))
    assert "from a hook" in lines[:display]
    assert " ".join(lines[:display]).count("Saved step") == 2
    assert lines[display].endswith("100%, 0s to step 400")
    assert lines[display + 1 : display + 6] == [
        "Step   400, epoch 0, 100 steps/s, 10ms ± 0s a step",
        "Loop   100 steps in 1s (fixed), next 100",
        "Train  loss=0.0025",
        "Eval   val_loss=0.5 val_accuracy=0.4 at step 400",
        "Finished at step 400: max_steps.",
    ]


def test_what_is_printed_to_a_file_stays_off_the_terminal():
    with open("out", "w") as file:
        assert "from a hook" not in screen_after("binary", stdout=file)
    assert Path("out").read_text().startswith("from a hook\nFinished at step 400")


def test_a_job_that_is_killed_leaves_the_cursor_visible():
    screen = terminal_after("binary", "die")
    text = "".join(screen.display)
    assert "Run " in text and "Finished" not in text
    assert not screen.cursor.hidden
