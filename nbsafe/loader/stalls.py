"""Say where a worker stands when its batch has been awaited for long, and it is doing nothing.

A worker that is slow but busy is no alarm. So the kernel looks at the time and the bytes that the worker and its
programs use, and asks for a stack only if these have stood still for a while.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time

from nbsafe.settings import settings
from nbsafe.workers import crashes

_SHARE_OF_THE_WAIT = 1 / 6
_BUSY_SHARE_OF_A_CORE, _BUSY_BYTES = 0.02, 4096
_DUMP = re.compile(r"(Current thread|Thread) 0x|Stack \(|\s+File \"|\s*<no Python frame>|\s*$")
_LIBRARY_FILE = re.compile(r'File "[^"]*(?:site|dist)-packages[\\/](\w+)')


class StallWatch:
    """For one wait."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self._last: tuple[int, float, float, int] | None = None

    def is_stalled(self, pid: int) -> bool:
        now, window = time.monotonic(), settings.stall_seconds * _SHARE_OF_THE_WAIT
        if (
            not window
            or now < self.began + settings.stall_seconds - window
            or (self._last and now < self._last[1] + window)
        ):
            return False
        before, self._last = self._last, (pid, now, *_work_done(pid))
        if before is None or before[0] != pid:
            return False
        return (
            abs(self._last[2] - before[2]) < window * _BUSY_SHARE_OF_A_CORE
            and abs(self._last[3] - before[3]) < _BUSY_BYTES
        )


def _work_done(pid: int) -> tuple[float, int]:
    import psutil

    seconds, size = 0.0, 0
    with contextlib.suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in (worker, *worker.children(recursive=True)):
            seconds += sum(process.cpu_times()[:4])
            counters = process.io_counters() if hasattr(process, "io_counters") else None
            size += sum(
                getattr(counters, name, 0) for name in ("read_chars", "write_chars", "read_bytes", "write_bytes")
            )
    return seconds, size


def is_part_of_a_dump(line: str) -> bool:
    return _DUMP.match(line) is not None


def message(loader: str, worker: int, seconds: float, dump: list[str], *, is_forked: bool) -> str:
    threads = "\n".join(dump).split("\n\n")
    main = next((thread for thread in threads if "_worker_loop" in thread), threads[-1])
    stack = crashes.stack_in(main.strip().split("\n"), ("Current thread", "Thread", "Stack ("))
    lines = [
        f"nbsafe: {loader} has waited {seconds:.0f} s for a batch, and worker {worker} is doing nothing. It goes on waiting.{stack}"
    ]
    if is_forked and (library := _library_with_threads(stack)):
        lines.append(
            f"Likely cause: the worker was forked after {library} had started threads, which a forked process does not have.\n"
            'Fix: stop the cell, and pass multiprocessing_context="spawn" to the DataLoader.'
        )
    return "\n".join(lines)


def _library_with_threads(stack: str) -> str:
    """The innermost library in the stack, if the kernel has a pool of threads or threads of compiled code."""
    libraries = [name for name in _LIBRARY_FILE.findall(stack) if name != "torch"]
    has_pool = any(thread.name.startswith(("ThreadPoolExecutor", *libraries)) for thread in threading.enumerate())
    has_native_threads = sys.platform == "linux" and len(os.listdir("/proc/self/task")) > threading.active_count()
    return libraries[-1] if libraries and (has_pool or has_native_threads) else ""
