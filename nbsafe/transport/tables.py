"""Long lists and dicts of immutable items, such as an image folder's (path, label) pairs.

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
from dataclasses import dataclass
from typing import Any

from nbsafe import introspect
from nbsafe.transport import arrays, nans
from nbsafe.transport.basics import Call
from nbsafe.transport.walk import Reach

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


_lock = threading.RLock()
# In the kernel, the latest used last; and in a worker, by key.
_sent: list[_Table] = []
_built: dict[str, Any] = {}


def in_reach(reach: Reach) -> list[Any]:
    found = (node.obj for node in reach.nodes if not node.is_guarded and introspect.is_exactly(node.obj, list, dict))
    return list({id(table): table for table in found if len(table) >= _SHORTEST}.values())[:_MOST_KEPT]


def stand_ins(candidates: list[Any], regions: arrays.Regions) -> list[tuple[Any, Call]]:
    """Each candidate that is a table, with what loads as a copy of it."""
    with _lock:
        tables = [(candidate, table) for candidate in candidates if (table := _table_for(candidate))]
        kept = [table.key for table in _sent]
    return [
        (
            candidate,
            Call(_load, table.key, kept, regions.add_buffer(pickle.PickleBuffer(table.content)), table.is_marshalled),
        )
        for candidate, table in tables
    ]


def forget() -> None:
    _sent.clear()


def _table_for(container: Any) -> _Table | None:
    items = container if type(container) is list else [*container, *container.values()]
    for table in _sent:
        is_alike = table.kind is type(container) and len(table.items) == len(items)
        if is_alike and all(map(operator.is_, table.items, items)):
            _sent[:] = [*(other for other in _sent if other is not table), table]
            return table
    if not _are_immutable(_kinds_in([items[0], items[-1]])) or not _are_immutable(kinds := _kinds_in(items)):
        return None
    parts = (part for item in items for part in (item if type(item) is tuple else (item,)))
    if float in kinds and not nans.homes().keys().isdisjoint(map(id, parts)):
        return None
    content = marshal.dumps(container) if kinds <= _PLAIN else pickle.dumps(container, 5)
    table = _Table(secrets.token_hex(8), type(container), list(items), content, kinds <= _PLAIN)
    # A table of the same length is most likely this one before an edit or a shuffle.
    others = [other for other in _sent if len(other.items) != len(items) or type(other.items[0]) is not type(items[0])]
    twins = [other for other in _sent if other not in others]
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


def _load(key: str, kept: list[str], region: tuple[int, int], is_marshalled: bool) -> Any:
    for outdated in _built.keys() - set(kept):
        del _built[outdated]
    if key not in _built:
        _built[key] = (marshal.loads if is_marshalled else pickle.loads)(arrays.region(*region))
    return _built[key].copy()
