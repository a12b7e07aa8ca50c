"""Arrays and tensors as views of a shared segment.

Reducers only note which addresses an array covers, and write the kernel's address into the pickle. Ranges that
overlap are then copied as one, and the receiver is told where each piece went. So views stay views of each other, also
between numpy and torch, and a slice of a large array costs only its own span.

A dataset may hold a hundred thousand of them, so the common cases take as few calls as they can.
"""

from __future__ import annotations

import functools
import pickle
import sys
from typing import Any

from nbsafe.base import receiver
from nbsafe.base.introspect import class_attribute
from nbsafe.base.reductions import Call, Reduction
from nbsafe.graph import memory
from nbsafe.handles import maps
from nbsafe.transport import segments, shared_values

_ALIGNMENT = 64
# Neighbours with no more than this between them are copied as one. It is less than a page, and so can be read.
_WIDEST_GAP = 512
_SMALLEST_KEPT_APART, _SMALL_TENSOR = 4096, 1 << 20


class Regions:
    """The memory that a payload's arrays cover."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int]] = []
        # The pickle's memo keeps arrays and tensors alive, but not these.
        self._owners: list[object] = []
        # For each storage, the first tensor on it.
        self._tensors: dict[object, Any] = {}
        self._arenas = memory.arenas()
        # The tables whose content is among the regions, and where pickle's out-of-band buffers lie.
        self.tables: list[Any] = []
        self.buffers: list[tuple[int, int]] = []

    def add_buffer(self, buffer: Any) -> tuple[int, int]:
        """Have a contiguous buffer copied, and return the arguments with which `region` finds it."""
        self._owners.append(buffer)
        start = memory.address_of(buffer)
        self._spans.append((start, start + len(buffer)))
        return start, len(buffer)

    def offer(self, buffer: pickle.PickleBuffer) -> bool:
        """Take memory that an object offers to pickle, as Arrow's columns do. True leaves it in the stream."""
        if len(buffer.raw()) < _SMALLEST_KEPT_APART:
            return True
        self.buffers.append(self.add_buffer(buffer.raw()))
        return False

    def reduce_array(self, array: Any) -> Reduction:
        first, low, high = memory.span_of(array)
        if self._arenas and (shared := shared_values.buffer_at(low, high, self._arenas)):
            return maps.reduce_view(array, shared, first - low)
        self._spans.append((low, high))
        return maps.reduce_view(array, None, first)

    def reduce_storage(self, storage: Any) -> Reduction:
        start, size = storage.data_ptr(), storage.nbytes()
        if not size:
            return type(storage), ()
        buffer = shared_values.buffer_at(start, start + size, self._arenas) or maps.buffer_under(storage)
        if buffer is None:
            self._spans.append((start, start + size))
        return _storage_of, (buffer or Call(region, start, size),)

    def reduce_tensor(self, tensor: Any) -> Reduction | None:
        """Reduce a plain tensor that fills a small storage or shares an earlier one's. torch's own way is slow."""
        if type(tensor) is not sys.modules["torch"].Tensor or not memory.is_dense(tensor) or "numpy" not in sys.modules:
            return None
        if tensor.requires_grad or tensor.is_quantized or tensor.__dict__ or tensor.is_conj() or tensor.is_neg():
            return None
        storage = tensor.untyped_storage()
        first = self._tensors.setdefault(storage, tensor)
        if first is not tensor and first.dtype is tensor.dtype:
            return _tensor_beside, (first, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        start, size = storage.data_ptr(), storage.nbytes()
        if not (start and size == tensor.nbytes < _SMALL_TENSOR and tensor.is_contiguous()) or storage.is_shared():
            return None
        if self._arenas and shared_values.buffer_at(start, start + size, self._arenas):
            return None
        self._spans.append((start, start + size))
        return _tensor_at, (start, tensor.dtype, *tensor.shape)

    def lay_out(self, borrowed: list[segments.Segment]) -> tuple[receiver.Places, list[segments.Piece], int]:
        """Return where each piece of memory goes, the pieces to copy into the payload's own segment, and their end.

        That is segment 0. The others are added to `borrowed`, and held.
        """
        starts: list[int] = []
        ends: list[int] = []
        for start, end in sorted(self._spans):
            if not ends or start > ends[-1] + _WIDEST_GAP:
                starts.append(start)
                ends.append(end)
            elif end > ends[-1]:
                ends[-1] = end
        shifts, pieces, used = [], [], 0
        for start, end in zip(starts, ends, strict=True):
            if end - start >= segments.WORTH_BORROWING and (found := segments.borrow(start, end - start, borrowed)):
                number, offset = found
            else:
                number, offset = 0, used + (start - used) % _ALIGNMENT
                pieces.append((offset, start, end - start))
                used = offset + end - start
            shifts.append((number, offset - start))
        return (starts, shifts), pieces, used


def pickles_like_an_array(cls: type) -> bool:
    """Whether a subclass has left numpy's pickling as it is. If not, it is left to pickle itself."""
    models = [sys.modules["numpy"].ndarray, getattr(sys.modules.get("numpy.ma"), "MaskedArray", object)]
    names = "__reduce_ex__", "__reduce__", "__setstate__"
    return any(all(class_attribute(cls, name) is class_attribute(model, name) for name in names) for model in models)


def region(address: int, length: int) -> memoryview:
    """Return a child's copy of what lay at this address in the sender."""
    mapping, offset = receiver.locate(address)
    return memoryview(mapping)[offset : offset + length]


def _tensor_at(address: int, dtype: Any, *shape: int) -> Any:
    """Make a tensor by way of numpy, which is the quickest. Loading the dtype has imported both."""
    mapping, offset = receiver.locate(address)
    tensor = sys.modules["torch"].from_numpy(sys.modules["numpy"].ndarray(shape, _in_numpy(dtype), mapping, offset))
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


@functools.cache
def _in_numpy(dtype: Any) -> Any:
    """Return numpy's type of the same name, or else an integer of the same size."""
    np = sys.modules["numpy"]
    return np.dtype(np.sctypeDict.get(str(dtype).removeprefix("torch."), f"i{dtype.itemsize}"))


def _tensor_beside(other: Any, shape: Any, strides: Any, start: int) -> Any:
    return other.detach().as_strided_(shape, strides, start)


def _storage_of(buffer: Any) -> Any:
    import torch

    return torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()


def reduce_typed_storage(storage: Any) -> Reduction:
    options = {"wrap_storage": storage._untyped_storage, "dtype": storage.dtype, "_internal": True}
    return functools.partial(sys.modules["torch"].TypedStorage, **options), ()
