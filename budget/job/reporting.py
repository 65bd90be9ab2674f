"""All that a job says of itself: its logs, its console, and its summary."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import datetime
import math
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from budget.console import Console
from budget.errors import UsageError
from budget.job.context import Context
from budget.job.exporter import Exporter
from budget.job.planner import Planner
from budget.job.position import Position
from budget.job.state import FOUND_AT_THE_CLOSE
from budget.log import logger
from budget.records import EvalRecord, LoopRecord, Recorder
from budget.status import Status
from budget.stops import Stop
from budget.store.folder import UNWRITTEN, History
from budget.store.logs import REMOTE_WRITE_SECS, Scalars, Tables
from budget.store.summary import SUMMARY, Heartbeat, Rehearsed, Result
from budget.timing.durations import format_secs
from budget.timing.reserve import Work

# How often a live job rewrites its summary. It bounds the time that a kill leaves uncounted.
_HEARTBEAT_SECS = 2.0
# Beside its save, closing makes small requests worth this many summaries: logs, listings, pruning.
_LAST_WRITES = 25
# It may have to wait for its turn at files that training has just written, and then at the summary.
_LAST_WAITS = 2
_SLOW_WRITE_SECS = 0.02


class Reporter:
    """Every worker has one, and only the chief's writes or shows anything.

    The heartbeat and the display read it from their own threads.

    Attributes:
        job_id: Tells this job from every other.
        rehearsed: The newest rehearsal's findings, be it this job's or an earlier one's.
        replay_secs: The part of the run's `restore` time that went into moving the data.
    """

    def __init__(self, job: Context, planner: Planner, exporter: Exporter) -> None:
        folder, clock, is_named = job.folder, job.clock, job.config.model_dir is not None
        self.job_id = os.urandom(8).hex()
        self.console = Console(
            folder.root.url, job.host.command, job.host.trainers_resume, is_named=is_named
        )
        self.rehearsed: Rehearsed | None = None
        self.replay_secs = 0.0
        self._job = job
        self._planner = planner
        self._exporter = exporter
        self._tables = Tables(folder.root, clock, folder.require_still_ours)
        logs = [self._tables, Scalars(folder.root, clock, folder.require_still_ours)]
        self._recorders: list[Recorder] = [*logs, self.console] if job.runner.is_chief else []
        self._beat_secs = _HEARTBEAT_SECS if folder.root.is_local else REMOTE_WRITE_SECS
        self._lock = threading.RLock()  # On a manual clock, a heartbeat may come within a write.
        self._summary = folder.root / SUMMARY
        self._is_owed = False
        self._failed: set[object] = set()
        self._write_secs: collections.deque[float] = collections.deque(maxlen=3)
        self._loop: LoopRecord | None = None
        self._evaluation: EvalRecord | None = None
        self._saved_step: int | None = None
        self._saves = 0
        self._earlier_jobs: list[dict[str, Any]] = []
        self._earlier_secs = 0.0
        self._first_step: int | None = None
        self._ending: tuple[Stop, int] | None = None
        began = clock.wall() - (clock.now() - job.deadline.started_at)
        self._began = datetime.datetime.fromtimestamp(began, datetime.UTC)

    def carry_on(self, history: History) -> None:
        """Takes over the account of the run's earlier jobs, and what they learned of its costs."""
        job, summary = self._job, history.summary
        job.ledger.carry_over(history.time_secs)
        self._earlier_secs = sum(history.time_secs.values())
        state = history.checkpoint.state if history.checkpoint else {}
        self._saved_step, self._tables.carried = state.get("step"), state.get(UNWRITTEN, {})
        self._exporter.best = history.best
        if not summary:
            return
        self.replay_secs = summary.replay_secs
        self.rehearsed = Rehearsed.from_json(summary.rehearsed)
        self._planner.recall(summary.costs.get("step", 0.0))
        job.reserve.recall(summary.costs)
        save_secs = summary.costs.get("lost_to_a_save", 0.0)
        job.spacing.recall(summary.jobs, self._saved_step or 0, save_secs)
        if summary.jobs:
            self._saves = summary.saves
            # A killed job's last rows may be later than its last summary.
            *jobs, last = summary.jobs
            secs = max(last["secs"], self._earlier_secs - sum(one["secs"] for one in jobs))
            self._earlier_jobs = [*jobs, {**last, "secs": round(secs, 6)}]

    @property
    def exit_status(self) -> int | None:
        """From when the job's end is being recorded."""
        return self._ending[1] if self._ending else None

    def status(self) -> Status:
        state, deadline, now = self._job.state, self._job.deadline, self._job.state.position
        return Status(
            phase=state.phase,
            step=now.step,
            epoch=now.epoch,
            last_step=state.last_step(),
            step_secs=now.step_secs,
            time_left=deadline.time_left,
            time_limit=deadline.time_limit,
            val_metrics=now.val_metrics,
            loop=self._loop,
            evaluation=self._evaluation,
        )

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The part of a job that writes to `model_dir`. An error ends it with a summary."""
        step = self._first_step = self._job.state.position.step
        with self._job.calls.busy():
            self._write_summary()
            if self._write_secs[-1] > _SLOW_WRITE_SECS:
                self._write_summary()  # One slow write is too little to keep time back for.
        self._record(lambda recorder: recorder.begin(step))
        shown = self.console.showing(self.status) if self._recorders else contextlib.nullcontext()
        every = self._job.clock.every
        with shown, every(self._beat_secs, self.beat), every(_HEARTBEAT_SECS, self._catch_up):
            try:
                yield
            except BaseException as error:
                stop = Stop.INTERRUPTED if isinstance(error, KeyboardInterrupt) else Stop.ERROR
                with contextlib.suppress(UsageError):  # The first error is the one to show.
                    self.end(stop, stop.status)
                raise

    def go_back(self) -> None:
        """What was recorded past the position no longer holds."""
        step, self._tables.carried = self._job.state.position.step, {}
        self._loop = self._evaluation = None
        self._record(lambda recorder: recorder.begin(step))

    def add_loop(self, record: LoopRecord) -> None:
        self._loop = record
        if self.rehearsed and not self.rehearsed.step_secs:
            step_secs = self._planner.lasting_step_secs
            self.rehearsed = dataclasses.replace(self.rehearsed, step_secs=step_secs)
        self._record(lambda recorder: recorder.loop(record))

    def extend_loop(self, added: Mapping[str, float]) -> None:
        if self._loop:
            self._loop = record = dataclasses.replace(
                self._loop, metrics={**self._loop.metrics, **added}
            )
            self._record(lambda recorder: recorder.amend_loop(record, added))

    def add_evaluation(
        self, metrics: Mapping[str, float], added: Mapping[str, float], step: int | None = None
    ) -> None:
        now = self._job.state.position
        self._evaluation = record = EvalRecord(
            step=now.step if step is None else step,
            epoch=now.epoch,
            elapsed_secs=self._job.ledger.elapsed_secs,
            metrics=metrics,
        )
        self._record(lambda recorder: recorder.evaluation(record, added))

    @property
    def evaluated_now(self) -> Mapping[str, float]:
        """The metrics that this job has recorded for the present step."""
        last = self._evaluation
        return last.metrics if last and last.step == self._job.state.position.step else {}

    def add_save(self, step: int) -> None:
        self._saved_step, self._saves = step, self._saves + 1
        self._update_summary()

    def as_stored(self) -> dict[str, Any]:
        return {UNWRITTEN: self._tables.unwritten}

    def end(self, stop: Stop, status: int) -> Result:
        """Records how the job ended, if it got as far as writing anything."""
        self._ending = stop, status
        self._job.state.closed()
        if self._first_step is None:
            return self._summarize()
        self._record(lambda recorder: recorder.flush())
        if (late := -self._job.deadline.time_left) > 0:
            logger.warning("This job ends %s after its time limit.", format_secs(late))
        with self._job.calls.busy():
            return self._write_summary()

    def beat(self) -> None:
        with contextlib.suppress(UsageError):  # The next loop's record will find the same.
            self._update_summary()

    def _catch_up(self) -> None:
        if self._is_owed:
            self.beat()

    def _record(self, write: Callable[[Recorder], None]) -> None:
        with self._job.calls.busy():
            for recorder in self._recorders:
                with self._tolerated(recorder):
                    write(recorder)

    def _update_summary(self) -> None:
        """It waits for no turn, and takes none from the last write. What it skips comes later."""
        with self._lock:
            self._is_owed = bool(self._ending) or self._summary.is_resting
            if not self._is_owed:
                self._write_summary()

    def _write_summary(self) -> Result:
        with self._lock:
            self._summary.turns.wait(self._summary.url)  # It is no part of the timing.
            began, result = self._job.clock.now(), self._summarize()
            if self._recorders:
                with self._tolerated(SUMMARY):
                    self._job.folder.require_still_ours()
                    self._job.folder.write_summary(result)
            self._write_secs.append(self._job.clock.now() - began)
            wait_secs = _LAST_WAITS * self._summary.turns.rest_secs
            self._job.reserve.revise(Work.LOGS, _LAST_WRITES * min(self._write_secs) + wait_secs)
        return result

    @contextlib.contextmanager
    def _tolerated(self, log: object) -> Iterator[None]:
        """No log is worth the end of a healthy job. Each keeps what it could not write."""
        try:
            yield
        except OSError as error:
            if log not in self._failed:
                self._failed.add(log)
                logger.warning(
                    "Cannot write a log in %r: %s. Training goes on, and the write is tried again.",
                    self._job.folder.root.url,
                    error.strerror or error,
                )

    def _summarize(self) -> Result:
        now, (stop, exit_status) = self.status(), self._ending or (None, None)
        time_secs = {name: round(secs, 6) for name, secs in self._job.ledger.totals().items()}
        elapsed = round(math.fsum(time_secs.values()), 6)
        position, best = self._job.state.position, self._exporter.best
        costs = {**self._job.reserve.costs(), "step": self._planner.usual_step_secs}
        costs["lost_to_a_save"] = self._job.spacing.cost
        this_job = {
            "started_at": self._began.isoformat(timespec="seconds"),
            "secs": round(elapsed - self._earlier_secs, 6),
            "first_step": self._first_step,
            "last_step": now.step,
            "stop_reason": stop and stop.reason,
        }
        return Result(
            stop_reason=stop.reason if stop else None,
            finished=exit_status == 0,
            exit_status=None if exit_status is None else int(exit_status),
            step=now.step,
            epoch=now.epoch,
            saved_step=self._saved_step,
            saves=self._saves,
            metrics={**_losses(position), **now.val_metrics, **position.own_metrics},
            goodput=round(time_secs["train"] / elapsed, 6) if elapsed else 0.0,
            elapsed_secs=elapsed,
            time_secs=time_secs,
            jobs=[*self._earlier_jobs, this_job],
            model_dir=self._job.folder.root.url,
            options={**self._job.config.as_json(), **position.settings},
            exact=position.exact,
            changes=list(position.changes),
            best={"step": best.step, "metrics": best.metrics} if best else None,
            rate_factor=self._job.state.peak,
            trials=list(map(dict, position.trials)),
            rewinds=list(map(dict, position.rewinds)),
            input_wait_secs=position.input_wait_secs and round(position.input_wait_secs, 6),
            replay_secs=round(self.replay_secs, 6),
            costs={name: round(secs, 6) for name, secs in costs.items()},
            rehearsed=dataclasses.asdict(self.rehearsed) if self.rehearsed else None,
            checkpoint_every_secs=self._job.spacing.secs and round(self._job.spacing.secs, 3),
            record={name: getattr(position, name) for name in FOUND_AT_THE_CLOSE},
            live=None if stop else self._heartbeat(now).as_json(),
            **self._job.calls.describe(),
        )

    def _heartbeat(self, now: Status) -> Heartbeat:
        return Heartbeat(
            job=self.job_id,
            host=socket.gethostname(),
            pid=os.getpid(),
            at=self._job.clock.wall(),
            every_secs=self._beat_secs,
            status=now,
        )


def _losses(now: Position) -> dict[str, float]:
    """Those of the last loop. The one that all workers have agreed on stands for a worker's own."""
    losses = {name: value for name, value in now.train_metrics.items() if name.endswith("loss")}
    return losses if now.loss is None else losses | {"loss": now.loss}
