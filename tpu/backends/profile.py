"""Profiles for TensorBoard."""

from __future__ import annotations

import posixpath
from collections.abc import Callable

from budget import Engine, Hook, Progress, Trigger
from budget.log import logger
from budget.store.logs import TENSORBOARD


class _AtSteps(Trigger):
    def __init__(self, *steps: int) -> None:
        self._steps = steps

    def fires(self, before: Progress, after: Progress) -> bool:
        return any(before.step < step <= after.step for step in self._steps)

    def next_step(self, now: Progress) -> int | None:
        return min((step for step in self._steps if step > now.step), default=None)


class Profile(Hook):
    """Profiles from when `first` steps are done until `last` are.

    Args:
        start, stop: The back end's profiler. `start` takes a folder.
    """

    def __init__(
        self, first: int, last: int, start: Callable[[str], None], stop: Callable[[], None]
    ) -> None:
        super().__init__("profile_steps", trigger=_AtSteps(first, last))
        self._steps = range(first, last)
        self._start, self._stop = start, stop
        self._began_at: int | None = None

    def before_loop(self, engine: Engine) -> None:
        if self._began_at is None and engine.iter in self._steps:
            self._start(posixpath.join(engine.model_dir, TENSORBOARD))
            self._began_at = engine.iter

    def after_loop(self, engine: Engine) -> None:
        if engine.iter not in self._steps:
            self.after_launch(engine)

    def after_launch(self, engine: Engine) -> None:
        if self._began_at is not None:
            self._stop()
            logger.info("Profiled steps %d:%d.", self._began_at, engine.iter)
            self._began_at = None
