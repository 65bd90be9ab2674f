"""Which workers load compiled programs from the cache, and which one stores them."""

from __future__ import annotations

import zlib

from budget.job.context import Context
from budget.log import logger
from budget.options.values import OFF
from budget.store.compile_cache import COMPILE_CACHE, Programs
from budget.store.files import Location
from budget.timing import machine


class CompileCache:
    """Carries the files in the runner's `compile_cache_folder` from job to job."""

    def __init__(self, job: Context) -> None:
        self._job = job
        self._programs: Programs | None = None

    def fetch(self) -> None:
        """All workers load the same programs, or none.

        On GPUs, XLA shares its autotuning out among the workers. One that compiles would wait for
        the share of one that has loaded.
        """
        job, url, found = self._job, self._job.config.compile_cache, []
        if url != OFF and (local := job.runner.compile_cache_folder):
            cache = Location.at(url, job.host.drivers) if url else job.folder.root / COMPILE_CACHE
            platform = f"{machine.processor()}\n{job.runner.describe_platform()}"
            self._programs = Programs(cache, local, platform)
            with job.calls.busy("compile"):
                found = self._programs.fetch()
        # 24 bits pass through a runner that agrees in float32.
        mark, topic = zlib.crc32(repr(found).encode()) >> 8, "the compiled programs"
        if job.workers.least(topic, mark) != job.workers.most(topic, mark):
            logger.info("The cache does not serve all workers alike, so all of them compile.")
            if self._programs:
                self._programs.withdraw()
        elif found:
            logger.info("Compiled programs found in the cache: %d.", len(found))

    def keep(self) -> None:
        """Stores whatever has been compiled since the last call. It is cheap if nothing has."""
        job, programs = self._job, self._programs
        may_store = job.runner.is_chief or job.runner.caches_on_one_worker
        if not (programs and may_store and (new := programs.take_new())):
            return
        holds_data = job.runner.compiles_in_data
        if programs.cache.is_local or job.config.records_in_bucket or not holds_data:
            guard = job.folder.require_still_ours
            with job.calls.busy("compile"):
                programs.keep(new, job.clock.wall(), guard, is_private=holds_data)
