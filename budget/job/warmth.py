"""Carries compiled programs from one job to the next."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from budget.job.device import Device
from budget.log import logger
from budget.store.compile_cache import Programs
from budget.store.files import Location
from budget.store.folder import RunFolder
from budget.timing import machine
from budget.timing.clock import Clock


class Warmth:
    """No fault of the cache harms a job: it then compiles for itself.

    Args:
        cache: None if it is off.
        takes_records: Whether it may get programs that hold data, if it is in a bucket.
    """

    def __init__(
        self,
        cache: Location | None,
        folder: RunFolder,
        device: Device,
        clock: Clock,
        *,
        takes_records: bool,
    ) -> None:
        self._cache = cache
        self._folder = folder
        self._device = device
        self._clock = clock
        self._takes_records = takes_records
        self._programs: Programs | None = None

    def fetch(self) -> None:
        runner = self._device.runner
        if self._cache and (local := runner.compile_cache_folder):
            platform = f"{machine.processor()}\n{runner.describe_platform()}"
            self._programs = Programs(self._cache, local, platform)
            with self._tolerated():
                if count := self._programs.fetch():
                    logger.info("Compiled programs found in the cache: %d.", count)

    def keep(self) -> None:
        """Call it after work that may have compiled, when nothing is being compiled."""
        runner = self._device.runner
        if not (self._cache and self._programs and runner.is_chief):
            return
        holds_data = runner.compiles_in_data
        if self._cache.is_local or self._takes_records or not holds_data:
            with self._tolerated():
                self._folder.require_still_ours()
                self._programs.keep(self._clock.wall(), is_private=holds_data)

    @contextlib.contextmanager
    def _tolerated(self) -> Iterator[None]:
        assert self._cache
        try:
            with self._device.busy("compile"):
                yield
        except OSError as error:
            self._programs = None
            logger.warning(
                "Cannot use the compile cache %r: %s. This job goes on without it.",
                self._cache.url,
                error.strerror or error,
            )
