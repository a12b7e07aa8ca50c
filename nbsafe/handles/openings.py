"""The arguments with which a reader was opened, for the few that show neither their file nor their options.

Guessing an option would give other data in silence. So from the moment that such a library is imported, its
constructor notes what it was given. A reader from before that has no note, and is refused.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from nbsafe.base import introspect
from nbsafe.base.patching import Patches

# For each module: the class, and its methods that open.
NOTED = {
    "pyarrow.parquet.core": ("ParquetFile", ["__init__"]),
    "pyarrow.ipc": ("RecordBatchFileReader", ["__init__"]),
    "cv2": ("VideoCapture", ["__init__", "open"]),
    "safetensors": ("safe_open", ["__init__"]),
}
PATH_OPTIONS = ("source", "filename")


class Opening(NamedTuple):
    """The arguments with which a reader was opened."""

    args: tuple[Any, ...]
    options: dict[str, Any]
    # If its first argument named a file: the full path, and the device and inode that it had then.
    file: tuple[str, tuple[int, int]] | None


# By id, since not all of these can be weakly referred to. The next reader at that address replaces the note.
noted: dict[int, Opening] = {}


def note_constructor(patches: Patches, name: str, module: Any) -> None:
    patches.on_undo(noted.clear)
    # A class that cannot be changed in this release stays as it is, and its readers are refused.
    with contextlib.suppress(AttributeError, TypeError):
        cls = getattr(module, NOTED[name][0])
        for method in NOTED[name][1]:
            patches.set(cls, method, _noting(getattr(cls, method)))


def _noting(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def opener(self: Any, /, *args: Any, **options: Any) -> Any:
        # A class that does its work in `__new__` has an `__init__` that takes nothing.
        result = None if stock is object.__init__ else stock(self, *args, **options)
        source: Any = args[0] if args else next(filter(None, map(options.get, PATH_OPTIONS)), None)
        file = None
        if isinstance(source, (str, os.PathLike)) and options.get("filesystem") is None and os.path.isfile(source):
            status = os.stat(source)
            file = os.path.abspath(source), (status.st_dev, status.st_ino)
        noted[id(self)] = Opening(args, options, file)
        with contextlib.suppress(TypeError):
            introspect.forget_with(self, noted)
        return result

    return opener
