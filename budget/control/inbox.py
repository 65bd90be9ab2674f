"""The one way in for whatever asks something of a job."""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable

from budget.control.signals import Signals
from budget.log import logger
from budget.stops import Stop
from budget.store.mailbox import Action, Answer
from budget.text import printable
from budget.timing import slurm
from budget.timing.clock import Clock
from budget.timing.deadline import Deadline


@dataclasses.dataclass(frozen=True)
class Order:
    """A request from another process, which waits for a `reply`."""

    action: Action
    secs: float
    reply: Callable[[Answer], None]


@dataclasses.dataclass(frozen=True)
class Requests:
    """What has been asked of this worker.

    Attributes:
        end: Ends the run.
        stop: Ends this job: a failure, a signal, a pause, a lost device, or its time limit.
        save, save_behind: A save that training waits for, and one that it need not.
        order: The next that is to be carried out.
    """

    end: Stop | None
    stop: Stop | None
    save: bool
    save_behind: bool
    order: Order | None


class Inbox:
    """Takes requests from signals, hooks, callbacks, the TPU monitor and other processes.

    Any thread may post, and any may look. The main loop looks before each loop, and
    acts on a request once all workers have agreed on it.

    Attributes:
        failure: The first error of a hook or of the input. It is raised once the job has saved.
    """

    def __init__(self, clock: Clock, signals: Signals, deadline: Deadline) -> None:
        self._clock = clock
        self._signals = signals
        self._deadline = deadline
        self._lock = threading.RLock()  # A user's signal handler may post while it is held.
        self._end: Stop | None = None
        self._wants_save = self._wants_save_behind = False
        self._orders: collections.deque[Order] = collections.deque()
        self._posted: set[Action] = set()
        self.device_is_lost = False
        self.failure: BaseException | None = None

    def end_run(self, why: Stop) -> None:
        with self._lock:
            self._end = self._end or why

    def save(self) -> None:
        with self._lock:
            self._wants_save = True

    def save_behind(self) -> None:
        with self._lock:
            self._wants_save_behind = True

    def take_save(self) -> None:
        with self._lock:
            self._wants_save = self._wants_save_behind = False

    def post(self, order: Order) -> None:
        with self._lock:
            self._posted.add(order.action)
            if order.action is Action.STOP:
                self.end_run(Stop.REQUESTED)
            elif order.action is not Action.PAUSE:
                self._orders.append(order)

    def take_order(self) -> Order | None:
        """The one that `requests` has shown, if it was this worker's."""
        return self._orders.popleft() if self._orders else None

    @property
    def is_waiting(self) -> bool:
        """Whether something waits for the loop in hand to end."""
        return self._wants_save or bool(self._orders) or Action.STOP in self._posted

    def lose_device(self) -> None:
        self.device_is_lost = True

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self.failure = self.failure or error
            if error is not self.failure:
                logger.error("After the first error came another: %s", printable(repr(error)))

    def limit_time(self, secs: float) -> bool:
        """Adds a time limit, `secs` from now, and returns whether it is the earliest."""
        with self._lock:
            is_earliest = secs < self._deadline.time_left
            self._deadline.limit(self._clock.now() + secs, Stop.TIME_BUDGET)
            return is_earliest

    def follow_slurm(self) -> float:
        """Asks Slurm for its limit again. See `Deadline.follow_slurm`."""
        end = slurm.ask_for_the_end()
        with self._lock:
            return self._deadline.follow_slurm(end)

    @property
    def urgent_stop(self) -> Stop | None:
        """A stop that does not wait for an evaluation: a failure, a signal, a pause or a loss."""
        if self.failure:
            return Stop.ERROR
        paused = Stop.PAUSED if Action.PAUSE in self._posted else None
        return self._signals.poll() or (Stop.PREEMPTED if self.device_is_lost else paused)

    def stop(self, step_secs: float | None = None) -> Stop | None:
        """An urgent stop or, if no step of this length fits any more, the time limit."""
        time_is_up = not self._deadline.steps_that_fit(step_secs, self._deadline.cutoff())
        return self.urgent_stop or (self._deadline.stop if time_is_up else None)

    def requests(self, step_secs: float | None) -> Requests:
        """Each stays asked for: a save until one begins, and an order until it is taken."""
        with self._lock:
            saves, order = (
                (self._wants_save, self._wants_save_behind),
                next(iter(self._orders), None),
            )
            return Requests(self._end, self.stop(step_secs), *saves, order)
