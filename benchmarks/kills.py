"""Kills real trainers at random moments, and checks that the run is the same all the same.

python -m benchmarks.kills --kills=200
KERAS_BACKEND=jax python -m benchmarks.kills --kills=100
"""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import csv
import dataclasses
import importlib
import io
import itertools
import json
import math
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from absl import app

import tpu

FLAGS = ["--steps_per_loop=50", "--checkpoint_every=100steps"]
if os.environ.get("KERAS_BACKEND") == "jax":
    VICTIMS, RUNNER, FORM = "benchmarks.jax_victims", "tpu.backends.jax.backend", "fused"
    WORKS = {"layered": [], "plain": ["--eval_every=100steps"]}
else:
    VICTIMS, RUNNER, FORM = "benchmarks.victims", "tpu.backends.tensorflow.backend", "graph"
    WORKS = {"dense": [], "rnn": ["--eval_every=100steps"], "gan": [], "files": []}
STRIKES = [
    ("in a save", signal.SIGKILL),
    ("training", signal.SIGTERM),
    ("training", signal.SIGHUP),
    ("training", signal.SIGKILL),
    ("any time", None),
]
PATIENCE_SECS = 600
START_SECS = 3  # About what a forked job takes to reach its first step.
JOBS_AT_ONCE = 2

# The server imports the framework and runs nothing, so a job need not wait for the import.
FORKS = multiprocessing.get_context("forkserver")
# To start a process reaps the others, and two threads must not reap the same one.
REAPING = threading.Lock()


@dataclasses.dataclass
class Outcome:
    kills: int = 0
    inside_a_save: int = 0
    runs: int = 0
    failed_resumes: int = 0
    different_weights: int = 0
    bad_rows: int = 0
    signal_to_saved_secs: list[float] = dataclasses.field(default_factory=list)


def train(work: str, folder: Path, flags: list[str]) -> None:
    """One job, as a binary. Its output goes to a log beside `folder`."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The benchmark itself may run under `nohup`.
    with open(f"{folder}.log", "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    make_task = getattr(importlib.import_module(VICTIMS), work)
    tpu.define_flags()
    argv = [work, f"--loop_form={FORM}", *flags]
    app.run(lambda _: tpu.train_from_flags(lambda: make_task(folder.parent)), argv)


class Job:
    def __init__(self, work: str, folder: Path, steps: int) -> None:
        flags = [f"--model_dir={folder}", f"--max_steps={steps}", *FLAGS, *WORKS[work]]
        self._process = FORKS.Process(target=train, args=(work, folder, flags))
        with REAPING:
            self._process.start()

    def wait(self, condition: Callable[[], bool] = bool, pause: float = 0.01) -> int | None:
        """Waits for the condition or the job's end, and returns its status if it has ended."""
        until = time.monotonic() + PATIENCE_SECS
        while True:
            with REAPING:
                status = self._process.exitcode
            if status is not None or condition():
                return status
            if time.monotonic() > until:
                self._process.kill()
                raise TimeoutError
            time.sleep(pause)

    def send(self, number: int) -> None:
        with REAPING, contextlib.suppress(ProcessLookupError):
            if self._process.exitcode is None:
                os.kill(self._process.pid, number)


def newest_save(folder: Path) -> Path:
    return max(folder.glob("checkpoints/0*"), default=folder)


def logged_bytes(folder: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return len((folder / "loops.csv").read_bytes().partition(b"\n")[2])
    return 0


def strike(job: Job, folder: Path, when: str, number: int, rng: random.Random) -> Outcome:
    """Kills a job that has just been started: at any time, while it trains, or in a save."""
    before, rows = newest_save(folder), logged_bytes(folder)
    if when == "any time":
        time.sleep(rng.uniform(0, START_SECS))
    elif when == "in a save":
        job.wait(lambda: newest_save(folder) > before, pause=0.002)
        time.sleep(rng.uniform(0, 0.02))
    else:
        job.wait(lambda: logged_bytes(folder) > rows)
        time.sleep(rng.uniform(0, 0.1))
    sent_at = time.time()
    job.send(number)
    status, last = job.wait(), newest_save(folder)
    state = last / "state.json"
    # A job that trains must catch a polite signal. One that is starting or leaving need not.
    may_die = number == signal.SIGKILL or when == "any time" or is_finished(folder)
    was_killed = status == 128 + number or (may_die and status == -number)
    secs = state.stat().st_mtime - sent_at if status == 128 + number and state.exists() else 0
    return Outcome(
        kills=int(was_killed),
        inside_a_save=int(last > before and not state.exists()),
        failed_resumes=int(status != 0 and not was_killed),
        signal_to_saved_secs=[secs] if secs > 0 else [],
    )


def total(*outcomes: Outcome) -> Outcome:
    columns = zip(*map(dataclasses.astuple, outcomes), strict=True)
    return Outcome(*(sum(rest, first) for first, *rest in columns))


def is_finished(folder: Path) -> bool:
    path = folder / "summary.json"
    return path.exists() and json.loads(path.read_text())["finished"]


def logged(folder: Path, name: str, column: str) -> list[str]:
    if not (folder / name).exists():
        return []
    with open(folder / name, newline="") as file:
        return [row[column] for row in csv.DictReader(file)]


def bad_rows(folder: Path, unbroken: Path, steps: int) -> int:
    """Loops must tile the run without gap or overlap, and evaluations match the unbroken run's."""
    ends = [int(step) for step in logged(folder, "loops.csv", "step")]
    sizes = [int(steps) for steps in logged(folder, "loops.csv", "steps")]
    bad = sum(end - size != last for last, end, size in zip([0, *ends], ends, sizes, strict=False))
    ours, theirs = (logged(one, "evals.csv", "val_loss") for one in (folder, unbroken))
    return (
        bad + (ends[-1:] != [steps]) + sum(a != b for a, b in itertools.zip_longest(ours, theirs))
    )


def final_weights(folder: Path) -> dict[str, bytes]:
    if (folder / "state.npz").exists():
        return {name: array.tobytes() for name, array in np.load(folder / "state.npz").items()}
    import h5py  # It comes with Keras, which `accelerator` does without.

    weights = {}

    def read(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset):
            weights[name] = item[()].tobytes()

    with zipfile.ZipFile(folder / "model.keras") as archive:
        h5py.File(io.BytesIO(archive.read("model.weights.h5"))).visititems(read)
    assert weights, f"{folder} holds no weights to compare."
    return weights


def torture_one(work: str, root: Path, kills: int, seed: int, steps: int) -> Outcome:
    rng, outcome, unbroken = random.Random(f"{work} {seed}"), Outcome(), root / f"{work}-unbroken"
    if Job(work, unbroken, steps).wait():
        raise RuntimeError(Path(f"{unbroken}.log").read_text())
    turn = list(WORKS).index(work)  # So that a few kills are of all kinds.
    while outcome.kills < kills and not outcome.failed_resumes:
        outcome.runs += 1
        folder = root / f"{work}-{outcome.runs}"
        while not (outcome.kills >= kills or outcome.failed_resumes or is_finished(folder)):
            when, number = STRIKES[turn % len(STRIKES)]
            number = number or rng.choice([signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
            struck = strike(Job(work, folder, steps), folder, when, number, rng)
            outcome = total(outcome, struck)
            if when == "in a save" and not outcome.inside_a_save:
                kills += struck.kills  # It missed the save, and is tried again.
            else:
                turn += 1
        if outcome.failed_resumes or Job(work, folder, steps).wait():
            outcome.failed_resumes = 1
            print(Path(f"{folder}.log").read_text()[-3000:])
        else:
            outcome.different_weights += final_weights(folder) != final_weights(unbroken)
            outcome.bad_rows += bad_rows(folder, unbroken, steps)
    return outcome


def torture(root: Path, kills: int, seed: int, steps: int = 1200) -> dict[str, Outcome]:
    """Shares the kills among the kinds of work. Each ends at its first failed resume."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    FORKS.set_forkserver_preload([VICTIMS, RUNNER])
    share = math.ceil(kills / len(WORKS))
    with concurrent.futures.ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        outcomes = pool.map(lambda work: torture_one(work, root, share, seed, steps), WORKS)
        return dict(zip(WORKS, outcomes, strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = torture(Path(scratch), options.kills, options.seed)
    outcomes["all"] = whole = total(*outcomes.values())
    print(
        "| Work | Kills | Inside a save | Runs | Failed resumes | Runs with a differing bit "
        "| Rows lost or repeated |\n" + "| --- " * 7 + "|"
    )
    for work, outcome in outcomes.items():
        print("|", " | ".join(map(str, [work, *dataclasses.astuple(outcome)[:-1]])), "|")
    if secs := whole.signal_to_saved_secs:
        print(
            f"SIGTERM or SIGHUP to saved, {len(secs)} times: "
            f"median {statistics.median(secs):.3f} s, most {max(secs):.3f} s"
        )
    return int(any([whole.failed_resumes, whole.different_weights, whole.bad_rows]))


if __name__ == "__main__":
    raise SystemExit(main())
