"""Catches the signals that ask a job to stop, even while a host call holds the main thread."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from budget.stops import Stop

STOPS: dict[int, Stop] = {
    signal.SIGTERM: Stop.PREEMPTED,
    signal.SIGHUP: Stop.HUNG_UP,
    signal.SIGINT: Stop.INTERRUPTED,
    signal.SIGUSR1: Stop.WARNED,
}

# A fork must have neither our handlers nor our pipe, or its own SIGTERM would stop its parent.
# Signals are held back around the fork, so that none reaches the child before it has let go.
_RELEASES: list[Callable[[], None]] = []
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS if _RELEASES else ())


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    while _RELEASES:
        _RELEASES.pop()()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


class Signals:
    """Remembers the first stop signal. A second Ctrl-C leaves at once.

    Python runs a handler only once the main thread is back from its host call, but it writes
    the signal's number to the wakeup pipe at once. So `poll` reads the pipe, from any thread.

    Attributes:
        owns_process: True in a binary, which may exit; false in a library call, which may not.

    Args:
        at_once: Called in the handler, for a job whose steps pass through Python.
    """

    def __init__(
        self, *, owns_process: bool = False, at_once: Callable[[], None] = lambda: None
    ) -> None:
        self._at_once = at_once
        self.owns_process = owns_process
        self._stop: Stop | None = None
        self._interrupts = 0
        self._pipe: int | None = None
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """Catches signals in the block, then puts back what it found. It may be nested."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        if self._pipe is not None:
            # A cluster's coordination service takes SIGTERM for itself, unseen by Python.
            signal.signal(signal.SIGTERM, self._handle)
            yield
            return
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        self._pipe = reader
        old_pipe = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        # Under nohup, SIGHUP stays ignored.
        ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
        old_handlers = {one: signal.signal(one, self._handle) for one in STOPS.keys() - ignored}

        def release() -> None:
            for number, handler in old_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            signal.set_wakeup_fd(old_pipe)

        _RELEASES.append(release)
        try:
            yield
        finally:
            if release in _RELEASES:  # Not in a fork.
                _RELEASES.remove(release)
                release()
            with self._lock:
                self._pipe = None
                os.close(reader)
                os.close(writer)

    def poll(self) -> Stop | None:
        """The stop that a signal has asked for, if any."""
        with self._lock, contextlib.suppress(BlockingIOError):
            for number in os.read(self._pipe, 512) if self._pipe is not None else b"":
                self._stop = self._stop or STOPS.get(number)
                self._interrupts += number == signal.SIGINT
        if self._interrupts > 1 and self.owns_process:
            os._exit(Stop.INTERRUPTED.status)
        return self._stop

    def _handle(self, number: int, frame: object) -> None:
        self.poll()
        self._stop = self._stop or STOPS[number]
        self._at_once()
        if number == signal.SIGINT and self._interrupts > 1:
            raise KeyboardInterrupt
