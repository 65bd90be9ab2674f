"""A job from its first moment to its last, for a driver to take step by step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterator, Mapping
from types import TracebackType

from budget import log
from budget.control.listener import Listener
from budget.control.watch import Exit
from budget.errors import DeviceLostError, DivergedError, Stopped, UsageError
from budget.health import NotFiniteError
from budget.job import loop, restore, start
from budget.job.finish import Finish, last_words, status_after_a_hang
from budget.job.parts import Parts
from budget.job.planner import Plan
from budget.job.runner_calls import in_plain_numbers
from budget.log import logger
from budget.runner import Loop
from budget.status import Phase
from budget.stops import OUT_OF_TIME_STATUS, Stop
from budget.store.folder import History
from budget.store.summary import Result


class Job:
    """Says what to train, and does all else. A *driver* has the steps run, and says how that went:

        with job:
            plan = job.next_loop()
            while plan:
                plan = job.next_loop(train(plan.steps))

    A driver that has no block of its own, such as a callback, calls `start`, and in the end
    `finish` or `fail`. All calls come from one thread. Any of them may end the job and raise
    `Stopped`, `KeyboardInterrupt` or `DivergedError`, as `Engine.run` does.

    Attributes:
        result: From when the job is over, unless an error ended it.
    """

    def __init__(self, parts: Parts, verbose: bool | None) -> None:
        self.result: Result | None = None
        self._job = parts
        self._verbose = verbose
        self._life = contextlib.ExitStack()
        self._loops: Generator[Plan, Loop, None] | None = None
        self._is_in_a_loop = self._has_started = False
        self._phases = self._live()

    def restore(self) -> None:
        """The first part of `start`, for a driver that is given its data after its weights."""
        if self._job.state.phase is not Phase.NEW:
            raise UsageError("An Engine runs once. Make a new one to resume.")
        self._job.agenda.check(self._job.runner)
        self._life.enter_context(contextlib.contextmanager(lambda: self._phases)())

    def start(self) -> None:
        """Takes the folder and the signals, restores, rehearses, launches hooks and compiles."""
        if self._has_started or self._job.state.phase is Phase.NEW:
            self.restore()
        self._has_started = True
        next(self._phases)

    def next_loop(self, done: Loop | None = None) -> Plan | None:
        """Acts on the loop that is `done`, and returns the next. None once training is over.

        The time until the next call is that loop's. It may have fewer steps than were planned, and
        should if the runner's `interrupt` is called meanwhile. After None, call `finish` at once:
        only the time for closing may be left.
        """
        if not self._has_started:
            raise UsageError("The job has not started: train inside its `with` block.")
        if not self._loops:
            return None
        try:
            if self._is_in_a_loop:
                return self._loops.send(in_plain_numbers("train", done))
            self._is_in_a_loop = True
            return next(self._loops)
        except StopIteration:
            self._loops = None
            return None
        except BaseException as error:
            self.fail(error)
            raise

    @property
    def must_stop(self) -> bool:
        """Whether a signal or a pause has come to this worker."""
        return self._job.inbox.urgent_stop is not None

    def note_evaluation(self, step: int, metrics: Mapping[str, float] | None, secs: float) -> None:
        """For a trainer that has evaluated by itself, within the loop in hand, or has begun to."""
        job = self._job
        job.planner.set_apart(secs, "eval")
        if metrics is not None:
            job.evaluator.note_cost(secs, is_whole=True)
            job.state.evaluated_elsewhere(step, metrics)
            job.reporter.add_evaluation(metrics, metrics, step)

    def note_save(self, step: int, secs: float) -> None:
        """For a trainer that has saved by itself, within the loop in hand."""
        job, began = self._job, self._job.clock.now()
        job.planner.set_apart(secs, "checkpoint")
        job.checkpointer.note_own_save(step, secs)
        job.planner.set_apart(job.clock.now() - began, "train")

    def expect_saves(self, count: int) -> None:
        """Keeps time for as many as a trainer may make by itself, after the job."""
        self._job.reserve.later_saves = count

    def finish(self, done: Loop | None = None, end: Stop = Stop.REQUESTED) -> None:
        """Closes the job. If training is not over, the run ends with the loop that is `done`."""
        if self._loops and self._is_in_a_loop and done is None:
            self.fail(error := UsageError("A loop is in hand: give finish() what has come of it."))
            raise error
        self._job.inbox.end_run(end)
        self.next_loop(done)
        self._life.close()

    def fail(self, error: BaseException) -> None:
        """Ends the job and saves nothing, since a step may be half done.

        The driver raises `error` itself, unless this raises what has come before it.
        """
        self._loops = None
        self._life.__exit__(type(error), error, error.__traceback__)

    def __enter__(self) -> Job:
        self.start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error:
            self.fail(error)
        else:
            self.finish()

    def _live(self) -> Iterator[None]:
        """The job's whole life. It pauses after the restore, and while the driver trains."""
        job, signals = self._job, self._job.host.signals
        way_out = Exit(
            functools.partial(status_after_a_hang, job), functools.partial(last_words, job)
        )
        with (
            log.shown_in_library(self._verbose),
            signals.caught(),
            job.watch.watching(way_out if signals.owns_process else None, job.host.poll_secs),
            job.folder.claimed() if job.runner.is_chief else contextlib.nullcontext(),
        ):
            job.host.hand_over()
            job.state.started()
            history = restore.read_history(job)
            try:
                if not (stop := start.take_up(job, history)):
                    yield
                    stop = start.get_ready(job, history)
            except DeviceLostError as error:
                stop = _lost(error)
            if stop:
                self.result = _end_unlaunched(job, stop, history)
            else:
                self.result = yield from self._launch(history)
            # One that came while the job was closing is meant for the program all the same.
            signal = None if signals.owns_process else signals.poll()
        _raise_unless_it_ran_its_course(job, self.result, signal)
        if stop:
            yield  # With no loop to hand out.

    def _launch(self, history: History) -> Generator[None, None, Result]:
        job, closing = self._job, Finish(self._job)
        listener = Listener(job.folder, job.reporter.job_id, job.inbox, job.clock)
        listening = listener.listening() if job.runner.is_chief else contextlib.nullcontext()
        with job.reporter.recording(), listening:
            try:
                stop = yield from self._train_and_close(history, closing)
            except DeviceLostError as error:
                stop = _lost(error)
            result = job.reporter.end(stop, closing.exit_status(stop))
        if job.runner.is_chief:
            is_paced = job.state.is_paced and job.state.pace.follows_the_clock
            job.reporter.console.farewell(
                result, is_paced=is_paced, has_jumped=job.state.health.is_up
            )
        return result

    def _train_and_close(self, history: History, closing: Finish) -> Generator[None, None, Stop]:
        job, stop = self._job, Stop.ERROR
        try:
            start.launch(job, history)
            with contextlib.ExitStack() as training:
                # A job that fails or diverges still completes the healthy save that it has begun.
                training.callback(job.checkpointer.wait)
                self._loops = training.enter_context(contextlib.closing(loop.main_loop(job)))
                yield
                stop = closing.save_and_evaluate()
        except NotFiniteError:
            stop = Stop.NON_FINITE
        except Exception as error:
            stop = Stop.PREEMPTED if isinstance(error, DeviceLostError) else Stop.ERROR
            job.inbox.fail(error)
        finally:
            closing.tell_hooks(stop)
        if job.inbox.failure:
            raise job.inbox.failure
        if not stop.is_failure:
            closing.export(stop)
        return stop


def _end_unlaunched(job: Parts, stop: Stop, history: History) -> Result:
    if stop.is_signal:
        # Nothing is new, but the start-up is part of the run's time.
        with contextlib.nullcontext() if history.closed else job.reporter.recording():
            return job.reporter.end(stop, stop.status)
    result = job.reporter.end(stop, stop.status)
    logger.warning(
        "Nothing to do: the run in %r has already reached its end (%s) at step %d.%s",
        result.model_dir,
        stop.reason,
        result.step,
        " To train on, give a larger total_time_budget." * (stop is Stop.SHARES_SPENT),
    )
    return history.summary or result


def _raise_unless_it_ran_its_course(job: Parts, result: Result, signal: Stop | None) -> None:
    if result.exit_status == Stop.NON_FINITE.status:
        raise DivergedError(job.state.health.verdict(result), result) from None
    if signal is Stop.INTERRUPTED:
        raise KeyboardInterrupt
    if result.exit_status and result.exit_status != OUT_OF_TIME_STATUS:
        raise Stopped(result.exit_status, result)
    if signal:
        raise Stopped(int(signal.status), result)


def _lost(error: DeviceLostError) -> Stop:
    logger.error("%s", error)
    return Stop.PREEMPTED
