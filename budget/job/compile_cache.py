"""Carries compiled programs from one job to the next."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from budget.job.context import Context
from budget.log import logger
from budget.options.values import OFF
from budget.store.compile_cache import COMPILE_CACHE, Programs
from budget.store.files import Location
from budget.timing import machine


class CompileCache:
    """No fault of the cache harms a job: it then compiles for itself."""

    def __init__(self, job: Context) -> None:
        self._job = job
        self._folder = job.folder.root / COMPILE_CACHE
        if job.config.compile_cache and job.config.compile_cache != OFF:
            self._folder = Location.at(job.config.compile_cache, job.host.drivers)
        self._programs: Programs | None = None

    def fetch(self) -> None:
        runner = self._job.runner
        if self._job.config.compile_cache != OFF and (local := runner.compile_cache_folder):
            platform = f"{machine.processor()}\n{runner.describe_platform()}"
            self._programs = Programs(self._folder, local, platform)
            with self._tolerated():
                if count := self._programs.fetch():
                    logger.info("Compiled programs found in the cache: %d.", count)

    def keep(self) -> None:
        """Call it after work that may have compiled, when nothing is being compiled."""
        job = self._job
        if not (self._programs and job.runner.is_chief):
            return
        holds_data = job.runner.compiles_in_data
        if self._folder.is_local or job.config.records_in_bucket or not holds_data:
            with self._tolerated():
                job.folder.require_still_ours()
                self._programs.keep(job.clock.wall(), is_private=holds_data)

    @contextlib.contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            with self._job.calls.busy("compile"):
                yield
        except OSError as error:
            self._programs = None
            logger.warning(
                "Cannot use the compile cache %r: %s. This job goes on without it.",
                self._folder.url,
                error.strerror or error,
            )
