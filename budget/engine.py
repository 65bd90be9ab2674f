"""The engine: it runs a job, and is what hooks see."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from budget import log
from budget.errors import DivergedError, Stopped, UsageError, shown
from budget.hooks import Hook, HookList
from budget.job.agenda import Agenda
from budget.job.host import Host
from budget.job.wiring import wire
from budget.options.config import Config
from budget.progress import Progress
from budget.runner import Runner
from budget.stages import Stage
from budget.status import Phase
from budget.stops import OUT_OF_TIME_STATUS, Stop
from budget.store.summary import Result
from budget.timing.clock import Clock
from budget.triggers import Trigger


def _view(path: str, doc: str) -> Any:
    """A read-only attribute that one of the engine's parts holds."""
    return property(operator.attrgetter(f"_parts.{path}"), doc=doc)


class Engine:
    """Drives a `Runner` in loops of a target length, until an end or the time limit.

    Each loop is the least of the steps that take `target_loop_secs`, the steps to the next due
    trigger, and the steps that fit before the reserve for closing. The budget starts when the
    engine is made. Counters start at 0, and rise after their `after_` point.

    Args:
        runner: Runs the steps.
        hooks: Called at their points, in this order.
        stages: The parts of the run, if it has several.
        stop_when: One more end, beside those in `options`.
        clock: The source of time. Tests pass a `ManualClock`.
        verbose: Whether to show progress. None leaves that to absl's `--verbosity`.
        host: For the front doors in `tpu`.
        **options: Named as the flags: `model_dir`, `time_budget`, `max_steps` and so on.
    """

    def __init__(
        self,
        runner: Runner,
        *,
        hooks: Iterable[Hook] = (),
        stages: Sequence[Stage] = (),
        stop_when: Trigger | None = None,
        clock: Clock | None = None,
        verbose: bool | None = True,
        host: Host | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(runner, Runner):
            raise UsageError(f"runner: expected an instance of budget.Runner, got {shown(runner)}.")
        self.runner = runner
        self.config = Config.from_keywords(options)
        self.stages = tuple(stages) or (Stage(),)
        self.hooks = HookList()
        self._verbose = verbose
        self._host = host or Host()
        self._agenda = Agenda(self.config, self.stages, self.hooks, stop_when)
        plan = self.config, self.stages, self.hooks, self._agenda
        self._parts = wire(self, runner, *plan, clock or Clock(), self._host)
        for hook in hooks:
            self.register_hook(hook)

    def run(self) -> Result:
        """Runs this job, and returns only if the run has finished or the job's time is up.

        Raises:
            Stopped: After the save that follows a signal, a pause or a lost device.
            KeyboardInterrupt: In its place, after Ctrl-C.
            DivergedError: If the weights are not finite, or the loss stays so.
        """
        if self._parts.journal.phase is not Phase.NEW:
            raise UsageError("An Engine runs once. Make a new one to resume.")
        self._agenda.check(self.runner)
        signals, is_chief = self._host.signals, self.runner.is_chief
        with (
            log.shown_in_library(self._verbose),
            signals.caught(),
            self._parts.watch.watching(self._parts.exit),
            self._parts.folder.claimed() if is_chief else contextlib.nullcontext(),
        ):
            self._host.hand_over()
            result, was_launched = self._parts.life.run()
            if was_launched and is_chief:
                self._parts.console.farewell(result, is_paced=self._parts.course.is_paced)
            # One that came while the job was closing is meant for the program all the same.
            signal = None if signals.owns_process else signals.poll()
        if result.exit_status == Stop.NON_FINITE.status:
            raise DivergedError(self._parts.course.health.verdict(result), result)
        if signal is Stop.INTERRUPTED:
            raise KeyboardInterrupt
        if result.exit_status and result.exit_status != OUT_OF_TIME_STATUS:
            raise Stopped(result.exit_status, result)
        if signal:
            raise Stopped(int(signal.status), result)
        return result

    def register_hook(self, hook: Hook, *, before: str | None = None) -> None:
        """Adds a hook at the end, or ahead of the one named `before`."""
        self.hooks.add(hook, before)
        if self._parts.journal.phase is not Phase.NEW:
            self._agenda.check(self.runner)

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Adds a hook's own metrics to the logs and the result, where `keep_best` sees them.

        They join this step's evaluation if they are logged at a val point or their names begin with
        `val_`, and otherwise the loop's row.
        """
        self._parts.course.log_metrics(metrics)

    # Any thread may make these four requests.

    def request_stop(self) -> None:
        """Ends the run, saved and evaluated, before the next loop."""
        self._parts.inbox.end_run(Stop.REQUESTED)

    def request_checkpoint(self) -> None:
        """Ends the loop in hand, saves, and goes on."""
        self._parts.inbox.save()

    def report_device_lost(self) -> None:
        """Ends the job as a preemption, even if the host call hangs."""
        self._parts.inbox.lose_device()

    def limit_time(self, secs: float) -> bool:
        """Adds a time limit for this job, `secs` from now. Returns whether it is the earliest."""
        return self._parts.inbox.limit_time(secs)

    model_dir: str = _view("folder.root.url", "Where the run lives.")
    is_resumed: bool = _view("course.is_resumed", "Whether this job goes on from a checkpoint.")
    stop: Stop | None = _view("course.stop", "Why the job stops, from when that is known.")
    time_left: float = _view("deadline.time_left", "Seconds until this job must be over.")
    time_limit: float = _view("deadline.time_limit", "Seconds from this job's start until then.")
    time_to_train: float = _view("deadline.training_secs", "`time_left`, less the closing work.")
    progress: Progress = _view("course.position.progress", "The run as triggers see it.")
    train_metrics: dict[str, float] = _view("course.position.train_metrics", "Of the last loop.")
    evaluation_due: bool = _view("course.position.evaluation_due", "Before the next step.")
    cur_stage: Stage = _view("course.stage", "The stage that is open.")
    epoch: int = _view("course.counters.epoch", "The index of the current epoch.")
    iter: int = _view("course.counters.iter", "The index of the current step.")
    epoch_in_stage: int = _view("course.counters.epoch_in_stage", "From the stage's start.")
    iter_in_stage: int = _view("course.counters.iter_in_stage", "From the stage's start.")
    iter_in_epoch: int = _view("course.counters.iter_in_epoch", "Or the validation batch's index.")
    # These five are None unless steps and epochs say what they are.
    iters_in_epoch: int | None = _view("course.counters.iters_in_epoch", "Or validation batches.")
    iters_in_stage: int | None = _view("course.counters.iters_in_stage", "The stage's steps.")
    epochs_in_stage: int | None = _view("course.counters.epochs_in_stage", "The stage's epochs.")
    max_iters: int | None = _view("course.counters.max_iters", "The run's steps, at most.")
    max_epochs: int | None = _view("course.counters.max_epochs", "The epochs it begins, at most.")

    @property
    def stage(self) -> int:
        """The index of the current stage."""
        return self._parts.course.position.stage + self._parts.course.is_over

    @property
    def max_stages(self) -> int:
        return len(self.stages)

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of the last loop and, with their `val_` names, of the last evaluation."""
        return {**self.train_metrics, **self._parts.course.position.own_metrics, **self.val_metrics}

    @property
    def val_metrics(self) -> dict[str, float]:
        """The last evaluation's metrics or, at a val iter point, those of the one in hand."""
        in_hand = self._parts.course.counters.val_batch is not None
        return dict(
            self._parts.evaluator.so_far if in_hand else self._parts.course.position.val_metrics
        )

    @property
    def is_evaluated(self) -> bool:
        """Whether `val_metrics` are of the present step."""
        position = self._parts.course.position
        return position.evaluated_step == position.step or bool(self._parts.journal.evaluated_now)

    @property
    def budget_share(self) -> float:
        """From 0 to 1: what is spent of the run's time or of its steps, whichever is more."""
        return self._parts.course.share_line[0]

    @property
    def budget_share_per_step(self) -> float:
        return self._parts.course.share_line[1]

    def era_of(self, metric: str) -> int:
        """It rises when the validation data or the loss has changed, and old scores are void."""
        return self._parts.course.position.era_of(metric)

    @property
    def expected_job_secs(self) -> float:
        """`time_limit`, or less if this run's jobs are killed sooner than that."""
        now = self._parts.course.ledger.elapsed_secs
        return min(self.time_limit, self._parts.spacing.expected_life(now))

    @property
    def stop_is_near(self) -> bool:
        """Whether a signal or the time limit has come, for a runner's slow one-off work."""
        return self._parts.inbox.stop() is not None
