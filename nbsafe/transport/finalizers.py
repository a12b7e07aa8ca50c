"""Keep all that loading a payload makes from ever being finalized, as a forked worker's inherited objects never are.

A `__del__` or a `weakref.finalize` may delete the folder that the notebook's object still uses. Python finalizes an
object at most once (PEP 442), so each is finalized as it arrives, by a `__del__` that does nothing. What a worker makes
later, for itself, is finalized as usual, unless it is a `weakref.finalize` on an object of the user's that lives to the
end of the job. That one may name the notebook's folder as well as the worker's own.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import util
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import MISSING
from nbsafe.base.reductions import nothing
from nbsafe.state import places

# While a payload loads: for each class whose `__del__` is switched off, by its id, the class and its own entry.
_paused: dict[int, tuple[type, object]] | None = None
# The handles that reopeners have opened meanwhile. Those are the worker's own, and must be closed.
_opened: list[object] = []
# In the kernel, each loader that pins memory loads its batches in a thread of its own.
_swapping = threading.RLock()


@contextlib.contextmanager
def disarmed() -> Iterator[None]:
    """Disarm the finalizers of all that the block makes."""
    global _paused
    if _paused is not None:
        yield
        return
    registries = [weakref.finalize._registry, util._finalizer_registry]  # type: ignore[attr-defined]
    earlier, registered, _paused = _finalizable(), [set(each) for each in registries], {}
    # This is how Python turns these off as it exits. It also covers an object that is dropped during the load.
    weakref.finalize._shutdown = True  # type: ignore[attr-defined]
    try:
        yield
    finally:
        weakref.finalize._shutdown = False  # type: ignore[attr-defined]
        for registry, known in zip(registries, registered, strict=True):
            for key in [key for key in registry.keys() - known if not isinstance(key, introspect.Forgetting)]:
                del registry[key]
        spared = {*map(id, earlier), *map(id, _opened)}
        for obj in _finalizable():
            if id(obj) not in spared:
                pause(type(obj))
                ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(obj))
        for cls, own in _paused.values():
            places.write(cls, "__del__", own)
        _paused = None
        _opened.clear()


def pause(cls: object) -> None:
    """Switch a class's `__del__` off until the load is over, since a `__setstate__` may make and drop an instance."""
    if _paused is not None and isinstance(cls, type) and id(cls) not in _paused and _has_finalizer(cls):
        _paused[id(cls)] = cls, introspect.class_dict(cls).get("__del__", MISSING)
        places.write(cls, "__del__", nothing)


def opened_here(function: Callable[..., Any], *arguments: Any) -> Any:
    """Open a handle, whose finalizer is to run as usual."""
    handle = function(*arguments)
    if _paused is not None:
        _opened.append(handle)
    return handle


def for_the_kernel(obj: object, reduced: Any, reducers: Mapping[type, Any]) -> Any:
    """Change the reduction of an object in a batch, so that its copy in the kernel is never finalized.

    The object that it copies is finalized, in the worker or in the notebook, and once is enough to delete a file.
    """
    if not _has_finalizer(type(obj)):
        return reduced
    if reduced is NotImplemented:
        reducer = reducers.get(type(obj))
        reduced = reducer(obj) if reducer else obj.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return (_made_disarmed, reduced[:2], *reduced[2:]) if type(reduced) is tuple else reduced


def _made_disarmed(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    if not _has_finalizer(cls := type(made := make(*arguments))):
        return made
    with _swapping:
        own = introspect.class_dict(cls).get("__del__", MISSING)
        try:
            places.write(cls, "__del__", nothing)
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(made))
        finally:
            places.write(cls, "__del__", own)
    return made


def drop_those_of_the_users() -> None:
    """At a job's end: forget each `weakref.finalize` of the user's objects, as a forked worker's exit does."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        if (
            not isinstance(finalizer, introspect.Forgetting)
            and (held := finalizer.peek())
            and origins.is_users_code(type(held[0]))
        ):
            finalizer.detach()


def _has_finalizer(cls: type) -> bool:
    return introspect.class_attribute(cls, "__del__") is not MISSING and not introspect.is_compiled(cls)


def _finalizable() -> list[object]:
    """Return the objects that have a `__del__`. A warm worker has frozen all that is older than its job."""
    found = gc.get_objects()
    classes = list(map(type, found))
    # By id, since a metaclass may forbid hashing.
    wanted = {key for key, cls in dict(zip(map(id, classes), classes, strict=True)).items() if _has_finalizer(cls)}
    return list(itertools.compress(found, map(wanted.__contains__, map(id, classes)))) if wanted else []
