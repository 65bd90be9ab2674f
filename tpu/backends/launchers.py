"""What Slurm, Open MPI and a TPU's host tell a process, through its environment."""

from __future__ import annotations

import os
import re


def own_gpus() -> range | None:
    """Which of the GPUs that it sees belong to this process, if it has to share them with others.

    Tasks that see all of their host's GPUs get equal shares. None means that it takes them all.
    """
    tasks, own = _tasks_on_this_host()
    visible = len([one for one in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if one])
    is_bound = "SLURM_GPUS_PER_TASK" in os.environ or visible < _number("SLURM_GPUS_ON_NODE")
    if tasks == 1 or (visible and (is_bound or visible < tasks)):
        return None
    share = visible // tasks or 1  # Where nothing lists them, there is taken to be one for each.
    return range(own * share, (own + 1) * share)


def is_a_tpu_of_one_host() -> bool:
    """False if there may be others. The hosts of a Cloud TPU VM are only listed in its metadata."""
    if _number("MEGASCALE_NUM_SLICES") > 1:
        return False
    if hosts := os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "," not in hosts or _is_confined()
    return "TPU_SKIP_MDS_QUERY" in os.environ or _is_confined()


def _is_confined() -> bool:
    """Whether the process is told to leave the other hosts of a pod alone."""
    return os.environ.get("TPU_PROCESS_BOUNDS", os.environ.get("TPU_HOST_BOUNDS")) == "1,1,1"


def _tasks_on_this_host() -> tuple[int, int]:
    """How many there are, and which of them this process is."""
    if count := _number("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return count, _number("OMPI_COMM_WORLD_LOCAL_RANK")
    # As in `4(x2),3`: four on each of two hosts, and three on the next.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    host = _number("SLURM_NODEID")
    return (counts[host], _number("SLURM_LOCALID")) if host < len(counts) else (1, 0)


def _number(name: str) -> int:
    return int(text) if (text := os.environ.get(name, "")).isdecimal() else 0
