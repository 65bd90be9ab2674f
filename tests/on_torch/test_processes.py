"""Real processes and signals. Workers meet on gloo, over the loopback interface."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import safetensors.torch

from tests.on_torch.script import Script, shuffled
from tests.processes import finish, start, wait_for_step
from tests.simulation import summary


def test_ddp_and_fsdp_stop_together_and_end_on_the_bits_of_the_bare_loop():
    ranks = [
        start(
            "-m", "tests.on_torch.program", log=f"log-{n}", env={"RANK": f"{n}", "WORLD_SIZE": "3"}
        )
        for n in range(3)  # Two numbers add up alike in any order.
    ]
    assert list(map(finish, ranks)) == [0] * 3, [Path(f"log-{n}").read_text() for n in range(3)]
    first, second, third = (json.loads(Path(f"found-{n}.json").read_text()) for n in range(3))
    assert first == second == third
    assert first["ddp"] == first["fsdp"] == [[[143, 6]], [], True]
    assert first["tuned"] == [[True, True, [50]]] * 2
    assert first["static"] == [True, False]
    assert "names 'posix.mkdir'" in first["code"] and not Path("planted").exists()
    assert first["chief"] and "2 on one worker and 4 on another" in first["unequal"]
    for name in ("ddp", "fsdp"):
        Script().model.load_state_dict(safetensors.torch.load_file(f"{name}/model.safetensors"))


WITH_WORKERS = """
from tests.on_torch.script import *
Script(lambda: shuffled(num_workers=2)).run(clock=None, target_loop_secs=0.05)
"""


def test_a_signal_to_every_process_saves_though_the_loaders_workers_get_it_too():
    with open("log", "w") as log:
        command = [sys.executable, "-c", WITH_WORKERS]
        job = subprocess.Popen(command, stderr=log, start_new_session=True)
    wait_for_step(8, job)
    while job.poll() is None and summary()["exit_status"] is None:
        os.killpg(job.pid, signal.SIGTERM)
        time.sleep(0.01)
    assert finish(job) in (143, -15), Path("log").read_text()
    assert (summary()["exit_status"], summary()["saved_step"]) == (143, step := summary()["step"])

    def make():
        return Script(lambda: shuffled(num_workers=2))

    assert make().run(max_steps=step + 3).bits() == make().bare(step + 3).bits()
