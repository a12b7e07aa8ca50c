"""lmdb environments, transactions, named databases and cursors.

py-lmdb shows neither a transaction's environment, database and `buffers` setting, nor a database's name.
Guessing one wrong would read other records without a word. So they are read from the objects' structs, at
places found by making objects with known values in a scratch environment.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

from nbsafe.base import receiver
from nbsafe.base.introspect import words_of
from nbsafe.handles import descriptors
from nbsafe.handles.descriptors import Located
from nbsafe.handles.reopening import Reopener, Reopening, closed, refuse, unsaved

_READ_ONLY = "Reopened read-only in each worker."
_LOW_HALF = 0xFFFFFFFF
_MOST_DATABASES = 1024


@dataclass(frozen=True)
class _Slots:
    """The positions of hidden fields in lmdb's structs."""

    environment_of_transaction: int
    database_of_transaction: int
    buffers: tuple[int, int]
    environment_of_database: int
    number_of_database: int
    transaction_of_cursor: int


@functools.cache
def _slots() -> _Slots:
    lmdb = sys.modules["lmdb"]
    with tempfile.TemporaryDirectory(prefix="nbsafe-") as folder, lmdb.open(folder, 1 << 20, max_dbs=3) as environment:
        databases = [environment.open_db(name) for name in (b"a", b"b", b"c")]
        plain, buffered = (environment.begin(db=databases[0], buffers=setting) for setting in (False, True))
        numbers = zip(*([word & _LOW_HALF for word in words_of(database)] for database in databases), strict=True)
        flags = zip(words_of(plain), words_of(buffered), strict=True)
        try:
            return _Slots(
                list(words_of(plain)).index(id(environment)),
                list(words_of(plain)).index(id(databases[0])),
                next(
                    (at, (a ^ b) & _LOW_HALF)
                    for at, (a, b) in enumerate(flags)
                    if at > 1 and a & _LOW_HALF < b & _LOW_HALF < 16
                ),
                list(words_of(databases[0])).index(id(environment)),
                list(numbers).index((2, 3, 4)),
                list(words_of(plain.cursor())).index(id(plain)),
            )
        except (ValueError, StopIteration):
            raise refuse(
                "lmdb handle",
                "This build of lmdb does not show which environment it belongs to.",
                "Keep only the environment, and use `with env.begin() as txn:` inside __getitem__.",
            ) from None


def _held(owner: object, slot: int) -> Any:
    return ctypes.cast(words_of(owner)[slot], ctypes.py_object).value


def _is_closed(probe: Any) -> bool:
    try:
        probe()
    except sys.modules["lmdb"].Error:
        return True
    return False


def _source(environment: Any, kind: str) -> tuple[str, Located]:
    path = os.fsdecode(environment.path())
    what = f"lmdb {kind} {descriptors.shown(path)}"
    return what, descriptors.locate_named(
        os.path.join(path, "data.mdb") if environment.flags()["subdir"] else path, what
    )[0]


def _plan_environment(environment: Any) -> Reopening:
    if _is_closed(environment.flags):
        return closed()
    what, located = _source(environment, "environment")
    options = {name: environment.flags()[name] for name in ("subdir", "readahead", "lock")}
    return Reopening(what, lambda: (_open, (located, options | {"max_readers": environment.max_readers()})), _READ_ONLY)


def _open(located: Located, options: dict[str, Any]) -> Any:
    import lmdb

    path = os.path.dirname(located.verified()) if options["subdir"] else located.verified()
    # lmdb opens a path once in a process, and a pool's tasks or the user's own module may have opened this one.
    others = [value for module in list(sys.modules.values()) for value in getattr(module, "__dict__", {}).values()]
    for other in receiver.current.kept_alive + others:
        if type(other) is lmdb.Environment and not _is_closed(other.flags) and _source(other, "")[1] == located:
            return other
    environment = lmdb.open(path, readonly=True, create=False, max_dbs=_MOST_DATABASES, **options)
    receiver.current.kept_alive.append(environment)
    receiver.current.patches.on_undo(environment.close)
    return environment


def _plan_transaction(transaction: Any) -> Reopening:
    if _is_closed(transaction.id):
        return closed()
    slots = _slots()
    environment = _held(transaction, slots.environment_of_transaction)
    what, _ = _source(environment, "transaction on")
    latest = environment.info()["last_txnid"]
    if transaction.id() > latest:
        raise unsaved(
            what,
            "It is a write transaction, whose changes workers would not see.",
            "Call .commit() on it, and read through env.begin().",
        )
    if transaction.id() < latest:
        raise refuse(
            what,
            "The database was written to after this transaction began, so workers would see newer records.",
            "Begin a new one with env.begin().",
        )
    buffers = bool(words_of(transaction)[slots.buffers[0]] & slots.buffers[1])
    made = environment, _held(transaction, slots.database_of_transaction), buffers
    return Reopening(what, lambda: (_begin, made), _READ_ONLY)


def _begin(environment: Any, database: Any, buffers: bool) -> Any:
    return environment.begin(db=database, buffers=buffers)


def _plan_database(database: Any) -> Reopening:
    # Closing an environment clears this field in its databases.
    if _is_closed(database.flags) or not words_of(database)[_slots().environment_of_database]:
        return closed()
    environment = _held(database, _slots().environment_of_database)
    what, _ = _source(environment, "database in")
    return Reopening(
        what, lambda: (_open_database, (environment, _name_of(database, environment), database.flags())), _READ_ONLY
    )


def _name_of(database: Any, environment: Any) -> bytes | None:
    def number(handle: Any) -> int:
        return int(words_of(handle)[_slots().number_of_database]) & _LOW_HALF

    if number(database) < 2:
        return None
    with environment.begin() as transaction:
        for name in transaction.cursor().iternext(values=False):
            try:
                if b"\0" not in name and number(environment.open_db(name, transaction, create=False)) == number(
                    database
                ):
                    return bytes(name)
            except sys.modules["lmdb"].Error:  # an ordinary record
                continue
    raise refuse("lmdb database", "It is not committed yet, or was dropped.", "Commit the transaction that made it.")


def _open_database(environment: Any, name: bytes | None, flags: dict[str, bool]) -> Any:
    return environment.open_db(name, create=False, **flags) if name else environment.open_db()


def _plan_cursor(cursor: Any) -> Reopening:
    if _is_closed(cursor.key):
        return closed()
    what = _plan_transaction(_held(cursor, _slots().transaction_of_cursor)).what.replace("transaction", "cursor")
    raise refuse(
        what,
        "A cursor does not show which database it walks.",
        "Keep the transaction, and call txn.cursor() where it is used.",
    )


# The C extension gives its types no module. Nothing in `builtins` has these names.
REOPENERS: dict[str, Reopener] = {
    f"{module}.{name}": plan
    for module in ("builtins", "lmdb", "lmdb.cpython", "lmdb.cffi")
    for name, plan in {
        "Environment": _plan_environment,
        "Transaction": _plan_transaction,
        "_Database": _plan_database,
        "Cursor": _plan_cursor,
    }.items()
}
