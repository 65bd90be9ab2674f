"""A run deletes or replaces only what it wrote."""

import json
from pathlib import Path

import fsspec
import pytest

import budget
from budget import UsageError
from budget.report.reading import read_run
from budget.store.files import Location
from tests.simulation import At, Device, simulate, summary

MINE = b'{"accuracy": 0.93}'
JOB = {"eval_secs": 0.1, "eval_every": "10steps", "checkpoint_every": "10steps"}


class Exports(Device):
    name = "model"

    def export(self, folder):
        Path(folder, self.name).write_text(f"step {self.step:04}")

    def load_export(self, folder):
        if not Path(folder, self.name).read_text().startswith("step"):
            raise budget.DamagedCheckpointError("It is of another model.")

    def parts(self):
        return {f"of-{self.step // 20}": lambda folder: Path(folder, "base").touch()}


def job(last, **options):
    return simulate(
        **{"device": Exports, "keep_best": "accuracy", **JOB, **options}, max_steps=last
    )


@pytest.fixture(params=["run", "memory://exports/run"])
def root(request):
    yield Location.at(request.param)
    fsspec.filesystem("memory").store.clear()


def put(root, name, content=MINE):
    (root / name).beside("").make_folder()
    (root / name).write(content)


@pytest.mark.parametrize("written_at", [None, 15])
def test_a_users_files_stay_beside_the_runs(root, written_at):
    names = ["best/notes.txt", "best/old/model", "checkpoints/parts/a.bin", "checkpoints/parts/b/c"]

    def write(engine=None):
        for name in [*names, "checkpoints/epoch3.keras", "trainable.npz"]:
            put(root, name)

    hooks = [At(written_at, write)] if written_at else write() or []
    for last in (40, 90):
        job(last, model_dir=root.url, hooks=hooks)
    assert [(root / name).read() for name in [*names, "trainable.npz"]] == [MINE] * 5
    assert (root / "best/model").read() == (root / "model").read() == b"step 0090"
    assert (root / "checkpoints/parts").names() == ["a.bin", "b", "of-3", "of-4"]


@pytest.mark.parametrize("name", ["model", "best/model", "best/best.json", "summary.json"])
def test_a_file_in_the_way_is_refused_before_the_first_step(root, name):
    put(root, name)
    with pytest.raises(UsageError, match=name):
        job(20, model_dir=root.url, step_secs=lambda step: pytest.fail("It has trained."))
    assert (root / name).read() == MINE


@pytest.mark.parametrize("name", ["model", "best/model"])
def test_a_file_that_a_hook_writes_in_the_runs_place_stays_and_no_step_is_lost(name):
    job(10)
    with pytest.raises(UsageError, match="is not as this run wrote it"):
        job(20, hooks=[At(15, lambda engine: Path("run", name).write_text("step mine"))])
    assert (Path("run", name).read_text(), summary()["saved_step"]) == ("step mine", 20)
    Path("run", name).unlink()
    assert job(30).result.finished


def test_an_export_of_another_kind_takes_away_only_the_runs_own():
    class Other(Exports):
        name = "weights"

    job(10)
    job(20, device=Other)
    assert [Path("run/model").exists(), Path("run/best/model").exists()] == [False, False]
    Path("run/model").write_bytes(MINE)
    job(30, device=Other)
    assert Path("run/model").read_bytes() == MINE


def test_a_finished_run_never_takes_another_file_for_its_export():
    job(10)
    Path("run/model").write_text("step mine")
    with pytest.raises(UsageError, match="is not as this run wrote it"):
        job(10)
    Path("run/model").write_text("cut")
    job(10)
    assert [path.read_text() for path in sorted(Path("run").glob("model*"))] == ["step 0010", "cut"]


def test_a_summary_that_a_hook_writes_is_kept():
    simulate(max_steps=20, hooks=[At(10, lambda _: Path("run/summary.json").write_bytes(MINE))])
    assert (Path("run/summary.json.unreadable-1").read_bytes(), summary()["step"]) == (MINE, 20)


@pytest.mark.parametrize("depth", [600, 200_000])
@pytest.mark.parametrize(
    "pattern", ["summary.json", ".lease", ".exports.json", "checkpoints/*20/*.json"]
)
def test_json_that_is_nested_too_deeply_is_damage(pattern, depth):
    job(20)
    Path("run/.lease").touch()
    [first, *_] = paths = list(Path("run").glob(pattern))
    for path in paths:
        path.write_text(json.dumps(summary())[:-1] + f', "jobs": {"[" * depth}{"]" * depth}}}')
    if first.name == "summary.json":
        with pytest.raises(UsageError, match="is damaged"):
            read_run("run")
    assert job(30).result.step == 30


def test_a_run_that_has_exported_nothing_so_far_does_not_take_a_users_file_for_its_own():
    job(10, device=type("Silent", (Exports,), {"export": lambda *_: None}), keep_best=None)
    Path("run/model").write_bytes(MINE)
    with pytest.raises(UsageError, match="is not as this run wrote it"):
        job(20)


def test_a_users_model_is_in_the_way_only_of_an_export_of_its_name():
    put(root := Location.at("run"), "model.keras")
    with pytest.raises(UsageError, match=r"model\.keras' is not as this run wrote it"):
        job(10, device=type("Keras", (Exports,), {"name": "model.keras"}))
    assert job(10).result.finished
    assert (root / "model.keras").read() == MINE
