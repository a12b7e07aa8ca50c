"""`nbsafe.per_worker`: a stand-in that makes its object on first use, once in each process."""

from __future__ import annotations

import copy
import os
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import lazy_object_proxy

from nbsafe.base import origins
from nbsafe.graph import generators

Made = TypeVar("Made")


def per_worker(factory: Callable[..., Made], /, *args: Any, **kwargs: Any) -> Made:
    """Return a stand-in for `factory(*args, **kwargs)`, which each process calls for itself when it first uses the
    object.

    Attributes that are assigned to the stand-in are assigned in every process. What a method call changes stays in the
    process that called it, so do such set-up inside the factory.
    """
    if not callable(factory):
        kind = type(factory).__name__
        raise TypeError(f"per_worker needs what makes the object, not the {kind} itself: per_worker({kind}, ...).")
    caller = sys._getframe(1)
    file, line = caller.f_code.co_filename, caller.f_lineno
    place = origins.place(file, line) or f"{os.path.basename(file)}, line {line}"
    return StandIn(Recipe(factory, args, kwargs, place))


# Checkpoints name these two classes and hold these fields, so they are a part of the stored format.
@dataclass
class Recipe:
    """How to make the object, and the attributes that were assigned to it since."""

    factory: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: str
    attributes: dict[str, Any] = field(default_factory=dict)

    def __call__(self) -> Any:
        try:
            made = self.factory(*self.args, **self.kwargs)
        except Exception as error:
            name = getattr(self.factory, "__qualname__", type(self.factory).__name__)
            note = f"It was raised by {name}, which nbsafe.per_worker was given in {self.place}."
            # `hasattr` and `getattr` with a default would take an AttributeError for an answer, and hide the failure.
            if isinstance(error, AttributeError):
                raise RuntimeError(f"{error}\n{note}") from error
            error.add_note(note)
            raise
        for name, value in self.attributes.items():
            setattr(made, name, value)
        if generators.watch_inside is not None:
            generators.watch_inside(made, self.place)
        return made


class StandIn(lazy_object_proxy.Proxy):  # type: ignore[misc]
    """A proxy that follows its recipe on first use, and pickles as that recipe."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        _stand_ins[id(self)] = self

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)
        self.__factory__.attributes[name] = value

    def __next__(self) -> Any:
        return next(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return StandIn, (self.__factory__,)

    def __deepcopy__(self, memo: dict[int, Any]) -> StandIn:
        return StandIn(copy.deepcopy(self.__factory__, memo))


_stand_ins: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()
# The parent's objects. Collecting one in a child could close a connection that the parent still uses.
_inherited: list[object] = []


def _forget_after_fork() -> None:
    for stand_in in list(_stand_ins.values()):
        if stand_in.__resolved__:
            _inherited.append(stand_in.__wrapped__)
            vars(lazy_object_proxy.Proxy)["__wrapped__"].__delete__(stand_in)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
