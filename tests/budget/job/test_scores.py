"""The best evaluation, patience, and a hook's own metrics."""

import json
import os
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from budget import Hook, SeveralIteration, UsageError
from budget.options.values import Goal
from budget.report.command import main
from budget.store.files import Location
from tests.cluster import run_pair
from tests.simulation import Device, Killed, Simulation, column, kill_at, rows, simulate


class Exports(Device):
    def export(self, folder):
        self.clock.advance(self.save_secs)
        for name in ("one", "two"):
            Path(folder, name).write_text(str(self.step))


def peaks_at(step):
    return {
        "device": Exports,
        "eval_secs": 1,
        "eval_every": "10steps",
        "score": lambda now: 1 - abs(now - step) / 1000,
        "keep_best": "accuracy",
    }


def in_best(run="run"):
    folder = Location.at(run) / "best"
    steps = {int((folder / name).read()) for name in ("one", "two")}
    assert steps == {json.loads((folder / "best.json").read())["step"]}
    return steps.pop()


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("val_loss", "val_loss:min"),
        (" Val_AUC ", "Val_AUC:max"),
        ("val_true_news_mean_squared_error", "val_true_news_mean_squared_error:min"),
        ("val_f1_score", "val_f1_score:max"),
        ("val_loss : MAX", "val_loss:max"),
        ("reward:max", "reward:max"),
    ],
)
def test_the_direction_follows_from_the_name_or_its_suffix(text, read):
    assert str(Goal.read(text)) == read


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_best": "reward"}, "Write 'reward:min' or 'reward:max'"),
        ({"keep_best": "val_loss:low"}, "Write 'val_loss:min'"),
        ({"keep_best": "val_accurcy:max"}, "Did you mean val_accuracy"),
        ({"keep_best": "val_loss", "eval_every": None}, "Give eval_every"),
        ({"patience": 2, "eval_secs": None, "eval_every": None}, "No validation data"),
    ],
)
def test_a_goal_that_cannot_work_is_refused_before_the_first_step(options, message):
    with pytest.raises(UsageError, match=message):
        simulate(**{"eval_secs": 1, "eval_every": "5steps", "max_steps": 9, **options})
    assert not Path("run").exists()


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_the_best_outlives_restarts_and_is_named_in_the_farewell_and_the_report(
    scheme, tmp_path, capsys
):
    url = f"{scheme}://{tmp_path}/run"
    for steps in (20, 45, 70):
        result = simulate(max_steps=steps, model_dir=url, **peaks_at(30)).result
    assert (in_best(url), result.step) == (30, 70)
    assert result.best == {"step": 30, "metrics": {"val_loss": 0.5, "val_accuracy": 1}}
    assert "Best    step 30, in best/" in capsys.readouterr().out
    main([url])
    assert "Best: step 30, in best/" in capsys.readouterr().out


def test_the_closing_evaluation_can_be_the_best_and_its_export_is_reserved():
    run = simulate(
        step_secs=1, save_secs=4, time_budget=100, **peaks_at(900) | {"eval_every": "1h"}
    )
    assert in_best() == run.result.step == run.result.best["step"]
    assert 95 < run.ended_at <= 100


def test_a_best_that_is_ahead_of_the_checkpoint_survives_a_kill():
    options = {"checkpoint_every": "20steps", **peaks_at(30)}
    kill_at(35, **options)
    assert simulate(max_steps=25, **options).result.best["step"] == in_best() == 30


@pytest.mark.parametrize("scheme", ["file", "memory"])
@pytest.mark.parametrize(("dies_in", "kept"), [("export", 10), ("move_over", 20), ("remove", 20)])
def test_a_kill_while_the_best_is_replaced_leaves_a_whole_one(
    scheme, dies_in, kept, tmp_path, monkeypatch
):
    owner = Exports if dies_in == "export" else Location
    real = getattr(owner, dies_in)

    def dying(self, *arguments, **options):
        if run.device.step == 20 and (owner is Exports or ".best-next" in self.url):
            raise Killed
        return real(self, *arguments, **options)

    options = {
        "model_dir": f"{scheme}://{tmp_path}/run",
        "checkpoint_every": "5steps",
        **peaks_at(30),
    }
    run = Simulation(**options)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(owner, dies_in, dying)
        run.run()
    assert in_best(options["model_dir"]) in (10, kept)
    result = simulate(max_steps=16, **options | {"score": lambda step: 0}).result
    assert result.best["step"] == in_best(options["model_dir"]) == kept


@pytest.mark.parametrize("stops", [[], [25, 33, 47, 50]])
def test_patience_ends_the_run_at_one_step_wherever_its_jobs_end(stops, caplog):
    options = {"patience": 3, **peaks_at(28)}
    for steps in stops:
        simulate(max_steps=steps, **options)
    for _ in range(2):
        result = simulate(**options).result
        assert (result.step, result.stop_reason, result.exit_status) == (60, "patience", 0)
    assert "Nothing to do" in caplog.text
    assert simulate(**options | {"patience": 4}).result.step == 70


def test_a_score_that_is_not_a_number_is_never_the_best():
    scores = {0: 0, 10: float("nan"), 20: 0.1, 30: float("nan")}
    assert simulate(max_steps=30, **peaks_at(0) | {"score": scores.get}).result.best["step"] == 20


def test_patience_alone_goes_by_the_loss_of_each_epoch_and_exports_nothing():
    result = simulate(epoch=7, eval_secs=1, patience=2).result
    assert (result.step, result.best, os.path.exists("run/best")) == (21, None, False)


class Bleu(Hook):
    def after_val_epoch(self, engine):
        engine.log_metrics({"val_bleu": 1 - abs(engine.iter - 20) / 100})

    def after_loop(self, engine):
        engine.log_metrics({"tokens": 100 * engine.iter})


def test_a_hooks_metrics_reach_the_logs_the_result_and_the_best():
    options = peaks_at(0) | {"keep_best": "val_bleu", "steps_per_loop": 5}
    result = simulate(hooks=[Bleu()], max_steps=30, **options).result
    assert column("run/evals.csv", "val_bleu", float) == [0.9, 1, 0.9]
    assert column("run/loops.csv", "tokens") == [500, 1000, 1500, 2000, 2500, 3000]
    assert (result.metrics["val_bleu"], result.metrics["tokens"], in_best()) == (0.9, 3000, 20)
    events = EventAccumulator("run/tensorboard").Reload()
    for name, count in [("val_bleu", 3), ("val_loss", 3), ("tokens", 6), ("loss", 6)]:
        assert len(events.Scalars(name)) == count


def test_the_best_is_recorded_with_what_hooks_add_to_its_evaluation():
    assert (
        simulate(hooks=[Bleu()], max_steps=30, **peaks_at(10)).result.best["metrics"]["val_bleu"]
        == 0.9
    )


@pytest.mark.parametrize("joins", [True, False])
def test_a_hook_may_ask_for_the_closing_evaluation(joins):
    hook = Bleu()
    hook.joins_closing_evaluation = joins
    result = simulate(hooks=[hook], max_steps=19, **peaks_at(0) | {"keep_best": "val_bleu"}).result
    assert (result.metrics.get("val_bleu"), in_best()) == ((0.99, 19) if joins else (None, 10))
    assert [row["step"] for row in rows("run/evals.csv")] == ["10", "19"]


def test_a_hook_can_be_the_only_evaluation():
    class Scores(Hook):
        def after_train_iter(self, engine):
            engine.log_metrics({"val_reward": -abs(engine.iter + 1 - 14)})

    options = {"device": Exports, "keep_best": "val_reward:max", "patience": 2}
    result = simulate(hooks=[Scores(trigger=SeveralIteration(7))], **options).result
    assert (result.step, in_best(), column("run/evals.csv", "step")) == (28, 14, [7, 14, 21, 28])


def test_a_metric_that_one_worker_logs_decides_for_both():
    options = {"keep_best": "val_bleu", "patience": 2, "eval_secs": 1, "eval_every": "10steps"}
    chief, other = run_pair({"hooks": [Bleu()]}, {"hooks": [Hook()]}, **options)
    assert (chief.result.step, other.result.step, chief.result.best["step"]) == (40, 40, 20)


def test_what_is_no_number_is_refused():
    hook = Hook()
    hook.after_loop = lambda engine: engine.log_metrics({"sample": "some text"})
    with pytest.raises(UsageError, match="expected a dictionary of names and numbers"):
        simulate(hooks=[hook])


def test_a_finished_runs_metrics_are_those_of_the_weights_that_the_last_hooks_leave():
    class Checked(Exports):
        def checksum(self):
            return self.step

    class GoesBack(Hook):
        def after_launch(self, engine):
            engine.runner.step = 5

    result = simulate(device=Checked, hooks=[GoesBack()], eval_secs=1, max_steps=30).result
    assert (Path("run/one").read_text(), result.metrics["val_accuracy"]) == ("5", 0.005)


def test_a_finished_run_that_had_no_time_to_evaluate_reports_no_earlier_score():
    def eval_secs(step):
        return 1 if step <= 10 else 100

    run = simulate(step_secs=1, eval_secs=eval_secs, eval_every="10steps", time_budget=19)
    assert (run.evaluated_at, run.result.finished, [*run.result.metrics]) == ([10], True, ["loss"])
