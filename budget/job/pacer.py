"""Sizes each loop, runs it against the clock, and makes its record."""

from __future__ import annotations

import dataclasses
import math

from budget import stops
from budget.control.inbox import Inbox
from budget.job.device import Device
from budget.job.position import Position
from budget.options.config import Config
from budget.records import LoopRecord
from budget.runner import Loop
from budget.stops import Stop
from budget.store.mailbox import Action
from budget.timing.deadline import Deadline
from budget.timing.estimator import BestStepTime, IterationCountEstimator
from budget.timing.ledger import Ledger

# Until it is timed, a step may take this much longer than in the last job or stage.
_NEW_JOB_CAUTION = 3.0


@dataclasses.dataclass(frozen=True)
class Plan:
    """What comes next, as all workers have agreed: a stop, a save, an order or a loop."""

    steps: int
    cut_by: str
    save: bool
    save_behind: bool
    order: Action | None
    order_secs: float
    end: Stop | None
    stop: Stop | None
    secs: float


class Pacer:
    """Keeps the step time, and makes the training calls.

    Attributes:
        compile_secs: The longest that compiling has taken in this job.
    """

    def __init__(
        self, config: Config, device: Device, inbox: Inbox, deadline: Deadline, ledger: Ledger
    ) -> None:
        self._config = config
        self._device = device
        self._inbox = inbox
        self._deadline = deadline
        self._ledger = ledger
        self._estimator, self._best = IterationCountEstimator(), BestStepTime()
        self._last_step_secs = 0.0
        self.compile_secs = 0.0

    def recall(self, step_secs: float) -> None:
        """Takes on the step time of an earlier job, until this one has timed a loop."""
        self._last_step_secs = step_secs

    def compare_with(self, step_secs: float) -> None:
        """Has the reserve follow this machine's speed from that of the job that has rehearsed."""
        self._best.secs = step_secs

    def forget_step_time(self) -> None:
        self._estimator, self._best = IterationCountEstimator(), BestStepTime()

    @property
    def lasting_step_secs(self) -> float:
        """The best that has held for several loops, or 0 while none has."""
        return self._best.secs if self._best.secs < math.inf else 0.0

    @property
    def usual_step_secs(self) -> float:
        return self._estimator.mean_step_secs or self._last_step_secs

    @property
    def feared_step_secs(self) -> float:
        """The estimator waits for a second slow loop before it believes one. A deadline cannot."""
        return max(self._estimator.mean_step_secs or 0.0, self._last_step_secs)

    def plan(self, cut: tuple[int, str] | None, end: Stop | None, *, is_stuck: bool) -> Plan:
        """The least of the target's steps, the steps to the next `cut`, and the steps that fit.

        Args:
            is_stuck: Whether there is no time for something that must come before the next step.
        """
        deadline, step_secs = self._deadline, self.feared_step_secs
        fit = max(1, deadline.steps_that_fit(step_secs, deadline.cutoff()))
        if self._estimator.mean_step_secs is None and self._device.runner.can_interrupt:
            fit = math.inf
        sizes = [(self._wanted_steps(), ""), *([cut] if cut else []), (fit, "deadline")]
        steps, cut_by = min(sizes, key=lambda size: size[0])

        asked = self._inbox.requests(step_secs)
        agreed = self._device.agree(
            fewest_steps=steps,
            elapsed_secs=self._ledger.elapsed_secs,
            reserve_secs=deadline.reserve_secs,
            save=asked.save,
            save_behind=asked.save_behind,
            order=asked.order.action if asked.order else None,
            order_secs=asked.order.secs if asked.order else math.inf,
            end=end or asked.end,
            stop=asked.stop or (deadline.stop if is_stuck else None),
        )
        deadline.reserve.of_peers = agreed.reserve_secs if agreed.has_peers else 0.0
        # An extension may still avert the time limit.
        is_open = agreed.order is Action.EXTEND and agreed.stop and agreed.stop.is_time_limit
        return Plan(
            steps=int(agreed.fewest_steps),
            cut_by=cut_by if agreed.fewest_steps == steps else "worker",
            save=agreed.save or agreed.save_behind,
            save_behind=not agreed.save,
            order=agreed.order,
            order_secs=agreed.order_secs,
            end=agreed.end,
            stop=stops.first(agreed.end, None if is_open else agreed.stop),
            secs=agreed.elapsed_secs,
        )

    def run(self, plan: Plan) -> tuple[Loop, float]:
        """Makes one host call, and returns what it did and how long it took."""
        step_secs = self._estimator.mean_step_secs or 0.0
        loop, secs = self._device.train(plan.steps, step_secs, self._deadline.cutoff())
        if loop.compiled:
            compile_secs = max(0.0, secs - loop.steps * step_secs)
            self._ledger.move(compile_secs, "train", "compile")
            self.compile_secs = max(self.compile_secs, compile_secs)
            if loop.steps and not step_secs:  # All of it may have been the steps' own time.
                known = _NEW_JOB_CAUTION * self._last_step_secs or math.inf
                self._last_step_secs = min(secs / loop.steps, known)
        elif loop.steps:
            self._estimator.update(secs, loop.steps)
            self._best.update(secs, loop.steps)
            if self._best.secs < math.inf:
                self._deadline.reserve.note_slowdown(self.usual_step_secs / self._best.secs)
            # A loop that is cut short is mostly the cost of its call.
            if not (plan.cut_by and step_secs):
                self._last_step_secs = secs / loop.steps
        return loop, secs

    def advance(self, before: Position, loop: Loop) -> tuple[Position, bool]:
        """The position after `loop`, and whether its loss was finite, the same on all workers."""
        loss = loop.metrics.get("loss") if loop.steps else before.loss
        losses = [value for name, value in loop.metrics.items() if name.endswith("loss")]
        finite = not loop.steps or all(map(math.isfinite, losses if loss is None else [loss]))
        has_loss = loss is not None and finite
        agreed = self._device.agree(
            elapsed_secs=self._ledger.elapsed_secs,
            loss=loss if has_loss else math.inf,
            diverged=not finite,
        )
        waited = before.input_wait_secs
        if loop.input_wait_secs is not None and not loop.compiled:
            waited = (waited or 0.0) + loop.input_wait_secs
        after = dataclasses.replace(
            before,
            step=before.step + loop.steps,
            secs=agreed.elapsed_secs,
            has_acted=not loop.steps,
            input_wait_secs=waited,
            step_secs=self._estimator.mean_step_secs,
            loss=agreed.loss if has_loss and not agreed.diverged else loss,
            train_metrics=loop.metrics if loop.steps else before.train_metrics,
        ).with_epochs_of(self._device.runner.steps_per_epoch)
        return after, not agreed.diverged

    def record(self, plan: Plan, loop: Loop, secs: float, after: Position) -> LoopRecord:
        config, cut_by = self._config, plan.cut_by
        if loop.steps < plan.steps:
            at_epoch_end = after.step == after.progress.step_at(after.origin_epoch + 1)
            cut_by = "end_of_data" if loop.exhausted else "epoch" if at_epoch_end else "interrupt"
            cut_by = "error" if loop.error else cut_by
        return LoopRecord(
            step=after.step,
            epoch=after.epoch,
            steps=loop.steps,
            loop_secs=secs,
            target_secs=None if config.steps_per_loop else config.target_loop_secs,
            step_secs=secs / loop.steps,
            mean_step_secs=after.step_secs,
            std_step_secs=self._estimator.std_step_secs,
            next_steps=self._wanted_steps(),
            cut_by=cut_by,
            compiled=int(loop.compiled),
            elapsed_secs=after.secs,
            learning_rate=loop.learning_rate,
            input_wait_secs=loop.input_wait_secs,
            mean_loop_secs=self._estimator.mean_loop_secs,
            metrics=loop.metrics,
        )

    def _wanted_steps(self) -> int:
        return self._config.steps_per_loop or self._estimator.get(self._config.target_loop_secs)
