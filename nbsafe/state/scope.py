"""Which imported state is watched, and which of it belongs to one process."""

from __future__ import annotations

import functools
import sys
import weakref

from nbsafe.base import introspect, libraries
from nbsafe.base.introspect import home_of, is_function, package_of
from nbsafe.graph import edges, kinds

_ITEMS_LOOKED_AT = 16


@functools.cache
def is_watched(module: str) -> bool:
    return not libraries.is_among(module, libraries.NOT_WATCHED)


@functools.cache
def holds_data(module: str) -> bool:
    """Return whether a module's values mean the same in another process. Of the others, only patches count."""
    return is_watched(module) and not libraries.is_among(module, libraries.OF_THE_PROCESS)


def is_foundation(package: str) -> bool:
    return package in libraries.FOUNDATIONS


def is_resource(value: object, depth: int = 2) -> bool:
    """Return whether a value is a thread, a lock, a pool or an event loop, or a plain container of nothing else."""
    if introspect.is_exactly(value, list, tuple, set, dict):
        held, _ = edges.contents(value, _ITEMS_LOOKED_AT)
        items = [item for step, _, item in held if step == "item" and item is not None]
        return bool(items) and depth > 0 and all(is_resource(item, depth - 1) for item in items)
    return not introspect.is_definition(value) and not libraries.RESOURCES.isdisjoint(kinds.lineage(type(value)))


def is_the_kernels(value: object) -> bool:
    """Return whether a value is a part of the kernel, of its debugger or of its logging."""
    home = introspect.module_name(value)
    if is_function(value):  # A wrapper claims the module of what it wraps.
        home = home_of(value)
    return package_of(home) in {*libraries.OF_THE_KERNEL, "logging"} and not kinds.is_stand_in(type(value))


def is_running(value: object) -> bool:
    """Return whether a value belongs to something that is at work here, such as a progress bar or a console.

    Such a thing writes to the kernel's streams, or its library keeps track of it by a weak reference.
    """
    if type(value) is weakref.ref:
        return not introspect.is_definition(value())
    return edges.holds(value, lambda held: held is sys.stdout or held is sys.stderr or _is_jupyters(held), 3)


def _is_jupyters(value: object) -> bool:
    return introspect.package_name(value) in ("ipykernel", "ipywidgets")
