"""`budget.load` on NumPy, and how a step is found in a folder that changes."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import budget
from budget import UsageError
from budget.store import checksums
from budget.store.files import Location
from tests.simulation import contents, simulate


def new_state():
    return {"weights": {"a": np.zeros(3), "b": np.zeros(2, "int32")}, "other": np.zeros(1), "n": 0}


def train(folder="run", steps=10, best=3, body=lambda step: None, state=None, **options):
    """Each value is the number of steps. It saves at each second step, and evaluates at each."""
    state, clock = state or new_state(), budget.ManualClock()
    options = {"checkpoint_every": "2steps", "eval_every": "1steps", "keep_best": "loss", **options}
    options |= {"evaluate": lambda: {"loss": abs(state["n"] - best)}, "max_steps": steps}
    with budget.Run(folder, state=state, clock=clock, verbose=False, **options) as run:
        for _ in run.batches(range(4)):
            body(run.step)
            state["weights"] = {name: one + 1 for name, one in state["weights"].items()}
            state["other"] += 1
            state["n"] += 1
            clock.advance(1)


def loaded(folder="run", step="last"):
    found = budget.load(state := new_state(), folder, step)
    assert {*state["weights"]["a"], *state["weights"]["b"], *state["other"]} == {found}
    return found


def checkpoint(step):
    return max(Path("run/checkpoints").glob(f"*-step-{step:012}"))


def damage(path):
    path.write_bytes(path.read_bytes()[:-1] + b"?")


@pytest.mark.parametrize("is_remote", [False, True])
def test_each_kept_step_is_loaded_and_the_folder_is_only_read(is_remote, tmp_path):
    def files():
        return {name: (root / name).read() for name in root.files()}

    train(folder := f"memory://{tmp_path.name}/run" if is_remote else tmp_path / "run")
    root = Location.at(str(folder))
    before = files()
    typed = ["last", " LAST", "Best", 3, 6, " 8 ", np.int64(8), "1e1"]
    assert [loaded(folder, step) for step in typed] == [10, 10, 3, 3, 6, 8, 8, 10]
    with pytest.raises(UsageError, match=r"step 4 of .* kept: 3 \(the best\), 6, 8, 10\.$"):
        loaded(folder, 4)
    assert files() == before


READ_ONLY = """
import os, sys, budget, numpy as np
def guard(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    changes = event in ("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.utime", "os.chmod")
    if (writes or changes) and os.path.relpath(str(arguments[0])).startswith("run"):
        print("wrote", arguments[0])
sys.addaudithook(guard)
for step in ("last", "best"):
    print(budget.load({"other": np.zeros(1)}, "run", step))
print({"jax", "keras", "tensorflow", "torch"} & set(sys.modules))
"""


def test_a_read_only_folder_will_do_and_no_framework_is_imported():
    train()
    for path in [Path("run"), *Path("run").rglob("*")]:  # Root may write anyway, hence the guard.
        path.chmod(0o555)
    try:
        said = subprocess.check_output([sys.executable, "-c", READ_ONLY], text=True)
    finally:
        for path in [Path("run"), *Path("run").rglob("*")]:
            path.chmod(0o755)
    assert said.split() == ["10", "3", "set()"]


def test_a_part_of_the_state_is_loaded_and_starts_a_new_run(caplog):
    train()
    part = {"n": 0}
    assert (budget.load(part, "run", 8), part) == (8, {"n": 8})
    budget.load(state := new_state(), "run", "best")
    assert state["n"] == 0 and "Left as it was: state['n']." in caplog.text
    train("next", steps=2, state=state)
    assert state["weights"]["a"].tolist() == [5, 5, 5]


@pytest.mark.parametrize("step", ["last", "best"])
@pytest.mark.parametrize(
    "weights",
    [
        {"a": np.zeros(3)},
        {"a": np.zeros(3), "b": np.zeros(5, "int32")},
        {"a": np.zeros(3), "b": np.zeros(2)},
        {"a": np.zeros(3), "b": np.zeros(2, "int32"), "c": np.zeros(1)},
    ],
)
def test_a_state_that_does_not_fit_stays_as_it_was(step, weights):
    train(steps=4)
    state = {"other": (other := np.zeros(1)), "weights": weights}
    with pytest.raises(UsageError, match="does not fit") as refusal:
        budget.load(state, "run", step)
    assert "new model_dir" not in str(refusal.value) and "/copy" not in str(refusal.value)
    assert state["other"] is other and state["weights"] is weights
    assert not any(one.any() for one in [other, *weights.values()])


def test_bad_input_gets_one_clear_message():
    train(keep_best=None)
    simulate(model_dir="other", max_steps=3)
    for state, folder, step, message in [
        *(({"n": 0}, "run", one, "step: expected last") for one in ("first", -1, 1.5, True, None)),
        ({"n": 0}, "run", "best", "Only a run with keep_best"),
        ({"n": 0}, "nowhere", "last", "it is no folder"),
        ({"n": 0}, "run/summary.json", "last", "Not a directory"),
        ({"n": 0}, None, "last", "model_dir: expected"),
        ({"n": 0}, "other", "last", "not made by budget.Run"),
        ({"weight": 0}, "run", "last", "has no 'weight'.* Did you mean weights"),
        ({}, "run", "last", "state: expected"),
        (np.zeros(1), "run", "last", "state: expected a dictionary"),
    ]:
        with pytest.raises(UsageError, match=message):
            budget.load(state, folder, step)
    assert not os.path.exists("nowhere")


def test_only_the_last_falls_back_from_damage(caplog):
    train()
    damage(checkpoint(10) / "state.safetensors")
    damage(Path("run/best/state.npz"))
    before = contents()
    assert loaded() == 8 and "000010' is damaged" in caplog.text
    for step in (10, "best"):
        with pytest.raises(UsageError, match="is damaged"):
            loaded(step=step)
    assert contents() == before


def test_the_newest_checkpoint_is_the_one_that_was_saved_last():
    train()
    train("again", steps=8, state=new_state() | {"n": 100})
    shutil.copytree(
        max(Path("again/checkpoints").iterdir()), f"run/checkpoints/{99:08}-step-{8:012}"
    )
    for step in ("last", 8):
        assert (budget.load(state := {"n": 0}, "run", step), state) == (8, {"n": 108})


def once(monkeypatch, owner, name, action):
    """Has `action` done just after the next call of that function."""
    usual = getattr(owner, name)

    def patched(*arguments):
        monkeypatch.setattr(owner, name, usual)
        result = usual(*arguments)
        action()
        return result

    monkeypatch.setattr(owner, name, patched)


def test_a_checkpoint_that_is_pruned_during_a_load_is_not_called_damaged(monkeypatch, caplog):
    train()
    once(monkeypatch, checksums, "check", lambda: train(steps=20))
    assert loaded() == 20 and "damaged" not in caplog.text
    once(monkeypatch, checksums, "check", lambda: train(steps=30))
    with pytest.raises(UsageError, match="26, 28, 30"):
        loaded(step=20)


def test_a_best_that_is_replaced_during_a_load_is_read_again(monkeypatch, tmp_path):
    """In a bucket, the two have the same size, and no checksum."""
    train(folder := f"memory://{tmp_path.name}", best=99)
    once(monkeypatch, Location, "exists", lambda: train(folder, steps=20, best=99))
    assert loaded(folder, "best") == 20


def test_a_swap_that_a_kill_cut_off_gives_the_new_best():
    train(best=99)
    shutil.copytree("run/best", "old")
    train(steps=12, best=99)
    os.rename("run/best", "run/.best-next")
    os.rename("old", "run/best")
    shutil.copy("run/.best-next/state.npz", "run/best")
    assert loaded(step="best") == 12


@pytest.fixture
def whole_requests(monkeypatch):
    """As in a bucket. In `memory://`, threads share one open file, and see half of an upload."""
    lock = threading.RLock()

    def whole(request):
        def locked(*arguments, **keywords):
            with lock:
                return request(*arguments, **keywords)

        return locked

    for name in ("get_file", "put_file", "cp_file", "rm_file", "rmdir", "ls", "info", "exists"):
        monkeypatch.setattr(MemoryFileSystem, name, whole(getattr(MemoryFileSystem, name)))


@pytest.mark.parametrize("is_remote", [False, True])
def test_loads_beside_a_live_job_are_each_of_one_step(is_remote, tmp_path, whole_requests):
    folder = f"memory://{tmp_path.name}" if is_remote else "run"
    found, faults, turn = [], [], threading.Semaphore(0)
    is_over = threading.Event()

    def read():
        try:
            while not is_over.is_set():
                found.append((loaded(folder), loaded(folder, "best")))
                turn.release()
        except Exception as error:
            faults.append(error)
            turn.release(99)

    def body(step):
        """The reader gets a quiet moment at times, so that it cannot use up its tries."""
        if step == 5:
            reader.start()
        if step >= 5 and step % 4 == 1:
            while not faults and turn.acquire(blocking=False):
                pass
            turn.acquire()

    reader = threading.Thread(target=read)
    try:
        train(folder, steps=40, best=99, body=body, keep_checkpoints=1)
    finally:
        is_over.set()
        reader.join()
    assert not faults and len(set(found)) > 5
