"""What a job shows while it runs, and what it says at the end."""

from __future__ import annotations

import contextlib
import logging
import math
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import rich.console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from budget.log import handlers_following, logger, say
from budget.records import EvalRecord, LoopRecord, Recorder
from budget.status import Status
from budget.stops import OUT_OF_TIME_STATUS, Stop
from budget.store.summary import Result
from budget.text import best_line, format_metrics, printable
from budget.timing.durations import format_secs

_REDRAW_SECS = 0.5
# The farewell names the wait for input from this share of the training time on.
_NOTABLE_WAIT = 0.1
_MOST_LISTED = 5


class Display:
    """A few lines that are redrawn in place. They fit 80 columns."""

    @classmethod
    def if_interactive(cls, status: Callable[[], Status]) -> Display | None:
        console = rich.console.Console(stderr=True)
        # Not `is_terminal`, which FORCE_COLOR makes true for a scheduler's log as well.
        if console.is_jupyter or (console.file.isatty() and not console.is_dumb_terminal):
            return cls(status, console)
        return None

    def __init__(self, status: Callable[[], Status], console: rich.console.Console) -> None:
        self._status = status
        self._drawn_at = -math.inf
        self._shown = contextlib.ExitStack()
        self._handle = None
        if console.is_jupyter:
            # rich's own live view needs ipywidgets; an updated output needs nothing.
            from IPython.display import display

            self._handle = display(self._render(), display_id=True)
        else:
            live = Live(
                console=console,
                get_renderable=self._render,
                refresh_per_second=1 / _REDRAW_SECS,
                redirect_stdout=sys.stdout.isatty(),
            )
            terminal = sys.stderr
            self._shown.enter_context(live)
            console.show_cursor()  # A job that is killed could not bring it back.
            self._shown.enter_context(handlers_following(terminal, sys.stderr))

    def refresh(self) -> None:
        """For a notebook. On a terminal, a thread redraws the lines."""
        if self._handle and time.monotonic() - self._drawn_at > _REDRAW_SECS:
            self._drawn_at = time.monotonic()
            self._handle.update(self._render())

    def close(self) -> None:
        self._shown.close()
        if self._handle:
            self._handle.update(self._render())

    def _render(self) -> Table:
        return render(self._status())


def render(status: Status) -> Table:
    loop, evaluation = status.loop, status.evaluation
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(max_width=72)
    grid.add_row("Run", _progress(status))
    if loop is None:
        grid.add_row("Step", Text("compiling, and trying loop forms or rates"))
        return grid
    step_secs = loop.mean_step_secs or loop.step_secs
    target = f"target {format_secs(loop.target_secs)}" if loop.target_secs else "fixed"
    rate = f"{1 / step_secs:,.0f}" if step_secs < 0.1 else f"{1 / step_secs:.2g}"
    waited = None
    if loop.input_wait_secs is not None and loop.loop_secs:
        waited = f"waited for {loop.input_wait_secs / loop.loop_secs:.0%} of the last loop"
    rows = {
        "Step": f"{loop.step:,}, epoch {loop.epoch:,}, {rate} steps/s, "
        f"{format_secs(step_secs)} ± {format_secs(loop.std_step_secs)} a step",
        "Loop": f"{loop.steps:,} steps in {format_secs(loop.loop_secs)} ({target}), "
        f"next {loop.next_steps:,}",
        "Input": waited,
        "Train": format_metrics(loop.metrics),
        "Rate": None if loop.learning_rate is None else f"{loop.learning_rate:.3g}",
        "Eval": f"{format_metrics(evaluation.metrics)} at step {evaluation.step:,}"
        if evaluation
        else "none yet",
    }
    for label, text in rows.items():
        if text is not None:
            grid.add_row(label, Text(text))  # As Text, a name is never read as markup.
    return grid


def _progress(status: Status) -> Table | Text:
    """A bar toward the end that comes first: the time limit, or the last step."""
    ends = []
    if status.time_left < math.inf:
        ends.append((status.time_left, 1 - status.time_left / status.time_limit, "time limit"))
    if last := status.last_step:
        step, step_secs = status.step, status.step_secs
        left = (last - step) * step_secs if step_secs else math.inf
        ends.append((left, step / last, f"step {last:,}"))
    if not ends:
        return Text("no end in sight; Ctrl-C saves and stops")
    left, done, end = min(ends)
    when = f"{format_secs(round(left))} to {end}" if left < math.inf else f"to {end}"
    line = Table.grid(padding=(0, 1))
    line.add_row(ProgressBar(total=1, completed=done, width=30), f"{min(done, 1):.0%}, {when}")
    return line


class Console(Recorder):
    """A live display on a terminal or in a notebook, and one log line a loop anywhere else.

    Args:
        command, trainers_resume: See `Host`. Both are empty for a library call.
        is_named: Whether the user chose the folder, and so knows where it is.
    """

    def __init__(
        self, folder: str, command: Sequence[str], trainers_resume: str, *, is_named: bool
    ) -> None:
        self._folder = folder
        self._command, self._trainers_resume = command, trainers_resume
        self._is_named = is_named
        self._display: Display | None = None
        self._status: Callable[[], Status] | None = None

    @contextlib.contextmanager
    def showing(self, status: Callable[[], Status]) -> Iterator[None]:
        self._status = status
        if not self._is_named:
            logger.info("The run lives in %r. To resume it: %s", self._folder, self._again())
        # With --verbosity=1, a terminal gets the log lines too.
        if logger.getEffectiveLevel() == logging.INFO and not self._trainers_resume:
            self._display = Display.if_interactive(status)
        try:
            yield
        finally:
            self.close()

    def loop(self, record: LoopRecord) -> None:
        if self._display:
            self._display.refresh()
        elif logger.isEnabledFor(logging.INFO) and not self._trainers_resume:
            logger.info(
                "%s", loop_line(record, self._status().time_left if self._status else math.inf)
            )

    def evaluation(self, record: EvalRecord, added: Mapping[str, float]) -> None:
        if not self._display:
            logger.info("Evaluated step %d: %s", record.step, format_metrics(added))

    def close(self) -> None:
        if self._display:
            with contextlib.suppress(OSError):  # The terminal may have been closed.
                self._display.close()
            self._display = None

    def farewell(self, result: Result, *, is_paced: bool, has_jumped: bool) -> None:
        """Says why the job stopped, the result, where the files are, and how to go on.

        Args:
            is_paced: Whether the rate has followed the run's time budget.
            has_jumped: Whether the loss has, and is still up.
        """
        if not logger.isEnabledFor(logging.INFO):
            return
        verb = "Finished" if result.finished else "Stopped"
        epoch = f" (epoch {result.epoch:,})" if result.epoch else ""
        share = (result.input_wait_secs or 0.0) / (result.time_secs["train"] or 1.0)
        trained = f"{result.goodput:.0%} of it training"
        trained += f", and {share:.0%} of that waiting for input" if share >= _NOTABLE_WAIT else ""
        lack = "" if any(name.startswith("val_") for name in result.metrics) else "not evaluated"
        lines = [
            f"{verb} at step {result.step:,}{epoch}: {result.stop_reason}.",
            f"  Result  {', '.join(filter(None, [format_metrics(result.metrics), lack]))}",
            *([f"  Best    {best_line(result.best)}"] if result.best else []),
            *(f"  {line}" for line in _of_the_rate(result)),
            *(["  Loss    has jumped, and is still up. See --rewind."] if has_jumped else []),
            f"  Time    {format_secs(result.elapsed_secs)}, {trained}",
            *([f"  Exact   no. {result.changes[-1]}"] if result.changes else []),
            f"  Files   {printable(result.model_dir)}",
            f"  Report  {printable(shlex.join(['step-budget-report', result.model_dir]))}",
            f"  Next    {self._advice(result, is_paced)}",
        ]
        say("\n".join(lines), sys.stdout)

    def _advice(self, result: Result, is_paced: bool) -> str:
        if result.exit_status == Stop.NON_FINITE.status:
            more = "a larger --rewind" if result.options.get("rewind") else "--rewind=3"
            return f"look for bad input or too high a learning rate, or go on with {more}"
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
            return self._trainers_resume or f"call again with model_dir={folder!r}"
        return printable(shlex.join(part.replace("{model_dir}", folder) for part in self._command))


def _of_the_rate(result: Result) -> Iterator[str]:
    for won in (trial for trial in result.trials if trial["outcome"] == "won"):
        rate = f"{won['learning_rate']:g}, " if won["learning_rate"] else ""
        yield f"Rate    {rate}{won['factor']:.3g} times the code's, by {len(result.trials)} trials"
    if result.rewinds:
        steps = ", ".join(f"{one['step']:,}" for one in result.rewinds[-_MOST_LISTED:])
        yield f"Rewinds {len(result.rewinds)}, for trouble at step {steps}"


def loop_line(record: LoopRecord, time_left: float) -> str:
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
    parts += [] if record.learning_rate is None else [f"learning_rate={record.learning_rate:.3g}"]
    parts += [f"time_left={format_secs(max(0.0, time_left))}"] if time_left < math.inf else []
    parts += [f"{name}={value}" for name, value in fields.items()]
    if record.input_wait_secs is not None:
        parts += [f"input_wait={format_secs(record.input_wait_secs)}"]
    parts += [f"cut_by={printable(record.cut_by)}"] if record.cut_by else []
    parts += ["(compiled)"] if record.compiled else []
    return " ".join(filter(None, parts))
