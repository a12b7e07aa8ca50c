"""How much memory and how many cores there are for workers that merely wait."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_RESERVE = 512 << 20
# What a worker counts as until one has been measured. A CUDA build of torch takes about this much.
_UNMEASURED_WORKER = 512 << 20
# A new fork shares nearly all with its template, until it runs a job.
_SMALLEST_WORKER = 64 << 20
# On Windows it commits memory for all of its libraries, and touches little of it.
_COMMIT_OF_A_CUDA_BUILD = 2 << 30
_CONTROL_GROUPS = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def available() -> int:
    """Return the free bytes, within a container's limit if there is one."""
    import psutil

    free = psutil.virtual_memory().available
    for names in _CONTROL_GROUPS:
        with contextlib.suppress(OSError, ValueError):
            limit, used, details = (Path("/sys/fs/cgroup", name).read_text() for name in names)
            reclaimable = dict(line.split() for line in details.splitlines()).get("inactive_file", 0)
            free = min(free, int(limit) - int(used) + int(reclaimable))
    return int(free)


def is_short() -> bool:
    return min(available(), _free_commit()) < _RESERVE


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def room_for_workers(ready: Sequence[int] = (), starting: Sequence[int] = ()) -> int:
    """Return how many more workers fit beside those with these pids, so that all take half of what they found free.

    That holds both for memory and for commit. A worker that is still starting counts with the size that it will have.
    """
    sizes = [used_by(pid) for pid in ready]
    size = max(*sizes, _SMALLEST_WORKER) if sizes else _UNMEASURED_WORKER
    free = available() + sum(sizes) + sum(used_by(pid) for pid in starting if pid)
    commit = _COMMIT_OF_A_CUDA_BUILD if _is_a_cuda_build() else _UNMEASURED_WORKER
    fitting = min((free - _RESERVE) // size, (_free_commit() - _RESERVE) // commit + len(ready)) // 2
    return max(0, fitting - len(ready) - len(starting))


def _is_a_cuda_build() -> bool:
    """Tell by torch's files, since the first workers start before the kernel's own import has run."""
    folders = getattr(sys.modules.get("torch"), "__path__", ())
    return any(Path(folder, "lib", "torch_cuda.dll").exists() for folder in folders)


def _free_commit() -> int:
    """Return how much more Windows will promise without growing its paging file. Elsewhere there is no such limit."""
    if sys.platform != "win32":
        return sys.maxsize
    # MEMORYSTATUSEX begins with its own size, and its fifth word is ullAvailPageFile.
    status = (ctypes.c_uint64 * 8)(64)
    return int(status[4]) if ctypes.windll.kernel32.GlobalMemoryStatusEx(status) else sys.maxsize


def used_by(pid: int) -> int:
    """Return a process's share of memory. Pages that several map count in part, where the system can tell."""
    import psutil

    try:
        process = psutil.Process(pid)
        return int(
            getattr(process.memory_full_info(), "pss", 0) if sys.platform == "linux" else process.memory_info().rss
        )
    except psutil.Error:
        return 0
