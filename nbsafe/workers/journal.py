"""A child's output, kept in a file without a name.

A pipe would block a worker once it is full, and lose what is in it when the worker is killed. A file does
neither, and what a worker wrote before it sent a batch is there by the time the batch arrives. Lines that
start with a mark are events from Python. Anything else was written by C code or by faulthandler.
"""

from __future__ import annotations

import base64
import contextlib
import mmap
import os
import pickle
import sys
import tempfile
import threading
from typing import Any

from nbsafe.transport.segments import anonymous_file

Event = tuple[Any, ...]
_MARK = b"\0nbsafe "
_CHUNK, _MOST_KEPT = 1 << 20, 8 << 20


def write_event(descriptor: int, *event: object) -> None:
    # With a full disk the output is lost, and the batches are still right.
    with contextlib.suppress(OSError):
        os.write(descriptor, _MARK + base64.b64encode(pickle.dumps(event)) + b"\n")


class Journal:
    """The reading side. The child is given `descriptor`, and shares its position."""

    def __init__(self) -> None:
        if sys.platform == "win32":
            made, path = tempfile.mkstemp(prefix="nbsafe-")
            os.close(made)
            self.descriptor = os.open(path, os.O_RDWR | os.O_BINARY | os.O_TEMPORARY)
            self._reader = os.open(path, os.O_RDONLY | os.O_BINARY | os.O_TEMPORARY)
        else:
            import fcntl

            self.descriptor = self._reader = anonymous_file()
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._position = self._freed = 0
        self._unfinished = b""
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._is_closed = False

    def read(self, *, to_the_end: bool = False) -> list[Event]:
        """Return the events since the last call. `to_the_end`: the writer is done, so a half line will stay one."""
        with self._lock:
            if self._is_closed:
                return []
            chunks = [self._unfinished]
            while chunk := self._read_chunk():
                chunks.append(chunk)
                self._position += len(chunk)
            if len(chunks) == 1 and not to_the_end:
                return []
            self._free_what_was_read()
            *lines, self._unfinished = b"".join(chunks).split(b"\n")
            if to_the_end and self._unfinished:
                lines, self._unfinished = [*lines, self._unfinished], b""
        events: list[Event] = []
        for line in lines:
            native, mark, encoded = line.partition(_MARK)
            if native or not mark:
                events.append(("native", native.decode(errors="replace").rstrip("\r")))
            with contextlib.suppress(Exception):  # cut short by a kill, or mixed with a C library's bytes
                if mark:
                    events.append(pickle.loads(base64.b64decode(encoded)))
        return events

    def _read_chunk(self) -> bytes:
        if sys.platform == "win32":
            os.lseek(self._reader, self._position, os.SEEK_SET)
            return os.read(self._reader, _CHUNK) if os.fstat(self._reader).st_size > self._position else b""
        return (
            os.pread(self._reader, _CHUNK, self._position) if os.fstat(self._reader).st_size > self._position else b""
        )

    def _free_what_was_read(self) -> None:
        """Give memory back on Linux, where the file is in memory, and a worker that prints all day would fill that."""
        if sys.platform == "linux" and self._position - self._freed > _MOST_KEPT:
            self._freed = self._position - self._position % mmap.PAGESIZE
            with contextlib.suppress(OSError), mmap.mmap(self.descriptor, self._freed) as pages:
                pages.madvise(mmap.MADV_REMOVE)

    def clear(self) -> None:
        """Empty the file. The child must be idle."""
        with self._lock:
            if self._position and not self._is_closed:
                os.ftruncate(self.descriptor, 0)
                os.lseek(self.descriptor, 0, os.SEEK_SET)
                self._position, self._freed, self._unfinished = 0, 0, b""

    def close(self) -> None:
        # In a forked child the lock may be held by a thread that no longer exists.
        with self._lock if os.getpid() == self._owner else contextlib.nullcontext():
            if not self._is_closed:
                self._is_closed = True
                for descriptor in {self.descriptor, self._reader}:
                    os.close(descriptor)
