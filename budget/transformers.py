"""A time budget for the `Trainer` of transformers."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from transformers import Trainer, TrainerCallback

from budget.errors import UsageError
from budget.own_loop.batches import length_of
from budget.own_loop.validation import Validation
from budget.runner import Loop
from budget.stops import Stop
from budget.store.files import Location
from budget.store.summary import Result
from budget.timing.clock import Clock
from budget.trainers import Driver, TrainerRunner, numbers_in, replaced

_TIMINGS = ("runtime", "_per_second", "preparation_time")


class TimeBudget(TrainerCallback):
    """Makes `train()` return before the deadline, evaluated and saved as `checkpoint-STEP`.

    >>> transformers.Trainer(..., callbacks=[TimeBudget("4h")]).train(resume_from_checkpoint=True)

    The time counts from now. After a signal it saves, and `train()` raises `budget.Stopped`.
    The trainer does not make up for an evaluation that the signal has cut short.

    Args:
        **options: `deadline`, `model_dir` and others, as for `budget.Engine`.
    """

    def __init__(self, time_budget: Any = None, **options: Any) -> None:
        self._driver = Driver(time_budget, **options)
        self._is_at_the_end = self._is_after_an_epoch = False

    @property
    def result(self) -> Result | None:
        """What `summary.json` holds, once `train()` is over."""
        return self._driver.result

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """No event says when a save begins or all is done for a step, so methods are wrapped."""
        driver, trainer = self._driver, _calling_trainer()
        self._trainer, self._is_at_the_end = trainer, False
        runner = _Transformers(trainer, driver.clock)
        driver.start(runner, driver.model_dir or args.output_dir, int(args.load_best_model_at_end))
        if hasattr(trainer, "_run_epoch"):
            driver.wrap(trainer, "_run_epoch", self._run_epoch)
        driver.wrap(trainer, "training_step", self._training_step)
        driver.wrap(trainer, "_evaluate", self._evaluate)
        driver.wrap(trainer, "_save_checkpoint", self._save_checkpoint)
        driver.wrap(trainer, "_maybe_log_save_evaluate", self._after_a_step)
        self._stop_if_over()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.stop_if_signalled()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_after_an_epoch = True
        self._is_at_the_end = (state.epoch or 0) >= state.num_train_epochs
        self._is_at_the_end |= control.should_training_stop
        self._stop_if_over()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._finish()
        self._driver.unwrap()

    def _run_epoch(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        if self._driver.runner:
            with self._driver.failing():
                method(*arguments, **keywords)

    def _training_step(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        loss = method(*arguments, **keywords)  # A share of the update's.
        batches = getattr(self._trainer, "current_gradient_accumulation_steps", 1)
        self._driver.log_loss(loss, batches)
        return loss

    def _evaluate(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not self._driver.runner:
            return {}
        self._driver.evaluation_begins()
        metrics = method(*arguments, **keywords)
        self._driver.evaluated(_scores(metrics))
        return metrics

    def _save_checkpoint(
        self, method: Callable[..., Any], *arguments: Any, **keywords: Any
    ) -> None:
        self._driver.own_save(method, *arguments, **keywords)
        if runner := self._driver.runner:
            runner.saved_step = runner.step

    def _after_a_step(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        """It is called after each epoch too, for what is scheduled there."""
        method(*arguments, **keywords)
        is_after_an_epoch, self._is_after_an_epoch = self._is_after_an_epoch, False
        ends_an_epoch = self._trainer.state.epoch % 1 == 0 and not is_after_an_epoch
        if self._is_at_the_end:
            self._finish()  # Now, since the best weights may take the place of these.
        elif not (ends_an_epoch or self._trainer.control.should_training_stop):
            self._driver.may_stop_here()
        self._stop_if_over()

    def _finish(self) -> None:
        is_whole = self._trainer.state.global_step >= self._trainer.state.max_steps
        self._driver.finish(Stop.MAX_STEPS if is_whole else Stop.REQUESTED)

    def _stop_if_over(self) -> None:
        """A stop also ends the epoch, which would evaluate and save once more."""
        if self._driver.runner is None:
            control, args = self._trainer.control, self._trainer.args
            control.should_training_stop = True
            control.should_evaluate = control.should_save = False
            if args.save_total_limit == 1 and not self._is_at_the_end:
                self._driver.replace(args, "save_total_limit", 2)  # Or only the best would stay.


class _Transformers(TrainerRunner):
    resume_call = "train(resume_from_checkpoint=True)"

    def __init__(self, trainer: Any, clock: Clock) -> None:
        super().__init__(trainer.model)
        self._trainer, self._clock, sets = trainer, clock, trainer.eval_dataset
        self._sets = sets if isinstance(sets, dict) else {None: sets}
        self.validation_steps = 1 if all(map(length_of, self._sets.values())) else None
        self.own_last_step = trainer.state.max_steps

    def why_not_anneal(self) -> str | None:
        rules = getattr(
            getattr(x := self._trainer.lr_scheduler, "scheduler", x), "lr_lambdas", None
        )
        steps = (0, 1, self._trainer.state.max_steps - 1)
        if rules and all(rule(step) == 1 for rule in rules for step in steps):
            return None
        return "the trainer's scheduler sets the rate too. Give lr_scheduler_type='constant'"

    @property
    def step(self) -> int:
        return self._trainer.state.global_step

    @property
    def epoch(self) -> int:
        return int(self._trainer.state.epoch or 0)

    @property
    def optimizers(self) -> list[Any]:
        return [self._trainer.optimizer]

    @property
    def has_validation(self) -> bool:
        return self._trainer.eval_dataset is not None

    def save_there(self, scratch: str | None) -> None:
        trainer = self._trainer
        if scratch is None:
            trainer._save_checkpoint(trainer.model_wrapped, None)
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        else:
            trainer.save_model(scratch, _internal_call=True)
            if not trainer.args.save_only_model:
                trainer._save_optimizer_and_scheduler(scratch)

    def evaluate_there(self) -> Mapping[str, float]:
        """The last checkpoint competes for the best, as any other has."""
        trainer, state = self._trainer, self._trainer.state
        metrics = trainer.evaluate()
        if self.saved_step == self.step > 0 and trainer._determine_best_metric(metrics, None):
            folder = os.path.join(trainer.args.output_dir, f"checkpoint-{self.step}")
            state.best_model_checkpoint = folder
            if trainer.args.should_save:
                with (Location.at(folder) / "trainer_state.json").drafting() as draft:
                    state.save_to_json(draft)
        return _scores(metrics)

    def try_there(self, secs: float) -> tuple[Loop, float]:
        """Through `evaluate`, to which a subclass may add much, such as generating text."""
        trainer, trials = self._trainer, []

        def evaluate(name: str | None, batches: Any) -> Mapping[str, float]:
            with replaced(trainer, "get_eval_dataloader", lambda *_, **__: batches):
                return _scores(trainer.evaluate(name) if name else trainer.evaluate())

        with (
            replaced(trainer.callback_handler, "callbacks", []),
            replaced(trainer, "log", lambda *_, **__: None),
        ):
            for name in self._sets:
                batches, call = trainer.get_eval_dataloader(name), functools.partial(evaluate, name)
                one = Validation(call, batches, contextlib.nullcontext, self._clock)
                trials.append(one.time(secs / len(self._sets), self.cluster, self.wait))
        is_whole = all(tried.exhausted for tried, _ in trials)
        return Loop(1, exhausted=is_whole), sum(whole_secs for _, whole_secs in trials)


def _scores(metrics: Mapping[str, Any]) -> dict[str, float]:
    own = {
        name: x for name, x in metrics.items() if name != "epoch" and not name.endswith(_TIMINGS)
    }
    return numbers_in(own, "eval")


def _calling_trainer() -> Any:
    """A callback is not given its trainer, and could otherwise only ask for a whole evaluation."""
    frame = inspect.currentframe()
    while frame:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
        frame = frame.f_back
    raise UsageError("TimeBudget: expected to be among the callbacks of a transformers.Trainer.")
