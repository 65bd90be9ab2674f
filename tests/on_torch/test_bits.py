"""A run ends on the bits of the bare loop, or says that it may not."""

import contextlib
import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import budget
from tests.on_torch.script import BATCH, ROWS, Noisy, Script, Streamed, crash, shuffled, terminate
from tests.simulation import column, summary

STEPS = 20


class Plain(Noisy):
    def __getitem__(self, index):
        return self.x[index], self.x[index].sum(0, keepdim=True)


LOADERS = {
    "shuffled": shuffled,
    "workers": lambda: shuffled(num_workers=2),
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(3)),
    "weighted": lambda: DataLoader(Noisy(), BATCH, sampler=WeightedRandomSampler([1] * ROWS, ROWS)),
    "persistent": lambda: DataLoader(Plain(), BATCH, True, num_workers=1, persistent_workers=True),
    "iterable": lambda: DataLoader(Streamed(), BATCH),
    "stateful": lambda: StatefulDataLoader(Noisy(), BATCH, shuffle=True),
    "stateful workers": lambda: StatefulDataLoader(Plain(), BATCH, shuffle=True, num_workers=2),
    "list": lambda: list(shuffled()),
}


def broken_up(make, faults, **options):
    """A job for each fault, and one that finishes."""
    for fault in [*faults, {}]:
        with contextlib.suppress(budget.Stopped, ZeroDivisionError):
            last = make().run(fault, max_steps=STEPS, eval_every="3s", **options)
    assert len(last.result.jobs) == len(faults) + 1
    return last


@pytest.mark.parametrize("loader", LOADERS)
def test_signals_crashes_and_evaluations_leave_the_bits_of_the_bare_loop(loader):
    make = functools.partial(Script, LOADERS[loader])
    faults = [{2: terminate}, {6: terminate}, {11: crash}, {12: terminate}, {15: terminate}]
    last = broken_up(make, faults, checkpoint_every="5steps")
    assert (last.result.changes, last.result.epoch) == ([], 3)
    assert [job["last_step"] for job in last.result.jobs[:2]] == [2, 6]
    assert len(column("run/evals.csv", "step")) > 3
    assert last.bits() == make().bare(STEPS).bits()


def test_an_endless_generator_that_draws_nothing_of_the_models_is_read_again():
    def loader():
        own, rows = np.random.default_rng(0), Plain()
        return (rows[own.integers(ROWS, size=BATCH)][0] for _ in iter(int, 1))

    make = functools.partial(Script, lambda: ((x, x[:, :1]) for x in loader()))
    last = broken_up(make, [{7: terminate}])
    assert (last.bits(), last.result.exact) == (make().bare(STEPS).bits(), True)


class OwnNoise(Plain):
    def __init__(self):
        super().__init__()
        self.noise = np.random.default_rng(0)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.noise.random(), y


@pytest.mark.parametrize(
    ("loader", "step"),
    [
        (lambda: DataLoader(OwnNoise(), BATCH), 3),
        (lambda: DataLoader(OwnNoise(), BATCH), 6),
        (lambda: shuffled(num_workers=1, persistent_workers=True), 8),
        (lambda: shuffled(num_workers=1, persistent_workers=True), 6),
        (lambda: StatefulDataLoader(Noisy(), BATCH, num_workers=1), 3),
    ],
)
def test_a_loader_that_cannot_repeat_is_not_exact(loader, step):
    last = broken_up(lambda: Script(loader), [{step: terminate}])
    assert last.bits() != Script(loader).bare(STEPS).bits()
    assert last.result.exact is False
    assert "did not give the same batch" in last.result.changes[0]


@pytest.mark.parametrize(
    ("loader", "again"), [("shuffled", 0), ("stateful", 0), ("iterable", 4 * BATCH)]
)
def test_a_resume_reads_no_more_than_one_pass_again(loader, again):
    Script(LOADERS[loader]).run(max_steps=16)
    dataset = Script(LOADERS[loader]).run(max_steps=18).loader.dataset
    assert getattr(dataset, "rows", dataset).reads == again + ROWS - 4 * BATCH


def test_with_accumulation_it_saves_stops_and_evaluates_where_the_optimizer_has_stepped():
    make = functools.partial(Script, every=4)
    options = {"checkpoint_every": "7steps", "keep_checkpoints": 9}
    last = broken_up(make, [{1: terminate}, {13: terminate}], **options)
    assert saved_steps() == [4, 8, 16, 20]
    assert {step % 4 for step in column("run/evals.csv", "step")} == {0}
    assert (last.bits(), last.result.exact) == (make().bare(STEPS).bits(), True)


def saved_steps():
    return sorted(int(one.name[-12:]) for one in Path("run/checkpoints").glob("*-step-*"))


@pytest.mark.parametrize("budget_secs", [21, 24, 27, 30])
def test_no_accumulation_is_begun_that_the_deadline_would_cut(budget_secs):
    script = Script(every=8).run(time_budget=budget_secs, target_loop_secs=3)
    assert script.result.step == (16 if budget_secs < 27 else 24)
    assert script.clock.now() < budget_secs and "val_loss" in script.result.metrics


def test_a_run_that_ends_within_an_accumulation_keeps_its_gradients():
    assert Script(every=4).run(max_steps=6).result.saved_step == 6
    last = Script(every=4).run(max_steps=STEPS)
    assert (last.bits(), last.result.exact) == (Script(every=4).bare(STEPS).bits(), True)


def test_an_update_that_the_scaler_skips_does_not_end_the_run():
    def make():
        script = Script()
        script.scaler = script.state["scaler"] = torch.amp.GradScaler("cpu", init_scale=2.0**127)
        return script

    last = broken_up(make, [{1: terminate}, {9: terminate}])
    assert last.scaler.get_scale() < 2.0**127
    assert last.bits() == make().bare(STEPS).bits()


def test_each_gpus_generator_comes_back(monkeypatch):
    """A generator of the CPU stands in the list that torch keeps of them."""

    def job(steps):
        monkeypatch.setattr(torch.cuda, "default_generators", (gpu := torch.Generator(),))
        draws = {step: lambda: torch.rand(1, generator=gpu) for step in range(STEPS)}
        Script().run(draws, max_steps=steps, evaluate=lambda _: {"x": draws[0]()}, eval_every="2s")
        return gpu.get_state()

    job(4)
    wanted = torch.Generator()
    [torch.rand(1, generator=wanted) for _ in range(9)]
    assert torch.equal(job(9), wanted.get_state())


@pytest.mark.parametrize("name", ["model", "optimizer", "scheduler"])
def test_what_trains_and_is_not_in_the_state_is_named_at_the_first_save(name):
    script = Script()
    del script.state[name]
    assert script.run(max_steps=3).result.exact is False
    assert summary()["changes"][0].startswith(f"The {name}")


def test_a_rate_that_the_code_lowers_is_used_where_the_schedule_has_come_to():
    Script(rate=0.01).run(max_steps=5)
    with pytest.raises(budget.UsageError, match=r"another run:\n.*0\.01, and is now 0\.002"):
        Script(rate=0.002).run(max_steps=5)
    script = Script(rate=0.002).run(max_steps=6)
    assert script.optimizer.param_groups[0]["lr"] == pytest.approx(0.001)
    assert "['initial_lr'] has changed" in script.result.changes[0]


def test_the_same_objects_can_train_on_as_in_a_notebook():
    script = Script().run(max_steps=5).run(max_steps=STEPS)
    assert (script.bits(), script.result.changes) == (Script().bare(STEPS).bits(), [])


class Unusual(Script):
    """It updates before its forward pass, freezes a layer on the way, and reassigns a buffer."""

    def __init__(self):
        super().__init__()
        self.model.register_buffer("seen", torch.zeros(()))
        self.model.register_forward_pre_hook(
            lambda model, _: setattr(model, "seen", model.seen + 1)
        )
        self.average = self.state["average"] = [torch.zeros(8)]

    def step(self, index, x, y):
        self.optimizer.step()
        self.optimizer.zero_grad()
        if index == 4:
            self.model[1].eval().requires_grad_(False)
        (loss := (self.model(x) - y).square().mean()).backward()
        self.average[0].lerp_(self.model[0].bias.detach(), 0.1)
        return loss

    def bits(self):
        return [*super().bits(), self.average[0].tolist()]


def test_an_unusual_loop_ends_on_its_own_bits_too():
    last = broken_up(Unusual, [{2: terminate}, {9: terminate}])
    assert last.bits() == Unusual().bare(STEPS).bits()


def test_a_second_model_and_its_optimizer_that_are_not_in_the_state_are_named():
    other = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    changes = Script().run({1: other.step, 2: other.step}, max_steps=3).result.changes
    assert changes == ["The optimizer SGD is not in `state`, so a resume would start it afresh."]


def test_a_cosine_that_is_made_longer_goes_on_from_its_new_curve():
    for steps, last in [(10, 10), (40, 20)]:
        script = Script()
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(script.optimizer, steps)
        script.scheduler = script.state["scheduler"] = cosine
        script.run(max_steps=last)
    assert cosine.get_last_lr() == pytest.approx([0.005])


def test_what_would_disturb_training_is_refused_before_it():
    script = Script(LOADERS["stateful"])
    with pytest.raises(budget.UsageError, match="is the validation too"):
        script.run(validation=script.loader)
    with pytest.raises(budget.UsageError, match="evaluate has stepped a scheduler"):
        script.run(evaluate=lambda _: script.scheduler.step() or {})
    with pytest.raises(budget.UsageError, match="expected the optimizer itself"):
        budget.Run("run", state={"optimizer": script.optimizer.state_dict()})
