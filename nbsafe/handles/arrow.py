"""pyarrow's files, its Parquet and IPC file readers, and safetensors files."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from nbsafe.handles import descriptors, noted_readers
from nbsafe.handles.descriptors import Located
from nbsafe.handles.reopening import Reopener, Reopening, closed, reopen_with, writable


def _plan_file(file: Any) -> Reopening:
    if file.closed:
        return closed()
    located = descriptors.locate(file.fileno(), "pyarrow file")
    what = f"pyarrow file {descriptors.shown(located.path)}"
    if file.writable():
        raise writable(what, 'mode "r"')
    opener = "memory_map" if type(file).__name__ == "MemoryMappedFile" else "OSFile"
    return reopen_with(what, _open_file, opener, located, file.tell())


def _open_file(opener: str, located: Located, position: int) -> Any:
    file = getattr(importlib.import_module("pyarrow"), opener)(located.verified(), "r")
    file.seek(position)
    return file


def _plan_reader(kind: str, reader: Any) -> Reopening:
    if getattr(reader, "closed", False):
        return closed()
    what, args, options = noted_readers.arguments_of(reader, kind)
    return reopen_with(what, noted_readers.open_with, type(reader), args, options)


def _plan_read_options(options: Any) -> Reopening:
    names = [name for name in dir(options) if not name.startswith("_")]
    return reopen_with("", noted_readers.open_with, type(options), (), {name: getattr(options, name) for name in names})


def _plan_safetensors(file: Any) -> Reopening:
    try:
        file.metadata()
    except Exception:  # This is the only way in which it shows that it is closed.
        return closed()
    what, args, options = noted_readers.arguments_of(file, "safetensors file")
    return reopen_with(what, _open_safetensors, args, options)


def _open_safetensors(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return importlib.import_module("safetensors").safe_open(*args, **options)


REOPENERS: dict[str, Reopener] = {
    "pyarrow.lib.MemoryMappedFile": _plan_file,
    "pyarrow.lib.OSFile": _plan_file,
    "pyarrow.lib.IpcReadOptions": _plan_read_options,
    "pyarrow.parquet.core.ParquetFile": functools.partial(_plan_reader, "Parquet file"),
    "pyarrow.ipc.RecordBatchFileReader": functools.partial(_plan_reader, "Arrow file reader"),
    # Its class is written in Rust, and has no module.
    "builtins.safe_open": _plan_safetensors,
}
