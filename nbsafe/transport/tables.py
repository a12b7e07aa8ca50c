"""Long lists, dicts and arrays of plain data, such as an image folder's (path, label) pairs or a list of records.

Pickling a million of them, and building them again in each worker, takes seconds. But immutable items can
only change by being replaced, so a table that holds the very same objects as last time has the same content.
Then the kernel sends the bytes that it made before, and a warm worker copies the table that it built before.

Records, which are dicts and lists inside a table, can be edited. So the kernel checks what each of them holds too
(`records.py`). A worker lends the same records to job after job, and builds them again once one has edited them.
"""

from __future__ import annotations

import marshal
import pickle
import secrets
import sys
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from nbsafe import introspect
from nbsafe.graph.walk import Reach
from nbsafe.reductions import Call, Reduction
from nbsafe.transport import arrays, records
from nbsafe.transport.segments import Segment

_SHORTEST, _WORTH_SHARING = 10_000, 200_000
_MOST_KEPT = 8


@dataclass(eq=False)
class Table:
    key: str
    kind: type
    # Holding them keeps their addresses from being given to other objects.
    items: list[Any]
    records: records.Records
    content: bytes
    is_marshalled: bool
    # For the template to build, so that workers share its memory.
    is_worth_sharing: bool
    latest_payload: object = None


_lock = threading.RLock()
# In the kernel, the latest used last.
_sent: list[Table] = []
# In a worker: the tables by key, and the keys of those whose records a job has had since they were checked.
_built: dict[str, tuple[Any, records.Records | None]] = {}
_lent: set[str] = set()
_newly_built: list[str] = []


def in_reach(reach: Reach) -> list[Any]:
    found = (node.obj for node in reach.nodes if not node.is_guarded and introspect.is_exactly(node.obj, list, dict))
    return list({id(table): table for table in found if len(table) >= _SHORTEST}.values())[:_MOST_KEPT]


def stand_ins(candidates: list[Any], regions: arrays.Regions, *, with_records: bool) -> list[tuple[Any, Call]]:
    """Each candidate that is a table, with what loads as a copy of it."""
    found = among(candidates, weakref.ref(regions), with_records=with_records)
    regions.tables += [table for _, table in found]
    kept = [table.key for table in _sent]
    return [
        (candidate, Call(_copy_of, *_recipe(table), kept, regions.add_buffer(pickle.PickleBuffer(table.content))))
        for candidate, table in found
    ]


def share_records(tables: list[Table], pickled: Iterable[int]) -> bool:
    """Whether a record is in two tables, or among these other objects' ids. It would arrive as two objects."""
    return records.overlap([table.records for table in tables if table.records], pickled)


def columns_in(reach: Reach) -> list[list[Any]]:
    return list(filter(None, (_column(node.obj) for node in reach.nodes if not node.is_dormant)))[:_MOST_KEPT]


def reduce_column(array: Any, regions: arrays.Regions) -> Reduction | None:
    """For a long array of objects, such as a frame's strings."""
    found = stand_ins([column], regions, with_records=False) if (column := _column(array)) else []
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
    """Tables for idle processes to build before any job needs them."""

    def __init__(self, tables: list[Table]) -> None:
        self._kept = [table.key for table in _sent]
        # One that is never refilled, so that it need not be held until every worker has read it.
        self._segment = Segment(sum(len(table.content) for table in tables))
        self._parts, start = [], 0
        for table in tables:
            self._segment.write(start, table.content)
            self._parts.append((_recipe(table), slice(start, start := start + len(table.content))))

    def for_child(self, reduction: Any) -> Call:
        return Call(_build_all, self._segment.for_child(reduction), self._parts, self._kept)

    def close(self) -> None:
        self._segment.close()


def forget() -> None:
    _sent.clear()


def are_any_mutable() -> bool:
    return any(table.records for table in _sent)


def among(candidates: list[Any], payload: object, *, with_records: bool = True) -> list[tuple[Any, Table]]:
    tables = []
    with _lock:
        for candidate in candidates:
            table = _known(candidate) or _new(candidate, payload, with_records=with_records)
            if table and (with_records or not table.records):
                table.latest_payload = payload
                tables.append((candidate, table))
    return tables


def _recipe(table: Table) -> tuple[str, bool, bool]:
    return table.key, table.is_marshalled, bool(table.records)


def _items_of(container: Any) -> list[Any]:
    return container.copy() if type(container) is list else [*container, *container.values()]


def _known(container: Any) -> Table | None:
    items = _items_of(container)
    for table in _sent:
        if table.kind is type(container) and records.are_the_same(table.items, items) and table.records.are_unchanged():
            _sent[:] = [*(other for other in _sent if other is not table), table]
            return table
    return None


def _new(container: Any, payload: object, *, with_records: bool) -> Table | None:
    # Another thread may edit the original, and `items` and `content` must tell of one moment.
    items = _items_of(container := container.copy())
    if not items or (ends := records.Records.within([items[0], items[-1]])) is None or (ends and not with_records):
        return None
    if (found := records.Records.within(items)) is None:
        return None
    content = marshal.dumps(container) if found.is_marshallable else pickle.dumps(container, 5)
    # Beside a running cell, a record may have been edited after it was found plain and before it was first noted.
    if found and threading.current_thread() is not threading.main_thread():
        again = records.Records.within(items)
        if again is None or not found.are_unchanged() or len(again.ids()) != len(found.ids()):
            return None
    # One of the same length that this payload does not hold is most likely this one before an edit or a shuffle.
    alike = (other for other in _sent if len(other.items) == len(items) and type(other.items[0]) is type(items[0]))
    twins = [other for other in alike if other.latest_payload != payload]
    is_worth_sharing = len(items) >= _WORTH_SHARING and found.are_read_without_writing and not twins
    table = Table(secrets.token_hex(8), type(container), items, found, content, found.is_marshallable, is_worth_sharing)
    others = [other for other in _sent if other not in twins]
    _sent[:] = [*others, *twins[-1:], table][-_MOST_KEPT:]
    return table


def _build(key: str, is_marshalled: bool, has_records: bool, kept: list[str], content: memoryview) -> Any:
    for outdated in _built.keys() - set(kept):
        del _built[outdated]
    if key not in _built:
        table = (marshal.loads if is_marshalled else pickle.loads)(content)
        _built[key] = table, records.Records.within(_items_of(table), is_trusted=True) if has_records else None
        _newly_built.append(key)
    return _built[key][0]


def _build_all(source: Any, parts: list[tuple[tuple[str, bool, bool], slice]], kept: list[str]) -> None:
    memory = source.map(may_write=False)
    for recipe, part in parts:
        _build(*recipe, kept, memoryview(memory)[part])


def _copy_of(key: str, is_marshalled: bool, has_records: bool, kept: list[str], region: tuple[int, int]) -> Any:
    if key in _lent:
        drop_edited({key})
    table = _build(key, is_marshalled, has_records, kept, arrays.region(*region))
    _lent.update([key] * has_records)
    return table.copy()


def has_built_any() -> bool:
    """In a worker: since the last call."""
    answer = bool(_newly_built)
    _newly_built.clear()
    return answer


def drop_edited(keys: set[str] = _lent) -> bool:
    """In a worker: forget the tables whose records a job has edited, and say whether there were any."""
    edited = [key for key in keys & _built.keys() if not ((found := _built[key][1]) and found.are_unchanged())]
    _lent.difference_update(keys.copy())
    for key in edited:
        del _built[key]
    return bool(edited)
