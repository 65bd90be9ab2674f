"""Drives a job from a trainer's events. `lightning` and `transformers` add what is their own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from budget.engine import Engine
from budget.errors import UsageError
from budget.frameworks import loaded, torch_loaders
from budget.frameworks.generators import Generators
from budget.job.planner import Plan
from budget.options.config import Config
from budget.own_loop.driven import DrivenRunner
from budget.own_loop.scaling import TorchRates
from budget.pace import SET_BY_ANOTHER
from budget.progress import Progress
from budget.runner import Loop
from budget.stops import Stop
from budget.store.summary import Result
from budget.timing.clock import Clock
from budget.triggers import Trigger

_OPTIONS = (
    *("model_dir", "deadline", "total_time_budget", "reserve", "anneal"),
    *("target_loop_secs", "steps_per_loop", "stall_timeout"),
)


class _TheTrainers(Trigger):
    """Stands for the end and the saves that the trainer decides on."""

    def fires(self, before: Progress, after: Progress) -> bool:
        return False

    def next_step(self, now: Progress) -> None:
        return None

    def __str__(self) -> str:
        return "the trainer's"


class TrainerRunner(DrivenRunner):
    """A trainer, as a job sees it. Its *step* is one of the optimizer's, as in its checkpoints.

    Attributes:
        is_busy: Whether the trainer's events come from a call of ours.
        validation_steps: 1 if the data's length is known, since a pass is one call.
        is_warm: Whether this job has taken a step, so that the optimizer has its state.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.is_busy = self.is_warm = False
        self.saved_step: int | None = None
        self._model = model

    @property
    def rates(self) -> TorchRates:
        """A trainer may have wrapped an optimizer in one of its own."""
        return TorchRates(getattr(one, "optimizer", one) for one in self.optimizers)

    @property
    def step(self) -> int:
        raise NotImplementedError

    @property
    def epoch(self) -> int:
        raise NotImplementedError

    @property
    def optimizers(self) -> list[Any]:
        raise NotImplementedError

    def save_there(self, scratch: str | None) -> None:
        """Has the trainer save: where its own resume looks, or else into `scratch`."""
        raise NotImplementedError

    def evaluate_there(self) -> Mapping[str, float]:
        raise NotImplementedError

    def try_there(self, secs: float) -> tuple[Loop, float]:
        """As `time_evaluation`, which undoes what this does to the generators and the model."""
        raise NotImplementedError

    def save(self, folder: str) -> None:
        if self.step not in (0, self.saved_step):
            with self._busy():
                self.save_there(None)
            self.saved_step = self.step

    def rehearse_save(self, folder: str) -> None:
        if self.is_warm:
            with self._aside():
                self.save_there(folder)

    def restore(self, folder: str) -> None:
        """The trainer has."""

    def seek(self, step: int) -> Iterator[int]:
        return iter(())

    def evaluate(self, first: int, count: int) -> Loop:
        with self._aside():
            return Loop(1, self.evaluate_there(), exhausted=True)

    def time_evaluation(self, secs: float) -> tuple[Loop, float]:
        with self._aside():
            tried, whole_secs = self.try_there(secs)
        return dataclasses.replace(tried, steps=min(1, tried.steps)), whole_secs

    def weights_are_finite(self) -> bool:
        return all(map(loaded.named("torch").is_finite, self._model.parameters()))

    def wait(self) -> None:
        loaded.named("torch").wait(tuple)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        with self._busy(), Generators().kept(), loaded.named("torch").kept({}, [self._model]):
            yield


class Driver:
    """One `fit()` or `train()` after another, all within one time limit.

    Attributes:
        result: What `summary.json` holds, once a job is over.
        runner: That of the job that is live.
    """

    def __init__(
        self, time_budget: Any, *, verbose: bool = True, clock: Clock | None = None, **options: Any
    ) -> None:
        self.clock = clock or Clock()
        self.result: Result | None = None
        self.runner: TrainerRunner | None = None
        self._replaced: contextlib.ExitStack | None = None
        self._began, self._verbose = self.clock.now(), verbose
        self._options = {**options, "time_budget": time_budget}
        self.model_dir = Config.from_keywords(self._options).model_dir
        if others := [name for name in options if name not in _OPTIONS]:
            raise UsageError(
                f"{others[0]} is the trainer's to decide. TimeBudget takes a duration, "
                f"{', '.join(_OPTIONS)} and verbose."
            )

    def __getstate__(self) -> dict[str, Any]:
        """For a trainer that spawns its workers. The clock's scale is the whole machine's."""
        return {**vars(self), "clock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, clock=Clock())

    @property
    def is_listening(self) -> bool:
        return self.runner is not None and not self.runner.is_busy

    def start(
        self, runner: TrainerRunner, model_dir: str, later_saves: int, later_secs: float = 0.0
    ) -> None:
        """After the job, the trainer may need that many saves, and that long besides."""
        self.fail(UsageError("The trainer has begun again, before it had ended."))
        runner.own_step = runner.saved_step = runner.step
        self._engine = engine = Engine(
            runner,
            clock=self.clock,
            verbose=runner.is_chief and self._verbose,
            host=runner.host(self._began, self._options, later_secs),
            stop_when=_TheTrainers(),
            checkpoint_every=_TheTrainers(),
            **{**self._options, "model_dir": model_dir},
        )
        self.runner, self.result, self._replaced = runner, None, contextlib.ExitStack()
        self._replaced.enter_context(torch_loaders.workers_sheltered())
        self._peak = runner.rates.first
        if engine.config.anneal:  # The trainer saves when it will, and must save the peak.
            self._replaced.enter_context(runner.rates.scaled_in_steps(self._factor))
        self._pause_secs = self._saving_secs = 0.0
        self._plan: Plan | None = None
        self._evaluating_since: float | None = None
        self._replans = False
        with self.failing():
            engine.job.expect_saves(later_saves)
            engine.job.start()
            self._go_on(None)

    def _factor(self) -> float:
        if not (self.runner and self._plan):
            return 1.0
        if self.runner.rates.first != self._peak:
            raise UsageError(SET_BY_ANOTHER.format("the model or a callback"))
        return self.runner.present_pace.factor_after(self.runner.step - self._plan.first_step)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Until `unwrap`, that method calls `wrapper` with itself and its arguments."""
        if not hasattr(owner, name):
            error = UsageError(f"TimeBudget cannot work with this trainer, which has no {name}.")
            self.fail(error)
            raise error
        self.replace(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def replace(self, owner: Any, name: str, value: Any) -> None:
        assert self._replaced
        self._replaced.enter_context(replaced(owner, name, value))

    def unwrap(self) -> None:
        if self._replaced:
            self._replaced.close()
        self._replaced = None

    def log_loss(self, share: Any, batches: int) -> None:
        """Trainers divide each batch's loss by the number of batches in an update."""
        if self.runner:
            self.runner.means.add({"loss": share if batches == 1 else share * batches})

    def stop_if_signalled(self) -> None:
        """Within the trainer's own evaluation, which may outlast the grace after a signal."""
        can_stop = self.runner and self.runner.is_interrupted and self._evaluating_since is not None
        if can_stop and self._engine.job.must_stop:
            self.evaluated(None)
            self.may_stop_here()

    def may_stop_here(self) -> None:
        """Call it where the optimizer has just stepped. The job may be over afterwards."""
        if not (self.runner and self._plan):
            return
        is_full = self.runner.step >= self._plan.first_step + self._plan.steps
        if is_full or self._replans or self.runner.is_interrupted:
            with self.failing():
                self._go_on(self._end_loop())

    def evaluation_begins(self) -> None:
        """One that the trainer has scheduled."""
        assert self.runner
        self.runner.wait()
        self._evaluating_since = self.clock.now()

    def evaluated(self, metrics: Mapping[str, float] | None) -> None:
        assert self.runner and self._evaluating_since is not None
        secs, self._evaluating_since = self.clock.now() - self._evaluating_since, None
        named = None if metrics is None else {f"val_{name}": x for name, x in metrics.items()}
        self._engine.job.note_evaluation(self.runner.step, named, secs)
        self._replans = True

    def own_save(self, save: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        """Wraps the trainer's method."""
        if not (self.runner and self.is_listening):
            return save(*arguments, **keywords)
        self.runner.wait()
        began = self.clock.now()
        save(*arguments, **keywords)
        self._engine.job.note_save(self.runner.step, secs := self.clock.now() - began)
        self._saving_secs, self._replans = self._saving_secs + secs, True

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Wraps the user's code that comes now and then, and cannot be cut short."""
        began = self.clock.now() - self._saving_secs
        yield
        self._pause_secs = self.clock.now() - self._saving_secs - began

    def finish(self, end: Stop) -> None:
        """The trainer has come to an end of its own, unless the job is over already."""
        if self.runner:
            with self.failing():
                self._engine.job.finish(self._end_loop(), end)
            self._close()

    def fail(self, error: BaseException) -> None:
        self.unwrap()
        if self.runner:
            try:
                self._engine.job.fail(error)
            finally:
                self._close()

    def _end_loop(self) -> Loop:
        assert self.runner and self._plan
        runner, steps = self.runner, self.runner.step - self._plan.first_step
        runner.wait()
        runner.epoch_origin = runner.step, runner.epoch
        is_first, runner.is_warm = bool(steps) and not runner.is_warm, runner.is_warm or bool(steps)
        metrics, rate = runner.means.take(), runner.rates.first
        return Loop(
            steps,
            metrics,
            compiled=is_first,
            learning_rate=rate and rate * runner.present_pace.factor_after(steps),
            pause_secs=self._pause_secs,
            state_grew=is_first,
        )

    def _go_on(self, done: Loop | None) -> None:
        assert self.runner
        self._plan = self._engine.job.next_loop(done)
        self.runner.is_interrupted = self._replans = False
        if self._plan is None:
            self._engine.job.finish()
            self._close()

    @contextlib.contextmanager
    def failing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def _close(self) -> None:
        self.runner, self.result = None, self._engine.job.result
        del self._engine


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = {key: one for key, one in vars(owner).items() if key == name}
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name)
        vars(owner).update(before)


def numbers_in(metrics: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """The single numbers, without the `prefix` that says that they are of an evaluation."""
    found = {}
    for name, value in metrics.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            found[re.sub(f"^(?:{prefix})[_/]", "", name)] = float(value)
    return found
