"""The start of a job: from what `model_dir` holds to being ready for the first step."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable

from budget.control.agreement import LEAST, MOST
from budget.errors import UsageError
from budget.job import restore
from budget.job.parts import Parts
from budget.job.state import FOLLOWS_THE_CLOCK
from budget.log import logger
from budget.stops import Stop
from budget.store.folder import History
from budget.store.summary import Rehearsed
from budget.timing import machine
from budget.timing.durations import format_secs
from budget.timing.reserve import Work

_REHEARSED = (Work.EVAL, Work.SAVE, Work.EXPORT, Work.BEST)
# Timings that take more than this share of the time left are not believed without a rehearsal.
_MOST_ON_TRUST = 0.25
_NO_SEEK = (
    "The runner has no seek(), so after a resume its data may not be where it was. Give it one, "
    "which does nothing if restore() brings the data back."
)


def take_up(job: Parts, history: History) -> Stop | None:
    """Restores the weights, unless a signal has come. It returns that signal."""
    # A run that is over needs no time, and only its restore can tell.
    if (stop := _stop(job, may_be_over=job.state.is_resumed)) and stop.is_signal:
        return stop
    job.compile_cache.fetch()
    restore.restore_weights(job, history)
    return None


def get_ready(job: Parts, history: History) -> Stop | None:
    """Moves the data, and rehearses. Returns a stop if there is nothing to launch.

    It leaves `model_dir` as it was, so a job that is refused harms nothing.
    """
    state = job.state
    if not state.end and (stop := _stop(job) or restore.restore_data(job)):
        if stop.is_signal:
            return stop
        state.reached(stop)
    if not state.end:
        _require_what_the_options_need(job)
    job.changes.compare()
    if state.end and _has_nothing_to_do(job, history):
        return state.end
    job.changes.compare_options(history.summary.options if history.summary else {})

    for rehearse in _rehearsals(job):  # Each takes time, and is begun only while there is some.
        if (stop := _stop(job, may_be_over=bool(state.end))) and stop.is_signal:
            return stop
        rehearse()
    job.evaluator.give_way_to_training(job.planner.feared_step_secs)
    stop = _stop(job, may_be_over=bool(state.end))
    if stop is Stop.TOTAL_TIME_BUDGET and history.closed and not state.end:
        state.reached(stop)
        if _has_nothing_to_do(job, history):
            return stop
    if not (stop or state.end) and state.position.evaluation_due and not job.evaluator.fits():
        raise UsageError(
            f"The evaluation due at step {state.position.step:,} must come first, and takes about "
            f"{format_secs(job.evaluator.expected_secs)}, with "
            f"{format_secs(job.deadline.time_left)} left. Allow more time, or use less "
            "validation data."
        )
    job.exporter.require_room()
    return None


def _require_what_the_options_need(job: Parts) -> None:
    config, runner = job.config, job.runner
    if config.annealer and (why := runner.why_not_anneal()):
        raise UsageError(f"{config.annealer} cannot serve: {why}.")
    if config.annealer and not (job.deadline.at < math.inf or job.state.last_step()):
        raise UsageError(
            f"{config.annealer} lowers the rate toward the run's end, and none is known. Give "
            "time_budget, deadline, max_steps or max_epochs."
        )
    counts_epochs = config.max_epochs or any(stage.epochs for stage in job.stages)
    if config.annealer and counts_epochs and not job.state.position.steps_per_epoch:
        raise UsageError(
            f"{config.annealer} must know where the run ends, and the length of an epoch is not "
            "known. Give the data a length, or end the run by max_steps or by time alone."
        )
    others = [x for x in job.stages[1:] if x.setup or x.optimizer or x.learning_rate is not None]
    if config.tune_rate and others:
        raise UsageError(
            "tune_rate finds one rate, and a later stage has a setup, an optimizer or a rate of "
            "its own. Use anneal, or give each stage a run of its own, which loads the one before."
        )
    lacks_skip = config.rewind and not job.calls.has("skip") and "the runner has no skip()"
    if config.rewinder and (why := runner.why_not_go_back() or lacks_skip or None):
        raise UsageError(f"{config.rewinder} goes back to earlier steps, and cannot: {why}.")


def _stop(job: Parts, *, may_be_over: bool = False) -> Stop | None:
    """A signal, or a total budget that is spent. Any other lack of time is an error."""
    deadline, step_secs = job.deadline, job.planner.feared_step_secs
    # The evaluation would give way to training, so it does not count here.
    fits = deadline.steps_that_fit(step_secs, deadline.cutoff(evaluate=False))
    own = job.inbox.urgent_stop or (None if fits else deadline.stop)
    stop = job.workers.first_stop("a stop before the launch", own)
    is_spent = stop is Stop.TOTAL_TIME_BUDGET and job.state.is_resumed
    if stop and stop.is_time_limit and not (may_be_over or is_spent):
        raise deadline.too_small(step_secs=step_secs)
    return stop


def _has_nothing_to_do(job: Parts, history: History) -> bool:
    """For a run that has reached its end. It refuses one that is not the run asked for."""
    if history.closed:
        job.deadline.limit_total(math.inf)  # It is spent, and the result is still owed.
        job.changes.compare_scores(job.evaluator.measure)
    job.changes.refuse_another_run()
    lacks_metrics = job.runner.has_validation and not job.state.position.val_metrics
    return history.closed and not lacks_metrics and job.exporter.load()


def _rehearsals(job: Parts) -> list[Callable[[], None]]:
    """How this job learns what closing will take: by trying it, or from an earlier job that has."""
    earlier = job.reporter.rehearsed
    if job.workers.all("whether to rehearse", earlier and _can_go_by(job, earlier)) and earlier:
        # The code may have other metrics by now, and only an evaluation shows their names.
        needs_names = job.agenda.needs_a_score or job.config.goal
        return [lambda: _go_by(job, earlier), *([job.evaluator.rehearse] if needs_names else [])]

    def export_and_record() -> None:
        job.exporter.rehearse()
        costs = {work.value: job.reserve.expected(work) for work in _REHEARSED}
        costs[Work.EVAL_COMPILE.value] = job.evaluator.compile_secs
        job.reporter.rehearsed = Rehearsed(_conditions(job), costs)

    logger.info("Rehearsing the closing work, to learn what it takes.")
    job.reporter.rehearsed = None
    return [job.evaluator.rehearse, job.checkpointer.rehearse, export_and_record]


def _can_go_by(job: Parts, earlier: Rehearsed) -> bool:
    return (
        earlier.conditions == _conditions(job)
        and not job.changes.found
        and earlier.step_secs > 0
        and sum(earlier.costs.values()) <= _MOST_ON_TRUST * job.deadline.time_left
        and not (job.runner.has_validation and job.runner.validation_steps is None)
    )


def _go_by(job: Parts, earlier: Rehearsed) -> None:
    logger.info("An earlier job has timed the closing work on this kind of machine.")
    with job.scratch() as scratch:
        (scratch / "probe").write(b"\n")
    job.reserve.borrow(earlier.costs)
    job.planner.compare_with(earlier.step_secs)


def _conditions(job: Parts) -> str:
    """A digest of all that the timings are known to depend on."""
    runner, now = job.runner, job.state.position
    facts = [
        [machine.processor(), machine.cores(), runner.describe_platform()],
        [job.folder.root.url, job.config.keep_best],
        [now.stage, sorted(now.settings.items())],
        [runner.has_validation, runner.validation_steps],
    ]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class _Launch:
    secs: float = MOST.field()
    time_left: float | None = LEAST.field()
    reserve_secs: float = MOST.field()


def launch(job: Parts, history: History) -> None:
    """Brings in the hooks, and compiles. The logs are open by now."""
    state, deadline = job.state, job.deadline
    job.exporter.begin()
    job.changes.warn()
    job.hook_calls.tell("before_launch")
    restore.restore_hooks(job, history.checkpoint)
    job.checkpointer.weigh_hooks()
    goes_back = bool(job.config.rewind or state.is_tuning)
    job.reserve.revise(Work.GOING_BACK, goes_back * job.reserve.expected(Work.SAVE))  # A guess.
    job.reserve.evaluates_twice = any(hook.replaces_last_weights for hook in job.hooks)
    if job.checkpointer.saved and job.checkpointer.saved.ended and not state.end:
        job.inbox.save()  # The run goes on. After a kill, no job must stop at that end again.
    _check_ends(job)
    if not (state.end or job.workers.first_stop("whether to compile", job.inbox.urgent_stop)):
        _compile(job)
    job.evaluator.give_way_to_training(job.planner.feared_step_secs)
    job.reserve.trust_memory((deadline.training_secs - job.planner.feared_step_secs) / 2)
    job.ledger.switch("other")
    own = _Launch(job.ledger.elapsed_secs, deadline.time_left, deadline.reserve_secs)
    agreed = job.workers.agree("the time of the launch", own)
    time_left = math.inf if agreed.time_left is None else agreed.time_left
    state.launched(agreed.secs, time_left, agreed.reserve_secs)
    job.spacing.nothing_to_lose(agreed.secs)


def _compile(job: Parts) -> None:
    if job.calls.has("prepare"):
        logger.info("Compiling.")
    began = job.clock.now()
    job.calls.call("compile", job.runner.prepare, job.engine)
    job.planner.compile_secs = job.clock.now() - began
    job.compile_cache.keep()
    if job.state.position.step and not job.calls.has("seek"):
        job.state.deviated(_NO_SEEK)
    job.changes.take_stock(job.evaluator.measure)
    job.checkpointer.store_parts()  # Now, since no time is kept for them at the close.


def _check_ends(job: Parts) -> None:
    state, has_limit = job.state, job.deadline.time_left < math.inf
    has_shares = any(stage.share for stage in job.stages)
    needs_a_limit = has_shares or (state.is_paced and not state.last_step())
    if needs_a_limit and not (has_limit or state.horizon.has_budget):
        raise UsageError(
            "A BudgetSchedule or a stage's share needs a time limit: "
            "give time_budget, total_time_budget or deadline."
        )
    if has_shares:
        state.deviated(FOLLOWS_THE_CLOCK, warn=False)
    if job.inbox.stop() is None:
        job.deadline.harden_total()
    if not (has_limit or job.agenda.has_an_end):
        logger.warning("No time limit and no other end: this runs until it is interrupted.")
    for hook in job.agenda.hooks_that_force_single_steps():
        logger.warning(
            "Hook %r has an iter point, so each loop is one step, which is slow. Give it a "
            "trigger that says which steps it wants, or use after_loop.",
            hook.name,
        )
