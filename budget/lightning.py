"""A time budget for Lightning's `Trainer`."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import posixpath
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from budget.runner import Loop
from budget.stops import Stop
from budget.store.files import Location
from budget.store.folder import new_folder
from budget.store.summary import SUMMARY, Result
from budget.timing.clock import Clock
from budget.timing.trial import Pricer, Trial
from budget.trainers import Driver, TrainerRunner, numbers_in, replaced

try:
    from lightning.pytorch import Callback, LightningModule
except ImportError:
    from pytorch_lightning import Callback, LightningModule

# What workers that were spawned need to hand their weights back and exit.
_SPAWNED_SECS = 5.0
_DEFAULT_EPOCHS = 1000
_PLACE = (
    "_has_run",
    "_restarting",
    "_restart_stage",
    "_loaded_from_state_dict",
    "_resuming_from_checkpoint",
)


class TimeBudget(Callback):
    """Makes `fit()` return before the deadline, evaluated and saved as `last.ckpt`.

    >>> lightning.Trainer(callbacks=[TimeBudget("4h")]).fit(model, ckpt_path="last")

    The time counts from now. After a signal it saves, and `fit()` raises `budget.Stopped`.

    It overrides `min_epochs` and `min_steps`. When time ends a job the epoch stays open, so
    `on_train_epoch_end` and `EarlyStopping` see only whole ones. Under `ddp_spawn`, `result` stays
    None in the parent process: read `summary.json`.

    Args:
        **options: `deadline`, `model_dir` and others, as for `budget.Engine`.
    """

    def __init__(self, time_budget: Any = None, **options: Any) -> None:
        self._driver = Driver(time_budget, **options)
        self._model_dir: str | None = None
        self._is_validating = self._has_stepped = False
        self._step = self._scored_step = 0

    @property
    def result(self) -> Result | None:
        """What `summary.json` holds, once `fit()` has trained in this process."""
        return self._driver.result

    def state_dict(self) -> dict[str, Any]:
        return {"model_dir": self._model_dir, "is_validating": self._is_validating}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._model_dir, self._is_validating = state_dict["model_dir"], state_dict["is_validating"]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """No event follows all that is done for a batch or an epoch, so methods are wrapped."""
        if trainer.fast_dev_run:
            return
        driver, epochs, owes_a_validation = self._driver, trainer.fit_loop, self._is_validating
        self._model_dir, self._is_validating = self._find_the_folder(trainer), False
        self._step, self._has_stepped = trainer.global_step, False
        self._runner = runner = _Lightning(trainer, self._model_dir, driver.clock)
        is_spawned = "MultiProcessing" in type(trainer.strategy.launcher).__name__
        driver.start(runner, self._model_dir, runner.most_saves, _SPAWNED_SECS * is_spawned)
        driver.wrap(trainer, "save_checkpoint", driver.own_save)
        driver.wrap(epochs.epoch_loop, "on_advance_end", self._after_a_batch)
        driver.wrap(epochs, "on_advance_end", self._after_an_epoch)
        driver.wrap(epochs, "on_advance_start", self._unless_over)
        if owes_a_validation and driver.runner:
            runner.validate()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        if isinstance(outputs, Mapping) and (loss := outputs.get("loss")) is not None:
            self._driver.log_loss(loss, trainer.accumulate_grad_batches)
        self._has_stepped, self._step = trainer.global_step > self._step, trainer.global_step

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._metrics = dict(trainer.callback_metrics)
        if self._driver.is_listening:
            self._is_validating = True
            self._driver.evaluation_begins()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        if self._driver.runner and self._runner.trial and not self._runner.trial.allows_a_batch():
            raise StopIteration  # Lightning takes this for the end of the data.
        if self._has_stepped:
            self._driver.stop_if_signalled()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._driver.runner and self._runner.trial:
            self._runner.wait()
            self._runner.trial.note_time()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        metrics, self._is_validating = trainer.callback_metrics.items(), False
        if self._driver.runner:
            new = {name: x for name, x in metrics if x is not self._metrics.get(name)}
            self._runner.scores = numbers_in(new, "val|valid|validation")
            self._scored_step = trainer.global_step
        if self._driver.is_listening:
            self._driver.evaluated(self._runner.scores)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        limit = Stop.MAX_STEPS if trainer.global_step == trainer.max_steps else Stop.MAX_EPOCHS
        self._driver.finish(Stop.REQUESTED if trainer.should_stop else limit)
        self._driver.unwrap()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._driver.fail(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._is_validating = False

    def _find_the_folder(self, trainer: Any) -> str:
        """Lightning logs each job in a new folder. Ours go on, unless this is a branch."""
        if self._driver.model_dir:
            return self._driver.model_dir
        if self._model_dir and (file := Location.at(self._model_dir) / SUMMARY).exists():
            summary = Result.from_json(file.read(), file.url)
            if summary and summary.saved_step == trainer.global_step:
                return self._model_dir
        if (folder := trainer.log_dir) != os.getcwd():
            return folder
        return trainer.strategy.broadcast(new_folder(self._driver.clock))

    def _after_a_batch(self, method: Callable[..., None], *arguments: Any) -> None:
        method(*arguments)
        if not self._runner.is_at_an_epochs_end:
            self._look_at_the_time()

    def _after_an_epoch(self, method: Callable[..., None]) -> None:
        with self._driver.pause():
            self._unless_over(method)
        self._look_at_the_time()

    def _look_at_the_time(self) -> None:
        if self._has_stepped and not self._runner.is_at_its_end:
            self._driver.may_stop_here()
            if not self._driver.runner:
                self._runner.compete_for_the_best(is_scored=self._scored_step == self._step)
                self._driver.replace(self._runner.trainer, "callbacks", self._runner.onlookers)
                raise StopIteration

    def _unless_over(self, method: Callable[..., None]) -> None:
        """`should_stop` would validate again, and end the epoch as if all of it had been read."""
        if not self._driver.runner:
            raise StopIteration
        method()


class _Lightning(TrainerRunner):
    def __init__(self, trainer: Any, model_dir: str, clock: Clock) -> None:
        super().__init__(trainer.lightning_module)
        self.trainer, self._pricer = trainer, Pricer(clock)
        self.scores: dict[str, float] = {}
        self.trial: Trial | None = None
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        self._keepers = [x for x in trainer.checkpoint_callbacks if hasattr(x, "save_top_k")]
        name = "last-budget.ckpt" if any(x.save_last for x in self._keepers) else "last.ckpt"
        self._path = posixpath.join(self._keepers[0].dirpath if self._keepers else model_dir, name)
        self._is_anothers = not trainer.global_step and os.path.lexists(self._path)
        steps = trainer.estimated_stepping_batches  # With several optimizers, each one's count.
        steps *= 1 if steps == trainer.max_steps else len(trainer.optimizers)
        self.own_last_step = int(steps) if 0 < steps < math.inf else None
        self.resume_call = f"fit(..., ckpt_path={self._path!r})"
        if self.has_validation:
            trainer.validating = True
            self._loop.setup_data()
            trainer.training = True
        self.validation_steps = 1 if sum(trainer.num_val_batches) < math.inf else None

    @property
    def step(self) -> int:
        return self.trainer.global_step

    @property
    def epoch(self) -> int:
        return self.trainer.current_epoch

    @property
    def optimizers(self) -> list[Any]:
        return self.trainer.optimizers

    @property
    def has_validation(self) -> bool:
        return self.trainer.enable_validation

    def why_not_anneal(self) -> str | None:
        for config in self.trainer.lr_scheduler_configs:
            return f"{type(config.scheduler).__name__} sets the rate too. Take it out"
        if not self.own_last_step and self.trainer.max_epochs not in (-1, _DEFAULT_EPOCHS):
            return "the length of an epoch is not known. End the run by max_steps, or by time alone"
        return None if self.rates else "the model has no optimizer with a rate"

    @property
    def is_at_an_epochs_end(self) -> bool:
        return self.trainer.fit_loop.epoch_loop._num_ready_batches_reached()

    @property
    def is_at_its_end(self) -> bool:
        trainer = self.trainer
        is_asked = trainer.should_stop and trainer.fit_loop._can_stop_early
        return is_asked or self.step == trainer.max_steps or self.epoch == trainer.max_epochs

    @property
    def onlookers(self) -> list[Any]:
        """The callbacks that neither save nor stop."""
        judges = [*self.trainer.checkpoint_callbacks, *self.trainer.early_stopping_callbacks]
        return [one for one in self.trainer.callbacks if one not in judges]

    @property
    def most_saves(self) -> int:
        """That may come beside ours: at an epoch's end, or in `compete_for_the_best`."""
        saves = (
            (x.save_top_k != 0) + bool(x.save_last is True or x.monitor) for x in self._keepers
        )
        return sum(saves)

    def save_there(self, scratch: str | None) -> None:
        last = Location.at(os.path.join(scratch, "last.ckpt") if scratch else self._path)
        draft = last.beside(f".draft-{last.name}") if last.is_local and not scratch else last
        self.trainer.save_checkpoint(draft.url, weights_only=False)
        if self.is_chief and draft is not last:
            if self._is_anothers:
                last.set_aside("earlier")
            if draft.is_folder():
                last.remove()
            draft.sync()
            draft.move_to(last)
        self._is_anothers &= bool(scratch)

    def compete_for_the_best(self, *, is_scored: bool) -> None:
        """Each `ModelCheckpoint` sees the last weights. Ours must then know what that has kept."""
        trainer = self.trainer
        before = [set(one.best_k_models) for one in self._keepers]
        for one in self._keepers:
            metrics = one._monitor_candidates(trainer)
            can_judge = one.monitor is None or (is_scored and one.monitor in metrics)
            if can_judge and not one._should_skip_saving_checkpoint(trainer):
                one._save_topk_checkpoint(trainer, metrics)
        if [set(one.best_k_models) for one in self._keepers] != before:
            self.save_there(None)

    def evaluate_there(self) -> Mapping[str, float]:
        """When it comes depends on the clock, so it uses up no patience."""
        with replaced(self.trainer, "callbacks", self.onlookers):
            self.validate()
        return self.scores

    def validate(self) -> None:
        with self._between_batches():
            self.trainer.validating = True
            self._loop.run()

    def try_there(self, secs: float) -> tuple[Loop, float]:
        trainer, at_the_end = self.trainer, type(self._model).on_validation_epoch_end
        least = self.agree if self.cluster.size > 1 else None
        # Whoever has turned the sanity check off may have code that needs all the batches.
        if (
            not trainer.num_sanity_val_steps
            and at_the_end is not LightningModule.on_validation_epoch_end
        ):
            secs, least = math.inf, None
        length = sum(trainer.num_val_batches)
        trial, whole_secs = self._pricer.price(self._check_sanity, length, secs, least)
        return Loop(trial.batches, exhausted=not trial.is_cut), whole_secs

    def _check_sanity(self, trial: Trial) -> None:
        """Callbacks and loggers take no note of a sanity check."""
        self.trial = trial
        trial.begin_pass()
        try:
            with (
                self._between_batches(),
                replaced(self.trainer, "num_sanity_val_steps", sys.maxsize),
            ):
                self.trainer._run_sanity_check()
        finally:
            self.trial = None

    @contextlib.contextmanager
    def _between_batches(self) -> Iterator[None]:
        """Lightning's loops keep their place, by which a resume knows what is left of its epoch."""
        trainer, loop, logs = self.trainer, self._loop, self.trainer._logger_connector
        place = {name: one for name, one in vars(loop).items() if name in _PLACE}
        place["batch_progress"] = copy.deepcopy(loop.batch_progress)
        stage, first_loop_iter, loop.restarting = trainer.state.stage, logs._first_loop_iter, False
        try:
            yield
        finally:
            trainer.state.stage, logs._first_loop_iter = stage, first_loop_iter
            vars(loop).update(place)
