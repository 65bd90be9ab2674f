"""The parts that act in a job. Its phases, from `start` to `finish`, are functions of these."""

from __future__ import annotations

from budget.job.changes import Changes
from budget.job.checkpointer import Checkpointer
from budget.job.compile_cache import CompileCache
from budget.job.context import Context
from budget.job.evaluation import Evaluator, Judge
from budget.job.exporter import Exporter
from budget.job.planner import Planner
from budget.job.reporting import Reporter


class Parts(Context):
    """Each part is made from the context and the parts above it, and sees no others."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.planner = Planner(self)
        self.changes = Changes(self)
        self.compile_cache = CompileCache(self)
        self.exporter = Exporter(self)
        self.reporter = Reporter(self, self.planner, self.exporter)
        self.checkpointer = Checkpointer(self, self.changes, self.reporter)
        self.judge = Judge(self, self.exporter, self.reporter)
        self.evaluator = Evaluator(self, self.changes, self.judge)
