"""The dicts and lists inside a table, and whether any has been edited. A million must take a fraction of a second.

So no loop here runs in Python. What the containers hold is gathered by loops in C, and compared by identity,
since `==` would take 1.0 for 1 and run the values' own code.
"""

from __future__ import annotations

import itertools
import pathlib
import sys
from collections.abc import Iterable
from typing import Any

from nbsafe import introspect
from nbsafe.graph import dict_counters
from nbsafe.transport import nans

_PLAIN: frozenset[type] = frozenset({str, int, float, bool, bytes, type(None)})
_DEEPEST = 6
# Taken at a time, so that what a comparison gathers stays in the processor's cache.
_BATCH = 2048


class Records:
    """It is false if the table holds immutable items alone."""

    def __init__(self, dicts: list[Any], lists: list[Any], *, is_marshallable: bool) -> None:
        self.is_marshallable = is_marshallable
        self._containers = dicts + lists
        self._counted = dicts if dict_counters.ARE_KEPT else []
        self._addresses = _as_array(self._counted)
        self._counts = self._read_counters() if self._counted else b""
        self._batches = [
            (batch := containers[at : at + _BATCH], _contents(batch))
            for containers in ([] if self._counted else dicts, lists)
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
                inner += _held_by(containers)
            if not inner:
                return cls(found[dict], found[list], is_marshallable=leaves <= _PLAIN)
            items = inner
        return None

    def __bool__(self) -> bool:
        return bool(self._containers)

    @property
    def are_read_without_writing(self) -> bool:
        """Gathering objects changes their reference counts, and so costs a forked worker its own copy of them."""
        return not self._batches

    def _read_counters(self) -> bytes:
        np = sys.modules["numpy"]
        # numpy takes no array at address 0, so this one starts at the counter's offset.
        words = np.frombuffer(dict_counters.WORDS[dict_counters.OFFSET // 8 :], np.uint64)
        return bytes(words[self._addresses // 8].tobytes())

    def are_unchanged(self) -> bool:
        if self._counted and self._read_counters() != self._counts:
            return False
        for batch, (held, lengths) in self._batches:
            held_now, lengths_now = _contents(batch)
            if lengths_now != lengths or not are_the_same(held_now, held):
                return False
        return True

    def ids(self) -> Any:
        """Sorted."""
        if self._ids is None:
            self._ids = sys.modules["numpy"].sort(_as_array(self._containers))
        return self._ids


def overlap(all_records: list[Records], other_ids: Iterable[int]) -> bool:
    np = sys.modules["numpy"]
    earlier = [np.fromiter(other_ids, np.intp)]
    for ids in (each.ids() for each in all_records):
        if any((ids[np.searchsorted(ids, others) % len(ids)] == others).any() for others in earlier):
            return True
        earlier.append(ids)
    return False


def are_the_same(first: list[Any], second: list[Any]) -> bool:
    """No other thread may be resizing either list."""
    return len(first) == len(second) and introspect.addresses_in(first) == introspect.addresses_in(second)


def _as_array(items: list[Any]) -> Any:
    return sys.modules["numpy"].frombuffer(introspect.addresses_in(items), "intp")


def _held_by(containers: list[Any]) -> list[Any]:
    """For containers of one type. The collector would be quicker, but does not see into an instance's dict."""
    held = list(itertools.chain.from_iterable(containers))
    if type(containers[0]) is dict:
        held += itertools.chain.from_iterable(map(dict.values, containers))
    return held


def _contents(containers: list[Any]) -> tuple[list[Any], list[int]]:
    return _held_by(containers), list(map(len, containers))


def _immutable_kinds() -> set[type]:
    np = sys.modules.get("numpy")
    numbers = (np.int64, np.int32, np.uint8, np.float32, np.float64, np.str_) if np else ()
    return {*_PLAIN, pathlib.PosixPath, pathlib.WindowsPath, *numbers}
