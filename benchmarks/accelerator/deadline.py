"""Whether a job is saved and its device idle by the deadline, on another process's clock.

The step is long and nothing in it waits for the device, so the host runs far ahead of the kernels.
"""

import datetime
import importlib
import json
import logging
import multiprocessing
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.accelerator.parts import Row, Sizes

SECS = 20
# To be on time is nothing to a job that hardly trains.
MOST_UNUSED = 0.5


def check(framework: Any, way: Any, sizes: Sizes, folder: Path) -> Iterator[Row]:
    anew = multiprocessing.get_context("spawn")  # A forked process would skip Python's own exit.
    ours, theirs = anew.Pipe()
    process = anew.Process(target=_job, args=(framework.__name__, way, sizes, folder, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        ours.send(at := time.time() + SECS)
        ours.recv()
    except (EOFError, ConnectionError):
        raise ChildProcessError("its job has failed, as shown above") from None
    finally:
        left = time.time()
        process.join()
    left, gone = at - left, at - time.time()
    found = json.loads((folder / "summary.json").read_text())
    yield Row(
        f"Seconds left of {SECS}: saved and idle, process gone",
        f"{left:.2f}, {gone:.2f} ({found['step']:,} steps)",
        f"the first 0 to {MOST_UNUSED * SECS:.0f}",
        0 <= left <= MOST_UNUSED * SECS and 0 < found["step"] == found["saved_step"],
    )


def _job(name: str, way: Any, sizes: Sizes, folder: Path, pipe: Any) -> None:
    logging.disable(logging.WARNING)
    framework = importlib.import_module(name)
    framework.set_up()
    work = framework.network(*sizes.large)
    pipe.send("ready")
    way.train(work, folder, deadline=datetime.datetime.fromtimestamp(pipe.recv(), datetime.UTC))
    work.wait()
    pipe.send("idle")
