"""Steps per second beside the same step in a bare loop, whose batches are on the device already.

They take turns in one process. A turn of ours is a loop, with all that the engine does around it.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import budget
from benchmarks.accelerator.parts import Row, Sizes, apart

TURN_SECS, TURNS = 0.4, 9
# Before these are over, something compiles, or the loops are still growing.
WARM_SECS = 2.0


class Turns(budget.Hook):
    """After each of our loops, a bare one has its turn, with a model of its own."""

    def __init__(self, bare: Any) -> None:
        super().__init__()
        self.rates: list[tuple[float, float]] = []
        self._bare, self._batches = bare, itertools.cycle(bare.batches())
        self._step, self._began, self._secs = 0, 0.0, 0.0
        bare.own()

    def after_loop(self, engine: budget.Engine) -> None:
        steps, ended = engine.iter - self._step, time.perf_counter()
        our_secs, done = ended - self._began, 0
        # As many steps, unless they take longer: a loop on the device may be many times as fast.
        while done < steps and (not done or time.perf_counter() - ended < TURN_SECS):
            self._bare.step(next(self._batches))
            done += 1
        self._bare.wait()
        if self._secs >= WARM_SECS:
            self.rates.append((steps / our_secs, done / (time.perf_counter() - ended)))
        if len(self.rates) == TURNS:
            engine.request_stop()
        self._secs += our_secs if self._step else 0
        self._step, self._began = engine.iter, time.perf_counter()


def check(framework: Any, way: Any, sizes: Sizes, folder: Path) -> Iterator[Row]:
    for name, size in {"small": sizes.small, "large": sizes.large}.items():
        rates = apart(functools.partial(_rates, framework, way, size, folder / name))
        ours, bare = map(statistics.median, zip(*rates, strict=True))
        low, ratio, high = statistics.quantiles(one / other for one, other in rates)
        yield Row(
            f"Steps/s, {name} step: ours, a bare loop",
            f"{ours:,.1f}, {bare:,.1f}: {ratio:.2f} x ({low:.2f} to {high:.2f})",
        )


def _rates(framework: Any, way: Any, size: Any, folder: Path) -> list[tuple[float, float]]:
    framework.set_up()
    turns = Turns(framework.network(*size))
    options = {"time_budget": "10m", "target_loop_secs": TURN_SECS}
    way.train(framework.network(*size), folder, hooks=[turns], **options)
    return turns.rates
