"""Whether a run that is killed, and then told to stop, ends on the bits of an unbroken one."""

import json
import random
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import budget
from benchmarks import kills
from benchmarks.accelerator.parts import FORKS, Row, Sizes
from budget.own_loop.tensor_file import Reader

STEPS = 1000


class Brake(budget.Hook):
    """A run would else be over before the kills had come."""

    def after_loop(self, engine: budget.Engine) -> None:
        time.sleep(0.04)


class Job(kills.Job):
    def __init__(self, framework: Any, way: Any, sizes: Sizes, folder: Path, loop: int) -> None:
        def train() -> None:
            framework.set_up(is_deterministic=True)
            options = {"max_steps": STEPS, "steps_per_loop": loop, "checkpoint_every": "50steps"}
            way.train(framework.network(*sizes.small), folder, hooks=[Brake()], **options)

        self._process = FORKS.Process(target=train)
        self._process.start()


def check(framework: Any, way: Any, sizes: Sizes, folder: Path) -> Iterator[Row]:
    def job(place: Path, loop: int = 20) -> Job:
        return Job(framework, way, sizes, place, loop)

    broken, unbroken = folder / "broken", folder / "unbroken"
    first = job(broken)
    first.wait(lambda: any(broken.glob("checkpoints/0*/state.json")))
    first.send(signal.SIGKILL)
    statuses = [first.wait()]
    stopped = kills.strike(job(broken), broken, "training", signal.SIGTERM, random.Random(0))
    statuses += [job(broken).wait(), job(unbroken, loop=50).wait()]
    if statuses != [-signal.SIGKILL, 0, 0] or not stopped.kills:
        raise ChildProcessError(f"its jobs have ended with {statuses}, as shown above")
    resumes = [
        one["first_step"] for one in json.loads((broken / "summary.json").read_text())["jobs"]
    ]
    is_same = _bits(broken) == _bits(unbroken)
    bad_rows = kills.bad_rows(broken, unbroken, STEPS)
    yield Row(
        "SIGKILL, SIGTERM, and resumes",
        f"{'the same' if is_same else 'other'} bits, from steps {resumes[-2]} and {resumes[-1]}"
        + f"; {bad_rows} rows of the log lost or repeated" * bool(bad_rows),
        "the same bits",
        is_same and not bad_rows and 0 < resumes[-2] < resumes[-1] < STEPS,
    )


def _bits(folder: Path) -> dict[str, bytes]:
    if not (path := folder / "model.safetensors").exists():
        return kills.final_weights(folder)
    file = Reader(path)
    return {name: file.raw(name).tobytes() for name in file.spans}
