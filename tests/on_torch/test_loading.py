"""`budget.load` on PyTorch."""

import json
from pathlib import Path

import pytest
import torch

import budget
from tests.on_torch.script import Script
from tests.processes import finish, start


def test_the_whole_state_or_the_model_alone():
    trained = Script().run(max_steps=8, checkpoint_every="4steps")
    assert budget.load((new := Script()).state, "run", 4) == 4
    assert new.bits() == Script().bare(4).bits()
    assert new.scheduler.last_epoch == new.optimizer.state[new.model[0].weight]["step"] == 4
    assert budget.load({"model": torch.compile(new.model)}, "run") == 8
    assert new.bits()[:-1] == trained.bits()[:-1] and new.scheduler.last_epoch == 4
    assert new.run(folder="next", max_steps=2).result.step == 2


def test_the_best_step_leaves_the_optimizer_as_it_is_and_says_so(caplog):
    scores = iter([2, 2, 1, 3])  # The first is of the rehearsal.
    options = {"validation": None, "evaluate": lambda: {"loss": next(scores, 3)}}
    best = Script().run(max_steps=9, eval_every="3steps", keep_best="loss", **options).result.best
    assert budget.load((new := Script()).state, "run", "best") == best["step"] < 9
    assert new.bits()[:-1] == Script().bare(best["step"]).bits()[:-1]
    assert not new.optimizer.state
    assert "Left as it was: state['optimizer'], state['scheduler']" in caplog.text
    with pytest.raises(budget.UsageError, match="holds only a model's arrays"):
        budget.load({"optimizer": new.optimizer}, "run", "best")
    with pytest.raises(budget.UsageError, match=r"net\.safetensors .* holds model\.safetensors"):
        budget.load({"net": new.model}, "run", "best")


@pytest.mark.parametrize("step", ["last", "best"])
def test_a_refusal_undoes_what_a_module_has_already_taken(step):
    Script().run(max_steps=3, keep_best="loss")
    new = Script()
    new.model[3] = torch.nn.Linear(8, 2)
    before = new.bits()
    with pytest.raises(budget.UsageError, match=r"does not fit.*3\.weight"):
        budget.load({"optimizer": new.optimizer, **new.state}, "run", step)
    assert new.bits() == before and not new.optimizer.state


WORKER = """
from tests.on_torch.program import *
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=RANK, world_size=2)
for name in ("ddp", "fsdp"):
    bits = script(name).run(None, name, max_steps=4, keep_best="loss").bits()
    budget.load((again := script(name)).state, name)
    assert again.bits() == bits or RANK  # Every worker gets the buffers of the first.
    Path(f"{name}-{RANK}.json").write_text(json.dumps(bits))
try:
    budget.load(script("fsdp").state, "fsdp", "best")
except budget.UsageError as error:
    print(error)
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.filterwarnings("error::UserWarning")
def test_one_plain_process_loads_what_workers_wrote():
    ranks = [start("-c", WORKER, log=f"log-{n}", env={"RANK": f"{n}"}) for n in range(2)]
    assert list(map(finish, ranks)) == [0, 0], Path("log-0").read_text()
    assert "Load it before sharding" in Path("log-0").read_text()
    for name in ("ddp", "fsdp"):
        bits = json.loads(Path(f"{name}-0.json").read_text())
        for step in ("best", "last"):
            new = Script()
            del new.state["scaler"]
            assert budget.load(new.state, name, step) == 4
            assert new.bits()[:-1] == bits[:-1]
        assert new.optimizer.state[new.model[0].weight]["exp_avg"].shape == (8, 4)
        new.run(folder=f"after-{name}", max_steps=1)
