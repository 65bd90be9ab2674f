"""A Flax NNX loop of your own on the handwritten digits. Run it again, and it resumes.

pip install './packaging/core[jax]' flax optax
python examples/flax_loop.py runs/flax_loop 20s
"""

import sys
from importlib import resources

import numpy as np
import optax
from flax import nnx

import budget

table = np.loadtxt(resources.files("tpu") / "tasks/digits.csv.gz", "int32", delimiter=",")
train, validation = np.split(np.random.default_rng(0).permutation(table), [1440])

rngs, order = nnx.Rngs(0), np.random.default_rng(0)
hidden = nnx.Linear(64, 128, rngs=rngs), nnx.relu, nnx.Dropout(0.2, rngs=rngs)
model = nnx.Sequential(*hidden, nnx.Linear(128, 10, rngs=rngs))
optimizer = nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param)


class Shuffled:
    def __iter__(self):
        return iter(order.permutation(train).reshape(-1, 32, 65))


@nnx.jit
def train_step(model, optimizer, rows):
    def loss_of(model):
        logits = model(rows[:, :64] / 16)
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 64]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def evaluate():
    model.eval()  # The run puts train mode back.
    return {"accuracy": model(validation[:, :64] / 16).argmax(1) == validation[:, 64]}


state = {"model": model, "optimizer": optimizer, "order": order}
with budget.Run(sys.argv[1], state=state, time_budget=sys.argv[2], evaluate=evaluate) as run:
    for rows in run.batches(Shuffled()):
        run.log(loss=train_step(model, optimizer, rows))
