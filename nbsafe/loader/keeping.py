"""Put a dataset, and the notebook's globals that it uses, back as they were.

`compare` does that after a run in the kernel. A copy would not do, since making one goes through the very pickling that
it is there to test. A worker that is forked in place of a dead one does it to its own memory.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import MISSING, is_a
from nbsafe.graph import edges, kinds, memory
from nbsafe.graph.walk import Reach
from nbsafe.loader.worker import private_copies
from nbsafe.transport.reach import reach_of

_MOST_ITEMS, _MOST_BYTES = 1_000_000, 1 << 30
_BYTES_TO_REWIND = 4 << 20


def obstacle_in(roots: dict[str, Any]) -> str:
    """Say why what these objects may do to themselves cannot be undone. It is empty if it can."""
    objects = [node.obj for node in reach_of(roots).nodes if not node.is_dormant]
    if any(
        hasattr(type(obj), "__next__") and not _is_a_file(obj) and not origins.is_users_code(type(obj))
        for obj in objects
    ):
        return "holds an iterator"
    if any("PIL.Image.Image" in kinds.lineage(type(obj)) for obj in objects):
        return "holds Pillow images, whose pixels cannot be put back"
    if any(map(private_copies.is_shared, objects)):
        return "shares objects with other processes"
    size = sum(obj.nbytes for obj in objects if _is_own_memory(obj))
    is_large = size > _MOST_BYTES or sum(edges.contents(obj, 1)[1] for obj in objects) > _MOST_ITEMS
    return "is too large to put back afterwards" if is_large else ""


@contextlib.contextmanager
def kept(roots: dict[str, Any]) -> Iterator[None]:
    """Put back, after the block, all that these objects hold."""
    with contextlib.ExitStack() as undo:
        reach = reach_of(roots, exhaustive=True)
        _keep_globals(reach, undo)
        for obj in (node.obj for node in reach.nodes if not node.is_dormant):
            _keep_contents(obj, undo)
            _keep_attributes(obj, undo)
        yield


def rewinder(reach: Reach) -> Callable[[], None]:
    """Return what puts back attributes, globals, and the contents of small lists and arrays, in a forked child.

    This runs as every epoch begins, so it leaves out what is large.
    """
    undo, bytes_left = contextlib.ExitStack(), _BYTES_TO_REWIND
    for name in reach.live_globals & origins.notebook.namespace.keys():
        undo.callback(origins.notebook.namespace.__setitem__, name, origins.notebook.namespace[name])
    for node in (node for node in reach.nodes if not node.is_dormant):
        obj = node.obj
        if not node.is_opaque:
            _keep_attributes(obj, undo)
        size = obj.nbytes if _is_own_memory(obj) and not _is_shared(obj) else 16 * edges.contents(obj, 1)[1]
        if (size or introspect.is_exactly(obj, list, dict, set)) and size < min(bytes_left, _BYTES_TO_REWIND // 4):
            bytes_left -= size
            _keep_contents(obj, undo)
    return undo.close


def _is_shared(numbers: Any) -> bool:
    if is_a(numbers, np.ndarray):
        # An array that does not own its memory may view a shared tensor.
        return not numbers.flags.owndata
    return (
        bool(numbers.is_shared())
        or memory.is_in_an_arena(numbers.data_ptr())
        or not numbers.untyped_storage().resizable()
    )


def _keep_attributes(obj: Any, undo: contextlib.ExitStack) -> None:
    if origins.is_users_code(obj) and is_a(obj, type):
        undo.callback(_reset_attributes, obj, introspect.members(obj))
    elif not is_a(obj, (type, type(np))) and not kinds.belongs_to_multiprocessing(type(obj)):
        undo.callback(_refill, held := introspect.instance_dict(obj), dict(held))
        for name, value in introspect.slots(obj):
            undo.callback(object.__setattr__, obj, name, value)


def _keep_globals(reach: Reach, undo: contextlib.ExitStack) -> None:
    for function in reach.live_functions:
        scope = function.__globals__
        for name in introspect.code_names(function.__code__).global_writes:
            if name in scope:
                undo.callback(scope.__setitem__, name, scope[name])
            else:
                undo.callback(scope.pop, name, None)


def _keep_contents(obj: Any, undo: contextlib.ExitStack) -> None:
    if is_a(obj, dict):
        undo.callback(_refill, obj, dict(dict.items(obj)))
    elif is_a(obj, (list, set, collections.deque)):
        undo.callback(_refill, obj, list(obj))
    elif _is_own_memory(obj):
        if is_a(obj, np.ndarray):
            undo.callback(np.copyto, obj, obj.copy())
        else:  # Through `.data`, so that autograd sees no change.
            undo.callback(obj.data.copy_, obj.detach().clone())
    elif _is_a_file(obj):
        with contextlib.suppress(OSError, ValueError):
            undo.callback(functools.partial(_seek, obj), obj.tell())


def _is_own_memory(obj: Any) -> bool:
    """Whether it is an array or tensor that can be written to, and that views no file."""
    if is_a(obj, np.ndarray):
        return bool(obj.flags.writeable) and not kinds.views_a_mapping(obj)
    is_plain = is_a(obj, torch.Tensor) and memory.is_dense(obj) and not obj.is_inference() and all(obj.stride())
    return is_plain and (obj.is_shared() or not memory.may_be_mapped(obj.untyped_storage()))


def _is_a_file(obj: object) -> bool:
    return is_a(obj, io.IOBase)


def _seek(file: Any, position: int) -> None:
    if not file.closed:
        file.seek(position)


def _refill(container: Any, items: Any) -> None:
    now = [*dict.keys(container), *dict.values(container)] if is_a(container, dict) else list(container)
    before = [*items, *items.values()] if is_a(container, dict) else items
    if list(map(id, now)) != list(map(id, before)):
        container.clear()
        if is_a(container, dict):
            for key, value in items.items():
                container[key] = value
        elif is_a(container, set):
            container.update(items)
        else:
            container.extend(items)


def _reset_attributes(cls: type, members: dict[str, Any]) -> None:
    for name, member in introspect.members(cls).items():
        if name not in members and not name.startswith("_abc"):
            type.__delattr__(cls, name)
        elif members.get(name, MISSING) is not member:
            type.__setattr__(cls, name, members[name])
