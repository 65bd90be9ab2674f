from pathlib import Path

import pytest

from budget.store import headroom

GIB = 1 << 30
GROUPS = {
    "none": {"proc/self/cgroup": "0::/job\n", "sys/fs/cgroup/job/memory.max": "max\n"},
    "version 2, set on a parent": {
        "proc/self/cgroup": "0::/slurm/job\n",
        "sys/fs/cgroup/slurm/memory.max": 8 * GIB,
        "sys/fs/cgroup/slurm/memory.current": 7 * GIB,
        "sys/fs/cgroup/slurm/memory.stat": f"anon 5\ninactive_file {GIB}\n",
    },
    "version 1": {
        "proc/self/cgroup": "5:cpu:/\n4:memory:/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 4 * GIB,
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 0\n",
    },
}


@pytest.mark.parametrize(("limit", "gibs"), [*zip(GROUPS, [32, 1, 2], strict=True)])
def test_a_copy_may_take_half_of_what_is_free_to_this_job(limit, gibs):
    for name, text in {"proc/meminfo": f"MemAvailable:  {64 << 20} kB\n", **GROUPS[limit]}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(str(text))
    assert headroom.room(Path()) == gibs * GIB


def test_where_nothing_is_known_only_a_small_state_is_copied():
    assert 1 << 20 < headroom.room(Path()) < GIB
