"""Short jobs of a model that writes down the batches it gets."""

import contextlib
from pathlib import Path

import numpy as np
from tensorflow.data import Dataset

import tpu
from tests.tpu.helpers import fit, make_tape, runner_for


def arrays(batch_size=4, seed=1):
    return Dataset.from_tensor_slices(np.arange(48)).shuffle(48, seed=seed).batch(batch_size)


def job(data, steps, **options):
    """The batches of the whole run so far."""
    tape = make_tape()
    options.setdefault("loop_form", "graph")
    fit(tape, data, max_steps=steps, **options)
    return tape.seen


def runner_of(data, form="graph", resumes=False):
    runner = runner_for(tpu.Task(make_tape(), data), form)
    if resumes:
        runner.restore(".")
    return runner


def bare_job(data, steps, form="graph", caveats=()):
    """As `job`, in a fraction of the time: it has no engine, and so no rehearsal or export."""
    runner = runner_of(data, form, resumes=Path("runner.json").exists())
    with contextlib.closing(runner):
        list(runner.seek(len(runner.model.seen)))
        while left := steps - len(runner.model.seen):
            loop = runner.train(left)
            assert not (loop.exhausted or loop.error)
        runner.save(".")
    assert runner.caveats() == list(caveats)
    return runner.model.seen
