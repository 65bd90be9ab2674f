"""What must be set before TensorFlow's import or its first operation. It does not import it."""

from __future__ import annotations

import atexit
import collections
import contextlib
import ctypes
import itertools
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator

from tpu.backends import gpus

_M_ARENA_MAX = -8  # From malloc.h.
_MORE_THAN_THREADS = 4096
_FLAGS = "TF_XLA_FLAGS"
_FOLDER = "--tf_xla_persistent_cache_directory"
# A compile fails if its program cannot be stored, and that has never been tried on a TPU.
_DEVICES = "--tf_xla_persistent_cache_device_types=CPU,GPU"
_PREFIX = "step-budget-xla-"

_folder: str | None = None
_traces: collections.Counter[str] = collections.Counter()
_tracing = threading.RLock()
# Some of these are written before TensorFlow reads its log level, so no setting hides them.
_CHATTER = (
    rb"absl::InitializeLog|^I\d{4} |: I tensorflow|cuInit|Source Location Trace|cuda_status\.cc|^$"
)
_SIEVE = f"""
import os, re, sys
for line in sys.stdin.buffer:
    re.search({_CHATTER!r}, line.rstrip()) or os.write(2, line)
"""


def lift_the_arena_limit() -> None:
    """Lets each thread allocate from a malloc arena of its own. glibc fixes the limit at its ninth.

    It allows eight arenas a core, and on a small machine TensorFlow starts more threads than that.
    When the input thread happens to share an arena with a compute thread, they queue for its lock
    at every batch, and a small model loses a third of its speed.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _MORE_THAN_THREADS)


def turn_the_cache_on() -> None:
    """Has XLA keep what it compiles in a local folder. It leaves a user's own cache alone."""
    global _folder
    if _has_begun() or _FOLDER in (others := _flags_of_others()):
        return
    _folder = os.path.join(tempfile.gettempdir(), _PREFIX + os.urandom(8).hex())
    os.environ[_FLAGS] = f"{others} {_FOLDER}='{_folder}' {_DEVICES}".strip()
    owner = os.getpid()
    atexit.register(lambda: clear_the_cache() if os.getpid() == owner else None)


def turn_the_cache_off() -> None:
    global _folder
    if _folder and not _has_begun():
        _folder, os.environ[_FLAGS] = None, _flags_of_others()


def cache_folder() -> str | None:
    return _folder


def clear_the_cache() -> None:
    if _folder:
        shutil.rmtree(_folder, ignore_errors=True)


@contextlib.contextmanager
def stable_names(label: str) -> Iterator[None]:
    """Numbers what the block traces by `label`, and by how often that has been traced before.

    A function's name is part of its key in the cache, and TensorFlow ends the name with a count
    of all the tensors that the process has made. That count is another in a job that restores.
    No public call sets the name, so this imports a private module.
    """
    if not _folder:
        yield
        return
    from tensorflow.python.framework import ops

    with _tracing:
        _traces[label] += 1
        numbers = itertools.count(zlib.crc32(f"{label} {_traces[label]}".encode()) << 30)
        usual, ops.uid = ops.uid, numbers.__next__
        try:
            yield
        finally:
            ops.uid = usual


def _flags_of_others() -> str:
    """A parent process's folder is in the environment too."""
    return re.sub(rf" ?{_FOLDER}='[^']*/{_PREFIX}\w+' {_DEVICES}", "", os.environ.get(_FLAGS, ""))


def _has_begun() -> bool:
    context = sys.modules.get("tensorflow.python.eager.context")
    return bool(context and getattr(context.context_safe(), "_initialized", False))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For an import: holds back the lines that TensorFlow prints on every healthy machine.

    On a machine with a GPU every line is shown, since one may say why it idles.
    """
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ or gpus.are_offered():
        yield
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    with _sifted():
        yield
        if tensorflow := sys.modules.get("tensorflow"):
            tensorflow.config.list_physical_devices()


@contextlib.contextmanager
def _sifted() -> Iterator[None]:
    """Another process does the sifting, so the last words of an import that dies get through."""
    sys.stderr.flush()
    terminal = os.dup(2)
    command = [sys.executable, "-I", "-S", "-c", _SIEVE]
    sieve = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    assert sieve.stdin
    with sieve.stdin:
        os.dup2(sieve.stdin.fileno(), 2)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(terminal, 2)
        os.close(terminal)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A child may still hold the pipe.
            sieve.wait(1)
