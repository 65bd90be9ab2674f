"""Loads a finished, live or killed run, and changes nothing in it."""

from __future__ import annotations

import array
import collections
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from budget.control.presence import has_a_job
from budget.errors import UsageError
from budget.store.files import Location
from budget.store.logs import EVALS, LOOPS, reading
from budget.store.summary import SUMMARY, Result
from budget.timing.clock import Clock

MAX_LOG_BYTES = 2 << 30
_LOOP_COLUMNS = ("step", "steps", "loop_secs", "target_secs", "compiled", "elapsed_secs")
_EVAL_COLUMNS = ("step", "elapsed_secs")
_MOST_LOSSES = 6


@dataclasses.dataclass(frozen=True)
class Log:
    """The columns of a log that the report uses.

    Attributes:
        is_cut: For each row, whether it has a `cut_by`.
        cuts: How many rows have each `cut_by`.
        losses: The names of the columns that hold a loss.
    """

    columns: dict[str, np.ndarray]
    is_cut: np.ndarray
    cuts: collections.Counter[str]
    losses: list[str]

    def __getitem__(self, column: str) -> np.ndarray:
        """A column that a log may lack, as those of format 1 do, is all NaN."""
        return self.columns[column] if column in self.columns else np.full(len(self), math.nan)

    def __len__(self) -> int:
        return len(self.is_cut)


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
        loops = _read_log(root / LOOPS, _LOOP_COLUMNS)
        is_live = has_a_job(root, summary, Clock())
        return Run(folder, summary, is_live, loops, _read_log(root / EVALS, _EVAL_COLUMNS))
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"Cannot read {error.filename or folder!r}: {cause}.") from None


def _read_log(log: Location, names: Sequence[str]) -> Log:
    values, is_cut = array.array("d"), array.array("b")
    cuts: collections.Counter[str] = collections.Counter()
    if log.exists() and (size := log.size()) > MAX_LOG_BYTES:
        raise UsageError(f"{log.url} has {size:,} bytes; the limit is 2 GiB.")
    with reading(log) as table:
        cut_index = table.index("cut_by") if table.columns and "steps" in names else None
        losses = [name for name in table.columns if "loss" in name.lower()][:_MOST_LOSSES]
        waits = {"input_wait_secs"} & set(map(str.lower, table.columns))
        names = [*names, *waits, *losses]
        for row, numbers in table.rows(*names):
            if 0 <= numbers[0] < math.inf:  # Else it is a total, or a note, typed below.
                values.extend(numbers)
                cut = "" if cut_index is None else row[cut_index].strip()
                is_cut.append(bool(cut))
                cuts[cut] += 1
    del cuts[""]
    rows = np.frombuffer(values).reshape(-1, len(names))
    order = np.argsort(rows[:, 0], kind="stable")  # A spreadsheet may have sorted them.
    columns = {name: rows[order, index] for index, name in enumerate(names)}
    for name in {"steps", "loop_secs", "elapsed_secs"} & set(names):
        if (bad := ~np.isfinite(columns[name]) | (columns[name] < (name == "steps"))).any():
            step = columns["step"][bad][0]
            raise UsageError(
                f"{log.url}: expected a positive `{name}` in the row of step {step:.0f}."
            )
    return Log(columns, np.frombuffer(is_cut, np.int8)[order].astype(bool), cuts, losses)
