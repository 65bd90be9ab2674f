"""`auto`: tries loop forms on held batches and a snapshot, and keeps the fastest that agrees."""

from __future__ import annotations

import math
import statistics

import numpy as np

from budget import Engine
from budget.errors import first_line
from budget.log import logger
from budget.timing.clock import Clock
from tpu.backends.protocols import Cluster, Program, Rival
from tpu.data.source import Cursor

# A later job gets the winner for nothing, but this one must live to store it.
_MOST_OF_A_JOB = 0.25
_MAX_SECS = 300.0
# Another form is taken only if it is this much faster: less may be noise.
_CLEARLY_FASTER = 1.05
# Weights agree to rounding if they differ by this share of how far they have moved.
_ROUNDING = 0.02
# Forms are timed in turns of this length. On a shared machine one may mislead, so turns go on
# until the last few agree, or two agree on a gain that no noise explains.
_TURN_SECS = 0.06
_FEWEST_TURNS, _MOST_TURNS = 3, 9
_PLAINLY_FASTER = 2.0
# A form may run steps in groups, so short steps are tried in multiples of this.
_GROUP, _LONGEST_GROUP_SECS = 4, 0.4
_ONE_OFF_SECS = 0.3
_LEAST_GAIN, _MOST_GAIN = 0.1, 0.6
# A form that draws other numbers wins this run nothing. It is tried for the sake of the advice.
_WORTH_OF_ADVICE = 0.02


def fastest_form(program: Program, engine: Engine, cluster: Cluster, clock: Clock) -> str:
    """It leaves every variable as it found it."""
    least_secs = _ONE_OFF_SECS + min(program.compile_costs.values()) * program.trace_secs
    allowed = min(_MOST_OF_A_JOB * engine.expected_job_secs, engine.time_left)
    if not cluster.agree([least_secs <= allowed])[0]:
        return program.first_form
    race = _Race(program, engine, cluster, clock)
    try:
        return race.run()
    finally:
        race.undo()


class _Race:
    """Each time that it goes by is the slowest worker's, so all workers decide alike."""

    def __init__(self, program: Program, engine: Engine, cluster: Cluster, clock: Clock) -> None:
        self._program, self._engine, self._agree, self._clock = (
            program,
            engine,
            cluster.agree,
            clock,
        )
        self._roll_back = program.state.snapshot()
        self._cursors: dict[str, Cursor] = {}
        self._step_secs: dict[str, float] = {}
        self._unit_secs = program.trace_secs  # Of compiling. Each compile says how slow they are.

    def run(self) -> str:
        best = self._program.first_form
        if not self._time_the_first(best):
            return best
        began, advice = self._clock.now(), None
        for rival in self._program.rivals(self._step_secs):
            if not self._pays(rival, best, began):
                continue
            try:
                is_faster = self._beats(rival.form, best)
            except Exception as error:  # A form may fail to compile in any way.
                cause = first_line(error)[:200]
                logger.info("Passing over the loop form %s, which failed: %s", rival.form, cause)
                continue
            if is_faster and rival.draws_other_numbers:
                advice = min(advice or rival.form, rival.form, key=self._step_secs.__getitem__)
            elif is_faster and self._agrees(rival.form) and self._program.is_exact(rival.form):
                best = rival.form
        self._report(best, advice)
        return best

    def undo(self) -> None:
        self._roll_back()
        self._program.reset_metrics()
        while self._cursors:
            self._cursors.popitem()[1].close()

    @property
    def _group(self) -> int:
        secs = self._step_secs[self._program.first_form]
        return _GROUP if _GROUP * secs <= _LONGEST_GROUP_SECS else 1

    def _time_the_first(self, form: str) -> bool:
        """Training would have to compile it anyway. Returns False if time is too short."""
        self._time(form, 0)
        first_secs = self._time(form, 1)
        if not self._agree([2 * first_secs <= self._engine.time_left])[0]:
            return False  # One step to time, and one to train.
        secs = self._time(form, 1)
        if (count := int(_TURN_SECS / secs)) > 1:  # One short step is mostly its call.
            secs = self._time(form, count)
        self._step_secs[form] = secs
        self._note_a_compile(form, first_secs - secs)
        return True

    def _note_a_compile(self, form: str, secs: float) -> None:
        self._unit_secs = max(self._program.trace_secs, secs / self._program.compile_costs[form])

    def _pays(self, rival: Rival, best: str, began: float) -> bool:
        """Whether a trial should cost less than it can win over the whole run, and fits."""
        engine, secs = self._engine, self._step_secs[best]
        running_secs = 2 * (self._group * secs + _FEWEST_TURNS * max(_TURN_SECS, secs))
        compile_secs = self._program.compile_costs[rival.form] * self._unit_secs
        cost = _ONE_OFF_SECS + compile_secs + running_secs

        gain = min(_MOST_GAIN, max(_LEAST_GAIN, rival.saved_secs / secs))
        last, total = engine.max_iters, engine.config.total_time_budget
        # With an end of its own, a run outlasts this job.
        run_secs = min(total or math.inf, math.inf if last is None else (last - engine.iter) * secs)
        run_secs = engine.time_left if last is None and not total else run_secs
        worth = run_secs * (_WORTH_OF_ADVICE if rival.draws_other_numbers else gain)

        allowed = min(_MAX_SECS, _MOST_OF_A_JOB * engine.expected_job_secs)
        allowed = min(allowed - (self._clock.now() - began), engine.time_left / 2)
        return bool(self._agree([cost < worth and cost <= allowed and not engine.stop_is_near])[0])

    def _beats(self, form: str, best: str) -> bool:
        """Times a form in turns with the best so far, so that a busy machine slows both alike."""
        group, secs = self._group, dict.fromkeys((form, best), self._step_secs[best])
        self._note_a_compile(form, self._time(form, group) * group)
        self._time(best, 1)  # It may have to open its input again.
        gains: list[float] = []
        while len(gains) < _MOST_TURNS and not _is_settled(gains):
            for one in secs:
                secs[one] = self._time(one, group * max(1, round(_TURN_SECS / secs[one] / group)))
            gains.append(secs[best] / secs[form])
        self._step_secs[form] = self._step_secs[best] / statistics.median(gains)
        return statistics.median(gains) > _CLEARLY_FASTER

    def _time(self, form: str, count: int) -> float:
        if form not in self._cursors:
            self._cursors[form] = self._program.trial_cursor(form)
        began = self._clock.now()
        self._program.run(form, self._cursors[form], count)
        self._program.metrics()
        return max(1e-9, -self._agree([began - self._clock.now()])[0]) / max(1, count)

    def _agrees(self, form: str) -> bool:
        def weights_after(form: str) -> list[np.ndarray]:
            self.undo()
            self._time(form, max(2, self._group))
            return self._program.state.weights()

        usual = weights_after(self._program.first_form)
        self.undo()
        moved = _distance(usual, self._program.state.weights())
        return _distance(weights_after(form), usual) <= _ROUNDING * moved

    def _report(self, best: str, advice: str | None) -> None:
        if len(timed := self._step_secs) > 1:
            rates = ", ".join(f"{form} {1 / secs:,.0f}" for form, secs in timed.items())
            logger.info("Tried loop forms, in steps/s: %s.", rates)
        if advice and (gain := timed[best] / timed[advice]) > _CLEARLY_FASTER:
            logger.warning(
                "Compiling the model with jit_compile=%s would make it %.1f x as fast. That draws "
                "other random numbers, so `auto` does not do it for you.",
                best == "graph",
                gain,
            )


def _is_settled(gains: list[float]) -> bool:
    if len(gains) == 2 and min(gains) > _PLAINLY_FASTER:
        return True
    last = gains[-_FEWEST_TURNS:]
    return len(last) == _FEWEST_TURNS and len({gain > _CLEARLY_FASTER for gain in last}) == 1


def _distance(ones: list[np.ndarray], others: list[np.ndarray]) -> float:
    """An infinity that a weight holds on purpose, as a mask does, counts for nothing."""
    pairs = zip(ones, others, strict=True)
    gaps = (one[one != other].astype(np.float64) - other[one != other] for one, other in pairs)
    return math.sqrt(sum(np.sum(np.square(gap)) for gap in gaps))
