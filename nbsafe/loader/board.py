"""A page of shared memory on which each worker notes where it is, so that a crash or a stall can name its sample.

A worker that is killed has no last words, and one that is stuck cannot be asked.
"""

from __future__ import annotations

import mmap
from typing import Any

from nbsafe.transport.blocks import SharedFile
from nbsafe.transport.segments import claim_space

# The words of a slot: how many batches the worker has begun, and its place in the latest one.
BATCHES, PLACE = range(2)
# Places that are no sample's: somewhere in the batch, as while it is collated, and after the batch.
IN_THE_BATCH, AFTER_THE_BATCH = -1, -2
# Each slot has a cache line to itself, so that workers do not slow each other.
_SLOT_BYTES = 128


class Board:
    """One slot for each worker of an iterator."""

    def __init__(self, count: int, file: SharedFile | None = None) -> None:
        self._count, self._file = count, file or SharedFile()
        if file is None:
            claim_space(self._file.descriptor, 0, count * _SLOT_BYTES)
        self._bytes = memoryview(self._file.map(count * _SLOT_BYTES, mmap.ACCESS_WRITE))

    def __reduce__(self) -> tuple[Any, ...]:
        return Board, (self._count, self._file)

    def slot(self, worker: int) -> Any:
        return self._bytes[worker * _SLOT_BYTES : (worker + 1) * _SLOT_BYTES].cast("q")
