"""`anneal`, `tune_rate` and `rewind` on PyTorch, and `anneal` in both trainers."""

import math

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import budget
from tests.learner import annealed
from tests.on_torch.script import BATCH, Noisy, Script, shuffled, terminate
from tests.on_torch.trainers import fit, train
from tests.simulation import column


def falling(rates, steps=20, body=lambda optimizer: None, state=None, **options):
    """Each weight falls by its group's rate in each step."""
    weights = [torch.nn.Parameter(torch.zeros(())) for _ in rates]
    groups = [{"params": [one], "lr": rate} for one, rate in zip(weights, rates, strict=True)]
    optimizer, seen = torch.optim.SGD(groups), []
    state = {"weights": weights, "optimizer": optimizer, **(state(optimizer) if state else {})}
    with budget.Run("run", state=state, max_steps=steps, **options) as run:
        for _ in run.batches(range(7)):
            body(optimizer)
            seen.append(float(optimizer.param_groups[0]["lr"]))
            optimizer.zero_grad()
            sum(weights).backward()
            optimizer.step()
    return [one.item() for one in weights], seen, optimizer


def test_each_group_is_annealed_from_its_own_rate_and_the_loop_sees_that():
    weights, seen, optimizer = falling([0.5, torch.tensor(0.25)], anneal=True)
    factors = list(map(annealed(20), range(20)))
    assert weights == pytest.approx([-0.5 * sum(factors), -0.25 * sum(factors)])
    assert seen == pytest.approx([0.5 * factor for factor in factors])
    assert [float(group["lr"]) for group in optimizer.param_groups] == [0.5, 0.25]


def test_a_scheduler_and_a_loop_that_sets_the_rate_are_refused():
    def scheduler(optimizer):
        return {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3)}

    with pytest.raises(budget.UsageError, match=r"state\['scheduler'\] shows that a schedule"):
        falling([0.5], anneal=True, state=scheduler)
    with pytest.raises(budget.UsageError, match="the loop has changed it too"):
        falling([0.5], anneal=True, body=lambda one: one.param_groups[0].update(lr=0.1))


class Poisoned(Script):
    """In a bare loop it reads the bad batch, and does nothing with it."""

    def step(self, index, x, y):
        if index == 15 and not hasattr(self, "is_run"):
            return None
        return super().step(index, x * (math.nan if index == 15 else 1), y)

    def run(self, *arguments, **options):
        self.is_run = True
        return super().run(*arguments, **options)


LOADERS = {
    "shuffled": shuffled,
    "workers": lambda: shuffled(num_workers=1),
    "stateful": lambda: StatefulDataLoader(Noisy(), BATCH, shuffle=True),
}


@pytest.mark.parametrize("saves", ["1h", "4steps"])
@pytest.mark.parametrize(("loader", "every"), [*((name, 1) for name in LOADERS), ("shuffled", 3)])
def test_a_rewind_ends_on_the_bits_of_a_bare_loop_without_that_batch(loader, every, saves):
    def make():
        return Poisoned(LOADERS[loader], every=every)

    script = make().run(rewind=1, max_steps=30, checkpoint_every=saves)
    assert (script.result.rewinds[0]["step"], script.result.changes) == (15, [])
    assert script.bits() == make().bare(30).bits()


def test_a_halved_rate_goes_with_a_scheduler():
    weight = torch.nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], 3.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
    state = {"weight": weight, "optimizer": optimizer, "scheduler": scheduler}
    with budget.Run("run", state=state, rewind=3, max_steps=200) as run:
        for _ in run.batches(range(9)):
            optimizer.zero_grad()
            (loss := weight**2).backward()
            optimizer.step(), scheduler.step(), run.log(loss=loss)
    assert (run.result.rate_factor, abs(weight.item()) < 1e-3) == (0.25, True)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(3 * 0.9999**200)


def unscheduled(loader=shuffled, **options):
    script = Script(loader, **options)
    del script.state["scheduler"], script.optimizer.param_groups[0]["initial_lr"]
    script.scheduler = torch.optim.SGD([torch.zeros(1)], 0)  # Its `step` does nothing.
    return script


@pytest.mark.parametrize(
    "loader", [*LOADERS.values(), lambda: shuffled(num_workers=1, persistent_workers=True)]
)
def test_every_trial_gets_the_same_batches_and_the_run_does_too(loader):
    class Firsts(list):
        def __call__(self, module, inputs):
            self.extend([inputs[0].sum().item()] * (module.training and script.state["rows"] == 0))

    script = unscheduled(loader, rate=1e-4)
    script.model.register_forward_pre_hook(firsts := Firsts())
    result = script.run(tune_rate=True, max_steps=112, evaluate=None, validation=None).result
    assert (len(firsts), len(set(firsts))) == (len(result.trials) + 2, 1)
    assert result.rate_factor > 1


@pytest.mark.parametrize("logged", ["of the critic", "of the generator", "their sum"])
def test_a_gan_is_not_rewound(logged):
    torch.manual_seed(0)

    def network(inputs, outputs):
        layers = torch.nn.Linear(inputs, 32), torch.nn.LeakyReLU(0.2), torch.nn.Linear(32, outputs)
        return torch.nn.Sequential(*layers)

    def against(scores, truth):
        return torch.nn.functional.softplus(scores * (1 - 2 * truth)).mean()

    def descend(optimizer, loss):
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        return loss.item()

    state = {"critic": (critic := network(2, 1)), "maker": (maker := network(4, 2))}
    state |= {f"of {x}": torch.optim.Adam(one.parameters(), 5e-3) for x, one in state.items()}
    data = DataLoader(3 + torch.randn(640, 2) + 4 * torch.randint(2, (640, 1)), 32, shuffle=True)
    with budget.Run("run", state=state, rewind=3, max_steps=1200, steps_per_loop=20) as run:
        for real in run.batches(data):
            fake = maker(torch.randn(32, 4))
            critics = against(critic(real), 1) + against(critic(fake.detach()), 0)
            losses = {"of the critic": descend(state["of critic"], critics)}
            losses["of the generator"] = descend(state["of maker"], against(critic(fake), 1))
            run.log(loss=losses.get(logged, sum(losses.values())))
    losses = column("run/loops.csv", "loss", float)
    assert (run.result.rewinds, max(losses) > 1.5 * min(losses)) == ([], True)


CONSTANT = {"lr_scheduler_type": "constant", "learning_rate": 0.01}


@pytest.mark.parametrize(("door", "last", "own"), [(fit, "last", {}), (train, True, CONSTANT)])
def test_a_trainer_is_annealed_from_the_same_peak_over_a_resume(door, last, own):
    def note(optimizer, *_):
        rates.append(optimizer.param_groups[0]["lr"])

    def watch(optimizer, *_):
        if not hasattr(optimizer, "is_watched"):  # To come after the hook that scales the rate.
            optimizer.is_watched = optimizer.register_step_pre_hook(note)

    rates, options = [], {"anneal": True, "max_steps": 48, **own}
    with register_optimizer_step_pre_hook(watch):
        with pytest.raises(budget.Stopped):
            door(at={24: terminate}, **options)
        result = door(resume=last, **options)[2]
    assert rates == pytest.approx([0.01 * annealed(48)(step) for step in range(48)])
    assert result.finished


@pytest.mark.parametrize(("door", "own"), [(fit, {}), (train, CONSTANT)])
def test_a_trainers_rate_is_at_zero_as_its_time_ends(door, own):
    _, net, result = door(30, anneal=True, **own)
    rates = column("run/loops.csv", "learning_rate", float)
    assert (max(rates) > 0.009, rates[-1] < 0.0005, net.clock.now() < 30) == (True,) * 3
    assert result.finished


def test_the_default_schedule_of_transformers_is_refused():
    with pytest.raises(budget.UsageError, match="lr_scheduler_type='constant'"):
        train(30, anneal=True)


def test_an_optimizer_that_a_stage_brings_is_annealed():
    weight = torch.nn.Parameter(torch.zeros(()))
    state = {"weight": weight, "optimizer": torch.optim.SGD([weight], 0.5)}
    second = budget.Stage(setup=lambda _: state.update(optimizer=torch.optim.SGD([weight], 0.25)))
    options = {"anneal": True, "max_steps": 20, "stages": [budget.Stage(steps=5), second]}
    with budget.Run("run", state=state, **options) as run:
        for _ in run.batches(range(7)):
            weight.grad = torch.ones(())
            state["optimizer"].step()
    rates = [(0.5 if step < 5 else 0.25) * annealed(20)(step) for step in range(20)]
    assert weight.item() == pytest.approx(-sum(rates))


@pytest.mark.parametrize("options", [{}, {"steps_per_loop": 1}, {"checkpoint_every": "4steps"}])
def test_a_bad_example_is_found_in_each_epoch_though_dropout_moves_the_shuffle(options):
    class Notes(Script):
        def step(self, index, x, y):
            if x.isnan().any() and bare:
                return met.append(index)
            return super().step(index, x, y)

    def make():
        (script := Notes()).loader.dataset.x[7] = math.nan
        return script

    bare, met = False, []
    script = make().run(rewind=5, max_epochs=5, **options)
    bare = True
    assert script.bits() == make().bare(30).bits()
    assert [one["step"] for one in script.result.rewinds] == met


def test_a_gradient_that_waits_for_its_update_is_laid_to_its_own_batch():
    def spoil():
        script.model[0].weight.grad.fill_(math.nan)

    script = Script(every=4)
    script.scaler = script.state["scaler"] = torch.amp.GradScaler("cpu", enabled=False)
    [rewind] = script.run({10: spoil}, rewind=1, max_steps=20).result.rewinds
    assert (rewind["step"], rewind["skipped"]) == (9, 1)
