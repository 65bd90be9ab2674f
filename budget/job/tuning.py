"""`tune_rate`: short annealed trials from one checkpoint, on the same batches."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from budget.errors import UsageError
from budget.job.detour import CutOffError, Detour
from budget.job.diagnosis import Diagnosis, Fault
from budget.job.parts import Parts
from budget.job.planner import Plan
from budget.job.rewinding import note_a_rewind
from budget.log import logger
from budget.pace import Pace
from budget.runner import Loop
from budget.store.checkpoints import Checkpoint
from budget.timing.reserve import Work

Trial = Mapping[str, Any]

# A trial's factor is this to the power of its *notch*, which lies within so many of 0.
_NOTCH, _MOST_NOTCHES = math.sqrt(10), 5
_MOST_TRIALS = 8
_NONE_FINITE = "No trial has stayed finite, as with a bad batch that --rewind would leave out"
# A trial has this share of the run's steps, in so many parts. The last part is its score.
_TRIAL_SHARE, _PARTS = 1 / 28, 4
_MOST_OF_THE_TIME = 1 / 3
# Or a run whose jobs are short would never get through one.
_MOST_OF_A_JOB = 1 / 4
# Steps are first timed at a rate that cannot diverge, for this long.
_GENTLE = Pace(peak=2**-10)
_TIMING_SECS, _FEWEST_TIMED_STEPS = 0.1, 16


def take_a_turn(job: Parts) -> Generator[Plan, Loop, None]:
    """Runs the next trial, or ends the tuning. The run's own state is as it was afterwards."""
    state, detour = job.state, Detour(job, "tuning")
    with detour.taken():
        job.checkpointer.save()
        start = job.checkpointer.newest_up_to(state.position.step)
        detour.step_secs = job.planner.trial_step_secs
        try:
            yield from _try(job, detour, start)
        except CutOffError:
            detour.restore(start)
            raise
        finally:
            job.planner.trial_step_secs = detour.step_secs
        state.epoch_measured(job.runner.steps_per_epoch)
    if not (state.is_tuning or job.config.rewind):
        job.reserve.revise(Work.GOING_BACK, 0.0)
    state.trained_nothing(job.planner.agreed_secs())


def _try(job: Parts, detour: Detour, start: Checkpoint) -> Generator[Plan, Loop, None]:
    state, trials = job.state, job.state.position.trials
    if state.position.trial_steps is None:
        steps = yield from _size(job, detour)
        detour.go_to(start)
        return state.trials_sized(
            steps, detour.learning_rate and detour.learning_rate / _GENTLE.peak
        )
    notch = _next_notch(trials)
    if notch is None or state.position.trial_steps < _PARTS or not _has_time(job, detour):
        return _choose(job)
    trial = yield from _trial(job, detour, _NOTCH**notch)
    found_at, bad_step = detour.step, None
    if trial["loss"] is None and state.rewinds_left:  # A bad batch would spoil every trial.
        bad_step = yield from Diagnosis(job, detour, found_at, is_finite=False).find_a_bad_batch()
    detour.go_to(start)
    if bad_step is not None:
        return note_a_rewind(job, Fault("non_finite", bad_step, skipped=1), found_at)
    state.tried(trial)
    loss = "not finite" if trial["loss"] is None else f"{trial['loss']:.4g}"
    hopeless = ", and hopeless" * (trial["outcome"] == "hopeless")
    logger.info(
        "Tried %s for %s steps: the loss is %s%s.",
        _named(trial),
        f"{trial['steps']:,}",
        loss,
        hopeless,
    )


def _size(job: Parts, detour: Detour) -> Generator[Plan, Loop, int]:
    """Where steps end the run, they alone give a trial's length, and the run stays exact."""
    state, first, count = job.state, detour.step, 1
    steps_left = (state.last_step() or math.inf) - first
    while count <= steps_left * _TRIAL_SHARE:
        yield from detour.train_to(detour.step + count, lambda step: _GENTLE)
        secs = count * (detour.step_secs or 0.0)
        if secs >= _TIMING_SECS and (count >= _FEWEST_TIMED_STEPS or secs >= 20 * _TIMING_SECS):
            break
        count *= 2
    if not detour.step_secs:
        return 0
    secs = min(
        _TRIAL_SHARE * state.horizon.secs_left(job.ledger.elapsed_secs),
        _MOST_OF_A_JOB * job.engine.expected_job_secs,
    )
    by_time = job.workers.least("a trial's length", secs / detour.step_secs)
    if by_time < steps_left * _TRIAL_SHARE:
        state.timed()
    return int(min(by_time, steps_left * _TRIAL_SHARE)) // _PARTS * _PARTS


def _has_time(job: Parts, detour: Detour, steps: int | None = None) -> bool:
    """For so many more steps, or else for a whole trial."""
    state, spent = job.state, job.ledger.totals()["tuning"]
    most = _MOST_OF_THE_TIME * (spent + state.horizon.secs_left(job.ledger.elapsed_secs))
    needed = (steps or state.position.trial_steps or 0) * (detour.step_secs or 0.0)
    if not (fits := job.workers.all("whether a trial fits", spent + 1.25 * needed < most)):
        state.timed()
    return fits


def _trial(job: Parts, detour: Detour, factor: float) -> Generator[Plan, Loop, Trial]:
    """Its rate falls to 0 as the run's will: at full heat, a trial would be judged by its noise."""
    now, first, losses = job.state.position, detour.step, list[float]()
    assert now.trial_steps
    span, size, leader = now.trial_steps, now.trial_steps // _PARTS, _leader(now.trials)

    def pace(step: int) -> Pace:
        return Pace(steps=step - first, span=span, peak=factor, anneals=True)

    while len(losses) < _PARTS and not _is_hopeless(losses, leader):
        if losses and not _has_time(job, detour, size):
            break
        losses.append((yield from detour.train_to(detour.step + size, pace)))
        if not detour.has_a_loss:
            raise UsageError(
                "tune_rate compares trials by their `loss`, and the steps report none. Have them "
                "return it, or call run.log(loss=loss)."
            )
    # Rounded, since the last bits of a mean depend on where its loops ended.
    known = [float(f"{loss:.5g}") if math.isfinite(loss) else None for loss in losses]
    return {
        "factor": factor,
        "learning_rate": now.own_rate and float(f"{factor * now.own_rate:.3g}"),
        "steps": detour.step - first,
        "loss": known[-1],
        "losses": known,
        "outcome": "lost" if len(losses) == _PARTS and known[-1] is not None else "hopeless",
    }


def _is_hopeless(losses: Sequence[float], leader: Trial | None) -> bool:
    """From halfway on, that is one which is still behind where the leader was at its start."""
    if not (losses and leader and len(losses) >= _PARTS / 2):
        return not all(map(math.isfinite, losses))
    return not losses[-1] <= max(leader["losses"][0], leader["losses"][len(losses) - 1])


def _leader(trials: Sequence[Trial]) -> Trial | None:
    whole = [one for one in trials if one["outcome"] != "hopeless"]
    return min(whole, key=lambda one: one["loss"], default=None)


def _next_notch(trials: Sequence[Trial]) -> int | None:
    """Two notches to either side first, since dead models are all alike. Then beside the leader."""
    tried, leader = [_notch_of(one) for one in trials], _leader(trials)
    best = _notch_of(leader) if leader else min(tried, default=0) - 1
    wanted = [0, -2, *([2] if best >= 0 else []), best - 1, best + 1]
    left = [notch for notch in wanted if notch not in tried and abs(notch) <= _MOST_NOTCHES]
    return left[0] if left and len(trials) < _MOST_TRIALS else None


def _notch_of(trial: Trial) -> int:
    return round(math.log(trial["factor"], _NOTCH))


def _choose(job: Parts) -> None:
    """A long run wants a lower rate than a short one, so the notch below the leader wins."""
    trials = job.state.position.trials
    if not (leader := _leader(trials)):
        why = _NONE_FINITE if trials else "The run is too short for trials"
        logger.warning("%s, so the rate is annealed from the one in the code.", why)
        return job.state.tuned(None)
    lower = (one for one in trials if _notch_of(one) == _notch_of(leader) - 1)
    winner = next((one for one in lower if one["outcome"] != "hopeless"), leader)
    job.state.tuned(winner)
    job.inbox.save(behind=True)
    why = f", since the run is longer than the trial at {_named(leader)}" * (winner is not leader)
    logger.info("Training begins with %s%s.", _named(winner), why)


def _named(trial: Trial) -> str:
    rate = trial["learning_rate"]
    return f"the rate {rate:g}" if rate else f"{trial['factor']:.3g} times the rate"
