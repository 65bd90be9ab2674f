"""Holds back the lines that TensorFlow prints on every healthy machine."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from tpu.backends import gpus

# Some of these are written before TensorFlow reads its log level, so no setting hides them.
_CHATTER = (
    rb"absl::InitializeLog|^I\d{4} |: I tensorflow|cuInit|Source Location Trace|cuda_status\.cc|^$"
)
_SIEVE = f"""
import os, re, sys
for line in sys.stdin.buffer:
    re.search({_CHATTER!r}, line.rstrip()) or os.write(2, line)
"""


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """On a machine with a GPU every line is shown: one may say why it idles."""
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
