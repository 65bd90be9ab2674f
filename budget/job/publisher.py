"""Has the runner export its model: the final one, and the best."""

from __future__ import annotations

import dataclasses

from budget.job.device import Device
from budget.job.journal import Journal
from budget.job.staging import Staging
from budget.overrides import overrides
from budget.runner import Runner
from budget.store.exports import Best, BestFolder, Exports
from budget.store.files import Location
from budget.store.folder import RunFolder
from budget.timing.clock import Clock
from budget.timing.reserve import Reserve, Work

_KEEPING = "keep the best model in"


@dataclasses.dataclass
class Publisher:
    folder: RunFolder
    staging: Staging
    device: Device
    journal: Journal
    reserve: Reserve
    clock: Clock

    def __post_init__(self) -> None:
        self._names: list[str] = []  # Of an export's files, once a rehearsal has shown them.

    def require_room(self, *, with_best: bool) -> None:
        """Refuses, before the first step, to replace a file that this run did not write."""
        with self.device.busy(), self.folder.explained("read"):
            self.folder.exports.require_room(self._names)
            if with_best:
                self.folder.best.require_room(self._names)

    def export(self) -> None:
        began = self.clock.now()
        with (
            self.staging.writing("export the model to"),
            self.staging.own(self.folder.root) as root,
        ):
            exports = self.folder.exports if self.device.runner.is_chief else Exports(root)
            exports.replace(self.device.export)
        self.reserve.note(Work.EXPORT, self.clock.now() - began)

    def export_best(self, best: Best, *, beats_the_last: bool) -> Best:
        began = self.clock.now()
        with self.staging.writing(_KEEPING), self.staging.own(self.folder.root) as root:
            best = BestFolder(root).replace(best, self._export_to, keeps_last=not beats_the_last)
        self.journal.best = best
        self.reserve.note(Work.BEST, self.clock.now() - began)
        return best

    def amend_best(self, best: Best) -> None:
        if self.device.runner.is_chief:
            with self.staging.writing(_KEEPING):
                self.folder.best.amend(best)
        self.journal.best = best

    def begin(self) -> None:
        """Finishes or clears away a change of `best/` that a kill cut off, and opens the record."""
        if self.device.runner.is_chief:
            with self.staging.writing("write to"):
                self.folder.best.settle()
                if overrides(self.device.runner, Runner, "export"):
                    self.folder.exports.begin()

    def rehearse(self, *, with_best: bool) -> None:
        with self.staging.rehearsing(Work.EXPORT) as scratch:
            self._export_to(scratch)
            self._names = scratch.files()
        if with_best:
            self.reserve.note(Work.BEST, self.reserve.expected(Work.EXPORT), rehearsed=True)

    def _export_to(self, folder: Location) -> None:
        self.staging.fill(self.device.export, folder)
