"""Arrays and tensors as views of a shared segment.

Reducers only note which addresses an array covers. Ranges that overlap are copied as one, so views stay
views of each other, also between numpy and torch, and a slice of a large array costs only its own span.
"""

from __future__ import annotations

import contextlib
import ctypes
import pickle
import sys
import warnings
from typing import Any

from nbsafe import receiver
from nbsafe.introspect import class_attribute, instance_dict
from nbsafe.reductions import Call, Reduction, set_attributes
from nbsafe.transport import segments
from nbsafe.transport.segments import Segment

_ALIGNMENT = 64


class Regions:
    """The memory that a payload's arrays cover."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] = []
        self._owners: list[object] = []
        # The tables whose content is among the regions.
        self.tables: list[Any] = []

    def add(self, owner: object, start: int, end: int) -> int:
        self._owners.append(owner)
        self._spans.append((start, end))
        return len(self._spans) - 1

    def add_buffer(self, buffer: pickle.PickleBuffer) -> tuple[int, int]:
        import numpy as np

        flat = np.frombuffer(buffer.raw(), np.uint8)
        return self.add(flat, *byte_span(flat)), flat.nbytes

    def merged(self) -> list[tuple[int, int, list[int]]]:
        """The address and length of each piece of memory that they cover, with the positions of its regions."""
        pieces: list[list[Any]] = []
        for position in sorted(range(len(self._spans)), key=self._spans.__getitem__):
            low, high = self._spans[position]
            if not pieces or low >= pieces[-1][1]:
                pieces.append([low, high, []])
            pieces[-1][1] = max(pieces[-1][1], high)
            pieces[-1][2].append(position)
        return [(low, high - low, positions) for low, high, positions in pieces]

    def lay_out(self, borrowed: list[Segment]) -> tuple[list[tuple[int, int]], list[tuple[int, int, int]], int]:
        """Each region's segment and offset, the (offset, address, length) pieces to copy, and their end.

        Segment 0 is the payload's own. The others are added to `borrowed`, and held.
        """
        places, pieces, end = [(0, 0)] * len(self._spans), [], 0
        for start, length, positions in self.merged():
            if found := segments.borrow(start, length):
                segment, offset = found
                segment.release() if segment in borrowed else borrowed.append(segment)
                number = borrowed.index(segment) + 1
            else:
                number, offset = 0, end + (start - end) % _ALIGNMENT
                pieces.append((offset, start, length))
                end = offset + length
            for position in positions:
                places[position] = number, offset + self._spans[position][0] - start
        return places, pieces, end


def byte_span(array: Any) -> tuple[int, int]:
    """The lowest address of an array's items, and the one after the highest."""
    plain = sys.modules["numpy"].ndarray
    low = high = plain.__array_interface__.__get__(array)["data"][0]
    for length, stride in zip(plain.shape.__get__(array), plain.strides.__get__(array), strict=True):
        if length == 0:
            return low, low
        low, high = low + min(0, (length - 1) * stride), high + max(0, (length - 1) * stride)
    return low, high + plain.itemsize.__get__(array)


def pickles_like_an_array(cls: type) -> bool:
    """False for a subclass with its own idea of pickling, which is then left to it."""
    np = sys.modules["numpy"]
    models = [np.ndarray, *([np.ma.MaskedArray] if "numpy.ma" in sys.modules else [])]
    names = "__reduce_ex__", "__reduce__", "__setstate__"
    return any(all(class_attribute(cls, name) is class_attribute(model, name) for name in names) for model in models)


def reduce_array(array: Any, regions: Regions) -> Reduction | None:
    if array.dtype.hasobject or not array.nbytes:
        return None
    low, high = byte_span(array)
    return reduce_view(array, Call(region, regions.add(array, low, high), high - low), low)


def reduce_view(array: Any, buffer: object, buffer_address: int) -> Reduction:
    offset = array.__array_interface__["data"][0] - buffer_address
    layout = type(array), array.shape, array.dtype, array.strides, array.flags.writeable
    return _view, (buffer, offset, *layout), instance_dict(array) or None, None, None, set_attributes


def reduce_storage(storage: Any, regions: Regions) -> Reduction:
    start, size = storage.data_ptr(), storage.nbytes()
    return storage_of, (Call(region, regions.add(storage, start, start + size), size) if size else None,)


def reduce_typed_storage(storage: Any) -> Reduction:
    return _typed_storage, (storage._untyped_storage, storage.dtype)


def region(position: int, length: int) -> memoryview:
    number, start = receiver.current.places[position]
    return memoryview(receiver.current.memories[number])[start : start + length]


def storage_of(buffer: Any) -> Any:
    import torch

    if buffer is None:
        return torch.UntypedStorage()
    # torch warns of memory that is read-only, which the user has not asked for.
    with warnings.catch_warnings(action="ignore") if memoryview(buffer).readonly else contextlib.nullcontext():
        return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def address_of(buffer: Any) -> int:
    """Where a contiguous buffer starts, even a read-only one."""
    if memoryview(buffer).readonly:
        import numpy as np

        return int(np.frombuffer(buffer, np.uint8).ctypes.data)
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def _view(buffer: Any, offset: int, cls: Any, shape: Any, dtype: Any, strides: Any, writeable: bool) -> Any:
    import numpy as np

    # numpy lets go of a buffer at once and keeps only its owner, which for a mapping is enough.
    array = np.ndarray(shape, dtype, buffer, offset, strides)
    if cls is not np.ndarray:
        array = array.view(cls)
    if not writeable:
        array.flags.writeable = False
    return array


def _typed_storage(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
