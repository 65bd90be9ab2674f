"""PyTorch's tensors, modules and generators, and `torch.distributed`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LRScheduler

from budget.frameworks.base import Access, Framework
from budget.frameworks.cluster import Cluster
from budget.store.shelf import Shelf

# After a forward pass with no gradients, DDP would leave the next one's buffers as they are.
_SYNCS = "require_forward_param_sync"
# A buffer up to this size is copied on its device, which needs no wait.
_SMALL_BYTES = 1 << 16


class _Torch(Framework):
    name = "torch"

    def is_array(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def describe(self, array: Any) -> dict[str, Any]:
        if torch.nn.parameter.is_lazy(array) or array.is_meta:
            raise ValueError("it has no values yet. Run the model once, before the block")
        if array.layout != torch.strided or array.is_quantized:
            raise ValueError("it is sparse or quantized, and a dense tensor is expected")
        about = {"dtype": str(array.dtype).removeprefix("torch."), "shape": list(array.shape)}
        return about | ({"placements": str(array.placements)} if self.is_shared(array) else {})

    def raw(self, array: Any, *, copies: bool = False) -> np.ndarray:
        whole = array.full_tensor() if self.is_shared(array) else array
        flat = whole.detach().resolve_conj().to("cpu", copy=copies).reshape(-1)
        dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
        return dense.view(torch.uint8).numpy()

    def from_raw(self, raw: np.ndarray, about: Mapping[str, Any], like: Any) -> Any:
        tensor = torch.empty(about["shape"], dtype=getattr(torch, about["dtype"]), device="cpu")
        self.raw(tensor)[:] = raw
        tensor = tensor if like is None else tensor.to(like.device)
        return tensor.requires_grad_(like is not None and like.requires_grad)

    def shelved(self, array: Any, shelf: Shelf) -> Callable[[Any], Any]:
        if not self.is_shared(array):
            return super().shelved(array, shelf)
        own = array.detach().to("cpu", copy=True)  # This worker's part, with no word to the others.
        return lambda like: own

    def refilled(self, array: Any, values: Any) -> Any:
        if (array.shape, array.dtype) != (values.shape, values.dtype) or 0 in array.stride():
            return values
        array.detach().copy_(values)
        return array

    def sample(self, array: Any, count: int) -> np.ndarray:
        return super().sample(_local(array), count)

    def is_shared(self, array: Any) -> bool:
        module = sys.modules.get("torch.distributed.tensor")
        return module is not None and isinstance(array, module.DTensor)

    def is_finite(self, array: Any) -> bool:
        can_tell = array.element_size() > 1  # Not for floats of eight bits.
        return not can_tell or bool(_local(array).isfinite().all())

    def keeper(self, example: Any) -> Callable[[Any], Any]:
        if example.is_cpu and not example.ndim and type(example) is torch.Tensor:
            return torch.Tensor.item  # There is nothing to wait for.
        return lambda value: value.detach().float().mean() if value.ndim else value.detach()

    def total(self, kept: Sequence[Any]) -> float:
        if not self.is_array(kept[0]):
            return sum(kept)
        return float(torch.stack([one.float() for one in kept]).sum())

    def wait(self, arrays: Callable[[], Iterable[Any]]) -> None:
        if torch.cuda.is_initialized():
            # Not every device: to wait for one is to take memory on it.
            for index in filter(torch.cuda.memory_allocated, range(torch.cuda.device_count())):
                torch.cuda.synchronize(index)

    def access(self, value: Any) -> Access | None:
        if isinstance(value, torch.Generator):
            return Access(value.get_state, value.set_state, value.manual_seed)
        if not isinstance(value, torch.nn.Module):
            return None
        module = unwrapped(value)

        def put(values: Mapping[str, Any]) -> None:
            versioned = module.state_dict()  # It says which version of each layer has saved.
            versioned.clear()
            versioned.update(values)
            module.load_state_dict(versioned)

        return Access(module.state_dict, put)

    def role(self, value: Any) -> str | None:
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            return "module" if isinstance(value, torch.nn.Module) else "optimizer"
        # Those of other libraries have no common base.
        is_a_scheduler = "Scheduler" in type(value).__name__ or isinstance(value, LRScheduler)
        return "scheduler" if is_a_scheduler else None

    def children(self, value: Any) -> None:
        return None

    def generators(self) -> dict[str, Any]:
        of_gpus = {f"cuda:{index}": one for index, one in enumerate(torch.cuda.default_generators)}
        return {"torch": torch.default_generator, **of_gpus}

    @contextlib.contextmanager
    def kept(self, entries: dict[str, Any], objects: Sequence[Any]) -> Iterator[None]:
        modules = [x for one in objects if isinstance(one, torch.nn.Module) for x in one.modules()]
        modes = [(module, module.training) for module in modules]
        syncs = [(one, vars(one)[_SYNCS]) for one in modules if _SYNCS in vars(one)]
        buffers = [
            (module, name, buffer, self._copy_of(buffer))
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
        ]
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                yield
        finally:
            for module, mode in modes:  # Parents first. A layer's own `train` may do more.
                if module.training != mode:
                    module.train(mode)
            for module, value in syncs:
                setattr(module, _SYNCS, value)
            for module, name, buffer, values in buffers:
                setattr(module, name, buffer)
                if not torch.equal(buffer, values := values.to(buffer.device)):
                    buffer.detach().copy_(values)

    def _copy_of(self, buffer: Any) -> Any:
        """Buffers may be most of a model, as its quantized weights or a bank of examples."""
        stays = self.is_shared(buffer) or buffer.numel() * buffer.element_size() <= _SMALL_BYTES
        return buffer.clone() if stays else buffer.to("cpu", copy=True)

    def cluster(self) -> Cluster | None:
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return None
        group, size = _host_group(dist.group.WORLD), dist.get_world_size()

        def exchange(own: np.ndarray) -> np.ndarray:
            rows = np.empty((size, len(own)), own.dtype)
            dist.all_gather(list(map(torch.from_numpy, rows)), torch.from_numpy(own), group)
            return rows

        return Cluster(dist.get_rank(), size, exchange)

    def platform(self) -> str:
        gpu = f" on {torch.cuda.get_device_name()}" if torch.cuda.is_initialized() else ""
        return f"PyTorch {torch.__version__}{gpu}"


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Without DDP and `torch.compile`, which would put their names before each weight's."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


@functools.lru_cache(maxsize=1)
def _host_group(world: object) -> Any:
    """NCCL would need a device of the right rank, and would wait for all of its work."""
    return dist.new_group(backend="gloo")


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if FRAMEWORK.is_shared(tensor) else tensor


FRAMEWORK = _Torch()
