"""A PyTorch loop of your own on the handwritten digits. Run it again, and it resumes.

pip install './packaging/core[torch]'
python examples/torch_loop.py runs/torch 20s
"""

import sys
from importlib import resources

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import budget

torch.manual_seed(0)
table = torch.tensor(np.loadtxt(resources.files("tpu") / "tasks/digits.csv.gz", delimiter=","))
digits = TensorDataset(table[:, :64].float() / 16, table[:, 64].long())
train, validation = random_split(digits, [0.8, 0.2])

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)


@torch.no_grad()
def evaluate(batches):
    model.eval()  # The run puts train mode back.
    return {"accuracy": torch.cat([model(x).argmax(1) == y for x, y in batches]).float().mean()}


with budget.Run(
    sys.argv[1],
    state={"model": model, "optimizer": optimizer},
    time_budget=sys.argv[2],
    validation=DataLoader(validation, 128),
    evaluate=evaluate,
    eval_every="5s",
) as run:
    for x, y in run.batches(DataLoader(train, 32, shuffle=True)):
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(loss=loss)
