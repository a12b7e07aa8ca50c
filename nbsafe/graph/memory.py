"""Where the memory of an array or tensor lies: at which address, in which file, and in which shared block."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

from nbsafe.base.introspect import instance_dict, is_a, is_tensor

_WORTH_ASKING_ABOUT, _LONGEST_CRC = 4 << 20, 1 << 20
_ROW = 4099  # Words in a row of the sums. It is a prime, so that rows of usual sizes which trade places change them.
# Blocks that other processes share, each as a multiprocessing `Arena`, for as long as its key lives.
shared_blocks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
# The blocks of `nbsafe.frozen`, which have a `buffer` and a `size` as an arena does.
frozen_blocks: weakref.WeakSet[Any] = weakref.WeakSet()


def address_of(buffer: Any) -> int:
    """Return where a contiguous buffer or any array starts."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    except (TypeError, ValueError, BufferError):  # It is read-only or has gaps. numpy's way takes four times as long.
        import numpy as np

        return int(np.asarray(buffer if is_a(buffer, np.ndarray) else memoryview(buffer)).ctypes.data)


def span_of(array: Any) -> tuple[int, int, int]:
    """Return the address of an array's first item, its lowest address, and the one after its highest."""
    first = address_of(array)
    if array.flags.forc:
        return first, first, first + array.nbytes
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    low = first + sum(min(0, reach) for reach in reaches)
    return first, low, low + sum(map(abs, reaches)) + array.itemsize


def bytes_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address))


def checksum(content: memoryview) -> int:
    """Return a checksum of bytes. Sums of rows and of columns run at the speed of memory, which a CRC does not."""
    if content.nbytes < _LONGEST_CRC:
        return zlib.crc32(content)
    import numpy as np

    words = np.frombuffer(content, np.uint64, content.nbytes // 8 // _ROW * _ROW).reshape(-1, _ROW)
    return hash((words.sum(axis=0).tobytes(), words.sum(axis=1).tobytes(), zlib.crc32(content[words.nbytes :])))


def mapping_under(array: Any) -> tuple[mmap.mmap | None, Any]:
    """Return the `mmap` whose memory an array views, if any, and the file name that an `np.memmap` has for it."""
    plain, file = sys.modules["numpy"].ndarray, None
    while array is not None and not is_a(array, mmap.mmap):
        file = instance_dict(array).get("filename") or file
        if is_a(array, plain):
            array = plain.base.__get__(array)
        else:
            array = array.obj if type(array) is memoryview else instance_dict(array).get("base")
    return array, file


def linux_mapping(address: int) -> tuple[str, int, int, str]:
    """Return the path, inode, offset in the file and permissions of what is mapped at an address."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, offset, _, inode, *path = line.rstrip(b"\n").split(None, 5)
            low, high = (int(part, 16) for part in span.split(b"-"))
            if low <= address < high:
                return os.fsdecode(b"".join(path)), int(inode), int(offset, 16) + address - low, permissions.decode()
    return "", 0, 0, ""


def may_be_mapped(storage: Any) -> bool:
    """Whether a large storage may view a file. Only Linux can tell where memory that torch does not own came from."""
    if storage.resizable() or storage.nbytes() < _WORTH_ASKING_ABOUT:
        return False
    return sys.platform != "linux" or bool(linux_mapping(storage.data_ptr())[1])


def plain_view(array: Any) -> Any:
    """Return an array as a plain `ndarray`, so that no code of a subclass runs."""
    plain = sys.modules["numpy"].ndarray
    return plain.view(array, plain)


def without_tensor_hooks() -> Any:
    """Return a context in which a look at a tensor runs no code of a subclass."""
    return sys.modules["torch"]._C.DisableTorchFunction()


def is_dense(tensor: Any) -> bool:
    """Whether a tensor is one storage in main memory, with a shape and strides."""
    return bool(tensor.is_cpu and tensor.layout is sys.modules["torch"].strided and not tensor.is_nested)


def has_own_storage(tensor: Any) -> bool:
    """Whether a dense tensor's memory can be read. A subclass that only wraps other tensors has none."""
    return is_dense(tensor) and bool(tensor.data_ptr())


def shared_tensors(objects: Iterable[object]) -> list[Any]:
    """Return the tensors among these that lie in shared memory, as a large batch from workers does."""
    return [
        tensor for tensor in filter(is_tensor, objects) if is_dense(tensor) and tensor.untyped_storage().is_shared()
    ]


def arenas() -> list[Any]:
    """Return the open blocks that this process shares: those of `Array`, `SharedMemory` and `nbsafe.frozen`."""
    found = [*shared_blocks.values(), *frozen_blocks]
    if heap := sys.modules.get("multiprocessing.heap"):
        found += heap.BufferWrapper._heap._arenas
    return [arena for arena in found if not arena.buffer.closed]


def start_of(arena: Any) -> int:
    return getattr(arena, "address", 0) or address_of(arena.buffer)


def is_in_an_arena(address: int) -> bool:
    return any(0 <= address - start_of(arena) < arena.size for arena in arenas())
