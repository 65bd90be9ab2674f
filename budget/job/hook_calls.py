"""Makes every call to a user's hooks and stages, and holds what they log."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from budget.control.inbox import Inbox
from budget.errors import UsageError, shown
from budget.hooks import AnyEngine, Hook, HookList
from budget.job.runner_calls import RunnerCalls
from budget.job.state import RunState
from budget.status import Phase

_LAST_POINTS = ("after_stage", "after_launch")


class HookCalls:
    """
    Attributes:
        point: The point whose call is in hand, or nothing.
        val_batch: The index of the validation batch, at a val iter point.
    """

    def __init__(
        self, engine: AnyEngine, hooks: HookList, state: RunState, calls: RunnerCalls, inbox: Inbox
    ) -> None:
        self.point = ""
        self.val_batch: int | None = None
        self._engine = engine
        self._hooks = hooks
        self._state = state
        self._calls = calls
        self._inbox = inbox
        self._caller = ""
        self._logged: tuple[dict[str, float], dict[str, float]] = {}, {}

    @property
    def has_failed_alone(self) -> bool:
        """Then what was to begin is left to the next job. With peers, all must go on alike."""
        return self._inbox.failure is not None and not self._calls.workers.has_peers

    def tell(
        self, point: str, hooks: Iterable[Hook] | None = None, val_batch: int | None = None
    ) -> None:
        """Calls the hooks that listen to `point`, or those given."""
        for hook in self._hooks.at(point) if hooks is None else hooks:
            self._call(f"hook {hook.name!r}", getattr(hook, point), point, val_batch)

    def enter_stages(self, through: int) -> None:
        """Sets up each stage that this job has not, since a later one may build on an earlier."""
        state, calls = self._state, self._calls
        for stage in state.stages[state.stages_entered : through + 1]:
            if stage.setup:
                self._call("a stage's code", stage.setup, "its setup")
            if self.has_failed_alone:
                return
            calls.call("compile", calls.runner.enter_stage, stage)
            state.stage_entered()

    def note_cut_call(self, what_it_did: str) -> None:
        """What a hook does at loops is not exact in any case, so a cut there is no change."""
        if self.point and not self.point.endswith(("_loop", "_launch")):
            self._state.deviated(
                f"At step {self._state.position.step:,}, {self._caller} {what_it_did} in "
                f"{self.point}, so what happens there may be left out or done twice."
            )

    def log_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Holds a hook's own metrics until `take_logged`."""
        try:
            numbers = {str(name): float(np.mean(value)) for name, value in metrics.items()}
        except (AttributeError, TypeError, ValueError):
            raise UsageError(
                f"log_metrics: expected a dictionary of names and numbers, got {shown(metrics)}."
            ) from None
        for name, number in numbers.items():
            self._logged["_val_" in self.point or name.startswith("val_")][name] = number

    def take_logged(self) -> tuple[dict[str, float], dict[str, float]]:
        """What hooks have logged since the last call: of training, and of an evaluation."""
        logged, self._logged = self._logged, ({}, {})
        return logged

    def _call(
        self, who: str, code: Callable[[Any], object], point: str, val_batch: int | None = None
    ) -> None:
        """Runs a user's code. Its error waits until the job has saved, or all have cleaned up."""
        self._caller, self.point, self.val_batch = who, point, val_batch
        is_training = self._state.phase is Phase.TRAINING
        try:
            with self._calls.busy("hooks", expected_secs=math.inf, is_whole=is_training):
                code(self._engine)
        except (Exception, SystemExit) as error:
            if not (is_training or point in _LAST_POINTS):
                raise
            self._inbox.fail(error)
            if is_training:
                self.note_cut_call("failed")
        finally:
            self.point, self.val_batch = "", None
