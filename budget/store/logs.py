"""The CSV logs and TensorBoard's, which survive kills and go back to a restored step."""

from __future__ import annotations

import collections
import contextlib
import csv
import io
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from budget.errors import UsageError
from budget.log import logger
from budget.records import EvalRecord, LoopRecord, Recorder
from budget.store.files import Location
from budget.store.spreadsheet import Sheet
from budget.text import as_text, printable
from budget.timing.clock import Clock

# A bucket takes the whole file at each write. Writes to one are at least this far apart, and
# further once they would take more than a hundredth of the time.
REMOTE_WRITE_SECS = 60.0
_REMOTE_WRITE_SHARE = 0.01
_RETRY_SECS = 5.0

Guard = Callable[[], None]
LOOPS = "loops.csv"
EVALS = "evals.csv"
_NO_COLUMN = ("metrics", "mean_loop_secs")
# While writes fail, this many rows wait. Older ones are dropped.
_MOST_WAITING = 100_000
_MOST_GAPS = 5
TENSORBOARD = "tensorboard"
# While writes fail, events wait up to this size. Later ones are dropped.
_MOST_WAITING_BYTES = 16 << 20


class WritePace:
    """A local log is written with each record, and a remote or failing one now and then.

    Args:
        guard: Called before each write. It raises an error if there must be none.
    """

    def __init__(self, location: Location, clock: Clock, guard: Guard) -> None:
        self._guard = guard
        self._is_local = location.is_local
        self._clock = clock
        self._due_at = -math.inf

    @property
    def is_due(self) -> bool:
        return self._clock.now() >= self._due_at

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        began, pause = self._clock.now(), _RETRY_SECS
        try:
            self._guard()
            yield
            pause = 0.0
        finally:
            now = self._clock.now()
            if not self._is_local:
                pause = max(REMOTE_WRITE_SECS, (now - began) / _REMOTE_WRITE_SHARE)
            self._due_at = now + pause


class CsvLog:
    """Rows in the order of their `step`, each step once, under one header.

    A write that fails raises an `OSError`, and its rows wait for the next.
    """

    def __init__(self, file: Location, clock: Clock, guard: Guard = lambda: None) -> None:
        self._file = file
        self._pace = WritePace(file, clock, guard)
        self._columns: list[str] = []
        self._waiting: collections.deque[dict[str, Any]] = collections.deque(maxlen=_MOST_WAITING)
        self._last_step = math.inf  # The file's rows count up to this step.
        self._size = 0  # Its size, if nobody else has touched it.
        # Where its last row begins, and where the next goes. With no such place, it is rewritten.
        self._last_row_at: int | None = None
        self._next_row_at: int | None = None

    @property
    def unwritten(self) -> list[dict[str, Any]]:
        return list(self._waiting)

    def keep_until(self, step: float, unwritten: Iterable[dict[str, Any]] = ()) -> None:
        """Drops the rows past `step`, and a torn last row. Adds those that a kill has kept out."""
        self._drop_past(step)
        self._waiting.extend(unwritten)
        if self._waiting:
            self.flush()
        elif self._file.exists():
            self._rewrite()

    def add(self, row: dict[str, Any]) -> None:
        """Adds a row. It takes the place of an earlier one for the same step."""
        self._drop_past(row["step"] - 1)
        self._waiting.append(row)
        if self._pace.is_due:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        known = set(self._columns)
        with self._pace.writing():
            if not (all(row.keys() <= known for row in self._waiting) and self._append()):
                self._rewrite()
        self._last_step = self._waiting[-1]["step"] if self._waiting else self._last_step
        self._waiting.clear()

    def _drop_past(self, step: float) -> None:
        while self._waiting and self._waiting[-1]["step"] > step:
            self._waiting.pop()
        if step < self._last_step:
            # A hook's own metrics amend the last row of each loop, so that must be cheap.
            self._next_row_at = self._last_row_at if step == self._last_step - 1 else None
            self._last_row_at, self._last_step = None, step

    def _append(self) -> bool:
        """False if that cannot be done. Even the mount of a bucket may refuse it."""
        at, self._next_row_at = self._next_row_at, None
        if at is None or not self._file.is_local:
            return False
        with contextlib.suppress(OSError):
            with open(self._file.url, "ab") as file:
                if file.tell() != self._size:
                    logger.warning(
                        "%r was moved, cut or changed. Rows up to step %d may be missing from it.",
                        self._file.url,
                        self._last_step,
                    )
                    return False
                if at < self._size:
                    file.seek(file.truncate(at))
                self._write_waiting(file)
            self._next_row_at = self._size
        return self._next_row_at is not None

    def _rewrite(self) -> None:
        self._next_row_at = None
        try:
            self._rewrite_readable()
        except UsageError as error:
            aside = self._file.set_aside("unreadable")
            logger.warning("%s It is kept as %r, and the log begins anew.", error, aside.url)
            self._rewrite_readable()
        self._next_row_at = self._size

    def _rewrite_readable(self) -> None:
        with self._file.replacing() as file, reading(self._file) as table:
            new = list(dict.fromkeys(name for row in self._waiting for name in row))
            # A spreadsheet may have changed the letter case of a name.
            lost = {name.lower(): name for name in new if name not in table.columns}
            old = [name if name in new else lost.pop(name.lower(), name) for name in table.columns]
            self._columns = [*old, *(name for name in new if name not in old)]
            if self._columns:
                _write(file, [self._columns])
                _write(file, self._rows_kept(table))
            self._write_waiting(file)

    def _write_waiting(self, file: IO[bytes]) -> None:
        rows = list(map(self._cells, self._waiting))
        _write(file, rows[:-1])
        self._last_row_at = file.tell() if rows else None
        _write(file, rows[-1:])
        self._size = file.tell()

    def _rows_kept(self, table: Sheet) -> Iterator[Sequence[object]]:
        padding = [""] * (len(self._columns) - len(table.columns))
        for row, (step,) in table.rows("step"):
            if step > self._last_step:
                continue
            cells: list[Any] = row + padding
            # A row that a checkpoint carried may be in the file too, perhaps with fewer metrics.
            while self._waiting and self._waiting[0]["step"] <= step:
                if (carried := self._waiting.popleft())["step"] == step:
                    cells = [
                        old or new for old, new in zip(cells, self._cells(carried), strict=True)
                    ]
            yield cells

    def _cells(self, row: Mapping[str, object]) -> Sequence[object]:
        cells = (row.get(column) for column in self._columns)
        return [f"{cell:.9g}" if isinstance(cell, float) else cell for cell in cells]


class Tables(Recorder):
    """Writes `loops.csv` and `evals.csv`.

    A checkpoint does not wait for them. It holds their `unwritten` rows, and the job that resumes
    from it puts those back into `carried`.
    """

    def __init__(self, run: Location, clock: Clock, guard: Guard) -> None:
        self._logs = {name: CsvLog(run / name, clock, guard) for name in (LOOPS, EVALS)}
        self.carried: Mapping[str, list[dict[str, Any]]] = {}

    @property
    def unwritten(self) -> dict[str, list[dict[str, Any]]]:
        return {name: log.unwritten for name, log in self._logs.items()}

    def begin(self, step: int) -> None:
        with contextlib.ExitStack() as each:  # One that fails does not keep the other from it.
            for name, log in self._logs.items():
                each.callback(log.keep_until, step, self.carried.get(name, ()))

    def loop(self, record: LoopRecord) -> None:
        self._logs[LOOPS].add(_row(record, "loss"))

    def amend_loop(self, record: LoopRecord, added: Mapping[str, float]) -> None:
        self.loop(record)

    def evaluation(self, record: EvalRecord, added: Mapping[str, float]) -> None:
        self._logs[EVALS].add(_row(record, "val_loss"))

    def flush(self) -> None:
        with contextlib.ExitStack() as each:
            for log in self._logs.values():
                each.callback(log.flush)


def _row(record: LoopRecord | EvalRecord, first_metric: str) -> dict[str, Any]:
    fixed = {name: cell for name, cell in vars(record).items() if name not in _NO_COLUMN}
    metrics: dict[str, Any] = {}
    for name, value in record.metrics.items():
        column = as_text(printable(name).strip())
        while not column or column.lower() in fixed or column in metrics:
            column = f"metric_{column}"
        metrics[column] = value
    return {**fixed, first_metric: None, **metrics}


def survey(run: Location, saved_step: int, unwritten: Mapping[str, Any]) -> float:
    """Names a gap in `loops.csv`, and returns the time of the last row that can be read."""
    for first in unwritten.get(LOOPS, [])[:1]:
        saved_step = first["step"] - first["steps"]
    latest = reached = 0.0
    gaps: list[tuple[float, float]] = []
    for secs, step, steps in _readable(run / LOOPS, "elapsed_secs", "step", "steps"):
        latest = max(latest, secs)
        if step <= saved_step:
            if step - steps > reached and len(gaps) < _MOST_GAPS:
                gaps.append((reached, step - steps))
            reached = max(reached, step)
    for (secs,) in _readable(run / EVALS, "elapsed_secs"):
        latest = max(latest, secs)
    gaps += [(reached, saved_step)] if reached < saved_step else []
    if gaps:
        spans = ", ".join(f"{first + 1:,.0f} to {last:,.0f}" for first, last in gaps)
        logger.warning("%r has a gap: no row covers steps %s.", (run / LOOPS).url, spans)
    return latest


def _readable(log: Location, *columns: str) -> Iterator[list[float]]:
    with contextlib.suppress(OSError, UsageError), reading(log) as table:
        yield from (numbers for _, numbers in table.rows(*columns))


@contextlib.contextmanager
def reading(location: Location) -> Iterator[Sheet]:
    """A log that is not there is empty."""
    with location.reading() if location.exists() else io.BytesIO() as file:
        yield Sheet(file, location.url)


def _write(file: IO[bytes], rows: Iterable[Sequence[object]]) -> None:
    """Writes rows in few pieces, each ending with a row, so that a kill seldom tears one."""
    rows = iter(rows)
    while piece := list(itertools.islice(rows, 1000)):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(piece)
        file.write(text.getvalue().encode())


class Scalars(Recorder):
    """One event for each loop and evaluation. Each write to a bucket is a file of its own."""

    def __init__(self, run: Location, clock: Clock, guard: Guard) -> None:
        self._folder = run / TENSORBOARD
        self._clock = clock
        self._pace = WritePace(run, clock, guard)
        self._file: Location | None = None
        self._waiting = io.BytesIO()

    def begin(self, step: int) -> None:
        self._add(file_version="brain.Event:2")
        # This tells TensorBoard to forget what an earlier job wrote past the restored step.
        self._add(step=step + 1, session_log={"status": "START"})

    def loop(self, record: LoopRecord) -> None:
        timing = (
            {}
            if record.compiled
            else {"step_secs": record.step_secs, "input_wait_secs": record.input_wait_secs}
        )
        self._scalars(
            record.step, {**record.metrics, "learning_rate": record.learning_rate, **timing}
        )

    def amend_loop(self, record: LoopRecord, added: Mapping[str, float]) -> None:
        self._scalars(record.step, added)

    def evaluation(self, record: EvalRecord, added: Mapping[str, float]) -> None:
        self._scalars(record.step, added)

    def flush(self) -> None:
        if not (events := self._waiting.getvalue()):
            return
        # A write that fails may leave half an event, so its file is not used again.
        file, self._file = self._file, None
        # TensorBoard reads the files in the order of their names.
        file = file or self._folder / f"events.out.tfevents.{time.time():.6f}.step-budget"
        with self._pace.writing():
            if file.is_local:
                self._folder.make_folder()
                with open(file.url, "ab") as stream:
                    stream.write(events)
                self._file = file
            else:
                file.write(events)
        self._waiting = io.BytesIO()

    def _scalars(self, step: int, scalars: Mapping[str, float | None]) -> None:
        values = [{"tag": tag, "simple_value": x} for tag, x in scalars.items() if x is not None]
        if self._waiting.tell() < _MOST_WAITING_BYTES:
            self._add(step=step, summary={"value": values})
        if self._pace.is_due:
            self.flush()

    def _add(self, **fields: Any) -> None:
        # Not at the top: `--help` and the report need not wait a fifth of a second for these.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=self._clock.wall(), **fields)
        RecordWriter(self._waiting).write(event.SerializeToString())
