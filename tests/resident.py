"""The most memory that this process takes for something, as Linux counts it."""

import re
from pathlib import Path

import numpy as np

import budget
from tpu import Task, assembly
from tpu.options import FitOptions


def copies_for_input(model, dtype):
    """Of arrays that are so large that malloc always gives them back."""

    def most():
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    def source(x):
        task = Task(model, (x, np.zeros(len(x), "int8")))
        backend = assembly.backend_named(task.backend).make(
            task, FitOptions(), budget.ManualClock()
        )
        return backend.source(0)

    source(np.ones((64, 64), dtype))
    x = np.ones((1 << 19, 64), dtype)
    Path("/proc/self/clear_refs").write_text("5")
    before, made = most(), source(x)
    return (most() - before) / (4 * x.size), x, made
