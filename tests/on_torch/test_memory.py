"""How many copies of the state are held in tensors."""

import functools

import pytest
import torch

import budget
from benchmarks.accelerator import memory, on_torch
from benchmarks.accelerator.parts import InARun
from budget.own_loop import rounds, tensor_file
from budget.store import headroom

SIZE = 1 << 20


@pytest.fixture(autouse=True)
def small_rounds_on_a_host_short_of_memory(monkeypatch):
    monkeypatch.setattr(rounds, "_LEAST_BYTES", 0)
    monkeypatch.setattr(rounds, "_SMALL_BYTES", 0)
    monkeypatch.setattr(headroom, "has_room_for", lambda size: False)


def test_the_state_is_held_once_at_a_start_a_resume_a_load_and_a_rewind():
    for moment in memory.MOMENTS:
        assert 1 <= memory.on_the_device(on_torch, InARun, SIZE, moment, "run") <= 1.25, moment


def test_a_restore_in_rounds_is_exact_with_tied_weights_and_tensors_of_ones_own():
    def job(folder, steps):
        work = on_torch.network(16, 4, 4)
        model, state = work.state["model"], work.state
        model[3].weight = model[1].weight
        state["in place"], state["replaced"] = (held := torch.zeros(64)), [torch.zeros(64)] * 3
        with budget.Run(folder, state=state, max_steps=steps, verbose=False) as run:
            for batch in run.batches(work.batches()):
                held += work.step(batch).detach()
                state["replaced"] = [one + at for at, one in enumerate(state["replaced"])]
        return [*model.parameters(), held, *state["replaced"]]

    job("run", 3)
    assert all(map(torch.equal, job("run", 6), job("unbroken", 6)))


def test_a_load_that_fails_in_a_later_round_changes_nothing(monkeypatch):
    def raw(reader, name, usual=tensor_file.Reader.raw):
        if "'optimizer'" in name:
            raise MemoryError
        return usual(reader, name)

    make = functools.partial(on_torch.ballast, SIZE, 16)
    InARun.train(make(), "run", max_steps=2)
    (work := make()).step(torch.tensor(7.0))
    before = [one.clone() for one in work.state["model"]]
    monkeypatch.setattr(tensor_file.Reader, "raw", raw)
    with pytest.raises(MemoryError):
        InARun.load(work, "run")
    assert all(map(torch.equal, work.state["model"], before))
