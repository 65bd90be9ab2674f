"""A file by which a job shows that it is alive, for stores where no lock can show that."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import socket
import threading

from budget.errors import UsageError
from budget.log import logger
from budget.store.files import Location
from budget.store.formats import from_stored, parse
from budget.text import printable
from budget.timing.clock import Clock
from budget.timing.durations import format_secs

LEASE = ".lease"
RENEW_SECS = 10.0
# A holder counts on its lease for the first of these, and others take it over after the second.
# Two hosts' clocks may differ by what lies between them.
_TRUST_SECS = 15.0
_LAPSE_SECS = 25.0
_GLANCE_SECS = 1.0
# Of two jobs that begin at once, the later to write wins. Each looks again after this many times
# what its own write took.
_SETTLING, _MOST_SETTLING_SECS = 8, 2.0


@dataclasses.dataclass(frozen=True)
class Holder:
    """`container` tells apart those that share a host's name, but not its process numbers."""

    job: str
    host: str
    container: str
    pid: int
    at: float

    @property
    def is_here(self) -> bool:
        return (self.host, self.container) == here()


@dataclasses.dataclass(eq=False)
class Lease:
    """Any thread may call it."""

    folder: Location
    clock: Clock

    def __post_init__(self) -> None:
        self._file = self.folder / LEASE
        self._job = os.urandom(8).hex()
        self._mutex = threading.RLock()
        self._renewed_at: float | None = None
        self._settles_at = -math.inf
        self._is_settled = False
        self._is_lost = False

    def holder(self) -> Holder | None:
        """A lease that is damaged holds nothing."""
        with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
            found = parse(self._file.read())
            return from_stored(
                Holder, {**found, "pid": int(found["pid"]), "at": float(found["at"])}
            )
        return None

    def outwait(self, holder: Holder | None) -> None:
        """Returns once the holder's lease has lapsed, and refuses to go on if it is renewed."""
        if holder is None or (holder.is_here and not process_exists(holder.pid)):
            return
        left = _LAPSE_SECS - max(0.0, self.clock.wall() - holder.at)
        who = printable(f"process {holder.pid} on {holder.host}")
        if left > 0:
            logger.info("Waiting up to %s, to see whether %s is alive.", format_secs(left), who)
        until = self.clock.now() + left
        while self.clock.now() < until:
            self.clock.sleep(_GLANCE_SECS)
            if (found := self.holder()) is None:
                return
            if found != holder:
                raise taken(self.folder, f"as {who}")

    def take(self) -> None:
        self.outwait(self.holder())
        began = self.clock.now()
        self._write()
        secs = min(_SETTLING * (self.clock.now() - began), _MOST_SETTLING_SECS)
        self._settles_at = self.clock.now() + secs

    def check(self) -> None:
        """Refuses to go on if another job has taken over. Mostly, it knows that without asking.

        Raises:
            OSError: If it has to ask, and the store does not answer.
        """
        if (unsettled := self._settles_at - self.clock.now()) > 0:
            self.clock.sleep(unsettled)
        if not self._is_settled or self._age >= _TRUST_SECS:
            self.renew()
        self._is_settled = True
        if self._is_lost:
            raise UsageError(
                f"Another job has taken over {self.folder.url!r}, so this one ends and writes "
                "nothing more."
            )

    def renew(self) -> None:
        with self._mutex:
            if holder := self.holder():
                self._is_lost |= holder.job != self._job
            else:  # Another job may have come and gone.
                self._is_lost |= _LAPSE_SECS <= self._age < math.inf
            if not self._is_lost:
                self._write()

    @property
    def _age(self) -> float:
        return math.inf if self._renewed_at is None else self.clock.wall() - self._renewed_at

    def give_up(self) -> None:
        with self._mutex, contextlib.suppress(OSError):
            if (holder := self.holder()) and holder.job == self._job:
                self._file.remove()
            self._is_lost = True

    def _write(self) -> None:
        holder = Holder(self._job, *here(), os.getpid(), self.clock.wall())
        self._file.write(json.dumps(dataclasses.asdict(holder)).encode())
        self._renewed_at = holder.at


def here() -> tuple[str, str]:
    return socket.gethostname(), os.path.basename(os.path.realpath("/proc/self/ns/pid"))


def taken(folder: Location, how: str) -> UsageError:
    return UsageError(
        f"Another job is running in {folder.url!r} {how}. "
        "Wait for it, stop it, or choose another model_dir."
    )


def process_exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        pass
    return True
