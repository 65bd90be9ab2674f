"""What to change so that more of the time trains. Each piece is a kind and a text."""

from __future__ import annotations

from collections.abc import Iterator

from budget.report.figures import Figures
from budget.timing.durations import format_secs

# Shares of the working time, which leaves out start-up and compiling, that are worth a remark.
_TOO_MUCH = {"checkpoint": 0.1, "eval": 0.2, "hooks": 0.2, "lost": 0.1, "rewinds": 0.1}
_WORTH_SAVING_SECS = 1.0
_TOO_MUCH_OVERHEAD = 0.1
# Loops of one size do not show the cost of a call. Below this, it matters on any device.
_TOO_SHORT_SECS = 0.02
_TOO_MUCH_COMPILING = 0.1
_TOO_MUCH_WAITING = 0.25
# Past this share of waiting, the time of a step alone is too small a rest to be known well.
_SURELY_INPUT = 0.98
# These two are shares of the whole run's time.
_TOO_MUCH_REPLAY = 0.1
_TOO_MUCH_START_UP = 0.25
_NOTICEABLE_SECS = 3.0
# Every run saves and evaluates once at its end, and compiles a few times at each start.
_OFTEN = 3
_MANY_LOOPS = 10
# Of what may cut a loop short, these and hooks fall due as often as the user says.
_SCHEDULED = ("eval", "checkpoint", "epoch", "trigger")


def advise(figures: Figures) -> list[tuple[str, str]]:
    hooks = list(_single_step_hooks(figures))
    # With such a hook, the cost of the calls is its symptom, and a longer target would not help.
    recompiling = list(_recompiling(figures))
    return [
        *_input_bound(figures),
        *_replay(figures),
        *_start_up(figures, counts_compiling=not recompiling),
        *(hooks or _short_loops(figures)),
        *_large_shares(figures),
        *recompiling,
    ]


def _input_bound(figures: Figures) -> Iterator[tuple[str, str]]:
    if (share := figures.input_wait_share) > _TOO_MUCH_WAITING:
        gain = (
            f"{1 / (1 - share):.1f} x"
            if share < _SURELY_INPUT
            else f"over {1 / (1 - _SURELY_INPUT):.0f} x"
        )
        fix = (
            "The data is in arrays already: use smaller types, or a host with more cores."
            if figures.options.get("the number of examples")
            else "Find the slow part of the input, and cache it or run it in parallel. Arrays "
            "are fastest, if the data fits."
        )
        yield (
            "input_bound",
            f"The steps waited for their input for {share:.0%} of the training time. Input that "
            f"kept up would give {gain} the steps. {fix}",
        )


def _replay(figures: Figures) -> Iterator[tuple[str, str]]:
    secs = figures.replay_secs
    if secs > max(_NOTICEABLE_SECS, _TOO_MUCH_REPLAY * figures.elapsed_secs):
        fix = (
            "Give arrays, a PyDataset, or `train` as a function of the first step"
            if figures.loop_form
            else "Give data that can skip to its place, or that stores it"
        )
        if figures.restarts and figures.options.get("data_resume") != "restart":
            fix += ", or use --data_resume=restart if the order may change"
        yield (
            "replay",
            f"Moving the data back to its place took {_cost(secs, figures)}. Without that, "
            f"{_gain(secs, figures)}. {fix}.",
        )


def _start_up(figures: Figures, *, counts_compiling: bool) -> Iterator[tuple[str, str]]:
    secs = figures.time_secs["startup"] + counts_compiling * figures.time_secs["compile"]
    is_a_real_run = figures.time_secs["train"] > _NOTICEABLE_SECS or figures.restarts
    if is_a_real_run and secs > max(_NOTICEABLE_SECS, _TOO_MUCH_START_UP * figures.elapsed_secs):
        fix = ""
        if figures.loop_form and figures.options.get("compile_cache") == "off":
            fix = " Without --compile_cache=off, later jobs would compile less."
        yield (
            "start_up",
            f"Starting and compiling took {_cost(secs, figures)}, and each job pays that again. "
            f"With jobs twice as long, {_gain(secs / 2, figures)}.{fix}",
        )


def _cost(secs: float, figures: Figures) -> str:
    return f"{format_secs(secs)}, {secs / figures.elapsed_secs:.0%} of the run's time"


def _gain(secs: float, figures: Figures) -> str:
    goodput = (figures.time_secs["train"] + secs) / figures.elapsed_secs
    return f"{goodput:.0%} of the time would train, in place of {figures.goodput:.0%}"


def _single_step_hooks(figures: Figures) -> Iterator[tuple[str, str]]:
    for cut, count in figures.cut_by.items():
        most = count >= max(_MANY_LOOPS, figures.loops / 2) and figures.step < 2 * figures.loops
        if cut.startswith("hook:") and most:
            yield (
                "one_step_hook",
                f"Hook {cut.removeprefix('hook:')!r} forces one-step loops ({count:,} of "
                f"{figures.loops:,}). Give it a trigger, such as SeveralIteration(100), or move "
                "its work to after_loop.",
            )


def _short_loops(figures: Figures) -> Iterator[tuple[str, str]]:
    secs = figures.time_secs["train"] + figures.time_secs["other"]
    share = min(1.0, figures.call_overhead_secs * figures.loops / secs) if secs else 0.0
    measured = share > _TOO_MUCH_OVERHEAD
    if figures.loops < _MANY_LOOPS or not (measured or figures.median_loop_secs < _TOO_SHORT_SECS):
        return
    cut, count = next(iter(figures.cut_by.items()), ("", 0))
    target = round(max(0.5, 100 * figures.call_overhead_secs), 1)
    if count > figures.loops / 2 and (cut in _SCHEDULED or cut.startswith("hook:")):
        fix = f"Most are cut short by `{cut}`: have it fall due less often."
    elif not figures.target_secs:
        fix = "Raise --steps_per_loop, or use --target_loop_secs in its place."
    elif figures.target_secs < target:
        fix = f"Raise --target_loop_secs to {target}."
    else:
        return
    cost = f"takes {share:.0%}" if measured else "is likely to take much"
    yield (
        "short_loops",
        f"Loops last only {format_secs(figures.median_loop_secs)}, so call overhead {cost} of "
        f"their time. {fix}",
    )


def _large_shares(figures: Figures) -> Iterator[tuple[str, str]]:
    rewound = _rewound_secs(figures)
    secs = figures.time_secs | {"rewinds": rewound, "lost": figures.time_secs["lost"] - rewound}
    working = figures.elapsed_secs - secs["startup"] - secs["restore"] - secs["compile"]
    is_auto = figures.options.get("checkpoint_every") == "auto"  # It loses the least there can be.
    save_less = "Lengthen --checkpoint_every, or use a faster disk."
    save_more = "Shorten --checkpoint_every, or use auto."
    evaluate_less = "Lengthen --eval_every"
    if figures.has_a_trainer:
        save_less = "Have the trainer save less often, or use a faster disk."
        save_more = "Have the trainer save more often."
        evaluate_less = "Have the trainer evaluate less often"
    elif is_auto:
        save_less = "Use a faster disk."
    remarks = {
        "checkpoint": (
            figures.saves >= _OFTEN + figures.restarts,
            f"{figures.saves:,} checkpoints took",
            save_less,
        ),
        "eval": (
            figures.evaluations >= _OFTEN + figures.restarts,
            f"{figures.evaluations:,} evaluations took",
            f"{evaluate_less}, or use a smaller validation set.",
        ),
        "hooks": (
            figures.loops >= _MANY_LOOPS,
            "Hooks and callbacks took",
            "Have the slow ones act less often.",
        ),
        "lost": (not is_auto, "Work lost to restarts took", save_more),
        "rewinds": (
            figures.learning.diverged is None,  # Else there is advice on their cause already.
            "Work lost to rewinds took",
            "Look for bad input at the steps where they began.",
        ),
    }
    for category, (recurs, what, fix) in remarks.items():
        if recurs and secs[category] > max(_TOO_MUCH[category] * working, _WORTH_SAVING_SECS):
            spent = f"{format_secs(secs[category])}, {secs[category] / working:.0%}"
            yield (category, f"{what} {spent} of the time after start-up. {fix}")


def _rewound_secs(figures: Figures) -> float:
    """The part of `lost` that is due to rewinds. Beside restarts, it can only be estimated."""
    secs = figures.time_secs
    if not (figures.rewinds and figures.restarts):
        return secs["lost"] if figures.rewinds else 0.0
    steps = sum(rewind["found_at"] - rewind["back_to"] for rewind in figures.rewinds)
    step_secs = (secs["train"] + secs["eval"] + secs["hooks"]) / max(1, figures.step)
    return min(secs["lost"], steps * step_secs)


def _recompiling(figures: Figures) -> Iterator[tuple[str, str]]:
    starts = 1 + figures.restarts + figures.cut_by.get("stage", 0)
    secs = figures.time_secs["compile"]
    if (
        figures.compiled_loops > _OFTEN * starts
        and secs > _TOO_MUCH_COMPILING * figures.elapsed_secs
    ):
        # On JAX, `graph` is one more name for a compiled step.
        has_xla = figures.loop_form not in (None, "graph", "eager")
        can_leave_it = has_xla and "jax version" not in figures.options
        yield (
            "recompiling",
            f"{figures.compiled_loops:,} loops compiled, which took {format_secs(secs)}. Each new "
            "batch shape compiles again: pad batches to one shape"
            + (", or use --loop_form=graph." if can_leave_it else "."),
        )
