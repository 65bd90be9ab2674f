"""The example supervisors restart for the same reasons. `tests/systems` has the real ones."""

import configparser
import os
import subprocess
from pathlib import Path

import pytest

from tests.processes import ROOT
from tests.simulation import kill_at, simulate

FINAL, FROM_OUTSIDE, FAULTS = [0, 3, 76], [75, 129, 138, 143], [1, 4, 137, 139]


class Slurm:
    model_dir, flags = "runs/slurm-7", ()

    def run(self, status):
        """Whether a job that ends with `status` is started, and whether another one follows."""
        bodies = {"srun": f"echo srun >> asked; exit {status}", "scontrol": 'echo "$@" >> asked'}
        for name, body in bodies.items():
            Path(name).write_text(f"#!/bin/sh\n{body}\n")
            Path(name).chmod(0o755)
        Path("asked").write_text("")
        environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
        done = subprocess.run(
            ["bash", ROOT / "examples/slurm.sbatch", *self.flags], env=environment
        )
        asked = Path("asked").read_text().splitlines()
        assert done.returncode == (status if asked else 1)
        return "srun" in asked, "requeue Incomplete 7" in asked


class SlurmWithAFolder(Slurm):
    model_dir, flags = "my run", ("--model_dir=my run",)


class Systemd:
    model_dir = "step-budget/run"

    def run(self, status):
        """The same by the unit's own settings and shell command, as systemd's manual has it."""
        parser = configparser.ConfigParser(interpolation=None)
        parser.read(ROOT / "examples/step-budget.service")
        unit = parser["Service"]
        Path("step-budget").mkdir(exist_ok=True)
        command = unit["ExecCondition"].replace("$$", "$").replace("%S", ".")
        starts = not subprocess.run(command, shell=True).returncode
        return starts, starts and str(status) not in [
            "0",
            *unit["RestartPreventExitStatus"].split(),
        ]


@pytest.fixture(params=[Slurm, SlurmWithAFolder, Systemd])
def supervisor(request):
    return request.param()


@pytest.mark.parametrize("status", FINAL)
def test_a_run_that_is_over_or_paused_is_left_alone(supervisor, status):
    assert supervisor.run(status) == (True, False)


def test_jobs_that_save_no_new_step_are_limited_until_someone_starts_the_run_again(supervisor):
    def five_more(between):
        for status in [137, *FAULTS]:
            assert supervisor.run(status) == (True, True)
            between()
        assert supervisor.run(137) == (False, False)

    five_more(lambda: None)  # They are killed before they have written anything.
    simulate(model_dir=supervisor.model_dir, max_steps=10)
    steps = iter(range(11, 99))
    five_more(lambda: kill_at(next(steps), model_dir=supervisor.model_dir))


def test_a_run_that_gets_further_goes_on_however_its_jobs_end(supervisor):
    for step, status in enumerate([*FROM_OUTSIDE, *FAULTS], 1):
        assert [supervisor.run(status), supervisor.run(137)] == [(True, True)] * 2
        simulate(model_dir=supervisor.model_dir, max_steps=step)


def test_the_batch_script_refuses_a_url_since_it_could_see_no_progress_there():
    (slurm := Slurm()).flags = ["--model_dir=memory://run"]
    assert slurm.run(0) == (False, False)
