"""The callbacks, on the real Lightning and transformers."""

import contextlib
import json
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import budget
from budget.report import command
from examples.two_workers import free_address
from tests.on_torch.script import crash, terminate
from tests.on_torch.trainers import STEP_SECS, fit, rows, train
from tests.processes import finish, start
from tests.simulation import column, contents, summary

EACH_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch"}
either = pytest.mark.parametrize(("door", "last"), [(fit, "last"), (train, True)])


def saved_step(door):
    if door is fit:
        return torch.load("run/checkpoints/last.ckpt")["global_step"]
    return max(int(one.name.partition("-")[2]) for one in Path("run").glob("checkpoint-*"))


@pytest.mark.parametrize("secs", [17, 18.5, 20, 22])
@pytest.mark.parametrize(
    ("door", "options"),
    [
        (fit, {"min_epochs": 50}),
        (fit, {"every": 4, "check_val_every_n_epoch": 9, "enable_checkpointing": True}),
        (fit, {"val_check_interval": 10, "num_sanity_val_steps": 0}),
        (train, {}),
        (train, {"every": 4, **EACH_EPOCH}),
    ],
)
def test_it_returns_in_time_evaluated_and_saved_with_every_second_in_the_logs(door, options, secs):
    _, net, result = door(secs, **options)
    assert secs - 6.5 < net.clock.now() < secs
    assert (result.stop_reason, result.finished) == ("time_budget", False)
    assert result.step * options.get("every", 1) == net.batches
    assert result.step == saved_step(door) == column("run/evals.csv", "step")[-1]
    assert len(set(steps := column("run/evals.csv", "step"))) == len(steps)
    assert list(result.metrics) == ["loss", "val_loss"]
    in_steps = result.time_secs["train"] + result.time_secs["compile"]
    assert in_steps == pytest.approx(net.batches * STEP_SECS)


@either
def test_a_signal_saves_for_the_trainers_own_resume_and_the_report_reads_the_logs(
    door, last, capsys
):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(budget.Stopped) as caught:
        door(at={13: terminate}, every=4, max_steps=9)
    assert (caught.value.code, saved_step(door)) == (143, 4)
    assert signal.getsignal(signal.SIGTERM) == handler

    before = contents()
    with pytest.raises(
        budget.UsageError, match="saved at step 4, and the trainer starts at step 0"
    ):
        door(every=4, max_steps=9)
    assert contents() == before

    _, net, result = door(resume=last, every=4, max_steps=9)
    assert (net.batches, result.stop_reason, result.finished) == (20, "max_steps", True)
    assert (sum(column("run/loops.csv", "steps")), saved_step(door)) == (9, 9)
    assert 1 < column("run/loops.csv", "loss", float)[0] < 20
    assert command.main(["run"]) == 0
    assert "steps 4 to 9, max_steps" in capsys.readouterr().out


@pytest.mark.parametrize(("door", "options"), [(fit, {}), (train, EACH_EPOCH)])
def test_a_signal_does_not_wait_for_the_trainers_own_evaluation(door, options):
    with pytest.raises(budget.Stopped):
        door(at={-25: terminate}, **options)
    assert (saved_step(door), Path("run/evals.csv").exists()) == (24, False)


@pytest.mark.parametrize(("door", "options"), [(fit, {}), (train, EACH_EPOCH)])
def test_the_callback_changes_no_weight(door, options):
    with_it = door("1h", max_steps=60, **options)[1].bits()
    assert with_it == door(timed=False, max_steps=60, **options)[1].bits()


def test_transformers_resumes_to_the_bits_of_an_unbroken_run():
    assert 0 < train(12, max_steps=60)[2].step < 60
    resumed = train(resume=True, max_steps=60)[1].bits()
    assert resumed == train(timed=False, max_steps=60, output_dir="other")[1].bits()


@pytest.mark.parametrize(("door", "last", "options"), [(fit, "own", {}), (train, True, EACH_EPOCH)])
def test_after_an_error_the_logs_go_on_from_the_trainers_own_checkpoint(door, last, options):
    with pytest.raises(ZeroDivisionError):
        door(at={40: crash}, **options)
    assert (summary()["stop_reason"], summary()["saved_step"]) == ("error", 24)
    resume = next(Path("run/checkpoints").glob("epoch*")) if last == "own" else last
    result = door(resume=resume, max_steps=30, **options)[2]
    assert (result.jobs[-1]["first_step"], column("run/loops.csv", "step")[-1]) == (24, 30)
    assert 0 < result.time_secs["lost"] < 3


def test_the_last_checkpoint_competes_for_the_best_in_transformers():
    best = {"load_best_model_at_end": True, "save_total_limit": 1, "learning_rate": 0.01}
    trainer, _, result = train(30, eval_strategy="steps", eval_steps=80, save_steps=80, **best)
    assert 80 < result.step < 160
    assert trainer.state.best_model_checkpoint == f"run/checkpoint-{result.step}"
    assert trainer.evaluate()["eval_loss"] == pytest.approx(result.metrics["val_loss"])


def test_lightning_can_validate_afterwards_and_another_runs_last_checkpoint_is_kept():
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/checkpoints/last.ckpt").write_text("another run's")
    keeper = ModelCheckpoint(monitor="val_loss")
    trainer, _, result = fit(20, extra=[keeper], min_steps=999)
    (scores,) = trainer.validate(
        dataloaders=trainer.val_dataloaders, ckpt_path="best", verbose=False
    )
    assert scores == pytest.approx({"val_loss": result.metrics["val_loss"]})
    stored = torch.load("run/checkpoints/last.ckpt")["callbacks"][keeper.state_key]
    assert stored["best_model_path"] == keeper.best_model_path
    assert Path("run/checkpoints/last.ckpt.earlier-1").read_text() == "another run's"


@pytest.mark.parametrize("door", ["lightning", "transformers"])
def test_bad_options_are_refused_as_the_callback_is_made(door):
    with pytest.raises(budget.UsageError, match="time_budget: '1:30' could mean"):
        getattr(budget, door).TimeBudget("1:30")
    with pytest.raises(budget.UsageError, match="max_steps is the trainer's to decide"):
        getattr(budget, door).TimeBudget("4h", max_steps=5)


@either
def test_slurms_limit_holds_with_no_duration(door, last, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", "20")
    _, net, result = door()
    assert (result.stop_reason, net.clock.now() < 20) == ("deadline", True)


def test_two_processes_stop_at_the_same_step():
    meeting = dict(zip(("MASTER_ADDR", "MASTER_PORT"), free_address().split(":"), strict=True))
    sizes = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", **meeting}
    ranks = [
        start(
            "-m",
            "tests.on_torch.trainers",
            log=f"log-{n}",
            env={"RANK": n, "LOCAL_RANK": n, **sizes},
        )
        for n in "01"
    ]
    assert list(map(finish, ranks)) == [0, 0], Path("log-0").read_text() + Path("log-1").read_text()
    for door in ("fit", "train"):
        first, second = (json.loads(Path(door, f"found-{n}.json").read_text()) for n in "01")
        code, stopped_at, step, *rest, _ = first
        assert (first, code, rest) == (second, 143, ["time_budget", True])
        assert 3 <= stopped_at < step


@pytest.mark.parametrize("at", [{24: terminate}, {-45: terminate}, {30: terminate}, None])
@pytest.mark.parametrize(("save_last", "interval"), [(True, 1.0), ("link", 1.0), (None, 12)])
def test_lightning_leaves_out_no_batch_and_no_epochs_end_over_stops(at, save_last, interval):
    def job(secs, at):
        judges = [
            EarlyStopping("val_loss", patience=9),
            ModelCheckpoint(monitor="val_loss", save_last=save_last),
        ]
        return fit(secs, at, "last", extra=judges, max_epochs=3, val_check_interval=interval)[2]

    for secs, fault in [(None, at)] if at else [(16, None), (18, None)]:
        with contextlib.suppress(budget.Stopped):
            assert not job(secs, fault).finished
    assert job(None, None).step == 72
    assert {24, 48, 72} <= set(column("run/evals.csv", "step"))


def test_a_branch_from_an_earlier_checkpoint_leaves_the_runs_logs_alone():
    def job(name, resume, epochs):
        options = {"extra": [ModelCheckpoint(save_top_k=-1)], "logger": CSVLogger("logs", name)}
        return fit(resume=resume, max_epochs=epochs, **options)[2].model_dir

    first = job("first", None, 2)
    assert job("more", f"{first}/checkpoints/last.ckpt", 3) == first
    before = contents(first)
    assert job("branch", next(Path(first).glob("checkpoints/epoch=0*")), 2) != first
    assert contents(first) == before


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(400))


@pytest.mark.parametrize(
    ("door", "sets", "names"),
    [
        (fit, torch.utils.data.DataLoader(Stream(), 4), 1),
        (fit, [torch.utils.data.DataLoader(rows(size), 4) for size in (100, 200)], 2),
        (train, Stream(), 1),
        (train, {"a": rows(100), "b": rows(200)}, 2),
    ],
)
def test_validation_of_unknown_length_or_in_several_sets_is_in_time(door, sets, names):
    _, net, result = door(60, sets=sets)
    assert (len(result.metrics) - 1, net.clock.now() < 60) == (names, True)


def test_transformers_keeps_the_last_checkpoint_beside_an_earlier_best():
    best = {"load_best_model_at_end": True, "save_total_limit": 1, "greater_is_better": True}
    trainer, _, result = train(25, **EACH_EPOCH, **best)
    assert trainer.state.best_model_checkpoint == "run/checkpoint-24"
    assert (saved_step(train), trainer.args.save_total_limit) == (result.step, 1) != (24, 1)
