"""The console: a line for each loop where there is no display, and the farewell."""

from __future__ import annotations

import contextlib
import logging
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

from budget.console.display import Display
from budget.log import logger, say
from budget.records import EvalRecord, LoopRecord, Recorder
from budget.status import Status
from budget.stops import OUT_OF_TIME_STATUS, Stop
from budget.store.summary import Result
from budget.text import best_line, format_metrics, printable
from budget.timing.durations import format_secs

# The farewell names the wait for input from this share of the training time on.
_NOTABLE_WAIT = 0.1


class Console(Recorder):
    """A live display on a terminal or in a notebook, and one log line a loop anywhere else.

    Args:
        command: How a binary was started. Empty for a library call.
        is_named: Whether the user chose the folder, and so knows where it is.
    """

    def __init__(self, folder: str, command: Sequence[str], *, is_named: bool) -> None:
        self._folder = folder
        self._command = command
        self._is_named = is_named
        self._display: Display | None = None

    @contextlib.contextmanager
    def showing(self, status: Callable[[], Status]) -> Iterator[None]:
        if not self._is_named:
            logger.info("The run lives in %r. To resume it: %s", self._folder, self._again())
        # With --verbosity=1, a terminal gets the log lines too.
        if logger.getEffectiveLevel() == logging.INFO:
            self._display = Display.if_interactive(status)
        try:
            yield
        finally:
            self.close()

    def loop(self, record: LoopRecord) -> None:
        if self._display:
            self._display.refresh()
        elif logger.isEnabledFor(logging.INFO):
            logger.info("%s", loop_line(record))

    def evaluation(self, record: EvalRecord, added: Mapping[str, float]) -> None:
        if not self._display:
            logger.info("Evaluated step %d: %s", record.step, format_metrics(added))

    def close(self) -> None:
        if self._display:
            with contextlib.suppress(OSError):  # The terminal may have been closed.
                self._display.close()
            self._display = None

    def farewell(self, result: Result, *, is_paced: bool) -> None:
        """Says why the job stopped, the result, where the files are, and how to go on.

        Args:
            is_paced: Whether the run follows a `BudgetSchedule`.
        """
        if not logger.isEnabledFor(logging.INFO):
            return
        verb = "Finished" if result.finished else "Stopped"
        epoch = f" (epoch {result.epoch:,})" if result.epoch else ""
        share = (result.input_wait_secs or 0.0) / (result.time_secs["train"] or 1.0)
        trained = f"{result.goodput:.0%} of it training"
        trained += f", and {share:.0%} of that waiting for input" if share >= _NOTABLE_WAIT else ""
        lines = [
            f"{verb} at step {result.step:,}{epoch}: {result.stop_reason}.",
            f"  Result  {format_metrics(result.metrics) or 'not evaluated'}",
            *([f"  Best    {best_line(result.best)}"] if result.best else []),
            f"  Time    {format_secs(result.elapsed_secs)}, {trained}",
            *([f"  Exact   no. {result.changes[-1]}"] if result.changes else []),
            f"  Files   {printable(result.model_dir)}",
            f"  Report  {printable(shlex.join(['step-budget-report', result.model_dir]))}",
            f"  Next    {self._advice(result, is_paced)}",
        ]
        say("\n".join(lines), sys.stdout)

    def _advice(self, result: Result, is_paced: bool) -> str:
        if result.exit_status == Stop.NON_FINITE.status:
            return "look for bad input or too high a learning rate"
        if not result.finished:
            how = "go on" if result.exit_status == OUT_OF_TIME_STATUS else "resume"
        elif is_paced or result.stop_reason == "total_time_budget":
            how = "train on, give a larger total_time_budget, then"
        elif result.stop_reason in ("time_budget", "deadline", "requested"):
            how = "train on"
        else:
            how = "train on, raise the limit, then"
        return f"to {how}: {self._again()}"

    def _again(self) -> str:
        folder = self._folder
        if not self._command:
            return f"call again with model_dir={folder!r}"
        return printable(shlex.join(part.replace("{model_dir}", folder) for part in self._command))


def loop_line(record: LoopRecord) -> str:
    fields = {
        "target_runtime": format_secs(record.target_secs) if record.target_secs else "fixed",
        "last_runtime": format_secs(record.loop_secs),
        "mean_runtime": format_secs(record.mean_loop_secs or record.loop_secs),
        "last_step_time": format_secs(record.step_secs),
        "std_step_time": format_secs(record.std_step_secs),
        "mean_step_time": format_secs(record.mean_step_secs or record.step_secs),
        "delta_steps": record.next_steps - record.steps,
        "prev_steps": record.steps,
        "next_steps": record.next_steps,
    }
    parts = [f"step={record.step}", format_metrics(record.metrics)]
    parts += [f"{name}={value}" for name, value in fields.items()]
    if record.input_wait_secs is not None:
        parts += [f"input_wait={format_secs(record.input_wait_secs)}"]
    parts += [f"cut_by={printable(record.cut_by)}"] if record.cut_by else []
    parts += ["(compiled)"] if record.compiled else []
    return " ".join(filter(None, parts))
