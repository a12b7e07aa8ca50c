"""Long lists, dicts and arrays of immutable items, such as an image folder's (path, label) pairs.

Pickling a million of them, and building them again in each worker, takes seconds. But immutable items can
only change by being replaced, so a table that holds the very same objects as last time has the same content.
Then the kernel sends the bytes that it made before, and a warm worker copies the table that it built before.
"""

from __future__ import annotations

import itertools
import marshal
import operator
import pathlib
import pickle
import secrets
import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from nbsafe import introspect
from nbsafe.graph.walk import Reach
from nbsafe.transport import arrays, nans
from nbsafe.transport.reductions import Call, Reduction
from nbsafe.transport.segments import Segment

_SHORTEST = 10_000
_MOST_KEPT = 8
_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})


@dataclass(eq=False)
class _Table:
    key: str
    kind: type
    # Holding them keeps their addresses from being given to other objects.
    items: list[Any]
    content: bytes
    is_marshalled: bool
    latest_payload: object = None


_lock = threading.RLock()
# In the kernel, the latest used last; and in a worker, by key.
_sent: list[_Table] = []
_built: dict[str, Any] = {}


def in_reach(reach: Reach) -> list[Any]:
    found = (node.obj for node in reach.nodes if not node.is_guarded and introspect.is_exactly(node.obj, list, dict))
    return list({id(table): table for table in found if len(table) >= _SHORTEST}.values())[:_MOST_KEPT]


def stand_ins(candidates: list[Any], regions: arrays.Regions) -> list[tuple[Any, Call]]:
    """Each candidate that is a table, with what loads as a copy of it."""
    tables, kept = _tables_among(candidates, weakref.ref(regions))
    return [
        (candidate, Call(_copy_of, t.key, kept, regions.add_buffer(pickle.PickleBuffer(t.content)), t.is_marshalled))
        for candidate, t in tables
    ]


def columns_in(reach: Reach) -> list[list[Any]]:
    return list(filter(None, (_column(node.obj) for node in reach.nodes if not node.is_dormant)))[:_MOST_KEPT]


def reduce_column(array: Any, regions: arrays.Regions) -> Reduction | None:
    """For a long array of objects, such as a frame's strings."""
    found = stand_ins([column], regions) if (column := _column(array)) else []
    return (_as_array, (found[0][1], array.shape, array.flags.writeable)) if found else None


def _column(array: Any) -> list[Any] | None:
    is_array = type(array) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return array.ravel().tolist() if is_array and array.dtype.kind == "O" and array.size >= _SHORTEST else None


def _as_array(items: list[Any], shape: tuple[int, ...], is_writeable: bool) -> Any:
    import numpy as np

    array = np.fromiter(items, object, len(items)).reshape(shape)
    array.flags.writeable = is_writeable
    return array


class Advance:
    """The tables among these candidates, for idle workers to build before any job needs them."""

    def __init__(self, candidates: list[Any]) -> None:
        tables, self._kept = _tables_among(candidates, object())
        self.size = sum(len(table.content) for _, table in tables)
        # One that is never refilled, so that it need not be held until every worker has read it.
        self._segment = Segment(self.size or 1)
        self._parts, start = [], 0
        for _, table in tables:
            self._segment.write(start, table.content)
            self._parts.append((table.key, slice(start, start := start + len(table.content)), table.is_marshalled))

    def for_child(self, reduction: Any) -> Call:
        return Call(_build_all, self._segment.for_child(reduction), self._parts, self._kept)

    def close(self) -> None:
        self._segment.close()


def forget() -> None:
    _sent.clear()


def _tables_among(candidates: list[Any], payload: object) -> tuple[list[tuple[Any, _Table]], list[str]]:
    """With the keys of all the tables that workers should keep."""
    tables = []
    with _lock:
        for candidate in candidates:
            if table := _known(candidate) or _new(candidate, payload):
                table.latest_payload = payload
                tables.append((candidate, table))
        return tables, [table.key for table in _sent]


def _items_of(container: Any) -> list[Any]:
    return container if type(container) is list else [*container, *container.values()]


def _known(container: Any) -> _Table | None:
    items = _items_of(container)
    for table in _sent:
        is_alike = table.kind is type(container) and len(table.items) == len(items)
        if is_alike and all(map(operator.is_, table.items, items)):
            _sent[:] = [*(other for other in _sent if other is not table), table]
            return table
    return None


def _new(container: Any, payload: object) -> _Table | None:
    # Another thread may edit the original, and `items` and `content` must tell of one moment.
    items = _items_of(container := container.copy())
    if not items or not _are_immutable(_kinds_in([items[0], items[-1]])):
        return None
    if not _are_immutable(kinds := _kinds_in(items)):
        return None
    parts = (part for item in items for part in (item if type(item) is tuple else (item,)))
    if float in kinds and not nans.homes().keys().isdisjoint(map(id, parts)):
        return None
    content = marshal.dumps(container) if kinds <= _PLAIN else pickle.dumps(container, 5)
    table = _Table(secrets.token_hex(8), type(container), items, content, kinds <= _PLAIN)
    # One of the same length that this payload does not hold is most likely this one before an edit or a shuffle.
    alike = (other for other in _sent if len(other.items) == len(items) and type(other.items[0]) is type(items[0]))
    twins = [other for other in alike if other.latest_payload != payload]
    others = [other for other in _sent if other not in twins]
    _sent[:] = [*others, *twins[-1:], table][-_MOST_KEPT:]
    return table


def _kinds_in(items: list[Any]) -> set[type]:
    kinds = set(map(type, items))
    if tuple in kinds:
        tuples = items if len(kinds) == 1 else (item for item in items if type(item) is tuple)
        kinds = kinds - {tuple} | set(map(type, itertools.chain.from_iterable(tuples)))
    return kinds


def _are_immutable(kinds: set[type]) -> bool:
    np = sys.modules.get("numpy")
    numbers = (np.int64, np.int32, np.uint8, np.float32, np.float64, np.str_) if np else ()
    return kinds <= {*_PLAIN, pathlib.PosixPath, pathlib.WindowsPath, *numbers}


def _build(key: str, kept: list[str], content: memoryview, is_marshalled: bool) -> Any:
    for outdated in _built.keys() - set(kept):
        del _built[outdated]
    if key not in _built:
        _built[key] = (marshal.loads if is_marshalled else pickle.loads)(content)
    return _built[key]


def _build_all(memory: Any, parts: list[tuple[str, slice, bool]], kept: list[str]) -> None:
    for key, part, is_marshalled in parts:
        _build(key, kept, memoryview(memory)[part], is_marshalled)


def _copy_of(key: str, kept: list[str], region: tuple[int, int], is_marshalled: bool) -> Any:
    return _build(key, kept, arrays.region(*region), is_marshalled).copy()
