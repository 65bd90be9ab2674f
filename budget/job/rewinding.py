"""`rewind`: takes a run that has diverged back to before that, and says what is to change.

Where a Keras optimizer accumulates, a bad gradient under a finite loss is laid to the step that
applies it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Generator

from budget.job import restore
from budget.job.detour import CutOffError, Detour
from budget.job.diagnosis import MOST_DELAY, Diagnosis, Fault
from budget.job.parts import Parts
from budget.job.planner import Plan
from budget.log import logger
from budget.runner import Loop
from budget.stops import Stop
from budget.store.checkpoints import Checkpoint
from budget.timing import ledger
from budget.timing.reserve import Work

# A run that ends by going back has not finished unless it keeps this share of its good steps.
_LEAST_KEPT = 0.5


def recover(job: Parts, *, is_finite: bool) -> Generator[Plan, Loop, bool]:
    """Returns whether the run has gone back. If not, it is as it was, with a new usual loss."""
    state, detour = job.state, Detour(job, "lost")
    logger.info("The loss %s. Seeking the cause.", "has jumped" if is_finite else "is not finite")
    with detour.taken():
        diagnosis = Diagnosis(job, detour, state.position.step, is_finite=is_finite)
        try:
            detour.stop_if_due(job.reserve.expected(Work.SAVE))
            here = detour.mark("here") if is_finite else None
            fault = yield from diagnosis.find()
        except CutOffError as cut:
            fault = Fault("blow_up" if is_finite else "non_finite", state.health.good_step)
            checkpoint = diagnosis.sound if is_finite else diagnosis.latest
            raise CutOffError(_close_on(job, detour, checkpoint, fault, cut.stop)) from None
        if fault:
            found_at = state.position.step
            _go_back(job, detour, diagnosis.before(fault))
            if state.rewinds_left:
                note_a_rewind(job, fault, found_at)
            else:
                _give_up(job, fault)
        elif here:
            logger.info("No batch and no update is at fault, so the run goes on.")
            state.health.forget_the_usual(state.position.step, is_healthy=True)
            detour.restore(here)
            restore.restore_hooks(job, here)
        detour.seek()
    return fault is not None


def note_a_rewind(job: Parts, fault: Fault, found_at: int) -> None:
    """For a run that has gone back."""
    state = job.state
    state.rewound(dataclasses.asdict(fault), found_at)
    cures = [f"leaves out {_batches(fault)}"] if fault.skipped else []
    cures += ["halves the rate"] if fault.halved else []
    logger.warning(
        "%s. Rewind %d of %d goes back to step %s, and %s.",
        _told(job, fault),
        len(state.position.rewinds),
        job.config.rewind,
        f"{state.position.step:,}",
        " and ".join(cures) or "tries again",
    )
    if not fault.is_one_batch:
        change = f"What the rewind at step {fault.step:,} did depends on where loops ended."
        state.deviated(change, warn=False)


def _give_up(job: Parts, fault: Fault) -> None:
    """The job trains on up to the fault, and closes there."""
    state, what = job.state, _told(job, fault)
    last = max(state.position.step, fault.step - MOST_DELAY * (fault.cause == "blow_up"))
    logger.warning("%s. No rewind is left, so the run ends at step %s.", what, f"{last:,}")
    state.health.give_up(f"{what}, and the run has used up its --rewind={job.config.rewind}")
    job.agenda.end_at(last, Stop.DIVERGED)
    state.reached(Stop.DIVERGED if last == state.position.step else None)


def _close_on(job: Parts, detour: Detour, checkpoint: Checkpoint, fault: Fault, stop: Stop) -> Stop:
    """For a job that must stop before it knows the cause. Returns how it stops."""
    state, found_at = job.state, job.state.position.step
    _go_back(job, detour, checkpoint)
    what = f"The run diverged after step {fault.step:,}, and the job ended before it found why"
    logger.warning("%s. It closes on the checkpoint of step %s.", what, f"{state.position.step:,}")
    may_go_on = stop.status and (not stop.is_time_limit or job.agenda.has_an_end)
    if job.workers.any("whether the run goes on", may_go_on):
        return stop  # The next job meets the trouble again.
    state.rewound(dataclasses.asdict(fault), found_at)
    state.deviated(f"{what}.", warn=False)
    if state.position.step >= _LEAST_KEPT * fault.step:
        return stop
    state.health.give_up(f"{what}, and most of its steps had not been saved")
    return Stop.DIVERGED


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


def _told(job: Parts, fault: Fault) -> str:
    now, place = job.state.position.progress, f"step {fault.step:,}"
    first = now.step_at(epoch := now.epochs_at(fault.step))
    if first is not None and now.steps_per_epoch:
        place += f" (batch {fault.step - first + 1:,} of epoch {epoch + 1:,})"
    what = "The loss blew up" if fault.cause == "blow_up" else "Training stopped being finite"
    return f"{what} at {place}"


def _batches(fault: Fault) -> str:
    if fault.skipped == 1:
        return f"the batch of step {fault.step:,}"
    return f"the batches of steps {fault.step:,} to {fault.step + fault.skipped - 1:,}"
