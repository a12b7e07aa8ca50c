"""Memory that several processes map at once, for `nbsafe.frozen` and `nbsafe.cache`.

A block is a file without a name. So only a process that is handed it can read it, and the system frees it when the
last of those lets go, even if that one is killed.
"""

from __future__ import annotations

import mmap
import os
import sys
import weakref
from multiprocessing import context, reduction
from typing import Any

from nbsafe.graph import memory
from nbsafe.transport import segments


def is_starting_a_process() -> bool:
    """Whether multiprocessing is pickling for a new process, to which it can hand open files."""
    return context.get_spawning_popen() is not None


class SharedFile:
    """An open file without a name, which a process that is being started can be given."""

    def __init__(self, handed: Any = None) -> None:
        if handed is None:
            self.descriptor = segments.anonymous_file()
        elif sys.platform == "win32":
            import msvcrt

            self.descriptor = msvcrt.open_osfhandle(handed, os.O_RDWR | os.O_NOINHERIT)
        else:
            os.set_inheritable(descriptor := handed.detach(), False)
            self.descriptor = descriptor
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        context.assert_spawning(self)
        if sys.platform == "win32":
            import msvcrt

            child: Any = context.get_spawning_popen()
            return SharedFile, (child.duplicate_for_child(msvcrt.get_osfhandle(self.descriptor)),)
        return SharedFile, (reduction.DupFd(self.descriptor),)

    def map(self, size: int, access: int) -> mmap.mmap:
        if sys.platform == "darwin":
            return segments.map_without_flush(self.descriptor, size, access)
        return mmap.mmap(self.descriptor, size, access=access)


class Block:
    """A finished file, mapped read-only. numpy can view it, and the view then keeps it alive."""

    def __init__(self, file: SharedFile, size: int) -> None:
        self.file, self.size, self.buffer = file, size, file.map(size, mmap.ACCESS_READ)
        self.address = memory.address_of(self.buffer)
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (self.address, True), "version": 3}
        memory.frozen_blocks.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Block, (self.file, self.size)
