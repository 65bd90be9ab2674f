"""The way back to where an earlier job left off: its state, its weights, its place in the data."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from budget.errors import UsageError
from budget.job.checkpointer import RUNNER
from budget.job.parts import Parts
from budget.log import logger
from budget.stops import Stop
from budget.store.checkpoints import Checkpoint
from budget.store.folder import History
from budget.timing.durations import format_secs

# A replay may take this share of the time that the job has for training.
_MOST_SHARE = 0.9
# Its speed is measured over stretches of this share of that time, within these bounds.
_STRETCH_SHARE = 0.01
_STRETCH_SECS = (0.5, 5.0)
_REPORT_SECS = 5.0


def read_history(job: Parts) -> History:
    """Finds the newest good checkpoint, and takes on the run's state and time account."""
    with job.calls.busy():
        history = job.folder.read_history(job.checkpointer.verify)
    # This also holds the chief back from writing until every worker has read.
    step, topic = history.checkpoint.state["step"] if history.checkpoint else -1, "the checkpoint"
    if job.workers.least(topic, step) != job.workers.most(topic, step):
        raise UsageError(
            f"The workers found different checkpoints in {job.folder.root.url!r}. "
            "model_dir must be one folder that all of them can read."
        )
    job.reporter.carry_on(history)
    if history.checkpoint:
        _take_position(job, history.checkpoint.state, history)
    else:
        job.state.epoch_measured(job.runner.steps_per_epoch)
    if job.runner.own_step is not None:
        _follow_the_trainer(job, job.runner.own_step)
    if total := job.state.horizon.total_secs:
        job.deadline.limit_total(total - sum(history.time_secs.values()))
        # A run that is over, or has only its closing left, gets the time to find that out.
        if not history.closed and job.deadline.time_left > 0:
            job.deadline.harden_total()
    return history


def _follow_the_trainer(job: Parts, step: int) -> None:
    if (saved := job.state.position.step) and not step:
        raise UsageError(
            f"{job.folder.root.url!r} holds a run that was saved at step {saved:,}, and the "
            "trainer starts at step 0. Nothing was changed. Have the trainer resume from its "
            "checkpoint, or choose another folder."
        )
    job.state.restored_elsewhere(step)


def _take_position(job: Parts, stored: dict[str, Any], history: History) -> None:
    state, runner = job.state, job.runner
    if stored["stage"] >= len(job.stages):
        raise UsageError(
            f"stages: the run in {job.folder.root.url!r} is in stage {stored['stage'] + 1}, and "
            f"only {len(job.stages)} given. Nothing was changed."
        )
    state.resumed(
        stored, evaluates=runner.has_validation, counts_epochs=job.agenda.listens_to_epochs
    )
    if runner.steps_per_epoch is None and runner.has_epochs:
        runner.steps_per_epoch = state.position.steps_per_epoch
    runner.validation_steps = runner.validation_steps or state.position.validation_steps
    if history.summary and history.summary.step == state.position.step:
        state.closing_recalled(history.summary)
    job.checkpointer.saved = state.position


def restore_weights(job: Parts, history: History) -> None:
    """And finds out whether the run has reached its end already."""
    state, runner, now = job.state, job.runner, job.state.position
    # Between two stages, the checkpoint still holds the optimizer of the one that ended.
    job.hook_calls.enter_stages(through=max(0, now.stage - (not now.in_stage)))
    states = _own_states(job, history.checkpoint)
    if history.checkpoint:
        logger.info("Resuming from step %d: restoring the checkpoint.", now.step)
        restore_runner(job, history.checkpoint)
    elif history.summary and not now.step:
        logger.warning("The last job died before its first checkpoint: starting at step 0.")
    state.epoch_measured(runner.steps_per_epoch)
    state.restored(is_paced=runner.uses_budget_share)
    end = job.agenda.end_reached(state.position.progress)
    if now.ended and not history.closed:
        end = Stop[now.ended]
    if job.hooks.keep_run_ended(states):
        end = end or Stop.REQUESTED
    if job.agenda.schedule_is_spent:
        end = end or Stop.SHARES_SPENT
    state.reached(job.workers.first_stop("the run's end", end or _spent_total(job, history)))


def restore_runner(job: Parts, checkpoint: Checkpoint) -> None:
    """From the checkpoint that was verified last."""
    job.checkpointer.restore(checkpoint)
    if RUNNER in (states := _own_states(job, checkpoint)):
        job.calls.call("restore", job.runner.restore_worker_state, states[RUNNER])


def restore_hooks(job: Parts, checkpoint: Checkpoint | None) -> None:
    for name, stored in _own_states(job, checkpoint).items():
        if name in job.hooks:
            job.hooks[name].set_state(stored)
        elif name != RUNNER:
            step = job.state.position.step
            job.state.deviated(f"At step {step:,}, hook {name!r} is gone, with its state.")


def _own_states(job: Parts, checkpoint: Checkpoint | None) -> dict[str, Any]:
    """This worker's. A checkpoint has the chief's, and the others' where they differ."""
    stored = checkpoint.state if checkpoint else {}
    own = stored.get("workers", {}).get(str(job.runner.worker_index), {})
    return {**stored.get("hooks", {}), **own}


def _spent_total(job: Parts, history: History) -> Stop | None:
    """A total budget that ended the run stays spent, though a few of its seconds are left."""
    total = job.state.horizon.total_secs
    if not (total and history.checkpoint and history.summary):
        return None
    was_spent = history.summary.stop_reason == "total_time_budget"
    is_raised = was_spent and total > (history.checkpoint.state["horizon"]["budget_secs"] or 0)
    return Stop.TOTAL_TIME_BUDGET if was_spent and not is_raised else None


def restore_data(job: Parts) -> Stop | None:
    """Follows `data_resume`. Returns what has stopped the job meanwhile, if anything has."""
    logger.info("Opening the data, and building the step.")
    began, stop = job.ledger.totals()["restore"], None
    if job.config.data_resume == "restart" and job.state.position.step:
        _begin_afresh(job, "as data_resume=restart asks")
    else:
        stop = _seek(job)
    job.reporter.replay_secs += job.ledger.totals()["restore"] - began
    if not stop:
        job.state.epoch_measured(job.runner.steps_per_epoch)
    return stop or job.workers.first_stop("a stop after the replay", job.inbox.urgent_stop)


class _Forecast:
    """When a replay will end, at the better speed of its last two stretches.

    One stretch may hold the filling of a shuffle buffer, and earlier ones may have skipped passes.
    """

    def __init__(self, total: int, began: float, stretch_secs: float) -> None:
        self._total = total
        self._stretch_secs = stretch_secs
        self._mark = began, 0
        self._rates: list[float] = []

    def secs_left(self, now: float, done: int) -> float:
        since, before = self._mark
        if now - since >= self._stretch_secs and done > before:
            self._rates = [*self._rates[-1:], (done - before) / (now - since)]
            self._mark = now, done
        return (self._total - done) / max(self._rates, default=math.inf)

    @property
    def is_sure(self) -> bool:
        return len(self._rates) == 2


def _seek(job: Parts) -> Stop | None:
    total = job.state.position.step - job.state.position.data_start_step
    began = reported = job.clock.now()
    available = job.deadline.training_secs
    stretch_secs = min(max(_STRETCH_SHARE * available, _STRETCH_SECS[0]), _STRETCH_SECS[1])
    forecast = _Forecast(total, began, stretch_secs)
    category = "restore" if job.state.is_resumed else "startup"
    with contextlib.closing(job.calls.seek(total, category)) as seeking:
        for done in seeking:
            now, batches = job.clock.now(), f"{done:,} of {total:,} batches"
            left = forecast.secs_left(now, done)
            if done == 0:
                logger.warning(
                    "Replaying %s batches to regain the place in the data.", f"{total:,}"
                )
            elif now - reported >= _REPORT_SECS or done == total:
                reported = now
                logger.info("Replayed %s, %s to go.", batches, format_secs(left))
            stop = job.workers.first_stop("a stop in the replay", job.inbox.stop())
            if stop in (Stop.TIME_BUDGET, Stop.DEADLINE):
                raise job.deadline.too_small(f" and replayed {batches}")
            if stop:
                return stop
            needed = now - began + left
            is_slow = forecast.is_sure and done < total and needed > _MOST_SHARE * available
            if job.workers.any("whether the replay is too slow", is_slow):
                break
        else:
            return None
    _do_without(job, f"a replay of {total:,} batches would take about {format_secs(needed)}")
    return None


def _do_without(job: Parts, why: str) -> None:
    why, policy = why + ", over nine tenths of this job's time", job.config.data_resume
    is_fair = policy == "auto" and job.runner.has_fair_passes
    if not job.workers.all("whether a fresh pass will do", is_fair):
        raise UsageError(
            f"data_resume={policy} cannot be kept: {why}. Nothing was changed. Allow more "
            "time, or give data that need not be read again: to tpu.fit arrays, a PyDataset or a "
            "function of the first step, and to budget.Run a loader that stores its place. If "
            "each job reads the data in a new random order, data_resume=restart will do too."
        )
    _begin_afresh(job, f"since {why}")


def _begin_afresh(job: Parts, why: str) -> None:
    if job.calls.call("restore", job.runner.restart_data):
        job.state.data_restarted()
        job.state.deviated(
            f"At step {job.state.position.step:,}, the data began a fresh pass, {why}. "
            "The run is no longer exact."
        )
