"""Drives a job from the user's own `for` statement."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self, TypeVar

from budget.engine import Engine
from budget.errors import UsageError
from budget.frameworks import torch_loaders
from budget.own_loop.batches import END
from budget.own_loop.runner import OwnRunner
from budget.runner import Loop
from budget.store.files import is_local
from budget.store.summary import Result
from budget.timing.clock import Clock

_Batch = TypeVar("_Batch")


class Run:
    """Keeps a training loop of your own on time, saved, resumable and accounted for.

        with budget.Run("runs/mine", state={"model": model, "optimizer": optimizer},
                        time_budget="4h") as run:
            for x, y in run.batches(loader):
                ...
                run.log(loss=loss)

    The budget starts when this is made. The `for` statement ends only if the run has finished or
    its time is up. Otherwise it raises as `Engine.run` does. `break` finishes the run, and an
    error saves nothing, since a step may be half done. At a `break`, the batch in hand counts as a
    step, unless earlier steps have logged or stepped an optimizer and this one has not.

    Args:
        state: All that training changes, by name. It is restored as the block is entered: an
            object with `state_dict`, a Flax NNX object and a random generator in place, and any
            other entry by replacing it in this dictionary. The first save warns of a model, an
            optimizer or a scheduler that is missing, but cannot see a `ReduceLROnPlateau`.
        validation: Batches for `evaluate`, which can be read again and again.
        evaluate: Takes those batches, if there are any, and returns a dictionary of metrics. It
            starts from the same seed each time. Generators, train mode, buffers and JAX keys are
            put back afterwards, and it must change nothing else.
        **options: Those of `Engine`.

    Attributes:
        state: The same dictionary.
    """

    def __init__(
        self,
        model_dir: Any = None,
        *,
        state: dict[str, Any],
        validation: Iterable[Any] | None = None,
        evaluate: Callable[..., Mapping[str, Any]] | None = None,
        clock: Clock | None = None,
        **options: Any,
    ) -> None:
        clock = clock or Clock()
        began = clock.now()
        self.state = state
        self._runner = runner = OwnRunner(state, validation, evaluate, clock)
        options["verbose"] = runner.is_chief and options.get("verbose", True)  # One terminal.
        self._engine = engine = Engine(
            runner, model_dir=model_dir, clock=clock, host=runner.host(began, options), **options
        )
        runner.may_store_records = is_local(engine.model_dir) or bool(
            engine.config.records_in_bucket
        )
        self._block: contextlib.ExitStack | None = None
        self._means, self._has_data = runner.means, False
        self._last_log: int | None = None
        self._in_hand: Any = END
        self._is_trial = False

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as block:
            self._engine.job.restore()
            block.callback(self._runner.close)
            block.enter_context(torch_loaders.workers_sheltered())
            block.enter_context(self._runner.optimizers.watched())
            self._block = block.pop_all()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._block
        job = self._engine.job
        with self._block:
            self._block = None
            try:
                if error is None and job.result is None:
                    job.finish(self._after_a_break())
            except BaseException as late:
                job.fail(late)
                raise
            finally:
                self._in_hand = END
            if error:
                job.fail(error)

    def batches(self, data: Iterable[_Batch]) -> Iterator[_Batch]:
        """One batch for each step, until the run or its time ends. Finite data is repeated."""
        if self._block is None:
            raise UsageError(
                "run.batches was called outside the block. Expected: "
                "`with budget.Run(...) as run:`, and in it `for batch in run.batches(data):`."
            )
        if self._has_data:
            raise UsageError(
                "run.batches was called twice. Expected one flat loop, which goes through all "
                "epochs: give max_epochs, and use run.ends_epoch for what follows each."
            )
        self._runner.take_data(data, may_go_back=bool(self._engine.config.rewinder))
        self._has_data = True
        return self._hand_out()

    def log(self, **metrics: Any) -> None:
        """Takes numbers or device arrays, and waits for none. The logs get each loop's means."""
        if self._in_hand is END:
            raise UsageError("run.log was called outside a step. Expected it in the loop's body.")
        self._last_log = self._runner.step
        self._means.add(metrics)

    @property
    def step(self) -> int:
        """The steps that are done, in all jobs of the run."""
        return self._runner.step

    @property
    def epoch(self) -> int:
        """The epochs that are done."""
        return self._engine.epoch if self._in_hand is END else self._runner.batches.epoch

    @property
    def ends_epoch(self) -> bool:
        """Whether the batch in hand is its epoch's last."""
        return self._in_hand is not END and self._runner.batches.is_at_the_last

    @property
    def share(self) -> float:
        """From 0 to 1: what is spent of the run's steps or of its time, whichever ends first."""
        if self._in_hand is END:
            return self._engine.budget_share
        pace = self._runner.present_pace
        self._runner.is_paced |= pace.follows_the_clock
        return pace.share_after(self._runner.steps_in_hand)

    @property
    def rate_factor(self) -> float:
        """What this step's learning rate is to be multiplied by. Optimizers in `state` have it."""
        if self._in_hand is END:
            return self._engine.rate_factor
        self._runner.reads_the_factor = True
        return self._runner.factor

    @property
    def is_trial(self) -> bool:
        """Whether this step will be undone, as those are that try a rate or seek a bad batch."""
        return self._is_trial

    @property
    def time_left(self) -> float:
        """Seconds until this job must be over."""
        return self._engine.time_left

    @property
    def result(self) -> Result:
        """What `summary.json` holds, once the job is over."""
        if (result := self._engine.job.result) is None:
            raise UsageError("run.result is not there yet. Read it after the block.")
        return result

    def _hand_out(self) -> Iterator[Any]:
        job, runner, batches = self._engine.job, self._runner, self._runner.batches
        if self._block is None:
            raise UsageError("The batches were read outside the block. Expected the loop in it.")
        job.start()
        plan, is_checked = job.next_loop(), False
        optimizers, read = runner.optimizers, batches.read
        stepped, updates = optimizers.stepped, optimizers.updates
        while plan:
            if plan.ends_with_a_pass and not is_checked:
                runner.require_equal_epochs()
            is_checked |= plan.ends_with_a_pass
            self._is_trial, scale = plan.is_a_trial, runner.begin_loop()
            for count in range(plan.steps):  # Each call here would cost a small step 0.3%.
                if (batch := read()) is END:
                    if batches.error or (count and plan.ends_with_a_pass):
                        break
                    if (batch := batches.begin_pass()) is END:
                        break
                if scale:
                    scale()
                self._in_hand = batch
                yield batch
                self._in_hand = END
                runner.step += 1
                if stepped:
                    stepped.clear()
                    updates.append(runner.step)
                    if optimizers.strangers:
                        optimizers.count_strangers()
                if runner.is_interrupted:
                    break
            plan = job.next_loop(self._end_loop())
        self._is_trial = False
        job.finish()

    def _end_loop(self) -> Loop:
        """An error of the data comes between two steps, so the job saves before it raises it."""
        runner, batches = self._runner, self._runner.batches
        batches.look_ahead()
        if batches.error and (runner.cluster.size > 1 or not runner.step):
            raise batches.error  # The others wait in a step, or there is nothing to save.
        return runner.end_loop()

    def _after_a_break(self) -> Loop:
        """The batch in hand is a step, unless it lacks the log or the update that others had."""
        if self._in_hand is END:
            raise UsageError(
                "The block has ended before its loop has. Expected "
                "`for batch in run.batches(data):` in it, and that loop's errors to leave it."
            )
        if self._is_trial:
            raise UsageError(
                "The loop was left within a trial, whose steps do not count. Expected max_steps "
                "or another end, or `break` only where run.is_trial is false."
            )
        runner, updates = self._runner, self._runner.optimizers.updates
        has_shown_steps = self._last_log is not None or updates[-1]
        if runner.optimizers.stepped:
            updates.append(runner.step + 1)
        if runner.optimizers.stepped or self._last_log == runner.step or not has_shown_steps:
            runner.step += 1
        else:
            runner.batches.put_back(self._in_hand)
        self._in_hand = END
        return self._end_loop()
