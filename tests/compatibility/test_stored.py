"""What earlier releases left in a `model_dir` can still be resumed and read."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility import stored
from tests.compatibility.folders import (
    assert_ends_as_an_unbroken_run,
    assert_same_numbers,
    unbroken,
    unpack,
)
from tests.simulation import contents, rows

in_each_format = pytest.mark.parametrize("folder", ["format_1", "format_2"])


@pytest.mark.parametrize("name", stored.UNFINISHED)
def test_a_stored_run_ends_as_an_unbroken_one_and_its_records_go_on(name):
    assert_ends_as_an_unbroken_run(name, stored.UNFINISHED[name].job)


@in_each_format
def test_a_budget_schedule_goes_on_though_its_variables_are_gone(folder):
    _, expected, _ = unbroken(stored.scheduled)
    unpack(f"{folder}/scheduled")
    result, numbers = stored.scheduled()
    assert_same_numbers(numbers, expected)
    assert [
        change for change in result.changes if "has changed" in change and "version" not in change
    ] == []


@in_each_format
def test_auto_keeps_to_the_stored_loop_form(folder):
    unpack(f"{folder}/fused")
    assert stored.fused(loop_form="auto")[0].loop_form == "fused"


@in_each_format
def test_a_killed_jobs_time_stays_spent(folder):
    unpack(f"{folder}/own_runner")
    result, _ = stored.own_runner()
    # A step takes a second. The job was saved at step 24, and last heard of at step 35.
    assert (result.time_secs["train"], result.time_secs["lost"]) == (50, 11)
    assert [job["secs"] for job in result.jobs] == [35, 26]
    state = json.loads(max(Path("run/checkpoints").glob("*/state.json")).read_text())["state"]
    assert state["horizon"]["share"] == pytest.approx(24 / 200 + 26 * 0.88 / 165, abs=0.01)


@in_each_format
def test_a_finished_run_has_nothing_to_do_and_hands_back_its_summary_and_weights(folder, caplog):
    _, expected_numbers, _ = unbroken(stored.averaged)
    before, files = unpack(f"{folder}/finished"), contents()
    result, numbers = stored.averaged()
    assert "Nothing to do" in caplog.text
    del before["format_version"]
    assert {field: getattr(result, field) for field in before} == before
    assert_same_numbers(numbers, expected_numbers)
    assert contents() == files


@in_each_format
@pytest.mark.parametrize(
    ("name", "state", "step"),
    [("finished", "finished", 12), ("second_stage", "stopped", 17), ("own_runner", "killed", 35)],
)
def test_the_report_reads_a_stored_run(folder, name, state, step):
    before = unpack(f"{folder}/{name}")
    command = [sys.executable, "-m", "budget.report", "run", "--json"]
    report = json.loads(subprocess.check_output(command))
    assert (report["state"], report["step"]) == (state, step)
    assert report["loops"] == len(rows("run/loops.csv"))
    for field in ("stop_reason", "saved_step", "loop_form", "metrics"):
        assert report[field] == before[field]
