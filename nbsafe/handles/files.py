"""Text and binary files, layer by layer, and thread locks."""

from __future__ import annotations

import gc
import io
import os
import stat
import threading
from typing import Any

from nbsafe.base.introspect import instance_dict, is_a
from nbsafe.base.reductions import PER_WORKER, set_attributes
from nbsafe.handles import descriptors
from nbsafe.handles.descriptors import Located
from nbsafe.handles.reopening import Reopener, Reopening, closed, refuse, reopen_with, writable

_BUFFERS = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
# Where the standard library's wrappers keep the file that they read from.
_INNER = ("fileobj", "_fp", "fp", "_fileobj", "_file", "file", "zip")


def raw_file(handle: object) -> io.FileIO | None:
    """Return the file on disk at the bottom of a stack of wrappers, if there is one."""
    for _ in range(12):
        if is_a(handle, io.FileIO) or handle is None:
            break
        if is_a(handle, io.TextIOWrapper):
            handle = vars(io.TextIOWrapper)["buffer"].__get__(handle)
        elif buffer := next((kind for kind in _BUFFERS if is_a(handle, kind)), None):
            handle = vars(buffer)["raw"].__get__(handle)
        else:
            attributes = instance_dict(handle)
            handle = next((attributes[name] for name in _INNER if attributes.get(name) is not None), None)
    return handle if is_a(handle, io.FileIO) else None  # type: ignore[return-value]


def describe(handle: object, kind: str) -> str:
    """Name a wrapper for a finding, having made sure that the file under it can be reopened."""
    raw = raw_file(handle)
    if raw is None or raw.closed:
        return ""
    what = f"{kind} {descriptors.shown(raw.name)}"
    _locate(raw, what)
    return what


def _locate(raw: io.FileIO, what: str) -> Located:
    mode = os.fstat(raw.fileno()).st_mode
    if not stat.S_ISREG(mode):
        kind = "socket" if stat.S_ISSOCK(mode) else "pipe" if stat.S_ISFIFO(mode) else "device"
        raise refuse(
            kind,
            f"A {kind} gives each byte to one reader, so it cannot be opened again in a worker.",
            "Read what it holds into a list or a file first, or open it inside the dataset's __iter__.",
        )
    if raw.writable():
        raise writable(what, 'mode "r" or "rb"')
    return descriptors.locate(raw.fileno(), what)


def _plan_raw(raw: io.FileIO) -> Reopening:
    if raw.closed:
        return closed(raw.name)
    what = f"file {descriptors.shown(raw.name)}"
    return reopen_with(what, _open_raw, _locate(raw, what), raw.name, raw.tell())


def _open_raw(located: Located, name: Any, position: int) -> io.FileIO:
    raw = io.FileIO(located.verified())
    raw.seek(position)
    if not isinstance(name, int):
        raw.name = name
    return raw


def _is_closed(wrapper: Any) -> bool:
    try:
        return bool(wrapper.closed)
    except ValueError:  # detached
        return True


def _plan_buffered(file: Any) -> Reopening:
    if _is_closed(file):
        return closed(getattr(raw_file(file), "name", None))
    what = describe(file, "file")
    state = instance_dict(file) or None, None, None, set_attributes
    return Reopening(what, lambda: (_open_buffered, (type(file), file.raw, file.tell()), *state))


def _open_buffered(cls: Any, raw: Any, position: int) -> Any:
    file = cls.__new__(cls)
    next(kind for kind in _BUFFERS if issubclass(cls, kind)).__init__(file, raw)
    file.seek(position)
    return file


def _plan_text(file: io.TextIOWrapper) -> Reopening:
    if _is_closed(file):
        return closed(getattr(raw_file(file), "name", None))
    what = describe(file, "text file")
    try:
        position = file.tell()
    except OSError:
        raise refuse(
            what or "text file",
            "It was left in the middle of a for loop or a next(), after which Python cannot tell its position.",
            "Read those lines with .readline(), or call .seek(0) on it.",
            "seek(0)",
        ) from None
    made = file.buffer, file.encoding, file.errors, _newline(file), position
    return Reopening(what, lambda: (_open_text, made, instance_dict(file) or None, None, None, set_attributes))


def _newline(file: io.TextIOWrapper) -> str | None:
    """Return the `newline` argument that a text file was opened with.

    It has no attribute, and is the string that the wrapper holds before its `errors`.
    """
    texts = [held for held in gc.get_referents(file) if type(held) is str]
    return texts[1] if len(texts) > 2 and texts[1] in ("", "\n", "\r", "\r\n") else None


def _open_text(buffer: Any, encoding: str, errors: str, newline: str | None, position: int) -> io.TextIOWrapper:
    file = io.TextIOWrapper(buffer, encoding, errors, newline)
    file.seek(position)
    return file


def _plan_lock(lock: object) -> Reopening:
    is_reentrant = type(lock).__name__ == "RLock"
    return Reopening("thread lock", lambda: (_new_lock, (is_reentrant,)), "Each worker gets a new lock of its own.")


def _new_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def _plan_socket(socket: Any) -> Reopening:
    if socket.fileno() < 0:
        return closed()
    raise refuse(
        "socket",
        "Workers that shared one connection would read each other's replies.",
        PER_WORKER,
    )


REOPENERS: dict[str, Reopener] = {
    "_io.FileIO": _plan_raw,
    "_io.BufferedReader": _plan_buffered,
    "_io.BufferedWriter": _plan_buffered,
    "_io.BufferedRandom": _plan_buffered,
    "_io.TextIOWrapper": _plan_text,
    "_thread.lock": _plan_lock,
    "_thread.RLock": _plan_lock,
    "_socket.socket": _plan_socket,
}
