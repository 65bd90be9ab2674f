"""Checks the deadline, a resume and peak memory, and measures speed, on JAX and on PyTorch.

make test-accelerator                       # on a GPU or a TPU, or else on the CPU
make test-accelerator PYTHON=python3.12 ARGS='--check=memory --framework=torch'

It installs nothing, and needs neither Keras nor TensorFlow.
"""

import argparse
import contextlib
import importlib
import importlib.util
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FRAMEWORKS = ("jax", "torch")
CHECKS = ("deadline", "resume", "memory", "speed")
# What the library itself imports, with the names to install.
NEEDED = {"absl": "absl-py", "ml_dtypes": "ml-dtypes"}
NEEDED |= {name: name for name in ("fsspec", "numpy", "rich", "tensorboard")}
MOST_SECS = 570
VERDICTS = {True: "passed", False: "FAILED", None: ""}


def rows_of(name: str, checks: list[str], scratch: str) -> Iterator[str | list[str]]:
    """The device's name, and then the lines of its table."""
    from benchmarks.accelerator import parts

    try:
        framework = importlib.import_module(f"benchmarks.accelerator.on_{name}")
        device, is_cpu = parts.apart(framework.device)
    except Exception as error:
        yield [name, "Finding a device", str(error), "", VERDICTS[False]]
        return
    yield device
    sizes = parts.ON_A_CPU if is_cpu else parts.ON_AN_ACCELERATOR
    for check in checks:
        module = importlib.import_module(f"benchmarks.accelerator.{check}")
        for label, way in framework.WAYS.items():
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                try:
                    for row in module.check(framework, way, sizes, Path(folder)):
                        yield [label, row.what, row.found, row.target, VERDICTS[row.passed]]
                except ChildProcessError as error:
                    yield [label, check.capitalize(), str(error), "", VERDICTS[False]]


def send_rows(pipe: Any, *arguments: Any) -> None:
    os.setpgrp()
    logging.disable(logging.WARNING)
    for row in rows_of(*arguments):
        pipe.send(row)


def run(name: str, checks: list[str], until: float) -> Iterator[str | list[str]]:
    """In a group of processes that has only this framework, and that ends with it."""
    forks = multiprocessing.get_context("fork")
    ours, theirs = forks.Pipe()
    with tempfile.TemporaryDirectory() as scratch:
        process = forks.Process(target=send_rows, args=(theirs, name, checks, scratch))
        process.start()
        theirs.close()
        try:
            while ours.poll(max(0, until - time.monotonic())):
                yield ours.recv()
            yield [name, "The other checks", "no time was left", f"{MOST_SECS} s", VERDICTS[False]]
        except EOFError:
            process.join()
            if process.exitcode:
                yield [name, "The other checks", "an error, as shown above", "", VERDICTS[False]]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def frameworks_to_check(asked: list[str] | None) -> list[str]:
    """It exits if this Python cannot run the checks."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(
            f"{sys.executable} is older than Python 3.11. Name another, as in PYTHON=python3.12."
        )
    found = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    lacks = (
        [name for name in asked or () if name not in found] if asked or found else ["jax or torch"]
    )
    lacks += [package for name, package in NEEDED.items() if not importlib.util.find_spec(name)]
    if lacks:
        sys.exit(
            f"{sys.executable} lacks {', '.join(lacks)}. Install that, or name another Python, as "
            "in: make test-accelerator PYTHON=/path/to/python"
        )
    return asked or found


def main() -> int:
    parser = argparse.ArgumentParser("make test-accelerator", description=__doc__.splitlines()[0])
    parser.add_argument("--framework", action="append", choices=FRAMEWORKS)
    parser.add_argument("--check", action="append", choices=CHECKS)
    options, began = parser.parse_args(), time.monotonic()
    devices, rows = [], []
    for name in frameworks_to_check(options.framework):
        for row in run(name, options.check or list(CHECKS), began + MOST_SECS):
            (devices if isinstance(row, str) else rows).append(row)
            print(
                f"{time.monotonic() - began:4.0f} s ",
                row if isinstance(row, str) else ": ".join(row[:3]),
                file=sys.stderr,
            )
    table = [["Way", "What", "Found", "Target", "Result"], *sorted(rows, key=lambda row: row[0])]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    print(f"\nOn {'; and '.join(devices) or 'no device'}, in {time.monotonic() - began:.0f} s:\n")
    for row in table:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    return int(any(row[-1] == VERDICTS[False] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
