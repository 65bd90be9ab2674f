"""The engine: it runs a job, and is what hooks see."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from budget.control.host import Host
from budget.errors import UsageError, shown
from budget.hooks import Hook, HookList
from budget.job.job import Job
from budget.job.parts import Parts
from budget.job.runner_calls import named
from budget.options.config import Config
from budget.progress import Progress
from budget.runner import Runner
from budget.stages import Stage
from budget.status import Phase
from budget.stops import Stop
from budget.store.summary import Result
from budget.timing.clock import Clock
from budget.triggers import Trigger

_BEFORE_THE_EPOCH_COUNTS = ("after_train_iter", "after_loop", "after_train_epoch")


def _view(path: str, doc: str) -> Any:
    """A read-only attribute that one of the job's parts holds."""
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

    Attributes:
        job: What `run` drives. A driver that runs the steps itself takes this instead.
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
        self._parts = Parts(
            engine=self,
            runner=runner,
            config=Config.from_keywords(options),
            stages=tuple(stages) or (Stage(),),
            stop_when=stop_when,
            host=host or Host(),
            clock=clock or Clock(),
        )
        self.job = Job(self._parts, verbose)
        for hook in hooks:
            self.register_hook(hook)

    def run(self) -> Result:
        """Runs this job, and returns only if the run has finished or the job's time is up.

        Raises:
            Stopped: After the save that follows a signal, a pause or a lost device.
            KeyboardInterrupt: In its place, after Ctrl-C.
            DivergedError: If the weights are not finite, the loss stays so, or no rewind is left.
        """
        if not self._parts.calls.has("train"):
            raise UsageError(f"runner: {type(self.runner).__name__} has no train().")
        with self.job as job:
            plan = job.next_loop()
            while plan:
                with named("train"):
                    loop = self.runner.train(plan.steps)
                plan = job.next_loop(loop)
        assert job.result
        return job.result

    def register_hook(self, hook: Hook, *, before: str | None = None) -> None:
        """Adds a hook at the end, or ahead of the one named `before`."""
        self.hooks.add(hook, before)
        if self._parts.state.phase is not Phase.NEW:
            self._parts.agenda.check(self.runner)

    def log_metrics(self, metrics: Mapping[str, float]) -> None:
        """Adds a hook's own metrics to the logs and the result, where `keep_best` sees them.

        They join this step's evaluation if they are logged at a val point or their names begin with
        `val_`, and otherwise the loop's row.
        """
        self._parts.hook_calls.log_metrics(metrics)

    # Any thread may make these four requests.

    def request_stop(self) -> None:
        """Ends the run, saved and evaluated, before the next loop."""
        self._parts.inbox.end_run()

    def request_checkpoint(self) -> None:
        """Ends the loop in hand, saves, and goes on."""
        self._parts.inbox.save()

    def report_device_lost(self) -> None:
        """Ends the job as a preemption, even if the host call hangs."""
        self._parts.inbox.lose_device()

    def limit_time(self, secs: float) -> bool:
        """Adds a time limit for this job, `secs` from now. Returns whether it is the earliest."""
        return self._parts.inbox.limit_time(secs)

    runner: Runner = _view("runner", "Runs the steps.")
    config: Config = _view("config", "The options.")
    hooks: HookList = _view("hooks", "In the order in which they are called.")
    model_dir: str = _view("folder.root.url", "Where the run lives.")
    is_resumed: bool = _view("state.is_resumed", "Whether this job goes on from a checkpoint.")
    stop: Stop | None = _view("state.stop", "Why the job stops, from when that is known.")
    time_left: float = _view("deadline.time_left", "Seconds until this job must be over.")
    time_limit: float = _view("deadline.time_limit", "Seconds from this job's start until then.")
    time_to_train: float = _view("deadline.training_secs", "`time_left`, less the closing work.")
    progress: Progress = _view("state.position.progress", "The run as triggers see it.")
    train_metrics: dict[str, float] = _view("state.position.train_metrics", "Of the last loop.")
    evaluation_due: bool = _view("state.position.evaluation_due", "Before the next step.")
    cur_stage: Stage = _view("state.stage", "The stage that is open.")

    @property
    def stage(self) -> int:
        return self._parts.state.position.stage + self._parts.state.is_over

    @property
    def epoch(self) -> int:
        lags = self._parts.hook_calls.point in _BEFORE_THE_EPOCH_COUNTS
        return self.progress.epochs_at(max(0, self.progress.step - lags))

    @property
    def iter(self) -> int:
        return self.progress.step - (self._parts.hook_calls.point == "after_train_iter")

    @property
    def epoch_in_stage(self) -> int:
        return self.epoch - self._parts.state.position.stage_start_epoch

    @property
    def iter_in_stage(self) -> int:
        return self.iter - self._parts.state.position.stage_start_step

    @property
    def iter_in_epoch(self) -> int:
        """Or the validation batch's index."""
        batch = self._parts.hook_calls.val_batch
        return self.iter - (self.progress.step_at(self.epoch) or 0) if batch is None else batch

    @property
    def max_stages(self) -> int:
        return len(self._parts.stages)

    # These five are None unless steps and epochs say what they are.

    @property
    def max_epochs(self) -> int | None:
        return self._parts.state.last_epoch()

    @property
    def max_iters(self) -> int | None:
        return self._parts.state.last_step()

    @property
    def epochs_in_stage(self) -> int | None:
        last = self._parts.state.last_epoch(stages=1)
        return None if last is None else last - self._parts.state.position.stage_start_epoch

    @property
    def iters_in_stage(self) -> int | None:
        last = self._parts.state.last_step(stages=1)
        return None if last is None else last - self._parts.state.position.stage_start_step

    @property
    def iters_in_epoch(self) -> int | None:
        """Or the number of validation batches."""
        now, batch = self._parts.state.position, self._parts.hook_calls.val_batch
        return now.steps_per_epoch if batch is None else now.validation_steps

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics of the last loop and, with their `val_` names, of the last evaluation."""
        return {**self.train_metrics, **self._parts.state.position.own_metrics, **self.val_metrics}

    @property
    def val_metrics(self) -> dict[str, float]:
        """The last evaluation's metrics or, at a val iter point, those of the one in hand."""
        parts, in_hand = self._parts, self._parts.hook_calls.val_batch is not None
        return dict(parts.evaluator.so_far if in_hand else parts.state.position.val_metrics)

    @property
    def is_evaluated(self) -> bool:
        """Whether `val_metrics` are of the present step."""
        position = self._parts.state.position
        return position.evaluated_step == position.step or bool(self._parts.reporter.evaluated_now)

    @property
    def budget_share(self) -> float:
        """From 0 to 1: what is spent of the run's time or of its steps, whichever ends first."""
        return self._parts.state.pace.share_after(0)

    @property
    def rate_factor(self) -> float:
        """What the optimizers' own rates are multiplied by in the next step."""
        return self._parts.state.pace.factor_after(0)

    def era_of(self, metric: str) -> int:
        """It rises when the validation data or the loss has changed, and old scores are void."""
        return self._parts.state.position.era_of(metric)

    @property
    def expected_job_secs(self) -> float:
        """`time_limit`, or less if this run's jobs are killed sooner than that."""
        now = self._parts.ledger.elapsed_secs
        return min(self.time_limit, self._parts.spacing.expected_life(now))

    @property
    def stop_is_near(self) -> bool:
        """Whether a signal or the time limit has come, for a runner's slow one-off work."""
        return self._parts.inbox.stop() is not None
