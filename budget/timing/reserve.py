"""The time that a job keeps back for closing, and how it learns what that takes."""

from __future__ import annotations

import enum
import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

# Work may take this much longer than it did, and longer still where its timings scatter.
_CAUTION = 1.25
_SCATTER_SIGMAS = 2.2
# The part that is kept for scatter alone is at most this share of the job's time.
_MOST_FOR_SCATTER = 0.05
# Work is judged by this many timings. One of them may be a freeze: this much over all others.
_TIMINGS = 8
_FREEZE = 3.0
# Closing follows the step time within these bounds. Less is noise, and more is likely to have a
# cause that slows the steps alone.
_LEAST_SLOWDOWN = 1.2
_MOST_SLOWDOWN = 5.0
# For the engine's own last moments.
_MARGIN_SECS = 0.15
# Training ends this much earlier still, since an interrupted loop takes a moment to return.
OVERRUN_SECS = 0.15


class Work(enum.StrEnum):
    """The parts of closing."""

    GOING_BACK = "going_back"  # To a checkpoint, from a trial or from a divergence.
    SAVE = "save"
    HOOK_STATE = "hook_state"  # What the hooks' state has added to a save since one was timed.
    EVAL = "eval"
    EVAL_COMPILE = "eval_compile"  # Until the job has evaluated in this stage.
    LAST_HOOKS = "last_hooks"
    BEST = "best"  # The closing evaluation may be the best, and is then exported too.
    EXPORT = "export"
    LOGS = "logs"


class _Timing(NamedTuple):
    secs: float
    slowdown: float


class Reserve:
    """Keeps the timings of closing work, and scales them to the machine's present speed.

    Args:
        fixed_secs: For what cannot be timed: the process's exit, and what the user asks for.

    Attributes:
        holds_evaluation: False once the closing evaluation is known not to fit.
        evaluates_twice: Whether closing may evaluate the last weights, and then others.
        later_saves: How many a trainer may make by itself as it stops.
        has_save_in_flight: Whether closing would first have to wait for a save.
        of_peers: The largest reserve of any worker. All close together, so all need it.
    """

    def __init__(self, fixed_secs: float = 0.0) -> None:
        self.holds_evaluation = True
        self.evaluates_twice = self.has_save_in_flight = False
        self.later_saves = 0
        self.of_peers = 0.0
        self._fixed_secs = fixed_secs
        self._timings: dict[Work, list[_Timing]] = {work: [] for work in Work}
        self._expected = dict.fromkeys(Work, 0.0)
        self._scatter = dict.fromkeys(Work, 0.0)
        self._remembered: dict[Work, float] = {}
        self._borrowed: set[Work] = set()
        self._trust = 0.0
        self._slowdown = 1.0
        self._longest_hook_secs = [0.0, 0.0]

    def recall(self, costs: Mapping[str, float]) -> None:
        """Takes on an earlier job's `costs`. Each holds until this job has done that work."""
        self._remembered = {work: costs[work] for work in Work if work in costs}

    def borrow(self, costs: Mapping[str, float]) -> None:
        """Takes an earlier job's rehearsal for this one's, until this job has a timing."""
        for work in Work:
            if work in costs:
                self.note(work, costs[work], rehearsed=True)
                self._borrowed.add(work)

    def trust_memory(self, most_secs: float) -> None:
        """Lets what is remembered add up to this much. It may be a freeze, so it refuses no job."""
        more = sum(max(0.0, secs - self._expected[work]) for work, secs in self._remembered.items())
        self._trust = min(1.0, max(0.0, most_secs) / (_CAUTION * more)) if more else 1.0

    def costs(self) -> dict[str, float]:
        """For the next job. What is borrowed is left out, or each job would scale it again."""
        own = {**self._expected, **dict.fromkeys(self._borrowed, 0.0)}
        return {work.value: max(own[work], self._remembered.get(work, 0.0)) for work in Work}

    def note(self, work: Work, secs: float, *, rehearsed: bool = False) -> None:
        if not rehearsed:
            self._remembered.pop(work, None)
        if work in self._borrowed:
            self._borrowed.remove(work)
            self._timings[work] = []
        self._timings[work] = [*self._timings[work], _Timing(secs, self._slowdown)][-_TIMINGS:]
        timings = self._weigh(work)
        if len(timings) > 2 and min(timings) > 0:
            self._scatter[work] = statistics.stdev(map(math.log, timings))
        if work is Work.SAVE and len(self._timings[Work.EVAL]) <= 2:
            # Until it has timings of its own, an evaluation is taken to be as unsteady as a save.
            self._scatter[Work.EVAL] = self._scatter[Work.EXPORT] = self._scatter[work]

    def revise(self, work: Work, secs: float) -> None:
        """Puts one figure in place of all timings."""
        self.forget(work)
        self.note(work, secs)

    def forget(self, work: Work) -> None:
        """Its next timing is of other work, and so is neither a freeze nor scatter."""
        self._timings[work] = []

    def note_slowdown(self, factor: float) -> None:
        """Says how much slower than at their best the steps are."""
        factor = min(factor, _MOST_SLOWDOWN) if factor > _LEAST_SLOWDOWN else 1.0
        if factor != self._slowdown:
            self._slowdown = factor
            for work in Work:
                self._weigh(work)

    def note_hook_secs(self, secs: float) -> None:
        """Records a loop's pause and hooks. What has come twice may come with the last loop."""
        self._longest_hook_secs = sorted([*self._longest_hook_secs, secs])[1:]

    def expected(self, work: Work) -> float:
        """What this job's own timings say that it takes now."""
        return self._expected[work]

    def last(self, work: Work) -> float:
        """What it took when it was last timed, unless that was a freeze."""
        return min(self._timings[work][-1].secs, self._expected[work]) if self._timings[work] else 0

    def is_guessed(self, work: Work) -> bool:
        """Whether the steps have slowed down since it was last timed."""
        timings = self._timings[work]
        return bool(timings) and self._slowdown > _LEAST_SLOWDOWN * timings[-1].slowdown

    def secs(self, time_limit: float, *, save: bool = True, evaluate: bool = True) -> float:
        """This worker's reserve, if the last hooks, the export and the work named are to come."""
        works = [Work.BEST, Work.LAST_HOOKS, Work.EXPORT, Work.LOGS]
        works += [Work.SAVE] * self.later_saves
        works += [Work.GOING_BACK, Work.SAVE, Work.HOOK_STATE] if save else []
        works += [Work.SAVE] if save and self.has_save_in_flight else []
        if evaluate and self.holds_evaluation:
            works += [Work.EVAL_COMPILE, *[Work.EVAL] * (1 + self.evaluates_twice)]
        likely = _CAUTION * sum(map(self._feared, works))
        for_scatter = _CAUTION * sum(
            self._feared(work) * math.expm1(_SCATTER_SIGMAS * self._scatter[work]) for work in works
        )
        secs = likely + min(for_scatter, _MOST_FOR_SCATTER * time_limit)
        if evaluate:
            secs += _CAUTION * min(self._longest_hook_secs) + OVERRUN_SECS
        return secs + _MARGIN_SECS + self._fixed_secs

    @property
    def rescue_secs(self) -> float:
        """What it takes to save and leave, with nothing else done."""
        saves = [Work.SAVE] * (1 + self.has_save_in_flight)
        return _CAUTION * sum(map(self._feared, (*saves, Work.HOOK_STATE, Work.LOGS)))

    def _feared(self, work: Work) -> float:
        expected = self._expected[work]
        return expected + self._trust * max(0.0, self._remembered.get(work, 0.0) - expected)

    def _weigh(self, work: Work) -> list[float]:
        """Works out what is expected, and returns the timings that it rests on."""
        scaled = [secs * max(1, self._slowdown / then) for secs, then in self._timings[work]]
        timings = _without_a_freeze(scaled) if scaled else []
        self._expected[work] = max(timings, default=0.0)
        return timings


def _without_a_freeze(timings: list[float]) -> list[float]:
    """After a rehearsal alone, a long timing is believed: real work may differ from it."""
    *others, longest = sorted(timings)
    is_doubted = len(others) > 1 or (others and timings[-1] != longest)
    return others if is_doubted and longest > _FREEZE * others[-1] else timings
