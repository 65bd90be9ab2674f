"""What every part of a job works with."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from budget.control.host import Host
from budget.control.inbox import Inbox
from budget.control.watch import Watch
from budget.hooks import AnyEngine, HookList
from budget.job.agenda import Agenda
from budget.job.hook_calls import HookCalls
from budget.job.runner_calls import RunnerCalls
from budget.job.state import RunState
from budget.options.config import Config
from budget.runner import Runner
from budget.stages import Stage
from budget.store.files import Location, temporary_folder
from budget.store.folder import RunFolder, new_folder
from budget.timing.clock import Clock
from budget.timing.deadline import Deadline
from budget.timing.ledger import Ledger
from budget.timing.reserve import Reserve, Work
from budget.timing.spacing import Spacing
from budget.triggers import Trigger

Write = Callable[[str], None]

_REHEARSAL = ".rehearsal"


@dataclasses.dataclass(eq=False, kw_only=True)
class Context:
    """What a job is given, and its time, folder and state.

    Attributes:
        engine: Only for the hooks and the runner to be called with.
        runner: For its attributes, which cost nothing to read. Calls go through `calls`.
    """

    engine: AnyEngine
    runner: Runner
    config: Config
    stages: Sequence[Stage]
    stop_when: Trigger | None
    host: Host
    clock: Clock

    def __post_init__(self) -> None:
        config, host, clock = self.config, self.host, self.clock
        began = clock.now() if host.started_at is None else host.started_at
        self.ledger = Ledger(clock, began)
        self.reserve = Reserve(host.exit_secs + (config.reserve or 0.0))
        self.deadline = Deadline(clock, began, self.reserve, config.time_budget, config.deadline)
        self.spacing = Spacing(rewinds=bool(config.rewind))

        root = Location.at(config.model_dir or new_folder(clock), host.drivers, clock)
        self.folder = RunFolder(root, config.keep_checkpoints, clock)

        self.inbox = Inbox(clock, host.signals, self.deadline)
        self.watch = Watch(
            clock, self.inbox, self.deadline, self.runner.interrupt, config.stall_timeout
        )
        self.calls = RunnerCalls(self.runner, clock, self.ledger, self.watch)
        self.workers = self.calls.workers

        self.state = RunState(config, self.stages, self.ledger, self.runner.own_last_step)
        self.hooks = HookList()
        self.hook_calls = HookCalls(self.engine, self.hooks, self.state, self.calls, self.inbox)
        self.agenda = Agenda(self.state, self.hooks, self.stop_when)

    @contextlib.contextmanager
    def writing(self, doing: str) -> Iterator[None]:
        with self.calls.busy("checkpoint"), self.folder.explained(doing):
            self.folder.require_still_ours()
            yield

    @contextlib.contextmanager
    def own(self, folder: Location) -> Iterator[Location]:
        """Reading a variable may involve all workers, so all write: the others to no purpose."""
        if self.runner.is_chief:
            yield folder
        else:
            with temporary_folder() as scratch:
                yield Location.at(scratch)

    @contextlib.contextmanager
    def scratch(self, timed_as: Work | None = None) -> Iterator[Location]:
        """A folder beside the real files, which is removed again. It is for rehearsals."""
        with self.writing("write to"), self.own(self.folder.root / _REHEARSAL) as scratch:
            try:
                if scratch.is_folder():  # A kill has left it.
                    scratch.remove()
                scratch.make_folder()
                began = self.clock.now()
                yield scratch
                if timed_as:
                    self.reserve.note(timed_as, self.clock.now() - began, rehearsed=True)
            finally:
                scratch.remove()


def fill(write: Write, folder: Location) -> None:
    """For a writer that takes only a local folder."""
    if folder.is_local:
        return write(folder.url)
    with temporary_folder() as scratch:
        write(scratch)
        folder.upload(scratch)
