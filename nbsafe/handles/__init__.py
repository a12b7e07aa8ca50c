"""Open handles, and how each is opened again in a worker.

A reopener takes a handle and gives a `Reopening`, gives None if the object needs no help, or raises a
`Refusal`. It only looks: the pre-run hook calls it too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.reductions import Reduction
from nbsafe.graph.kinds import lineage
from nbsafe.handles import (
    archives,
    arrow,
    engines,
    files,
    genomics,
    hdf5,
    lmdb,
    maps,
    media,
    netcdf,
    pillow,
    raster,
    sqlite,
)
from nbsafe.handles.reopening import Reopener, Reopening

__all__ = ["Reopening", "register_reopener", "reopener_for"]

# By the module and name of a class or of one of its bases, so that no library has to be imported.
_BUILT_IN: dict[str, Reopener] = {
    name: reopener
    for module in (files, archives, maps, sqlite, hdf5, netcdf, lmdb, raster, pillow, arrow, media, genomics, engines)
    for name, reopener in module.REOPENERS.items()
}
_registered: dict[int, tuple[type, Reopener]] = {}


def register_reopener(cls: type, reopener: Callable[[Any], tuple[Callable[..., Any], tuple[Any, ...]]]) -> None:
    """Teach nbsafe to give each worker its own instance of `cls`, or of a subclass.

    `reopener(handle)` runs in the kernel when an epoch starts and returns `(function, args)`; each worker
    then calls `function(*args)`. If `reopener` raises, the handle is refused with that message.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_reopener needs a class as its first argument, not {type(cls).__name__}")
    if not callable(reopener):
        raise TypeError(f"register_reopener needs a function as its second argument, not {type(reopener).__name__}")

    def plan(handle: object) -> Reopening:
        def reduce() -> Reduction:
            recipe = reopener(handle)
            if not (isinstance(recipe, tuple) and len(recipe) == 2 and callable(recipe[0])):
                raise TypeError(f"its reopener must return (function, args), not {type(recipe).__name__}")
            return recipe[0], tuple(recipe[1])

        return Reopening(introspect.short_name(handle), reduce)

    _registered[id(cls)] = cls, plan


def reopener_for(cls: type) -> Reopener | None:
    for base, name in zip(introspect.mro(cls), lineage(cls), strict=True):
        if id(base) in _registered:
            return _registered[id(base)][1]
        if name in _BUILT_IN:
            return _BUILT_IN[name]
    return None


def is_registered(cls: type) -> bool:
    return any(id(base) in _registered for base in introspect.mro(cls))
