"""Which file a descriptor or a library's handle really has open.

The name that a handle remembers may be relative to a folder that the notebook has left, or may lead to a
newer file by now. Reopening that would give workers other data than the kernel reads.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import stat
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from nbsafe.base.origins import notebook
from nbsafe.base.reductions import Refusal
from nbsafe.handles.reopening import refuse

# The C runtime's limit. It cannot list the open ones.
_MOST_WINDOWS_DESCRIPTORS = 8192
_look = threading.local()


@dataclass(frozen=True)
class Located:
    """A path, and the file that it led to when the kernel looked."""

    path: str
    identity: tuple[int, int]

    @classmethod
    def at(cls, path: str) -> Located:
        status = os.stat(path)
        return cls(path, (status.st_dev, status.st_ino))

    def verified(self) -> str:
        """Return the path, for a worker to open."""
        if Located.at(self.path) != self:
            raise OSError(f"{self.path} was replaced by another file while the workers were starting")
        return self.path


if sys.platform == "win32":
    import msvcrt

    def path_of(descriptor: int) -> str:
        buffer = ctypes.create_unicode_buffer(32768)
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        if not ctypes.windll.kernel32.GetFinalPathNameByHandleW(handle, buffer, len(buffer), 0):
            raise ctypes.WinError()
        path = buffer.value.replace("\\\\?\\UNC\\", "\\\\")
        return path.removeprefix("\\\\?\\") if len(path) < 260 else path

    def is_writable(descriptor: int) -> bool:
        basic_information = (ctypes.c_uint32 * 14)()
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        ctypes.windll.ntdll.NtQueryObject(handle, 0, basic_information, ctypes.sizeof(basic_information), None)
        return bool(basic_information[1] & 0x6)  # granted FILE_WRITE_DATA or FILE_APPEND_DATA

    def _candidates() -> list[int]:
        return list(range(_MOST_WINDOWS_DESCRIPTORS))

else:
    import fcntl

    def path_of(descriptor: int) -> str:
        if sys.platform == "darwin":
            return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return os.readlink(f"/proc/self/fd/{descriptor}").removesuffix(" (deleted)")

    def is_writable(descriptor: int) -> bool:
        return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY

    def _candidates() -> list[int]:
        return [int(name) for name in os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")]


def open_descriptors() -> Iterator[tuple[int, os.stat_result]]:
    for descriptor in _candidates():
        with contextlib.suppress(OSError):
            yield descriptor, os.fstat(descriptor)


def open_files() -> list[tuple[int, str]]:
    if getattr(_look, "files", None):
        return _look.files  # type: ignore[no-any-return]
    found = []
    for descriptor, status in open_descriptors():
        if stat.S_ISREG(status.st_mode):
            with contextlib.suppress(OSError):
                found.append((descriptor, os.path.normcase(path_of(descriptor))))
    if hasattr(_look, "files"):
        _look.files = found
    return found


@contextlib.contextmanager
def one_look() -> Iterator[None]:
    """List the open files at most once in this block, since a dataset may hold a thousand handles."""
    _look.files = None
    try:
        yield
    finally:
        vars(_look).pop("files", None)


def locate(descriptor: int, what: str) -> Located:
    try:
        path = path_of(descriptor)
        if os.path.samestat(os.stat(path), os.fstat(descriptor)):
            return Located.at(path)
    except OSError:
        pass
    raise gone(what)


def gone(what: str) -> Refusal:
    return refuse(
        what,
        "Its file was deleted or replaced after it was opened, so workers would not read what the notebook reads.",
        "Open the file again, by running the cell that made this object.",
    )


def locate_named(name: str, what: str) -> tuple[Located, bool]:
    """Return the open file that a library knows by `name`, and whether this process has it open for writing."""
    folders = [os.getcwd(), *notebook.folders_visited]
    paths = {os.path.normcase(os.path.realpath(os.path.join(folder, name))) for folder in folders}
    files = open_files()
    ending = os.sep + os.path.normcase(os.path.normpath(name))
    matches = [(d, path) for d, path in files if path in paths] or [(d, p) for d, p in files if p.endswith(ending)]
    found = {locate(descriptor, what) for descriptor, _ in matches}
    if not matches:
        # The library keeps no descriptor that can be seen, as on Windows, where an open file stays in place.
        found = {Located.at(path) for path in paths if os.path.isfile(path)}
    if not found:
        raise gone(what)
    if len(found) > 1:
        raise refuse(
            what,
            f"It was opened by a relative path, which now fits {' and '.join(sorted(f.path for f in found))}.",
            "Open it by its full path: os.path.abspath(...).",
        )
    return found.pop(), any(is_writable(descriptor) for descriptor, _ in matches)


def shown(name: object) -> str:
    """Return a file's name as a finding gives it."""
    if isinstance(name, (str, bytes, os.PathLike)):
        return os.path.basename(os.fsdecode(name).rstrip("/\\"))
    return "an unnamed file"
