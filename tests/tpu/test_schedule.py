import keras
import pytest

import budget
import tpu
from tests.simulation import column
from tests.tpu.helpers import fit, make_model, scope


def rates(schedule, shares=(0, 0.1, 0.2, 0.4, 0.6, 1, 1.5)):
    return [float(schedule.at_share(share)) for share in shares]


def test_the_shapes_against_plain_arithmetic():
    linear = tpu.BudgetSchedule(1.0, warmup=0.2, decay="linear", floor=0.2)
    assert rates(linear) == pytest.approx([0, 0.5, 1, 0.8, 0.6, 0.2, 0.2])
    cosine = tpu.BudgetSchedule(1.0, warmup=0.2)
    assert rates(cosine) == pytest.approx([0, 0.5, 1, (1 + 0.5**0.5) / 2, 0.5, 0, 0], abs=1e-6)
    stretched = tpu.BudgetSchedule(
        warmup=0.2, decay=keras.optimizers.schedules.CosineDecay(1.0, 1000)
    )
    assert rates(stretched) == pytest.approx(rates(cosine), abs=1e-6)
    again = keras.optimizers.schedules.deserialize(keras.optimizers.schedules.serialize(stretched))
    assert rates(again) == rates(stretched)


@pytest.mark.parametrize("distributed", [False, True])
def test_a_run_follows_the_engines_share_and_exports_a_plain_model(distributed, clock):
    class Shares(budget.Hook):
        expected = ()

        def after_loop(self, engine):
            self.expected += (1 - engine.budget_share,)

    with scope(distributed):
        model = make_model(
            optimizer=lambda: keras.optimizers.SGD(
                tpu.BudgetSchedule(1.0, warmup=0, decay="linear")
            )
        )
    options = {"time_budget": "10m", "max_steps": 40, "steps_per_loop": 10}
    assert fit(model, hooks=[shares := Shares()], **options).exact
    logged = column("run/loops.csv", "learning_rate", float)
    assert logged == pytest.approx(shares.expected, abs=1e-6)
    assert logged == pytest.approx([0.75, 0.5, 0.25, 0], abs=1e-6)
    assert not keras.saving.load_model("run/model.keras").compiled


def test_what_cannot_work_is_refused():
    with pytest.raises(budget.UsageError, match="needs a time limit"):
        fit(make_model(optimizer=lambda: keras.optimizers.SGD(tpu.BudgetSchedule(0.1))))
    for bad in (
        {"peak": 0},
        {"peak": 1, "floor": 2},
        {"peak": 1, "warmup": 1},
        {"peak": 1, "decay": "step"},
    ):
        with pytest.raises(budget.UsageError, match="BudgetSchedule"):
            tpu.BudgetSchedule(**bad)
