"""What a worker can import by name, and what only looks as if it could."""

from __future__ import annotations

import builtins
import functools
import importlib
import sys
import types
import typing
from dataclasses import dataclass, field
from typing import Any

from nbsafe.base import introspect, modules, origins, receiver
from nbsafe.base.introspect import attribute, instance_dict, is_module, name_of_module, package_of
from nbsafe.base.origins import notebook
from nbsafe.base.reductions import PER_WORKER, Call, Reduction, Refusal, blank
from nbsafe.graph import edges, kinds
from nbsafe.transport import tokens

_OF_ITS_FILES = frozenset({"__file__", "__path__"})
_NEVER_COPIED = frozenset({"__spec__", "__loader__", "__builtins__", "__warningregistry__"})


@dataclass
class Imports:
    """What a worker's imports will give it, as far as that differs from what the kernel has."""

    # (id of a module or class, attribute) for each place where the kernel may differ from a fresh import.
    edited: set[tuple[int, str]] = field(default_factory=set)
    # The user's modules that go by value, and so are empty when they are imported.
    copied: set[str] = field(default_factory=set)
    # The ids of their globals.
    copied_globals: set[int] = field(default_factory=set)
    # By an object's id, what to send in its place.
    stand_ins: dict[int, Reduction] = field(default_factory=dict)

    def has(self, obj: object) -> bool:
        """Whether the object stands under its own name, in a module that a worker imports."""
        home, name = _name(obj)
        module = modules.loaded(home)
        if module is None or home == "__main__" or home in self.copied or "<" in name or is_made_up(module):
            return False
        try:
            return functools.reduce(getattr, name.split("."), module) is obj
        except Exception:  # a lazy module's failed import, for one
            return False

    def is_edited(self, obj: object) -> bool:
        """Whether the notebook has set the object's name."""
        home, name = _name(obj)
        *parents, last = name.split(".")
        return (id(functools.reduce(attribute, parents, modules.loaded(home))), last) in self.edited

    def lacks_class(self, cls: type) -> bool:
        """Whether a class must go by value, as one must that a function made or that a reload left behind."""
        if introspect.is_compiled(cls) or self.has(cls):
            return False
        return not self.is_edited(cls) or origins.is_own_module(introspect.module_name(cls))

    def reduce_class(self, cls: type) -> Reduction | None:
        """Name a class that does not go by value. None if pickle's own name for it will do."""
        if self.is_edited(cls):
            # A cell has given its name to another, usually a subclass of it.
            return original, _name(cls)
        if self.has(cls) or id(cls) in map(id, vars(types).values()):
            return None
        # One from Rust claims the wrong module.
        name = introspect.short_name(cls)
        for home, module in list(sys.modules.items()):
            if instance_dict(module).get(name) is cls and not self.goes_by_value(home):
                return original, (home, name)
        raise Refusal(f"the class {name}", "It is written in C, and has no name to import it by.", PER_WORKER)

    def reduce_named(self, obj: Any, name: str) -> Any:
        """Reduce an object whose own pickle is only this name."""
        home = str(getattr(obj, "__module__", None))
        if (id(modules.loaded(home)), name) in self.edited and not edges.holds(obj, origins.is_users_code):
            return original, (home, name)
        if not self.goes_by_value(home):
            return name
        if type(obj) is typing.NewType:
            return typing.NewType, (obj.__name__, obj.__supertype__)
        if type(obj) is vars(builtins).get("sentinel"):
            return _make_sentinel, (home, name, repr(obj))
        if introspect.class_attribute(type(obj), "__reduce_ex__") is object.__reduce_ex__:
            return blank, (type(obj),), instance_dict(obj)
        raise Refusal(
            introspect.short_name(obj), "It pickles only as its name in the notebook.", "Define it in a .py file."
        )

    def sentinels(self, cls: type) -> dict[int, tuple[str, str]]:
        """Find the instances of a class that are known by their identity: a process's own, and empty globals."""
        homes: list[str] = []
        if cls is object:
            homes = list(origins.editable_module_texts())
        elif introspect.mro(cls)[1:] == (object,) and introspect.type_field(cls, "__basicsize__") <= _EMPTY_SIZE:
            homes = [introspect.module_name(cls)]
        return kinds.of_the_process(cls) | {
            id(value): (home, name)
            for home in homes
            if not self.goes_by_value(home)
            for name, value in list(instance_dict(modules.loaded(home)).items())
            if type(value) is cls and not instance_dict(value) and not any(introspect.slots(value))
        }

    def goes_by_value(self, home: str) -> bool:
        """Whether a worker is sent what this module holds."""
        return home in ("__main__", "__mp_main__") or home in notebook.sidecar_modules or home in self.copied


_EMPTY_SIZE = Imports.__basicsize__


def _name(obj: Any) -> tuple[str, str]:
    if introspect.is_definition(obj):
        return introspect.module_name(obj), introspect.qualified_name(obj)
    return getattr(obj, "__module__", None) or "", getattr(obj, "__qualname__", None) or getattr(obj, "__name__", "")


def is_made_up(module: types.ModuleType) -> bool:
    """Whether importing the module's name in a worker would fail, or give something else."""
    name = name_of_module(module)
    if name in notebook.sidecar_modules or name not in sys.modules or origins.is_replaced_module(name):
        return True
    # Two projects may each have a `utils.py`, of which `sys.modules` knows only the one that was imported last.
    if sys.modules[name] is not module and origins.is_own_module(name):
        return True
    package = instance_dict(sys.modules.get(package_of(name)))
    return "__name__" in package and not package.get("__spec__") and not package.get("__file__")


def submodules_used_by(function: types.FunctionType) -> list[types.ModuleType]:
    """Return those that it reaches by attribute, as in `PIL.Image.open`. Importing their package would not do."""
    names = introspect.code_names(function.__code__)
    held = [*map(function.__globals__.get, names.global_reads), *dict(introspect.closure(function)).values()]
    packages = [instance_dict(value).get("__name__", "") for value in held if is_module(value)]
    return [sys.modules[name] for package in packages for name in modules.submodules_named(package, names.words)]


def literals_compared_with_is(functions: list[types.FunctionType]) -> dict[int, Call]:
    """Return stand-ins that keep `self.split is "train"` true, by the ids of those strings.

    It is true in the notebook because Python has one object for all equal literals. pickle would make another.
    """
    texts = (text for function in functions for text in introspect.code_names(function.__code__).compared_with_is)
    # The string itself cannot be the argument, since it would be replaced by its stand-in again.
    return {id(text): Call(_interned, list(map(ord, text))) for text in texts}


def _interned(letters: list[int]) -> str:
    return sys.intern("".join(map(chr, letters)))


def reduce_made_up_module(module: types.ModuleType) -> Reduction:
    # A sidecar's `__getattr__` would read its data again.
    wanted = vars(module).keys() - _NEVER_COPIED if origins.is_replaced_module(module.__name__) else _OF_ITS_FILES
    contents = {key: value for key, value in vars(module).items() if not key.startswith("__") or key in wanted}
    arguments = module.__name__, sys.modules.get(module.__name__) is module
    if not origins.is_users_code(type(module)):
        return _make_module, arguments, contents
    return _make_module, arguments, (contents, {"__class__": type(module)})


def _make_module(name: str, is_registered: bool) -> types.ModuleType:
    module = types.ModuleType(name)
    if is_registered and name not in sys.modules:
        sys.modules[name] = module
        receiver.current.patches.on_undo(sys.modules.pop, name, None)
    return module


def _make_sentinel(home: str, name: str, shown: str) -> object:
    """Make a `sentinel`. It takes its module from the code that makes it, and is pickled by that on its way back."""
    if type(known := instance_dict(sys.modules.get(home)).get(name)) is vars(builtins)["sentinel"]:
        return known
    return eval("sentinel(name, repr=shown)", {"__name__": home, "name": name, "shown": shown})


def original(module: str, qualified_name: str) -> Any:
    """Import what a name meant before any edit replaced it."""
    *parents, name = qualified_name.split(".")
    owner = functools.reduce(getattr, parents, importlib.import_module(module))
    found = receiver.current.originals.get((id(owner), name), introspect.MISSING)
    return getattr(owner, name) if found is introspect.MISSING else found


def from_sidecar(module: str, qualified_name: str, token: tokens.Token, constants: object) -> Any:
    """Import a definition from its sidecar. `constants` is there for what loading it does."""
    return tokens.remember(token, original(module, qualified_name))
