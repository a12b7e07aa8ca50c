"""Give a forked worker a position of its own in each file that it reads.

Forked processes share one offset for each open file, so between one worker's seek and its read another
moves it, and the first gets the wrong record without any error.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
from collections.abc import Callable
from typing import Any

from nbsafe import handles
from nbsafe.graph.walk import Reach
from nbsafe.handles import descriptors, files


def of_open_files(reach: Reach | None = None) -> dict[int, tuple[int, int]]:
    """Return the offset and inode of each file that is being read, also by C libraries."""
    nodes = reach.nodes if reach else []
    raws = (files.raw_file(node.obj) for node in nodes if handles.reopener_for(type(node.obj)))
    # Writers must go on sharing an offset, or they would overwrite each other.
    read_too = {raw.fileno() for raw in raws if raw is not None and not raw.closed and raw.mode == "rb+"}
    found = {}
    for descriptor, status in descriptors.open_descriptors():
        with contextlib.suppress(OSError):
            if stat.S_ISREG(status.st_mode) and (descriptor in read_too or not descriptors.is_writable(descriptor)):
                found[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR), status.st_ino
    return found


def make_own(offsets: dict[int, tuple[int, int]]) -> None:
    for descriptor, (offset, inode) in offsets.items():
        with contextlib.suppress(OSError):
            # Linux can open even a deleted file again this way.
            path = f"/proc/self/fd/{descriptor}" if sys.platform == "linux" else descriptors.path_of(descriptor)
            if os.stat(path).st_ino != inode:
                continue
            own = os.open(path, os.O_RDWR if descriptors.is_writable(descriptor) else os.O_RDONLY)
            try:
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
            finally:
                os.close(own)


def run_with_own(
    offsets: dict[int, tuple[int, int]], function: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    make_own(offsets)
    return function(*args, **options)
