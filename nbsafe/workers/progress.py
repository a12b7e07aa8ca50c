"""Tell a process that is stuck from one that is slow.

One that is slow but busy is no alarm. So the kernel looks at the time and the bytes that the process and its
children use, and calls it stalled only if these have stood still for a while.
"""

from __future__ import annotations

import contextlib
import time
from typing import NamedTuple

_SHARE_OF_THE_WAIT = 1 / 6
_BUSY_SHARE_OF_A_CORE, _BUSY_BYTES = 0.02, 4096
_BYTE_COUNTERS = "read_chars", "write_chars", "read_bytes", "write_bytes"


class _Work(NamedTuple):
    """What a process and its children had done at some moment."""

    pid: int
    at: float
    processor_seconds: float
    bytes_moved: int


class StallWatch:
    """Watches one wait for a process."""

    def __init__(self, seconds: float) -> None:
        """Begin to watch. The wait is long after `seconds`, and 0 turns the watch off."""
        self.began, self._seconds = time.monotonic(), seconds
        self._last: _Work | None = None

    def is_stalled(self, pid: int) -> bool:
        """Whether the wait is long, and the process has done nothing since the last look. Looks are a window apart."""
        now, window, before = time.monotonic(), self._seconds * _SHARE_OF_THE_WAIT, self._last
        if not window or now < self.began + self._seconds - window or (before and now < before.at + window):
            return False
        self._last = work = _work_done(pid)
        if before is None or before.pid != pid:
            return False
        has_computed = abs(work.processor_seconds - before.processor_seconds) >= window * _BUSY_SHARE_OF_A_CORE
        return not has_computed and abs(work.bytes_moved - before.bytes_moved) < _BUSY_BYTES


def _work_done(pid: int) -> _Work:
    import psutil

    seconds, size, processes = 0.0, 0, []
    with contextlib.suppress(psutil.Error):
        processes = [worker := psutil.Process(pid), *worker.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.Error):  # One that has just ended must not hide the others.
            seconds += sum(process.cpu_times()[:4])
            counters = process.io_counters() if hasattr(process, "io_counters") else None
            size += sum(getattr(counters, name, 0) for name in _BYTE_COUNTERS)
    return _Work(pid, time.monotonic(), seconds, size)
