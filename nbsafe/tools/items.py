"""Pickle one item at a time, for `nbsafe.frozen` and `nbsafe.cache`."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.graph import memory
from nbsafe.transport import instances


class ItemPickler(pickle.Pickler):
    """Appends pickles to `output`, each of which loads by itself."""

    def __init__(
        self, reduce_definition: Callable[[Any], Any], is_in_band: Callable[[Any], bool] | None = None
    ) -> None:
        """`reduce_definition` is given each of the user's functions and classes, which another process may lack."""
        self.output, self._reduce_definition = io.BytesIO(), reduce_definition
        super().__init__(self.output, 5, buffer_callback=is_in_band)

    def add(self, item: object) -> int:
        """Pickle an item, and return where it ends."""
        self.dump(item)
        self.clear_memo()
        return self.output.tell()

    def reducer_override(self, obj: Any) -> Any:
        if introspect.is_definition(obj):
            is_users = origins.is_users_code(obj) or "<" in introspect.qualified_name(obj)
            return self._reduce_definition(obj) if is_users else NotImplemented
        if (torch := sys.modules.get("torch")) and type(obj) is torch.Tensor and memory.is_dense(obj):
            return _reduce_tensor(obj)
        return NotImplemented if instances.is_ordinary(type(obj)) else self._reduce_unusual(obj)

    def _reduce_unusual(self, obj: Any) -> Any:
        return instances.reduce(obj, 5) if origins.is_users_code(type(obj)) else NotImplemented


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own way is slow, and would store all of a large tensor for each of its rows."""
    if not vars(tensor):
        try:
            return _as_tensor, (tensor.numpy(),)
        except (TypeError, RuntimeError):  # numpy lacks its type, or it needs a gradient.
            pass
    return tensor.detach().clone().requires_grad_(tensor.requires_grad).__reduce_ex__(5)


def _as_tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)
