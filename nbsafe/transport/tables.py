"""Long lists, dicts and arrays of immutable rows, such as an image folder's (path, label) pairs.

Pickling a million of them, and building them again in each worker, takes seconds. But immutable rows can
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
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.reductions import Call, Reduction
from nbsafe.graph.walk import Reach
from nbsafe.transport import arrays, references

_SHORTEST = 10_000
_MOST_KEPT = 8
_MARSHALLABLE: frozenset[type] = frozenset({str, int, float, bool, bytes, type(None), tuple})
_DEEPEST_ROW = 6


@dataclass(eq=False)
class Table:
    """What the kernel keeps of a table that it has sent."""

    key: str
    kind: type
    # Holding them keeps their addresses from being given to other objects.
    items: list[Any]
    content: bytes
    is_marshalled: bool
    # The datasets that it was sent for. It is dropped when they are all gone.
    owners: list[weakref.ref[Any]] = field(default_factory=list)
    latest_payload: object = None


_lock = threading.RLock()
# In the kernel, the latest used last.
_sent: list[Table] = []
# In a worker, by key.
_built: dict[str, Any] = {}


def in_reach(reach: Reach) -> list[Any]:
    """Return the lists and dicts that are long enough to be worth keeping."""
    found = (node.obj for node in reach.nodes if not node.is_guarded and introspect.is_exactly(node.obj, list, dict))
    return list({id(table): table for table in found if len(table) >= _SHORTEST}.values())[:_MOST_KEPT]


def stand_ins(candidates: list[Any], regions: arrays.Regions) -> dict[int, Call]:
    """Return what loads as a copy of each candidate that is a table, by the candidate's id."""
    payload, found = weakref.ref(regions), {}
    with _lock:
        for candidate in candidates:
            if table := _known(candidate) or _new(candidate, payload):
                table.latest_payload = payload
                regions.tables.append(table)
                region = Call(arrays.region, *regions.add_buffer(table.content))
                found[id(candidate)] = Call(_copy_of, table.key, table.is_marshalled, keys(), region)
    return found


def nans() -> dict[int, Call]:
    """Return stand-ins for `np.nan` and `math.nan`.

    pickle would make a new float of each. Then `value is np.nan` is false, and a dict never finds it as a key.
    """
    homes = sys.modules.keys() & {"math", "numpy"}
    return {id(sys.modules[home].nan): Call(references.original, home, "nan") for home in homes}


def reduce_column(array: Any, regions: arrays.Regions) -> Reduction | None:
    """Reduce a long array of objects, such as a frame's strings, as a table."""
    if type(array) is not sys.modules["numpy"].ndarray or array.dtype.kind != "O" or array.size < _SHORTEST:
        return None
    found = stand_ins([array.ravel().tolist()], regions)
    return (_as_array, (*found.values(), array.shape, array.flags.writeable)) if found else None


def _as_array(items: list[Any], shape: tuple[int, ...], is_writeable: bool) -> Any:
    import numpy as np

    array = np.fromiter(items, object, len(items)).reshape(shape)
    array.flags.writeable = is_writeable
    return array


def keys() -> set[str]:
    """Return the keys of the tables that the kernel keeps."""
    return {table.key for table in _sent}


def keep(used: list[Table], owner: weakref.ref[Any]) -> None:
    """Keep tables for as long as a dataset lives.

    While the dataset was being pickled they had no owner, and may have been dropped. Workers build them all the same,
    and are only told to let go of those that are known here.
    """
    with _lock:
        for table in used:
            table.owners = [*(other for other in table.owners if other is not owner), owner]
            _sent.extend([] if table in _sent else [table])


def forget(*, only_unused: bool) -> None:
    """Drop all of the kernel's tables, or those whose datasets are gone."""
    with _lock:
        for table in _sent:
            table.owners = [owner for owner in table.owners if owner() is not None]
        _sent[:] = [table for table in _sent if only_unused and table.owners]


def _items_of(container: Any) -> list[Any]:
    return container.copy() if type(container) is list else [*container, *container.values()]


def _known(container: Any) -> Table | None:
    items = container if type(container) is list else _items_of(container)
    for table in _sent:
        is_alike = table.kind is type(container) and len(table.items) == len(items)
        if is_alike and all(map(operator.is_, table.items, items)):
            _sent.remove(table)
            _sent.append(table)
            return table
    return None


def _new(container: Any, payload: object) -> Table | None:
    # Another thread may edit the original, and `items` and `content` must tell of one moment.
    container = container.copy()
    items = _items_of(container)
    # The last item alone rules most other lists out.
    if not _kinds_if_immutable(items[-1:]) or not (kinds := _kinds_if_immutable(items)):
        return None
    is_marshalled = kinds <= _MARSHALLABLE
    content = marshal.dumps(container) if is_marshalled else pickle.dumps(container, 5)
    table = Table(secrets.token_hex(8), type(container), items, content, is_marshalled)
    # One of the same length that this payload does not hold is most likely this one before an edit or a shuffle.
    alike = (other for other in _sent if len(other.items) == len(items) and type(other.items[0]) is type(items[0]))
    twins = [other for other in alike if other.latest_payload != payload]
    others = [other for other in _sent if other not in twins]
    _sent[:] = [*others, *twins[-1:], table][-_MOST_KEPT:]
    return table


def _kinds_if_immutable(items: list[Any]) -> set[type]:
    """Return the types of the items and of all that they hold, or an empty set if any of them can change."""
    allowed = {*_MARSHALLABLE, pathlib.PosixPath, pathlib.WindowsPath}
    if np := sys.modules.get("numpy"):
        allowed |= {np.int64, np.int32, np.uint8, np.float32, np.float64, np.str_}
    found: set[type] = set()
    for _ in range(_DEEPEST_ROW):
        kinds = set(map(type, items))
        found |= kinds
        # `np.nan` must stay the object that it is, which only the payload's own pickler sees to.
        if not kinds <= allowed or (float in kinds and not nans().keys().isdisjoint(map(id, items))):
            break
        if tuple not in kinds:
            return found
        items = list(itertools.chain.from_iterable(item for item in items if type(item) is tuple))
    return set()


def keep_only(kept: Collection[str]) -> None:
    """Drop a worker's copies of the tables that the kernel has dropped."""
    for outdated in _built.keys() - kept:
        del _built[outdated]


def built_keys() -> set[str]:
    """Return the keys of the tables that a worker keeps."""
    return set(_built)


def _copy_of(key: str, is_marshalled: bool, kept: set[str], content: memoryview) -> Any:
    keep_only(kept)
    if key not in _built:
        _built[key] = marshal.loads(content) if is_marshalled else pickle.loads(content)
    return _built[key].copy()
