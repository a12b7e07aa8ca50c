"""Checksums of live objects, to tell later whether the notebook has changed them.

Each object that a walk reached gets marks for what it holds directly. Up to the sizes below every byte and every
item counts. Beyond them a sample does, since this runs at every epoch.
"""

from __future__ import annotations

import contextlib
import marshal
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import is_a, is_array, is_tensor
from nbsafe.base.origins import notebook
from nbsafe.graph import edges, kinds, memory, walk
from nbsafe.graph.walk import Node, Reach


class _Limits(NamedTuple):
    """How closely to look."""

    exact_bytes: int
    words_sampled: int
    exact_items: int
    # In a list of up to so many items, any that is replaced or moved changes the mark.
    in_order: int


_USUAL, _BRIEF = _Limits(64 << 20, 16_384, 20_000, 100_000), _Limits(1 << 16, 512, 1000, 0)
_ITEMS_SAMPLED = 256
# This version of marshal writes no references, so equal data gives equal bytes.
_WITHOUT_REFERENCES = 2


def of_value(value: object, reach: Reach) -> int:
    """Return one number for a value and for what a walk from it reached."""
    return hash(
        (
            summary(value),
            *(mark for node in reach.nodes for _, mark in _marks(node, _USUAL._replace(in_order=sys.maxsize))),
        )
    )


def by_path(reach: Reach, *, is_brief: bool = False) -> dict[str, int]:
    """Return a checksum for each path that workers use. A brief look reads only a sample of any array or list."""
    found = {f"global {name}": summary(notebook.namespace.get(name)) for name in reach.live_globals}
    for node in reach.nodes:
        if not node.is_dormant and not any(map(_is_library_business, node.lineage())):
            path = node.path
            for ending, mark in _marks(node, _BRIEF if is_brief else _USUAL):
                found[path + ending] = hash((found.get(path + ending), mark))
    for label, value in reach.module_globals.items():
        found.setdefault(f"global {label}", summary(value))
    return found


def summary(value: Any) -> int:
    """Mark a flat value by itself, a function by its code, and the rest by its type: its own node has the details."""
    if introspect.is_scalar(value):
        return hash((id(type(value)), value if introspect.is_exactly(value, str, bytes) else repr(value)))
    if edges.is_flat(value):
        return hash(tuple(map(summary, value)))
    if type(value) is types.FunctionType:
        return hash(introspect.code_signature(value.__code__))
    if type(value) is types.BuiltinFunctionType:
        return hash(value.__qualname__)
    return hash(repr(value) if kinds.is_a_value(value) else introspect.qualified_name(value))


def _is_library_business(link: Node) -> bool:
    if link.step != "attribute" or link.parent is None:
        return link.step == "result"
    return kinds.is_private_cache(link.parent.obj, link.label) or kinds.is_a_value(link.parent.obj)


def _marks(node: Node, limits: _Limits) -> Iterator[tuple[str, int]]:
    """Yield the marks of one object, each with what to add to its path."""
    obj = node.obj
    if is_a(obj, types.ModuleType) or kinds.belongs_to_multiprocessing(type(obj)) or kinds.is_a_value(obj):
        return
    if is_a(obj, type):
        if origins.is_users_code(obj):
            yield from ((f".{name}", summary(member)) for name, member in introspect.members(obj).items())
    elif (checksum := _of_memory(obj, limits)) is not None:
        yield "", checksum
    elif (node.is_opaque and not edges.is_object_array(obj)) or introspect.package_name(obj) == "pyarrow":
        yield "", id(obj)
    else:
        if type(obj) is types.FunctionType:
            yield "", hash(tuple(summary(value) for _, value in introspect.closure(obj)))
        elif edges.contents(obj, 1)[1]:
            yield "", _of_contents(obj, limits)
        for step, label, value in edges.attributes(obj):
            if not kinds.is_private_cache(obj, label):
                yield walk.step_text(step, label), summary(value)


def _of_contents(obj: Any, limits: _Limits) -> int:
    """Mark the items of a container that has some."""
    held, size = edges.contents(obj, None)
    order: tuple[int, ...] = ()
    if size > limits.exact_items:
        held = edges.contents(obj, _ITEMS_SAMPLED)[0]
        if is_a(obj, list) and size <= limits.in_order:
            order = tuple(map(id, list.__iter__(obj)))
    elif _begins_with_plain_data(obj):
        with contextlib.suppress(ValueError):
            return zlib.crc32(marshal.dumps(obj, _WITHOUT_REFERENCES))
    # The walk samples long containers, so there an item's identity has to speak for it.
    marks = (summary(item) if size <= walk.SAMPLE or edges.is_flat(item) else id(item) for _, _, item in held)
    return hash((size, order, *marks))


def _begins_with_plain_data(container: Any) -> bool:
    """Whether marshal is worth a try. It would read an array's memory, but it fails on what it does not know."""
    if not introspect.is_exactly(container, list, tuple, dict, set, frozenset):
        return False
    _, _, first = next(iter(edges.contents(container, 1)[0]))
    return edges.is_plain(first, edges.is_flat, depth=2)


def _of_memory(obj: Any, limits: _Limits) -> int | None:
    """Mark an array or tensor. Memory that is shared or mapped from a file is never stale, and is not read."""
    if type(obj) is bytearray:
        return zlib.crc32(obj)
    if is_array(obj):
        array = memory.plain_view(obj)
        if array.dtype.hasobject:
            return None
        if kinds.views_a_mapping(obj):
            return id(obj)
        _, low, high = memory.span_of(array)
        if memory.is_in_an_arena(low):
            return low
        return hash((array.shape, array.strides, array.dtype.str, _of_bytes(low, high - low, limits)))
    if not is_tensor(obj):
        return None
    with memory.without_tensor_hooks():
        if not memory.has_own_storage(obj):
            return id(obj)
        storage = obj.untyped_storage()
        is_shared = storage.is_shared() or memory.is_in_an_arena(storage.data_ptr())
        size = 0 if is_shared or memory.may_be_mapped(storage) else storage.nbytes()
        return hash(
            (obj.shape, obj.stride(), obj.storage_offset(), obj.dtype, _of_bytes(storage.data_ptr(), size, limits))
        )


def _of_bytes(address: int, size: int, limits: _Limits) -> int:
    content = memory.bytes_at(address, size)
    if size <= limits.exact_bytes:
        return memory.checksum(content)
    words = content.cast("B")[: size // 8 * 8].cast("Q")
    # An odd step does not keep to one column.
    return zlib.crc32(words[:: len(words) // limits.words_sampled | 1].tobytes())
