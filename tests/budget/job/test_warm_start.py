"""What a later job takes over: compiled programs, and the timings of a rehearsal."""

import dataclasses
import shutil
import threading
from pathlib import Path

import pytest

import budget
from budget.store import compile_cache
from budget.timing import machine
from tests import cluster
from tests.simulation import Device, Simulation, simulate


class Compiles(Device):
    """It compiles a program, in 20 s, unless it finds that in its own folder."""

    compile_cache_folder = "local"
    platform = "one"

    def describe_platform(self):
        return self.platform

    def train(self, steps):
        if not (program := Path("local", "step.bin")).exists():
            program.parent.mkdir(exist_ok=True)
            program.write_bytes(b"code")
            self.compile_secs = 20
        assert program.read_bytes() == b"code"
        return super().train(steps)


def compiles(steps, platform="one", **options):
    """Whether a job on a new machine has to compile."""
    shutil.rmtree("local", ignore_errors=True)
    run = Simulation(device=Compiles, max_steps=steps, **options)
    run.device.platform = platform
    return run.run().ended_at > 20


def test_a_later_job_does_not_compile_unless_it_is_on_another_platform():
    assert [compiles(1), compiles(2), compiles(3, "two"), compiles(4)] == [True, False, True, False]


def test_the_cache_can_be_shared_by_runs_or_turned_off():
    shared = [compiles(1, model_dir=name, compile_cache="memory://programs") for name in "ab"]
    off = [compiles(steps, compile_cache=" OFF") for steps in (1, 2)]
    assert (shared, off) == ([True, False], [True, True])
    assert not list(Path().glob("*/compile_cache"))


def test_a_damaged_entry_is_replaced_and_a_strangers_file_is_left_alone():
    compiles(1)
    [entry] = Path("run/compile_cache").iterdir()
    entry.write_bytes(b"cod")
    Path("run/compile_cache/notes.txt").touch()
    assert [compiles(2), compiles(3)] == [True, False]
    assert len(list(entry.parent.iterdir())) == 2


def test_a_cache_that_cannot_be_used_gets_a_warning(caplog):
    Path("file").touch()
    assert compiles(1, compile_cache="file/cache")
    assert caplog.text.count("Cannot use the compile cache") == 1


def test_the_cache_keeps_to_its_cap(monkeypatch):
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 10)
    for steps, platform in enumerate("abcd", 1):
        compiles(steps, platform)
    assert len(list(Path("run/compile_cache").iterdir())) == 2


def test_what_is_compiled_outside_a_loop_is_stored_too():
    class Prepares(Device):
        compile_cache_folder = "."

        def prepare(self, engine):
            Path("step.bin").write_bytes(b"code")
            self.clock.advance(self.call_secs)

        def evaluate(self, first, count):
            Path(f"evaluation of {min(self.step, 1)}.bin").write_bytes(b"code")
            return super().evaluate(first, count)

    def stored():
        return {one.name.rpartition("-")[2] for one in Path("run/compile_cache").iterdir()}

    with pytest.raises(budget.UsageError, match="time_budget"):
        simulate(device=Prepares, time_budget=10, call_secs=20)
    assert stored() == {"step.bin"}
    simulate(device=Prepares, eval_secs=1, eval_every="5steps", max_steps=10)
    assert "evaluation of 1.bin" in stored()


@pytest.fixture
def pod(monkeypatch):
    """Runs a job on two new hosts, and says which of them had to compile."""
    own = threading.local()

    class Host(cluster.Worker):
        compile_cache_folder = property(lambda self: f"host{self.index}")
        caches_on_one_worker = property(lambda self: len(facts["writers"]) == 1)

        def agree(self, values):
            own.processor = facts["processors"][self.index]
            return super().agree(values)

        def prepare(self, engine):
            program = Path(self.compile_cache_folder, "step.bin")
            self.has_compiled = not program.exists()
            if self.has_compiled and self.index in facts["writers"]:
                program.parent.mkdir(exist_ok=True)
                program.write_bytes(b"code of %d" % self.index)

    def run(steps, writers, processors="aa"):
        facts.update(writers=writers, processors=processors)
        for folder in Path().glob("host*"):
            shutil.rmtree(folder)
        pair = cluster.run_pair({}, {}, max_steps=steps)
        assert [one.result.step for one in pair] == [steps, steps]
        return [one.device.has_compiled for one in pair]

    facts = {}
    monkeypatch.setattr(cluster, "Worker", Host)
    monkeypatch.setattr(machine, "processor", lambda: own.processor)
    return run


@pytest.mark.parametrize("writers", [[0], [1], [0, 1]])
def test_a_program_is_stored_once_whichever_workers_have_written_it(pod, writers):
    assert [pod(1, writers), pod(2, writers)] == [[True, True], [False, False]]
    assert len(list(Path("run/compile_cache").iterdir())) == 1


def test_workers_with_different_processors_all_compile_until_all_can_load(pod):
    assert [pod(steps, [0], "ab") for steps in (1, 2, 3)] == [[True, True]] * 3
    assert len(list(Path("run/compile_cache").iterdir())) == 1
    assert [pod(4, [0], "ba"), pod(5, [0], "ab")] == [[True, True], [False, False]]


JOB = {"step_secs": 1, "save_secs": 4, "eval_secs": 3, "time_budget": 100, "max_steps": 10**6}


def rehearses(caplog, **options):
    caplog.clear()
    run = simulate(**JOB | options)
    assert run.evaluated_at[-1] == run.result.step
    assert 96 < run.ended_at <= 100
    return "Rehearsing" in caplog.text


def test_only_the_first_job_rehearses_and_all_end_on_time(caplog):
    assert [rehearses(caplog) for _ in range(3)] == [True, False, False]


@pytest.mark.parametrize("end", [{"max_score": 0.12}, {}])
def test_the_score_is_found_among_this_jobs_metrics(end):
    class Renamed(Device):
        def evaluate(self, first, count):
            loop = super().evaluate(first, count)
            return dataclasses.replace(loop, metrics={"auc": loop.metrics["accuracy"]})

    simulate(**JOB)
    run = simulate(device=Renamed, eval_every="10steps", **JOB | end | {"max_steps": 140})
    assert run.engine.progress.score == (0.13 if end else 0.14)


def test_another_kind_of_machine_rehearses_again(caplog, monkeypatch):
    rehearses(caplog)
    monkeypatch.setattr(machine, "cores", lambda: 999)
    assert rehearses(caplog, save_secs=8)


def test_the_same_machine_at_half_the_speed_is_on_time_without_a_rehearsal(caplog):
    rehearses(caplog)
    run = simulate(**JOB | {"step_secs": 2, "save_secs": 8, "eval_secs": 6})
    assert caplog.text.count("Rehearsing") == 1
    assert (run.evaluated_at[-1], run.ended_at <= 100) == (run.result.step, True)


def test_a_folder_that_takes_no_writes_is_still_found_before_the_first_step():
    simulate(**JOB)
    Path("run/.rehearsal").symlink_to("nowhere")
    run = Simulation(**JOB)
    with pytest.raises(budget.UsageError, match="Cannot write to"):
        run.run()
    assert run.loop_sizes == []
