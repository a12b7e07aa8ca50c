"""In a child: run the top level of the user's own modules again, without emptying the files that it opens.

The kernel has run that code, so what it writes is there already, and may have grown since, as a log does.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

from nbsafe.patching import Patches


@contextlib.contextmanager
def files_spared() -> Iterator[None]:
    """Writes in the block are dropped. A file that is still open after it appends from then on."""
    sparing, patches = _SparingOpen(), Patches()
    patches.on_undo(sparing.end)
    for home in (builtins, io):
        patches.set(home, "open", sparing)
    try:
        yield
    finally:
        patches.undo()


class _SparingOpen:
    """No function, since a module may keep it as a class attribute, where the builtin would not be bound."""

    def __init__(self) -> None:
        self._stock, self._has_ended = builtins.open, False
        self._diverted: list[tuple[Any, str]] = []

    def __call__(self, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        is_written = set(mode) - set("bt") in ({"w"}, {"a"}) and "opener" not in options
        if self._has_ended or not (is_written and isinstance(file, (str, os.PathLike)) and os.path.isfile(file)):
            return self._stock(file, mode, *args, **options)
        options["opener"] = lambda *_: os.open(os.devnull, os.O_WRONLY)
        self._diverted.append((stream := self._stock(file, mode, *args, **options), os.path.abspath(file)))
        return stream

    def end(self) -> None:
        self._has_ended = True
        while self._diverted:
            stream, path = self._diverted.pop()
            with contextlib.suppress(OSError, ValueError):  # it is closed
                stream.flush()
                with self._stock(path, "ab") as real:
                    os.dup2(real.fileno(), stream.fileno(), inheritable=False)
