"""A process that trains each case in turn, stopped and resumed, and compares with the bare loop."""

import functools
import json
import math
import os
import pickle
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import budget
from budget.store import checksums
from tests.on_torch.script import Noisy, Script, terminate

RANK = int(os.environ["RANK"])


def loader(**options):
    return DataLoader(rows := Noisy(), 4, sampler=DistributedSampler(rows), **options)


def sharded(model):
    fully_shard(model[0], mesh=(mesh := dist.init_device_mesh("cpu", (dist.get_world_size(),))))
    return fully_shard(model, mesh=mesh)


def script(name):
    ddp = torch.nn.parallel.DistributedDataParallel
    # At a low rate, a gradient's last bit would seldom reach the weights.
    made = Script(loader, every=2, rate=1.0, wrap=sharded if name == "fsdp" else ddp, seed=RANK)
    made.scaler = made.state["scaler"] = torch.amp.GradScaler("cpu", enabled=False)
    return made


def resumes(name):
    stops = []
    for last, at in [(15, {3: terminate} if RANK else {}), (11, {}), (20, {})]:
        last -= name == "fsdp" and last == 11  # FSDP cannot go on from within an accumulation.
        try:
            one = script(name).run(at, name, max_steps=last, eval_every="5s")
        except budget.Stopped as stop:
            stops.append([stop.code, stop.result.step])
    bits = one.bits()
    return [stops, one.result.changes, bits == script(name).bare(20).bits()]


def tunes_and_rewinds(name):
    """Only the last worker meets the bad batch."""
    made, is_last = script(name), dist.get_world_size() - 1 == RANK
    del made.state["scheduler"], made.optimizer.param_groups[0]["initial_lr"]
    made.scheduler, step = types.SimpleNamespace(step=int), made.step
    made.step = lambda index, x, y: step(index, x * (math.nan if is_last and index == 50 else 1), y)
    result = made.run(None, f"tuned-{name}", tune_rate=True, rewind=1, max_steps=112).result
    return [result.finished, len(result.trials) > 3, [one["step"] for one in result.rewinds]]


def resumes_a_static_graph():
    wrap = functools.partial(torch.nn.parallel.DistributedDataParallel, static_graph=True)
    jobs = (Script(loader, wrap=wrap).run(None, "static", max_steps=last) for last in (1, 3))
    return [job.result.exact for job in jobs]


def evaluates_on_the_chief():
    def evaluate(batches):
        found = {} if RANK else {"batches": len(list(batches))}
        dist.barrier()
        return found

    return script("ddp").run(None, "chief", max_steps=2, evaluate=evaluate).result.finished


def refuses_unequal_epochs():
    try:
        Script(lambda: [()] * (2 + RANK)).run(None, "unequal", max_epochs=1)
    except budget.UsageError as error:
        return str(error)


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


def refuses_code():
    if not RANK:
        folder = max(Path("fsdp/checkpoints").iterdir())
        (folder / "sharded/.metadata").write_bytes(pickle.dumps(Planted()))
        (folder / ".checksums.json").unlink()
        checksums.add(str(folder), ())
    dist.barrier()
    try:
        script("fsdp").run(None, "fsdp", max_steps=30)
    except budget.UsageError as error:
        return str(error)


if __name__ == "__main__":
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=RANK, world_size=size)
    found = {name: resumes(name) for name in ("ddp", "fsdp")} | {"code": refuses_code()}
    found |= {"chief": evaluates_on_the_chief(), "unequal": refuses_unequal_epochs()}
    found["tuned"] = [tunes_and_rewinds(name) for name in ("ddp", "fsdp")]
    found["static"] = resumes_a_static_graph()
    Path(f"found-{RANK}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()
