"""`summary.json`, which is also what a run returns, and the heartbeat in it."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from budget.errors import UsageError
from budget.records import EvalRecord, LoopRecord
from budget.status import Phase, Status
from budget.store.formats import FORMAT_VERSION, from_stored, parse, require_known_version, strict

SUMMARY = "summary.json"


@dataclasses.dataclass(frozen=True)
class Rehearsed:
    """What a job's rehearsal found, for later jobs that run under the same `conditions`.

    Attributes:
        step_secs: That job's step time, which says how fast its machine was. 0 until it has one.
    """

    conditions: str
    costs: dict[str, float]
    step_secs: float = 0.0

    @classmethod
    def from_json(cls, document: Any) -> Rehearsed | None:
        try:
            found = from_stored(cls, document)
            is_sound = math.isfinite(math.fsum([found.step_secs, *found.costs.values()]))
            return found if is_sound else None
        except (TypeError, AttributeError, ValueError):
            return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """How a run stands. `docs/reference.md` describes each field."""

    format_version: int = FORMAT_VERSION
    stop_reason: str | None = None
    finished: bool = False
    exit_status: int | None = None
    step: int = 0
    epoch: int = 0
    saved_step: int | None = None
    saves: int = 0
    metrics: dict[str, float | None] = dataclasses.field(default_factory=dict)
    loop_form: str | None = None
    accelerator_type: str | None = None
    goodput: float = 0.0
    elapsed_secs: float = 0.0
    time_secs: dict[str, float] = dataclasses.field(default_factory=dict)
    jobs: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    model_dir: str = ""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    exact: bool | None = None
    changes: list[str] = dataclasses.field(default_factory=list)
    best: dict[str, Any] | None = None
    rate_factor: float = 1.0
    trials: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    rewinds: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    input_wait_secs: float | None = None
    replay_secs: float = 0.0
    costs: dict[str, float] = dataclasses.field(default_factory=dict)
    rehearsed: dict[str, Any] | None = None
    checkpoint_every_secs: float | None = None
    record: dict[str, Any] | None = None
    live: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "metrics", strict(self.metrics))
        if self.best:
            object.__setattr__(self, "best", {**self.best, "metrics": strict(self.best["metrics"])})

    def to_json(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), indent=2, allow_nan=False).encode() + b"\n"

    @classmethod
    def from_json(cls, content: bytes, path: str) -> Result | None:
        """The summary in `content`, or None if it is damaged."""
        try:
            document = parse(content)
            require_known_version(document["format_version"], path)
            result = from_stored(cls, document)
            total = math.fsum(
                [result.elapsed_secs, *result.time_secs.values(), *result.costs.values()]
            )
            metrics = [*result.metrics.values(), *(result.best or {}).get("metrics", {}).values()]
            has_text = any(isinstance(value, str) for value in metrics)
            return result if math.isfinite(total) and not has_text else None
        except UsageError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Heartbeat:
    """
    Attributes:
        job: Drawn at random by each job. A request names it.
        at: When it was written, in seconds since 1970 on its host's clock.
        every_secs: How often it is written.
    """

    job: str
    host: str
    pid: int
    at: float
    every_secs: float
    status: Status

    def as_json(self) -> dict[str, Any]:
        document = strict(dataclasses.asdict(self))
        document["status"]["phase"] = self.status.phase.value
        return document

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Heartbeat:
        stored = document["status"]
        loop, evaluation = stored["loop"], stored["evaluation"]
        typed = {
            "phase": Phase(stored["phase"]),
            "loop": loop and from_stored(LoopRecord, loop),
            "evaluation": evaluation and from_stored(EvalRecord, evaluation),
            **{name: math.inf for name in ("time_left", "time_limit") if stored[name] is None},
        }
        return from_stored(cls, {**document, "status": from_stored(Status, {**stored, **typed})})
