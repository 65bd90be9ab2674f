"""What the checks need of PyTorch: models, the way to train them, and the device's memory."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo  # An optimizer imports it, which would take each job seconds.
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.accelerator.parts import InARun

BATCHES = 8
WAYS = {"Run on PyTorch": InARun}


def set_up(*, is_deterministic: bool = False, cpus: int = 1) -> None:
    """Before PyTorch runs anything. To it, a CPU is one device."""
    if is_deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    torch.set_flush_denormal(True)  # Or a step's time would depend on how far training has come.


@functools.cache
def _place() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def device() -> tuple[str, bool]:
    """Its name, and whether it is a CPU."""
    name = "cpu" if _place() == "cpu" else torch.cuda.get_device_name()
    return f"{name}, PyTorch {torch.__version__}", _place() == "cpu"


class Work:
    """A module, an optimizer that will keep as much again, and their step."""

    def __init__(self, model: nn.Module, optimizer: Any, step: Callable[..., Any], x: Any) -> None:
        self.state, self.step, self._x = {"model": model, "optimizer": optimizer}, step, x
        self.size = 2 * sum(one.nbytes for one in model.parameters())

    def batches(self) -> list[Any]:
        return list(self._x.to(_place()).chunk(BATCHES))

    def own(self) -> dict[str, Any]:
        return self.state

    def wait(self) -> None:
        if _place() == "cuda":
            torch.cuda.synchronize()


def network(width: int, depth: int, rows: int) -> Work:
    """Dense layers with dropout, which learn to give their input back, by SGD with momentum."""

    def step(x: Any) -> Any:
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(x), x)).backward()
        optimizer.step()
        return loss

    torch.manual_seed(0)
    layers = [(nn.Linear(width, width, False, _place()), nn.Tanh()) for _ in range(depth)]
    model = nn.Sequential(nn.Dropout(0.1), *(one for pair in layers for one in pair))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return Work(model, optimizer, step, torch.randn(BATCHES * rows, width))


class _Drift(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, by: Any) -> None:
        for weight in self.param_groups[0]["params"]:
            if not self.state[weight]:
                self.state[weight]["speed"] = weight.clone()
            weight.add_(self.state[weight]["speed"].mul_(0.5).add_(by))


def ballast(size: int, arrays: int, bad_batch: int | None = None) -> Work:
    """A step that needs no memory of its own, and so has no gradients."""

    def step(x: Any) -> Any:
        optimizer.step(x)
        return x

    shape = (size // arrays // 4,)
    weights = (torch.full(shape, float(at), device=_place()) for at in range(arrays // 2))
    model, x = nn.ParameterList(weights), torch.ones(BATCHES)
    optimizer = _Drift(model.parameters(), {"lr": 1.0})
    if bad_batch is not None:
        x[bad_batch] = torch.nan
    return Work(model, optimizer, step, x)


@contextlib.contextmanager
def device_peak() -> Iterator[list[int]]:
    """Gives a list, which gets the most bytes that the device has held.

    A GPU counts for itself, from the start of the process. On a CPU, the storages of all tensors
    that are made in the block are added up, with those that would be on the host beside a GPU.
    """
    peak, held = [0], weakref.WeakKeyDictionary()
    if _place() == "cuda":
        yield peak
        peak[0] = torch.cuda.max_memory_allocated()
        return

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None):
            made = operation(*args, **kwargs or {})
            for one in made if isinstance(made, tuple | list) else [made]:
                if isinstance(one, torch.Tensor):
                    held[one.untyped_storage()] = one.untyped_storage().nbytes()
            peak[0] = max(peak[0], sum(held.values()))
            return made

    with Counting():
        yield peak
