"""A binary with a made-up runner and a fault.

python program.py FAULT [NAME=VALUE ...]

With `signal=NUMBER`, it gets that signal as it begins to hang. Each moment of the time since then
is added to the file `ticks`.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time

import budget
from budget.control.host import Host
from budget.control.signals import Signals
from budget.store.files import Location
from budget.timing.clock import Clock
from tests.simulation import At, Device


class RacingClock(Clock):
    """Real threads, and time that stands still until something hangs."""

    secs = 0.0

    def now(self):
        return self.secs

    def advance(self, secs):
        pass

    def aside(self, action):
        """It also stands still while the job tries to save, unless that hangs too."""

        def paused():
            pauses.add(threading.current_thread())
            try:
                action()
            finally:
                pauses.discard(threading.current_thread())

        super().aside(paused)

    def awake(self):
        """The watch calls this at each poll, and so moves time on."""
        if hung and not pauses - hung:
            self.secs += 0.1
            with open("ticks", "a") as file:
                print(self.secs, file=file)
        return super().awake()


hung, pauses = set(), set()


def hang(*_):
    os.kill(os.getpid(), number)
    hung.add(threading.current_thread())
    threading.Event().wait()


class Faulty(Device):
    def train(self, steps):
        if fault in ("input", "step") and self.step + steps > 25:
            self.in_hand = super().train(25 - self.step).steps
            hang()
        if fault == "frozen" and self.step == 20:
            os.kill(os.getpid(), signal.SIGSTOP)
            clock.secs += 1000
            time.sleep(0.2)
        return super().train(steps)

    def steps_before_hang(self):
        return self.in_hand if fault == "input" else None

    def interrupt(self):
        if fault == "step":
            hang()


def break_the_store(engine):
    Location.sync = hang


def terminate_a_fork(engine):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM


if __name__ == "__main__":
    fault, *pairs = sys.argv[1:]
    options = dict(pair.split("=") for pair in pairs)
    number, clock = int(options.pop("signal", 0)), RacingClock()
    actions = {"hook": hang, "store": break_the_store, "fork": terminate_a_fork}
    engine = budget.Engine(
        Faulty(clock),
        hooks=[At(25, actions[fault])] if fault in actions else [],
        clock=clock,
        host=Host(signals=Signals(owns_process=True)),
        model_dir="run",
        max_steps=50,
        steps_per_loop=10,
        **options,
    )
    sys.exit(engine.run().exit_status)
