"""The same small problem for Lightning and for transformers, on a clock that its work moves."""

import json
import os
from pathlib import Path

import torch

import budget

STEP_SECS, BATCH_SECS, SAVE_SECS = 0.125, 0.1, 1.0
VALIDATION_BATCHES = 30


def rows(count):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return [{"x": one, "labels": one.sum(0, keepdim=True)} for one in x]


class Net(torch.nn.Module):
    """`at` has what to call in a training batch, by its number in this job."""

    def __init__(self, clock, at=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        self.clock, self.at, self.batches, self.scored = clock, at or {}, 0, 0

    def forward(self, x, labels):
        self.batches += self.training
        self.scored += not self.training
        self.clock.advance(STEP_SECS if self.training else BATCH_SECS)
        self.at.get(self.batches if self.training else -self.scored, int)()
        return {"loss": torch.nn.functional.mse_loss(self.layers(x), labels)}

    def bits(self):
        return [one.detach().numpy().tobytes().hex() for one in self.parameters()]


def fit(
    budget_secs=None, at=None, resume=None, every=1, extra=(), timed=True, sets=None, **options
):
    import lightning

    clock, anneal = budget.ManualClock(), options.pop("anneal", None)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(clock, at)

        def training_step(self, batch, index):
            return self.net(**batch)["loss"]

        def validation_step(self, batch, index, dataloader_idx=0):
            self.log("val_loss", self.net(**batch)["loss"], sync_dist=True)

        def on_save_checkpoint(self, checkpoint):
            clock.advance(SAVE_SECS)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    callback = budget.lightning.TimeBudget(budget_secs, clock=clock, verbose=False, anneal=anneal)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(
        callbacks=[*extra, *[callback] * timed],
        accumulate_grad_batches=every,
        **{"accelerator": "cpu", "max_epochs": 99, "default_root_dir": "run", **quiet, **options},
    )
    module, loader = Module(), torch.utils.data.DataLoader
    data = (
        loader(rows(96), 4, shuffle=True),
        loader(rows(4 * VALIDATION_BATCHES), 4) if sets is None else sets,
    )
    trainer.fit(module, *data, ckpt_path=resume)
    return trainer, module.net, callback.result


def train(budget_secs=None, at=None, resume=None, every=1, timed=True, sets=None, **options):
    import transformers

    clock, anneal = budget.ManualClock(), options.pop("anneal", None)

    class Trainer(transformers.Trainer):
        def save_model(self, *arguments, **keywords):
            clock.advance(SAVE_SECS)
            super().save_model(*arguments, **keywords)

        def evaluate(self, *arguments, **keywords):
            clock.advance(0.5)  # As a subclass does that generates text, or scores it.
            return super().evaluate(*arguments, **keywords)

    quiet = {"disable_tqdm": True, "report_to": [], "use_cpu": True, "logging_strategy": "no"}
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    arguments = transformers.TrainingArguments(
        gradient_accumulation_steps=every,
        **{"output_dir": "run", "num_train_epochs": 99, **quiet, **sizes, **options},
    )
    callback = budget.transformers.TimeBudget(
        budget_secs, clock=clock, verbose=False, anneal=anneal
    )
    data = {"train_dataset": rows(96), "eval_dataset": sets or rows(4 * VALIDATION_BATCHES)}
    trainer = Trainer(net := Net(clock, at), arguments, callbacks=[callback] * timed, **data)
    trainer.train(resume_from_checkpoint=resume)
    return trainer, net, callback.result


def on_two_ranks(rank):
    """A signal to the second rank, and then a job that its time limit ends."""
    ddp = {"strategy": "ddp", "devices": 2}
    for door, resume, options in [(train, True, {"ddp_backend": "gloo"}), (fit, "last", ddp)]:
        os.makedirs(door.__name__, exist_ok=True)
        os.chdir(door.__name__)
        try:
            door(at={5: lambda: os.kill(os.getpid(), 15)} if rank else {}, every=2, **options)
        except budget.Stopped as stop:
            found = [stop.code, stop.result.step]
        _, net, result = door(20, resume=resume, every=2, **options)
        found += [result.step, result.stop_reason, net.clock.now() < 20, net.bits()]
        Path(f"found-{rank}.json").write_text(json.dumps(found))
        os.chdir("..")


if __name__ == "__main__":
    on_two_ranks(int(os.environ["RANK"]))
