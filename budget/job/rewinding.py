"""`rewind`: takes a run that has diverged back to before that, and says what is to change."""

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


def recover(job: Parts, *, is_finite: bool) -> Generator[Plan, Loop, bool]:
    """Returns whether the run has gone back. If not, it is as it was, with a new usual loss."""
    detour = Detour(job, "lost")
    logger.info(
        "The loss %s. Looking for the cause.", "has jumped" if is_finite else "is not finite"
    )
    with detour.taken():
        diagnosis = Diagnosis(job, detour, is_finite=is_finite)
        here = detour.mark("here") if is_finite else diagnosis.sound
        try:
            fault = yield from diagnosis.find()
        except CutOffError:
            logger.warning("The run has diverged, and this job must stop before it knows why.")
            _go_back(job, detour, diagnosis.sound if is_finite else diagnosis.latest)
            raise
        if fault:
            _rewind(job, detour, diagnosis.before(fault), fault)
        else:
            logger.info("No batch and no update is at fault, so training goes on.")
            job.state.health.forget_the_usual(job.state.position.step, is_healthy=True)
            detour.restore(here)
            restore.restore_hooks(job, here)
        detour.seek()
    return fault is not None


def _rewind(job: Parts, detour: Detour, checkpoint: Checkpoint, fault: Fault) -> None:
    state, back_to, found_at = job.state, checkpoint.state["step"], job.state.position.step
    what = _told(job, fault)
    _go_back(job, detour, checkpoint)
    if not state.rewinds_left:
        last = max(back_to, fault.step - MOST_DELAY * (fault.cause == "blow_up"))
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
    if not fault.is_one_batch:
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


def _told(job: Parts, fault: Fault) -> str:
    now, place = job.state.position.progress, f"step {fault.step:,}"
    if (
        first := now.step_at(epoch := now.epochs_at(fault.step))
    ) is not None and now.steps_per_epoch:
        place += f" (batch {fault.step - first + 1:,} of epoch {epoch + 1:,})"
    what = "The loss blew up" if fault.cause == "blow_up" else "Training stopped being finite"
    return f"{what} at {place}"


def _batches(fault: Fault) -> str:
    if fault.skipped == 1:
        return f"the batch of step {fault.step:,}"
    return f"the batches of steps {fault.step:,} to {fault.step + fault.skipped - 1:,}"
