"""The command line of `step-budget-control`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from budget.console import render
from budget.control.client import Client, why_not_live
from budget.control.presence import Presence
from budget.errors import UsageError, read_named, shown
from budget.log import flush_streams, say
from budget.options import values
from budget.stops import Stop
from budget.store.files import Location
from budget.store.mailbox import Action
from budget.text import printable
from budget.timing.clock import Clock
from budget.timing.durations import parse_duration

_HELP = """\
actions:
  status        how the job stands
  extend TIME   move the limit that would end it, such as by 30m or -10m
  checkpoint    save now, and go on
  evaluate      evaluate now, and go on
  pause         save, and exit with 76; the same command resumes
  stop          finish the run: saved, evaluated, and status 0"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{printable(message)}. Example: {self.prog} runs/mine extend 30m")


def main(arguments: Sequence[str], clock: Clock | None = None) -> int:
    clock = clock or Clock()
    try:
        options = _parse(arguments)
        root = Location.at(values.path(options.folder))
        try:
            if options.action == "status":
                return _show(root, clock, as_json=options.json, watch=options.watch)
            client = Client(root, options.timeout, clock)
            say(client.ask(Action(options.action), options.secs), sys.stdout)
            return 0
        except OSError as error:
            raise UsageError(f"Cannot use {root.url!r}: {error.strerror or error}.") from None
    except UsageError as error:
        say(f"error: {error}", sys.stderr)
        return 1
    except KeyboardInterrupt:
        return Stop.INTERRUPTED.status


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        "step-budget-control",
        description="Shows or steers the job that is live in a model_dir.",
        epilog=_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("folder", metavar="DIR", help="the model_dir of a run")
    parser.add_argument("action", metavar="ACTION", help="see below")
    parser.add_argument("time", metavar="TIME", nargs="*", default=[], help="for extend")
    parser.add_argument("--json", action="store_true", help="status: print JSON")
    parser.add_argument("--watch", action="store_true", help="status: follow the job to its end")
    parser.add_argument(
        "--timeout", default="2m", metavar="TIME", help="for the job to take a request [2m]"
    )
    # After a space, argparse does not take a negative time for an option.
    options = parser.parse_intermixed_args([re.sub(r"^-(?=[\d.])", " -", a) for a in arguments])
    options.action = read_named("ACTION", values.one_of("status", *Action), options.action)
    options.timeout = read_named("--timeout", parse_duration, options.timeout)
    options.secs, time = 0.0, " ".join(options.time).strip()
    if options.action == Action.EXTEND:
        unsigned = time[1:] if time.startswith(("+", "-")) else time
        size = read_named("extend", parse_duration, unsigned)
        options.secs = -size if time.startswith("-") else size
    elif time:
        parser.error(f"{options.action} takes nothing more, got {shown(time)}")
    if (options.json or options.watch) and options.action != "status":
        parser.error(f"--json and --watch are for status, not for {options.action}")
    return options


def _show(root: Location, clock: Clock, *, as_json: bool, watch: bool) -> int:
    """The exit status says whether a job was there when first asked."""
    console, found = Console(), Presence.at(root, clock)
    status = 0 if found.is_live or found.is_starting else 1
    redraws = watch and not as_json and sys.stdout.isatty()
    with Live(console=console, auto_refresh=False) if redraws else contextlib.nullcontext() as live:
        while True:
            if as_json:
                print(json.dumps(_document(found), indent=None if watch else 2), flush=True)
            elif live:
                live.update(_picture(found, root.url), refresh=True)
            else:
                console.print(_picture(found, root.url))
            if not (watch and (found.is_live or found.is_starting)):
                return status
            clock.sleep(2.0 if root.is_local else 10.0)
            found = Presence.at(root, clock)


def _picture(found: Presence, url: str) -> RenderableType:
    if not (found.is_live and (beat := found.heartbeat)):
        return Text(why_not_live(found, url))
    age = found.heartbeat_age_secs
    grid = render(dataclasses.replace(beat.status, time_left=max(0, beat.status.time_left - age)))
    who = f"{beat.status.phase.value}, process {beat.pid} on {printable(beat.host)}"
    grid.add_row("Job", Text(f"{who}, heartbeat {age:.1f}s ago"))
    return grid


def _document(found: Presence) -> dict[str, Any]:
    summary, beat = found.summary, found.heartbeat.as_json() if found.heartbeat else {}
    return {
        "live": found.is_live or found.is_starting,
        "step": summary and summary.step,
        **beat.get("status", {}),
        **({"phase": "starting"} if found.is_starting else {}),
        "saved_step": summary and summary.saved_step,
        "stop_reason": summary and summary.stop_reason,
        "host": beat.get("host"),
        "pid": beat.get("pid"),
        "heartbeat_age_secs": round(found.heartbeat_age_secs, 3) if beat else None,
    }


def run() -> None:
    status = main(sys.argv[1:])
    flush_streams()
    sys.exit(status)
