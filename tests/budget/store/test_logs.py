import errno
import io
import random
import signal
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import budget
from budget import ManualClock
from budget.store import logs
from budget.store.files import Location
from budget.store.logs import CsvLog
from budget.store.spreadsheet import Sheet
from tests.guard.sitecustomize import OutsideHostError, guard
from tests.simulation import At, Device, column, rows, simulate, summary


def test_the_files_have_their_columns_and_the_summary_is_strict():
    simulate(max_steps=5, eval_secs=1, score=lambda step: float("nan"))
    assert Path("run/loops.csv").read_text().splitlines()[0] == (
        "step,epoch,steps,loop_secs,target_secs,step_secs,mean_step_secs,std_step_secs,"
        "next_steps,cut_by,compiled,elapsed_secs,learning_rate,input_wait_secs,loss"
    )
    assert list(rows("run/evals.csv")[0]) == [
        "step",
        "epoch",
        "elapsed_secs",
        "val_loss",
        "val_accuracy",
    ]
    assert summary()["metrics"] == {"loss": 0.2, "val_loss": 0.5, "val_accuracy": None}


def test_a_late_metric_gets_its_column_and_names_stay_text(caplog):
    class Grows(Device):
        def train(self, steps):
            loop = super().train(steps)
            late = {"=SUM(1,2)": 1, "step": 2, "\x1b[2J": 3} if self.step > 1 else {}
            return budget.Loop(loop.steps, {**loop.metrics, **late})

    simulate(device=Grows, steps_per_loop=1, max_steps=3)
    assert column("run/loops.csv", "'=SUM(1,2)", str) == ["", "1", "1"]
    assert column("run/loops.csv", "step") == [1, 2, 3]
    assert column("run/loops.csv", "metric_step", str) == ["", "2", "2"]
    assert "\x1b" not in "".join(caplog.messages)


def test_a_torn_row_is_dropped_on_resume():
    simulate(steps_per_loop=10, max_steps=20)
    with open("run/loops.csv", "a") as file:
        file.write("3")
    simulate(steps_per_loop=10, max_steps=30)
    assert column("run/loops.csv", "step") == [10, 20, 30]


def test_a_mount_that_rejects_appends_gets_every_row(monkeypatch):
    def no_appends(path, mode):
        raise OSError(errno.EOPNOTSUPP, "no appends")

    monkeypatch.setattr(logs, "open", no_appends, raising=False)
    simulate(steps_per_loop=1, max_steps=5)
    assert column("run/loops.csv", "step") == [1, 2, 3, 4, 5]


def test_a_bucket_is_written_once_a_minute(tmp_path):
    clock, file = ManualClock(), Location.at(f"memory://{tmp_path.name}/log.csv")
    log, versions = CsvLog(file, clock), set()
    for step in range(600):
        log.add({"step": step})
        versions.add(file.read())
        clock.advance(1)
    log.flush()
    assert len(versions) == 10
    assert file.read().split()[1:] == [b"%d" % step for step in range(600)]


@pytest.mark.parametrize("is_killed", [True, False])
def test_a_checkpoint_waits_for_no_log_and_yet_a_kill_loses_no_row(is_killed, tmp_path, caplog):
    run, at_the_save = Location.at(f"memory://{tmp_path.name}"), {}

    class Looks(Device):
        def finalize(self):
            at_the_save.update({name: (run / name).read() for name in ("loops.csv", "evals.csv")})

    options = {"model_dir": run.url, "steps_per_loop": 10, "eval_secs": 0, "eval_every": "10steps"}
    simulate(device=Looks, hooks=[At(30, lambda _: signal.raise_signal(signal.SIGTERM))], **options)
    assert [len(content.splitlines()) for content in at_the_save.values()] == [2, 2]
    for name, content in at_the_save.items() if is_killed else ():
        (run / name).write(content)
    simulate(max_steps=50, **options)
    run.download("copy")
    assert (
        column("copy/loops.csv", "step") == column("copy/evals.csv", "step") == [10, 20, 30, 40, 50]
    )
    assert "gap" not in caplog.text


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_any_runner_gets_tensorboard_scalars_without_the_steps_that_were_lost(scheme, tmp_path):
    run = Location.at(f"{scheme}://{tmp_path}/run")
    options = {"model_dir": run.url, "steps_per_loop": 10, "checkpoint_every": "10steps"}
    simulate(max_steps=30, **options)
    (run / "checkpoints" / (run / "checkpoints").names()[-1]).remove()
    simulate(max_steps=40, eval_secs=1, loss=lambda step: 7, **options)
    (run / "tensorboard").download("events")
    events = EventAccumulator("events").Reload()
    losses = {event.step: event.value for event in events.Scalars("loss")}
    assert losses == pytest.approx({10: 0.1, 20: 0.05, 30: 7, 40: 7})
    assert len(events.Scalars("loss")) == 4
    assert [(event.step, event.value) for event in events.Scalars("val_loss")] == [(40, 0.5)]


def test_a_carried_row_fills_in_what_its_earlier_version_lacks():
    Path("log.csv").write_text("step,value\n1,a\n")
    CsvLog(Location.at("log.csv"), ManualClock()).keep_until(
        2, [{"step": 1, "value": "b", "own": 7}]
    )
    assert Path("log.csv").read_text() == "step,value,own\n1,a,7\n"


def test_a_second_row_for_a_step_replaces_the_first():
    log = CsvLog(Location.at("log.csv"), ManualClock())
    for step, value in [(1, "a"), (2, "b"), (2, "c"), (3, "d"), (3, "e")]:
        log.add({"step": step, "value": value})
    assert Path("log.csv").read_text() == "step,value\n1,a\n2,c\n3,e\n"


def as_a_spreadsheet_saves(table, rng):
    separator = rng.choice(",;\t")
    cells = [[c if separator == "," else c.replace(".", ",") for c in row] for row in table]
    quote, tail = rng.choice(["", '"']), rng.choice(["", separator * 2])
    lines = [separator.join(quote + cell + quote for cell in row) + tail for row in cells]
    lines.insert(rng.randrange(len(lines) + 1), rng.choice(["", separator * 3]))
    end = rng.choice(["\n", "\r\n", "\r"])
    return (rng.choice(["", "\ufeff"]) + end.join(lines) + rng.choice(["", end])).encode()


def test_a_log_reads_the_same_after_any_spreadsheet():
    rng = random.Random(0)
    table = [["step", "cut_by", "loss"], ["1", "", "0.5"], ["20", "hook:é", "1.5E-05"]]
    for _ in range(300):
        content = as_a_spreadsheet_saves(table, rng)
        read = Sheet(io.BytesIO(content), "log")
        assert [read.columns, *read] == table, content


@pytest.mark.parametrize("seed", range(6))
def test_a_run_resumes_after_its_log_was_saved_in_a_spreadsheet(seed):
    simulate(steps_per_loop=10, max_steps=20)
    table = [line.split(",") for line in Path("run/loops.csv").read_text().splitlines()]
    Path("run/loops.csv").write_bytes(as_a_spreadsheet_saves(table, random.Random(seed)))
    simulate(steps_per_loop=10, max_steps=40)
    assert column("run/loops.csv", "loss", float) == pytest.approx([1 / 10, 1 / 20, 1 / 30, 1 / 40])


def test_the_socket_guard_tells_this_machine_from_others():
    assert guard("socket.connect", (None, ("127.0.0.1", 80))) is None
    with pytest.raises(OutsideHostError):
        guard("socket.getaddrinfo", ("outside.invalid", 80))  # Only the check runs, no look-up.
