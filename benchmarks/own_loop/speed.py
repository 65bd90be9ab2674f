"""Steps per second of a bare PyTorch loop, of the same in `budget.Run`, and of Lightning.

python -m benchmarks.own_loop.speed --rounds=12

Each has a process, and they take turns of a twentieth of a second, so that all meet the same noise.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings

import lightning
import torch

import budget
from budget.timing.clock import Clock

TURN_SECS, TURNS, WARM_TURNS = 0.05, 60, 5
FORKS = multiprocessing.get_context("fork")
torch.set_num_threads(1)
torch.set_flush_denormal(True)  # Or a step's time would depend on how far training has come.
BATCHES = [(torch.randn(32, 64), torch.randint(10, (32,))) for _ in range(500)]


class Work(lightning.LightningModule):
    """It waits for its turn, and then says how many steps it took in how long."""

    def __init__(self, pipe):
        super().__init__()
        torch.manual_seed(0)
        layers = torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
        self.net = torch.nn.Sequential(*layers)
        self.adam = torch.optim.Adam(self.net.parameters())
        self.pipe, self.turn = pipe, {"steps": 0, "began": 0.0}

    def loss(self, batch):
        if (secs := time.perf_counter() - self.turn["began"]) > TURN_SECS:
            self.pipe.send((self.turn["steps"], secs))
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Cores differ in speed.
            self.pipe.recv()
            self.turn.update(steps=0, began=time.perf_counter())
        self.turn["steps"] += 1
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def step(self, batch):
        loss = self.loss(batch)
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        return loss

    def training_step(self, batch, index):
        self.log("loss", loss := self.loss(batch))
        return loss

    def configure_optimizers(self):
        return self.adam


class OwnTime(Clock):
    """A run has one turn in several. On this clock it loops and saves as it would alone."""

    def now(self):
        return super().now() / len(WAYS)


def bare(work, folder):
    for batch in itertools.cycle(BATCHES):
        work.step(batch)


def in_a_run(work, folder):
    state = {"model": work.net, "optimizer": work.adam}
    with budget.Run(folder, state=state, time_budget="1h", clock=OwnTime(), verbose=False) as run:
        for batch in run.batches(BATCHES):
            run.log(loss=work.step(batch))


def in_lightning(work, folder, callbacks=()):
    """At its fastest: no logger, no progress bar and no checkpoints."""
    off = ("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary")
    options = {"max_epochs": -1, "callbacks": list(callbacks), **dict.fromkeys(off, False)}
    lightning.Trainer(**options).fit(work, torch.utils.data.DataLoader(BATCHES, batch_size=None))


def with_the_callback(work, folder):
    in_lightning(
        work,
        folder,
        [budget.lightning.TimeBudget("1h", model_dir=folder, clock=OwnTime(), verbose=False)],
    )


WAYS = (bare, in_a_run, in_lightning, with_the_callback)


def be(way, pipe, folder):
    """A forked process was seen to step a fifth faster once it had made a run, so all make one."""
    state = {"model": Work(pipe).net}
    with budget.Run(f"{folder}-first", state=state, max_steps=1, verbose=False) as run:
        list(run.batches([0]))
    way(Work(pipe), folder)


def one_round(folder):
    """The steps per second of each way, in new processes."""
    pipes, processes, turns = {}, [], {way: [] for way in WAYS}
    for way in WAYS:
        pipes[way], own = FORKS.Pipe()
        processes.append(FORKS.Process(target=be, args=(way, own, f"{folder}/{way.__name__}")))
        processes[-1].start()
        pipes[way].recv()
    for _ in range(WARM_TURNS + TURNS):
        for way in random.sample(WAYS, len(WAYS)):
            pipes[way].send(None)
            turns[way].append(pipes[way].recv())
    for process in processes:
        process.kill()
        process.join()
    totals = {way: list(map(sum, zip(*turns[way][WARM_TURNS:], strict=True))) for way in WAYS}
    return {way: steps / secs for way, (steps, secs) in totals.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rates = {way: [] for way in WAYS}
    for _ in range(parser.parse_args().rounds):
        with tempfile.TemporaryDirectory() as folder:
            for way, rate in one_round(folder).items():
                rates[way].append(rate)
    for way, found in rates.items():
        low, share, high = statistics.quantiles(map(float.__truediv__, found, rates[bare]))
        print(
            f"{way.__name__:<18}{statistics.median(found):>6,.0f} steps/s, "
            f"{share:.1%} of the bare loop's (quartiles {low:.1%} and {high:.1%})"
        )


if __name__ == "__main__":
    main()
