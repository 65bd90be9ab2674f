"""Gives each way in a deadline, a 3 s validation and a 1 s save, and times it from the outside.

python -m benchmarks.own_loop.on_time --runs=20
"""

import argparse
import concurrent.futures
import datetime
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import budget

SECS, VALIDATION_BATCHES, BATCH_SECS, SAVE_SECS = 20, 30, 0.1, 1.0
ROWS = [{"x": x, "labels": x[:1]} for x in torch.randn(100, 8)] * 1000
VALIDATION = ROWS[: 8 * VALIDATION_BATCHES]


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 1)

    def forward(self, x, labels):
        time.sleep(0.005 if self.training else BATCH_SECS)
        return {"loss": (super().forward(x) - labels).square().mean()}


def deadline():
    """The imports are done. The process is to be gone by this time."""
    Path("deadline").write_text(str(at := time.time() + SECS))
    return datetime.datetime.fromtimestamp(at, datetime.UTC)


def loader(rows):
    return torch.utils.data.DataLoader(rows, 8)


def run():
    def evaluate(batches):
        net.eval()
        return {"loss": sum(net(**batch)["loss"].item() for batch in batches) / len(batches)}

    def slowly(*arguments, write=budget.own_loop.tensor_file.write):
        time.sleep(SAVE_SECS * ("nodes" in arguments[-1]))  # A checkpoint, and not an export.
        write(*arguments)

    budget.own_loop.tensor_file.write = slowly
    state = {"model": (net := Net()), "optimizer": (adam := torch.optim.Adam(net.parameters()))}
    evaluation = {"validation": loader(VALIDATION), "evaluate": evaluate}
    with budget.Run(".", state=state, deadline=deadline(), **evaluation) as own:
        for batch in own.batches(loader(ROWS)):
            adam.zero_grad()
            (loss := net(**batch)["loss"]).backward()
            adam.step()
            own.log(loss=loss)


def lightning(*, ours=True):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, index):
            return self.net(**batch)["loss"]

        def validation_step(self, batch, index):
            self.log("val_loss", self.net(**batch)["loss"])

        def on_save_checkpoint(self, checkpoint):
            time.sleep(SAVE_SECS)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    limit = budget.lightning.TimeBudget(deadline=deadline(), model_dir=".")
    options = {"callbacks": [limit]} if ours else {"max_time": {"seconds": SECS}}
    lightning.Trainer(logger=False, **options).fit(Module(), loader(ROWS), loader(VALIDATION))


def lightnings_max_time():
    lightning(ours=False)


def transformers():
    import transformers

    class Trainer(transformers.Trainer):
        def save_model(self, *arguments, **keywords):
            time.sleep(SAVE_SECS)
            super().save_model(*arguments, **keywords)

    arguments = transformers.TrainingArguments(".", save_strategy="epoch", report_to=[])
    limit = budget.transformers.TimeBudget(deadline=deadline())
    data = {"train_dataset": ROWS, "eval_dataset": VALIDATION}
    Trainer(Net(), arguments, callbacks=[limit], **data).train()


WAYS = {way.__name__: way for way in (run, lightning, transformers, lightnings_max_time)}


def time_once(way):
    """The seconds left as the call returned and as the process ended, and whether it had closed."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, f"--be={way}"]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)
        ended = time.time()
        limit, returned = (float(Path(folder, x).read_text()) for x in ("deadline", "returned"))
        path = Path(folder, "summary.json")
        found = json.loads(path.read_text()) if path.exists() else None
    has_closed = found and "val_loss" in found["metrics"] and found["saved_step"] == found["step"]
    return limit - returned, limit - ended, bool(has_closed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--at_once", type=int, default=4)
    parser.add_argument("--be", choices=WAYS, help="be one such process")
    options = parser.parse_args()
    if options.be:
        WAYS[options.be]()
        return Path("returned").write_text(str(time.time()))
    with concurrent.futures.ThreadPoolExecutor(options.at_once) as pool:
        found = list(pool.map(time_once, list(WAYS) * options.runs))
    for index, way in enumerate(WAYS):
        returned, ended, closed = zip(*found[index :: len(WAYS)], strict=True)
        print(f"{way}: evaluated and saved, by our logs, in {sum(closed)} of {len(closed)}")
        for what, left in (("call", returned), ("process", ended)):
            print(
                f"  the {what}: {sum(secs < 0 for secs in left)} late; left: median "
                f"{statistics.median(left):.1f} s, least {min(left):.1f} s"
            )


if __name__ == "__main__":
    main()
