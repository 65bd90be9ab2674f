"""What the checks share. Each job is a process of its own, since a device serves one at a time."""

import multiprocessing
from collections.abc import Callable
from typing import Any, NamedTuple

import budget
from budget.store.summary import Result

# The process that forks has imported its framework and run nothing, so a job starts at once.
FORKS = multiprocessing.get_context("fork")


class Row(NamedTuple):
    """A line of the table. One that only measures has None for `passed`."""

    what: str
    found: str
    target: str = ""
    passed: bool | None = None


class Sizes(NamedTuple):
    """A network is given by its width, its depth, and the rows in a batch."""

    large: tuple[int, int, int]
    state_bytes: int
    small: tuple[int, int, int] = 64, 2, 32


ON_A_CPU = Sizes(large=(1024, 4, 256), state_bytes=256 << 20)
ON_AN_ACCELERATOR = Sizes(large=(4096, 4, 2048), state_bytes=1 << 30)


class InARun:
    """A way to train: a loop of one's own, in `budget.Run`."""

    @staticmethod
    def train(work: Any, folder: Any, **options: Any) -> Result:
        with budget.Run(folder, state=work.own(), verbose=False, **options) as run:
            for batch in run.batches(work.batches()):
                run.log(loss=work.step(batch))
        return run.result

    @staticmethod
    def load(work: Any, folder: Any) -> int:
        return budget.load(work.own(), folder)


def apart(function: Callable[[], Any]) -> Any:
    """What it returns, in a new process."""
    ours, theirs = FORKS.Pipe()
    process = FORKS.Process(target=lambda: theirs.send(function()))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        raise ChildProcessError("its job has failed, as shown above") from None
    finally:
        process.join()
