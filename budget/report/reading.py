"""Loads a finished, live or killed run, and changes nothing in it."""

from __future__ import annotations

import array
import dataclasses
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from budget.control.presence import has_a_job
from budget.errors import UsageError
from budget.options.values import Goal
from budget.store.files import Location
from budget.store.logs import EVALS, LOOPS, reading
from budget.store.summary import SUMMARY, Result
from budget.timing.clock import Clock

MAX_LOG_BYTES = 2 << 30
_LOOP_COLUMNS = ("step", "steps", "loop_secs", "target_secs", "compiled", "elapsed_secs")
_EVAL_COLUMNS = ("step", "elapsed_secs")
_OPTIONAL = ("input_wait_secs", "learning_rate", "loss", "val_loss")
_MOST_LOSSES = 6


@dataclasses.dataclass(frozen=True)
class Log:
    """The columns of a log that the report uses.

    Attributes:
        cut_by: For each row, what cut it short, or "".
        losses: The names of the columns that hold a loss, and are not empty.
        score: The name of one further metric, if the log has it.
    """

    columns: dict[str, np.ndarray]
    cut_by: np.ndarray
    losses: list[str]
    score: str | None

    def __getitem__(self, column: str) -> np.ndarray:
        """A column that a log may lack, as those of format 1 do, is all NaN."""
        return self.columns[column] if column in self.columns else np.full(len(self), math.nan)

    def curve(self, column: str, after: float = -1) -> tuple[np.ndarray, np.ndarray]:
        """The steps past `after` at which a column is finite, and its values there."""
        rows = np.isfinite(self[column]) & (self["step"] > after)
        return self["step"][rows], self[column][rows]

    def __len__(self) -> int:
        return len(self.cut_by)


@dataclasses.dataclass(frozen=True)
class Run:
    folder: str
    summary: Result
    is_live: bool
    loops: Log
    evals: Log


def read_run(folder: str) -> Run:
    root = Location.at(folder)
    file = root / SUMMARY
    try:
        if not file.exists() and not (root / LOOPS).exists():
            found = f"holds no {SUMMARY} or {LOOPS}" if root.is_folder() else "is not a folder"
            raise UsageError(f"{folder!r} {found}. Expected the model_dir of a run.")
        # With no summary, the logs alone still say much.
        summary = Result.from_json(file.read(), file.url) if file.exists() else Result()
        if summary is None:
            raise UsageError(f"{file.url} is damaged: expected the JSON that a run writes.")
        evals = _read_log(root / EVALS, _EVAL_COLUMNS, _scores(root / EVALS, summary))
        trained = [evals.score.lower().removeprefix("val_")] if evals.score else []
        loops = _read_log(root / LOOPS, _LOOP_COLUMNS, trained)
        return Run(folder, summary, has_a_job(root, summary, Clock()), loops, evals)
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"Cannot read {error.filename or folder!r}: {cause}.") from None


def _scores(log: Location, summary: Result) -> Iterator[str]:
    """The validation metrics that are no loss, beginning with one that the run goes by."""
    with reading(log) as table:
        names = [name for name in table.columns if name.lower().startswith("val_")]
    asked = [str(summary.options.get(option) or "") for option in ("keep_best", "score_metric")]
    found = [Goal(re.sub(":(min|max)$", "", name), False).find(names) for name in asked]
    yield from (name for name in [*found, *names] if name and "loss" not in name.lower())


def _read_log(log: Location, names: Sequence[str], scores: Iterable[str]) -> Log:
    values, cuts = array.array("d"), []
    if log.exists() and (size := log.size()) > MAX_LOG_BYTES:
        raise UsageError(f"{log.url} has {size:,} bytes; the limit is 2 GiB.")
    with reading(log) as table:
        cut_index = table.index("cut_by") if table.columns and "steps" in names else None
        # A spreadsheet may have changed the letter case of a name.
        present = {name.lower(): name for name in reversed(table.columns)}
        found = [name.lower() if name.lower() in _OPTIONAL else name for name in table.columns]
        losses = [name for name in found if "loss" in name.lower()][:_MOST_LOSSES]
        score = next((present[name.lower()] for name in scores if name.lower() in present), None)
        further = [name for name in found if name in (*_OPTIONAL, *losses, score)]
        names = [*names, *further]
        for row, numbers in table.rows(*names):
            if 0 <= numbers[0] < math.inf:  # Else it is a total, or a note, typed below.
                values.extend(numbers)
                cuts.append("" if cut_index is None else sys.intern(row[cut_index].strip()))
    rows = np.frombuffer(values).reshape(-1, len(names))
    order = np.argsort(rows[:, 0], kind="stable")  # A spreadsheet may have sorted them.
    columns = {name: rows[order, index] for index, name in enumerate(names)}
    for name in {"steps", "loop_secs", "elapsed_secs"} & set(names):
        if (bad := ~np.isfinite(columns[name]) | (columns[name] < (name == "steps"))).any():
            step = columns["step"][bad][0]
            raise UsageError(
                f"{log.url}: expected a positive `{name}` in the row of step {step:.0f}."
            )
    losses = [name for name in losses if np.isfinite(columns[name]).any()]
    return Log(columns, np.array(cuts, object)[order], losses, score)
