"""The store of `nbsafe.cache`: entries that are only ever added, in one file without a name that all processes map.

The file begins with counters and a table of chains, and the entries follow. An entry becomes part of its chain by one
last write of a number, so a process that is killed while it writes leaves nothing half made. The lock is the system's,
which takes it back from a dead process.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import struct
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from nbsafe.transport.blocks import SharedFile
from nbsafe.transport.segments import claim_space

# The counters, by their places among the file's first words.
_END, _SIZE, _ENTRIES, _HITS, _MISSES, _HAS_TOLD = range(6)
_COUNTERS, _CHAINS = 8, 1 << 16
_FIRST_ENTRY = 8 * (_COUNTERS + _CHAINS)
# An entry begins with its key, the place of the next entry in its chain, and its length.
_HEAD = struct.Struct("16sQQ")
_GROWTH = 8 << 20
# A process that is stopped in a debugger may hold the lock. The others then do without the cache.
_SECONDS_FOR_LOCK = 2.0

if sys.platform == "win32":
    import _winapi
    import ctypes

    class _Lock:
        """A named mutex. Windows hands one whose owner has died to the next who waits."""

        def __init__(self, name: str = "") -> None:
            self._name = name or f"nbsafe-{secrets.token_hex(16)}"
            create = ctypes.WinDLL("kernel32").CreateMutexW
            create.restype = ctypes.c_void_p
            self._handle = create(None, False, self._name)
            weakref.finalize(self, _winapi.CloseHandle, self._handle).atexit = False

        def __reduce__(self) -> tuple[Any, ...]:
            return _Lock, (self._name,)

        def acquire(self) -> bool:
            return _winapi.WaitForSingleObject(self._handle, int(_SECONDS_FOR_LOCK * 1000)) != _winapi.WAIT_TIMEOUT

        def release(self) -> None:
            ctypes.windll.kernel32.ReleaseMutex(ctypes.c_void_p(self._handle))

else:
    import fcntl

    class _Lock:
        """A lock on a file of its own, since a process loses it when it closes any descriptor of that file."""

        def __init__(self) -> None:
            self._file = SharedFile()

        def acquire(self) -> bool:
            deadline = time.monotonic() + _SECONDS_FOR_LOCK
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(self._file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return True
                time.sleep(0.0001)
            return False

        def release(self) -> None:
            fcntl.lockf(self._file.descriptor, fcntl.LOCK_UN)


class Store:
    """Bytes under keys of 16 bytes, up to `capacity` bytes in all."""

    def __init__(self, capacity: int, file: SharedFile | None = None, lock: _Lock | None = None) -> None:
        """Make an empty store, or in a worker open the one that has this file and lock."""
        self.capacity, self._file, self._system_lock = capacity, file or SharedFile(), lock or _Lock()
        self._threads_lock, self._pid = threading.Lock(), os.getpid()
        if file is None:
            claim_space(self._file.descriptor, 0, _FIRST_ENTRY)
        self._map(_FIRST_ENTRY)
        if file is None:
            self._words[_END] = self._words[_SIZE] = _FIRST_ENTRY

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.capacity, self._file, self._system_lock)

    def get(self, key: bytes) -> bytes | None:
        with self._locked() as is_held:
            if not is_held:
                return None
            start, length = self._find(key)
            self._words[_HITS if start else _MISSES] += 1
            return self._bytes[start : start + length] if start else None

    def put(self, key: bytes, content: bytes) -> bool:
        """Add an entry if there is room. Return True the first time that any process finds none."""
        with self._locked() as is_held:
            if not is_held or self._find(key)[0]:
                return False
            place = self._words[_END]
            end = place + _HEAD.size + len(content)
            if end - _FIRST_ENTRY > self.capacity or not self._has_grown_to(end):
                is_first, self._words[_HAS_TOLD] = not self._words[_HAS_TOLD], 1
                return is_first
            chain = _chain_of(key)
            _HEAD.pack_into(self._bytes, place, key, self._words[chain], len(content))
            self._bytes[place + _HEAD.size : end] = content
            self._words[_END] = end
            self._words[chain] = place
            self._words[_ENTRIES] += 1
        return False

    def figures(self) -> tuple[int, int, int, int]:
        """Return the hits, the misses, the entries and the bytes in use."""
        words = self._words
        return words[_HITS], words[_MISSES], words[_ENTRIES], words[_END] - _FIRST_ENTRY

    def clear(self) -> None:
        with self._locked() as is_held:
            if not is_held:
                raise TimeoutError("The cache cannot be cleared while a stopped worker is using it.")
            self._bytes[8 * _ENTRIES : _FIRST_ENTRY] = bytes(_FIRST_ENTRY - 8 * _ENTRIES)
            self._words[_END] = _FIRST_ENTRY
            if sys.platform != "win32":  # Windows cannot shorten a file that is mapped.
                self._words[_SIZE] = _FIRST_ENTRY
                os.ftruncate(self._file.descriptor, _FIRST_ENTRY)

    def _find(self, key: bytes) -> tuple[int, int]:
        """Return where an entry's content starts, and its length. Both are 0 if there is no such entry."""
        place = self._words[_chain_of(key)]
        while place:
            found, following, length = _HEAD.unpack_from(self._bytes, place)
            if found == key:
                return place + _HEAD.size, length
            place = following
        return 0, 0

    @contextlib.contextmanager
    def _locked(self) -> Iterator[bool]:
        if self._pid != os.getpid():  # A thread that the fork left behind may have held it.
            self._threads_lock, self._pid = threading.Lock(), os.getpid()
        with contextlib.ExitStack() as held:
            if is_held := self._threads_lock.acquire(timeout=_SECONDS_FOR_LOCK):
                held.callback(self._threads_lock.release)
                # Releasing a lock that is not held does nothing, so the stop button cannot come between the two.
                held.callback(self._system_lock.release)
                is_held = self._system_lock.acquire()
            if is_held and self._words[_SIZE] > len(self._bytes):
                self._map(self._words[_SIZE])
            yield is_held

    def _has_grown_to(self, end: int) -> bool:
        if end > (size := self._words[_SIZE]):
            wanted = min(end + max(_GROWTH, size // 16), _FIRST_ENTRY + self.capacity)
            try:
                claim_space(self._file.descriptor, size, wanted)
                self._map(wanted)
            except OSError:
                return False
            self._words[_SIZE] = wanted
        return True

    def _map(self, size: int) -> None:
        self._bytes = self._file.map(size, mmap.ACCESS_WRITE)
        self._words = memoryview(self._bytes)[:_FIRST_ENTRY].cast("Q")


def _chain_of(key: bytes) -> int:
    return _COUNTERS + int.from_bytes(key[:4]) % _CHAINS
