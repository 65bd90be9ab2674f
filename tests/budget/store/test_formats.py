"""A stored value may lack a field that came later, or have one that this release does not know."""

import dataclasses
import json
from pathlib import Path

import pytest

from budget.job.position import Position
from budget.store.formats import from_stored
from budget.store.summary import Result
from tests.simulation import simulate, summary


def test_a_summary_with_a_field_less_and_a_field_more_is_not_damaged(caplog):
    simulate(max_steps=5)
    changed = {**summary(), "from_a_later_release": 1}
    del changed["accelerator_type"]
    Path("run/summary.json").write_text(json.dumps(changed))
    assert [job["last_step"] for job in simulate(max_steps=9).result.jobs] == [5, 9]
    assert "damaged" not in caplog.text


def test_a_position_reads_back_from_any_of_its_fields():
    position = Position(step=7, in_stage=True, val_metrics={"val_loss": 0.5})
    assert from_stored(Position, dataclasses.asdict(position)) == position
    assert from_stored(Position, {"step": 7, "unknown": 1}) == Position(step=7)


@pytest.mark.parametrize(("loss", "opens"), [(0.5, True), (None, True), ("n/a", False)])
def test_text_in_place_of_a_metric_is_damage(loss, opens):
    metrics = {"metrics": {"val_loss": loss}}
    for fields in (metrics, {"best": {"step": 1, **metrics}}):
        content = json.dumps({"format_version": 2, **fields}).encode()
        assert (Result.from_json(content, "summary.json") is not None) == opens
