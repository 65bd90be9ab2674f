"""The project's logger, and where its lines go."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

# A child of absl's logger: it follows --verbosity in a binary, yet can be shown on its own.
# It is got by name, and absl is imported only once a job runs, since that defines flags.
logger = logging.getLogger("absl.step_budget")


def say(text: str, stream: TextIO) -> None:
    """Prints for whoever still listens. The end of a pipe or of a terminal is no fault of a run."""
    with contextlib.suppress(OSError):
        encoding = stream.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
    flush_streams()


def flush_streams() -> None:
    """A stream that is gone is pointed at nothing, or Python would fail on it again as it exits."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), stream.fileno())


@contextlib.contextmanager
def handlers_following(stream: TextIO, stand_in: TextIO) -> Iterator[None]:
    """Points the handlers that write to `stream` at `stand_in`, as the live display needs."""
    from absl import logging as absl_logging

    absl_handler = absl_logging.get_absl_handler().python_handler
    with contextlib.ExitStack() as stack:
        for handler in (*logger.handlers, *logging.root.handlers, absl_handler):
            if isinstance(handler, logging.StreamHandler) and handler.stream is stream:
                handler.setStream(stand_in)
                stack.callback(handler.setStream, stream)
        yield


class _LibraryCalls:
    """Calls may overlap, in threads. The first changes the logger, and the last puts it back."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._levels: list[int] = []
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def shown(self, verbose: bool | None) -> Iterator[None]:
        """Shows our log in a program that has not set up logging. None leaves logging as it is."""
        if verbose is None:
            yield
            return
        level = logging.INFO if verbose else logging.WARNING
        with self._lock:
            if not self._levels:
                self._take_over()
            self._levels.append(level)
            logger.setLevel(min(self._levels))
        try:
            yield
        finally:
            with self._lock:
                self._levels.remove(level)
                if self._levels:
                    logger.setLevel(min(self._levels))
                else:
                    self._undo.close()

    def _take_over(self) -> None:
        from absl import logging as absl_logging

        self._undo.callback(logger.setLevel, logger.level)
        if logger.hasHandlers():
            return
        handler = logging.StreamHandler()
        if not sys.stderr.isatty():  # On a terminal, absl's prefix would take most of each line.
            handler.setFormatter(absl_logging.PythonFormatter())
        logger.addHandler(handler)
        self._undo.callback(logger.removeHandler, handler)
        # A library may give the root logger a handler meanwhile, which would print lines twice.
        self._undo.callback(setattr, logger, "propagate", logger.propagate)
        logger.propagate = False


shown_in_library = _LibraryCalls().shown
