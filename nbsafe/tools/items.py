"""Pickle one item at a time, for `nbsafe.frozen` and `nbsafe.cache`."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.graph import memory
from nbsafe.transport import instances

Way = Callable[[Any], Any]
_PROTOCOL_AND_FRAME, _FRAME_STARTS_AT = pickle.PROTO + bytes([5]) + pickle.FRAME, 11


class _Unframed(io.BytesIO):
    """Takes pickles less the length of their first frame, which is a fifth of a small record."""

    is_at_a_start = False

    def write(self, data: Any) -> int:
        if self.is_at_a_start and data.startswith(_PROTOCOL_AND_FRAME):
            data = data[:2] + data[_FRAME_STARTS_AT:]
        self.is_at_a_start = False
        return super().write(data)


class ItemPickler(pickle.Pickler):
    """Appends pickles to `output`, each of which loads by itself."""

    def __init__(
        self, reduce_definition: Callable[[Any], Any], is_in_band: Callable[[Any], bool] | None = None
    ) -> None:
        """`reduce_definition` is given each of the user's functions and classes, which another process may lack."""
        self.output, self._reduce_definition = _Unframed(), reduce_definition
        super().__init__(self.output, 5, buffer_callback=is_in_band)
        # By the id of a definition, or for instances by one more than that of their class. Both are kept alive.
        self._ways: dict[int, Way] = {}
        self._known: list[object] = []

    def add(self, item: object) -> int:
        """Pickle an item, and return where it ends."""
        self.output.is_at_a_start = True
        self.dump(item)
        self.clear_memo()
        return self.output.tell()

    def reducer_override(self, obj: Any) -> Any:
        # The same few classes and functions come up in every item.
        if (way := self._ways.get(id(obj)) or self._ways.get(id(type(obj)) + 1)) is None:
            is_definition = introspect.is_definition(obj)
            way = self._way_for_a_definition(obj) if is_definition else _way_for_instances(type(obj))
            self._ways[id(obj) if is_definition else id(type(obj)) + 1] = way
            self._known.append(obj if is_definition else type(obj))
        return way(obj)

    def _way_for_a_definition(self, definition: Any) -> Way:
        is_users = origins.is_users_code(definition) or "<" in introspect.qualified_name(definition)
        return self._reduce_definition if is_users else _as_pickle_would


def _way_for_instances(cls: type) -> Way:
    if cls is getattr(sys.modules.get("torch"), "Tensor", None):
        return _reduce_tensor
    if cls is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _reduce_array
    is_unusual = origins.is_users_code(cls) and not instances.is_ordinary(cls)
    return functools.partial(instances.reduce, protocol=5) if is_unusual else _as_pickle_would


def _as_pickle_would(obj: object) -> Any:
    return NotImplemented


def _reduce_array(array: Any) -> Any:
    """Store an array of numbers with its type as a short string. numpy's own way is twice as slow, and longer."""
    if array.dtype.kind not in "biufc":
        return NotImplemented
    return type(array), (array.shape, array.dtype.str, bytearray(array.tobytes()))


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own way is slow, and would store all of a large tensor for each of its rows."""
    if not memory.is_dense(tensor):
        return NotImplemented
    # numpy has no bfloat16, and an error for each row would be slow.
    if not vars(tensor) and str(tensor.dtype) != "torch.bfloat16":
        try:
            return _as_tensor, (tensor.numpy(),)
        except (TypeError, RuntimeError):  # numpy lacks its type, or it needs a gradient.
            pass
    return tensor.detach().clone().requires_grad_(tensor.requires_grad).__reduce_ex__(5)


def _as_tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)
