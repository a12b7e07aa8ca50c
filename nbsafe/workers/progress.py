"""Tell a process that is stuck from one that is slow.

One that is slow but busy is no alarm. So the kernel looks at the time and the bytes that the process and its
programs use, and calls it stalled only if these have stood still for a while.
"""

from __future__ import annotations

import contextlib
import time

_SHARE_OF_THE_WAIT = 1 / 6
_BUSY_SHARE_OF_A_CORE, _BUSY_BYTES = 0.02, 4096


class StallWatch:
    """Watches one wait for a process."""

    def __init__(self, seconds: float) -> None:
        """Watch one wait, which counts as long from `seconds` on. With 0 it never does."""
        self.began, self._seconds = time.monotonic(), seconds
        self._last: tuple[int, float, float, int] | None = None

    def is_stalled(self, pid: int) -> bool:
        """Return whether the wait is long, and the process has done nothing since an earlier call."""
        now, window = time.monotonic(), self._seconds * _SHARE_OF_THE_WAIT
        if not window or now < self.began + self._seconds - window or (self._last and now < self._last[1] + window):
            return False
        before, self._last = self._last, (pid, now, *_work_done(pid))
        if before is None or before[0] != pid:
            return False
        return (
            abs(self._last[2] - before[2]) < window * _BUSY_SHARE_OF_A_CORE
            and abs(self._last[3] - before[3]) < _BUSY_BYTES
        )


def _work_done(pid: int) -> tuple[float, int]:
    """Return the processor time and the bytes of input and output of a process and its programs."""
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
