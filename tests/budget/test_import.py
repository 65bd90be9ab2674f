"""`import budget` leaves the process as it was."""

import subprocess
import sys

# NumPy is imported first: its own threads and filters are not ours to prevent.
PROGRAM = """
import atexit, logging, os, signal, sys, threading, warnings
import numpy

def state():
    made = [one for one in logging.root.manager.loggerDict.values() if hasattr(one, "level")]
    return {
        "loggers": {one.name: (one.level, one.handlers[:]) for one in [logging.root, *made]
                    if one.level or one.handlers},
        "logging": (logging.getLoggerClass(), logging.getLevelNamesMapping()),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "filters": warnings.filters[:],
        "threads": threading.enumerate(),
        "at exit": atexit._ncallbacks(),
        "streams": (sys.stdout, sys.stderr, sys.excepthook),
        "path": sys.path[:],
    }

before = state()
import budget
print(*(name for name, value in state().items() if value != before[name]), sep=",")
print(*{name.partition(".")[0] for name in sys.modules})
"""
# To import absl's logging is to define its flags.
UNWANTED = {"absl", "jax", "keras", "matplotlib", "tensorboard", "tensorflow", "torch", "tpu"}


def test_it_changes_nothing_and_brings_no_framework():
    changed, modules = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], text=True
    ).splitlines()
    assert (changed, UNWANTED & set(modules.split())) == ("", set())
