"""Makes every call to the runner: watched, charged to its category, and named in errors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from budget.control.agreement import Workers
from budget.control.watch import Call, Watch
from budget.errors import UsageError, shown
from budget.overrides import overrides
from budget.pace import Pace
from budget.runner import Loop, Runner
from budget.timing.clock import Clock
from budget.timing.ledger import Ledger

_Answer = TypeVar("_Answer")
_DESCRIBED = ("loop_form", "accelerator_type")


class RunnerCalls:
    def __init__(self, runner: Runner, clock: Clock, ledger: Ledger, watch: Watch) -> None:
        self.runner = runner
        self._clock = clock
        self._ledger = ledger
        self._watch = watch
        least = functools.partial(self.call, None, runner.agree) if self.has("agree") else None
        self.workers = Workers(least, lambda: runner.worker_index)

    def has(self, method: str) -> bool:
        """Whether the runner has its own."""
        return overrides(self.runner, Runner, method)

    @contextlib.contextmanager
    def busy(self, category: str | None = None, **watched: Any) -> Iterator[Call]:
        """Wraps work that may hang. With no category, its time goes to the one that is open."""
        charged = self._ledger.spending(category) if category else contextlib.nullcontext()
        with charged, self._watch.watched(call := Call(**watched)):
            yield call

    def call(
        self, category: str | None, method: Callable[..., _Answer], *arguments: Any, **watched: Any
    ) -> _Answer:
        with self.busy(category, **watched), named(getattr(method, "__name__", "call")):
            return method(*arguments)

    def training(
        self, steps: int, step_secs: float, cutoff: float, *, yields: bool = True
    ) -> contextlib.AbstractContextManager[Call]:
        """Wraps a loop, whoever runs it."""
        return self.busy(
            "train",
            routine=True,
            expected_secs=steps * step_secs,
            answers_in=step_secs if self.runner.can_interrupt else steps * step_secs,
            # A single step always runs: a hook may have been told that it is about to.
            cutoff=cutoff if steps > 1 else None,
            yields=yields,
            waits_for_input=self._waits_for_input,
        )

    def evaluate(self, first: int, count: int, cutoff: float | None) -> tuple[Loop, float]:
        """Returns what the call did, and how long it took. With no `cutoff`, it is to compile."""
        with self.busy(
            "compile" if cutoff is None else "eval",
            routine=cutoff is not None,
            cutoff=cutoff if count > 1 or self.has("time_evaluation") else None,
            waits_for_input=None if cutoff is None else self._waits_for_input,
        ) as call:
            began = self._clock.now()
            with named("evaluate"):
                answer = self.runner.evaluate(first, count)
            loop = in_plain_numbers("evaluate", answer)
            call.compiled = loop.compiled
            return loop, self._clock.now() - began

    def time_evaluation(self, secs: float) -> tuple[Loop, float]:
        loop, whole_secs = self.call("eval", self.runner.time_evaluation, secs)
        return in_plain_numbers("time_evaluation", loop), whole_secs

    def _waits_for_input(self) -> bool:
        self.runner.interrupt()
        return not self.workers.has_peers and self.runner.steps_before_hang() is not None

    def seek(self, step: int, category: str) -> Generator[int, None, None]:
        with self.busy(category), named("seek"):
            for done in self.runner.seek(step) or ():
                with self.busy():  # Each report is a sign of life.
                    yield done

    def skip(self, steps: int) -> Loop:
        return in_plain_numbers("skip", self.call(None, self.runner.skip, steps))

    def pace(self, pace: Pace) -> None:
        self.call(None, self.runner.pace, pace, routine=True)

    def reset_metrics(self) -> None:
        self.call(None, self.runner.reset_metrics, routine=True)

    def save(self, folder: str) -> None:
        self.call("checkpoint", self.runner.save, folder)

    def rehearse_save(self, folder: str) -> None:
        method = self.runner.rehearse_save if self.has("rehearse_save") else self.runner.save
        self.call("checkpoint", method, folder)

    def export(self, folder: str) -> None:
        self.call("checkpoint", self.runner.export, folder)

    def weights_are_finite(self) -> bool:
        """On all workers."""
        own = self.call(None, self.runner.weights_are_finite)
        return self.workers.all("whether the weights are finite", own)

    def settings(self) -> Mapping[str, Any]:
        found = self.call(None, self.runner.settings)
        return _require(isinstance(found, Mapping), "settings", "a dictionary", found)

    def caveats(self) -> Sequence[str]:
        found = self.call(None, self.runner.caveats)
        is_right = isinstance(found, Iterable) and not isinstance(found, str)
        return _require(is_right, "caveats", "a list of sentences", found)

    def describe(self) -> Mapping[str, Any]:
        """Any thread may call it."""
        found = self.runner.describe()
        is_right = isinstance(found, Mapping) and all(
            name in _DESCRIBED and isinstance(value, str | None) for name, value in found.items()
        )
        return _require(is_right, "describe", f"text for {' and '.join(_DESCRIBED)}", found)


def in_plain_numbers(method: str, loop: object) -> Loop:
    """What a runner's `method` has returned, with Python's numbers in place of a framework's."""
    if not isinstance(loop, Loop):
        raise _wrong(method, "a budget.Loop(steps, metrics)", loop)
    rate, waited = loop.learning_rate, loop.input_wait_secs
    try:
        return dataclasses.replace(
            loop,
            steps=int(loop.steps),
            metrics={name: float(np.mean(value)) for name, value in loop.metrics.items()},
            compiled=bool(loop.compiled),
            learning_rate=None if rate is None else float(rate),
            input_wait_secs=None if waited is None else float(waited),
        )
    except (AttributeError, TypeError, ValueError):
        raise _wrong(method, "a Loop with a dictionary of numbers as its metrics", loop) from None


@contextlib.contextmanager
def named(method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"step-budget was in the runner's {method}().")
        raise


def _require(is_right: bool, method: str, expected: str, found: _Answer) -> _Answer:
    if not is_right:
        raise _wrong(method, expected, found)
    return found


def _wrong(method: str, expected: str, found: object) -> UsageError:
    return UsageError(f"The runner's {method}(): expected {expected}, got {shown(found)}.")
