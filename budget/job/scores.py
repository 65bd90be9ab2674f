"""What becomes of metrics: a hook's own, the best evaluation, and the run's patience."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from budget.errors import UsageError, shown, suggestion
from budget.job.changes import Changes
from budget.job.course import Course
from budget.job.device import Device
from budget.job.journal import Journal
from budget.job.publisher import Publisher
from budget.log import logger
from budget.options.config import Config
from budget.options.values import Goal
from budget.store.exports import Best
from budget.text import format_metrics


class Scores:
    """Judges each evaluation once. All workers call its methods at the same points."""

    def __init__(
        self,
        config: Config,
        course: Course,
        changes: Changes,
        publisher: Publisher,
        journal: Journal,
        device: Device,
    ) -> None:
        self._course = course
        self._changes = changes
        self._publisher = publisher
        self._journal = journal
        self._device = device
        self._keeps_best = config.keep_best is not None
        self._goal = config.goal
        self._metrics: dict[str, float] | None = None  # Of an evaluation at this step.
        self._is_judged = False
        self._won: Best | None = None

    def check(self, names: Sequence[str]) -> None:
        """Looks for the goal's metric among `names`, before the first step."""
        goal, option = self._goal, "keep_best" if self._keeps_best else "patience"
        if goal is None or goal.find(names):
            return
        known = f"one of {list(names)}" if names else "a metric of the validation data"
        fault = f"{option}: expected {known}, got {shown(goal.metric)}."
        fault += suggestion(goal.metric, names) if names else " No validation data was given."
        if not self._course.hooks:
            raise UsageError(fault)
        logger.warning("%s Nothing is the best until a hook or a callback logs that metric.", fault)

    def add_evaluation(self, metrics: dict[str, float], *, is_scheduled: bool) -> None:
        """Judges it at once if it can, before any hook changes the weights that it scored."""
        self._changes.take_stock()  # This pass may be the first to show other validation data.
        self._metrics, self._is_judged = {}, False
        self._extend_evaluation(metrics)
        self._judge(is_scheduled)

    def settle(self, *, is_scheduled: bool) -> None:
        """Records what hooks have logged at this step. A `val_` metric makes it an evaluation."""
        course = self._course
        of_training, of_evaluation = course.take_logged()
        if of_training:
            course.move(own_metrics={**course.position.own_metrics, **of_training})
            self._journal.extend_loop(of_training)
        if of_evaluation:
            self._extend_evaluation(of_evaluation)
        if of_evaluation and self._won:
            metrics = {**self._won.metrics, **of_evaluation}
            self._publisher.amend_best(dataclasses.replace(self._won, metrics=metrics))
        self._judge(is_scheduled, of_training)
        self._metrics, self._is_judged, self._won = None, False, None

    def _extend_evaluation(self, metrics: dict[str, float]) -> None:
        if self._metrics is None:  # Hooks may log after the evaluation of this step was settled.
            self._metrics = dict(self._journal.evaluated_now)
        self._metrics = {**self._metrics, **metrics}
        self._course.move(val_metrics=self._metrics)
        self._journal.add_evaluation(self._metrics, metrics)

    def _judge(self, is_scheduled: bool, of_training: dict[str, float] | None = None) -> None:
        if self._goal is None or self._is_judged:
            return
        metrics = {**(of_training or {}), **(self._metrics or {})}
        own = None if self._metrics is None else self._goal.badness(metrics)
        badness = self._device.agree(loss=math.inf if own is None else own).loss
        if badness == math.inf:
            return
        self._is_judged = True
        if is_scheduled:
            self._count(badness)
        if self._keeps_best:
            self._keep_if_best(badness, metrics)

    def _count(self, badness: float) -> None:
        """Closing evaluations are left out, or patience would depend on where jobs end."""
        assert self._goal
        course, now = self._course, self._course.position
        goal, era = str(self._goal), now.era_of(self._goal.metric)
        if (now.goal, now.goal_era) != (goal, era) or badness < now.least_badness:
            course.move(goal=goal, goal_era=era, least_badness=badness, evaluations_since_best=0)
        else:
            course.move(evaluations_since_best=now.evaluations_since_best + 1)

    def _keep_if_best(self, badness: float, metrics: dict[str, float]) -> None:
        assert self._goal
        best, step = self._journal.best, self._course.position.step
        era = self._course.position.era_of(self._goal.metric)
        to_beat = self._goal.badness(best.metrics) if best and best.era == era else None
        is_best = self._device.runner.is_chief and badness < (
            Goal.WORST if to_beat is None else to_beat
        )
        if self._device.agree(changed=is_best).changed:
            serial = best.serial + 1 if best else 1
            won = Best(serial=serial, era=era, step=step, metrics=dict(metrics))
            try:
                self._won = self._publisher.export_best(won, beats_the_last=to_beat is not None)
            except UsageError as error:
                return self._course.inbox.fail(error)  # Once the job has saved.
            logger.info("Step %d is the best so far: %s", step, format_metrics(metrics))
