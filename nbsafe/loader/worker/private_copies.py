"""In a trial's worker: copies of what the dataset shares with the notebook, so that a tool's run changes none of it.

It is all or nothing. A dataset may keep its data in one shared object, and note in another which rows are filled.
"""

from __future__ import annotations

import ctypes
import pickle
import sys
from typing import Any

import torch

from nbsafe.base import receiver
from nbsafe.graph import kinds, memory
from nbsafe.transport import shared_values
from nbsafe.transport.reach import reach_of

_LARGEST_VALUE = 1 << 20
_READING = frozenset({"__getitem__", "__len__", "__contains__", "__getattribute__", "get", "keys", "values", "items"})


def _is_managed(obj: object) -> bool:
    """Whether it is a `Manager`'s list, dict, value or namespace."""
    names = ("ListProxy", "DictProxy", "ValueProxy", "NamespaceProxy")
    return kinds.is_from(type(obj), *(f"multiprocessing.managers.{name}" for name in names))


def _is_a_small_value(obj: Any) -> bool:
    """Whether it is a `Value` or a short `Array`, whose lock wraps memory that can be exchanged."""
    return (
        kinds.is_from(type(obj), "multiprocessing.sharedctypes.SynchronizedBase")
        and ctypes.sizeof(obj.get_obj()) < _LARGEST_VALUE
    )


def is_shared(obj: object) -> bool:
    """Whether other processes see a change to it. Tensors that torch shares do not count."""
    return _is_managed(obj) or shared_values.is_writable_memory(obj)


def are_possible(objects: list[Any]) -> bool:
    """Whether all of these can be copied. Bare shared memory cannot, since views hold its address."""
    return all(map(_is_a_small_value, filter(shared_values.is_writable_memory, objects)))


def are_wanted(objects: list[Any]) -> bool:
    return are_possible(objects) and (any(map(is_shared, objects)) or bool(memory.shared_tensors(objects)))


def make(roots: dict[str, object]) -> None:
    objects = [node.obj for node in reach_of(roots, exhaustive=True).nodes]
    for value in filter(_is_a_small_value, objects):
        value._obj = type(value._obj).from_buffer_copy(value._obj)
    copies: dict[int, Any] = {}
    for tensor in memory.shared_tensors(objects):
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
            if method in _READING or not _is_managed(proxy):
                return stock(proxy, method, args, kwds or {})
            copies[key] = stock(proxy, "#GETVALUE")
        # A manager takes and gives copies, and lists in place of a dict's views.
        result = copies[key] if method == "#GETVALUE" else getattr(copies[key], method)(*_as_sent(args), **kwds or {})
        return _as_sent(list(result) if method in ("keys", "values", "items") else result)

    receiver.current.patches.set(cls, "_callmethod", call)


def _as_sent(value: Any) -> Any:
    """Copy a value as a manager does, so that a proxy inside it stays a proxy."""
    return pickle.loads(pickle.dumps(value))
