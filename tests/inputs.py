"""Each kind of input that Python makes, for the tests of both back ends."""

import itertools

import keras
import numpy as np
import pytest

NUMBERS = np.arange(22)


class Shuffled:
    """Each pass has its own order, which only a replay can find again."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def __iter__(self):
        order, buffer = self.random.permutation(NUMBERS), np.zeros(4, int)
        for at in range(0, 22, 4):
            rows = order[at : at + 4]
            buffer[: len(rows)] = rows
            yield buffer[: len(rows)]


class Reshuffling(keras.utils.PyDataset):
    offset = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return np.full(4, self.offset + index)

    def on_epoch_end(self):
        self.offset += 10


class Counting:
    """It hands out its live state."""

    def __init__(self):
        self.state = {"next": 0}

    def __iter__(self):
        return self

    def __next__(self):
        self.state["next"] += 1
        return np.full(4, self.state["next"])

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def grain_dataset(seed=1):
    grain = pytest.importorskip("grain")
    return grain.MapDataset.range(22).shuffle(seed=seed).repeat().batch(4).to_iter_dataset()


def grain_loader():
    grain = pytest.importorskip("grain")
    sampler = grain.samplers.IndexSampler(22, shuffle=True, num_epochs=1, seed=1)
    operations = [grain.transforms.Batch(4)]
    return grain.DataLoader(data_source=list(NUMBERS), sampler=sampler, operations=operations)


INPUTS = {
    "arrays": lambda: (NUMBERS,),
    "a list": lambda: [(NUMBERS[at : at + 4],) for at in range(0, 22, 4)],
    "a PyDataset": Reshuffling,
    "an iterable": Shuffled,
    "a generator": lambda: (np.full(4, number) for number in itertools.count()),
    "a function": lambda: lambda first: (np.full(4, one) for one in itertools.count(first)),
    "a stateful iterator": Counting,
    "Grain": grain_dataset,
    "Grain's loader": grain_loader,
}
