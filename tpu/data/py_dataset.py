"""Reads a `keras.utils.PyDataset` from any batch on, with its workers."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import zlib
from collections.abc import Iterable, Iterator
from concurrent import futures
from typing import Any

import numpy as np

from budget.errors import UsageError, first_line
from budget.overrides import overrides
from budget.store import headroom
from tpu.data.batches import Rules
from tpu.data.generators import OwnGenerators
from tpu.data.order import Order

_in_this_worker: Any = None


class PyDatasetReader:
    """Shuffles whole batches, and tells the dataset of each epoch as it is reached.

    Attributes:
        length: The batches in an epoch. An endless dataset has the run's `steps_per_epoch`.
    """

    def __init__(
        self,
        name: str,
        dataset: Any,
        rules: Rules,
        steps_per_epoch: int | None = None,
    ) -> None:
        self._name, self.rules = name, rules
        self.generators = OwnGenerators(rules.turn, repeats=name != "train")
        self._dataset = dataset
        self._count = dataset.num_batches
        self._epoch = -1  # The one that the dataset was last told has begun.
        self._at_the_start: dict[str, Any] | None = None
        self._pool = futures.Executor()
        self.length: int | None = steps_per_epoch if self._count is None else self._count

    def peek(self) -> list[Any]:
        indices = range(2 if self._count is None else min(2, self._count))
        return [self.rules.batch(self._name, self._dataset[index]) for index in indices]

    def read(self, order: Order, epoch: int, first: int) -> Iterator[Any]:
        repeats = self.generators.repeats
        self.generators.call(lambda: self._reach(epoch), seed=0 if repeats else None, is_first=True)
        if self._count is None:
            start = epoch * (self.length or 0)
            indices: Iterable[int] = itertools.count(start + first)
            indices = itertools.islice(indices, self.length and self.length - first)
        else:
            indices = order.of(epoch, self._count)[first:].tolist()
        for batch in self._load(
            indices, np.random.SeedSequence([order.seed or 0, 0 if repeats else epoch])
        ):
            yield self.rules.batch(self._name, batch)

    def keep_the_start(self) -> str | None:
        """Copies a dataset that changes with each epoch. Returns why it cannot, if it cannot."""
        attributes = vars(self._dataset)
        size = sum(one.nbytes for one in attributes.values() if isinstance(one, np.ndarray))
        try:
            if self._listens and not headroom.has_room_for(2 * size):
                raise MemoryError("it is too large")
            self._at_the_start = copy.deepcopy(attributes) if self._listens else None
        except Exception as error:
            return (
                "the PyDataset changes at an epoch's end, and cannot be copied: "
                f"{first_line(error)}. Take its on_epoch_end out, and let shuffle=True order its "
                "batches"
            )
        return None

    def start_over(self) -> None:
        if self._at_the_start is not None:
            vars(self._dataset).update(copy.deepcopy(self._at_the_start))
            self._epoch = -1

    @property
    def _listens(self) -> bool:
        base = sys.modules["keras"].utils.PyDataset
        return overrides(self._dataset, base, "on_epoch_begin", "on_epoch_end")

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._epoch >= 0:
            self._epoch = -1
            self._dataset.on_epoch_end()

    def _reach(self, epoch: int) -> None:
        """After a resume this covers all earlier epochs, since each may have reshuffled it."""
        dataset = self._dataset
        while self._listens and self._epoch < epoch:
            if self._epoch >= 0:
                dataset.on_epoch_end()
            self._epoch += 1
            dataset.on_epoch_begin()
        if dataset.num_batches != self._count:
            raise UsageError(
                f"{self._name}: expected {self._count} batches in every epoch, got "
                f"{dataset.num_batches} in epoch {epoch + 1}."
            )

    def _load(self, indices: Iterable[int], seeds: np.random.SeedSequence) -> Iterator[Any]:
        dataset = self._dataset
        pool: futures.Executor
        if dataset.use_multiprocessing and dataset.workers > 0:
            # New for each epoch, so that they see what `on_epoch_end` has changed.
            pool = futures.ProcessPoolExecutor(dataset.workers, None, _start_worker, (dataset,))
            load = functools.partial(_load_in_worker, seeds.generate_state(1)[0])
        elif dataset.workers > 1:
            pool, load = futures.ThreadPoolExecutor(dataset.workers), dataset.__getitem__
        else:
            for count, index in enumerate(indices):  # A resume finds its draws from any batch on.
                seed = zlib.crc32(repr((seeds.entropy, index)).encode())
                load = functools.partial(dataset.__getitem__, index)
                yield self.generators.call(load, seed=seed, is_first=not count)
            return
        self._pool = pool
        waiting: collections.deque[futures.Future[Any]] = collections.deque()
        try:
            for index in indices:
                waiting.append(pool.submit(load, index))
                if len(waiting) >= max(dataset.max_queue_size, dataset.workers):
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _start_worker(dataset: Any) -> None:
    global _in_this_worker
    _in_this_worker = dataset
    # A signal to the whole group is the job's to act on. A worker ends with the job, killed or not.
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)


def _load_in_worker(seed: int, index: int) -> Any:
    np.random.seed([seed, index])  # Forked workers would else all draw the same numbers.
    return _in_this_worker[index]
