"""Two jobs never write one folder, and a dead one never blocks it."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest

from budget import UsageError
from budget.store import lock
from budget.store.files import Location
from budget.store.lock import LEASE, Lease, here
from tests.simulation import At, Simulation, simulate

WALL = 1_900_000_000


@pytest.fixture(params=["bucket", "no locks", "a lock for ever", "locks for one host"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "bucket":
        yield Location.at(f"memory://{tmp_path.name}/run")
        return
    (root := Location.at("run")).make_folder()
    with contextlib.closing(lock.Lock(root)):
        if request.param == "no locks":
            monkeypatch.setattr(lock.fcntl, "flock", refuse_as_a_cray_does)
        if request.param == "locks for one host":
            monkeypatch.setattr(lock.fcntl, "flock", lambda *_: None)
        yield root


def refuse_as_a_cray_does(*_):
    raise OSError(524, "Unknown error 524")


def lease(folder, at=WALL, place=("elsewhere", ""), pid=1):
    holder = {"job": "other", "host": place[0], "container": place[1], "pid": pid, "at": at}
    holder["of a later release"] = 1
    (folder / LEASE).write(json.dumps(holder).encode())


@pytest.mark.parametrize(("age", "wait"), [(0, 25), (20, 5), (3600, 0), (-3600, 25)])
def test_a_vanished_machine_is_waited_for_only_until_its_lease_lapses(folder, age, wait):
    lease(folder, WALL - age)
    run = simulate(model_dir=folder.url, max_steps=1, step_secs=1)
    assert (run.result.finished, run.ended_at) == (True, wait + 1)
    assert not (folder / LEASE).exists()


def test_a_job_that_renews_its_lease_keeps_the_folder(folder):
    lease(folder)
    second = Simulation(model_dir=folder.url, max_steps=1)
    with (
        second.clock.every(10, lambda: lease(folder, second.clock.wall())),
        pytest.raises(UsageError, match=r"Another job is running .* process 1 on elsewhere"),
    ):
        second.run()
    assert (second.ended_at, set(folder.names()) - {lock.LOCK}) == (10, {LEASE})


def test_a_job_renews_its_own_lease_also_within_a_long_step(folder):
    def look(engine):
        ages.append(run.clock.wall() - json.loads((folder / LEASE).read())["at"])

    ages = []
    lease(folder, 0)
    run = Simulation(model_dir=folder.url, max_steps=4, step_secs=12, hooks=[At(3, look)])
    assert (run.run().result.finished, ages) == (True, [0])


def test_a_job_that_was_taken_for_dead_writes_nothing_more(folder):
    lease(folder, 0)
    options = {"step_secs": 1, "checkpoint_every": "20steps", "max_steps": 99}
    with pytest.raises(UsageError, match="has taken over"):
        simulate(model_dir=folder.url, hooks=[At(25, lambda _: lease(folder))], **options)
    assert [name[-2:] for name in (folder / "checkpoints").names()] == ["20"]
    assert json.loads((folder / LEASE).read())["job"] == "other"


def test_a_frozen_job_knows_that_another_has_come_and_gone(tmp_path):
    def freeze(engine):
        (folder / LEASE).remove()
        run.clock.advance(60)

    folder = Location.at(f"memory://{tmp_path.name}")
    run = Simulation(model_dir=folder.url, max_steps=20, hooks=[At(10, freeze)])
    with pytest.raises(UsageError, match="has taken over"):
        run.run()
    assert not (folder / "checkpoints").exists()


def test_an_outage_holds_the_writes_back_and_loses_no_row(tmp_path, monkeypatch):
    def out_of_reach(self):
        if 20 <= run.clock.now() < 200:
            asked.append(run.clock.now())
            raise OSError("503")
        return holder(self)

    asked, holder, folder = [], Lease.holder, Location.at(f"memory://{tmp_path.name}")
    monkeypatch.setattr(Lease, "holder", out_of_reach)
    look = At(150, lambda _: asked.append(len((folder / "loops.csv").read().splitlines())))
    run = Simulation(model_dir=folder.url, max_steps=250, step_secs=1, hooks=[look])
    assert run.run().result.finished
    assert 2 in asked and len(asked) < 40  # The header and one row; and not once for each loop.
    assert len((folder / "loops.csv").read().splitlines()) == 251


def test_a_killed_job_of_this_machine_is_not_waited_for(tmp_path):
    folder, gone = Location.at(f"memory://{tmp_path.name}"), subprocess.Popen(["true"])
    gone.wait()
    lease(folder, place=here(), pid=gone.pid)
    assert simulate(model_dir=folder.url, max_steps=1, step_secs=1).ended_at == 1
    lease(folder, place=(here()[0], "another container"), pid=gone.pid)
    assert simulate(model_dir=folder.url, max_steps=2, step_secs=1).ended_at == 26


@pytest.mark.parametrize("content", [b"", b"[]", b'{"job": 1}', b"\xff"])
def test_a_damaged_lease_holds_nothing(content, tmp_path):
    ((folder := Location.at(f"memory://{tmp_path.name}")) / LEASE).write(content)
    assert simulate(model_dir=folder.url, max_steps=1, step_secs=1).ended_at == 1


def test_a_file_system_with_no_locks_is_named(monkeypatch, caplog):
    monkeypatch.setattr(lock.fcntl, "flock", refuse_as_a_cray_does)
    assert simulate(max_steps=1).result.finished
    assert "has no locks (Unknown error 524)" in caplog.text
    assert not Path("run", LEASE).exists()
