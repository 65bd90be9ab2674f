"""What is recorded of each loop and evaluation."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopRecord:
    """A row of `loops.csv`. `docs/reference.md` describes each column."""

    step: int
    epoch: int
    steps: int
    loop_secs: float
    target_secs: float | None
    step_secs: float
    mean_step_secs: float | None
    std_step_secs: float
    next_steps: int
    cut_by: str
    compiled: int
    elapsed_secs: float
    learning_rate: float | None
    input_wait_secs: float | None
    # These two are not columns: the first is for the console, and each metric gets its own.
    mean_loop_secs: float
    metrics: Mapping[str, float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalRecord:
    """A row of `evals.csv`."""

    step: int
    epoch: int
    elapsed_secs: float
    metrics: Mapping[str, float]


class Recorder:
    """A place where records go. Unlike a hook, it also sees closing evaluations and NaN loops."""

    def begin(self, step: int) -> None:
        """This job goes on from `step`. What was recorded past it no longer holds."""

    def loop(self, record: LoopRecord) -> None: ...

    def amend_loop(self, record: LoopRecord, added: Mapping[str, float]) -> None:
        """The last loop again, with the metrics that hooks have `added` to it."""

    def evaluation(self, record: EvalRecord, added: Mapping[str, float]) -> None:
        """It may be the last one again, and then only some of its metrics are `added`."""

    def flush(self) -> None:
        """The job ends, and no record may stay behind."""
