"""Keeps two jobs from writing one `model_dir`, on any kind of store."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import fcntl
import json
import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import IO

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
LOCK = ".lock"
# What cluster file systems answer if they are mounted without locks. The last is Cray's.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL, 524)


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
            if not (self._is_lost or self._file.is_resting):  # Then it is fresh enough.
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


class NoLocksError(OSError):
    pass


class Lock:
    """Holds a local folder until it is closed. The system lets go of it when the process dies."""

    def __init__(self, folder: Location) -> None:
        self._open = contextlib.ExitStack()
        self._folder = folder
        self._file = self._acquire()
        # While this is open, no other folder can get the same inode.
        self._descriptor = os.open(folder.url, os.O_RDONLY)
        self._open.callback(os.close, self._descriptor)

    def close(self) -> None:
        self._open.close()

    def check(self) -> None:
        """Refuses to go on if the folder is no longer the one that was locked."""
        if _is_at(self._file.fileno(), self._folder / LOCK):
            return
        if not _is_at(self._descriptor, self._folder):
            raise UsageError(
                f"{self._folder.url!r} was deleted or moved while this job ran. Another job may "
                "own that name by now, so this one ends and writes nothing more."
            )
        self._file = self._acquire()  # Only the lock's file was removed.

    def _acquire(self) -> IO[bytes]:
        with contextlib.ExitStack() as unless_taken:
            file = unless_taken.enter_context(open((self._folder / LOCK).url, "ab"))
            if not _take(file, fcntl.LOCK_EX):
                time.sleep(0.2)  # It may only have been a report, looking for a live job.
                if not _take(file, fcntl.LOCK_EX):
                    raise taken(self._folder, "and holds its lock")
            unless_taken.pop_all()
        # A forked data worker that kept it open would hold the lock after its parent's death.
        os.register_at_fork(after_in_child=file.close)
        return self._open.enter_context(file)


def _is_at(descriptor: int, location: Location) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(location.url))
    except FileNotFoundError:
        return False


def is_locked(folder: Location) -> bool:
    """Whether a live job holds this local folder."""
    if not (folder.is_local and (folder / LOCK).exists()):
        return False
    with (folder / LOCK).reading() as file, contextlib.suppress(NoLocksError):
        return not _take(file, fcntl.LOCK_SH)
    return False


def _take(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise NoLocksError(error.strerror) if error.errno in _NO_LOCKS else error from None
    return True


class Hold:
    """On one machine a lock decides, since it answers at once. Between machines, the lease does.

    Some mounts keep their locks to one host, and on NFS a vanished machine's lock stays for ever.
    """

    def __init__(self, folder: Location, clock: Clock) -> None:
        self._folder = folder
        self._clock = clock
        self._lease = Lease(folder, clock)
        self._lock = self._locked() if folder.is_local else None
        if not self._lock:
            self._lease.take()
            return
        with contextlib.ExitStack() as unless_ours:
            unless_ours.callback(self._lock.close)
            if (holder := self._lease.holder()) and not holder.is_here:
                self._lease.outwait(holder)
            unless_ours.pop_all()
        with contextlib.suppress(OSError):  # A full disk is for a save to report.
            (folder / LEASE).remove()
            self._lease.renew()

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        try:
            with self._clock.every(RENEW_SECS, self._renew, wait=False):
                yield
        finally:
            self._lease.give_up()
            if self._lock:
                self._lock.close()

    def check(self) -> None:
        """Refuses to go on if the folder is no longer this job's."""
        if self._lock:
            self._lock.check()
        with contextlib.suppress(*[OSError] if self._lock else []):
            self._lease.check()

    def _renew(self) -> None:
        with contextlib.suppress(OSError, UsageError):  # The next write will find the same.
            if self._lock:
                self._lock.check()
            self._lease.renew()

    def _locked(self) -> Lock | None:
        try:
            return Lock(self._folder)
        except NoLocksError as error:
            logger.warning(
                "The file system of %r has no locks (%s). After a kill, the next job may first "
                "have to wait until it knows that this one is gone.",
                self._folder.url,
                error,
            )
            return None
        except UsageError:
            holder = self._lease.holder()
            if holder is None or holder.is_here:
                raise
        self._lease.outwait(holder)
        for name in (LEASE, LOCK):
            (self._folder / name).remove()
        return Lock(self._folder)
