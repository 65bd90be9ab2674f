"""`import budget` leaves the process as it was, and `import tpu` all but two things."""

import os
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
__import__(sys.argv[1])
os.environ.pop(sys.argv[2], None)
print(*(name for name, value in state().items() if value != before[name]), sep=",")
print(*{name.partition(".")[0] for name in sys.modules})
"""
# To import absl's logging is to define its flags.
UNWANTED = {"absl", "jax", "keras", "matplotlib", "tensorboard", "tensorflow", "torch", "tpu"}


def imported(name, variable="none"):
    """What has changed beside that variable of the environment, and the unwanted modules."""
    clean = {key: value for key, value in os.environ.items() if key != variable}
    command = [sys.executable, "-c", PROGRAM, name, variable]
    changed, modules = subprocess.check_output(command, text=True, env=clean).splitlines()
    return changed, UNWANTED & set(modules.split())


def test_budget_changes_nothing_and_brings_no_framework():
    assert imported("budget") == ("", set())


def test_tpu_only_names_a_folder_for_xlas_programs_and_removes_it_at_exit():
    assert imported("tpu", "TF_XLA_FLAGS") == ("at exit", {"absl", "tpu"})
