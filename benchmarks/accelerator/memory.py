"""How many copies of the state the device holds, and how many more the host does for a save.

The state is many arrays of one size, and its step needs no memory of its own. The host's figure
is the process's resident memory, looked at every millisecond, less what it was while training.
"""

import contextlib
import ctypes
import functools
import mmap
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import budget
from benchmarks.accelerator.parts import Row, Sizes, apart

ARRAYS = 32
MOST_ON_THE_DEVICE = 1.25
# Resident memory also has the array in hand, threads' stacks, and whatever is imported late.
SLACK = 0.1
_M_MMAP_THRESHOLD = -3


def check(framework: Any, way: Any, sizes: Sizes, folder: Path) -> Iterator[Row]:
    def measure(function: Any, *arguments: Any) -> Any:
        def job() -> Any:
            framework.set_up(cpus=2)  # A CPU copies an array to the host only if it is sharded.
            return function(framework, way, sizes.state_bytes, *arguments)

        return apart(job)

    peaks = {moment: measure(on_the_device, moment, folder / "run") for moment in MOMENTS}
    yield Row(
        f"Device peak / state: {', '.join(peaks)}",
        ", ".join(f"{peak:.2f}" for peak in peaks.values()),
        f"{MOST_ON_THE_DEVICE} at most",
        all(1 <= peak <= MOST_ON_THE_DEVICE for peak in peaks.values()),
    )
    during, after = measure(on_the_host, folder / "saves")
    yield Row(
        "Host's extra / state: in a save, after it",
        f"{during:.2f}, {after:.2f}",
        f"1 and 0, within {SLACK}",
        during <= 1 + SLACK and after <= SLACK,
    )


def _start(way: Any, make: Any, folder: Path) -> None:
    way.train(make(), folder, max_steps=2)


def _resume(way: Any, make: Any, folder: Path) -> None:
    assert way.train(make(), folder, max_steps=4).jobs[-1]["first_step"] == 2


def _load(way: Any, make: Any, folder: Path) -> None:
    assert way.load(make(), folder) == 4


def _rewind(way: Any, make: Any, folder: Path) -> None:
    assert way.train(make(bad_batch=2), f"{folder}-bad", max_steps=4, rewind=1).rewinds


MOMENTS = {"start": _start, "resume": _resume, "load": _load, "rewind": _rewind}


def on_the_device(framework: Any, way: Any, size: int, moment: str, folder: Path) -> float:
    """The moments must come in their order."""
    with framework.device_peak() as peak:
        MOMENTS[moment](way, functools.partial(framework.ballast, size, ARRAYS), folder)
    return peak[0] / framework.ballast(size, ARRAYS).size


def on_the_host(framework: Any, way: Any, size: int, folder: Path) -> tuple[float, float]:
    """Over a save in the background, the closing save and the export; and once they are over."""

    class Watch(budget.Hook):
        def after_loop(self, engine: budget.Engine) -> None:
            if engine.iter == 2:
                seen.append(_resident_bytes())
                watcher.start()

    def watch() -> None:
        while not is_over.wait(0.001):
            seen.append(_resident_bytes())

    with contextlib.suppress(AttributeError):  # Or glibc might keep what has been freed.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    seen: list[int] = []
    work, is_over = framework.ballast(size, ARRAYS), threading.Event()
    watcher = threading.Thread(target=watch, daemon=True)
    options = {"steps_per_loop": 1, "checkpoint_every": "4steps", "max_steps": 7}
    assert way.train(work, folder, hooks=[Watch()], **options).saves == 2
    is_over.set()
    watcher.join()
    return (max(seen) - seen[0]) / work.size, max(0, _resident_bytes() - seen[0]) / work.size


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
