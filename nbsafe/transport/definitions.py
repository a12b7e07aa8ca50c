"""Functions and classes by value.

A class is copied as it is now; its class statement is not run again. So no metaclass, `__init_subclass__`
or `__set_name__` runs a second time, and whatever they did the first time comes with the copied dict.

An object is made empty and then filled, since its parts may refer back to it. The filling is done by `Call`s in its
state, which act as they are unpickled, so the state's setter is `nothing`.

A function's globals are not a part of its state here: see `cell_globals.py`.
"""

from __future__ import annotations

import abc
import builtins
import collections.abc
import contextlib
import ctypes
import enum
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

from nbsafe.base import introspect, receiver
from nbsafe.base.introspect import class_dict, mro
from nbsafe.base.origins import notebook
from nbsafe.base.reductions import Call, Reduction, nothing
from nbsafe.state import places
from nbsafe.transport import finalizers, tokens
from nbsafe.transport.tokens import Token
from nbsafe.transport.type_hints import annotations_of

_MADE_WITH_THE_CLASS = ("__module__", "__doc__", "__slots__", "__dict__", "__weakref__")
_NOT_COPIED = frozenset({*_MADE_WITH_THE_CLASS, "_abc_impl", "__annotate_func__", "__annotate__", "__slotnames__"})
_FUNCTION_FIELDS = ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__type_params__")
# A class may have these for its instances, as a proxy does. Assigning one would change the class itself.
_OF_THE_TYPE = frozenset({"__name__", "__class__", "__bases__", "__base__", "__mro__", "__text_signature__"})
_STANDARD_ABCS = [each for each in vars(collections.abc).values() if type(each) is abc.ABCMeta]
_STRUCTURES = ctypes.Structure, ctypes.Union


def reduce_function(function: types.FunctionType, namespace: object, last: object) -> Reduction:
    """Reduce a function whose globals load from `namespace`. `last` is loaded once the function is whole."""
    fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS if hasattr(function, name)}
    fields |= {"__annotations__": annotations_of(function), "__dict__": dict(vars(function))}
    token = tokens.token_for(function)
    made = (token, function.__code__, namespace, function.__name__, function.__closure__)
    return _make_function, made, (Call(_fill_function, function, token, fields), last), None, None, nothing


def reduce_class(cls: type, stamp: int | None, last: object) -> Reduction:
    """Reduce a class. A receiver that has it already takes its members again only if `stamp` has changed."""
    entries = {name: value for name, value in class_dict(cls).items() if not _is_layout(value, cls)}
    given = {name: entries[name] for name in _MADE_WITH_THE_CLASS if name in entries}
    given["__qualname__"] = introspect.qualified_name(cls)
    members = {name: value for name, value in entries.items() if name not in _NOT_COPIED}
    if "__annotate_func__" in entries:
        members["__annotations_cache__"] = annotations_of(cls)
    # Methods go first: a class attribute may be an instance, and loading that needs them.
    code = {name: value for name, value in members.items() if introspect.functions_in(value)}
    data = {name: value for name, value in members.items() if name not in code}
    registered = [ref() for ref in abc._get_dump(cls)[0]] if "_abc_impl" in entries else None  # type: ignore[attr-defined]
    token = tokens.token_for(cls)
    made = (token, type(cls), introspect.type_field(cls, "__name__"), cls.__bases__, given, registered is not None)
    filling = (
        Call(_fill_class, cls, (token, "code"), stamp, code),
        Call(_fill_class, cls, (token, "data"), stamp, data),
        Call(_finish_class, cls, token, list(members), registered),
        [Call(abc.ABCMeta.register, base, cls) for base in _STANDARD_ABCS if _is_registered_with(base, cls)],
    )
    return _make_class, made, (filling, last), None, None, nothing


def _is_registered_with(base: type, cls: type) -> bool:
    return any(reference() is cls for reference in abc._get_dump(base)[0])  # type: ignore[attr-defined]


def reduce_derived_ctype(cls: Any) -> Reduction | None:
    """Reduce `c_int * 3`, `POINTER(c_int)`, a big-endian `c_int` or a metaclass, which have no importable names."""
    if owner := next((base for base in _STRUCTURES if cls is type(base)), None):
        return type, (owner,)
    if introspect.package_name(type(cls)) not in ("ctypes", "_ctypes") or getattr(ctypes, cls.__name__, None) is cls:
        return None
    if issubclass(cls, ctypes.Array) and cls is cls._type_ * cls._length_:
        return operator.mul, (cls._type_, cls._length_)
    if issubclass(cls, ctypes._Pointer) and cls is ctypes.POINTER(cls._type_):
        return ctypes.POINTER, (cls._type_,)
    native = getattr(cls, "__ctype_le__", cls)
    return None if native is cls else (getattr, (native, "__ctype_be__"))


def reduce_cell(cell: types.CellType) -> Reduction:
    """Make the cell first and fill it afterwards, since it may hold the function that holds it."""
    try:
        return _make_cell, (), Call(setattr, cell, "cell_contents", cell.cell_contents), None, None, nothing
    except ValueError:
        return _make_cell, ()


def reduce_enum_member(member: enum.Enum) -> Reduction:
    """Reduce a member of an enum that goes by value. Calling the class would need the members that it waits for."""
    base, content = _native_part(type(member)), ()
    if hasattr(base, "__getnewargs__"):
        content = base.__getnewargs__(member)
    elif base.__reduce__ is not object.__reduce__:  # a date or a frozenset, for one
        content = base.__reduce__(member)[1]
    made = type(member), base, content, member._name_
    return _make_member, made, dict(vars(member)), None, None, _fill_member


def set_global(name: str, value: object, stamp: int | None, namespace: dict[str, Any] | None = None) -> None:
    """Set a global, by default the notebook's. The kernel keeps its own, and a pool those that its initializer set."""
    if namespace is None:
        namespace = notebook.namespace
    if namespace is notebook.namespace and (notebook.is_kernel or name in receiver.current.initialized):
        return
    if _note_stamp((id(namespace), name), stamp) or name not in namespace:
        namespace[name] = value


def _note_stamp(key: object, stamp: int | None) -> bool:
    """Record a value's stamp, and return whether it differs from the last one. The first is no change.

    Each of a pool's tasks brings the value again, and must not undo the work of earlier tasks.
    """
    if stamp is None:
        return False
    earlier, receiver.current.stamps[key] = receiver.current.stamps.get(key, stamp), stamp
    return earlier != stamp


def _is_layout(member: Any, cls: type) -> bool:
    """Whether a member comes with the class's memory: a slot, its `__dict__`, or a field of a ctypes structure."""
    if introspect.is_exactly(member, types.MemberDescriptorType, types.GetSetDescriptorType):
        # From Python 3.15 on, all classes share one `__dict__` and one `__weakref__`, which claim to be `object`'s.
        return member.__objclass__ is cls or member.__objclass__ is object
    return introspect.short_name(member) == "CField"


def _make_function(token: Token, code: types.CodeType, namespace: dict[str, Any], name: str, closure: Any) -> Any:
    if tokens.is_ours(token) and (original := tokens.find(token)) is not None:
        return original
    namespace.setdefault("__builtins__", builtins)
    return tokens.remember(token, types.FunctionType(code, namespace, name, None, closure))


def _fill_function(function: types.FunctionType, token: Token, fields: dict[str, Any]) -> None:
    if not tokens.is_ours(token):
        tokens.remember(token, function)
        for name, value in fields.items():
            setattr(function, name, value)


def _make_cell() -> types.CellType:
    return types.CellType()


def _make_class(
    token: Token, metaclass: type, name: str, bases: tuple[type, ...], given: dict[str, Any], uses_abcmeta: bool
) -> Any:
    if (existing := tokens.find(token)) is not None:
        return existing
    # A metaclass written in C sets up the class's memory, so its part cannot be skipped.
    native = _native_part(metaclass)
    with _without_subclass_hook(bases):
        cls = native.__new__(metaclass, name, bases, given)
    native.__init__(cls, name, bases, given)
    if uses_abcmeta:
        abc._abc_init(cls)  # type: ignore[attr-defined]
    return tokens.remember(token, cls)


def _native_part(cls: type) -> Any:
    """Return a class's nearest base that is written in C. Those in Python did their work in the kernel."""
    return next(filter(introspect.is_compiled, mro(cls)))


@contextlib.contextmanager
def _without_subclass_hook(bases: tuple[type, ...]) -> Iterator[None]:
    hooks = [(cls, class_dict(cls).get("__init_subclass__")) for base in bases for cls in mro(base)]
    hooks = [(cls, hook) for cls, hook in hooks if hook and not introspect.is_compiled(cls)]
    try:
        for cls, _ in hooks:
            type.__setattr__(cls, "__init_subclass__", staticmethod(nothing))
        yield
    finally:
        for cls, hook in hooks:
            type.__setattr__(cls, "__init_subclass__", hook)


def _fill_class(cls: type, key: tuple[Token, str], stamp: int | None, members: dict[str, Any]) -> None:
    if tokens.is_ours(key[0]):
        return
    is_changed, native = _note_stamp(key, stamp), _native_part(type(cls))
    for name, value in members.items():
        # `_abc_init` has put an empty set there.
        is_missing = name not in class_dict(cls) or name == "__abstractmethods__"
        # A structure's fields can be set only once.
        is_fixed = (id(cls), name) in receiver.current.initialized or (name == "_fields_" and not is_missing)
        if not (is_changed or is_missing) or is_fixed:
            continue
        if name in _OF_THE_TYPE:
            places.namespace_of(cls)[name] = value
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))
        else:
            native.__setattr__(cls, name, value)


def _finish_class(cls: type, token: Token, order: list[str], registered: list[type] | None) -> None:
    if tokens.is_ours(token):
        return
    # Code that goes through `vars(cls)`, to list a config's values or its steps, sees the same order.
    native = _native_part(type(cls))
    for name in order:
        if not name.startswith("__") and name != "_fields_":
            value = class_dict(cls)[name]
            native.__delattr__(cls, name)
            native.__setattr__(cls, name, value)
    finalizers.pause(cls)
    for subclass in filter(None, registered or ()):
        abc.ABCMeta.register(cls, subclass)  # type: ignore[arg-type]
    # The class may name a sidecar that this process has not imported. Its names are then those of `__main__`.
    if (module := introspect.module_name(cls)) in notebook.sidecar_modules:
        sys.modules.setdefault(module, sys.modules["__main__"])


def _make_member(cls: Any, base: Any, content: tuple[Any, ...], name: str) -> Any:
    existing = class_dict(cls).get("_member_map_", {}).get(name)
    return base.__new__(cls, *content) if existing is None else existing


def _fill_member(member: Any, attributes: dict[str, Any]) -> None:
    if "_value_" not in vars(member):
        vars(member).update(attributes)
