"""Saves on a real thread, which each test holds up and lets go at a step of its choice."""

import shutil
import threading
from pathlib import Path

import pytest

import budget
from budget.job.checkpointer import Checkpointer
from budget.timing.clock import Clock
from budget.timing.reserve import Reserve, Work
from tests.cluster import Worker, run_pair
from tests.simulation import At, Device, Simulation, simulate


class Copies(Device):
    """Its background writes begin, and then wait for `gate`."""

    error = None

    def __init__(self, clock, **costs):
        super().__init__(clock, **costs)
        clock.aside = Clock().aside
        self.gate, self.has_begun, self.copied_at = threading.Event(), threading.Event(), []
        self.writing = 0

    def background_save(self):
        assert not self.writing, "There would be two copies."
        self.copied_at.append(step := self.step)
        self.writing += 1

        def write(folder):
            Path(folder, "weight").write_text(str(step))
            self.has_begun.set()
            assert self.gate.wait(600)
            self.writing -= 1
            if self.error:
                raise self.error

        return write


def job(*hooks, device=Copies, **options):
    options = {"max_steps": 50, "checkpoint_every": "20steps"} | options
    return Simulation(device=device, hooks=hooks, **options)


def let_go(engine):
    engine.runner.gate.set()


def stored(folder="run"):
    states = sorted(Path(folder).glob("checkpoints/*/state.json"))
    return [int((state.parent / "weight").read_text()) for state in states]


def test_training_goes_on_and_the_checkpoint_holds_the_step_of_its_snapshot():
    meanwhile = []
    run = job(At(30, lambda _: meanwhile.extend(stored())), At(35, let_go)).run()
    assert (meanwhile, stored()) == ([], [20, 40, 50])
    assert (run.device.copied_at, run.saved_at) == ([20, 40], [50])


def test_a_kill_in_a_write_leaves_the_checkpoint_before_it_though_only_one_is_kept():
    def kill(engine):
        assert engine.runner.has_begun.wait(600)
        shutil.copytree("run", "killed")
        let_go(engine)

    simulate(max_steps=10)
    job(At(30, kill), keep_checkpoints=1).run()
    assert (stored("killed"), stored()) == ([10], [50])
    assert simulate(max_steps=50, model_dir="killed").result.jobs[-1]["first_step"] == 10


def test_a_failed_write_is_reported_and_made_up_for(caplog):
    run = job(At(25, let_go), max_steps=30)
    run.device.error = OSError(28, "No space left on device")
    assert run.run().result.saved_step == stored()[-1] == 30
    assert 20 not in stored()
    assert "save of step 20 has failed: [Errno 28] No space left on device." in caplog.text


def test_auto_does_not_train_on_for_ever_behind_a_write_that_hangs(monkeypatch):
    waited_at, wait = [], Checkpointer.wait

    def waits(checkpointer):
        if checkpointer.is_stuck:
            waited_at.append(run.device.step)
        if run.device.copied_at:
            run.device.gate.set()
        wait(checkpointer)

    monkeypatch.setattr(Checkpointer, "wait", waits)
    run = job(checkpoint_every="auto", step_secs=1, max_steps=200)
    run.run()
    assert waited_at[0] == run.device.copied_at[0] + 61


def test_a_run_that_diverges_still_completes_its_healthy_save():
    def loss(step):
        if step > 20:
            run.device.gate.set()
        return float("nan") if step > 20 else 1.0

    run = job(loss=loss)
    assert (run.run().result.stop_reason, stored()) == ("non_finite", [20])


def test_a_state_too_large_to_copy_is_saved_at_once():
    class Large(Device):
        def background_save(self):
            return None

    assert job(device=Large).run().saved_at == [20, 40, 50]


def test_the_reserve_holds_a_second_save_while_one_is_in_flight():
    reserve = Reserve()
    reserve.note(Work.SAVE, 8)
    without, reserve.has_save_in_flight = reserve.secs(1000), True
    assert reserve.secs(1000) - without == pytest.approx(10)


@pytest.mark.parametrize("can_copy", [(True, True), (True, False), (False, True)])
def test_two_workers_save_behind_together_or_not_at_all(can_copy, monkeypatch):
    def background_save(self):
        step = self.step
        write = lambda folder: Path(folder, "weight").write_text(str(step))  # noqa: E731
        return write if can_copy[self.index] else None

    monkeypatch.setattr(Worker, "background_save", background_save)
    chief, other = run_pair({}, {}, max_steps=50, checkpoint_every="20steps")
    assert chief.device.calls == other.device.calls
    assert (stored(), chief.saved_at) == ([20, 40, 50], [50] if all(can_copy) else [20, 40, 50])


@pytest.mark.parametrize("damage", [lambda path: path.write_text("41"), Path.unlink])
def test_a_runners_file_is_checked_though_the_runner_would_take_it(damage, caplog):
    simulate(max_steps=40, checkpoint_every=budget.SeveralIteration(20))
    damage(max(Path("run").glob("checkpoints/*/weight")))
    assert simulate(max_steps=50).result.jobs[-1]["first_step"] == 20
    assert "'weight'" in caplog.text
