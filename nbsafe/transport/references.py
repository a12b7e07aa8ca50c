"""What a worker can import by name, and what only looks as if it could."""

from __future__ import annotations

import builtins
import functools
import importlib
import sys
import types
import typing
from typing import Any

from nbsafe import introspect, modules, origins, receiver
from nbsafe.graph import edges
from nbsafe.introspect import MISSING, attribute, instance_dict
from nbsafe.origins import notebook
from nbsafe.reductions import Reduction, Refusal, blank
from nbsafe.transport import tokens

Edited = set[tuple[int, str]]


def _name(obj: Any) -> tuple[str, str]:
    if introspect.is_definition(obj):
        return introspect.module_name(obj), introspect.qualified_name(obj)
    return getattr(obj, "__module__", None) or "", getattr(obj, "__qualname__", None) or getattr(obj, "__name__", "")


def _owner(obj: object) -> tuple[Any, str]:
    module, qualified_name = _name(obj)
    *parents, last = qualified_name.split(".")
    return functools.reduce(attribute, parents, modules.loaded(module)), last


def is_made_up(module: types.ModuleType) -> bool:
    """Whether importing the module's name in a worker would fail, or give something else."""
    name = str(instance_dict(module).get("__name__"))
    if name in notebook.sidecar_modules or name not in sys.modules:
        return True
    package = instance_dict(sys.modules.get(name.partition(".")[0]))
    return "__name__" in package and not package.get("__spec__") and not package.get("__file__")


def is_importable(obj: object) -> bool:
    module_name, qualified_name = _name(obj)
    module = modules.loaded(module_name)
    if module is None or module_name == "__main__" or "<" in qualified_name or is_made_up(module):
        return False
    try:
        return functools.reduce(getattr, qualified_name.split("."), module) is obj
    except Exception:  # a lazy module's failed import, for one
        return False


def is_edited(obj: object, edited: Edited) -> bool:
    owner, name = _owner(obj)
    return (id(owner), name) in edited


def must_go_by_value(cls: type, edited: Edited) -> bool:
    """A class made inside a function, or left behind by a reload."""
    if _is_native(cls) or is_importable(cls):
        return False
    return not is_edited(cls, edited) or origins.is_own_module(introspect.module_name(cls))


def _is_native(cls: type) -> bool:
    """A class from Rust or C++ may be a heap type, as one from Python is, but its methods give it away."""
    members = introspect.class_dict(cls).values()
    has_native_methods = any(type(m) is types.MethodDescriptorType and m.__objclass__ is cls for m in members)
    return has_native_methods or introspect.type_field(cls, "__flags__") & 0x300 != 0x200


def find_native_class(cls: type) -> Reduction | None:
    """One that claims the wrong module, as those from Rust do, by a module that has it."""
    name = introspect.short_name(cls)
    homes = [
        home
        for home, module in list(sys.modules.items())
        if instance_dict(module).get(name) is cls and vars(module) is not notebook.namespace
    ]
    return next(
        ((imported, (home, name)) for home in homes if home not in notebook.sidecar_modules),
        None,
    )


def reduce_imported_class(cls: type, edited: Edited) -> Reduction | None:
    """A library's class whose name a cell has given to another, usually a subclass of it."""
    return (original, _name(cls)) if is_edited(cls, edited) else None


def reduce_named(obj: Any, name: str, edited: Edited) -> Any:
    """For an object whose pickle is only its name. MISSING leaves it to pickle."""
    module = getattr(obj, "__module__", None)
    if not isinstance(module, str):
        return MISSING
    if (id(modules.loaded(module)), name) in edited and not edges.holds(obj, origins.is_users_code):
        return original, (module, name)
    if module != "__main__" and module not in notebook.sidecar_modules:
        return MISSING
    if type(obj) is typing.NewType:
        return typing.NewType, (obj.__name__, obj.__supertype__)
    if type(obj) is vars(builtins).get("sentinel"):
        return _make_sentinel, (name, repr(obj))
    if introspect.class_attribute(type(obj), "__reduce_ex__") is object.__reduce_ex__:
        return blank, (type(obj),), instance_dict(obj)
    raise Refusal(
        introspect.short_name(obj), "It pickles only as its name in the notebook.", "Define it in a .py file."
    )


def _make_sentinel(name: str, shown: str) -> object:
    """It takes its module from the code that makes it, and is pickled by that on its way back."""
    if type(known := notebook.namespace.get(name)) is vars(builtins)["sentinel"]:
        return known
    return eval("sentinel(name, repr=shown)", {"__name__": "__main__", "name": name, "shown": shown})


def reduce_made_up_module(module: types.ModuleType) -> Reduction:
    name = module.__name__
    contents = {key: value for key, value in vars(module).items() if not key.startswith("__")}
    return _make_module, (name, sys.modules.get(name) is module), contents


def _make_module(name: str, is_registered: bool) -> types.ModuleType:
    module = types.ModuleType(name)
    if is_registered and name not in sys.modules:
        sys.modules[name] = module
        receiver.current.patches.on_undo(sys.modules.pop, name, None)
    return module


def imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def original(module: str, qualified_name: str) -> Any:
    """What a name of a library meant before an edit replaced it."""
    *parents, name = qualified_name.split(".")
    owner = functools.reduce(getattr, parents, importlib.import_module(module))
    found = receiver.current.originals.get((id(owner), name), MISSING)
    return getattr(owner, name) if found is MISSING else found


def from_sidecar(module: str, qualified_name: str, token: tokens.Token, shared: object) -> Any:
    return tokens.remember(token, functools.reduce(getattr, qualified_name.split("."), importlib.import_module(module)))


def set_in_module(module: str, name: str, value: object) -> None:
    setattr(importlib.import_module(module), name, value)
