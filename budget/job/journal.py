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
from budget.job.course import Course
from budget.job.device import Device
from budget.job.pacer import Pacer
from budget.job.position import FOUND_AT_THE_CLOSE
from budget.log import logger
from budget.records import EvalRecord, LoopRecord, Recorder
from budget.status import Phase, Status
from budget.stops import Stop
from budget.store.exports import Best
from budget.store.folder import UNWRITTEN, History, RunFolder
from budget.store.logs import REMOTE_WRITE_SECS, Scalars, Tables
from budget.store.summary import SUMMARY, Heartbeat, Rehearsed, Result
from budget.timing.clock import Clock
from budget.timing.deadline import Deadline
from budget.timing.durations import format_secs
from budget.timing.ledger import Ledger
from budget.timing.reserve import Work
from budget.timing.spacing import Spacing

# How often a live job rewrites its summary. It bounds the time that a kill leaves uncounted.
_HEARTBEAT_SECS = 2.0
# Beside its save, closing makes small requests worth this many summaries: logs, listings, pruning.
_LAST_WRITES = 25
_SLOW_WRITE_SECS = 0.02


class Journal:
    """Every worker keeps one, and only the chief's is written or shown.

    The heartbeat and the display read it from their own threads.

    Args:
        console: None on a worker that is not the chief.

    Attributes:
        job: Tells this job from every other.
        best: What `best/` holds.
        rehearsed: The newest rehearsal's findings, be it this job's or an earlier one's.
        replay_secs: The part of the run's `restore` time that went into moving the data.
    """

    def __init__(
        self,
        folder: RunFolder,
        console: Console | None,
        course: Course,
        device: Device,
        pacer: Pacer,
        deadline: Deadline,
        ledger: Ledger,
        spacing: Spacing,
        clock: Clock,
    ) -> None:
        self.phase = Phase.NEW
        self.job = os.urandom(8).hex()
        self.best: Best | None = None
        self.rehearsed: Rehearsed | None = None
        self.replay_secs = 0.0
        self._spacing = spacing
        self._folder = folder
        self._console = console
        self._course = course
        self._device = device
        self._pacer = pacer
        self._deadline = deadline
        self._ledger = ledger
        self._clock = clock
        self._tables = Tables(folder.root, clock, folder.require_still_ours)
        logs = [self._tables, Scalars(folder.root, clock, folder.require_still_ours)]
        self._recorders: list[Recorder] = [*logs, console] if console else []
        self._beat_secs = _HEARTBEAT_SECS if folder.root.is_local else REMOTE_WRITE_SECS
        self._lock = threading.RLock()  # On a manual clock, a heartbeat may come within a write.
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
        began = clock.wall() - (clock.now() - deadline.started_at)
        self._began = datetime.datetime.fromtimestamp(began, datetime.UTC)

    def carry_on(self, history: History) -> None:
        """Takes over the account of the run's earlier jobs."""
        self._ledger.carry_over(history.time_secs)
        self._earlier_secs = sum(history.time_secs.values())
        state = history.checkpoint.state if history.checkpoint else {}
        self._saved_step, self._tables.carried = state.get("step"), state.get(UNWRITTEN, {})
        self.best = history.best
        if history.summary:
            self.replay_secs = history.summary.replay_secs
            self._deadline.reserve.recall(history.summary.costs)
            self._pacer.recall(history.summary.costs.get("step", 0.0))
            self.rehearsed = Rehearsed.from_json(history.summary.rehearsed)
            save_secs = history.summary.costs.get("lost_to_a_save", 0.0)
            self._spacing.recall(history.summary.jobs, self._saved_step or 0, save_secs)
        if history.summary and history.summary.jobs:
            self._saves = history.summary.saves
            # A killed job's last rows may be later than its last summary.
            *jobs, last = history.summary.jobs
            secs = max(last["secs"], self._earlier_secs - sum(job["secs"] for job in jobs))
            self._earlier_jobs = [*jobs, {**last, "secs": round(secs, 6)}]

    @property
    def exit_status(self) -> int | None:
        """From when the job's end is being recorded."""
        return self._ending[1] if self._ending else None

    def status(self) -> Status:
        counters = self._course.counters
        return Status(
            phase=self.phase,
            step=counters.position.step,
            epoch=counters.position.epoch,
            last_step=counters.max_iters,
            step_secs=counters.position.step_secs,
            time_left=self._deadline.time_left,
            time_limit=self._deadline.time_limit,
            val_metrics=counters.position.val_metrics,
            loop=self._loop,
            evaluation=self._evaluation,
        )

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """The part of a job that writes to `model_dir`. An error ends it with a summary."""
        step = self._first_step = self._course.position.step
        with self._device.busy():
            self._write_summary()
            if self._write_secs[-1] > _SLOW_WRITE_SECS:
                self._write_summary()  # One slow write is too little to keep time back for.
        self._record(lambda recorder: recorder.begin(step))
        shown = self._console.showing(self.status) if self._console else contextlib.nullcontext()
        with shown, self._clock.every(self._beat_secs, self.beat):
            try:
                yield
            except BaseException as error:
                stop = Stop.INTERRUPTED if isinstance(error, KeyboardInterrupt) else Stop.ERROR
                with contextlib.suppress(UsageError):  # The first error is the one to show.
                    self.end(stop, stop.status)
                raise

    def add_loop(self, record: LoopRecord) -> None:
        self._loop = record
        if self.rehearsed and not self.rehearsed.step_secs:
            step_secs = self._pacer.lasting_step_secs
            self.rehearsed = dataclasses.replace(self.rehearsed, step_secs=step_secs)
        self._record(lambda recorder: recorder.loop(record))

    def extend_loop(self, added: Mapping[str, float]) -> None:
        if self._loop:
            self._loop = record = dataclasses.replace(
                self._loop, metrics={**self._loop.metrics, **added}
            )
            self._record(lambda recorder: recorder.amend_loop(record, added))

    def add_evaluation(self, metrics: Mapping[str, float], added: Mapping[str, float]) -> None:
        now = self._course.position
        self._evaluation = record = EvalRecord(
            step=now.step, epoch=now.epoch, elapsed_secs=self._ledger.elapsed_secs, metrics=metrics
        )
        self._record(lambda recorder: recorder.evaluation(record, added))

    @property
    def evaluated_now(self) -> Mapping[str, float]:
        """The metrics that this job has recorded for the present step."""
        last = self._evaluation
        return last.metrics if last and last.step == self._course.position.step else {}

    def add_save(self, step: int) -> None:
        self._saved_step, self._saves = step, self._saves + 1
        self._write_summary()

    def get_state(self) -> dict[str, Any]:
        return {UNWRITTEN: self._tables.unwritten}

    def end(self, stop: Stop, status: int) -> Result:
        """Records how the job ended, if it got as far as writing anything."""
        self.phase, self._ending = Phase.OVER, (stop, status)
        if self._first_step is None:
            return self._summarize()
        self._record(lambda recorder: recorder.flush())
        if (late := -self._deadline.time_left) > 0:
            logger.warning("This job ends %s after its time limit.", format_secs(late))
        with self._device.busy():
            return self._write_summary()

    def beat(self) -> None:
        with contextlib.suppress(UsageError):  # The next loop's record will find the same.
            self._write_summary()

    def close_console(self) -> None:
        if self._console:
            self._console.close()

    def _record(self, write: Callable[[Recorder], None]) -> None:
        with self._device.busy():
            for recorder in self._recorders:
                with self._tolerated(recorder):
                    write(recorder)

    def _write_summary(self) -> Result:
        with self._lock:
            began, result = self._clock.now(), self._summarize()
            if self._recorders:
                with self._tolerated(SUMMARY):
                    self._folder.require_still_ours()
                    self._folder.write_summary(result)
            self._write_secs.append(self._clock.now() - began)
            self._deadline.reserve.revise(Work.LOGS, _LAST_WRITES * min(self._write_secs))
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
                    self._folder.root.url,
                    error.strerror or error,
                )

    def _summarize(self) -> Result:
        now, (stop, exit_status) = self.status(), self._ending or (None, None)
        time_secs = {name: round(secs, 6) for name, secs in self._ledger.totals().items()}
        elapsed = round(math.fsum(time_secs.values()), 6)
        position, best = self._course.position, self.best
        costs = {**self._deadline.reserve.costs(), "step": self._pacer.usual_step_secs}
        costs["lost_to_a_save"] = self._spacing.cost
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
            metrics={**now.val_metrics, **position.own_metrics},
            goodput=round(time_secs["train"] / elapsed, 6) if elapsed else 0.0,
            elapsed_secs=elapsed,
            time_secs=time_secs,
            jobs=[*self._earlier_jobs, this_job],
            model_dir=self._folder.root.url,
            options={**self._course.config.as_json(), **position.settings},
            exact=position.exact,
            changes=list(position.changes),
            best={"step": best.step, "metrics": best.metrics} if best else None,
            input_wait_secs=position.input_wait_secs and round(position.input_wait_secs, 6),
            replay_secs=round(self.replay_secs, 6),
            costs={name: round(secs, 6) for name, secs in costs.items()},
            rehearsed=dataclasses.asdict(self.rehearsed) if self.rehearsed else None,
            checkpoint_every_secs=self._spacing.secs and round(self._spacing.secs, 3),
            record={name: getattr(position, name) for name in FOUND_AT_THE_CLOSE},
            live=None if stop else self._heartbeat(now).as_json(),
            **self._device.describe(),
        )

    def _heartbeat(self, now: Status) -> Heartbeat:
        return Heartbeat(
            job=self.job,
            host=socket.gethostname(),
            pid=os.getpid(),
            at=self._clock.wall(),
            every_secs=self._beat_secs,
            status=now,
        )
