"""What only the inside of a `DataLoader` can give."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from budget.control.signals import STOPS

_shelters: list[None] = []
_fork = threading.local()


def is_loader(data: object) -> bool:
    module = sys.modules.get("torch.utils.data")
    return module is not None and isinstance(data, module.DataLoader)


def is_over_a_stream(data: Any) -> bool:
    return is_loader(data) and isinstance(
        data.dataset, sys.modules["torch.utils.data"].IterableDataset
    )


def indices_of(batches: Any) -> Iterator[Any] | None:
    """For an open map-style loader with no workers. To advance these skips batches unread."""
    is_plain = type(batches).__name__ == "_SingleProcessDataLoaderIter"
    return batches._sampler_iter if is_plain and batches._dataset_kind == 0 else None


@contextlib.contextmanager
def workers_sheltered() -> Iterator[None]:
    """Workers that are forked in the block heed only their parent's signals.

    Slurm, systemd, torchrun and a terminal signal every process of a job. A worker that died of
    that would raise an error in the middle of a step, and nothing could be saved.
    """
    _shelters.append(None)
    try:
        yield
    finally:
        _shelters.pop()


def _before_fork() -> None:
    """The signals are held back from here on, so that a worker has no moment without shelter."""
    callers = traceback.walk_stack(sys._getframe()) if _shelters else ()
    is_a_worker = any("DataLoaderIter.__init__" in one.f_code.co_qualname for one, _ in callers)
    _fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS) if is_a_worker else None


def _in_the_parent() -> None:
    if _fork.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _fork.mask)


def _in_the_child() -> None:
    if _fork.mask is not None:
        _shelters[:] = []
        threading.Thread(target=_heed, args=(os.getppid(),), daemon=True).start()


def _heed(parent: int) -> None:
    while signal.sigwaitinfo(STOPS).si_pid != parent:
        pass
    os._exit(0)


if hasattr(signal, "sigwaitinfo"):  # After the hooks of `signals`, which so keep this mask.
    os.register_at_fork(
        before=_before_fork, after_in_parent=_in_the_parent, after_in_child=_in_the_child
    )


def end_the_workers(data: Any) -> None:
    """Persistent ones. A loader draws their seeds only as it starts them, as in a new job."""
    if is_loader(data) and data.persistent_workers:
        data._iterator = None
