"""Has the runner export its model, the final one and the best, and read the final one back."""

from __future__ import annotations

import contextlib
import functools
import os

from budget.errors import DamagedCheckpointError
from budget.job.context import Context, fill
from budget.log import logger
from budget.store.exports import Best, BestFolder, Exports
from budget.store.files import temporary_folder
from budget.timing.reserve import Work

_KEEPING = "keep the best model in"


class Exporter:
    """
    Attributes:
        best: What `best/` holds.
    """

    def __init__(self, job: Context) -> None:
        self.best: Best | None = None
        self._job = job
        self._names: list[str] = []  # Of an export's files, once a rehearsal has shown them.

    def rehearse(self) -> None:
        job = self._job
        with job.scratch(timed_as=Work.EXPORT) as scratch:
            fill(job.calls.export, scratch)
            self._names = scratch.files()
        if job.config.keep_best:
            job.reserve.note(Work.BEST, job.reserve.expected(Work.EXPORT), rehearsed=True)

    def require_room(self) -> None:
        """Refuses, before the first step, to replace a file that this run did not write."""
        job = self._job
        with job.calls.busy(), job.folder.explained("read"):
            job.folder.exports.require_room(self._names)
            if job.config.keep_best:
                job.folder.best.require_room(self._names)

    def begin(self) -> None:
        """Finishes or clears away a change of `best/` that a kill cut off, and opens the record."""
        job = self._job
        if job.runner.is_chief:
            with job.writing("write to"):
                job.folder.best.settle()
                if job.calls.has("export"):
                    job.folder.exports.begin()

    def export(self) -> None:
        job, began = self._job, self._job.clock.now()
        with job.writing("export the model to"), job.own(job.folder.root) as root:
            exports = job.folder.exports if job.runner.is_chief else Exports(root)
            exports.replace(job.calls.export)
        job.reserve.note(Work.EXPORT, job.clock.now() - began)

    def export_best(self, best: Best, *, beats_the_last: bool) -> None:
        job, began = self._job, self._job.clock.now()
        write = functools.partial(fill, job.calls.export)
        with job.writing(_KEEPING), job.own(job.folder.root) as root:
            self.best = BestFolder(root).replace(best, write, keeps_last=not beats_the_last)
        job.reserve.note(Work.BEST, job.clock.now() - began)

    def amend_best(self, best: Best) -> None:
        if self._job.runner.is_chief:
            with self._job.writing(_KEEPING):
                self._job.folder.best.amend(best)
        self.best = best

    def load(self) -> bool:
        """Takes on the final model. Returns False, on all workers, if it is cut or gone."""
        job, root, is_whole = self._job, self._job.folder.root, True
        with contextlib.nullcontext(root.url) if root.is_local else temporary_folder() as folder:
            with job.calls.busy("restore"), job.folder.explained("read"):
                for name in () if root.is_local else job.folder.exported_names():
                    (root / name).download(os.path.join(folder, name))
            try:
                job.calls.call("restore", job.runner.load_export, folder)
            except DamagedCheckpointError as error:
                logger.warning("The run's export is cut or gone (%s). It is made again.", error)
                is_whole = False
        with job.calls.busy("restore"), job.folder.explained("read"):
            if is_whole:
                job.folder.exports.require_room()  # Or other weights were scored.
            elif job.runner.is_chief:
                job.folder.exports.set_aside_damaged()
        return job.workers.all("whether the export is whole", is_whole)
