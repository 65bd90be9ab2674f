"""The errors that step-budget raises on purpose."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable
from typing import Any

_EXTRAS = {
    "cloud": "google-api-python-client oauth2client",
    "cuda": "'tensorflow[and-cuda]'",
    "gcs": "gcsfs",
    "jax": "jax orbax-checkpoint scipy",
    "jax-cuda": "'jax[cuda12]' orbax-checkpoint scipy",
    "s3": "s3fs",
}


class UsageError(ValueError):
    """Bad input. A binary prints the message alone and exits with status 1."""


class Stopped(SystemExit):
    """A signal, a pause or a lost device or worker ended the job. The same call resumes the run.

    If nothing catches it, the process exits with the status `code`, and prints no traceback.
    """

    def __init__(self, code: int, result: Any) -> None:
        super().__init__(code)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.result)


class DivergedError(Exception):
    """The weights are not finite, or the loss stays so. `result` says how far the run came."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class DamagedCheckpointError(Exception):
    """A checkpoint was completed but cannot be read. The one before it is tried."""


class DeviceLostError(Exception):
    """The accelerator was taken away in the middle of a call, so nothing can be saved."""


def shown(value: object) -> str:
    """A received value for a message: quoted, free of control codes, and never long."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def first_line(error: object) -> str:
    """Of a framework's error, which may go on for pages."""
    return str(error).strip().partition("\n")[0]


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word closest to `word`, or nothing if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def read_named(name: str, read: Callable[[object], Any], value: object) -> Any:
    """Reads a value. If it is refused, the message begins with `name`."""
    try:
        return read(value)
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


def require_count(name: str, value: object, minimum: int = 1) -> None:
    """Refuses anything but a whole number of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise UsageError(f"{name}: expected a whole number from {minimum}, got {shown(value)}.")


def extra(name: str) -> str:
    """How to get one of our extras. To install step-budget again would undo `tensorflow-tpu`."""
    return f"the `{name}` extra: pip install {_EXTRAS[name]}"
