"""A script that draws from every generator, with `budget.Run` and without it."""

import contextlib
import os
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import budget

ROWS, BATCH = 44, 8  # Six batches, the last of them short.


class Noisy(Dataset):
    """It augments with all three generators, and counts what this process reads."""

    def __init__(self):
        self.x = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(1))
        self.reads = 0

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.reads += 1
        noise = random.random() + np.random.random() + torch.rand(())
        return self.x[index] + 0.1 * noise, self.x[index].sum(0, keepdim=True)


class Streamed(IterableDataset):
    def __init__(self):
        self.rows = Noisy()

    def __iter__(self):
        return (self.rows[index] for index in np.random.permutation(ROWS))


def shuffled(**options):
    return DataLoader(Noisy(), BATCH, shuffle=True, **options)


class Script:
    def __init__(self, loader=shuffled, *, every=1, rate=0.01, wrap=lambda model: model, seed=0):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(0)
        layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3)
        self.model = wrap(torch.nn.Sequential(*layers, torch.nn.Linear(8, 1)))
        torch.manual_seed(seed)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3, 9], 0.5)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.loader, self.every, self.clock = loader(), every, budget.ManualClock()
        names = "model", "optimizer", "scheduler", "scaler"
        self.state = {name: getattr(self, name) for name in names} | {"rows": 0}

    def step(self, index, x, y):
        updates = (index + 1) % self.every == 0
        with contextlib.nullcontext() if updates else getattr(self.model, "no_sync", Nothing)():
            shift = 0.01 * (random.random() + np.random.random())
            loss = torch.nn.functional.mse_loss(self.model(x + shift), y)
            self.scaler.scale(loss).backward()
        if updates:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            self.scheduler.step()
        self.state["rows"] += len(x)
        return loss

    def evaluate(self, batches):
        """It forgets eval mode for its first batch, and train mode after its last."""
        losses = []
        with torch.no_grad():
            for x, y in batches:
                losses.append(torch.nn.functional.mse_loss(self.model(x), y))
                self.model.eval()
                self.clock.advance(0.1)
        return {"loss": sum(losses) / len(batches), "rows": len(batches.dataset)}

    def bare(self, steps):
        index = epoch = 0
        while index < steps:
            getattr(getattr(self.loader, "sampler", None), "set_epoch", Nothing)(epoch)
            for x, y in self.loader:
                self.step(index, x, y)
                if (index := index + 1) == steps:
                    break
            epoch += 1
        return self

    def run(self, at=None, folder="run", **options):
        """`at` has what to call after a step, by the steps that are then done."""
        options = {"target_loop_secs": 4, "clock": self.clock, "verbose": False, **options}
        evaluation = {"validation": shuffled(), "evaluate": self.evaluate}
        with budget.Run(folder, state=self.state, **evaluation | options) as run:
            for x, y in run.batches(self.loader):
                run.log(loss=self.step(run.step, x, y))
                (at or {}).get(run.step + 1, Nothing)()
                self.clock.advance(1)
        self.result = run.result
        return self

    def bits(self):
        weights = self.model.state_dict().values()
        whole = [one.full_tensor() if hasattr(one, "full_tensor") else one for one in weights]
        return [one.numpy().tobytes().hex() for one in whole] + [self.state["rows"]]


Nothing = contextlib.nullcontext


def terminate():
    os.kill(os.getpid(), 15)


def crash():
    raise ZeroDivisionError
