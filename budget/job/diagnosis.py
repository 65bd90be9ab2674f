"""Finds what has made a run diverge: a batch, one update, the rate, or nothing at all."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Callable, Generator
from typing import TypeVar

from budget.errors import UsageError
from budget.health import STEPS_THAT_STAY_UP
from budget.job.detour import Detour
from budget.job.parts import Parts
from budget.job.planner import Plan
from budget.pace import Pace
from budget.runner import Loop
from budget.store.checkpoints import Checkpoint

_Found = TypeVar("_Found")
_Finding = Generator[Plan, Loop, _Found]
# The mean loss of each stretch of steps, by its first.
_Losses = dict[int, float]

# The update that has spoilt the weights may lie up to this many steps before the loss shows it.
MOST_DELAY = 32
# Losses are compared as means over this many steps.
_SPAN = 10
# It shows a batch's loss and hardly moves the weights. Some optimizers divide by their rate.
_STILL = Pace(peak=1e-9)
_NOT_BACK = (
    "rewind: after going back to step {:,}, a step that was sound is not. Expected all that "
    "training changes to be in `state`, and the loop to read its arrays from there at each step."
)


@dataclasses.dataclass(frozen=True)
class Fault:
    """With its cure. The summary's `rewinds` has these fields."""

    cause: str
    step: int
    skipped: int = 0
    halved: bool = False

    @property
    def is_one_batch(self) -> bool:
        return self.cause == "non_finite" and bool(self.skipped)


class Diagnosis:
    """Replays the steps since the last good loop: first in stretches, and then one by one.

    Args:
        last: The step by which the trouble has shown.

    Attributes:
        latest: The newest checkpoint from before the trouble showed.
        sound: The newest that a loop with a usual loss has followed.
    """

    def __init__(self, job: Parts, detour: Detour, last: int, *, is_finite: bool) -> None:
        self._job, self._detour, self._is_finite = job, detour, is_finite
        self._health = health = job.state.health
        self.sound = job.checkpointer.newest_up_to(health.good_step - 1)
        self.latest = job.checkpointer.newest_up_to(health.good_step)
        self._near = self.sound  # From before the trouble, and as near to it as is known.
        # The lower bar follows the loops, so a batch that is not finite must not be found by it.
        self._bar = health.bar if is_finite else health.highest_bar
        self._last = self._found_at = last
        self._is_own_loop = not job.calls.has("train")
        self._can_halve = job.workers.all("whether the rate can be halved", job.runner.scales_rate)
        self._blames_the_rate = self._can_halve and bool(job.state.position.rewinds)

    def find(self) -> _Finding[Fault | None]:
        """None if the loss has risen for a reason that no rewind would cure."""
        health = self._health
        if self._is_own_loop:
            yield from self._require_the_way_back()
        if not self._is_finite and (step := (yield from self.find_a_bad_batch())) is not None:
            return Fault("non_finite", step, skipped=1)
        losses = yield from self._replay(health.good_from if self._is_finite else health.good_step)
        if (step := self._onset(losses)) is None:
            # As after a fault of the hardware, or with data that does not come again in its order.
            fault = Fault("non_finite", health.good_step, halved=self._blames_the_rate)
            return None if self._is_finite else fault
        if math.isnan(losses[step]):
            halved = self._blames_the_rate and not (yield from self._is_bad_alone(step))
            return Fault("non_finite", step, skipped=int(not halved), halved=halved)
        if self._is_finite and not self._is_sudden(step, losses):
            return None
        return (yield from self._cure_a_blow_up(step))

    def before(self, fault: Fault) -> Checkpoint:
        """The checkpoint to go back to."""
        is_early_enough = fault.is_one_batch and self.latest.state["step"] <= fault.step
        return self.latest if is_early_enough else self.sound

    def _require_the_way_back(self) -> _Finding[None]:
        """A loop of the user's own may train on what no checkpoint holds."""
        self._detour.go_to(self.sound)
        step = self._detour.step
        if step < self._health.good_step and math.isnan((yield from self._train_to(step + 1))):
            raise UsageError(_NOT_BACK.format(step))

    def find_a_bad_batch(self) -> _Finding[int | None]:
        """One that is not finite on sound weights that stand still."""
        first, last = max(self._health.good_step, self.latest.state["step"]), self._last
        for size in sorted({math.ceil(math.sqrt(last - first)), 1}, reverse=True):
            self._detour.go_to(self.latest)
            if self._is_own_loop:  # Its steps draw from the generators that shuffle its data.
                yield from self._train_to(first, _STILL)
            self._detour.skip_to(first)
            losses = yield from self._scan(last, size, _STILL)
            loss = losses.pop(first := max(losses, default=first), 0.0)
            if not math.isnan(loss) or max(losses.values(), default=0.0) > self._bar:
                return None  # A batch with a vast loss may spoil even weights that stand still.
            last = first + size
        # If trouble has come before, the latest weights may fail on any batch.
        if self._blames_the_rate and not math.isnan((yield from self._try_alone(first))):
            return None
        return first

    def _replay(self, first: int) -> _Finding[_Losses]:
        """The single steps around the onset. A long loop's mean may hide one in its last steps."""
        detour, first = self._detour, max(first, self.sound.state["step"])
        size = math.ceil(math.sqrt(self._last - first))
        detour.go_to(self.sound)
        yield from self._train_to(first)
        if (stretch := self._onset((yield from self._scan(self._last, size)))) is None:
            return {}
        self._last = detour.step
        detour.go_to(self.sound)
        yield from self._train_to(stretch - size - MOST_DELAY)
        self._near = detour.mark("near")
        yield from self._train_to(stretch - size - 2 * _SPAN)
        return (yield from self._scan(min(self._last, stretch + size + _SPAN), 1))

    def _is_sudden(self, step: int, losses: _Losses) -> bool:
        """A healthy loss may climb far, as a GAN's does, but not within a few steps."""
        health = self._health
        before = [x for at, x in losses.items() if step - 2 * _SPAN <= at < step - _SPAN / 2]
        after = [x for at, x in losses.items() if step <= at < step + _SPAN]
        rise = statistics.fmean(after) - statistics.fmean(before or [health.usual])
        is_far = not all(loss <= health.highest_bar for loss in after)
        return is_far or rise > 2 * (self._bar - health.usual)

    def _cure_a_blow_up(self, step: int) -> _Finding[Fault | None]:
        def is_sound_again(count: int) -> _Finding[bool]:
            return not (yield from self._is_bad_alone(step + count, _SPAN))

        def is_cured_from(count: int) -> _Finding[bool]:
            self._detour.go_to(self._near)
            yield from self._train_to(step - count)
            self._detour.skip_to(step)
            losses = yield from self._scan(step + 3 * _SPAN, _SPAN)
            return all(loss <= self._bar for loss in losses.values())

        if (yield from self._is_bad_alone(step)):
            later = self._found_at - 1 - step
            count = (yield from _least(is_sound_again, later)) if later else 1
            # If sound weights do badly on all that follows, it is the task that has changed.
            if self._is_finite and (count is None or (yield from self._gets_over(step + count))):
                return None
            return Fault("blow_up", step, count or self._last - step)
        reach = 0 if self._blames_the_rate else min(MOST_DELAY, step - self._near.state["step"])
        if count := (yield from _least(is_cured_from, reach)):
            return Fault("blow_up", step - count, skipped=1)
        return Fault("blow_up", step, skipped=int(not self._can_halve), halved=self._can_halve)

    def _is_bad_alone(self, step: int, count: int = 1) -> _Finding[bool]:
        return not (yield from self._try_alone(step, count)) <= self._bar

    def _try_alone(self, step: int, count: int = 1) -> _Finding[float]:
        """The first bad loss of so many batches on weights from before the trouble, or the last."""
        detour, now = self._detour, self._job.state.position.progress
        detour.go_to(self._near)
        if self._is_own_loop:  # Or the epoch would be shuffled otherwise.
            yield from self._train_to(min(step, now.step_at(now.epochs_at(step)) or 0), _STILL)
        detour.skip_to(step)
        loss = -math.inf
        for last in range(step + 1, min(step + count, self._found_at) + 1):
            if not (loss := (yield from self._train_to(last, _STILL))) <= self._bar:
                break
        return loss

    def _gets_over(self, step: int) -> _Finding[bool]:
        """Whether the batches up to `step` were only hard, and have done the model no harm."""
        if (last := min(step + STEPS_THAT_STAY_UP, self._found_at)) < step + _SPAN:
            return False
        self._detour.go_to(self._near)
        yield from self._train_to(last - _SPAN)
        return (yield from self._train_to(last)) <= self._bar

    def _scan(self, last: int, size: int, pace: Pace | None = None) -> _Finding[_Losses]:
        """It ends early once the loss is not finite, or has stayed up."""
        losses: _Losses = {}
        while (first := self._detour.step) < last:
            losses[first] = yield from self._train_to(min(first + size, last), pace)
            onset = None if pace else self._onset(losses)
            has_stayed_up = onset is not None and first >= onset + max(size, STEPS_THAT_STAY_UP)
            if has_stayed_up or math.isnan(losses[first]) or self._detour.step == first:
                break
        return losses

    def _onset(self, losses: _Losses) -> int | None:
        """Where the loss went over the bar for good. None if it has come down again."""
        onset = None
        for step, loss in losses.items():
            onset = None if loss <= self._bar else step if onset is None else onset
        return onset

    def _train_to(self, step: int, pace: Pace | None = None) -> _Finding[float]:
        return self._detour.train_to(step, (lambda _: pace) if pace else self._job.state.pace_at)


def _least(holds: Callable[[int], _Finding[bool]], most: int) -> _Finding[int | None]:
    """The least number from 1 to `most` from which on something holds. Small ones come cheap."""
    low, high = 0, 1
    while low < most and not (yield from holds(high)):
        low, high = high, min(most, 2 * high)
    while low < most and high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if (yield from holds(middle)) else (middle, high)
    return high if low < most else None
