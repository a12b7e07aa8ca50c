"""What a worker can import by name, and what only looks as if it could."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import re
import sys
import types
import typing
from typing import Any

from nbsafe import introspect, modules, origins
from nbsafe.introspect import MISSING, attribute, instance_dict, is_a
from nbsafe.origins import notebook
from nbsafe.transport import arrival, tokens
from nbsafe.transport.basics import Reduction, Refusal
from nbsafe.transport.state import places

Edited = set[tuple[int, str]]


def _name(obj: Any) -> tuple[str, str]:
    if introspect.is_definition(obj):
        return introspect.module_name(obj), introspect.qualified_name(obj)
    return getattr(obj, "__module__", None) or "", getattr(obj, "__qualname__", "")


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
    is_native = not introspect.type_field(cls, "__flags__") & 1 << 9 or introspect.type_field(cls, "__flags__") & 1 << 8
    if is_native or is_importable(cls):
        return False
    return not is_edited(cls, edited) or origins.is_own_module(introspect.module_name(cls))


def reduce_imported_class(cls: type, edited: Edited) -> Reduction | None:
    """A library's class whose name a cell has given to another, usually a subclass of it."""
    return (places.original, _name(cls)) if is_edited(cls, edited) else None


def reduce_named(obj: Any, name: str, edited: Edited) -> Any:
    """For an object whose pickle is only its name. MISSING leaves it to pickle."""
    module = getattr(obj, "__module__", None)
    if not isinstance(module, str):
        return MISSING
    if (id(modules.loaded(module)), name) in edited and not places.holds_users_code(obj):
        return places.original, (module, name)
    if module != "__main__" and module not in notebook.sidecar_modules:
        return MISSING
    if type(obj) is typing.NewType:
        return typing.NewType, (obj.__name__, obj.__supertype__)
    if type(obj) is typing.ParamSpec or type(obj) is typing.TypeVarTuple:
        return type(obj), (name,)
    if type(obj).__name__ == "TypeAliasType":
        return type(obj), (name, obj.__value__)
    if introspect.class_attribute(type(obj), "__reduce_ex__") is object.__reduce_ex__:
        return _named_instance, (type(obj),), instance_dict(obj)
    raise Refusal(
        introspect.short_name(obj), "It pickles only as its name in the notebook.", "Define it in a .py file."
    )


def _named_instance(cls: Any) -> object:
    return cls.__new__(cls)


def reduce_made_up_module(module: types.ModuleType) -> Reduction:
    name = module.__name__
    contents = {key: value for key, value in vars(module).items() if not key.startswith("__")}
    return _make_module, (name, sys.modules.get(name) is module), contents


def _make_module(name: str, is_registered: bool) -> types.ModuleType:
    module = types.ModuleType(name)
    if is_registered and name not in sys.modules:
        sys.modules[name] = module
        arrival.current.patches.on_undo(sys.modules.pop, name, None)
    return module


def imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def import_for_effect(module: str) -> None:
    """The notebook imported it and never named it again, as people do with a plugin. It may as well be unused."""
    with contextlib.suppress(Exception):
        importlib.import_module(module)


def from_sidecar(module: str, qualified_name: str, token: tokens.Token, shared: object) -> Any:
    return tokens.remember(token, functools.reduce(getattr, qualified_name.split("."), importlib.import_module(module)))


def set_in_module(module: str, name: str, value: object) -> None:
    setattr(importlib.import_module(module), name, value)


def load_order(value: object) -> int:
    if introspect.is_definition(value):
        return 0
    return 2 if places.holds(value, origins.is_notebook_code, 1) else 1


def names_in_reach() -> list[str]:
    """For code that looks a global up by a computed name: every name that the notebook's text binds or reads."""
    written = {node.id for cell in notebook.cells for node in ast.walk(cell.tree) if isinstance(node, ast.Name)}
    return [
        name
        for name, value in list(notebook.namespace.items())
        if (name in written or origins.is_notebook_code(value))
        and not re.fullmatch(r"_[_\dio]*h?|__.*", name)
        and name not in ("In", "Out", "exit", "quit", "get_ipython")
        if not is_a(value, types.ModuleType) or not _is_slow_to_import(value)
    ]


def _is_slow_to_import(module: types.ModuleType) -> bool:
    """Importing these for the sake of a name that may never be looked up would cost each worker seconds."""
    return module.__name__.partition(".")[0] in ("matplotlib", "seaborn", "plotly", "wandb", "tensorflow")


def record_classes() -> list[str]:
    """For code that unpickles files, which name the notebook's classes as `__main__.Record`."""

    def is_light(cls: type) -> bool:
        return all(
            origins.is_users_code(base)
            or introspect.package_name(base) in (*sys.stdlib_module_names, "torch", "pydantic")
            for base in introspect.mro(cls)
        )

    found = list(notebook.namespace.items())
    return [name for name, value in found if is_a(value, type) and origins.is_notebook_code(value) and is_light(value)]
