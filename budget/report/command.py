"""The report's command line."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from budget.errors import UsageError
from budget.log import say
from budget.report import text
from budget.report.advice import advise
from budget.report.figures import Figures, figures_of
from budget.report.reading import read_run


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Example: {self.prog} runs/mine --plot=run.png")


def main(arguments: Sequence[str]) -> int:
    parser = _Parser(
        "step-budget-report", description="Explains how a run learned, and where its time went."
    )
    parser.add_argument(
        "folders", metavar="DIR", nargs="+", help="the model_dir of a run; several are compared"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--plot", metavar="FILE.png", help="also draw them")
    try:
        options = parser.parse_args(arguments)
        runs = _read(options.folders, options.plot)
    except UsageError as error:
        say(f"error: {error}", sys.stderr)
        return 1
    say(_as_json(runs) if options.json else text.render(runs), sys.stdout)
    return 0


def _read(folders: Sequence[str], picture: str | None) -> dict[str, Figures]:
    figures, drawn = {}, []
    for run in map(read_run, dict.fromkeys(folders)):
        figures[run.folder] = figures_of(run)
        drawn += [(run, figures[run.folder])] if picture else []  # Logs can be large.
    if picture:
        from budget.report import plot  # Importing matplotlib takes half a second.

        plot.draw(drawn, os.path.expanduser(picture))
    return figures


def _as_json(runs: Mapping[str, Figures]) -> str:
    documents = {
        folder: {**dataclasses.asdict(one), "advice": list(map(dataclasses.asdict, advise(one)))}
        for folder, one in runs.items()
    }
    compared = {"runs": documents, "differing_options": text.differing_options(runs)}
    document = compared if len(runs) > 1 else next(iter(documents.values()))
    return json.dumps(document, indent=2, allow_nan=False)


def run() -> None:
    sys.exit(main(sys.argv[1:]))
