"""The middle of a job: plan a loop, have it run, and act on what is due."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Generator

from budget.job import rewinding, tuning
from budget.job.detour import CutOffError
from budget.job.parts import Parts
from budget.job.planner import Plan
from budget.log import logger
from budget.progress import Progress
from budget.runner import Loop
from budget.stops import Stop
from budget.store.mailbox import Action, Answer, Outcome
from budget.text import format_metrics
from budget.timing.durations import format_secs
from budget.timing.reserve import Work

# With Adam's state, a save is this many times as large as before the first step.
_MOST_GROWTH = 3.0


def main_loop(job: Parts) -> Generator[Plan, Loop, None]:
    """Takes a run to its next stop. It yields each loop to train, and is sent what came of it."""
    state = job.state
    state.training_began()
    _catch_up(job)
    try:
        while not (plan := _plan(job)).stop or _would_end_on_a_jump(job, plan.stop):
            if plan.stop:
                yield from _rewind_a_jump(job)
            elif plan.save:
                job.checkpointer.save(behind=not plan.waits_for_save)
            elif plan.order:
                _obey(job, plan)
            elif not state.position.in_stage:
                _begin_stage(job)
            elif state.is_tuning:
                yield from tuning.take_a_turn(job)
            elif not state.position.in_epoch and job.agenda.listens_to_epochs:
                _begin_epoch(job)
            else:
                yield from _train(job, plan)
    except CutOffError as cut:
        state.reached(cut.stop if cut.stop is Stop.REQUESTED else None)
        return state.stopped(cut.stop)
    state.reached(plan.end)
    state.stopped(plan.stop)


def _would_end_on_a_jump(job: Parts, stop: Stop) -> bool:
    is_whole = not (stop.is_signal or stop.is_failure or stop is Stop.DIVERGED)
    return bool(job.config.rewind) and is_whole and job.state.health.is_up


def _rewind_a_jump(job: Parts) -> Generator[Plan, Loop, None]:
    if (yield from rewinding.recover(job, is_finite=True)):
        _catch_up(job)


def _train(job: Parts, plan: Plan) -> Generator[Plan, Loop, None]:
    before, in_hooks = job.state.position.progress, job.ledger.totals()["hooks"]
    if not _begin_loop(job, plan):
        return
    is_left_out = not job.state.steps_before_a_skip(before.step)
    with job.planner.timing(plan) as call:
        loop = job.calls.skip(1) if is_left_out else (yield plan)
        call.compiled = loop.compiled
    loss = _end_loop(job, before, loop)
    if loop.steps and not is_left_out and (yield from _check_health(job, before.step, loss)):
        return _catch_up(job)
    if loop.steps:
        job.hook_calls.tell("after_train_iter", job.agenda.hooks_after_step(before))
    job.hook_calls.tell("after_loop")
    _act(job, before)
    job.reserve.note_hook_secs(job.ledger.totals()["hooks"] - in_hooks + loop.pause_secs)
    job.checkpointer.weigh_hooks()


def _act(job: Parts, before: Progress) -> None:
    """Does what the loop since `before` has made due, in a fixed order."""
    state, agenda = job.state, job.agenda
    if agenda.evaluation_due(before):
        state.evaluation_fell_due()
    if state.position.in_epoch and state.position.epoch > before.epoch:
        job.hook_calls.tell("after_train_epoch")
        state.epoch_ended()
    # One that is skipped or interrupted stays due.
    if state.position.evaluation_due and not job.workers.any("a stop", job.inbox.urgent_stop):
        job.evaluator.evaluate(list(job.hooks), is_scheduled=True)
    job.judge.settle(is_scheduled=True)
    state.acted()
    state.reached(agenda.end_reached(before) or state.end)
    if state.end or state.position.evaluation_due:
        return  # The job is about to close, and saves then.
    if agenda.stage_is_over:
        _end_stage(job)
    if agenda.save_due(before) or job.checkpointer.is_due(state.position.secs - before.secs):
        job.inbox.save(behind=True)


def _catch_up(job: Parts) -> None:
    """The last job may have stopped before it had done all that its last step made due."""
    now = job.state.position
    if now.evaluation_due or not now.has_acted:
        _act(job, dataclasses.replace(now.progress, step=now.step - 1))
    elif now.in_stage and not job.state.end and job.agenda.stage_is_over:
        _end_stage(job)


def _plan(job: Parts) -> Plan:
    job.checkpointer.look_behind()
    plan = job.planner.plan()
    is_in_doubt = plan.stop and plan.stop.is_time_limit and job.evaluator.time_again()
    return _plan(job) if is_in_doubt else plan


def _begin_stage(job: Parts) -> None:
    state, hook_calls = job.state, job.hook_calls
    index, is_new = state.position.stage, not state.stage_is_entered
    job.planner.forget_step_time()
    hook_calls.enter_stages(through=index)
    if hook_calls.has_failed_alone:
        return
    state.stage_began()
    if len(job.stages) > 1:
        name = f" ({state.stage.name!r})" if state.stage.name else ""
        logger.info("Stage %d of %d%s begins.", index + 1, len(job.stages), name)
    hook_calls.tell("before_stage")
    if hook_calls.has_failed_alone:
        state.stage_called_off()
    elif is_new:  # With more to train, there is more to save.
        job.evaluator.expect_a_compile()
        job.changes.take_stock()
        job.checkpointer.store_parts()
        job.checkpointer.rehearse()
    if job.config.rewind:
        job.inbox.save()  # A rewind goes back no further than this.


def _end_stage(job: Parts) -> None:
    job.hook_calls.tell("after_stage")
    job.state.stage_ended()


def _begin_epoch(job: Parts) -> None:
    job.calls.reset_metrics()
    job.hook_calls.tell("before_train_epoch")
    if not job.hook_calls.has_failed_alone:
        job.state.epoch_began()


def _begin_loop(job: Parts, plan: Plan) -> bool:
    """Returns whether the loop may run."""
    if job.agenda.resets_metrics:
        job.calls.reset_metrics()
    elif job.state.health.is_in_doubt:
        job.calls.reset_metrics()
        job.state.deviated(
            "After a loss that was not finite, the training metrics that hooks and callbacks "
            "see began afresh where a loop happened to end."
        )
    job.state.loop_began(plan.secs, plan.reserve_secs)
    job.calls.pace(job.state.pace)
    job.hook_calls.tell("before_loop")
    if plan.steps == 1:
        job.hook_calls.tell("before_train_iter", job.agenda.hooks_before_step())
    job.agenda.training_goes_on(plan.secs)
    return not job.hook_calls.has_failed_alone


def _end_loop(job: Parts, before: Progress, loop: Loop) -> float | None:
    """Returns the loss of its steps."""
    loop, secs = job.planner.learn(loop)
    reached = dataclasses.replace(before, step=before.step + loop.steps)
    if loop.error:
        job.inbox.fail(loop.error)
    elif job.runner.steps_per_epoch is None and job.agenda.needs_exact_epoch_end(reached):
        with job.evaluator.surviving():
            job.calls.call(None, job.runner.look_ahead, routine=True, cutoff=job.deadline.cutoff())
    loss = count(job, loop, secs)
    job.compile_cache.keep()
    if loop.state_grew:
        _price_a_larger_state(job)
    return loss


def _price_a_larger_state(job: Parts) -> None:
    """By another rehearsal or, if there is no time for one, by a cautious guess."""
    guesses = {work: _MOST_GROWTH * job.reserve.expected(work) for work in (Work.SAVE, Work.EXPORT)}
    if job.workers.all("whether to rehearse", job.deadline.training_secs > sum(guesses.values())):
        for work in guesses:
            job.reserve.forget(work)
        job.checkpointer.rehearse()
        job.exporter.rehearse()
    else:
        for work, secs in guesses.items():
            job.reserve.revise(work, secs)


def count(job: Parts, loop: Loop, secs: float) -> float | None:
    """Records a loop's steps, and returns their loss."""
    loss = job.planner.advance(loop)
    if loop.steps:
        job.reporter.add_loop(job.planner.record(loop, secs))
    return loss


def _check_health(job: Parts, first: int, loss: float | None) -> Generator[Plan, Loop, bool]:
    """For the loop from step `first` on. Returns whether the run has gone back."""
    state, health, step = job.state, job.state.health, job.state.position.step
    is_finite, rewinds = math.isfinite(loss or 0.0), bool(job.config.rewind)
    if is_finite and not (rewinds and not job.calls.weights_are_finite()):
        health.note_finite(first, step, loss)
        has_blown_up = health.has_blown_up or (health.is_up and job.agenda.stage_is_over)
        return rewinds and has_blown_up and (yield from rewinding.recover(job, is_finite=True))
    # An optimizer may have skipped the update that a bad loss would have spoilt.
    minds = any(hook.wants_finite_loss for hook in job.hooks) or state.rewinds_left
    may_go_on = job.workers.all("a bad loss", job.calls.has("weights_are_finite") and not minds)
    is_harmless = may_go_on and job.calls.weights_are_finite()
    if rewinds and not is_harmless:
        return (yield from rewinding.recover(job, is_finite=False))
    health.note_not_finite(first, step, is_harmless=is_harmless)
    return False


def _obey(job: Parts, plan: Plan) -> None:
    """All workers carry out an order of `step-budget-control`, and the chief answers it.

    A pause and a stop need nothing here: the inbox turns them into stops like any other.
    """
    order = job.inbox.take_order()
    if plan.order is Action.EXTEND:
        answer = _extend(job, plan.order_secs or 0.0)
    elif plan.order is Action.EVALUATE:
        answer = _evaluate_on_request(job)
    else:
        job.checkpointer.save()
        answer = Answer(Outcome.DONE, f"The checkpoint of step {plan.first_step:,} is complete.")
    logger.info("%s", answer.text)
    if order:
        job.reporter.beat()  # Whoever has the answer will find the status up to date.
        with job.calls.busy():
            order.reply(answer)
    if plan.order is Action.EXTEND and job.state.position.evaluation_due:
        _catch_up(job)  # It may fit now.


def _evaluate_on_request(job: Parts) -> Answer:
    """No hook is told, and patience is not touched, so the run stays the same."""
    before = job.state.position
    if not job.runner.has_validation:
        return Answer(Outcome.REFUSED, "The job has no validation data to evaluate on.")
    if (metrics := job.evaluator.evaluate([], is_scheduled=False)) is None:
        return Answer(Outcome.REFUSED, "The job ends too soon for an evaluation.")
    job.judge.settle(is_scheduled=False)
    job.state.evaluated(before.val_metrics)
    return Answer(Outcome.DONE, f"At step {before.step:,}: {format_metrics(metrics)}")


def _extend(job: Parts, asked: float) -> Answer:
    deadline = job.deadline
    with job.calls.busy():
        job.inbox.follow_slurm()
    bound = "The scheduler's own limit" if asked > 0 else "Closing"
    if not (room := job.workers.least("how far the limit can move", deadline.room_to_move(asked))):
        why = f"{bound} leaves no room to move the job's end."
        has_limit = deadline.at < math.inf
        return Answer(Outcome.REFUSED, why if has_limit else "The job has no time limit to move.")
    ended_at = deadline.at
    moved = deadline.move(secs := math.copysign(room, asked))
    # Another limit may now be the first, so the end may have moved by less.
    gain = job.workers.least("how far the limit has moved", deadline.at - ended_at)
    job.evaluator.give_way_to_training(job.state.position.step_secs or 0.0)
    if job.workers.any("which limit has moved", Stop.TOTAL_TIME_BUDGET in moved):
        job.state.limit_moved(secs, is_total=True)
        job.checkpointer.save()
    elif not job.config.total_time_budget:
        job.state.limit_moved(gain, is_total=False)
    return Answer(
        Outcome.DONE,
        f"Moved {moved[-1].reason} {'on' if asked > 0 else 'back'} by {format_secs(room)}. "
        + (f"{bound} allows no more. " if room < abs(asked) else "")
        + f"The job has {format_secs(deadline.time_left)} left, by {deadline.stop.reason}.",
    )
