"""Watches over host calls from another thread: it interrupts them, or gives up on them."""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator

from budget.control.inbox import Inbox
from budget.log import logger
from budget.stops import Stop
from budget.timing.clock import Clock
from budget.timing.deadline import Deadline
from budget.timing.durations import format_secs

# With no stall_timeout, a call may take this long, or 20 times its expected time if that is
# more. Compiling a large model takes minutes.
_DEFAULT_PATIENCE_SECS = 1800.0
_PATIENCE_FACTOR = 20
# How long a call may go on once its device is known to be gone, or its machine is about to be.
_GRACE_SECS = 5.0
# What has been slow before adds twice its time, up to this. Schedulers kill after 30 s.
_MOST_UNFORESEEN_SECS = 7.5
# After a signal, a loop that waits for input gets this long.
_INPUT_GRACE_SECS = 2.0
# What is not routine, such as a save or a wait for a peer, gets this many times as long.
_LENIENCE = 10
# To write a summary takes the first of these at most, and to end a large process the second.
_LAST_WORDS_SECS = 0.3
_DYING_SECS = 0.4


@dataclasses.dataclass(kw_only=True)
class Call:
    """Work that may hang.

    Attributes:
        routine: Whether each loop or evaluation makes such a call.
        expected_secs: How long all of it should take. Infinite for one that cannot stall.
        answers_in: How long it should take to return once it is interrupted.
        cutoff: When to interrupt it. One with a cutoff is also interrupted on a signal.
        yields: Whether a request that waits for it interrupts it too.
        is_whole: Whether the training state could be saved while it hangs.
        waits_for_input: Finds out the same of a loop. It may block.
        compiled: Set before it returns, if its time says nothing of the calls to come.
    """

    routine: bool = False
    expected_secs: float = 0.0
    answers_in: float = 0.0
    cutoff: float | None = None
    yields: bool = False
    is_whole: bool = False
    waits_for_input: Callable[[], bool] | None = None
    compiled: bool = False
    is_reported: bool = False
    interrupting: threading.RLock = dataclasses.field(default_factory=threading.RLock)


@dataclasses.dataclass(frozen=True)
class Exit:
    """How a binary leaves when its training thread is stuck. A library call has no way out.

    Attributes:
        status: The exit status for a stop. It must not block.
        last_words: Saves what it can, given the call that hangs, and writes the summary.
    """

    status: Callable[[Stop], int]
    last_words: Callable[[Stop, Call | None], None]


class Watch:
    """Its own thread only looks and decides. Whatever could block or fail is done aside."""

    def __init__(
        self,
        clock: Clock,
        inbox: Inbox,
        deadline: Deadline,
        interrupt: Callable[[], None],
        stall_timeout: float | None,
    ) -> None:
        self._clock = clock
        self._inbox = inbox
        self._deadline = deadline
        self._interrupt = interrupt
        self._stall_timeout = stall_timeout or 0.0
        self._exit: Exit | None = None
        self._call: Call | None = None
        self._active_at = 0.0
        self._longest_secs = 0.0  # That a loop, an evaluation or a hook has taken unforeseen.
        self._signalled_at = math.inf
        self._aside: set[str] = set()
        self._leaving: tuple[float, int] | None = None
        self._lock = threading.RLock()  # Held only to change `_call` or `_leaving`.
        self._leaver: threading.Thread | None = None

    def watching(
        self, way_out: Exit | None, poll_secs: float
    ) -> contextlib.AbstractContextManager[None]:
        self._exit, self._active_at = way_out, self._clock.awake()
        return self._clock.every(poll_secs, self._poll)

    @contextlib.contextmanager
    def watched(self, call: Call) -> Iterator[None]:
        """A call that returns inside another is a sign of life from that one too."""
        with self._unless_leaving():
            outer, self._call, self._active_at = self._call, call, self._clock.awake()
        try:
            yield
        finally:
            with self._unless_leaving():
                now, foreseen = self._clock.awake(), call.expected_secs if call.routine else 0.0
                if (call.routine or call.is_whole) and not call.compiled:
                    secs = min(now - self._active_at - foreseen, _MOST_UNFORESEEN_SECS)
                    self._longest_secs = max(self._longest_secs, secs)
                self._call, self._active_at = outer, now
            with call.interrupting:  # One that is under way must not reach the next call.
                pass

    @contextlib.contextmanager
    def _unless_leaving(self) -> Iterator[None]:
        """A stuck call may return after all. By then the state belongs to the thread that saves."""
        with self._lock:
            if not self._leaving or threading.current_thread() is self._leaver:
                yield
                return
        threading.Event().wait()

    def _poll(self) -> None:
        self._clock.awake()  # This is what tells a frozen process from a silent call.
        if self._leaving:
            at, status = self._leaving
            if self._clock.now() >= at:
                os._exit(status)
            return
        urgent, call = self._inbox.urgent_stop, self._call
        if urgent and self._signalled_at == math.inf:
            self._signalled_at = self._clock.awake()
            again = " Ctrl-C again leaves at once." if urgent is Stop.INTERRUPTED else ""
            if urgent is not Stop.ERROR:  # The error speaks for itself, and may allow no save.
                self._say(f"Stopping ({urgent.reason}): saving after the step in hand.{again}")
        if call:
            self._interrupt_if_wanted(call, urgent)
            self._look_for_a_stall(call)
        if self._exit:
            self._look_for_a_way_out(call, urgent)

    def _interrupt_if_wanted(self, call: Call, urgent: Stop | None) -> None:
        if call.cutoff is None or self._inbox.device_is_lost:
            return
        if urgent or (call.yields and self._inbox.is_waiting) or self._clock.now() >= call.cutoff:
            # Asked again at each poll, so it cannot be lost to a call that is only just starting.
            self._do_aside("interrupt", lambda: self._interrupt_that(call))

    def _interrupt_that(self, call: Call) -> None:
        with call.interrupting:
            if self._call is call:
                self._interrupt()

    def _look_for_a_stall(self, call: Call) -> None:
        lenience = 1 if call.routine else _LENIENCE
        patience = lenience * self._stall_timeout or max(
            _DEFAULT_PATIENCE_SECS, _PATIENCE_FACTOR * call.expected_secs
        )
        if call.is_reported or call.expected_secs == math.inf:
            return
        if self._inbox.device_is_lost and self._ignored_secs > lenience * _GRACE_SECS:
            call.is_reported = True
            why = "The device is gone and its call does not return. Nothing more is saved."
            self._give_up(Stop.PREEMPTED, call, why)
        elif self._clock.awake() - self._active_at > patience:
            call.is_reported = True
            why = (
                f"Stalled: a host call has been silent for {format_secs(patience)} (stall_timeout)."
            )
            self._give_up(Stop.STALLED, call, why)

    def _look_for_a_way_out(self, call: Call | None, urgent: Stop | None) -> None:
        deadline, answers_in = self._deadline, call.answers_in if call else 0.0
        to_spare = deadline.hard_at - _DYING_SECS - _LAST_WORDS_SECS - self._clock.now()
        must_save_now = to_spare <= deadline.reserve.rescue_secs
        # Ctrl-C can be pressed again, and SIGUSR1 only warns. The others are followed by a kill.
        is_doomed = urgent in (Stop.PREEMPTED, Stop.HUNG_UP) and not self._inbox.device_is_lost
        grace = _GRACE_SECS + 2 * max(answers_in, self._longest_secs, deadline.reserve.rescue_secs)

        if to_spare <= 0 or (must_save_now and call and call.is_whole):
            why = "The time limit has come, and the work in hand has not ended."
            self._give_up(urgent or deadline.stop, call, why)
        elif urgent and is_doomed and self._ignored_secs > grace:
            self._give_up(urgent, call, f"The work in hand has not ended in {format_secs(grace)}.")
        elif must_save_now or self._ignored_secs > _INPUT_GRACE_SECS + 2 * answers_in:
            self._do_aside("probe", lambda: self._give_up_on_input(urgent or deadline.stop, call))

    def _give_up_on_input(self, stop: Stop, call: Call | None) -> None:
        if call and call.waits_for_input and call.waits_for_input():
            self._give_up(stop, call, "The input gives no further batch.")

    @property
    def _ignored_secs(self) -> float:
        """How long the training thread has shown no sign of life since a signal came."""
        return self._clock.awake() - max(self._signalled_at, self._active_at)

    def _give_up(self, stop: Stop, call: Call | None, why: str) -> None:
        way_out, deadline = self._exit, self._deadline
        with self._lock:
            if self._leaving or self._call is not call:
                return
            if way_out:
                allowed = self._clock.now() + _GRACE_SECS + 2 * deadline.reserve.rescue_secs
                self._leaving = min(allowed, deadline.hard_at - _DYING_SECS), way_out.status(stop)

        def explain_and_leave() -> None:
            self._leaver = threading.current_thread()
            try:
                logger.error("%s", why)
                if stop is Stop.STALLED:
                    faulthandler.dump_traceback(sys.__stderr__ or sys.stderr)
                if way_out:
                    way_out.last_words(stop, None if self._inbox.device_is_lost else call)
            finally:
                if self._leaving:
                    os._exit(self._leaving[1])

        self._clock.aside(explain_and_leave)

    def _say(self, warning: str) -> None:
        self._clock.aside(lambda: logger.warning("%s", warning))

    def _do_aside(self, name: str, action: Callable[[], None]) -> None:
        """At most one action of each name is under way."""

        def act() -> None:
            try:
                action()
            finally:
                self._aside.discard(name)

        if name not in self._aside:
            self._aside.add(name)
            self._clock.aside(act)
