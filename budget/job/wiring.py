"""Makes the parts of a job, and hands each the parts that it uses."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from budget.console import Console
from budget.control.inbox import Inbox
from budget.control.listener import Listener
from budget.control.watch import Exit, Watch
from budget.hooks import HookList
from budget.job.agenda import Agenda
from budget.job.changes import Changes
from budget.job.close import Close
from budget.job.course import Course
from budget.job.device import Device
from budget.job.evaluator import Evaluator
from budget.job.host import Host
from budget.job.journal import Journal
from budget.job.life import Life
from budget.job.loader import Loader
from budget.job.main_loop import MainLoop
from budget.job.pacer import Pacer
from budget.job.publisher import Publisher
from budget.job.rehearsal import Rehearsal
from budget.job.replay import Replay
from budget.job.rescue import Rescue
from budget.job.saver import Saver
from budget.job.scores import Scores
from budget.job.staging import Staging
from budget.job.start import Start
from budget.job.steering import Steering
from budget.job.warmth import Warmth
from budget.options.config import Config
from budget.options.values import OFF
from budget.runner import Runner
from budget.stages import Stage
from budget.store.compile_cache import COMPILE_CACHE
from budget.store.files import Location
from budget.store.folder import RunFolder, new_folder
from budget.timing.clock import Clock
from budget.timing.deadline import Deadline
from budget.timing.horizon import Horizon
from budget.timing.ledger import Ledger
from budget.timing.reserve import Reserve
from budget.timing.spacing import Spacing


@dataclasses.dataclass(frozen=True)
class Parts:
    """Those that the engine itself uses. `exit` is None unless the job owns its process."""

    life: Life
    course: Course
    journal: Journal
    evaluator: Evaluator
    inbox: Inbox
    watch: Watch
    console: Console
    deadline: Deadline
    spacing: Spacing
    folder: RunFolder
    exit: Exit | None


def wire(
    engine: Any,
    runner: Runner,
    config: Config,
    stages: Sequence[Stage],
    hooks: HookList,
    agenda: Agenda,
    clock: Clock,
    host: Host,
) -> Parts:
    """Makes each part from those above it. `engine` is only for the hooks to be called with."""
    started_at = clock.now() if host.started_at is None else host.started_at
    ledger = Ledger(clock, started_at)
    reserve = Reserve(host.exit_secs + (config.reserve or 0.0))
    deadline = Deadline(clock, started_at, reserve, config.time_budget, config.deadline)
    horizon, spacing = Horizon(config.total_time_budget), Spacing()
    root = Location.at(config.model_dir or new_folder(clock), host.drivers)
    folder = RunFolder(root, config.keep_checkpoints, clock)

    inbox = Inbox(clock, host.signals, deadline)
    watch = Watch(clock, inbox, deadline, runner.interrupt, config.stall_timeout)
    device = Device(runner, clock, ledger, watch)
    course = Course(engine, config, stages, hooks, agenda, horizon, device, inbox, ledger)
    evaluator = Evaluator(config, course, device, inbox, deadline, clock)
    changes = Changes(course, device, evaluator)
    pacer = Pacer(config, device, inbox, deadline, ledger)
    console = Console(root.url, host.command, is_named=config.model_dir is not None)
    shown = console if runner.is_chief else None
    journal = Journal(folder, shown, course, device, pacer, deadline, ledger, spacing, clock)
    listener = Listener(folder, journal.job, inbox, clock) if runner.is_chief else None

    staging, loader = Staging(folder, device, reserve, clock), Loader(folder, device)
    saver = Saver(
        folder, staging, course, device, journal, changes, inbox, deadline, spacing, clock
    )
    publisher = Publisher(folder, staging, device, journal, reserve, clock)
    warmth = Warmth(
        _compile_cache(config, root, host),
        folder,
        device,
        clock,
        takes_records=bool(config.records_in_bucket),
    )
    scores = Scores(config, course, changes, publisher, journal, device)
    replay = Replay(config.data_resume, course, device, inbox, deadline, clock)

    closers = evaluator, scores, saver, publisher
    shared = saver, journal, device, inbox, deadline
    rehearsal = Rehearsal(
        course, agenda, changes, pacer, *closers, staging, journal, device, deadline
    )
    opening = replay, changes, loader, rehearsal, warmth, publisher, pacer, evaluator
    start = Start(config, folder, course, agenda, *opening, *shared, horizon, ledger)
    steering = Steering(course, evaluator, scores, *shared)
    loop = MainLoop(
        course, agenda, changes, steering, warmth, pacer, evaluator, scores, *shared, ledger
    )
    close = Close(course, *closers, device, inbox, deadline)
    life = Life(start, loop, close, course, saver, journal, inbox, listener)

    rescue = Rescue(course, loop, saver, journal, device, deadline)
    way_out = Exit(rescue.status, rescue.last_words) if host.signals.owns_process else None
    timing = deadline, spacing
    return Parts(life, course, journal, evaluator, inbox, watch, console, *timing, folder, way_out)


def _compile_cache(config: Config, root: Location, host: Host) -> Location | None:
    if config.compile_cache is None:
        return root / COMPILE_CACHE
    return None if config.compile_cache == OFF else Location.at(config.compile_cache, host.drivers)
