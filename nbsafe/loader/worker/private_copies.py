"""In a trial's worker: copies of what the dataset shares with the notebook, so that a tool's run changes none of it.

It is all or nothing. A dataset may keep its data in one shared object, and note in another which rows are filled.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch

from nbsafe.base import receiver
from nbsafe.graph import kinds, memory
from nbsafe.transport import shared_values
from nbsafe.transport.reach import reach_of

_READING = frozenset({"__getitem__", "__len__", "__contains__", "__getattribute__", "get", "keys", "values", "items"})


def is_managed(obj: object) -> bool:
    """Whether it is a `Manager`'s list, dict, value or namespace."""
    names = ("ListProxy", "DictProxy", "ValueProxy", "NamespaceProxy")
    return kinds.is_from(type(obj), *(f"multiprocessing.managers.{name}" for name in names))


def are_wanted(objects: Iterable[Any]) -> bool:
    """Whether some of these are shared, and all of those can be copied. The memory of an `Array` cannot."""
    objects = list(objects)
    is_any_shared = any(map(is_managed, objects)) or memory.shared_tensors(objects)
    return bool(is_any_shared) and not any(map(shared_values.is_writable_memory, objects))


def make(roots: dict[str, object]) -> None:
    copies: dict[int, Any] = {}
    for tensor in memory.shared_tensors(node.obj for node in reach_of(roots, exhaustive=True).nodes):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in copies:
            copies[storage.data_ptr()] = storage, storage.clone()
        with torch.no_grad():
            tensor.set_(copies[storage.data_ptr()][1], tensor.storage_offset(), tensor.shape, tensor.stride())
    if managers := sys.modules.get("multiprocessing.managers"):
        _copy_on_write(managers.BaseProxy)


def _copy_on_write(cls: Any) -> None:
    """Make each proxy work on a copy of its object, from its first call that may change it."""
    stock, copies = cls._callmethod, dict[object, Any]()

    def call(proxy: Any, method: str, args: tuple[Any, ...] = (), kwds: dict[str, Any] | None = None) -> Any:
        key = proxy._token.address, proxy._token.id
        if key not in copies:
            if method in _READING or not is_managed(proxy):
                return stock(proxy, method, args, kwds or {})
            copies[key] = stock(proxy, "#GETVALUE")
        return copies[key] if method == "#GETVALUE" else getattr(copies[key], method)(*args, **kwds or {})

    receiver.current.patches.set(cls, "_callmethod", call)
