"""Notice what an object's own pickle leaves out, though it raises no error.

A library's class decides what its pickle holds. It knows nothing of an attribute that the user has added, and it
may drop a pointer along with all that lies behind it. Loading a copy in the kernel to see what is left would run
the library's code on the user's files. So the kernel sends along what it expects, and the worker, which loads the
object anyway, compares. Added attributes and settings are put back.
An object with another length can only be reported.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Collection, Iterator
from typing import Any

from nbsafe.base import introspect, origins, receiver
from nbsafe.base.introspect import MISSING, class_attribute, code_names, instance_dict, is_a, is_function
from nbsafe.base.reductions import Call, Refusal
from nbsafe.graph import edges
from nbsafe.graph.walk import Reach
from nbsafe.state import scope
from nbsafe.transport import objects
from nbsafe.transport.reach import stamp

_MOST_MEASURED = 64


class Watch:
    """Gathers what a worker should find in the objects of one pickle."""

    def __init__(self) -> None:
        self.measured: list[tuple[object, int]] = []
        self._expected: list[tuple[object, dict[str, Any], dict[str, Any]]] = []
        # For each class: what `_names_in_hooks` and `_settings_of` gave.
        self._classes: dict[int, tuple[set[str] | None, list[str]]] = {}

    def consider(self, obj: Any) -> None:
        """Note an object's added attributes, its settings in compiled code, and perhaps its length."""
        cls = type(obj)
        if id(cls) not in self._classes:
            self._classes[id(cls)] = _names_in_hooks(cls), _settings_of(obj)
        handled, names = self._classes[id(cls)]
        if handled is None:
            return
        added = {k: v for k, v in instance_dict(obj).items() if k not in handled and _is_added(cls, k, v)}
        if added or names:
            self._expected.append((obj, added, _read(obj, names)))
        if len(self.measured) < _MOST_MEASURED and hasattr(cls, "__len__") and _holds_a_pointer(obj):
            with contextlib.suppress(Exception):
                self.measured.append((obj, len(obj)))

    def comparison(self) -> Call:
        """Return what makes the comparison. It is pickled last, when all of its objects are in the pickle."""
        return Call(_compare, self._expected.copy(), self.measured.copy())


def _names_in_hooks(cls: type) -> set[str] | None:
    """Return the words in a library's pickling methods. None with no such methods, or with the user's own."""
    hooks = objects.overrides(cls, "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
    if not hooks or any(map(origins.is_users_code, hooks)) or introspect.package_name(cls) == "nbsafe":
        return None
    return {word for hook in hooks for f in introspect.functions_in(hook) for word in code_names(f.__code__).words}


def _settings_of(obj: object) -> list[str]:
    """Return the plain attributes of a compiled object that can change, and that saves its own state."""
    names: list[str] = []
    for base in introspect.mro(type(obj)):
        entries = introspect.class_dict(base)
        # One that hashes by its value cannot change.
        saves_itself = "__getstate__" in entries and not entries.get("__hash__")
        if saves_itself and introspect.is_compiled(base) and not scope.is_foundation(introspect.package_name(base)):
            names += [name for name, member in entries.items() if name[0] != "_" and inspect.isdatadescriptor(member)]
    return list(_read(obj, names))


def _read(obj: object, names: Collection[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        with contextlib.suppress(Exception):
            if introspect.is_exactly(value := getattr(obj, name), bool, int, float, str):
                found[name] = value
    return found


def frozen_globals(reach: Reach) -> Iterator[tuple[str, Refusal]]:
    """Yield each global that has been given another value since numba compiled it into a function in reach."""
    for node in reach.nodes:
        if introspect.package_name(node.obj) != "numba" or node.is_dormant:
            continue
        # numba keeps the code that it compiled, unless that came from its cache on disk.
        with contextlib.suppress(AttributeError):
            function = node.obj.py_func
            now = function.__globals__ | dict(introspect.closure(function))
            blocks = [b for each in node.obj.overloads.values() for b in each.type_annotation.blocks.values()]
            for load in (getattr(statement, "value", MISSING) for block in blocks for statement in block.body):
                is_read = introspect.short_name(load) in ("Global", "FreeVar") and load.name in now
                if is_read and load.value is not now[load.name] and stamp(load.value) != stamp(now[load.name]):
                    reason = f"numba compiled an earlier value into {function.__name__}, and workers compile today's."
                    yield load.name, Refusal("", reason, f"Call {function.__name__}.recompile().", "uncarried-state")


def properties_left_without(obj: Any, words: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the properties among `words` that read what a library's `__getstate__` drops, each with that attribute."""
    cls = type(obj)
    named = _named_by_getstate(obj)
    if not named or _names_in_hooks(cls) is None:
        return
    # One that a method assigns may be made again on first use.
    for base in introspect.mro(cls):
        for name, member in introspect.class_dict(base).items():
            if name not in ("__init__", "__getstate__"):
                for function in introspect.functions_in(member)[:1]:
                    named -= code_names(function.__code__).attribute_writes
    for name in sorted(words):
        getter = getattr(member, "fget", None) if type(member := class_attribute(cls, name)) is property else None
        if is_function(getter):
            yield from ((name, part) for part in named.intersection(getter.__code__.co_names) if _drops(obj, part))


def _named_by_getstate(obj: object) -> set[str]:
    """Return the attributes that are set, and that a `__getstate__` in Python mentions."""
    hooks = introspect.functions_in(class_attribute(type(obj), "__getstate__"))
    return {
        name for hook in hooks for name in code_names(hook.__code__).words if instance_dict(obj).get(name) is not None
    }


def _drops(obj: Any, name: str) -> bool:
    return type(state := obj.__getstate__()) is dict and state.get(name) is None


def _is_added(cls: type, name: Any, value: object) -> bool:
    """Whether to send an attribute along. A plain value costs nothing to send twice, and the rest must be foreign."""
    if type(name) is not str or name.startswith("_") or class_attribute(cls, name) is not MISSING:
        return False
    if edges.is_plain(value, depth=2):
        return True
    methods = (m for base in introspect.mro(cls) for m in introspect.methods(base) if name in m.__code__.co_names)
    is_assigned = any(name in code_names(method.__code__).attribute_writes for method in methods)
    return not is_assigned and not _holds_a_pointer(value)


def _holds_a_pointer(obj: object) -> bool:
    """Whether it holds something native, or drops an object of its own library, which may wrap a bare address."""
    package, held = introspect.package_name(obj), instance_dict(obj)
    parts = [name for name in _named_by_getstate(obj) if introspect.package_name(held[name]) == package]
    return edges.holds(obj, _is_native, 2) or any(_drops(obj, name) for name in parts)


def _is_native(part: object) -> bool:
    package = introspect.package_name(part)
    if is_a(part, type) or package == "builtins":
        return False
    return package in ("ctypes", "_ctypes", "_cffi_backend") or objects.has_hidden_state(type(part))


def _compare(expected: list[tuple[Any, dict[str, Any], dict[str, Any]]], measured: list[tuple[Any, int]]) -> None:
    for obj, added, settings in expected:
        for name, value in added.items():
            instance_dict(obj).setdefault(name, value)
        for name, value in settings.items() - _read(obj, settings).items():
            # One that cannot be set follows from the others.
            with contextlib.suppress(Exception):
                setattr(obj, name, value)
    for position, (obj, length) in enumerate(measured):
        with contextlib.suppress(Exception):
            if len(obj) != length:
                receiver.current.losses.append((position, length, len(obj)))
