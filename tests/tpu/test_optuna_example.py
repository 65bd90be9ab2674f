"""The example of a search under one deadline."""

import datetime
import runpy
import time

import pytest

from tests.processes import ROOT
from tests.simulation import summary

optuna = pytest.importorskip("optuna")
TRIAL_SECS = 4


def test_the_search_survives_a_divergence_and_ends_before_its_deadline():
    example = runpy.run_path(str(ROOT / "examples/optuna_search.py"))
    study = optuna.create_study()
    study.enqueue_trial({"rate": 1e30})
    study.enqueue_trial({"rate": 0.1, "units": 64, "dropout": 0.1})
    ends_at = time.time() + 2 * TRIAL_SECS + example["EXIT_SECS"] + 1
    deadline = datetime.datetime.fromtimestamp(ends_at, datetime.UTC)
    with pytest.warns(UserWarning, match="out of range"):
        example["search"](study, "search", deadline, TRIAL_SECS)
    assert time.time() < ends_at
    assert (summary("search/0")["stop_reason"], study.trials[0].value) == ("non_finite", None)
    good = summary("search/1")
    assert (good["finished"], good["options"]["anneal"]) == (True, True)
    assert study.trials[1].value == good["metrics"]["val_loss"] < 1
