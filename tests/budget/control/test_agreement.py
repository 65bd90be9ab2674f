"""Agreements among more workers than the simulated cluster has, in float32."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from budget.control.agreement import Workers
from budget.stops import Stop


def on_each(indices, work):
    sent, barrier = [None] * len(indices), threading.Barrier(len(indices), timeout=120)

    def worker(place):
        def least(values):
            sent[place] = np.array(values, np.float32)
            barrier.wait()
            found = np.min(sent, axis=0).tolist()
            barrier.wait()
            return found

        return work(Workers(least, lambda: indices[place]), place)

    with ThreadPoolExecutor(len(indices)) as pool:
        return list(pool.map(worker, range(len(indices))))


def test_each_rule_has_its_winner_and_no_view_loses():
    def work(workers, place):
        return (
            workers.first_stop("a", [Stop.DEADLINE, None, Stop.PREEMPTED][place]),
            workers.most("b", [0.25, 7.5, None][place]),
            workers.most("c", None),
            workers.least("d", 3 + place),
            (workers.any("e", place == 1), workers.all("f", place < 2), workers.has_peers),
        )

    assert on_each([0, 1, 2], work) == [(Stop.PREEMPTED, 7.5, None, 3, (True, False, True))] * 3


def test_bytes_are_gathered_from_those_who_have_any_and_never_mixed():
    def work(workers, place):
        return workers.gather("a", [b"\x00\xff", b"", b"one", b"two"][place])

    assert on_each([0, 1, 2, 3], work) == [{0: b"\x00\xff", 2: b"one", 3: b"two"}] * 4
    assert on_each([0, 1, 1, 1], work) == [{0: b"\x00\xff", 1: None}] * 4
