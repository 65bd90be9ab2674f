"""Puts real training on a manual clock, through the front doors and the back ends' protocol."""

import functools

import budget
import tpu


def manual_clock(monkeypatch, program):
    """Each step that a `program` of this class runs moves the clock on.

    A step takes 10 ms, or what `clock.step_secs` says of its form. `clock.forms` lists those run.
    """
    clock, run = budget.ManualClock(), program.run
    clock.step_secs, clock.forms = {}, []

    def timed(self, form, cursor, count):
        ran = run(self, form, cursor, count)
        clock.forms += [] if form in clock.forms else [form]
        clock.advance(ran.steps * clock.step_secs.get(form, 0.01))
        return ran

    monkeypatch.setattr(program, "run", timed)
    for name in ("fit", "connect"):
        monkeypatch.setattr(tpu, name, functools.partial(getattr(tpu, name), clock=clock))
    return clock
