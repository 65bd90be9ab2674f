import pytest

from budget import Stage, UsageError
from tests.simulation import column, simulate


def test_each_stage_has_its_own_length_evaluations_and_step_time():
    entered = []
    stages = [
        Stage(steps=250, eval_every="100steps", setup=lambda engine: entered.append(engine.iter)),
        Stage(epochs=1, setup=lambda engine: entered.append(engine.iter)),
    ]
    run = simulate(
        step_secs=lambda step: 0.01 if step < 250 else 0.1, epoch=281, eval_secs=1, stages=stages
    )
    assert run.loop_sizes == [1, 99, 100, 50, 1, 10, 10, 10]
    assert (entered, run.evaluated_at) == ([0, 250], [100, 200, 281])
    assert (run.result.stop_reason, run.result.finished) == ("max_epochs", True)


def test_shares_split_the_training_time_and_spending_them_finishes_the_run():
    began = []
    stages = [Stage(share=0.25), Stage(share=0.75, setup=lambda engine: began.append(engine.iter))]
    run = simulate(
        step_secs=1, target_loop_secs=10, startup_secs=20, time_budget=100.3, stages=stages
    )
    assert (began, run.result.step, run.result.exit_status) == ([20], 80, 0)


def test_a_resume_runs_every_setup_so_far_before_the_restore():
    def stages(seen):
        return [
            Stage(steps=10, setup=lambda e, n=n: seen.append((n, e.runner.step))) for n in "abc"
        ]

    simulate(stages=stages([]), max_steps=15)
    simulate(stages=stages(seen := []))
    assert seen == [("a", 0), ("b", 0), ("c", 20)]
    assert column("run/loops.csv", "step")[-1] == 30


def test_a_longer_last_stage_goes_on_and_fewer_stages_are_refused():
    simulate(stages=[Stage(steps=5), Stage(steps=5)])
    assert simulate(stages=[Stage(steps=5), Stage(steps=9)]).result.step == 14
    with pytest.raises(UsageError, match="is in stage 2"):
        simulate(max_steps=99)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stage(steps=1, epochs=1), "one length"),
        (lambda: Stage(steps=0), "from 1"),
        (lambda: Stage(share=2), "up to 1"),
        (lambda: simulate(stages=[Stage(), Stage()]), "but the last"),
        (lambda: simulate(stages=[Stage(share=0.6)] * 2, time_budget=9), "add up to 1"),
        (lambda: simulate(stages=[Stage(share=1)]), "needs a time limit"),
    ],
)
def test_stages_that_cannot_work_are_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_a_stop_on_a_stages_last_step_does_not_lengthen_it():
    began = []
    stages = [Stage(steps=100), Stage(steps=100, setup=lambda engine: began.append(engine.iter))]
    simulate(stages=stages, max_steps=100)
    assert (simulate(stages=stages).result.step, began) == (200, [100])


def test_shares_are_spent_once_less_than_a_step_is_left():
    stages = [Stage(share=0.3), Stage(share=0.7)]
    assert simulate(step_secs=2, time_budget=60, stages=stages).result.exit_status == 0
