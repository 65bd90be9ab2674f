"""The front door for trainer binaries. Nothing here imports a framework before it must."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence

from absl import flags as absl_flags

from budget import log
from budget.control.host import Host
from budget.control.inbox import Inbox
from budget.control.signals import Signals
from budget.control.watch import Call, Exit, Watch
from budget.errors import DivergedError, Stopped, UsageError, shown
from budget.log import logger
from budget.options import flags, values
from budget.stops import Stop
from budget.timing.clock import Clock
from budget.timing.deadline import Deadline
from budget.timing.program_start import program_start
from budget.timing.reserve import Reserve
from tpu.backends import choice
from tpu.backends.tensorflow import startup
from tpu.options import FitOptions, SetupOptions
from tpu.task import Task

# The interpreter's exit cannot be rehearsed. It takes 0.2 s on two idle cores, with TensorFlow
# loaded and the collector frozen. A share of the budget is kept for it, within these bounds.
_EXIT_SHARE, _LEAST_EXIT_SECS, _MOST_EXIT_SECS = 0.025, 0.75, 1.25

_prefix: str | None = None


def define_flags(prefix: str = "") -> None:
    """Defines the flags that `train_from_flags` reads, each named `prefix` + its usual name."""
    global _prefix
    if _prefix == prefix and prefix + "time_budget" in absl_flags.FLAGS:
        return
    flags.define([FitOptions, SetupOptions], prefix, module_name=sys.argv[0])
    _prefix = prefix


def train_from_flags(make_task: Callable[[], Task], argv: Sequence[str] = ()) -> int:
    """Trains as the flags say, and returns the exit status. The budget began with the program.

    Args:
        make_task: Called under the strategy's scope, after the seed and precision are set.
        argv: What `absl.app.run` left of the command line. If given, strays in it are refused.
    """
    signals = Signals(owns_process=True)
    try:
        with signals.caught():
            return _train(make_task, argv, signals)
    except UsageError as error:
        log.say(f"error: {error}", sys.stderr)
        return 1
    except DivergedError as error:
        log.say(f"error: {error}", sys.stderr)
        return Stop.NON_FINITE.status
    except Stopped as stopped:
        return stopped.result.exit_status
    finally:
        # At exit the collector would walk all of TensorFlow's objects, for about a second.
        gc.freeze()
        log.flush_streams()


def _train(make_task: Callable[[], Task], argv: Sequence[str], signals: Signals) -> int:
    if _prefix is None or not absl_flags.FLAGS.is_parsed():
        raise UsageError("Call tpu.define_flags() and then absl.app.run() before train_from_flags.")
    if argv[1:]:
        raise UsageError(f"Unexpected argument {shown(argv[1])}: expected only --name=value flags.")
    options, setup = flags.read(FitOptions, _prefix), flags.read(SetupOptions, _prefix)
    if sys.stderr.isatty():  # There, absl's prefix would take most of each line.
        absl_flags.FLAGS.set_default("showprefixforinfo", False)
    if options.compile_cache == values.OFF:
        startup.turn_the_cache_off()
    clock, started_at = Clock(), program_start()
    exit_secs = max(_LEAST_EXIT_SECS, _EXIT_SHARE * (options.time_budget or math.inf))
    exit_secs = min(_MOST_EXIT_SECS, exit_secs)
    deadline = Deadline(
        clock, started_at, Reserve(exit_secs), options.time_budget, options.deadline
    )

    with contextlib.ExitStack() as watched:
        watch = Watch(
            clock, Inbox(clock, signals, deadline), deadline, lambda: None, options.stall_timeout
        )
        watched.enter_context(_watching_until_there_is_an_engine(watch, deadline))
        with _out_of_the_collectors_sight():
            with startup.quietly():
                backend = choice.settle(setup.backend)
            from tpu import assembly

            assembly.backend_named(backend)

        # Without a seed, a resumed job would shuffle differently, and each worker too.
        setup = dataclasses.replace(setup, seed=setup.seed or 0)

        def cancelled() -> Stop | None:
            with watch.watched(Call()):  # To wait for a TPU in the queue is no stall.
                return signals.poll()

        with watch.watched(Call()):
            chosen = assembly.set_up(backend, setup, clock, deadline.cutoff(), cancelled)
        if chosen is None:
            return (signals.poll() or Stop.INTERRUPTED).status
        logger.info("Building the model and its data.")
        with signals.caught(), chosen.scope():
            task = make_task()
        if not isinstance(task, Task):
            raise UsageError(f"make_task: expected it to return a tpu.Task, got {shown(task)}.")
        if task.backend == "jax" != backend:  # It was not told, and learns it only from the task.
            assembly.backend_named("jax").set_up(setup)
        host = Host(
            signals=signals,
            started_at=started_at,
            exit_secs=exit_secs,
            command=_command(options),
            hand_over=watched.close,
        )
        return assembly.run(task, options, host, clock, verbose=None).exit_status or 0


@contextlib.contextmanager
def _out_of_the_collectors_sight() -> Iterator[None]:
    """A framework's import makes a million lasting objects, which each full pass would walk."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _watching_until_there_is_an_engine(watch: Watch, deadline: Deadline) -> Iterator[None]:
    """An import, a connection or `make_task` may hang too. There is nothing to save yet."""

    def last_words(stop: Stop, _: object) -> None:
        if stop.is_time_limit:
            log.say(f"error: {deadline.too_small()}", sys.stderr)

    way_out = Exit(lambda stop: 1 if stop.is_time_limit else stop.status, last_words)
    with watch.watching(way_out, Host.poll_secs):
        yield


def _command(options: FitOptions) -> list[str]:
    """The command line that resumes this run."""
    installed = os.path.basename(sys.argv[0]) == "step-budget"
    command = ["step-budget", *sys.argv[1:]] if installed else list(sys.orig_argv)
    return command if options.model_dir else [*command, f"--{_prefix}model_dir={{model_dir}}"]
