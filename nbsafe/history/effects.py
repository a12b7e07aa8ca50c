"""What a statement does to the world outside the notebook's names, seen while it runs.

A name such as `download` says little: `MNIST(root, download=True)` only reads once the files are there. So files,
connections and programs are seen through Python's audit events. A C library opens files without an event, so the
files that a statement names are looked at after it.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import stat
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafe import modules
from nbsafe.origins import notebook
from nbsafe.patching import Patches

_LISTINGS = "os.listdir", "os.scandir"
_READS = frozenset({"open", "sqlite3.connect", *_LISTINGS})
_WRITES = frozenset({"os.rename", "os.remove", "os.rmdir", "os.symlink", "os.link", "os.truncate"})
_OUTSIDE = {
    "socket.connect": "network",
    "urllib.Request": "network",
    "subprocess.Popen": "program",
    "os.system": "program",
    "tempfile.mkdtemp": "temporary",
}
_EVENTS = frozenset({*_READS, *_WRITES, *_OUTSIDE})
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_FILES = 16
# These stand in for a file's earlier stamp.
_EMPTIED, _NEW_LOG = (-1, -1), (-2, 0)


@dataclass
class Effects:
    """What the user's code did during a block."""

    started: float = field(default_factory=time.time)
    # Of "read", "network", "program", "picture", "output", "temporary", and "cache" for a library's own cache.
    kinds: set[str] = field(default_factory=set)
    # The files that the block left changed, made or removed. It is filled as the block ends.
    written: list[str] = field(default_factory=list)
    # How the first few files and folders that it read stood, by their paths as they were spelled.
    inputs: dict[str, tuple[int, int] | None] = field(default_factory=dict)
    # How each file stood before it was first opened for writing, moved or removed.
    _before: dict[str, tuple[int, int] | None] = field(default_factory=dict)

    def add_named_files(self, texts: Iterable[str]) -> None:
        """Look at those of these strings that name a file, which compiled code may have read or written."""
        for text in texts:
            with contextlib.suppress(OSError, ValueError):
                if (
                    "." in os.path.basename(text)
                    and not text.startswith(("//", "\\\\"))
                    and stat.S_ISREG((status := os.stat(text)).st_mode)
                ):
                    self.kinds.add("read")
                    if status.st_mtime > self.started:
                        self.written.append(text)
                    self.inputs.setdefault(text, modules.stamp_of(text))

    @property
    def has_written(self) -> bool:
        """Whether it left a file changed.

        A file that came and went, a new folder and a log that was only opened do not count.
        """
        return bool(self.written)

    @property
    def has_run_a_program(self) -> bool:
        return "program" in self.kinds

    @property
    def has_downloaded(self) -> bool:
        """Whether it used the network for more than a library's cache.

        `from_pretrained` asks a server whether its cache is current, and a script will read that same cache.
        """
        return "network" in self.kinds and "cache" not in self.kinds


# Those of the blocks that are running, the innermost last.
running: list[Effects] = []
# The folders that the notebook has given to a library as its cache.
caches_given: set[str] = set()


@contextlib.contextmanager
def watching() -> Iterator[Effects]:
    """Yield the effects of the user's code in this block, which are complete once it ends."""
    start_listening()
    running.append(effects := Effects())
    try:
        yield effects
    finally:
        running[:] = [other for other in running if other is not effects]
        for path, before in effects._before.items():
            now = modules.stamp_of(path)
            if now != before and not (before == _NEW_LOG and (not now or not now[1])):
                effects.written.append(path)


@contextlib.contextmanager
def noting_prints(effects: Effects) -> Iterator[None]:
    """Note whether this block prints anything, as `table.info()` does."""
    patches, write = Patches(), sys.stdout.write

    def write_and_note(text: str) -> int:
        effects.kinds.add("output")
        return write(text)

    with contextlib.suppress(AttributeError, TypeError):  # A stream that is written in C may take no attribute.
        patches.set(sys.stdout, "write", write_and_note)
    try:
        yield
    finally:
        patches.undo()


@functools.cache
def start_listening() -> None:
    """Add the audit hook. Python cannot remove one, so it stays, and returns at once outside `watching`."""
    sys.addaudithook(_on_event)


def _on_event(event: str, details: tuple[Any, ...]) -> None:
    if event in _EVENTS and running:
        with contextlib.suppress(Exception):
            _note(running[-1], event, details)


def _note(effects: Effects, event: str, details: tuple[Any, ...]) -> None:
    if event in _OUTSIDE:
        if _is_the_users_doing():
            effects.kinds.add(_OUTSIDE[event])
        return
    if not isinstance(subject := details[event in ("os.rename", "os.symlink", "os.link")], (str, bytes, os.PathLike)):
        return
    path = os.fsdecode(subject)
    flags = details[2] if event == "open" else 0
    is_write = event in _WRITES or flags & (os.O_WRONLY | os.O_RDWR)
    if len(effects._before) > _MOST_FILES or (len(effects.inputs) > _MOST_FILES and not is_write):
        return
    if path.startswith(_caches()) or (
        caches_given and (os.path.abspath(path) + os.sep).startswith(tuple(caches_given))
    ):
        effects.kinds.update(("cache", "read"))
    elif (
        path.startswith(("/proc/", "/sys/", "/dev/"))
        or (path.endswith(".py") and not is_write)
        or not _is_the_users_doing()
    ):
        return
    elif is_write:
        before = modules.stamp_of(path)
        if before and flags & os.O_TRUNC:
            before = _EMPTIED
        elif not before and flags & os.O_APPEND:
            before = _NEW_LOG
        effects._before.setdefault(os.path.abspath(path), before)
    elif not modules.is_installed_file(path):
        effects.kinds.add("read")
        stamp = modules.stamp_of(path)
        if stamp and event in _LISTINGS:
            stamp = stamp[0], time.time_ns()
        # A database's stamp changes with its journal.
        effects.inputs.setdefault(path, None if event == "sqlite3.connect" else stamp)


def has_changed(path: str, stamp: tuple[int, int]) -> bool:
    """Whether an input would now give other data. A folder's stamp is its own time, and that of its listing.

    Checkpoints and notebooks are saved beside the data, so in a folder only new files of its usual kind count.
    """
    now = modules.stamp_of(path)
    if not now or not os.path.isdir(path):
        return now != stamp
    if now[0] == stamp[0]:
        return False
    older, newer = collections.Counter[str](), set()
    with contextlib.suppress(OSError):
        for entry in os.scandir(path):
            if entry.is_file() and (kind := os.path.splitext(entry.name)[1]) not in (".py", ".ipynb"):
                if entry.stat().st_ctime_ns > stamp[1]:
                    newer.add(kind)
                else:
                    older[kind] += 1
    return any(kind in newer for kind, _ in older.most_common(1))


def _caches() -> tuple[str, ...]:
    chosen = map(os.environ.get, ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"))
    return (os.path.join(os.path.expanduser("~"), ".cache"), *filter(None, chosen))


def _is_the_users_doing() -> bool:
    """Whether a cell or the top level of a user's module caused the event, and not a library's import or nbsafe."""
    frame: Any = sys._getframe(3)
    while frame is not None and frame.f_globals is not notebook.namespace:
        file = frame.f_code.co_filename
        if file.startswith(("<frozen importlib", _OWN_FOLDER)):
            return False
        if frame.f_code.co_name == "<module>":
            return not modules.is_installed_file(file) and not file.startswith("<frozen")
        frame = frame.f_back
    return frame is not None or threading.current_thread().name.startswith("ThreadPoolExecutor")
