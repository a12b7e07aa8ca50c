"""The blocks of memory that this process shares with others: multiprocessing's arenas, and `SharedMemory`.

An array that views a `SharedMemory` knows only its mapping, which shows no name, and the name may have been unlinked.
So each is noted as it is opened, and crosses as an `Arena`, which multiprocessing can hand to any child.
"""

from __future__ import annotations

import functools
import gc
import mmap
import os
import sys
import weakref
from typing import Any

from nbsafe import receiver
from nbsafe.patching import Patches
from nbsafe.reductions import Reduction

_arenas: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def install(patches: Patches, module: Any) -> None:
    cls, stock = module.SharedMemory, module.SharedMemory.__init__

    @functools.wraps(stock)
    def open_and_note(self: Any, /, *args: Any, **options: Any) -> None:
        stock(self, *args, **options)
        _note(self)

    patches.set(cls, "__init__", open_and_note)
    patches.on_undo(_arenas.clear)
    for earlier in gc.get_referrers(cls):
        if type(earlier) is cls and earlier.buf is not None:
            _note(earlier)


def _note(block: Any) -> None:
    from multiprocessing.heap import Arena

    arena: Any = Arena.__new__(Arena)
    arena.buffer, arena.size = block.buf.obj, block.size
    if sys.platform == "win32":
        arena._state = block.size, block.name
    else:
        arena.fd = block._fd
    _arenas[block] = arena


def arenas() -> list[Any]:
    heap = sys.modules.get("multiprocessing.heap")
    made_here = heap.BufferWrapper._heap._arenas if heap else ()
    return [arena for arena in (*made_here, *_arenas.values(), *receiver.current.arenas) if not arena.buffer.closed]


def is_a_block(mapping: mmap.mmap) -> bool:
    return any(arena.buffer is mapping for arena in arenas())


def reduce_arena(arena: Any, reduction: Any) -> Reduction:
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
    receiver.current.arenas.append(arena)
    return arena
