from pathlib import Path

import pytest

from budget.report import plot
from budget.report.command import main
from budget.report.figures import figures_of
from budget.report.reading import read_run
from tests.budget.report.runs import falling, rewind, trial, write_run
from tests.processes import ROOT

CURVES = {
    "val_loss": lambda share: falling(share) + 0.6 * share,
    "val_auc": lambda share: share / 2,
    "val_accuracy": lambda share: share,
    "accuracy": lambda share: share,
    "learning_rate": lambda share: 0.003 * (1 - share),
}
TRIALS = [trial(1, 300, 0.6, "lost"), trial(30, 75, None, "hopeless"), trial(3, 300, 0.5, "won")]


def panels(*folders):
    figure = plot.figure_of([(run, figures_of(run)) for run in map(read_run, folders)])
    return {axes.get_title().split(" (")[0]: axes for axes in figure.axes}


def points(axes, label):
    return [line.get_xydata().tolist() for line in axes.lines if line.get_label() == label]


def keys(axes):
    return [text.get_text() for text in axes.get_legend().texts]


def test_the_picture_leads_with_the_learning():
    best, options = {"step": 9000, "metrics": {}}, {"keep_best": "accuracy:max"}
    write_run(columns=CURVES, trials=TRIALS, rewinds=[rewind(2500)], best=best, options=options)
    found = panels("run")
    assert list(found) == [
        *("Loss", "accuracy", "Learning rate"),
        *("Trials of the learning rate", "Loop size", "Where the time went"),
    ]
    assert keys(found["Loss"]) == ["loss", "val_loss", "best step: 9,000", "rewind"]
    assert points(found["accuracy"], "best step: 9,000") == [[[9000, 0.9]]]
    assert points(found["Learning rate"], "rewind") == [[[2500, 0], [2500, 1]]]
    tried = found["Trials of the learning rate"]
    assert points(tried, "300 steps") == [[[0.001, 0.6], [0.003, 0.5]]]
    assert (points(tried, "won"), points(tried, "hopeless")[0][0][0]) == ([[[0.003, 0.5]]], 0.03)


def test_losses_of_any_name_are_shown_and_empty_panels_are_not():
    write_run(columns={"loss": lambda _: None, "d_loss": falling, "_g$_loss": falling})
    found = panels("run")
    assert list(found) == ["Loss", "Loop size", "Where the time went"]
    assert keys(found["Loss"]) == ["d_loss", r"g\$_loss"]


def test_several_runs_share_the_panels_in_a_color_each():
    write_run("a", columns=CURVES)
    write_run("b", columns={"loss": lambda share: 1 - share})
    losses = panels("a", "b")["Loss"]
    assert [curve[-1][1] for curve in points(losses, "training")] == [falling(1), 0]
    a, b = (line.get_color() for line in losses.lines if line.get_label() == "training")
    assert a != b and [line.get_color() for line in losses.lines].count(b) == 1
    assert keys(losses) == ["training", "validation", "lowest validation loss"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_alone", [True, False])
def test_odd_runs_are_drawn_without_a_warning(is_alone):
    name = "_$\\frac$ 走\x1b"
    columns = {"loss": lambda x: 10.0 ** (308 * x), "val_$\\frac$": lambda _: None}
    hopeless = [trial(1, 5, None, "hopeless") | {"learning_rate": None}]
    write_run(name, columns=columns | {"learning_rate": lambda _: 0}, trials=hopeless)
    others = [] if is_alone else [str(ROOT / "tests/compatibility/format_1/between_stages")]
    assert main([name, *others, "--plot=a.png"]) == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
