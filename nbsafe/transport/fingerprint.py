"""Checksums of live objects, to tell later whether the notebook has changed them."""

from __future__ import annotations

import ctypes
import marshal
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

from nbsafe import handles, introspect, origins
from nbsafe.graph import edges, kinds, walk
from nbsafe.graph.walk import Node, Reach
from nbsafe.handles import maps
from nbsafe.introspect import is_a, is_scalar
from nbsafe.origins import notebook
from nbsafe.transport import arrays, obstacles
from nbsafe.transport.reach import reach_of

# Up to these sizes every byte and every item counts. Beyond them a sample does, since this runs at every epoch.
_EXACT_UP_TO, _SUMMED_UP_TO, _LONGEST_EXACT, _SAMPLE = 1 << 22, 1 << 26, 20_000, 256
_ROW = 4099  # a prime, so that rows of usual sizes which trade places change the column sums


def stamp(value: object) -> int:
    """One number for a value and what it holds. Code counts by identity; its globals have stamps of their own."""
    reach = reach_of({"": value}, follow_code=False)
    return hash((_summary(value), *(mark for node in reach.nodes for _, mark in _marks(node))))


def marks_of(value: object) -> set[object]:
    """An edit of the value adds to these. A library that fills a cache as the value is read may only take some away."""
    return {_summary(value), *fingerprints(reach_of({"": value}, follow_code=False)).items()}


def fingerprints(reach: Reach) -> dict[str, int]:
    """A checksum for each path that workers use."""
    found = {f"global {name}": _summary(notebook.namespace.get(name)) for name in reach.live_globals}
    for node in reach.nodes:
        if not node.is_dormant and not _is_library_business(node):
            path = node.path
            for ending, mark in _marks(node):
                found[path + ending] = hash((found.get(path + ending), mark))
        if is_a(node.obj, types.ModuleType) and origins.is_own_module(name := node.obj.__name__):
            for word in reach.live_words & vars(node.obj).keys():
                found.setdefault(f"global {name}.{word}", _summary(vars(node.obj)[word]))
    for function in reach.live_functions:
        if not origins.is_notebook_code(function):
            for word in set(introspect.code_names(function.__code__).global_reads) & function.__globals__.keys():
                found.setdefault(f"global {function.__module__}.{word}", _summary(function.__globals__[word]))
    return found


def _is_library_business(node: Node) -> bool:
    """Libraries fill private caches as the notebook merely reads their objects."""
    links = [(link, link.parent.obj) for link in node.lineage() if link.step == "attribute" and link.parent]
    return any(kinds.is_private_cache(owner, link.label) or kinds.is_a_value(owner) for link, owner in links)


def _summary(value: object) -> int:
    """A scalar by its value, a function by its code, and anything else by its type: its own node has the rest."""
    if is_scalar(value):
        return hash((id(type(value)), value if introspect.is_exactly(value, str, bytes) else repr(value)))
    if type(value) is types.FunctionType:
        return hash(introspect.code_signature(value.__code__))
    if type(value) is types.BuiltinFunctionType:
        return hash(value.__qualname__)
    return hash(repr(value) if kinds.is_a_value(value) else introspect.qualified_name(value))


def _marks(node: Node) -> Iterator[tuple[str, int]]:
    obj = node.obj
    if is_a(obj, type):
        members = introspect.class_dict(obj).items() if origins.is_users_code(obj) else ()
        yield from (
            (f".{name}", _summary(member)) for name, member in members if not name.startswith("__") or callable(member)
        )
        return
    if is_a(obj, types.ModuleType) or kinds.belongs_to_multiprocessing(type(obj)) or kinds.is_a_value(obj):
        return
    if (checksum := _memory_checksum(obj)) is not None:
        yield "", checksum
        return
    is_immutable = introspect.package_name(obj) == "pyarrow"
    if is_immutable or (handles.reopener_for(type(obj)) and not edges.contents(obj, 1)[1]):
        yield "", id(obj)
        return
    if type(obj) is types.FunctionType:
        yield "", hash(tuple(_summary(value) for _, value in introspect.closure(obj)))
    held, size = edges.contents(obj, None)
    if size > _LONGEST_EXACT:
        sample = [item for _, _, item in edges.contents(obj, _SAMPLE)[0]]
        yield (
            "",
            hash(
                (
                    size,
                    _order_checksum(obj),
                    *(_value_checksum(item) if edges.is_flat(item) else id(item) for item in sample),
                )
            ),
        )
    elif size:
        yield "", _contents_checksum(obj, held)
    for step, label, value in edges.attributes(obj):
        if not kinds.is_private_cache(obj, label):
            yield walk.step_text(step, label), _value_checksum(value)


def _order_checksum(container: Any) -> int:
    """Of the addresses in a list, which shows any item that was replaced or moved."""
    if not is_a(container, list):
        return 0
    return hash(tuple(map(id, list.__iter__(container))))


def _value_checksum(value: object) -> int:
    return hash(tuple(map(_summary, value))) if type(value) is tuple and edges.is_flat(value) else _summary(value)


def _contents_checksum(container: Any, held: Any) -> int:
    if introspect.is_exactly(container, list, tuple, dict, set, frozenset):
        first = next(iter(container.values() if type(container) is dict else container))
        fields = first.values() if type(first) is dict else first if type(first) is list else [first]
        if all(map(edges.is_flat, fields)):
            try:
                # Version 2 writes no references, so equal data gives equal bytes.
                return zlib.crc32(marshal.dumps(container, 2))
            except ValueError:
                pass
    # The walk samples long containers, so there an item's identity has to speak for it.
    items = [item for _, _, item in held]
    return hash(tuple(_value_checksum(item) if len(items) < 96 or edges.is_flat(item) else id(item) for item in items))


def _memory_checksum(obj: object) -> int | None:
    """For an array or tensor. Memory that is shared or mapped from a file is never stale, and is not read."""
    np, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if type(obj) is bytearray:
        return zlib.crc32(obj)
    if np is not None and is_a(obj, np.ndarray):
        array = np.ndarray.view(obj, np.ndarray)
        if array.dtype.hasobject:
            return None
        if kinds.views_a_mapping(obj):
            return id(obj)
        low, high = arrays.byte_span(array)
        layout: object = array.shape, array.strides, array.dtype.str
    elif torch is not None and is_a(obj, torch.Tensor):
        with torch._C.DisableTorchFunction():
            tensor: Any = obj
            if obstacles.on_a_device(obj) or tensor.is_meta or tensor.layout != torch.strided or tensor.is_nested:
                return id(obj)
            storage = tensor.untyped_storage()
            layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype
            low = storage.data_ptr()
            high = low if storage.is_shared() or maps.may_be_mapped(storage) else low + storage.nbytes()
    else:
        return None
    return hash((layout, _bytes_checksum(low, high - low)))


def _bytes_checksum(address: int, size: int) -> int:
    if not size:
        return 0
    memory = memoryview((ctypes.c_char * size).from_address(address))
    if size <= _EXACT_UP_TO:
        return zlib.crc32(memory)
    import numpy as np

    if size > _SUMMED_UP_TO:
        return zlib.crc32(np.frombuffer(memory, np.uint64, size // 8)[:: size // 8 // 16_384 | 1].tobytes())
    # Sums run at the speed of memory, several times that of a CRC.
    words = np.frombuffer(memory, np.uint64, size // 8 // _ROW * _ROW)
    return zlib.crc32(words.reshape(-1, _ROW).sum(axis=0).tobytes(), zlib.crc32(memory[words.nbytes :]))
