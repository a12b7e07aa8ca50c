"""sqlite3 connections and cursors. A connection can write by default; workers get one that cannot."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
import sys
import urllib.parse
from typing import Any

from nbsafe.base.introspect import instance_dict, words_of
from nbsafe.handles import descriptors
from nbsafe.handles.descriptors import Located
from nbsafe.handles.reopening import Reopener, Reopening, closed, refuse, unsaved

# The settings of a connection that bear on what a query returns, or on how soon. Reading others may run them.
_PRAGMAS = (
    *("reverse_unordered_selects", "automatic_index", "short_column_names", "full_column_names", "trusted_schema"),
    *("busy_timeout", "cache_size", "mmap_size", "temp_store"),
)
_READ_ONLY = "Reopened read-only in each worker."


def _query(connection: Any, statement: str) -> list[tuple[Any, ...]]:
    """Run a query through a plain cursor, so that no subclass and no row factory of the user's runs."""
    cursor = sys.modules["sqlite3"].Cursor(connection)
    with contextlib.closing(cursor):
        return list(cursor.execute(statement).fetchall())


@functools.cache
def _detect_types_slot() -> int | None:
    """Find where a connection keeps `detect_types`, which decides what a column reads as but has no attribute."""
    import sqlite3

    seen = []
    for setting in range(4):
        with contextlib.closing(sqlite3.connect(":memory:", detect_types=setting)) as connection:
            seen.append([word & 0xFFFFFFFF for word in words_of(connection)])
    return next((slot for slot, values in enumerate(zip(*seen, strict=True)) if values == (0, 1, 2, 3)), None)


def _plan_connection(connection: Any) -> Reopening:
    sqlite3 = sys.modules["sqlite3"]
    try:
        # As blobs, which no text factory touches.
        listed = _query(connection, "select cast(name as blob), cast(file as blob) from pragma_database_list")
        temporary = _query(connection, "select 1 from sqlite_temp_master limit 1")
    except sqlite3.ProgrammingError as error:
        if "closed" in str(error):
            return closed()
        raise refuse(
            "sqlite3 connection",
            "It belongs to another thread, so nbsafe cannot ask it for its file.",
            "Connect with check_same_thread=False.",
        ) from None
    files = {name.decode(): (path or b"").decode() for name, path in listed if name != b"temp"}
    what = f"sqlite3 connection to {descriptors.shown(files['main']) if files['main'] else 'memory'}"
    # With autocommit=False a transaction is always open, so only the file's journal tells of writes.
    always_open = getattr(connection, "autocommit", None) is False and not _may_have_written(connection, files["main"])
    if connection.in_transaction and not always_open and files["main"]:
        reason = "It has changes that are not committed, which workers would not see."
        raise unsaved(what, reason, "Call .commit() on it.", "commit()")
    if temporary:
        raise unsaved(what, "It has temporary tables, which only this connection sees.", "Make them ordinary tables.")
    sources = {name: descriptors.locate_named(path, what)[0] for name, path in files.items() if path}
    slot = _detect_types_slot()
    detect_types = 0 if slot is None else words_of(connection)[slot] & 3
    settings = {name: getattr(connection, name) for name in ("row_factory", "text_factory", "isolation_level")}
    converters = dict(sqlite3.converters) if detect_types else {}

    def reduce() -> tuple[Any, ...]:
        has_pages = [
            name for name in files if name not in sources and _query(connection, f'pragma "{name}".page_count')[0][0]
        ]
        copies = {name: connection.serialize(name=name) for name in has_pages}
        pragmas = {name: rows[0][0] for name in _PRAGMAS if (rows := _query(connection, f"pragma {name}"))}
        # This one cannot be read, but it shows.
        pragmas["case_sensitive_like"] = 1 - _query(connection, "select 'a' like 'A'")[0][0]
        made = type(connection), list(files), sources, copies, detect_types, converters, pragmas
        return _connect, made, settings | instance_dict(connection), None, None, _configure

    added = ", ".join(sorted(_added_functions(connection) - _functions_of_every_connection()))
    loss = f"Workers lack what create_function added to it: {added}." if added else ""
    return Reopening(what, reduce, _READ_ONLY if sources else "Copied to each worker.", loss)


def _added_functions(connection: Any) -> set[str]:
    with contextlib.suppress(sys.modules["sqlite3"].OperationalError):  # This build cannot list them.
        rows = _query(connection, "select cast(name as blob) from pragma_function_list where not builtin")
        return {name.decode() for (name,) in rows}
    return set()


@functools.cache
def _functions_of_every_connection() -> set[str]:
    with contextlib.closing(sys.modules["sqlite3"].connect(":memory:")) as connection:
        return _added_functions(connection)


def _may_have_written(connection: Any, path: str) -> bool:
    has_journal = any(pathlib.Path(path + ending).exists() for ending in ("-journal", "-wal"))
    return bool(connection.total_changes) and has_journal


def _read_only_uri(path: str) -> str:
    """Return the URI that opens a database for reading.

    Every separator is escaped, since sqlite would take the server of a UNC path for an authority, and refuse it.
    """
    return f"file:{urllib.parse.quote(os.fsencode(path), safe='')}?mode=ro"


def _connect(
    cls: Any,
    names: list[str],
    sources: dict[str, Located],
    copies: dict[str, bytes],
    detect_types: int,
    converters: Any,
    pragmas: dict[str, int],
) -> Any:
    import sqlite3

    def address(name: str) -> str:
        return _read_only_uri(sources[name].verified()) if name in sources else ":memory:"

    sqlite3.converters.update(converters)
    connection = cls.__new__(cls)
    sqlite3.Connection.__init__(
        connection, address("main"), detect_types=detect_types, check_same_thread=False, uri=True
    )
    for name in names[1:]:
        connection.execute("attach ? as ?", (address(name), name))
    for name, content in copies.items():
        connection.deserialize(content, name=name)
    for name, value in pragmas.items():
        connection.execute(f"pragma {name} = {value:d}")
    return connection


def _configure(handle: object, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        setattr(handle, name, value)


def _plan_cursor(cursor: Any) -> Reopening:
    planned = _plan_connection(cursor.connection)
    if not planned.what:
        return planned
    settings = {"row_factory": cursor.row_factory, "arraysize": cursor.arraysize}
    what = planned.what.replace("connection to", "cursor on")
    return Reopening(
        what, lambda: (_open_cursor, (cursor.connection,), settings, None, None, _configure), _READ_ONLY, planned.loss
    )


def _open_cursor(connection: Any) -> Any:
    import sqlite3

    class Unstarted(sqlite3.Cursor):
        """The rows of a query that the kernel began cannot cross, and must not read as "no rows"."""

        def execute(self, *args: Any) -> Any:
            self.__class__ = Started  # type: ignore[assignment]
            return self.execute(*args)

        def _refuse(self, *args: Any, **options: Any) -> Any:
            raise sqlite3.ProgrammingError(
                "This cursor's query ran in the notebook, and its rows do not reach workers. "
                "Run .execute(...) inside the dataset, or keep the list from .fetchall()."
            )

        fetchone = fetchmany = fetchall = __next__ = _refuse

    class Started(sqlite3.Cursor):
        pass

    return Unstarted(connection)


REOPENERS: dict[str, Reopener] = {
    "sqlite3.Connection": _plan_connection,
    "sqlite3.Cursor": _plan_cursor,
}
