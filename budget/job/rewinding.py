"""`rewind`: finds out what has made a run diverge, and takes the run back to before that."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Generator

from budget.errors import UsageError
from budget.job import restore
from budget.job.detour import CutOffError, Detour, Steps
from budget.job.parts import Parts
from budget.job.planner import Plan
from budget.log import logger
from budget.pace import Pace
from budget.runner import Loop
from budget.stops import Stop
from budget.store.checkpoints import Checkpoint
from budget.timing import ledger

# The update that has spoilt the weights may lie up to this many steps before the loss shows it.
_MOST_DELAY = 32
# Losses are compared as means over this many steps.
_SPAN = 10
_NOT_BACK = (
    "rewind: after going back to step {:,}, a step that was sound is not. Expected all that "
    "training changes to be in the checkpoint, and a loop of your own to read its arrays from the "
    "`state` dictionary at each step."
)


@dataclasses.dataclass(frozen=True)
class _Fault:
    """Attributes as in the summary's `rewinds`."""

    cause: str
    step: int
    skipped: int = 0
    halved: bool = False


def recover(job: Parts, *, is_finite: bool) -> Generator[Plan, Loop, bool]:
    """Returns whether the run has gone back. If not, its loss has only changed its level."""
    health, detour = job.state.health, Detour(job, "lost")
    with detour.taken():
        # A loop with a usual loss has followed this one, so it is known to be sound.
        sound = job.checkpointer.newest_up_to(health.good_step - 1)
        start = sound if is_finite else job.checkpointer.newest_up_to(health.good_step)
        here = detour.mark("here") if is_finite else None
        try:
            fault = yield from _Search(job, detour, is_finite).run(sound, start)
        except CutOffError:
            logger.warning("The run has diverged, and this job must stop before it knows why.")
            _go_back(job, detour, sound)
            raise
        if here and not fault:
            logger.info("The loss has risen, and no batch or update is at fault. Training goes on.")
            health.forget_the_usual(job.state.position.step, is_healthy=True)
            detour.restore(here)
            restore.restore_hooks(job, here)
        else:
            assert fault
            is_at_the_batch = fault.cause == "non_finite" and fault.skipped
            _rewind(job, detour, start if is_at_the_batch else sound, fault)
        detour.seek()
    return fault is not None


def _rewind(job: Parts, detour: Detour, checkpoint: Checkpoint, fault: _Fault) -> None:
    state, back_to, found_at = job.state, checkpoint.state["step"], job.state.position.step
    what = _told(job, fault)
    _go_back(job, detour, checkpoint)
    if not state.rewinds_left:
        last = max(back_to, fault.step - _MOST_DELAY * (fault.cause == "blow_up"))
        state.health.give_up(f"{what}, and the run has used up its --rewind={job.config.rewind}")
        job.agenda.end_at(last, Stop.DIVERGED)
        state.reached(Stop.DIVERGED if last == back_to else None)
        return logger.warning("%s. No rewind is left, so the run ends at step %d.", what, last)
    where = {
        "back_to": back_to,
        "found_at": found_at,
        "elapsed_secs": round(state.position.secs, 3),
    }
    state.rewound({**dataclasses.asdict(fault), **where})
    cures = [f"leaves out {_batches(fault)}"] * bool(fault.skipped) + [
        "halves the rate"
    ] * fault.halved
    logger.warning(
        "%s. Rewind %d of %d goes back to step %s, and %s.",
        what,
        len(state.position.rewinds),
        job.config.rewind,
        f"{back_to:,}",
        " and ".join(cures) or "tries again",
    )
    if not (fault.cause == "non_finite" and fault.skipped):
        state.deviated(
            f"What the rewind at step {fault.step:,} did depends on where loops and saves fell.",
            warn=False,
        )


def _go_back(job: Parts, detour: Detour, checkpoint: Checkpoint) -> None:
    """As a new job would, from that checkpoint. The next save does away with later ones."""
    detour.restore(checkpoint)
    for category, secs in ledger.undone(job.ledger.totals(), checkpoint.state["time_secs"]).items():
        job.ledger.move(secs, category, "lost")
    job.state.went_back(checkpoint.state)
    job.state.epoch_measured(job.runner.steps_per_epoch)
    job.reporter.go_back()
    restore.restore_hooks(job, checkpoint)
    job.checkpointer.saved = None
    job.inbox.save()


def _told(job: Parts, fault: _Fault) -> str:
    now, place = job.state.position.progress, f"step {fault.step:,}"
    if (
        first := now.step_at(epoch := now.epochs_at(fault.step))
    ) is not None and now.steps_per_epoch:
        place += f" (batch {fault.step - first + 1:,} of epoch {epoch + 1:,})"
    what = "The loss blew up" if fault.cause == "blow_up" else "Training stopped being finite"
    return f"{what} at {place}"


def _batches(fault: _Fault) -> str:
    if fault.skipped == 1:
        return f"the batch of step {fault.step:,}"
    return f"the batches of steps {fault.step:,} to {fault.step + fault.skipped - 1:,}"


class _Search:
    """Replays the steps up to the trouble, first in stretches and then one by one."""

    def __init__(self, job: Parts, detour: Detour, is_finite: bool) -> None:
        self._job, self._detour, self._is_finite = job, detour, is_finite
        self._health = health = job.state.health
        # The lower bar follows the loops, so a batch that is not finite must not be found by it.
        self._bar = health.bar if is_finite else health.highest_bar
        self._has_returned = bool(job.state.position.rewinds)

    def run(self, sound: Checkpoint, start: Checkpoint) -> Generator[Plan, Loop, _Fault | None]:
        job, detour, health = self._job, self._detour, self._health
        detour.go_to(sound)
        if detour.step < health.good_step and math.isnan((yield from self._train(1))):
            raise UsageError(_NOT_BACK.format(sound.state["step"]))
        # A long loop's mean may hide a jump in its last steps.
        first = max(start.state["step"], health.good_from if self._is_finite else health.good_step)
        last = min(job.state.position.step, health.blown_up_by if self._is_finite else math.inf)
        size = math.ceil(math.sqrt(last - first))
        stretch = first
        if size > 1:
            detour.go_to(start)
            yield from self._train(first - detour.step)
            onset = self._onset((yield from self._scan(int(last), size)))
            if onset is None:
                return self._not_repeated(first)
            stretch = onset
        detour.go_to(start)
        margin = size + _MOST_DELAY if self._is_finite else 0
        yield from self._train(stretch - margin - _MOST_DELAY - detour.step)
        self._near = detour.mark("near")
        yield from self._train(stretch - margin - detour.step)
        losses = yield from self._scan(int(min(last, stretch + size + _SPAN)), 1)
        if (step := self._onset(losses)) is None:
            return self._not_repeated(first)
        if math.isnan(losses[step]) and not self._is_finite:
            return (yield from self._after_a_nan(step))
        return (yield from self._after_a_blow_up(step, losses, int(last)))

    def _not_repeated(self, step: int) -> _Fault | None:
        """As after a fault of the hardware, or with data that does not come again in its order."""
        return (
            None if self._is_finite else self._of_the_rate("non_finite", step, self._has_returned)
        )

    def _after_a_nan(self, step: int) -> Generator[Plan, Loop, _Fault]:
        if self._has_returned and self._can_halve and not (yield from self._is_bad_alone(step)):
            return _Fault("non_finite", step, halved=True)
        return _Fault("non_finite", step, skipped=1)

    def _after_a_blow_up(
        self, step: int, losses: dict[int, float], last: int
    ) -> Generator[Plan, Loop, _Fault | None]:
        if self._is_finite and not self._is_sudden(step, losses):
            return None
        if (yield from self._is_bad_alone(step)):
            # If the sound weights do badly on all that follows, it is the task that has changed.
            bad, good = step, last - 1
            if good > bad and (yield from self._is_bad_alone(good)):
                return None if self._is_finite else _Fault("blow_up", step, skipped=last - step)
            while good - bad > 1:
                middle = (bad + good) // 2
                bad, good = (
                    (middle, good) if (yield from self._is_bad_alone(middle)) else (bad, middle)
                )
            return _Fault("blow_up", step, skipped=bad + 1 - step)
        if not (self._has_returned and self._can_halve):
            for first in range(step - 1, max(step - _MOST_DELAY, self._near.state["step"]) - 1, -1):
                if (yield from self._is_cured_without(first, step)):
                    return _Fault("blow_up", first, skipped=1)
        return self._of_the_rate("blow_up", step, is_sure=True)

    def _of_the_rate(self, cause: str, step: int, is_sure: bool) -> _Fault:
        halved = is_sure and self._can_halve
        return _Fault(cause, step, skipped=int(cause == "blow_up" and not halved), halved=halved)

    @property
    def _can_halve(self) -> bool:
        return self._job.workers.all("whether the rate can be halved", self._job.runner.scales_rate)

    def _is_sudden(self, step: int, losses: dict[int, float]) -> bool:
        """A healthy loss may climb far, as a GAN's does, but not within a few steps."""
        before = [x for at, x in losses.items() if step - 2 * _SPAN <= at < step - _SPAN / 2]
        after = statistics.fmean(x for at, x in losses.items() if step <= at < step + _SPAN)
        is_far = not max(losses.values()) <= self._health.highest_bar or math.isnan(after)
        usual = statistics.fmean(before or [self._health.usual])
        return is_far or after - usual > 2 * (self._bar - self._health.usual)

    def _is_bad_alone(self, step: int) -> Generator[Plan, Loop, bool]:
        """Whether a batch does badly on weights from before the trouble, at a rate of 0."""
        self._detour.go_to(self._near)
        self._detour.skip_to(step)
        loss = yield from self._detour.train_to(step + 1, lambda step: Pace(peak=0.0))
        return not loss <= self._bar

    def _is_cured_without(self, left_out: int, onset: int) -> Generator[Plan, Loop, bool]:
        detour = self._detour
        detour.go_to(self._near)
        yield from self._train(left_out - detour.step)
        detour.skip_to(left_out + 1)
        losses = yield from self._scan(onset + 3 * _SPAN, _SPAN)
        return all(loss <= self._bar for loss in losses.values())

    def _scan(self, last: int, size: int) -> Generator[Plan, Loop, dict[int, float]]:
        """The mean loss of each stretch by its first step, up to one that is not finite."""
        losses: dict[int, float] = {}
        while (first := self._detour.step) < last:
            losses[first] = yield from self._train(min(size, last - first))
            if math.isnan(losses[first]) or self._detour.step == first:
                break
        return losses

    def _onset(self, losses: dict[int, float]) -> int | None:
        """Where the loss went over the bar for good. None if it has come down again."""
        onset = None
        for step, loss in losses.items():
            onset = None if loss <= self._bar else step if onset is None else onset
        return onset

    def _train(self, steps: int) -> Steps:
        return self._detour.train_to(self._detour.step + steps, self._job.state.pace_at)
