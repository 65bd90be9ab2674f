"""Kills a PyTorch loop at random moments, and compares its weights with the bare loop's.

python -m benchmarks.own_loop.kills --kills=100
"""

import argparse
import collections
import csv
import itertools
import json
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch._dynamo  # An optimizer imports it, which would take each job seconds.
from torch import nn

import budget

KILLS_IN_A_RUN = 10
FORKS = multiprocessing.get_context("fork")  # This process runs nothing, so a job starts at once.


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        noise = torch.randn(16) + np.random.normal() + random.random()
        return torch.arange(16.0).mul(index).sin() + 0.1 * noise, index % 3


def train(folder, workers, steps, *, bare):
    os.setpgrp()
    torch.set_num_threads(1)
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 512), nn.BatchNorm1d(512), nn.Dropout(), nn.Linear(512, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100)
    scaler = torch.amp.GradScaler("cpu", growth_interval=50)
    loader = torch.utils.data.DataLoader(Augmented(), 16, shuffle=True, num_workers=workers)

    def step(index, x, y):
        scaler.scale(loss := nn.functional.cross_entropy(model(x), y)).backward()
        if index % 3 == 2:
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad(), scheduler.step()
        return loss

    def evaluate(batches):
        model.eval()
        return {"accuracy": torch.cat([model(x).argmax(1) == y for x, y in batches])}

    if bare:
        batches = (batch for _ in itertools.count() for batch in loader)
        for index, batch in zip(range(steps), batches, strict=False):
            step(index, *batch)
        return safetensors.torch.save_file(model.state_dict(), f"{folder}/bare")
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    validation = torch.utils.data.DataLoader(Augmented(), 50, sampler=range(100))
    times = {"target_loop_secs": 0.05, "eval_every": "0.3s", "checkpoint_every": "0.1s"}
    options = {"validation": validation, "evaluate": evaluate, "verbose": False, **times}
    with budget.Run(folder, state=state, max_steps=steps, **options) as run:
        for batch in run.batches(loader):
            run.log(loss=step(run.step, *batch))


def job(*arguments, bare=False):
    process = FORKS.Process(target=train, args=arguments, kwargs={"bare": bare})
    process.start()
    return process


def is_saving(folder):
    return any(not (x / "state.json").exists() for x in sorted(folder.glob("checkpoints/*"))[-1:])


def one_run(folder, workers, chance, struck):
    for _ in range(KILLS_IN_A_RUN):
        process = job(folder, workers, None)
        time.sleep(chance.uniform(0.05, 1.5))
        kind = chance.choice(["SIGKILL", "SIGKILL in a save", "SIGTERM"])
        while kind.endswith("save") and process.is_alive() and not is_saving(folder):
            time.sleep(0.0005)
        os.killpg(process.pid, number := getattr(signal, kind.split()[0]))
        process.join()
        assert process.exitcode in (-number, 128 + number), (kind, process.exitcode)
        struck[kind] += 1
    steps = json.loads((folder / "summary.json").read_text())["step"] + 200
    for process in [job(folder, workers, steps, bare=bare) for bare in (False, True)]:
        process.join()
    ours, bare = (safetensors.torch.load_file(folder / x) for x in ("model.safetensors", "bare"))
    with open(folder / "loops.csv", newline="") as file:
        logged = sum(int(row["steps"]) for row in csv.DictReader(file))
    is_same = all(ours[name].numpy().tobytes() == bare[name].numpy().tobytes() for name in bare)
    is_exact = json.loads((folder / "summary.json").read_text())["exact"]
    print(
        f"{workers} workers, {steps:,} steps, {logged:,} logged: same {is_same}, exact {is_exact}"
    )
    return is_same and is_exact and logged == steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    options, struck, good = parser.parse_args(), collections.Counter(), []
    logging.disable(logging.WARNING)
    for index in range(options.kills // KILLS_IN_A_RUN):
        with tempfile.TemporaryDirectory() as folder:
            good.append(one_run(Path(folder), index % 2 * 2, random.Random(index), struck))
    print(f"{dict(struck)}; runs on the bare loop's bits: {sum(good)} of {len(good)}")
    raise SystemExit(not all(good))


if __name__ == "__main__":
    main()
