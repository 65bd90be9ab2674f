"""The runner, as the rest of a job uses it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from budget.control.watch import Call, Watch
from budget.errors import UsageError, shown
from budget.job.agreement import Agreement
from budget.runner import Loop, Runner
from budget.stages import Stage
from budget.timing.clock import Clock
from budget.timing.ledger import Ledger

_Answer = TypeVar("_Answer")
_DESCRIBED = ("loop_form", "accelerator_type")


class Device:
    """Makes every call to the runner: watched, charged to its category, and named in errors.

    Attributes:
        runner: For its attributes, which cost nothing to read.
        has_peers: Whether other workers train alongside, from the first agreement on.
    """

    def __init__(self, runner: Runner, clock: Clock, ledger: Ledger, watch: Watch) -> None:
        self.runner = runner
        self.has_peers = False
        self._clock = clock
        self._ledger = ledger
        self._watch = watch

    @contextlib.contextmanager
    def busy(self, category: str | None = None, **watched: Any) -> Iterator[Call]:
        """Wraps work that may hang. With no category, its time goes to the one that is open."""
        charged = self._ledger.spending(category) if category else contextlib.nullcontext()
        with charged, self._watch.watched(call := Call(**watched)):
            yield call

    def train(self, steps: int, step_secs: float, cutoff: float) -> tuple[Loop, float]:
        with self.busy(
            "train",
            routine=True,
            expected_secs=steps * step_secs,
            answers_in=step_secs if self.runner.can_interrupt else steps * step_secs,
            # A single step always runs: a hook may have been told that it is about to.
            cutoff=cutoff if steps > 1 else None,
            yields=True,
            waits_for_input=self._waits_for_input,
        ) as call:
            return self._timed(call, self.runner.train, steps)

    def _waits_for_input(self) -> bool:
        self.runner.interrupt()
        return not self.has_peers and self.runner.steps_before_hang() is not None

    def evaluate(self, first: int, count: int, cutoff: float) -> tuple[Loop, float]:
        until = cutoff if count > 1 else None
        with self.busy(
            "eval", routine=True, cutoff=until, waits_for_input=self._waits_for_input
        ) as call:
            return self._timed(call, self.runner.evaluate, first, count)

    def compile_evaluation(self) -> tuple[Loop, float]:
        with self.busy("compile") as call:
            return self._timed(call, self.runner.evaluate, 0, 1)

    def seek(self, step: int, category: str) -> Generator[int, None, None]:
        with self.busy(category), _named("seek"):
            yield from self.runner.seek(step) or ()

    def restart_data(self) -> bool:
        return self._call("restore", self.runner.restart_data)

    def settings(self) -> Mapping[str, Any]:
        found = self._call(None, self.runner.settings)
        return _require(isinstance(found, Mapping), "settings", "a dictionary", found)

    def describe(self) -> Mapping[str, Any]:
        """Any thread may call it."""
        found = self.runner.describe()
        is_right = isinstance(found, Mapping) and all(
            name in _DESCRIBED and isinstance(value, str | None) for name, value in found.items()
        )
        return _require(is_right, "describe", f"text for {' and '.join(_DESCRIBED)}", found)

    def caveats(self) -> Sequence[str]:
        found = self._call(None, self.runner.caveats)
        is_right = isinstance(found, Iterable) and not isinstance(found, str)
        return _require(is_right, "caveats", "a list of sentences", found)

    def enter_stage(self, stage: Stage) -> None:
        self._call("compile", self.runner.enter_stage, stage)

    def prepare(self, engine: Any) -> float:
        """Returns how long it took."""
        began = self._clock.now()
        self._call("compile", self.runner.prepare, engine)
        return self._clock.now() - began

    def reset_metrics(self) -> None:
        self._call(None, self.runner.reset_metrics, routine=True)

    def look_ahead(self, cutoff: float) -> None:
        self._call(None, self.runner.look_ahead, routine=True, cutoff=cutoff)

    def weights_are_finite(self) -> bool:
        own = self._call(None, self.runner.weights_are_finite)
        return not self.agree(diverged=not own).diverged

    def finalize(self) -> bool:
        return self._call(None, self.runner.finalize)

    def save(self, folder: str) -> None:
        self._call("checkpoint", self.runner.save, folder)

    def background_save(self) -> Callable[[str], None] | None:
        return self._call("checkpoint", self.runner.background_save)

    def parts(self) -> Mapping[str, Callable[[str], None]]:
        return self._call("checkpoint", self.runner.parts)

    def checksum(self) -> object:
        return self._call(None, self.runner.checksum)

    def verify(self, folder: str) -> None:
        self._call(None, self.runner.verify, folder)

    def restore(self, folder: str) -> None:
        self._call("restore", self.runner.restore, folder)

    def export(self, folder: str) -> None:
        self._call("checkpoint", self.runner.export, folder)

    def load_export(self, folder: str) -> None:
        self._call("restore", self.runner.load_export, folder)

    def agree(self, **view: Any) -> Agreement:
        """What all workers go by, given this one's view of some of `Agreement`'s fields."""
        own = Agreement(**view, has_peers=not self.runner.is_chief)
        agreed = own.through(lambda numbers: self._call(None, self.runner.agree, numbers))
        self.has_peers = agreed.has_peers
        return agreed

    def _call(
        self, category: str | None, method: Callable[..., _Answer], *arguments: Any, **watched: Any
    ) -> _Answer:
        with self.busy(category, **watched), _named(getattr(method, "__name__", "call")):
            return method(*arguments)

    def _timed(
        self, call: Call, method: Callable[..., Loop], *arguments: Any
    ) -> tuple[Loop, float]:
        name, began = getattr(method, "__name__", "call"), self._clock.now()
        with _named(name):
            loop = method(*arguments)
        secs = self._clock.now() - began
        _require(isinstance(loop, Loop), name, "a budget.Loop(steps, metrics)", loop)
        try:
            plain = _in_plain_numbers(loop)
        except (AttributeError, TypeError, ValueError):
            raise _wrong(name, "a Loop with a dictionary of numbers as its metrics", loop) from None
        call.compiled = plain.compiled
        return plain, secs


def _in_plain_numbers(loop: Loop) -> Loop:
    rate, waited = (
        None if value is None else float(value)
        for value in (loop.learning_rate, loop.input_wait_secs)
    )
    return dataclasses.replace(
        loop,
        steps=int(loop.steps),
        metrics={name: float(np.mean(value)) for name, value in loop.metrics.items()},
        compiled=bool(loop.compiled),
        learning_rate=rate,
        input_wait_secs=waited,
    )


def _require(is_right: bool, method: str, expected: str, found: _Answer) -> _Answer:
    if not is_right:
        raise _wrong(method, expected, found)
    return found


def _wrong(method: str, expected: str, found: object) -> UsageError:
    return UsageError(f"The runner's {method}(): expected {expected}, got {shown(found)}.")


@contextlib.contextmanager
def _named(method: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"step-budget was in the runner's {method}().")
        raise
