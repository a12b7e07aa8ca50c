"""The terms that the reducers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from nbsafe.base.introspect import instance_dict

Reduction = tuple[Any, ...]
# As a fix, a finding replaces this sentence by the user's own line with the cure in it.
PER_WORKER = "Make it once in each process, with nbsafe.per_worker(...)."


class Refusal(Exception):
    """An object cannot cross to another process."""

    def __init__(self, what: str, reason: str, fix: str, rule: str = "cannot-cross") -> None:
        super().__init__(f"{what}: {reason}")
        self.what, self.reason, self.fix, self.rule = what, reason, fix, rule
        # With these, a finding can give the fix as code. The command is a call of one of the object's methods.
        self.command, self.is_open_for_writing = "", False
        # It is open for writing or has changes pending, so opening it again could lose or miss data.
        self.holds_writes = False


class Call:
    """Loads as the result of `function(*args)`, called at that point of the stream."""

    __slots__ = ("args", "function")

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> Reduction:
        return self.function, self.args


class Later:
    """Calls `make()` when its turn in the pickle comes, and has the result loaded there."""

    def __init__(self, make: Callable[[], object]) -> None:
        self.make = make

    def __reduce__(self) -> Reduction:
        return nothing, (self.make(),)


class Dispensable(NamedTuple):
    """A part of a pickle that may be left out next time, if something in it cannot cross."""

    key: object
    content: object


def nothing(*loaded: object) -> None:
    """Ignore arguments that are in the stream only for what loading them does."""


def blank(cls: Any) -> Any:
    """Make an instance whose `__init__` has not run."""
    return cls.__new__(cls)


def set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    """Set a reduction's state without asking the object, so no `__getattr__` or `__setattr__` runs."""
    instance_dict(obj).update(attributes)
