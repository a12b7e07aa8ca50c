"""What the loading side of the transport knows: the payload being loaded, and what to undo after the job."""

from __future__ import annotations

import bisect
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbsafe.base.patching import Patches

# The sender's address of each piece of memory, sorted. For each, its mapping and its offset less its address.
Places = tuple[list[int], list[tuple[int, int]]]


@dataclass
class Receiver:
    """The state of loading one payload, which lasts until its job has ended."""

    # The private mappings of the payload's segments, their addresses, and what lies where in them.
    memories: list[Any] = field(default_factory=list)
    memory_spans: list[range] = field(default_factory=list)
    places: Places = ([], [])
    is_read_only: bool = False
    # Locks, queues and shared tensors, which multiprocessing pickled for this child alone.
    inherited: list[Any] = field(default_factory=list)
    # The globals of each script whose functions a pool's tasks have brought.
    namespaces: dict[int, types.ModuleType] = field(default_factory=dict)
    # The user's modules that were run here after all, for an object that cannot be copied.
    modules_run: dict[str, types.ModuleType] = field(default_factory=dict)
    # Work that needs every global in place, such as compiling a numba function.
    afterwards: list[Callable[[], object]] = field(default_factory=list)
    # Objects that only weak references lead to.
    kept_alive: list[object] = field(default_factory=list)
    # What the sender's globals and classes were when they were last applied here.
    stamps: dict[object, int] = field(default_factory=dict)
    # In a pool's worker: its globals' checksums until the first task, and then those that its initializer changed.
    on_arrival: dict[object, set[object]] | None = None
    initialized: set[object] = field(default_factory=set)
    # For each object that arrived with another length: its number, and its length in the kernel and here.
    losses: list[tuple[int, int, int]] = field(default_factory=list)
    patches: Patches = field(default_factory=Patches)
    originals: dict[tuple[int, str], Any] = field(default_factory=dict)


current = Receiver()


def inherited(position: int) -> Any:
    return current.inherited[position]


def locate(address: int) -> tuple[Any, int]:
    """Return the mapping that has a copy of the sender's memory at this address, and the offset there."""
    starts, shifts = current.places
    number, shift = shifts[bisect.bisect(starts, address) - 1]
    return current.memories[number], address + shift


def finish_loading() -> None:
    while current.afterwards:
        current.afterwards.pop(0)()


def end() -> None:
    """Undo what the payload did to this process, and let go of its objects."""
    global current
    ended, current = current, Receiver()
    ended.patches.undo()
