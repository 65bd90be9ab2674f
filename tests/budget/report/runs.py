"""Writes the logs and the summary of a run whose curves are given."""

import csv
from pathlib import Path

from budget.store.summary import Result

STEPS = 10_000
TRAINER = {"checkpoint_every": "the trainer's"}


def trial(factor, steps, loss, outcome):
    rate = {"factor": factor, "learning_rate": factor / 1000}
    return rate | {"steps": steps, "loss": loss, "losses": [loss] * 4, "outcome": outcome}


def rewind(step, cause="non_finite", skipped=1, halved=False):
    steps = {"step": step, "back_to": step - 400, "found_at": step + 100}
    return steps | {"cause": cause, "skipped": skipped, "halved": halved, "elapsed_secs": 9.0}


def jobs(*first_steps):
    job = {"started_at": "noon", "secs": 50.0, "last_step": STEPS, "stop_reason": None}
    return [job | {"first_step": step} for step in first_steps]


def falling(share):
    return 0.2 + 2 / (1 + 30 * share)


def write_run(folder="run", *, loops=100, evals=20, secs=None, columns=None, **summary):
    """Each of `columns` is a function of the share of the run that is done."""
    columns = {"loss": falling} | (columns or {})
    Path(folder).mkdir(exist_ok=True)
    size = STEPS // loops
    fixed = {"steps": size, "loop_secs": size / 100, "target_secs": 1, "compiled": 0, "cut_by": ""}
    for name, steps, own in [
        ("loops.csv", range(size, STEPS + 1, size), fixed),
        ("evals.csv", range(STEPS // evals, STEPS + 1, STEPS // evals), {}),
    ]:
        here = {key: f for key, f in columns.items() if key.startswith("val_") != bool(own)}
        rows = [
            {"step": step, "elapsed_secs": step / 100, **own}
            | {key: f(step / STEPS) for key, f in here.items()}
            for step in steps
        ]
        if here:
            with open(Path(folder, name), "w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, rows[0])
                writer.writeheader()
                writer.writerows(rows)
    usual = {"stop_reason": "max_steps", "finished": True, "step": STEPS, "jobs": jobs(0)}
    result = Result(time_secs={"train": 100.0} | (secs or {}), **usual | summary)
    Path(folder, "summary.json").write_bytes(result.to_json())
