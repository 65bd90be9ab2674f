"""Two made-up workers in one `model_dir`, each with its own engine, thread and manual clock.

They meet wherever real workers wait for each other: to agree, to train and to evaluate. Real ones
would hang if they came to different meetings, or if one never came. These raise `OutOfStep`.
"""

import contextlib
import functools
import shutil
import threading
import traceback
from pathlib import Path

import budget
from tests.simulation import Device, Killed, Simulation, contents

PACKAGE = str(Path(budget.__file__).parent)
MOST_CALLS = 5000  # Ends a job that would go on for ever.
PATIENCE_SECS = 120  # Only keeps a hang from holding up the tests.


class OutOfStep(BaseException):
    """Not an `Exception`, so that the engine cannot swallow it."""


class PeerKilled(ConnectionError):
    pass


class Signals:
    owns_process = False
    stop = None

    def caught(self):
        return contextlib.nullcontext()

    def poll(self):
        return self.stop


class Link:
    """Gives each of two threads what the other has sent, or None once the other has ended."""

    def __init__(self, compares_places):
        self.changed = threading.Condition()
        self.sent, self.ended = ([], []), [False, False]
        self.compares_places = compares_places
        self.killed = {}  # By index. For the chief, what `model_dir` held just then.

    def exchange(self, index, message):
        mine, theirs = self.sent[index], self.sent[1 - index]
        with self.changed:
            mine.append(message)
            self.changed.notify_all()
            self.changed.wait_for(lambda: len(theirs) >= len(mine) or self.ended[1 - index])
            return theirs[len(mine) - 1] if len(theirs) >= len(mine) else None

    def leave(self, index):
        with self.changed:
            self.ended[index] = True
            self.changed.notify_all()


class Worker(Device):
    """A device that cannot be interrupted, and works in step with its peer.

    Args:
        clock_speed: How many of its clock's seconds pass in a true second.
        head_start: How long its clock has run when the true time is 0.
        date_error: How far its idea of the date is off, in seconds.
        seek_secs: What it costs to replay one batch.
        events: Maps a count of calls to something that befalls the worker just before the next.

    Attributes:
        calls: What the engine has asked of it, which must be the same on both workers.
    """

    can_interrupt = False

    def __init__(
        self,
        clock,
        link,
        index,
        signals,
        *,
        clock_speed=1.0,
        head_start=0.0,
        date_error=0.0,
        seek_secs=0.0,
        events=None,
        **costs,
    ):
        super().__init__(clock, **costs)
        self.link, self.index, self.is_chief = link, index, index == 0
        self.clock_speed, self.head_start, self.seek_secs = clock_speed, head_start, seek_secs
        self.events = dict(events or {})
        self.signals, self.calls = signals, []
        true_date = clock.wall
        clock.wall = lambda: true_date() + date_error
        clock.advance(head_start)

    def note(self, *call):
        if event := self.events.pop(len(self.calls), None):
            event(self)
        if self.index in self.link.killed:
            raise Killed
        self.calls.append(call)
        if len(self.calls) > MOST_CALLS:
            raise OutOfStep(f"The job does not end: {self.calls[-6:]}")

    def meet(self, values=()):
        """Waits for the peer to finish the same call, and returns the peer's `values`."""
        stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]
        site = self.calls[-1], [place for place in stack if place[0].startswith(PACKAGE)]
        arrival = (self.clock.now() - self.head_start) / self.clock_speed
        message = self.link.exchange(self.index, (site, arrival, values))
        if message is None:
            if self.link.killed:
                raise PeerKilled
            raise OutOfStep(f"Worker {self.index} waits at {site}, and the other has ended.")
        their_site, their_arrival, their_values = message
        if their_site != site and self.link.compares_places:
            raise OutOfStep(f"Worker {self.index} is at {site}, and the other at {their_site}.")
        self.clock.advance(max(0.0, their_arrival - arrival) * self.clock_speed)
        return their_values

    def agree(self, values):
        self.note("agree")
        return [min(pair) for pair in zip(values, self.meet(list(values)), strict=True)]

    def train(self, steps):
        self.note("train", self.step, steps)
        loop = super().train(steps)
        self.meet()
        return loop

    def evaluate(self, first, count):
        self.note("evaluate", self.step, first, count)
        loop = super().evaluate(first, count)
        self.meet()
        return loop

    def interrupt(self):
        """Does nothing: a worker that left a call early would hang the other."""

    def save(self, folder):
        self.note("save", self.step)
        super().save(folder)

    def seek(self, step):
        for done in range(0, step if self.seek_secs else 0, 20):
            self.note("seek", done)
            yield done
            self.clock.advance(min(20, step - done) * self.seek_secs)


WORKER_OPTIONS = Worker.__init__.__kwdefaults__.keys()


def signal(stop):
    return lambda worker: setattr(worker.signals, "stop", stop)


def kill(worker):
    worker.link.killed[worker.index] = contents() if worker.is_chief else None


class Member(Simulation):
    """One worker's job. It ends with a `result` or an `error`."""

    result = error = None

    def __init__(self, link, index, **options):
        own = {name: options.pop(name) for name in WORKER_OPTIONS if name in options}
        signals = Signals()
        device = functools.partial(Worker, link=link, index=index, signals=signals, **own)
        super().__init__(device=device, host={"signals": signals}, verbose=None, **options)

    def work(self):
        try:
            self.run()
        except BaseException as error:
            self.error = error
        finally:
            self.device.link.leave(self.device.index)


def run_pair(chief, other, *, compares_places=True, **shared):
    """Runs one job on each worker, with the options of `Simulation` and `Worker`. Returns both.

    Without `compares_places`, workers that come to different agreements meet, as real ones do.
    """
    link = Link(compares_places)
    pair = [Member(link, index, **shared | own) for index, own in enumerate([chief, other])]
    threads = [threading.Thread(target=member.work, daemon=True) for member in pair]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE_SECS)
        assert not thread.is_alive(), "A worker hangs."
    for member, peer in (pair, reversed(pair)):
        if not isinstance(member.error, Killed | PeerKilled | budget.UsageError | None):
            raise member.error from peer.error
    if 0 in link.killed:
        # A killed chief does none of the closing work that an exception leads to.
        shutil.rmtree("run", ignore_errors=True)
        for path, content in link.killed[0].items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(content)
    return pair
