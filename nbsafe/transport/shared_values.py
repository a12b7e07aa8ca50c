"""The memory behind `multiprocessing.Array` and `SharedMemory`, and the globals that a pool's workers must share.

An array that views such memory looks like any other, and a copy of it would lose a worker's writes in silence. A
tensor does not even say where its memory came from. So both are known by their address.
"""

from __future__ import annotations

import sys
from typing import Any

from nbsafe import introspect
from nbsafe.graph import kinds
from nbsafe.introspect import is_a
from nbsafe.origins import notebook
from nbsafe.reductions import Call, Reduction
from nbsafe.transport import arrays, objects, obstacles, shared_blocks


def reduce_array(array: Any) -> Reduction | None:
    low, high = arrays.byte_span(array)
    return None if (buffer := _buffer_at(low, high - low)) is None else arrays.reduce_view(array, buffer, low)


def reduce_storage(storage: Any) -> Reduction | None:
    buffer = _buffer_at(storage.data_ptr(), storage.nbytes())
    return None if buffer is None else (arrays.storage_of, (buffer,))


def _buffer_at(address: int, size: int) -> Call | None:
    for arena in shared_blocks.arenas() if size else ():
        if 0 <= (offset := address - arrays.address_of(arena.buffer)) < arena.size:
            return Call(_part_of, arena, offset, size)
    return None


def _part_of(arena: Any, offset: int, size: int) -> memoryview:
    return memoryview(arena.buffer)[offset : offset + size]


def passes_only_at_a_start(value: Any) -> bool:
    """Whether it is a lock, a queue or shared memory, which no message to a running process can hold."""
    return _is_memory_or_lock(value) or any(module == "multiprocessing.queues" for module, _ in _lineage_of(value))


def for_a_pools_worker() -> dict[str, object]:
    """The globals that a forked worker would share with the kernel. Queues are left out, since one may be closed."""
    found = {name: value for name, value in list(notebook.namespace.items()) if _is_memory_or_lock(value)}
    return {name: value for name, value in found.items() if not obstacles.made_for_fork(value)}


def _is_memory_or_lock(value: Any) -> bool:
    np, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if np is not None and introspect.is_exactly(value, np.ndarray):
        return reduce_array(value) is not None
    if torch is not None and introspect.is_exactly(value, torch.Tensor):
        is_plain = value.is_cpu and value.layout == torch.strided and not value.is_nested
        return is_plain and reduce_storage(value.untyped_storage()) is not None
    homes = {module for module, _ in _lineage_of(value)}
    if "_ctypes" in homes:
        return objects.is_shared_ctype(value)
    return not homes.isdisjoint(("multiprocessing.synchronize", "multiprocessing.sharedctypes"))


def _lineage_of(value: object) -> tuple[tuple[str, str], ...]:
    return () if is_a(value, type) else tuple(kinds.lineage(type(value)))
