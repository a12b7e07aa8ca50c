"""The user's own modules. A worker imports each afresh, and then gets the state that it has in the kernel."""

from __future__ import annotations

import ast
import enum
import functools
import importlib.machinery
import importlib.util
import os
import sys
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbsafe import introspect, modules, origins
from nbsafe.introspect import MISSING, class_attribute, class_dict, code_names, instance_dict, is_a
from nbsafe.transport.state.places import Edit, Place, holds
from nbsafe.transport.state.sites import Sites

_DATA_PACKAGES = frozenset(
    {"builtins", "collections", "types", "pathlib", "argparse", "datetime", "decimal", "fractions", "re"}
    | {"numpy", "pandas", "torch", "torchvision", "functools", "omegaconf", "ml_collections"}
)


@dataclass
class Source:
    """What a module's file says now, which is what a worker will import."""

    sites: Sites = field(default_factory=Sites)
    code: set[tuple[Any, ...]] = field(default_factory=set)
    rebound_later: set[str] = field(default_factory=set)
    _verdicts: dict[types.CodeType, bool] = field(default_factory=dict)

    def contains(self, code: types.CodeType) -> bool:
        if code not in self._verdicts:
            self._verdicts[code] = (code.co_name, introspect.code_signature(code)) in self.code
        return self._verdicts[code]


def source_of(name: str) -> Source:
    module = sys.modules[name]
    try:
        status = os.stat(path := modules.file_of(module))
    except OSError:
        return Source()
    return _read(path, status.st_mtime_ns, status.st_size, instance_dict(module).get("__package__") or "")


@functools.lru_cache(maxsize=1024)
def _read(path: str, modified: int, size: int, package: str) -> Source:
    source = Source()
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(file.read())
            code = compile(tree, path, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return source  # the worker's import will say what is wrong
    source.sites.read(tree, package)
    source.code = {(part.co_name, introspect.code_signature(part)) for part in introspect.code_objects(code)}
    source.rebound_later = {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
    return source


def needed_with(names: Iterable[str]) -> list[str]:
    """These of the user's modules, and those that they import."""
    found: dict[str, None] = {}
    waiting = sorted(names)
    while waiting:
        name = waiting.pop()
        if name in found or not origins.is_own_module(name):
            continue
        found[name] = None
        sites = source_of(name).sites
        chains = [chain for chains in sites.imports.values() for chain in chains]
        waiting += [name.rpartition(".")[0], *sites.star_imports, *sites.bare_imports]
        waiting += [part for chain in chains for part in (chain[0], ".".join(chain))]
    return sorted(found)


def state_of(name: str, touched: set[Place]) -> Iterator[Edit]:
    """The edits that turn a fresh import into the module as the kernel has it."""
    module, source = sys.modules[name], source_of(name)
    path = modules.file_of(module)

    def is_new_to_the_file(code: object) -> bool:
        if type(code) is types.FunctionType and code.__globals__ is vars(module) and code.__code__.co_filename == path:
            return not source.contains(code.__code__)
        return origins.is_notebook_code(code)

    def edits(place: Place, entries: Iterable[tuple[str, Any]], is_class: bool) -> Iterator[Edit]:
        for key, value in list(entries):
            is_touched = place / key in touched
            is_code = bool(introspect.functions_in(value)) or "__wrapped__" in instance_dict(value)
            if is_a(value, type) and introspect.module_name(value) == name and value.__name__ == key:
                if not issubclass(value, enum.Enum):
                    yield from edits(place / key, class_dict(value).items(), True)
            elif is_code:
                is_moved = any(
                    f.__name__ != key and key not in source.sites.imports for f in introspect.functions_in(value)
                )
                if is_touched or (is_moved and not is_class) or holds(value, is_new_to_the_file, 2):
                    yield Edit("put", place, key, value, is_touched)
            elif key.startswith("__") or (is_class and not is_touched and _belongs_to_the_class(key, value)):
                continue
            elif is_touched or key in source.rebound_later or (_is_data(value) and not is_borrowed(key, is_class)):
                yield Edit("put", place, key, value, is_touched)

    def is_borrowed(key: str, is_class: bool) -> bool:
        """Whether the name comes from a library, whose own object it must stay."""
        homes = [chain[0] for chain in source.sites.imports.get(key, ())]
        homes += [star for star in source.sites.star_imports if key in instance_dict(sys.modules.get(star))]
        return not is_class and not all(map(origins.is_own_module, homes))

    yield from edits(Place(name), vars(module).items(), False)
    for place in touched:
        if place.module == name and place.steps and type(place.steps[-1]) is str and place.value() is MISSING:
            yield Edit("drop", Place(name, place.steps[:-1]), place.steps[-1])


def _belongs_to_the_class(key: str, value: object) -> bool:
    return key in ("_abc_impl", "_field_defaults") or class_attribute(type(value), "__get__") is not MISSING


def _is_data(value: object) -> bool:
    """Other libraries' objects may be tied to what the import made, so they cross only if something rebinds them."""
    if is_a(value, types.ModuleType) or type(value) is object:
        return False
    return (
        is_a(value, (dict, type))
        or origins.is_users_code(type(value))
        or introspect.package_name(value) in _DATA_PACKAGES
    )


def files() -> dict[str, tuple[str, list[str] | None]]:
    """Where the kernel found each of the user's modules: its file, and its folders if it is a package."""
    found = {}
    for name in _own_names(len(sys.modules)):
        if path := modules.file_of(sys.modules.get(name)):
            folders = instance_dict(sys.modules[name]).get("__path__")
            found[name] = path, None if folders is None else list(folders)
    return found


@functools.lru_cache(maxsize=1)
def _own_names(module_count: int) -> list[str]:
    return [name for name in list(sys.modules) if origins.is_own_module(name)]


class Finder:
    """Imports the user's modules from those same files, though the folder or the path has changed since."""

    def __init__(self, known: dict[str, tuple[str, list[str] | None]]) -> None:
        self._known = known

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._known or not os.path.exists(self._known[name][0]):
            return None
        file, folders = self._known[name]
        return importlib.util.spec_from_file_location(name, file, submodule_search_locations=folders)


def imported_by(functions: Iterable[types.FunctionType]) -> set[str]:
    """The modules that these functions may import as they run, by a statement or by a name in a string."""
    found = set()
    for function in functions:
        names = code_names(function.__code__)
        found |= {function.__globals__.get("__name__", ""), *names.imports, *(names.words & sys.modules.keys())}
        found |= {part for name in names.imports for part in modules.submodules_named(name, names.words)}
    return found
