"""The dicts and lists inside a table, and whether any has been edited. A million must take a fraction of a second.

So no loop here runs in Python. What the containers hold is gathered by one call into C, and compared by identity,
since `==` would take 1.0 for 1 and run the values' own code.
"""

from __future__ import annotations

import ctypes
import gc
import itertools
import pathlib
import sys
from collections.abc import Iterable
from typing import Any

from nbsafe import introspect
from nbsafe.transport import nans

_PLAIN: frozenset[type] = frozenset({str, int, float, bool, bytes, type(None)})
_DEEPEST = 6
# Taken at a time, so that what a comparison gathers stays in the processor's cache.
_BATCH = 2048
_WORD = ctypes.sizeof(ctypes.c_void_p)


class Records:
    """It is false if the table holds immutable items alone."""

    def __init__(self, dicts: list[Any], lists: list[Any], *, is_marshallable: bool) -> None:
        self.is_marshallable = is_marshallable
        self._batches = [
            (batch := containers[at : at + _BATCH], _contents(batch))
            for containers in (dicts, lists)
            for at in range(0, len(containers), _BATCH)
        ]
        self._ids: Any = None

    @classmethod
    def within(cls, items: list[Any], *, is_trusted: bool = False) -> Records | None:
        """None unless the items are plain data all the way down. `is_trusted`: the kernel has seen to that."""
        found: dict[type, list[Any]] = {dict: [], list: []}
        leaves, most = set[type](), max(1 << 24, 16 * len(items))
        for _ in range(_DEEPEST):
            kinds = set(map(type, items))
            leaves |= kinds - {dict, list, tuple}
            has_nan = float in kinds and not is_trusted and not nans.homes().keys().isdisjoint(map(id, items))
            if has_nan or not leaves <= _immutable_kinds():
                return None
            inner: list[Any] = []
            for kind in kinds & {dict, list, tuple}:
                containers: list[Any] = items if len(kinds) == 1 else [item for item in items if type(item) is kind]
                # Records that lead back to each other, or that share large parts, would multiply at every level.
                if sum(map(len, containers)) > most:
                    return None
                found.get(kind, []).extend(containers)
                inner += itertools.chain.from_iterable(containers)
                inner += itertools.chain.from_iterable(map(dict.values, containers)) if kind is dict else ()
            if not inner:
                return cls(found[dict], found[list], is_marshallable=leaves <= _PLAIN)
            items = inner
        return None

    def __bool__(self) -> bool:
        return bool(self._batches)

    def are_unchanged(self) -> bool:
        for batch, (held, lengths) in self._batches:
            held_now, lengths_now = _contents(batch)
            if lengths_now != lengths or not are_the_same(held_now, held):
                return False
        return True

    def ids(self) -> Any:
        """Sorted."""
        if self._ids is None:
            np = sys.modules["numpy"]
            self._ids = np.sort(np.concatenate([np.frombuffer(_addresses(b), np.uintp) for b, _ in self._batches]))
        return self._ids


def overlap(all_records: list[Records], other_ids: Iterable[int]) -> bool:
    np = sys.modules["numpy"]
    earlier = [np.fromiter(other_ids, np.uintp)]
    for ids in (each.ids() for each in all_records):
        if any((ids[np.searchsorted(ids, others) % len(ids)] == others).any() for others in earlier):
            return True
        earlier.append(ids)
    return False


def are_the_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and _addresses(first) == _addresses(second)


def _addresses(items: list[Any]) -> bytes:
    # The copy is this thread's own, so nothing can move its array while that is read.
    items = items.copy()
    return ctypes.string_at(introspect.words_of(items)[object.__basicsize__ // _WORD + 1], len(items) * _WORD)


def _contents(containers: list[Any]) -> tuple[list[Any], list[int]]:
    """What they hold, and how much each does. The collector's view of a dict may leave out its keys."""
    held = gc.get_referents(*containers)
    if type(containers[0]) is dict:
        held += itertools.chain.from_iterable(containers)
    return held, list(map(len, containers))


def _immutable_kinds() -> set[type]:
    np = sys.modules.get("numpy")
    numbers = (np.int64, np.int32, np.uint8, np.float32, np.float64, np.str_) if np else ()
    return {*_PLAIN, pathlib.PosixPath, pathlib.WindowsPath, *numbers}
