"""What a reopener answers with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbsafe.base.reductions import Reduction, Refusal


@dataclass(frozen=True)
class Reopening:
    """How to open a handle again in a worker, and what to tell the user about that."""

    # For the finding, as in "h5py dataset in data.h5". Empty for a handle that is not worth a word.
    what: str
    # None where the object pickles as it is, once the file inside it has been reopened.
    reduce: Callable[[], Reduction] | None
    outcome: str = "Reopened in each worker."
    # What the new handle will lack, if the old one shows that it has it.
    loss: str = ""


Reopener = Callable[[Any], Reopening | None]


def reopen_with(what: str, function: Callable[..., Any], *args: Any) -> Reopening:
    return Reopening(what, lambda: (function, args))


def refuse(what: str, reason: str, fix: str, command: str = "") -> Refusal:
    refusal = Refusal(what, reason, fix, rule="refused-handle")
    refusal.command = command
    return refusal


def unsaved(what: str, reason: str, fix: str, command: str = "") -> Refusal:
    """Refuse a handle that holds changes which its file does not."""
    refusal = refuse(what, reason, fix, command)
    refusal.holds_writes = True
    return refusal


def writable(what: str, how_to_read: str) -> Refusal:
    refusal = refuse(
        what,
        "It is open for writing, and a second writer in each worker could damage the file.",
        f"Close it, and if the dataset reads from it, open it with {how_to_read}. Write from the training loop.",
    )
    refusal.is_open_for_writing = refusal.holds_writes = True
    return refusal


def closed(name: object = None, *, is_true: bool = True) -> Reopening:
    return reopen_with("", ClosedHandle, name if isinstance(name, (str, bytes, int)) else None, is_true)


class ClosedHandle:
    """A handle that was closed already in the kernel, and is as closed in the worker."""

    closed = True

    def __init__(self, name: object, is_true: bool) -> None:
        self.name, self._is_true = name, is_true

    def __bool__(self) -> bool:
        return self._is_true

    def close(self) -> None:
        return

    def isopen(self) -> bool:
        return False

    def _refuse(self, *args: object) -> Any:
        raise ValueError(f"I/O operation on a closed handle{f' ({self.name})' if self.name else ''}")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __iter__ = __next__ = __len__ = __enter__ = _refuse
