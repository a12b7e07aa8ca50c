"""Notice what an object's own pickle leaves out, though it raises no error.

A library's class decides what its pickle holds. It knows nothing of an attribute that the user has added, and it
may drop a pointer along with all that lies behind it. Loading a copy in the kernel to see what is left would run
the library's code on the user's files. So the kernel sends along what it expects, and the worker, which loads the
object anyway, compares. Added attributes are put back. An object with another length can only be reported.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Collection, Iterator
from typing import Any

from nbsafe import introspect, origins, receiver
from nbsafe.graph import edges
from nbsafe.introspect import MISSING, class_attribute, code_names, instance_dict, is_a
from nbsafe.reductions import Reduction
from nbsafe.transport import obstacles

_HOOKS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
_MOST_MEASURED = 64


class Watch:
    """It is pickled last, when every object that it refers to is in the pickle already."""

    def __init__(self) -> None:
        self._attributes: list[tuple[object, dict[str, Any]]] = []
        self.measured: list[tuple[object, int]] = []
        self._names_in_hooks: dict[int, frozenset[str] | None] = {}

    def consider(self, obj: Any) -> None:
        cls = type(obj)
        if id(cls) not in self._names_in_hooks:
            self._names_in_hooks[id(cls)] = _names_in_hooks(cls)
        if (handled := self._names_in_hooks[id(cls)]) is None:
            return
        public = {k: v for k, v in instance_dict(obj).items() if type(k) is str and k[:1] != "_" and k not in handled}
        if added := {name: value for name, value in public.items() if _is_added(cls, name, value)}:
            self._attributes.append((obj, added))
        if (
            len(self.measured) < _MOST_MEASURED
            and class_attribute(cls, "__len__") is not MISSING
            and _holds_a_pointer(obj)
        ):
            with contextlib.suppress(Exception):
                self.measured.append((obj, len(obj)))

    def __reduce__(self) -> Reduction:
        return _compare, (list(self._attributes), list(self.measured))


def _names_in_hooks(cls: type) -> frozenset[str] | None:
    """None for a class with no pickling of its own, or with the user's, who knows what it leaves out."""
    hooks = [hook for name in _HOOKS if (hook := class_attribute(cls, name)) is not class_attribute(object, name)]
    if not hooks or any(map(origins.is_users_code, hooks)) or introspect.package_name(cls) == "nbsafe":
        return None
    return frozenset(
        word for hook in hooks for f in introspect.functions_in(hook) for word in code_names(f.__code__).words
    )


def properties_left_without(obj: Any, words: Collection[str]) -> Iterator[tuple[str, str]]:
    """The properties among `words` that read what a library's `__getstate__` drops, each with that attribute."""
    cls = type(obj)
    hook = class_attribute(cls, "__getstate__")
    if type(hook) is not types.FunctionType or _names_in_hooks(cls) is None:
        return
    named = {name for name in code_names(hook.__code__).words if instance_dict(obj).get(name) is not None}
    # One that a method assigns may be made again on first use.
    for base in introspect.mro(cls) if named else ():
        for name, member in introspect.class_dict(base).items():
            if name != "__init__" and hook is not member:
                functions = introspect.functions_in(member.fget if type(member) is property else member)
                named.difference_update(*(code_names(function.__code__).attribute_writes for function in functions))
    for name in sorted(words) if named else ():
        getter = member.fget if type(member := class_attribute(cls, name)) is property else None
        for attribute in named.intersection(getter.__code__.co_names) if type(getter) is types.FunctionType else ():
            if type(state := hook(obj)) is dict and state.get(attribute) is None:
                yield name, attribute


def _is_added(cls: type, name: str, value: object) -> bool:
    """A plain value costs nothing to send twice. Anything else is sent only if no method of the class assigns it."""
    if class_attribute(cls, name) is not MISSING:
        return False
    if edges.is_plain(value, depth=2):
        return True
    methods = (m for base in introspect.mro(cls) for m in introspect.methods(base) if name in m.__code__.co_names)
    return not any(name in code_names(method.__code__).attribute_writes for method in methods) and not _holds_a_pointer(
        value
    )


def _holds_a_pointer(obj: object) -> bool:
    def is_native(part: Any) -> bool:
        is_foreign = introspect.package_name(part) in ("ctypes", "_ctypes", "_cffi_backend")
        return not is_a(part, type) and (
            is_foreign or (introspect.package_name(part) != "builtins" and obstacles.has_hidden_state(type(part)))
        )

    return edges.holds(obj, is_native, 2) or _drops_a_part(obj)


def _drops_a_part(obj: Any) -> bool:
    """Whether its `__getstate__` leaves out an object of its own library, as one does that wraps a bare address."""
    if type(hook := class_attribute(type(obj), "__getstate__")) is not types.FunctionType:
        return False
    parts = {name: part for name, part in instance_dict(obj).items() if name in code_names(hook.__code__).words}
    return any(
        introspect.package_name(part) == introspect.package_name(obj) and name not in state
        for name, part in parts.items()
        if type(state := hook(obj)) is dict
    )


def _compare(attributes: list[tuple[object, dict[str, Any]]], measured: list[tuple[Any, int]]) -> None:
    for obj, added in attributes:
        held = instance_dict(obj)
        held.update({name: value for name, value in added.items() if name not in held})
    for position, (obj, length) in enumerate(measured):
        with contextlib.suppress(Exception):
            if len(obj) != length:
                receiver.current.losses.append((position, length, len(obj)))
