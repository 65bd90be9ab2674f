"""The advice on learning, and that no advice is what the run already did."""

import math
import random

import pytest

from budget.report.command import main
from tests.budget.report.runs import TRAINER, falling, jobs, rewind, trial, write_run
from tests.simulation import simulate


def blowing_up(share):
    return falling(share) if share <= 0.6 else 2.3


def rising_again(share):
    return falling(share) + 0.6 * share


def noisy(curve, deviation, seed=0):
    draws = random.Random(seed)
    return lambda share: curve(share) + draws.gauss(0, deviation)


BLOWN_UP = {"columns": {"loss": blowing_up}}
STALLED = {"columns": {"loss": lambda share: 2.3}}
OVERFITTED = {"columns": {"val_loss": rising_again}}
CONSTANT = {"columns": {"learning_rate": lambda share: 0.001}}
NOT_FINITE = {"stop_reason": "non_finite", "finished": False}
USED_UP = {"stop_reason": "diverged", "rewinds": [rewind(900)], "options": {"rewind": 1}}
REPLAYED = {"replay_secs": 30, "secs": {"restore": 30}, "jobs": jobs(0, 500), "loop_form": "xla"}
RECOMPILED = {"columns": {"compiled": lambda share: int(share < 0.1)}, "secs": {"compile": 20}}
SAVED = {"saves": 20, "secs": {"checkpoint": 30}}
WAITED = {"columns": {"input_wait_secs": lambda share: 0.8}}
LOST = {"secs": {"lost": 30}}


@pytest.fixture
def advice(report):
    def of(**run):
        write_run(**run)
        return {one["kind"]: one["text"] for one in report()["advice"]}

    return of


@pytest.mark.parametrize(
    ("columns", "kinds"),
    [
        ({"loss": noisy(blowing_up, 0.05)}, ["diverged"]),
        ({"loss": lambda x: 2.3 if x < 0.02 else 10 ** (4 + math.sin(1e4 * x))}, ["diverged"]),
        ({"loss": lambda x: 50 if 0.5 < x < 0.6 else falling(x)}, []),  # It has recovered.
        ({"loss": lambda x: 50 if x > 0.98 else falling(x)}, []),  # It may yet.
        ({"loss": lambda x: 2 if x < 0.02 else 1e-5 if x < 0.8 else 1e-3}, []),
        ({"loss": noisy(lambda x: 2.3, 0.02)}, ["stalled"]),
        ({"loss": lambda x: 2 if x < 0.02 else 0.3}, []),  # It has learned at once.
        ({"loss": lambda x: 2 - 0.06 * x}, []),  # As a large model that is fine-tuned.
        ({"loss": lambda x: 2.3, "val_loss": falling}, []),
        ({"val_loss": noisy(rising_again, 0.01)}, ["overfitted"]),
        ({"val_a_loss": rising_again}, ["overfitted"]),
        ({"val_loss": rising_again, "loss": lambda x: max(1, 2 - 20 * x)}, []),
        ({"val_loss": lambda x: 9 if x == 1 else falling(x)}, []),
        ({"learning_rate": lambda x: 0.001}, ["constant_rate"]),
        ({"learning_rate": lambda x: 0.001 * (1 - x)}, []),
        ({"loss": blowing_up, "cut_by": lambda x: "stage" * (x == 0.6)}, []),
        ({"loss": lambda x: None, "g_loss": blowing_up, "learning_rate": lambda x: 0.001}, []),
    ],
)
def test_each_curve_gets_its_advice(columns, kinds, advice):
    assert list(advice(columns=columns)) == kinds


@pytest.mark.parametrize("curve", [falling, lambda x: -falling(1 - x), lambda x: -0.05 * x])
def test_a_healthy_noisy_curve_gets_none(curve, advice):
    for seed in range(30):
        columns = {"loss": noisy(curve, 0.1, seed), "val_loss": noisy(curve, 0.05, -seed - 1)}
        assert advice(columns=columns, loops=[25, 100, 500][seed % 3]) == {}, seed


@pytest.mark.parametrize("run", [BLOWN_UP, STALLED, OVERFITTED, CONSTANT])
def test_a_few_loops_show_nothing(run, advice):
    assert advice(**run, loops=8, evals=4) == {}


@pytest.mark.parametrize(
    "change", [{"options": {"stages": 2}}, {"jobs": jobs(0, 6000), "record": {"loss_changes": 1}}]
)
def test_another_loss_is_no_divergence(change, advice):
    assert advice(**BLOWN_UP, **change) == {}


def test_learning_comes_before_time_and_says_what_was_seen(advice):
    found = advice(**BLOWN_UP, **SAVED)
    assert list(found) == ["diverged", "checkpoint"]
    assert "after step 6,000, from 0.3087 to 2.3," in found["diverged"]


def test_a_real_divergence_names_the_flag(report):
    simulate(max_steps=2000, loss=lambda step: math.nan if step > 500 else 1 / step, verbose=False)
    first, *_ = report()["advice"]
    assert first["kind"] == "diverged" and "--rewind=3" in first["text"]


@pytest.mark.parametrize(
    ("run", "cure", "did"),
    [
        (NOT_FINITE, "--rewind", {"options": {"rewind": 3}}),
        (NOT_FINITE, "With --rewind", USED_UP),
        (USED_UP, "a higher number", {"options": {"rewind": 2}}),
        (BLOWN_UP, "--tune_rate", {"options": {"tune_rate": True}}),
        (BLOWN_UP, "--", {"options": TRAINER}),
        (STALLED, "learning rate", {"options": {"tune_rate": True}}),
        (OVERFITTED, "--keep_best", {"options": {"keep_best": "val_loss:min"}}),
        (OVERFITTED, "--patience", {"options": {"patience": 50}}),
        (OVERFITTED, "--patience", {"stop_reason": "requested"}),
        (OVERFITTED, "overfitted", {"best": {"step": 9500, "metrics": {"val_accuracy": 1}}}),
        (OVERFITTED, "--", {"options": TRAINER}),
        (CONSTANT, "--anneal", {"options": {"anneal": True}}),
        (CONSTANT, "--anneal", {"options": {"tune_rate": True}}),
        (CONSTANT, "--anneal", {"stop_reason": "time_budget", "finished": False}),
        (CONSTANT, "--", {"options": TRAINER}),
        (REPLAYED, "--data_resume", {"options": {"data_resume": "restart"}}),
        (REPLAYED, "PyDataset", {"loop_form": None}),
        (RECOMPILED | {"loop_form": "xla"}, "--loop_form", {"loop_form": "graph"}),
        (RECOMPILED | {"loop_form": "xla"}, "--loop_form", {"loop_form": None}),
        (WAITED, "Arrays are fastest", {"options": {"the number of examples": 100}}),
        (SAVED, "--checkpoint_every", {"options": {"checkpoint_every": "auto"}}),
        (SAVED, "--", {"options": TRAINER}),
        (LOST | {"jobs": jobs(0, 500)}, "auto", {"options": {"checkpoint_every": "auto"}}),
        (LOST | {"jobs": jobs(0, 500)}, "Shorten", {"rewinds": [rewind(900)] * 5}),
        (
            {"loops": 10_000, "columns": {"target_secs": lambda share: 0.01}},
            "--target_loop_secs",
            {"columns": {}},
        ),
    ],
)
def test_no_advice_is_what_the_run_did_or_cannot_do(run, cure, did, advice):
    assert cure in " ".join(advice(**run).values())
    assert cure not in " ".join(advice(**run | did).values())


def test_time_lost_to_rewinds_is_not_put_down_to_checkpoints(advice):
    assert list(advice(**LOST, rewinds=[rewind(900)])) == ["rewinds"]


def test_trials_and_rewinds_are_listed(report, capsys):
    trials = [trial(30, 50, None, "hopeless"), trial(3, 2000, 0.41, "won")]
    rewinds = [rewind(2500), rewind(8300, "blow_up", skipped=0, halved=True)]
    write_run(trials=trials, rewinds=rewinds, rate_factor=1.5, secs={"tuning": 25})
    figures = report()
    assert [figures[name] for name in ("trials", "rewinds", "rate_factor")] == [
        trials,
        rewinds,
        1.5,
    ]
    assert main(["run"]) == 0
    assert {
        "30 0.03 50 nan hopeless",
        "3 0.003 2,000 0.41 won",
        "1. Not finite at step 2,500: went back to 2,100, skipped 1.",
        "2. Blew up at step 8,300: went back to 7,900, halved the rate.",
        "tuning 25s 20.0% ########",
    } <= {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}


def test_skipped_steps_say_nothing_of_the_speed(report):
    cuts = {"cut_by": lambda x: "rewind" * (x < 0.6), "loop_secs": lambda x: int(x >= 0.6)}
    write_run(columns=cuts)
    figures = report()
    assert (figures["step_secs"]["p50"], figures["compiled_loops"]) == (0.01, 0)
