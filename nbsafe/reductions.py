"""The terms that the reducers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbsafe.introspect import instance_dict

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


class Call:
    """Loads as the result of `function(*args)`, called at that point of the stream."""

    __slots__ = ("args", "function")

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> Reduction:
        return self.function, self.args


def nothing(*loaded: object) -> None:
    """Takes arguments that are in the stream only for what loading them does."""


def blank(cls: Any) -> Any:
    """An instance whose `__init__` has not run."""
    return cls.__new__(cls)


def set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    """A reduction's state setter that asks the object nothing, so no `__getattr__` or `__setattr__` runs."""
    instance_dict(obj).update(attributes)
