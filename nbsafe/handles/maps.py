"""Mapped files: `mmap`, `np.memmap`, and arrays or tensors that view them. They are mapped again, not read.

The transport sends every other array as such a view too, of the memory that it has filled.
"""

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

from nbsafe.base import receiver
from nbsafe.base.introspect import instance_dict, words_of
from nbsafe.base.reductions import Call, Reduction, set_attributes
from nbsafe.graph import memory
from nbsafe.graph.memory import linux_mapping as _linux_mapping
from nbsafe.handles import descriptors
from nbsafe.handles.descriptors import Located
from nbsafe.handles.reopening import Reopener, Reopening, closed, reopen_with, writable

_DESCRIPTION = re.compile(r"access=ACCESS_(\w+), .*offset=(\d+)")
# A mapping never changes its file, and asking the system takes milliseconds.
_sources: weakref.WeakKeyDictionary[mmap.mmap, tuple[str, int | None]] = weakref.WeakKeyDictionary()


@functools.cache
def _descriptor_slot() -> int | None:
    """Find by experiment where an mmap keeps the descriptor of its file, which it shows nowhere."""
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
    """Return the mapped file's path, empty where there is none or it cannot be known, and its inode if known."""
    if mapping not in _sources:
        path, inode = "", None
        if sys.platform == "win32":
            path = _windows_path(memory.address_of(mapping))
        elif (slot := _descriptor_slot()) is not None and (descriptor := _numbers_in(mapping)[slot]) >= 0:
            path, inode = descriptors.path_of(descriptor), os.fstat(descriptor).st_ino
        elif sys.platform == "linux":  # one that was made with trackfd=False, or has no file
            path, inode, _, _ = _linux_mapping(memory.address_of(mapping))
        if inode == 0 or path.startswith(("/dev/zero", "/memfd:")):
            path, inode = "", None
        _sources[mapping] = path.removesuffix(" (deleted)"), inode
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
    """Return what to call a mapping, its file, and its offset there. With no file, its content must be copied."""
    access, offset = _DESCRIPTION.findall(mmap.mmap.__repr__(mapping))[0]
    path, inode = _source(mapping)
    path = path or (os.fspath(known_path) if isinstance(known_path, (str, os.PathLike)) else "")
    if not path:
        return "", None, 0
    what = f"{kind} {descriptors.shown(path)}"
    if access == "COPY":
        return what, None, 0
    if not memoryview(mapping).readonly:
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
    """Plan for an array that views a mapped file. None for any other."""
    base, known_path = memory.mapping_under(array)
    if base is None:
        return None
    if any(base is own for own in (*receiver.current.memories, *(arena.buffer for arena in memory.arenas()))):
        return None
    if base.closed:
        return closed()
    what, located, offset = _locate(base, "array mapped from", known_path)
    if located is None:
        return Reopening(what, None, "Copied once for all workers.") if what else None
    # Where only numpy knows the mapping's file, the mapping cannot speak for itself.
    buffer = base if _source(base)[0] else Call(_map_file, located, offset, len(base))
    start = memory.span_of(array)[0] - memory.address_of(base)
    return Reopening(what, lambda: reduce_view(array, buffer, start), "Mapped again in each worker.")


def reduce_view(array: Any, buffer: object, offset: int) -> Reduction:
    """Reduce an array to a view of what `buffer` loads as. With no buffer, `offset` is an address in the payload."""
    layout = buffer, offset, array.shape, array.dtype, array.strides
    if array.flags.writeable and type(array) is sys.modules["numpy"].ndarray:
        return _view, layout
    attributes = instance_dict(array).copy()
    if "_mmap" in attributes and buffer is not None:
        attributes["_mmap"] = buffer
    made = Call(_view, *layout), type(array), array.flags.writeable
    return _view_as, made, attributes or None, None, None, set_attributes


def _view(buffer: Any, offset: int, shape: Any, dtype: Any, strides: Any) -> Any:
    if buffer is None:
        buffer, offset = receiver.locate(offset)
    # Loading the dtype has imported numpy. It lets go of a buffer at once and keeps its owner, which is enough here.
    return sys.modules["numpy"].ndarray(shape, dtype, buffer, offset, strides)


def _view_as(array: Any, cls: type, is_writeable: bool) -> Any:
    if not is_writeable:
        array.flags.writeable = False
    return array.view(cls)


def buffer_under(storage: Any) -> Call | None:
    """Return what loads as the file under `torch.from_numpy(memmap)`, whose storage does not say where it lies."""
    if sys.platform != "linux" or not memory.may_be_mapped(storage):
        return None
    path, inode, offset, permissions = _linux_mapping(storage.data_ptr())
    if permissions != "r--s" or not os.path.isfile(path) or (located := Located.at(path)).identity[1] != inode:
        return None
    return Call(_map_part, located, offset, storage.nbytes())


def _map_part(located: Located, offset: int, size: int) -> memoryview:
    lead = offset % mmap.ALLOCATIONGRANULARITY
    return memoryview(_map_file(located, offset - lead, size + lead, 0, mmap.ACCESS_COPY))[lead:]


REOPENERS: dict[str, Reopener] = {"mmap.mmap": _plan_mapping, "numpy.ndarray": plan_array}
