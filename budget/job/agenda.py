"""All the triggers of a run in one place: what is due, what ends it, and where loops are cut."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from budget import triggers
from budget.errors import UsageError, shown
from budget.health import LAST_STEPS
from budget.hooks import Hook, HookList
from budget.job.state import RunState
from budget.log import logger
from budget.progress import Progress
from budget.runner import Runner
from budget.stages import Stage
from budget.stops import Stop
from budget.timing.durations import format_secs
from budget.triggers import Trigger

_EPOCH_POINTS = ("before_train_epoch", "after_train_epoch")
_ITER_POINTS = ("before_train_iter", "after_train_iter")
_EACH_EPOCH = triggers.EveryEpoch()
_EACH_STEP = triggers.SeveralIteration(1)
# After work that the clock made due, training gets this many times as long before the next.
_REST = 1.25


class Agenda:
    """Answers what is due, and when. It acts on nothing.

    Attributes:
        listens_to_epochs: Whether loops end with each epoch, and metrics run over epochs.
    """

    def __init__(self, state: RunState, hooks: HookList, stop_when: Trigger | None) -> None:
        _check_stages(state.stages)
        self._state = state
        self._config = config = state.config
        self._stages = state.stages
        self._hooks = hooks
        self._score_name: str | None = None
        limits: list[tuple[Stop, Callable[[Any], Trigger], float | None]] = [
            (Stop.MAX_STEPS, triggers.MaxIteration, config.max_steps),
            (Stop.MAX_EPOCHS, triggers.MaxEpoch, config.max_epochs),
            (Stop.MAX_SCORE, triggers.MaxScore, config.max_score),
            (Stop.MIN_LOSS, triggers.MinLoss, config.min_loss),
        ]
        self._ends = {stop: make(limit) for stop, make, limit in limits if limit is not None}
        if stop_when is not None:
            self._ends[Stop.TRIGGER] = triggers.require_trigger("stop_when", stop_when)
        self._eval_every = config.eval_every
        self.listens_to_epochs = self._wants_running_metrics = False
        self._put_off: set[str] = set()
        self._warned: set[str] = set()
        self._paused_at: float | None = None
        self._pause_secs = self._rest_until = 0.0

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

    def end_reached(self, before: Progress) -> Stop | None:
        """The end, if any, to which the loop since `before` has brought the run."""
        now, stage, config = self._state.position, self._state.stage, self._config
        # An end that reads the score waits for a due evaluation.
        after = dataclasses.replace(now.progress, score=None if now.evaluation_due else now.score)
        if limit := self._limit_reached(before, after):
            return limit
        if (
            now.goal == str(config.goal)
            and 0 < (config.patience or 0) <= now.evaluations_since_best
        ):
            return Stop.PATIENCE
        if self._schedule_end and self._schedule_end.fires(before, after):
            return Stop.SHARES_SPENT
        if now.stage + 1 < len(self._stages) or not self.stage_is_over:
            return None
        if stage.share:
            return Stop.SHARES_SPENT
        return Stop.MAX_STEPS if stage.steps else Stop.MAX_EPOCHS

    def end_at(self, step: int, stop: Stop) -> None:
        """For this job alone."""
        self._ends = {stop: triggers.MaxIteration(max(1, step))} | {
            other: end for other, end in self._ends.items() if other is not stop
        }

    def _limit_reached(self, before: Progress, after: Progress) -> Stop | None:
        return next((stop for stop, end in self._ends.items() if end.fires(before, after)), None)

    @property
    def has_an_end(self) -> bool:
        """Whether the run has an end beside this job's time limit."""
        state, last = self._state, self._stages[-1]
        shares_left = last.share and not state.budget_is_spent
        counted = state.position.stage + 1 < len(self._stages) or last.steps or last.epochs
        limited = self._ends or self._config.total_time_budget or self._config.patience
        return bool(limited or counted or shares_left) and not self.schedule_is_spent

    @property
    def schedule_is_spent(self) -> bool:
        state = self._state
        return state.is_paced and not state.horizon.total_secs and state.budget_is_spent

    @property
    def _schedule_end(self) -> Trigger | None:
        """A later job outlasts a schedule whose budget was the first job's limit."""
        state = self._state
        applies = state.is_paced and state.is_resumed and not state.horizon.total_secs
        secs = state.horizon.secs_at(1.0) if applies else None
        return None if secs is None else triggers.AfterSeconds(secs)

    @property
    def stage_is_over(self) -> bool:
        end, now = self._stage_end, self._state.position.progress
        return end is not None and end.fires(now, now)

    @property
    def _stage_end(self) -> Trigger | None:
        stage, now = self._state.stage, self._state.position
        if stage.steps:
            return triggers.MaxIteration(now.stage_start_step + stage.steps)
        if stage.epochs:
            return triggers.MaxEpoch(now.stage_start_epoch + stage.epochs)
        if not stage.share:
            return None
        share = now.stage_start_share + stage.share
        secs, last_step = self._state.horizon.secs_at(share), self._state.last_step()
        ends: list[Trigger] = [] if secs is None else [triggers.AfterSeconds(secs)]
        ends += [triggers.MaxIteration(round(share * last_step))] if last_step else []
        return triggers.Or(*ends) if ends else None

    def evaluation_due(self, before: Progress) -> bool:
        return self._is_due("eval_every", self._state.stage.eval_every or self._eval_every, before)

    def save_due(self, before: Progress) -> bool:
        return self._is_due("checkpoint_every", self._config.checkpoint_every, before)

    def _is_due(self, option: str, trigger: Trigger | None, before: Progress) -> bool:
        """What only the clock has made due is put off, until training has had its turn.

        The times in a `Progress` are agreed ones, so every worker decides alike.
        """
        after = self._state.position.progress
        if trigger and trigger.fires(before, after):
            if trigger.fires(before, dataclasses.replace(after, secs=before.secs)):
                self._put_off.discard(option)
                return True
            self._put_off.add(option)
        if not (trigger and option in self._put_off):
            return False
        if self._state.position.pending_steps:
            return False
        if after.secs >= self._rest_until:
            self._put_off.discard(option)
            self._paused_at = after.secs
            return True
        if option not in self._warned:
            self._warned.add(option)
            logger.warning(
                "%s falls due again too soon after a pause of %s. It is put off, so that training "
                "gets at least half of the time. Choose a longer interval.",
                option,
                format_secs(self._pause_secs),
            )
        return False

    def training_goes_on(self, secs: float) -> None:
        """Says at what time of the run the next loop begins."""
        if self._paused_at is not None:
            self._pause_secs, self._paused_at = secs - self._paused_at, None
            self._rest_until = secs + _REST * self._pause_secs

    @property
    def resets_metrics(self) -> bool:
        """Whether the next loop starts the training metrics afresh."""
        runs_on = self._wants_running_metrics and self._state.position.step
        return not (self.listens_to_epochs or runs_on)

    @property
    def watches_val_batches(self) -> bool:
        return bool(self._hooks.at("before_val_iter", "after_val_iter"))

    def next_cut(self) -> tuple[int, str] | None:
        """How many steps may run before something is due, and what that is."""
        if self._state.health.is_in_doubt:
            return 1, "non_finite"
        now = self._state.position.progress
        named = [
            *((stop.reason, end) for stop, end in self._ends.items()),
            ("stage", self._stage_end),
            ("stage", self._schedule_end),
            ("eval", self._state.stage.eval_every or self._eval_every),
            ("checkpoint", self._config.checkpoint_every),
            ("epoch", _EACH_EPOCH if self.listens_to_epochs else None),
        ]
        cuts = [(trigger.next_step(now), name) for name, trigger in named if trigger]
        cuts += self._cuts_for_the_rate_and_rewinds()
        for hook in self.hooks_that_force_single_steps():
            cuts.append((now.step + 1, f"hook:{hook.name}"))
        early = self._hooks.at("before_train_iter")
        for hook in self._hooks:
            if hook.trigger and (step := hook.trigger.next_step(now)) is not None:
                # To come before a step, a hook needs that step to be a loop of its own.
                cuts.append((step - (hook in early), f"hook:{hook.name}"))
        known = [(max(1, step - now.step), name) for step, name in cuts if step is not None]
        return min(known, key=lambda cut: cut[0], default=None)

    def _cuts_for_the_rate_and_rewinds(self) -> Iterator[tuple[int, str]]:
        state, step = self._state, self._state.position.step
        if self._config.annealer and state.position.step_secs is None:
            yield step + 1, "anneal"  # The rate cannot follow the clock until a step is timed.
        if (ahead := state.steps_before_a_skip(step)) < math.inf:
            yield step + int(ahead), "rewind"
        if self._config.rewind:
            # A blow-up shows only between loops: so the first double, and the last is short.
            yield step + state.health.steps, "rewind"
            if (last := state.last_step(stages=1)) and step < last - LAST_STEPS:
                yield last - LAST_STEPS, "rewind"

    def hooks_before_step(self) -> list[Hook]:
        now = self._state.position.progress
        after = dataclasses.replace(now, step=now.step + 1)
        return _due(self._hooks.at("before_train_iter"), now, after)

    def hooks_after_step(self, before: Progress) -> list[Hook]:
        return _due(self._hooks.at("after_train_iter"), before, self._state.position.progress)

    def hooks_that_force_single_steps(self) -> list[Hook]:
        return [hook for hook in self._hooks.at(*_ITER_POINTS) if hook.trigger is None]

    def needs_exact_epoch_end(self, now: Progress) -> bool:
        """Whether it matters now if a first pass of unknown length has only just ended."""
        return bool(self.minds_epochs or self._limit_reached(now, now))

    @property
    def minds_epochs(self) -> bool:
        counted = self._users(triggers.MaxEpoch) or any(stage.epochs for stage in self._stages)
        return bool(counted or self.listens_to_epochs or self._hooks.at(*_ITER_POINTS))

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
        for stop, end in self._ends.items():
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
