"""What a PyTorch loop leaves in `model_dir`, and what is refused."""

import contextlib
import pickle
import signal
import stat
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import budget
from tests.on_torch.script import Script, Streamed
from tests.simulation import column, contents


def tied():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5)).bfloat16()
    model[1].weight = model[0].weight
    model.register_buffer("mask", torch.full((2, 3), -torch.inf).T)
    return model


def run_on(state, steps=1, body=lambda run: None, **options):
    with budget.Run("run", state=state, max_steps=steps, verbose=False, **options) as run:
        for _ in run.batches([0]):
            body(run)
    return run.result


def test_the_export_is_safetensors_with_every_name_and_no_wrappers_prefix():
    model, fresh = tied(), tied()
    run_on({"model": torch.nn.DataParallel(model)}, evaluate=lambda: {"loss": 1}, keep_best="loss")
    for path in ("run/model.safetensors", "run/best/model.safetensors"):
        fresh.load_state_dict(safetensors.torch.load_file(path))
        torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_an_export_that_is_cut_is_made_again():
    run_on({"model": tied()})
    whole = (path := Path("run/model.safetensors")).read_bytes()
    path.write_bytes(whole[:-3])
    run_on({"model": tied()})
    assert path.read_bytes() == whole


def test_a_resume_unpickles_nothing(monkeypatch):
    Script().run(max_steps=3)
    for owner, name in [
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.delattr(owner, name)
    assert Script().run(max_steps=9).bits() == Script().bare(9).bits()


def test_tensors_come_back_and_one_that_an_optimizer_holds_in_place():
    def make():
        weight = torch.ones(2, requires_grad=True)
        others = [torch.tensor(True), torch.ones(0, 2), torch.ones(2, dtype=torch.complex128)]
        return {"weight": weight, "others": others, "sgd": torch.optim.SGD([weight], 1.0)}

    first = make()
    first["weight"].data += 1
    first["others"][2] += 1j
    run_on(first)
    run_on(second := make(), 2)
    assert second["weight"] is second["sgd"].param_groups[0]["params"][0]
    torch.testing.assert_close(
        [second["weight"], second["others"]], [first["weight"], first["others"]]
    )


@pytest.mark.parametrize(
    ("model", "optimizer", "message"),
    [
        (lambda: torch.nn.Linear(3, 2), torch.optim.Adam, "size mismatch for weight"),
        (lambda: torch.nn.Linear(2, 2, bias=False), torch.optim.Adam, 'Unexpected key.*"bias"'),
        (lambda: torch.nn.Linear(2, 2).double(), torch.optim.Adam, r"was float32\[2, 2\], and is"),
        (lambda: torch.nn.Linear(2, 2), torch.optim.SGD, "of type Adam, and is now of type SGD"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_nothing_changes(model, optimizer, message):
    run_on(
        {"model": (one := torch.nn.Linear(2, 2)), "optimizer": torch.optim.Adam(one.parameters())}
    )
    before = contents()
    with pytest.raises(budget.UsageError, match=f"does not fit the checkpoint: .*{message}"):
        run_on({"model": (one := model()), "optimizer": optimizer(one.parameters())}, 2)
    assert contents() == before


def test_a_lazy_model_is_refused_before_the_first_step():
    with pytest.raises(budget.UsageError, match=r"state\['m'\]\['weight'\].*Run the model once"):
        budget.Run("run", state={"m": torch.nn.LazyLinear(2)})


def test_a_save_behind_training_holds_the_weights_of_its_own_step():
    class Late(budget.ManualClock):
        def aside(self, action):
            waiting.append(action)

    def body(run):
        state["weight"] += 1
        while waiting:
            waiting.pop()()
        if run.step == 3:
            raise ZeroDivisionError

    waiting, state = [], {"weight": torch.zeros(3)}
    with pytest.raises(ZeroDivisionError):
        run_on(state, 9, body, checkpoint_every="2steps", clock=Late())
    with budget.Run("run", state=state, max_steps=2) as run:
        assert (run.step, state["weight"].tolist()) == (2, [2, 2, 2])
        assert list(run.batches([0])) == []


def test_a_save_is_timed_again_once_the_optimizer_has_its_state(monkeypatch):
    script, write = Script(every=3), budget.own_loop.tensor_file.write

    def slowly(file, tensors, notes):
        script.clock.advance(sum(one.size for one in tensors.values()) / 100)
        write(file, tensors, notes)

    monkeypatch.setattr(budget.own_loop.tensor_file, "write", slowly)
    assert script.run(time_budget=90, checkpoint_every="999steps").result.step > 20
    assert script.clock.now() < 90


def test_a_devices_tensors_are_read_once_a_loop():
    class OnADevice(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, *arguments, **keywords):
            if function.__name__ in ("item", "tolist", "__float__", "cpu", "numpy"):
                reads.add(len(steps))
            return super().__torch_function__(function, *arguments, **keywords)

    def body(run):
        steps.append(run.step)
        loss = torch.tensor(run.step + 0.0, requires_grad=True).as_subclass(OnADevice)
        run.log(loss=loss, hit=torch.tensor([True, False]))

    steps, reads = [], set()
    run_on({}, 600, body, steps_per_loop=300)
    assert column("run/loops.csv", "loss", float) == [149.5, 449.5]
    assert (column("run/loops.csv", "hit", float), reads) == ([0.5, 0.5], {300, 600})


def test_weights_that_are_not_finite_are_never_saved():
    script = Script()
    with pytest.raises(budget.DivergedError) as caught:
        script.run(
            {5: lambda: script.model[0].bias.data.fill_(torch.nan)}, checkpoint_every="4steps"
        )
    assert caught.value.result.saved_step == 4


class Buffered(Streamed):
    def state_dict(self):
        return {"buffer": "a secret record"}

    def load_state_dict(self, state):
        pass


def test_a_bookmark_that_may_hold_records_is_private_and_stays_out_of_a_bucket():
    def loader():
        return StatefulDataLoader(Buffered(), 8)

    Script(loader).run(max_steps=2)
    (holder,) = [one for one in Path("run").rglob("*.*") if b"secret" in one.read_bytes()]
    assert stat.S_IMODE(holder.stat().st_mode) == 0o600
    for steps in (2, 9):
        script = Script(loader).run(folder="memory://bucket/run", max_steps=steps)
    files = fsspec.filesystem("memory").store.values()
    assert {b"secret" in file.getvalue() for file in files} == {False}
    assert (script.bits(), script.result.exact) == (Script(loader).bare(9).bits(), True)


def stop_and_resume(rows, *, sparse, every=1):
    """Returns the names in the checkpoint of step 3, and the last result."""

    def body(run):
        if run.step % every == 0:
            optimizer.zero_grad()
        model(torch.tensor(0)).backward()
        if run.step % every == every - 1:
            optimizer.step()
        if run.step == 2 and every == 1:
            signal.raise_signal(signal.SIGTERM)

    model = torch.nn.Embedding(rows, 1, sparse=sparse)
    optimizer = torch.optim.SGD(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    with contextlib.suppress(budget.Stopped):
        run_on(state, 9 if every == 1 else 3, body, steps_per_loop=9)
    (path,) = Path("run").glob("checkpoints/*3/state.safetensors")
    return list(safetensors.torch.load_file(path)), run_on(state, 10, body)


@pytest.mark.parametrize(("rows", "sparse"), [(300_000, False), (10, True)])
def test_a_save_after_a_signal_needs_no_gradients_that_were_used(rows, sparse):
    names, result = stop_and_resume(rows, sparse=sparse)
    assert (len(names), result.exact) == (1, True)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_resume_between_two_updates_is_exact_unless_the_gradients_are_sparse(sparse):
    assert stop_and_resume(10, sparse=sparse, every=2)[1].exact is not sparse


@pytest.mark.parametrize("is_kept", [False, True])
def test_an_optimizer_is_missed_only_if_it_outlives_a_step(is_kept):
    def body(run):
        if not (is_kept and inner):
            inner[:] = [torch.optim.Adam([delta])]
        for _ in range(3):
            delta.sum().backward()
            inner[0].step()

    delta, inner = torch.zeros(2, requires_grad=True), []
    assert run_on({"model": torch.nn.Linear(1, 1)}, 4, body).exact is not is_kept
