"""All the triggers of a run in one place: what ends it, and where loops must be cut."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from budget import triggers
from budget.errors import UsageError, shown
from budget.hooks import Hook, HookList
from budget.job.breather import Breather
from budget.options.config import Config
from budget.progress import Progress
from budget.runner import Runner
from budget.stages import Stage
from budget.stops import Stop
from budget.triggers import Trigger

_EPOCH_POINTS = ("before_train_epoch", "after_train_epoch")
_ITER_POINTS = ("before_train_iter", "after_train_iter")
_EACH_EPOCH = triggers.EveryEpoch()
_EACH_STEP = triggers.SeveralIteration(1)


class Agenda:
    """Answers what is due, and when. It acts on nothing.

    Attributes:
        listens_to_epochs: Whether loops end with each epoch, and metrics run over epochs.
    """

    def __init__(
        self, config: Config, stages: Sequence[Stage], hooks: HookList, stop_when: Trigger | None
    ) -> None:
        _check_stages(stages)
        self._config = config
        self._stages = stages
        self._hooks = hooks
        self._score_name: str | None = None
        limits: list[tuple[Stop, Callable[[Any], Trigger], float | None]] = [
            (Stop.MAX_STEPS, triggers.MaxIteration, config.max_steps),
            (Stop.MAX_EPOCHS, triggers.MaxEpoch, config.max_epochs),
            (Stop.MAX_SCORE, triggers.MaxScore, config.max_score),
            (Stop.MIN_LOSS, triggers.MinLoss, config.min_loss),
        ]
        self.ends = {stop: make(limit) for stop, make, limit in limits if limit is not None}
        if stop_when is not None:
            self.ends[Stop.TRIGGER] = triggers.require_trigger("stop_when", stop_when)
        self._eval_every = config.eval_every
        self.listens_to_epochs = self._wants_running_metrics = False
        self.breather = Breather()

    def check(self, runner: Runner) -> None:
        """Refuses what cannot work with this runner, and takes note of what listens to epochs."""
        if not self._schedules_evaluation() and self._users(triggers.MaxScore):
            self._eval_every = _EACH_EPOCH  # Otherwise there would never be a score.
        if self._config.goal and runner.has_validation and not self._schedules_evaluation():
            if not runner.has_epochs:
                raise UsageError(
                    "keep_best and patience act on evaluations, and the training data has no "
                    "epochs to evaluate after. Give eval_every, such as 500steps or 5m."
                )
            self._eval_every = _EACH_EPOCH
        if not runner.has_validation and (
            self._schedules_evaluation() or self._config.score_metric
        ):
            asker = (self._users(triggers.MaxScore) or ["eval_every or score_metric"])[0]
            raise UsageError(f"{asker} needs validation data, and none was given.")
        listeners = self._users(triggers.EveryEpoch)
        self._wants_running_metrics = any(hook.wants_running_metrics for hook in self._hooks)
        listeners += [f"hook {hook.name!r}" for hook in self._hooks.at(*_EPOCH_POINTS)]
        counters = self._users(triggers.MaxEpoch)
        counters += ["a stage's length" for stage in self._stages if stage.epochs]
        if (listeners or counters) and not runner.has_epochs:
            raise UsageError(
                f"{(counters + listeners)[0]} counts epochs, but the training data is endless. "
                "Give steps_per_epoch, or count steps."
            )
        self.listens_to_epochs = bool(listeners) or (
            self._wants_running_metrics and runner.has_epochs
        )
        for hook in self._hooks.at("before_train_iter"):
            for part in triggers.leaves(hook.trigger or _EACH_STEP):
                if isinstance(part, triggers.EverySeconds | triggers.MinLoss):
                    raise UsageError(
                        f"Hook {hook.name!r} has a before_ iter point, but {part} is only known "
                        "after a step. Use after_train_iter, or a trigger on steps or epochs."
                    )

    @property
    def needs_a_score(self) -> bool:
        return bool(self._config.score_metric or self._users(triggers.MaxScore))

    def choose_score(self, names: Iterable[str]) -> None:
        """Settles which of the validation metrics `names` is the score."""
        names, asked = list(names), self._config.score_metric
        if asked:
            wanted = "val_" + asked.lower().removeprefix("val_")
            found = [name for name in names if name.lower() == wanted]
        else:
            found = [name for name in names if not name.endswith("_loss")]
        if not found and (asked or self._users(triggers.MaxScore)):
            got = shown(asked) if asked else "none, and no metric but the loss is compiled"
            raise UsageError(f"score_metric: expected one of {names}, got {got}.")
        self._score_name = found[0] if found else None

    def score(self, metrics: Mapping[str, float]) -> float | None:
        if self._score_name is None:  # This job has not rehearsed.
            self.choose_score(metrics)
        return metrics.get(self._score_name) if self._score_name else None

    def end_reached(
        self, before: Progress, after: Progress, *, score_is_stale: bool = False
    ) -> Stop | None:
        """The first end that fires. One that reads the score waits for a due evaluation."""
        if score_is_stale:
            after = dataclasses.replace(after, score=None)
        return next((stop for stop, end in self.ends.items() if end.fires(before, after)), None)

    def evaluation_due(self, stage: Stage, before: Progress, after: Progress) -> bool:
        return self.breather.is_due(
            "eval_every", stage.eval_every or self._eval_every, before, after
        )

    def save_due(self, before: Progress, after: Progress) -> bool:
        return self.breather.is_due(
            "checkpoint_every", self._config.checkpoint_every, before, after
        )

    def resets_metrics_at(self, step: int) -> bool:
        """Whether a loop that begins at `step` starts the training metrics afresh."""
        return not (self.listens_to_epochs or (self._wants_running_metrics and step))

    @property
    def watches_val_batches(self) -> bool:
        return bool(self._hooks.at("before_val_iter", "after_val_iter"))

    def next_cut(
        self, now: Progress, stage: Stage, stage_ends: Iterable[Trigger | None]
    ) -> tuple[int, str] | None:
        """How many steps may run before something is due, and what that is."""
        named = [
            *((stop.reason, end) for stop, end in self.ends.items()),
            *(("stage", end) for end in stage_ends),
            ("eval", stage.eval_every or self._eval_every),
            ("checkpoint", self._config.checkpoint_every),
            ("epoch", _EACH_EPOCH if self.listens_to_epochs else None),
        ]
        cuts = [(trigger.next_step(now), name) for name, trigger in named if trigger]
        for hook in self.hooks_that_force_single_steps():
            cuts.append((now.step + 1, f"hook:{hook.name}"))
        early = self._hooks.at("before_train_iter")
        for hook in self._hooks:
            if hook.trigger and (step := hook.trigger.next_step(now)) is not None:
                # To come before a step, a hook needs that step to be a loop of its own.
                cuts.append((step - (hook in early), f"hook:{hook.name}"))
        known = [(max(1, step - now.step), name) for step, name in cuts if step is not None]
        return min(known, key=lambda cut: cut[0], default=None)

    def hooks_before_step(self, now: Progress) -> list[Hook]:
        after = dataclasses.replace(now, step=now.step + 1)
        return _due(self._hooks.at("before_train_iter"), now, after)

    def hooks_after_step(self, before: Progress, after: Progress) -> list[Hook]:
        return _due(self._hooks.at("after_train_iter"), before, after)

    def hooks_that_force_single_steps(self) -> list[Hook]:
        return [hook for hook in self._hooks.at(*_ITER_POINTS) if hook.trigger is None]

    def needs_exact_epoch_end(self, now: Progress) -> bool:
        """Whether it matters now if a first pass of unknown length has only just ended."""
        counted = self._users(triggers.MaxEpoch) or any(stage.epochs for stage in self._stages)
        watched = self.listens_to_epochs or self._hooks.at(*_ITER_POINTS)
        return bool(counted or watched or self.end_reached(now, now))

    def _schedules_evaluation(self) -> bool:
        return bool(self._eval_every or any(stage.eval_every for stage in self._stages))

    def _users(self, kind: type[Trigger]) -> list[str]:
        """The names of the settings that use a trigger of this kind."""
        return [
            name
            for name, trigger in self._named_triggers()
            if trigger and any(isinstance(part, kind) for part in triggers.leaves(trigger))
        ]

    def _named_triggers(self) -> Iterator[tuple[str, Trigger | None]]:
        for stop, end in self.ends.items():
            yield "stop_when" if stop is Stop.TRIGGER else stop.reason, end
        default = self._config.eval_every is None
        yield (
            "The score's evaluation (set eval_every)" if default else "eval_every",
            self._eval_every,
        )
        yield "checkpoint_every", self._config.checkpoint_every
        yield from (("a stage's eval_every", stage.eval_every) for stage in self._stages)
        yield from ((f"hook {hook.name!r}", hook.trigger) for hook in self._hooks)


def _due(hooks: Iterable[Hook], before: Progress, after: Progress) -> list[Hook]:
    return [hook for hook in hooks if hook.trigger is None or hook.trigger.fires(before, after)]


def _check_stages(stages: Sequence[Stage]) -> None:
    for stage in stages:
        if not isinstance(stage, Stage):
            raise UsageError(f"stages: expected instances of budget.Stage, got {shown(stage)}.")
    if not all(stage.has_length for stage in stages[:-1]):
        raise UsageError("stages: each stage but the last needs epochs, steps or a share.")
    if (total := sum(stage.share or 0 for stage in stages)) > 1 + 1e-9:
        raise UsageError(f"stages: expected shares that add up to 1 at most, got {total:g}.")
