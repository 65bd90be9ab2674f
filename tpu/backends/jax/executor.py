"""Runs a pure step over batches, in calls short enough for signals and the deadline."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from budget.timing.clock import Clock
from tpu.backends.jax.call import Call, Eager, Tally, looked_up
from tpu.backends.jax.devices import Devices
from tpu.backends.jax.input import (
    MAX_BLOCK_LENGTH,
    MAX_ROW_BLOCK_LENGTH,
    Batches,
    block_length,
    length_of,
    shape_of,
)
from tpu.backends.jax.tracing import Step, Traced, type_of
from tpu.backends.protocols import Ran
from tpu.metrics import settled
from tpu.state.matching import Entry

# Two calls are under way at a time, so an interrupt takes up to four times this.
_CALL_SECS = 0.02


class Cache:
    """Has JAX keep our programs in a local folder, which the engine carries from job to job.

    It leaves a cache of the user's own alone, and JAX's settings as they were.

    Attributes:
        folder: None if it is not in use.
    """

    def __init__(self, is_wanted: bool) -> None:
        is_free = is_wanted and not jax.config.jax_compilation_cache_dir
        self._scratch = tempfile.TemporaryDirectory(prefix="step-budget-xla-") if is_free else None
        self.folder = self._scratch.name if self._scratch else None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if not self.folder:
            yield
            return
        ours = {
            "jax_compilation_cache_dir": self.folder,
            "jax_persistent_cache_min_compile_time_secs": 0,
            # These would put the folder's name, which is new in each job, into the key.
            "jax_persistent_cache_enable_xla_caches": "none",
        }
        usual = {name: getattr(jax.config, name) for name in ours}
        try:
            _apply(ours)
            yield
        finally:
            _apply(usual)

    def close(self) -> None:
        if self._scratch:
            self._scratch.cleanup()


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@dataclasses.dataclass
class Context:
    """What all executors of a job share.

    Attributes:
        compile_secs: The longest that one shape of batch has taken, in any job.
        caveats: Where this job differs from the one that wrote the checkpoint.
    """

    devices: Devices
    cache: Cache
    stop: threading.Event
    clock: Clock
    compile_secs: float = 0.0
    caveats: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Traces:
    """One step, traced once for each shape of batch.

    Attributes:
        arrays: The examples on the device, if the batches are their row numbers.
    """

    step: Step
    entries: Sequence[Entry]
    is_eager: bool
    devices: Devices
    arrays: Any = None
    done: dict[Hashable, Traced] = dataclasses.field(default_factory=dict)

    def of(self, leaves: list[Any], batch: Any) -> Traced:
        if (shape := shape_of(batch)) not in self.done:
            spec = jax.eval_shape(looked_up, batch, self.arrays)
            self.done[shape] = self._traced(leaves, spec)
        return self.done[shape]

    def _traced(self, leaves: list[Any], batch: Any) -> Traced:
        """On explicit axes, a step that cannot take its rows split gets all of them everywhere."""
        if (devices := self.devices).is_explicit:
            split = jax.tree.map(lambda x: type_of(x, devices.sharding_by_rows(x.shape)), batch)
            with contextlib.suppress(Exception):  # Any other fault will show again.
                return Traced.of(self.step, self.entries, leaves, split)
        return Traced.of(self.step, self.entries, leaves, batch)

    def metrics(self, tally: Tally | None) -> dict[str, Any]:
        """In the step's own order."""
        found = tally.read() if tally else {}
        order = [name for traced in self.done.values() for name in traced.metrics]
        return settled({name: found[name] for name in [*order, *found] if name in found})


class Executor:
    """Compiles once for each shape of batch, whatever the number of steps.

    Args:
        is_fused: Whether a call takes a block of batches, or one.
        donates: Whether the leaves that a step replaces are used up.

    Attributes:
        tally: The metrics since it was last set to None.
        compile_secs: What the last program took.
        may_compile: Asked before another shape is compiled.
    """

    def __init__(self, traces: Traces, context: Context, *, is_fused: bool, donates: bool) -> None:
        self.tally: Tally | None = None
        self.compile_secs = 0.0
        self.may_compile: Callable[[], bool] = lambda: True
        self._traces, self._context = traces, context
        self._is_fused, self._donates = is_fused, donates
        self._programs: dict[Hashable, Call | Eager] = {}
        has_rows = traces.arrays is not None
        self._longest = MAX_ROW_BLOCK_LENGTH if has_rows else MAX_BLOCK_LENGTH
        # Processes must make the very same calls, so none may size them by its own clock.
        self._most = self._longest if context.devices.many_workers else 1

    def run(self, leaves: list[Any], source: Batches, count: int) -> Ran:
        """Runs up to `count` steps, and waits for them. `leaves` is kept up to date in place."""
        clock, stop = self._context.clock, self._context.stop
        steps, waited, known, error = 0, 0.0, len(self._programs), None
        while steps < count and not stop.is_set():
            if waits := not source.is_ready:
                jax.block_until_ready(self.tally)  # Until then, the device is not waiting.
            began = clock.now()
            try:
                batch = source.head()
            except Exception as raised:
                batch, error = None, raised
            waited += waits * (clock.now() - began)
            if batch is None or not (program := self.program(leaves, batch)):
                break
            if not steps and self.tally and not program.can_add_to(self.tally):
                self.tally = None  # It is from a job that had other metrics.
            steps += self._call(program, leaves, source, count - steps)
        jax.block_until_ready((self.tally, leaves))
        has_ended = steps < count and source.is_over
        return Ran(steps, has_ended, len(self._programs) > known, error, waited)

    def program(self, leaves: list[Any], batch: Any) -> Call | Eager | None:
        if (shape := shape_of(batch)) not in self._programs:
            if self._programs and not self.may_compile():
                return None
            began = self._context.clock.now()
            self._programs[shape] = self._compiled(leaves, batch)
            self.compile_secs = self._context.clock.now() - began
        return self._programs[shape]

    def _call(self, program: Call | Eager, leaves: list[Any], source: Batches, most: int) -> int:
        clock, before = self._context.clock, self.tally
        block = source.take(min(most, program.length, self._most))
        count, began = length_of(block), clock.now()
        self.tally = program(leaves, before or program.empty, block, count)
        jax.block_until_ready(before and before.examples)
        if before and not self._context.devices.many_workers:
            if (secs := clock.now() - began) > 2 * _CALL_SECS:
                self._most = max(1, int(self._most * _CALL_SECS / secs))
            elif secs < _CALL_SECS / 2 and count == self._most:
                self._most = min(2 * count, self._longest)
        return count

    def _compiled(self, leaves: list[Any], batch: Any) -> Call | Eager:
        traces = self._traces
        if traces.is_eager:
            return Eager(traces.step, traces.arrays)
        make = functools.partial(Call, donates=self._donates, platform=jax.default_backend())
        length = block_length(batch, self._longest) if self._is_fused else 1
        program = make(
            traces.of(leaves, batch), leaves, batch, traces.arrays, length, self._context.devices
        )
        with self._context.cache.in_use():
            program.compile()
        return program
