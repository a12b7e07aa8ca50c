"""How much memory there is for workers that merely wait."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

_RESERVE = 512 << 20
_CONTROL_GROUPS = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def available() -> int:
    """Free bytes, within a container's limit if there is one."""
    import psutil

    free = psutil.virtual_memory().available
    for names in _CONTROL_GROUPS:
        with contextlib.suppress(OSError, ValueError):
            limit, used, details = (Path("/sys/fs/cgroup", name).read_text() for name in names)
            reclaimable = dict(line.split() for line in details.splitlines()).get("inactive_file", 0)
            free = min(free, int(limit) - int(used) + int(reclaimable))
    return int(free)


def is_short() -> bool:
    return available() < _RESERVE


def room_for_workers() -> int:
    """Waiting workers may take half of what is free."""
    version = getattr(sys.modules.get("torch"), "version", None)
    # On Windows a CUDA build of torch commits memory for all of its libraries.
    cost = 2 << 30 if sys.platform == "win32" and getattr(version, "cuda", None) else 256 << 20
    return max(0, (available() - _RESERVE) // 2 // cost)


def used_by(pid: int) -> int:
    """A process's share of memory: pages that several processes map count in part, where the system can tell."""
    import psutil

    try:
        process = psutil.Process(pid)
        return int(
            getattr(process.memory_full_info(), "pss", 0) if sys.platform == "linux" else process.memory_info().rss
        )
    except psutil.Error:
        return 0
