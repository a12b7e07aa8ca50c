"""Mapped files: `mmap`, `np.memmap`, and arrays or tensors that view them. They are mapped again, not read."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import re
import sys
import tempfile
import weakref
from typing import Any

from nbsafe import receiver
from nbsafe.handles import descriptors
from nbsafe.handles.descriptors import Located
from nbsafe.handles.reopening import Reopener, Reopening, closed, reopen_with, writable
from nbsafe.introspect import instance_dict, is_a, words_of
from nbsafe.reductions import Call, Reduction
from nbsafe.transport import arrays, shared_blocks

_DESCRIPTION = re.compile(r"access=ACCESS_(\w+), .*offset=(\d+)")
# A mapping never changes its file, and asking the system takes milliseconds.
_sources: weakref.WeakKeyDictionary[mmap.mmap, tuple[str, int | None]] = weakref.WeakKeyDictionary()


def _linux_mapping(address: int) -> tuple[str, int, int, str]:
    """The path, inode, offset in the file and permissions of what is mapped at an address."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, offset, _, inode, *path = line.rstrip(b"\n").split(None, 5)
            low, high = (int(part, 16) for part in span.split(b"-"))
            if low <= address < high:
                return os.fsdecode(b"".join(path)), int(inode), int(offset, 16) + address - low, permissions.decode()
    return "", 0, 0, ""


@functools.cache
def _descriptor_slot() -> int | None:
    """On POSIX an mmap keeps a descriptor of its file, and shows it nowhere. An experiment finds its place."""
    with tempfile.TemporaryFile() as file:
        file.truncate(mmap.PAGESIZE)
        status = os.fstat(file.fileno())
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_DEFAULT) as mapping:
            twins = {d for d, other in descriptors.open_descriptors() if os.path.samestat(status, other)}
            numbers = _numbers_in(mapping)
        first = object.__basicsize__ // ctypes.sizeof(ctypes.c_int)
        return next((at for at in range(first, len(numbers)) if numbers[at] in twins - {file.fileno()}), None)


def _numbers_in(mapping: mmap.mmap) -> list[int]:
    return list(memoryview(bytes(words_of(mapping))).cast("i"))


def _source(mapping: mmap.mmap) -> tuple[str, int | None]:
    """The mapped file's path, empty where there is none or it cannot be known, and its inode if known."""
    if mapping not in _sources:
        path, inode = "", None
        if sys.platform == "win32":
            path = _windows_path(arrays.address_of(mapping))
        elif (slot := _descriptor_slot()) is not None and (descriptor := _numbers_in(mapping)[slot]) >= 0:
            path, inode = descriptors.path_of(descriptor), os.fstat(descriptor).st_ino
        elif sys.platform == "linux":  # one that was made with trackfd=False, or has no file
            path, inode, _, _ = _linux_mapping(arrays.address_of(mapping))
        _sources[mapping] = (
            ("", None)
            if inode == 0 or path.startswith(("/dev/zero", "/memfd:"))
            else (path.removesuffix(" (deleted)"), inode)
        )
    return _sources[mapping]


def _windows_path(address: int) -> str:
    kernel32, name = vars(ctypes)["windll"].kernel32, ctypes.create_unicode_buffer(32768)
    if not kernel32.K32GetMappedFileNameW(ctypes.c_void_p(-1), ctypes.c_void_p(address), name, len(name)):
        return ""
    mapped = name.value
    for drive in "CDEFGHIJKLMNOPQRSTUVWXYZAB":
        if kernel32.QueryDosDeviceW(f"{drive}:", name, len(name)) and mapped.startswith(name.value + "\\"):
            return f"{drive}:{mapped.removeprefix(name.value)}"
    return mapped.removeprefix("\\??\\") if mapped.startswith("\\??\\") else "\\\\?\\GLOBALROOT" + mapped


def _locate(mapping: mmap.mmap, kind: str, known_path: object = None) -> tuple[str, Located | None, int]:
    """What to call a mapping, its file, and its offset there. No file means that its content must be copied."""
    access, offset = _DESCRIPTION.findall(mmap.mmap.__repr__(mapping))[0]
    path, inode = _source(mapping)
    path = path or (os.fspath(known_path) if isinstance(known_path, (str, os.PathLike)) else "")
    if not path:
        return "", None, 0
    what = f"{kind} {descriptors.shown(path)}"
    with memoryview(mapping) as view:
        is_read_only = view.readonly
    if access == "COPY":
        return what, None, 0
    if not is_read_only:
        raise writable(what, 'mode="r" (np.memmap), mmap_mode="r" (np.load) or access=mmap.ACCESS_READ')
    with contextlib.suppress(OSError):
        located = Located.at(path)
        if inode in (None, located.identity[1]):
            return what, located, int(offset)
    raise descriptors.gone(what)


def _plan_mapping(mapping: mmap.mmap) -> Reopening:
    if mapping.closed:
        return closed()
    what, located, offset = _locate(mapping, "mapped file")
    if located is None:
        return Reopening(what, lambda: (_copy_into_mapping, (mapping[:], mapping.tell())), "Copied to each worker.")
    return reopen_with(what, _map_file, located, offset, len(mapping), mapping.tell())


def _map_file(
    located: Located, offset: int, length: int, position: int = 0, access: int = mmap.ACCESS_READ
) -> mmap.mmap:
    with open(located.verified(), "rb") as file:
        mapping = mmap.mmap(file.fileno(), length, access=access, offset=offset)
    mapping.seek(position)
    return mapping


def _copy_into_mapping(content: bytes, position: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, len(content) or 1)
    mapping.write(content)
    mapping.seek(position)
    return mapping


def plan_array(array: Any) -> Reopening | None:
    """For an array that views a mapped file; None for any other."""
    plain, base, known_path = sys.modules["numpy"].ndarray, array, None
    while not is_a(base, mmap.mmap):
        known_path = instance_dict(base).get("filename") or known_path
        if is_a(base, plain):
            base = plain.base.__get__(base)
        else:
            base = base.obj if type(base) is memoryview else instance_dict(base).get("base")
        if base is None:
            return None
    if any(base is memory for memory in receiver.current.memories) or shared_blocks.is_a_block(base):
        return None
    if base.closed:
        return closed()
    what, located, offset = _locate(base, "array mapped from", known_path)
    if located is None:
        return Reopening(what, None, "Copied once for all workers.") if what else None
    # Where only numpy knows the mapping's file, the mapping cannot speak for itself.
    buffer = base if _source(base)[0] else Call(_map_file, located, offset, len(base))
    return Reopening(
        what, lambda: _reduce_mapped(array, buffer, arrays.address_of(base)), "Mapped again in each worker."
    )


def _reduce_mapped(array: Any, buffer: object, address: int) -> Reduction:
    function, args, attributes, *rest = arrays.reduce_view(array, buffer, address)
    return function, args, attributes and attributes | ({"_mmap": buffer} if "_mmap" in attributes else {}), *rest


def may_be_mapped(storage: Any) -> bool:
    """For a large storage whose memory torch does not own. Only Linux can tell where that came from."""
    if storage.resizable() or storage.nbytes() < 1 << 22:
        return False
    return sys.platform != "linux" or bool(_linux_mapping(storage.data_ptr())[1])


def reduce_mapped_storage(storage: Any) -> Reduction | None:
    """For `torch.from_numpy(memmap)`, whose storage does not say where its memory came from."""
    if sys.platform != "linux" or storage.resizable() or storage.nbytes() < 1 << 24:
        return None
    path, inode, offset, permissions = _linux_mapping(storage.data_ptr())
    if permissions != "r--s" or not os.path.isfile(path) or (located := Located.at(path)).identity[1] != inode:
        return None
    return _map_storage, (located, offset, storage.nbytes())


def _map_storage(located: Located, offset: int, size: int) -> Any:
    lead = offset % mmap.ALLOCATIONGRANULARITY
    return arrays.storage_of(memoryview(_map_file(located, offset - lead, size + lead, 0, mmap.ACCESS_COPY))[lead:])


REOPENERS: dict[tuple[str, str], Reopener] = {("mmap", "mmap"): _plan_mapping, ("numpy", "ndarray"): plan_array}
