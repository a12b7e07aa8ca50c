"""Memory that the kernel fills and workers map copy-on-write.

A segment has no name in any file system, so none outlives a killed kernel. A write to it shows through
every mapping whose page has not been copied yet, so it is refilled only once no job holds it. Filling
pages that are already there is several times faster than getting new ones, so a few are kept as spares.

While a job holds a segment, another loader's payload borrows the large arrays that it finds there unchanged.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from nbsafe.base.findings import NbSafeError
from nbsafe.base.reductions import Call
from nbsafe.graph import memory

_SMALLEST = 1 << 20
_LARGE = 32 << 20
_MOST_SPARES = 3
_CLOSE_ON_EXEC, _AT_THIS_ADDRESS = 1, 0x10
WORTH_BORROWING = 4 << 20

# An offset in a segment, the address of what is copied there, and its length.
Piece = tuple[int, int, int]

_spares: list[Segment] = []
_filled: weakref.WeakSet[Segment] = weakref.WeakSet()
_lock = threading.RLock()


class Segment:
    """One block of shared memory, which holds a payload or its arrays."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = 0
        # The dataset that it was last filled for. A spare is dropped when that is gone.
        self.owner: weakref.ref[Any] | None = None
        # The large pieces that it holds.
        self._pieces: list[Piece] = []
        try:
            if sys.platform == "win32":
                self._name = f"nbsafe-{secrets.token_hex(16)}"
                self._mapping = mmap.mmap(-1, size, tagname=self._name)
            else:
                self._mapping = self._map_new_file()
        except OSError as error:
            raise NbSafeError(
                f"{size / 1e6:,.0f} MB of shared memory for the dataset could not be had ({error.strerror}).\n"
                "Fix: free some memory or open files, or keep the large arrays in files: "
                "np.load(path, mmap_mode='r')."
            ) from None
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

    if sys.platform != "win32":

        def _map_new_file(self) -> mmap.mmap:
            self._descriptor = anonymous_file()
            # An interrupt can make its holder lose a segment without releasing it.
            self._close_descriptor = weakref.finalize(self, os.close, self._descriptor)
            self._close_descriptor.atexit = False
            try:
                claim_space(self._descriptor, 0, self.size)
                if sys.platform == "darwin":
                    return map_without_flush(self._descriptor, self.size, mmap.ACCESS_WRITE)
                return mmap.mmap(self._descriptor, self.size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
            except BaseException:
                self._close_descriptor()
                raise

    def fill(self, pieces: Sequence[Piece], start: int, *pickles: bytes) -> None:
        """Copy the pieces, and write the pickles one after the other from `start` on."""
        for offset, source, length in pieces:
            ctypes.memmove(self._address + offset, source, length)
        self._mapping.seek(start)
        for pickled in pickles:
            self._mapping.write(pickled)
        with _lock:
            self._pieces = [piece for piece in pieces if piece[2] >= WORTH_BORROWING]
            _filled.add(self)

    def offset_of(self, source: int, length: int) -> int | None:
        """Return where it has a copy that was made of this memory, and still equals it."""
        memcmp = (ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)).memcmp
        for at, low, size in self._pieces:
            offset = at + source - low
            is_inside = low <= source <= low + size - length
            if is_inside and not memcmp(*map(ctypes.c_void_p, (self._address + offset, source, length))):
                return offset
        return None

    def hold(self) -> None:
        with _lock:
            self._holders += 1

    def release(self) -> None:
        with _lock:
            self._holders -= 1
            if self._holders == 0:
                self._pieces = []
                _spares.append(self)
                # One spare takes any job that a smaller one could, so the large ones are the ones to keep.
                _spares.sort(key=lambda spare: spare.size)
                large = [spare for spare in _spares if spare.size > _LARGE]
                for surplus in large[:-1] + [s for s in _spares if s not in large][:-_MOST_SPARES]:
                    _spares.remove(surplus)
                    surplus.close()

    def close(self) -> None:
        self._mapping.close()
        if sys.platform != "win32":
            self._close_descriptor()

    def for_child(self, reduction: Any) -> Call:
        """Return what loads as a `Source` in the child that `reduction`'s package is starting."""
        if sys.platform == "win32":
            return Call(Source, self._name, self.size)
        return Call(Source, reduction.DupFd(self._descriptor), self.size)


class Source:
    """In a child: a segment that is not mapped yet, so that a failure to map it comes where it can be reported."""

    def __init__(self, origin: Any, size: int) -> None:
        self._origin, self._size = origin if sys.platform == "win32" else origin.detach(), size

    def map(self) -> mmap.mmap | memoryview:
        """Map the segment copy-on-write, or read-only if the system will not promise room for a copy."""
        try:
            with contextlib.suppress(OSError):
                return self._map(mmap.ACCESS_COPY)
            return self._map(mmap.ACCESS_READ)
        except OSError as error:
            raise NbSafeError(
                f"The dataset's {self._size / 1e6:,.0f} MB of arrays could not be mapped ({error.strerror}).\n"
                "Fix: lower num_workers, free some memory, or on Windows enlarge the paging file."
            ) from None
        finally:
            if sys.platform != "win32":
                os.close(self._origin)

    def _map(self, access: int) -> mmap.mmap | memoryview:
        if sys.platform == "win32":
            return _open_view(self._origin, self._size, access)
        if sys.platform == "darwin":
            return map_without_flush(self._origin, self._size, access)
        return mmap.mmap(self._origin, self._size, access=access)


if sys.platform == "win32":

    def _open_view(name: str, size: int, access: int) -> memoryview:
        """Map a block that exists. `mmap.mmap` asks Windows to create it, which may first promise its full size."""
        import _winapi

        rights = _winapi.FILE_MAP_COPY if access == mmap.ACCESS_COPY else _winapi.FILE_MAP_READ
        block = _winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, name)
        try:
            address = _winapi.MapViewOfFile(block, rights, 0, 0, size)
        finally:
            _winapi.CloseHandle(block)
        content = (ctypes.c_char * size).from_address(address)
        weakref.finalize(content, ctypes.windll.kernel32.UnmapViewOfFile, ctypes.c_void_p(address)).atexit = False
        view = memoryview(content).cast("B")
        return view if access == mmap.ACCESS_COPY else view.toreadonly()

else:

    def map_without_flush(descriptor: int, size: int, access: int) -> mmap.mmap:
        """Map a file as `mmap.mmap` does, which on macOS would first have the whole disk flushed.

        The file is laid over an anonymous mapping, whose object then reads it, and unmaps it when it is closed.
        """
        mapping = mmap.mmap(-1, size, access=access)
        protection = mmap.PROT_READ if access == mmap.ACCESS_READ else mmap.PROT_READ | mmap.PROT_WRITE
        sharing = mmap.MAP_PRIVATE if access == mmap.ACCESS_COPY else mmap.MAP_SHARED
        system, address = ctypes.CDLL(None, use_errno=True).mmap, memory.address_of(mapping)
        system.restype = ctypes.c_void_p
        system.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
        if system(address, size, protection, sharing | _AT_THIS_ADDRESS, descriptor, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return mapping


def borrow(source: int, length: int, borrowed: list[Segment]) -> tuple[int, int] | None:
    """Find an exact copy of this memory in a segment that some job holds. That is held, and added to `borrowed`.

    Return its number there, counting from 1, and the copy's offset.
    """
    with _lock:
        for segment in _filled:
            if (offset := segment.offset_of(source, length)) is not None:
                if segment not in borrowed:
                    segment.hold()
                    borrowed.append(segment)
                return borrowed.index(segment) + 1, offset
    return None


def acquire(size: int) -> Segment:
    """Return a segment of at least this size that nobody maps; the caller holds it."""
    with _lock:
        fitting = [s for s in _spares if size <= s.size and (size > _LARGE or s.size <= _LARGE)]
        if fitting:
            _spares.remove(segment := fitting[0])
        else:
            if size > _LARGE:
                drop_spares()
            segment = Segment((size + size // 64) // _SMALLEST * _SMALLEST + _SMALLEST)
        segment.hold()
        return segment


def spare_bytes() -> int:
    return sum(spare.size for spare in _spares)


def drop_spares(*, only_unused: bool = False) -> None:
    """Free all spare segments, or those whose datasets are gone."""
    with _lock:
        for spare in list(_spares):
            if not only_unused or spare.owner is None or spare.owner() is None:
                _spares.remove(spare)
                spare.close()


def forget_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _filled.clear()
    drop_spares()


def claim_space(descriptor: int, start: int, end: int) -> None:
    """Take a file's space now, since running out of it in a mapping is a crash. On Windows, mapping it does that."""
    if sys.platform == "win32":
        return
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, start, end - start)
        return
    for offset in range(start, end, _SMALLEST):
        os.pwrite(descriptor, bytes(min(_SMALLEST, end - offset)), offset)


def anonymous_file() -> int:
    """Open a file that has no name. On Linux it takes no room in /dev/shm or on disk."""
    # conda builds Python for a libc so old that `os.memfd_create` is missing, though the machine's libc has it.
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    if create and (descriptor := create(b"nbsafe", _CLOSE_ON_EXEC)) >= 0:
        return int(descriptor)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
