"""duckdb connections, onnxruntime sessions and loguru's logger."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import Any

from nbsafe.base.origins import notebook
from nbsafe.handles import descriptors
from nbsafe.handles.descriptors import Located
from nbsafe.handles.reopening import Reopener, Reopening, closed, refuse, reopen_with, unsaved

_SETTINGS = "select name, value from duckdb_settings() where value is not null"
_SESSION_OPTIONS = (
    *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse", "execution_mode", "execution_order"),
    *(
        "graph_optimization_level",
        "inter_op_num_threads",
        "intra_op_num_threads",
        "log_severity_level",
        "use_deterministic_compute",
    ),
)


def _plan_duckdb(connection: Any) -> Reopening:
    def query(text: str) -> list[Any]:
        # A relation leaves the result of the user's last `execute` where it is.
        return connection.sql(text).fetchall()  # type: ignore[no-any-return]

    try:
        databases = query("select path, readonly from duckdb_databases() where not internal")
    except sys.modules["duckdb"].ConnectionException:
        return closed()
    path, is_read_only = databases[0]
    what = f"duckdb connection to {descriptors.shown(path) if path else 'memory'}"
    unseen = f"where not internal and (temporary or {not path})"
    held = query(f"select 1 from duckdb_tables() {unseen} union all select 1 from duckdb_views() {unseen}")
    if held or len(databases) > 1:
        raise unsaved(
            what,
            "It has tables, views or attached databases that only this connection sees.",
            "Write a function that connects and makes them, and pass that to nbsafe.per_worker. Or keep them in "
            "a file.",
        )
    if path and not is_read_only:
        raise unsaved(
            what,
            "It is open for writing, and duckdb then lets no other process open the file.",
            "Close it, and connect with read_only=True.",
        )
    located = descriptors.locate_named(path, what)[0] if path else None
    return Reopening(what, lambda: (_connect, (located, dict(query(_SETTINGS)))))


def _connect(located: Located | None, settings: dict[str, str]) -> Any:
    import duckdb

    connection = duckdb.connect(located.verified(), read_only=True) if located else duckdb.connect()
    for name, value in settings.items() - dict(connection.sql(_SETTINGS).fetchall()).items():
        # Some follow from others, or from the file, and cannot be set.
        with contextlib.suppress(duckdb.Error):
            connection.execute(f'set "{name}" = ?', [value])
    return connection


def _plan_session(session: Any) -> Reopening:
    held, what = vars(session), "onnxruntime session"
    model = held["_model_bytes"]
    if model is None:
        what += f" of {descriptors.shown(held['_model_path'])}"
        # It reads its file once and keeps no descriptor, so the file is looked for where the notebook has been.
        paths = {
            os.path.realpath(os.path.join(folder, held["_model_path"]))
            for folder in (os.getcwd(), *notebook.folders_visited)
        }
        if len(found := list(filter(os.path.isfile, paths))) != 1:
            raise refuse(
                what,
                "Its file is gone, or its path now fits two files.",
                "Make the session again, from the file's full path.",
            )
        model = Located.at(found[0])
    options = {name: getattr(session.get_session_options(), name) for name in _SESSION_OPTIONS}
    providers = [(name, session.get_provider_options().get(name, {})) for name in session.get_providers()]
    return reopen_with(what, _open_session, type(session), model, options, providers)


def _open_session(cls: Any, model: Located | bytes, values: dict[str, Any], providers: list[Any]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    for name, value in values.items():
        setattr(options, name, value)
    return cls(model.verified() if isinstance(model, Located) else model, options, providers=providers)


def _plan_logger(logger: Any) -> Reopening:
    """Say how to make a loguru logger again.

    Its sinks stay in the kernel, to which a worker sends its records. What `bind` and `opt` gave it goes along.
    """
    return reopen_with("", _make_logger, vars(logger)["_options"])


def _make_logger(options: tuple[Any, ...]) -> Any:
    logger = importlib.import_module("loguru").logger
    return type(logger)(vars(logger)["_core"], *options)


REOPENERS: dict[str, Reopener] = {
    **{f"{module}.DuckDBPyConnection": _plan_duckdb for module in ("_duckdb", "duckdb", "duckdb.duckdb")},
    "onnxruntime.capi.onnxruntime_inference_collection.InferenceSession": _plan_session,
    "loguru._logger.Logger": _plan_logger,
}
