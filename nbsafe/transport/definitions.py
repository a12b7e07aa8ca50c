"""Functions and classes by value.

A class is copied as it is now; its class statement is not run again. So no metaclass, `__init_subclass__`
or `__set_name__` runs a second time, and whatever they did the first time comes with the copied dict.

The notebook's globals are left out of a function's state here. One of them may be an instance of the very
class that is still being filled, so the pickler sends them once the outermost definition is whole.
"""

from __future__ import annotations

import abc
import builtins
import contextlib
import enum
import sys
import types
from collections.abc import Iterator
from typing import Any

from nbsafe import introspect, receiver
from nbsafe.introspect import class_dict, mro
from nbsafe.origins import notebook
from nbsafe.reductions import Call, Reduction, nothing
from nbsafe.transport import c_structures, tokens
from nbsafe.transport.tokens import Token
from nbsafe.transport.type_hints import annotations_of

_MADE_WITH_THE_CLASS = ("__module__", "__doc__", "__slots__", "__dict__", "__weakref__")
_NOT_COPIED = frozenset({*_MADE_WITH_THE_CLASS, "_abc_impl", "__annotate_func__", "__annotate__", "__slotnames__"})
_FUNCTION_FIELDS = ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def reduce_function(function: types.FunctionType, namespace: object, last: list[object]) -> Reduction:
    """`namespace` loads as the function's globals, and `last` is loaded once the function is whole."""
    fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
    fields |= {"__annotations__": annotations_of(function), "__dict__": dict(vars(function))}
    fields |= {"__type_params__": parameters} if (parameters := getattr(function, "__type_params__", ())) else {}
    token = tokens.token_for(function)
    made = (token, function.__code__, namespace, function.__name__, function.__closure__)
    return _make_function, made, (Call(_fill_function, function, token, fields), last), None, None, nothing


def reduce_class(cls: type, stamp: int | None, last: list[object]) -> Reduction:
    entries = class_dict(cls)
    given = {
        name: entries[name] for name in _MADE_WITH_THE_CLASS if name in entries and not _is_layout(entries[name], cls)
    }
    given |= {"__qualname__": introspect.qualified_name(cls)}
    members = {name: value for name, value in entries.items() if name not in _NOT_COPIED and not _is_layout(value, cls)}
    if "__annotate_func__" in entries:
        members["__annotations_cache__"] = annotations_of(cls)
    if c_structures.is_structure(cls):
        members = {
            name: value
            for name, value in members.items()
            if name != "_fields_" and not c_structures.is_made_from_fields(value)
        }
        last = [Call(c_structures.set_fields, cls, entries.get("_fields_")), *last]
    # Methods go first: a class attribute may be an instance, and loading that needs them.
    code = {name: value for name, value in members.items() if introspect.functions_in(value)}
    data = {name: value for name, value in members.items() if name not in code}
    virtual = [ref() for ref in abc._get_dump(cls)[0]] if "_abc_impl" in entries else None  # type: ignore[attr-defined]
    token = tokens.token_for(cls)
    made = (token, type(cls), cls.__name__, cls.__bases__, given, virtual is not None)
    filling = (
        Call(_fill_class, cls, (token, "code"), stamp, code),
        Call(_fill_class, cls, (token, "data"), stamp, data),
        Call(_finish_class, cls, token, [name for name in entries if name in members], virtual),
    )
    return _make_class, made, (filling, last), None, None, nothing


def reduce_cell(cell: types.CellType) -> Reduction:
    try:
        return _make_cell, (), (cell.cell_contents,), None, None, _fill_cell
    except ValueError:
        return _make_cell, ()


def reduce_enum_member(member: enum.Enum) -> Reduction:
    """A member of an enum that goes by value. Calling the class would need the members that it is waiting for."""
    mixed_in: Any = next((base for base in (int, float, str, bytes, tuple) if isinstance(member, base)), None)
    content = mixed_in.__getnewargs__(member) if mixed_in else ()
    made = type(member), mixed_in or object, content, member._name_
    return _make_member, made, dict(vars(member)), None, None, _fill_member


def notebook_namespace() -> dict[str, Any]:
    return notebook.namespace


def set_global(name: str, value: object, stamp: int | None) -> None:
    if notebook.is_kernel or name in receiver.current.initialized:
        return
    if _is_news(name, stamp, name in notebook.namespace):
        notebook.namespace[name] = value


def _is_news(key: object, stamp: int | None, is_present: bool) -> bool:
    """Whether to apply a value. A pool's tasks bring the globals again, and must not undo earlier tasks' work."""
    stamps = receiver.current.stamps
    is_changed = stamp is not None and stamps.get(key, stamp) != stamp
    if stamp is not None:
        stamps[key] = stamp
    return is_changed or not is_present


def _is_layout(member: object, cls: type) -> bool:
    kinds = types.MemberDescriptorType, types.GetSetDescriptorType
    # From Python 3.15 on, all classes share one `__dict__` and one `__weakref__`, which claim to be `object`'s.
    return type(member) in kinds and any(member.__objclass__ is owner for owner in (cls, object))  # type: ignore[attr-defined]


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


def _fill_cell(cell: types.CellType, contents: tuple[Any]) -> None:
    (cell.cell_contents,) = contents


def _make_class(
    token: Token, metaclass: type, name: str, bases: tuple[type, ...], given: dict[str, Any], is_abstract: bool
) -> Any:
    if (existing := tokens.find(token)) is not None:
        return existing
    # A metaclass written in C sets up the class's memory, so its part cannot be skipped.
    native: Any = next(m for m in mro(metaclass) if not _is_python_class(m))
    with _without_subclass_hook(bases):
        cls = native.__new__(metaclass, name, bases, given)
    native.__init__(cls, name, bases, given)
    if is_abstract:
        abc._abc_init(cls)  # type: ignore[attr-defined]
    return tokens.remember(token, cls)


def _is_python_class(cls: type) -> bool:
    flags = introspect.type_field(cls, "__flags__")
    has_native_methods = any(
        type(class_dict(cls).get(n)) is types.WrapperDescriptorType for n in ("__init__", "__call__", "__setattr__")
    )
    return bool(flags & _HEAP_TYPE) and not flags & _IMMUTABLE_TYPE and not has_native_methods


@contextlib.contextmanager
def _without_subclass_hook(bases: tuple[type, ...]) -> Iterator[None]:
    hooked = {
        id(c): c for base in bases for c in mro(base) if "__init_subclass__" in class_dict(c) and _is_python_class(c)
    }
    hooks = [(cls, class_dict(cls)["__init_subclass__"]) for cls in hooked.values()]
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
    is_changed = _is_news(key, stamp, True)
    for name, value in members.items():
        if (id(cls), name) in receiver.current.initialized:
            continue
        if is_changed or name not in class_dict(cls) or name == "__abstractmethods__":
            _native_part(cls).__setattr__(cls, name, value)


def _native_part(cls: type) -> Any:
    """Its metaclass without the parts that are written in Python, which did their work in the kernel."""
    return next(base for base in mro(type(cls)) if not _is_python_class(base))


def _finish_class(cls: type, token: Token, order: list[str], virtual: list[type] | None) -> None:
    if tokens.is_ours(token):
        return
    # Code that goes through `vars(cls)`, to list a config's values or its steps, sees the same order.
    for name in order:
        if not name.startswith("__") and name != "_abc_impl" and not _is_layout(value := class_dict(cls)[name], cls):
            _native_part(cls).__delattr__(cls, name)
            _native_part(cls).__setattr__(cls, name, value)
    for subclass in filter(None, virtual or ()):
        abc.ABCMeta.register(cls, subclass)  # type: ignore[arg-type]
    if (module := introspect.module_name(cls)) in notebook.sidecar_modules:
        sys.modules.setdefault(module, sys.modules["__main__"])


def _make_member(cls: Any, base: Any, content: tuple[Any, ...], name: str) -> Any:
    existing = class_dict(cls).get("_member_map_", {}).get(name)
    return base.__new__(cls, *content) if existing is None else existing


def _fill_member(member: Any, attributes: dict[str, Any]) -> None:
    if "_value_" not in vars(member):
        vars(member).update(attributes)
