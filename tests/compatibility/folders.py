"""The `model_dir`s in `format_1/` and `format_2/`, just as those releases left them.

Users have such folders, so a test that fails on one is never mended by writing it again. To add a
run, copy this folder into a checkout of the release, write the run there, and copy it back. Format
1 is dc1218b, and format 2 is e4d06ec:

    git worktree add ../release e4d06ec
    cp -r tests/compatibility ../release/tests/
    cd ../release && python -m tests.compatibility.stored format_2/NAME ...

Each job function runs one job in `run/`, and returns its result and the numbers that it ended on.
"""

import contextlib
import dataclasses
import functools
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from tests.simulation import At, column, rows, summary

HERE = Path(__file__).resolve().parent
# Another CPU or framework rounds otherwise. Any lost piece of state costs a hundred times this.
ROUNDING = 1e-5
_OF_THE_MACHINE = shutil.ignore_patterns("compile_cache", ".lease")

# The stored weights come from this data, so no other test shares it.
X = np.sin(np.arange(176.0) ** 2).reshape(44, 4).astype("float32")
Y = X[:, :1] * X[:, 1:2]


@dataclasses.dataclass(frozen=True)
class Run:
    """A job function, and how its first job ended. With neither step, that job finished."""

    job: Callable
    terminated_at: int | None = None
    killed_at: int | None = None

    def write(self, target):
        def keep(engine=None):
            time.sleep(1)  # A save may be going on in the background.
            shutil.copytree("run", target, ignore=_OF_THE_MACHINE)

        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            if self.killed_at:
                self.job([At(self.killed_at, keep)])  # A kill leaves what is on disk just then.
            elif self.terminated_at:
                hook = At(self.terminated_at, lambda _: signal.raise_signal(signal.SIGTERM))
                with contextlib.suppress(SystemExit):
                    self.job([hook])
                keep()
            else:
                self.job()
                keep()


def write(runs, names):
    for name in names:
        shutil.rmtree(HERE / name, ignore_errors=True)
        runs[name].write(HERE / name)


def unpack(name):
    """Puts a stored run in `run/`, and returns its summary."""
    shutil.copytree(HERE / name, "run")
    return summary()


@functools.cache
def unbroken(job):
    """Its result, its numbers and its validation losses."""
    outcome = *job(), column("run/evals.csv", "val_loss", float)
    shutil.rmtree("run")
    return outcome


def assert_same_numbers(found, expected):
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=ROUNDING, err_msg=name)


def assert_log_goes_on(log, name, saved_step):
    kept = [row for row in rows(HERE / name / log) if int(row["step"]) <= saved_step]
    for old, new in zip(kept, rows(f"run/{log}")[: len(kept)], strict=True):
        assert old.items() <= new.items()
    for rising in ("step", "elapsed_secs"):
        values = column(f"run/{log}", rising, float)
        assert values == sorted(set(values))


def assert_ends_as_an_unbroken_run(name, job):
    expected, expected_numbers, losses = unbroken(job)
    before = unpack(name)
    result, numbers = job()

    assert (result.finished, result.stop_reason) == (True, expected.stop_reason)
    assert (result.step, result.epoch) == (expected.step, expected.epoch)
    assert_same_numbers(numbers, expected_numbers)
    assert column("run/evals.csv", "val_loss", float) == pytest.approx(losses, abs=ROUNDING)
    assert (result.best or {}).get("step") == (expected.best or {}).get("step")
    assert [change for change in result.changes if "version has changed" not in change] == []

    assert_log_goes_on("loops.csv", name, before["saved_step"])
    assert_log_goes_on("evals.csv", name, before["saved_step"])
    assert sum(column("run/loops.csv", "steps")) == result.step

    [old], (first, second) = before["jobs"], result.jobs
    assert all(first[key] == old[key] for key in ("started_at", "first_step", "stop_reason"))
    assert 0 < second["first_step"] == before["saved_step"] < result.step
    assert first["secs"] >= before["elapsed_secs"]
    assert first["secs"] + second["secs"] == pytest.approx(result.elapsed_secs, abs=1e-3)
    assert result.saves > before["saves"]
