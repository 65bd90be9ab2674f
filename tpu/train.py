"""`python -m tpu.train`, or `step-budget`: trains a built-in task."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence

from absl import app
from absl import flags as absl_flags

import tpu
from budget import UsageError
from budget.options import flags, values
from budget.options.config import Options, option
from tpu.options import FitOptions, SetupOptions

_HELP = """\
Trains a built-in task, to a time target and a time budget.

  step-budget --time_budget=30s
  step-budget --task=text --data=book.txt --time_budget=1h --model_dir=runs/book
  step-budget --flagfile=configs/digits.cfg
"""


@dataclasses.dataclass(frozen=True)
class TaskOptions(Options):
    task: str = option(values.one_of("digits", "text"), "text", "Or digits.", default="digits")
    model: str | None = option(values.one_of("mlp", "cnn"), "cnn", "For digits; or mlp. [mlp]")
    data: str | None = option(values.path, "book.txt", "For text; or Python's own manual.")
    batch_size: int = option(
        values.whole_number(1, 65536), "64", "Examples in a step, over all replicas.", default=32
    )


def make_task() -> tpu.Task:
    from tpu.tasks import digits, text

    options, seed = flags.read(TaskOptions, ""), absl_flags.FLAGS.seed or 0
    if options.task == "digits":
        if options.data:
            raise UsageError("--data is for --task=text, and the task is digits.")
        return digits.make_task(options.model or "mlp", options.batch_size, seed)
    if options.model:
        raise UsageError("--model is for --task=digits, and the task is text.")
    return text.make_task(options.data, options.batch_size, seed)


def _parse(argv: Sequence[str]) -> list[str]:
    if {"-h", "-help", "--help", "--helpshort"} & set(argv):
        groups = {"Task": TaskOptions, "Run": FitOptions, "Devices": SetupOptions}
        print(_HELP)
        for title, group in groups.items():
            print(f"{title}:", *flags.describe(group), sep="\n")
        sys.exit(0)
    try:
        return absl_flags.FLAGS(argv)
    except absl_flags.Error as error:
        sys.exit(f"error: {str(error).removeprefix('flag ')}")


def run() -> None:
    flags.define([TaskOptions], "", module_name=sys.argv[0])
    tpu.define_flags()
    app.run(lambda argv: tpu.train_from_flags(make_task, argv), flags_parser=_parse)


if __name__ == "__main__":
    run()
