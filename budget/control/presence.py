"""Whether a job is live in a `model_dir`, as another process can tell."""

from __future__ import annotations

import dataclasses
import socket

from budget.errors import UsageError
from budget.store.files import Location
from budget.store.lock import is_locked, process_exists
from budget.store.summary import SUMMARY, Heartbeat, Result
from budget.timing.clock import Clock

# With no lock to go by, a job is taken for dead once it has missed this many heartbeats.
_MISSED_BEATS = 3
_CLOCK_SKEW_SECS = 10.0


@dataclasses.dataclass(frozen=True)
class Presence:
    """
    Attributes:
        heartbeat: The last one, if its job never recorded an end.
        is_live: Whether that job is still there.
        is_starting: Whether another job holds the folder, and has written nothing yet.
    """

    summary: Result | None
    heartbeat: Heartbeat | None
    heartbeat_age_secs: float
    is_live: bool
    is_starting: bool

    @classmethod
    def at(cls, root: Location, clock: Clock) -> Presence:
        is_held, file = is_locked(root), root / SUMMARY
        if not (is_held or file.exists()):
            found = f"holds no {SUMMARY}" if root.is_folder() else "is not a folder"
            raise UsageError(f"{root.url!r} {found}. Expected the model_dir of a run.")
        summary = Result.from_json(file.read(), file.url) if file.exists() else None
        try:
            beat = Heartbeat.from_json(summary.live) if summary and summary.live else None
            age = max(0.0, clock.wall() - beat.at) if beat else 0.0
            is_live = beat is not None and _is_there(beat, age, root, is_held)
        except (ValueError, LookupError, TypeError, OverflowError):
            summary, beat, age, is_live = None, None, 0.0, False
        if summary is None and not is_held:
            raise UsageError(f"{file.url!r} is damaged: expected the JSON that a run writes.")
        return cls(summary, beat, age, is_live, is_held and not is_live)


def has_a_job(root: Location, summary: Result, clock: Clock) -> bool:
    """By the lock or, since a bucket has none, by the heartbeat."""
    if root.is_local or not summary.live:
        return is_locked(root)
    return Presence.at(root, clock).is_live


def _is_there(beat: Heartbeat, age: float, root: Location, is_held: bool) -> bool:
    is_fresh = age < _MISSED_BEATS * beat.every_secs + _CLOCK_SKEW_SECS
    if root.is_local and beat.host == socket.gethostname():
        # Any one of these signs may mislead: the process may be stopped, unreaped, or in a
        # container, and the lock may be the next job's.
        return process_exists(beat.pid) + is_held + (age < 2 * beat.every_secs) >= 2
    return is_fresh
