"""Whether the host has memory for one more copy of a model's state."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

# A copy may take this share of what is free. The rest is for the input, and for being wrong.
_SHARE = 0.5
_ALWAYS_BYTES = 16 << 20
# For each version of control groups: how this process's group is named, where the groups are, the
# files with the limit and the use, and the line of `memory.stat` for what can be dropped.
_GROUPS = (
    (r"^0::(.*)", "sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        r"^\d+:memory:(.*)",
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def has_room_for(size: float) -> bool:
    return size <= _ALWAYS_BYTES or size <= room()


def room(root: Path = Path("/")) -> float:
    """The bytes that a copy may take."""
    return max(_ALWAYS_BYTES, _SHARE * _free_bytes(root))


def _free_bytes(root: Path) -> int:
    """The machine's, or less in a container or a scheduler's job. 0 where Linux does not say."""
    try:
        free = 1024 * _figure(root / "proc/meminfo", "MemAvailable:")
        membership = (root / "proc/self/cgroup").read_text()
    except OSError:
        return 0
    for pattern, mount, limit, use, droppable in _GROUPS:
        for name in re.findall(pattern, membership, re.MULTILINE):
            for group in (Path(name), *Path(name).parents):
                folder = root / mount / str(group).lstrip("/")
                with contextlib.suppress(OSError, ValueError):  # It sets no limit.
                    left = int((folder / limit).read_text()) - int((folder / use).read_text())
                    free = min(free, left + _figure(folder / "memory.stat", droppable))
    return free


def _figure(file: Path, name: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", file.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0
