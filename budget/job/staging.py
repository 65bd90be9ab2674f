"""Gives the runner a folder that it can write to."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from budget.job.device import Device
from budget.store import checksums
from budget.store.files import Location, temporary_folder
from budget.store.folder import RunFolder
from budget.timing.clock import Clock
from budget.timing.reserve import Reserve, Work

Write = Callable[[str], None]

_REHEARSAL = ".rehearsal"


@dataclasses.dataclass(frozen=True)
class Staging:
    """That folder is the real one if it is local, or a checkpoint's in a store that the runner
    reaches. Otherwise it is a temporary one, which is then copied to the store.
    """

    folder: RunFolder
    device: Device
    reserve: Reserve
    clock: Clock

    @contextlib.contextmanager
    def writing(self, doing: str) -> Iterator[None]:
        with self.device.busy("checkpoint"), self.folder.explained(doing):
            self.folder.require_still_ours()
            yield

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Location]:
        """A folder beside the real files, which is removed again."""
        with self.writing("write to"), self.own(self.folder.root / _REHEARSAL) as scratch:
            try:
                if scratch.is_folder():  # A kill has left it.
                    scratch.remove()
                scratch.make_folder()
                yield scratch
            finally:
                scratch.remove()

    @contextlib.contextmanager
    def rehearsing(self, work: Work) -> Iterator[Location]:
        """Times what the block writes there."""
        with self.scratch() as scratch:
            began = self.clock.now()
            yield scratch
            self.reserve.note(work, self.clock.now() - began, rehearsed=True)

    @contextlib.contextmanager
    def own(self, folder: Location) -> Iterator[Location]:
        """Reading a variable may involve all workers, so all write: the others to no purpose."""
        if self.device.runner.is_chief:
            yield folder
        else:
            with temporary_folder() as scratch:
                yield Location.at(scratch)

    def fill_with_state(self, write: Write, folder: Location) -> None:
        def write_with_checksums(local: str) -> None:
            write(local)
            checksums.add(local, unless=self.device.runner.self_checked_files)

        if not folder.is_local and self.device.runner.reaches(folder.url):
            write(folder.url)
        else:
            self.fill(write_with_checksums, folder)

    def fill(self, write: Write, folder: Location) -> None:
        """For a writer that takes only a local folder."""
        if folder.is_local:
            return write(folder.url)
        with temporary_folder() as scratch:
            write(scratch)
            folder.upload(scratch)
