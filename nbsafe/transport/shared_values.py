"""The memory behind `multiprocessing.Array` and `SharedMemory`, and the globals that a pool's workers must share.

An array that views such memory looks like any other, and a copy of it would lose a worker's writes in silence. A
tensor does not even say where its memory came from. So both are known by their address.

A `SharedMemory` may have lost its name, and its mapping shows none. So each is noted as it is opened, and crosses as
an `Arena`, which multiprocessing can hand to any child.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
from typing import Any

from nbsafe.base import introspect, receiver
from nbsafe.base.introspect import is_array
from nbsafe.base.origins import notebook
from nbsafe.base.patching import Patches
from nbsafe.base.reductions import Call, Reduction
from nbsafe.graph import kinds, memory
from nbsafe.transport import obstacles


def install(patches: Patches, module: Any) -> None:
    """Note each `SharedMemory` of this module, those that exist and those to come."""
    cls, stock = module.SharedMemory, module.SharedMemory.__init__

    @functools.wraps(stock)
    def open_and_note(self: Any, /, *args: Any, **options: Any) -> None:
        stock(self, *args, **options)
        _note(self)

    patches.set(cls, "__init__", open_and_note)
    patches.on_undo(memory.shared_blocks.clear)
    for earlier in gc.get_referrers(cls):
        if type(earlier) is cls and earlier.buf is not None:
            _note(earlier)


def _note(block: Any) -> None:
    from multiprocessing.heap import Arena

    memory.shared_blocks[block] = arena = Arena.__new__(Arena)
    # Windows hands an arena on by its `_state`, and POSIX by its `fd`.
    vars(arena).update(buffer=block.buf.obj, size=block.size, _state=(block.size, block.name), fd=block._fd)


def reduce_arena(reduction: Any, arena: Any) -> Reduction:
    """Hand an arena to the child that `reduction`'s package is starting."""
    return _open_arena, (arena._state if sys.platform == "win32" else (arena.size, reduction.DupFd(arena.fd)))


def _open_arena(size: int, source: Any) -> Any:
    from multiprocessing.heap import Arena

    arena: Any = Arena.__new__(Arena)
    if sys.platform == "win32":
        arena.__setstate__((size, source))
    else:
        arena.__init__(size, source.detach())
        # multiprocessing never closes it, and a warm worker would gather one in each job, with the memory behind it.
        receiver.current.patches.on_undo(os.close, arena.fd)
    # This process may pass it on to workers of its own.
    memory.shared_blocks[arena] = arena
    receiver.current.patches.on_undo(memory.shared_blocks.pop, arena, None)
    return arena


def buffer_at(start: int, end: int, arenas: list[Any]) -> Call | None:
    """Return what loads as the memory between these addresses, if it lies in one of the arenas."""
    for arena in arenas:
        offset = start - memory.start_of(arena)
        if 0 <= offset < arena.size and start < end:
            return Call(_part_of, arena, offset, offset + end - start)
    return None


def _part_of(arena: Any, start: int, end: int) -> memoryview:
    return memoryview(arena.buffer)[start:end]


def is_shared_ctype(obj: object) -> bool:
    return introspect.short_name(introspect.instance_dict(obj).get("_wrapper")) == "BufferWrapper"


def passes_only_at_a_start(value: Any) -> bool:
    """Whether it is a lock, a queue or shared memory, which no message to a running process can hold."""
    return _is_memory_or_lock(value) or kinds.is_from(type(value), "multiprocessing.queues.")


def for_a_pools_worker() -> dict[str, object]:
    """Return the globals that a forked worker would share with the kernel, but no queue, since one may be closed."""
    entries = list(notebook.namespace.items())
    return {name: value for name, value in entries if _is_memory_or_lock(value) and not obstacles.made_for_fork(value)}


def is_writable_memory(value: Any) -> bool:
    """Whether it is memory that workers and the kernel can both change, other than a tensor that torch shares."""
    is_frozen = is_array(value) and not value.flags.writeable
    if is_frozen or kinds.is_from(type(value), "multiprocessing.synchronize."):
        return False
    return _is_memory_or_lock(value) or kinds.is_from(type(value), "multiprocessing.shared_memory.")


def _is_memory_or_lock(value: Any) -> bool:
    np, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if np is not None and type(value) is np.ndarray:
        return bool(buffer_at(*memory.span_of(value)[1:], memory.arenas()))
    if torch is not None and type(value) is torch.Tensor:
        return memory.is_dense(value) and bool(buffer_at(value.data_ptr(), value.data_ptr() + 1, memory.arenas()))
    return is_shared_ctype(value) or kinds.is_from(
        type(value), "multiprocessing.synchronize.", "multiprocessing.sharedctypes."
    )
