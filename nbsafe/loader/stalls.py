"""Say where a worker stands when its batch has been awaited for long, and it is doing nothing."""

from __future__ import annotations

import os
import re
import sys
import threading

from nbsafe.workers import crashes

_DUMP = re.compile(r"(Current thread|Thread) 0x|Stack \(|\s+File \"|\s*<no Python frame>|\s*$")
_LIBRARY_FILE = re.compile(r'File "[^"]*(?:site|dist)-packages[\\/](\w+)')


def is_part_of_a_dump(line: str) -> bool:
    return _DUMP.match(line) is not None


def message(loader: str, worker: str, seconds: float, dump: list[str], *, is_forked: bool) -> str:
    threads = "\n".join(dump).split("\n\n")
    main = next((thread for thread in threads if f"loader{os.sep}worker" in thread), threads[-1])
    stack = crashes.stack_in(main.strip().split("\n"), ("Current thread", "Thread", "Stack ("))
    lines = [f"nbsafe: {loader} has waited {seconds:.0f} s for a batch, and {worker}. It goes on waiting.{stack}"]
    if is_forked and (library := _library_with_threads(stack)):
        lines.append(
            f"Likely cause: the worker was forked after {library} had started threads, which a forked process "
            "does not have.\n"
            'Fix: stop the cell, and pass multiprocessing_context="spawn" to the DataLoader.'
        )
    return "\n".join(lines)


def _library_with_threads(stack: str) -> str:
    """Return the innermost library in the stack, if the kernel has a pool of threads or threads of compiled code."""
    libraries = [name for name in _LIBRARY_FILE.findall(stack) if name != "torch"]
    has_pool = any(thread.name.startswith(("ThreadPoolExecutor", *libraries)) for thread in threading.enumerate())
    has_native_threads = sys.platform == "linux" and len(os.listdir("/proc/self/task")) > threading.active_count()
    return libraries[-1] if libraries and (has_pool or has_native_threads) else ""
