"""In a child: run the top level of the user's own modules again, and keep it from changing files that exist.

The kernel has run that code, so what it writes is there already. It may have grown since, as a log does, and
a folder that it clears may hold checkpoints by now. What the code makes anew is its own, and works as usual.
"""

from __future__ import annotations

import builtins
import contextlib
import inspect
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nbsafe import modules
from nbsafe.patching import Patches

Stock = Callable[..., Any]
_GO_BETWEENS = (__name__, "os", "pathlib", "shutil")


@contextlib.contextmanager
def files_spared() -> Iterator[None]:
    """A file that is opened for writing in the block, and still open after it, is appended to from then on."""
    guard, patches = _Guard(), Patches()
    patches.on_undo(guard.end)
    for owner, names, around in (
        (builtins, ["open"], guard.open),
        (io, ["open"], guard.open),
        (os, ["open"], guard.create),
        (os, ["mkdir"], guard.make_folder),
        (os, ["remove", "unlink", "rmdir", "truncate"], guard.remove),
        (shutil, ["rmtree"], guard.remove),
        (os, ["rename", "replace"], guard.move),
        (sys.modules.get("torch"), ["save"], guard.save),
    ):
        for name in names if owner else ():
            patches.set(owner, name, _Detour(getattr(owner, name), around, guard))
    try:
        yield
    finally:
        patches.undo()


class _Detour:
    """A module may keep it for good, also as a class attribute, where a function would be bound."""

    def __init__(self, stock: Stock, around: Stock, guard: _Guard) -> None:
        self._stock, self._around, self._guard = stock, around, guard

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self._guard.has_ended or any(options.get(name) for name in options if "dir_fd" in name):
            return self._stock(*args, **options)
        try:
            call = inspect.signature(self._stock).bind(*args, **options)
        except (TypeError, ValueError):
            return self._stock(*args, **options)
        # However the caller spelled them, the paths now come first and by position.
        return self._around(self._stock, *call.args, **call.kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)


class _Guard:
    def __init__(self) -> None:
        self.has_ended = False
        self._made: set[Path] = set()
        self._diverted: list[tuple[Any, str]] = []

    def open(self, stock: Stock, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        is_spared = set(mode) & set("wax") and self._is_old(file) and os.path.isfile(file)
        if not is_spared or {"a", "+"} <= set(mode) or "opener" in options:
            return stock(file, mode, *args, **options)
        if "+" in mode:  # its writer may read back what it wrote, as zipfile does
            return stock(file, mode, *args, opener=_scratch_file, **options)
        stream = stock(file, mode, *args, opener=lambda *_: os.open(os.devnull, os.O_WRONLY), **options)
        self._diverted.append((stream, os.path.abspath(file)))
        return stream

    def create(self, stock: Stock, path: Any, flags: int, *args: Any, **options: Any) -> Any:
        is_emptied = self._is_old(path) and flags & os.O_TRUNC and os.path.isfile(path) and _is_users_call()
        return _scratch_file() if is_emptied else stock(path, flags, *args, **options)

    def make_folder(self, stock: Stock, path: Any, *args: Any, **options: Any) -> Any:
        return None if self._is_old(path) and _is_users_call() else stock(path, *args, **options)

    remove = make_folder

    def move(self, stock: Stock, source: Any, target: Any, **options: Any) -> None:
        is_source_old, is_target_old = self._is_old(source), self._is_old(target)
        if not (is_source_old or is_target_old) or not _is_users_call():
            stock(source, target, **options)
        elif not is_source_old:
            with contextlib.suppress(OSError):
                shutil.rmtree(source) if os.path.isdir(source) else os.remove(source)

    def save(self, stock: Stock, value: Any, f: Any, *args: Any, **options: Any) -> Any:
        return None if self._is_old(f) else stock(value, f, *args, **options)

    def end(self) -> None:
        self.has_ended = True
        while self._diverted:
            stream, path = self._diverted.pop()
            with contextlib.suppress(OSError, ValueError):  # it is closed
                stream.flush()
                with open(path, "ab") as real:
                    os.dup2(real.fileno(), stream.fileno(), inheritable=False)

    def _is_old(self, name: object) -> bool:
        """Whether something was there before the block. A path that is free now counts as made from here on."""
        if not isinstance(name, (str, os.PathLike)):
            return False
        path = Path(os.path.abspath(os.fsdecode(name)))
        if not os.path.lexists(path):
            self._made.add(path)
        return self._made.isdisjoint((path, *path.parents))


def _scratch_file(*_: object) -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _is_users_call() -> bool:
    """A library must be able to remove its own lock files."""
    frame: Any = sys._getframe()
    while str(name := frame.f_globals.get("__name__")).partition("._")[0] in _GO_BETWEENS:
        frame = frame.f_back
    return modules.is_editable(str(name))
