"""Requests to a live job and its answers, as small files in `model_dir`."""

from __future__ import annotations

import dataclasses
import enum
import json
import os
import re

from budget.store.files import Location
from budget.store.formats import parse
from budget.timing.durations import MAX_SECS

_NAME = re.compile(r"\.(request|answer)-([0-9a-f]{1,40})\.json")
_MOST_BYTES = 4096


class Action(enum.StrEnum):
    EXTEND = "extend"
    CHECKPOINT = "checkpoint"
    EVALUATE = "evaluate"
    PAUSE = "pause"
    STOP = "stop"

    @property
    def ends_the_job(self) -> bool:
        return self in (Action.PAUSE, Action.STOP)


class Outcome(enum.StrEnum):
    TAKEN = "taken"
    DONE = "done"
    REFUSED = "refused"


@dataclasses.dataclass(frozen=True)
class Request:
    """`job` is the one that it is meant for, so that no later job acts on it."""

    job: str
    action: Action
    secs: float = 0.0


@dataclasses.dataclass(frozen=True)
class Answer:
    outcome: Outcome
    text: str = ""


class Mailbox:
    """A request and its answer share a ticket. Tickets sort by the time of asking."""

    def __init__(self, root: Location) -> None:
        self._root = root

    def tickets(self, kind: str) -> list[str]:
        """Of the files of one kind: `request` or `answer`."""
        matches = map(_NAME.fullmatch, self._root.names())
        return [match[2] for match in matches if match and match[1] == kind]

    def ask(self, request: Request, wall: float) -> str:
        ticket = f"{round(wall * 1e6):014x}{os.urandom(4).hex()}"
        self._write("request", ticket, request)
        return ticket

    def answer(self, ticket: str, answer: Answer) -> None:
        self._write("answer", ticket, answer)

    def read_request(self, ticket: str) -> Request | None:
        """None if the file is malformed."""
        try:
            found = self._read("request", ticket)
            request = Request(found["job"], Action(found["action"]), float(found.get("secs", 0)))
        except (ValueError, LookupError, TypeError, OverflowError):
            return None
        return request if abs(request.secs) <= MAX_SECS else None

    def read_answer(self, ticket: str) -> Answer | None:
        try:
            found = self._read("answer", ticket)
            return Answer(Outcome(found["outcome"]), str(found["text"]))
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            return None

    def discard(self, kind: str, ticket: str) -> None:
        self._file(kind, ticket).remove()

    def _file(self, kind: str, ticket: str) -> Location:
        return self._root / f".{kind}-{ticket}.json"

    def _write(self, kind: str, ticket: str, message: Request | Answer) -> None:
        self._file(kind, ticket).write(json.dumps(dataclasses.asdict(message)).encode())

    def _read(self, kind: str, ticket: str) -> dict:
        file = self._file(kind, ticket)
        if file.is_folder() or not 0 < file.size() <= _MOST_BYTES:
            raise ValueError(file.url)
        return parse(file.read())
