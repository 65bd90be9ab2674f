"""The PyTorch model of `benchmarks.learning`."""

import copy
import itertools
import math
import time

import torch
import torch._dynamo  # The first optimizer imports it, and imports are outside the time.
from torch import nn

import budget
from benchmarks import learning_data
from benchmarks.learning_data import BATCH

torch.set_flush_denormal(True)  # Or a step's time would depend on how far training has come.


class Shuffled:
    """Whole batches of tensors, in an order that follows from the seed and the epoch."""

    def __init__(self, images, labels, seed):
        self.images, self.labels, self.seed, self.epoch = images, labels, seed, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.labels) // BATCH

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.seed << 20 | self.epoch)
        order = torch.randperm(len(self.labels), generator=generator)
        for rows in order[: len(self) * BATCH].view(-1, BATCH):
            yield self.images[rows], self.labels[rows]


class Convolutional:
    chunk = 1

    def __init__(self, folder, seed, holds_out):
        examples, self.held_out, self.test = (
            (torch.from_numpy(images).view(-1, 1, 28, 28), torch.from_numpy(labels).long())
            for images, labels in learning_data.load(folder, holds_out)
        )
        self.seed, self.batches = seed, Shuffled(*examples, seed)

    def make(self, rate):
        torch.manual_seed(self.seed)
        self.model = nn.Sequential(
            *(nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(32 * 7 * 7, 96), nn.ReLU(), nn.Linear(96, 10)),
        )
        self.optimizer = torch.optim.Adam(self.model.parameters(), rate, fused=True)

    def step(self, images, labels):
        loss = nn.functional.cross_entropy(self.model(images), labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss

    def fit(self, rate, until, poison, options):
        self.make(rate)
        state, left = {"model": self.model, "optimizer": self.optimizer}, until - time.monotonic()
        try:
            with budget.Run(state=state, time_budget=left, **options) as run:
                for images, labels in run.batches(self.batches):
                    if poison and run.step in poison:
                        images = images.index_fill(0, torch.tensor(0), math.nan)
                    run.log(loss=self.step(images, labels))
        except budget.DivergedError as error:
            return error.result
        return run.result

    def train(self, rate, goes_on):
        self.make(rate)
        for epoch in itertools.count():
            self.batches.set_epoch(epoch)
            for batch in self.batches:
                self.step(*batch)
                if not goes_on():
                    return

    @torch.no_grad()
    def _logits(self, images):
        return torch.cat([self.model(part) for part in images.split(256)])

    def held_out_loss(self):
        images, labels = self.held_out
        return nn.functional.cross_entropy(self._logits(images), labels).item()

    def get_weights(self):
        return copy.deepcopy(self.model.state_dict())

    def set_weights(self, weights):
        self.model.load_state_dict(weights)

    def score(self):
        images, labels = self.test
        return 100 * (self._logits(images).argmax(1) == labels).float().mean().item()
