"""The user's own modules. A worker imports each afresh, and then gets the state that it has in the kernel."""

from __future__ import annotations

import ast
import enum
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import pathlib
import sys
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbsafe import introspect, modules, origins
from nbsafe.introspect import MISSING, class_attribute, class_dict, code_names, instance_dict, is_a
from nbsafe.sidecar.imports import imports_in
from nbsafe.transport import caches
from nbsafe.transport.state.places import Edit, Place, holds
from nbsafe.transport.state.sites import Sites

_STANDARD_DATA = frozenset(
    {"builtins", "collections", "types", "pathlib", "argparse", "datetime", "decimal", "fractions", "re", "functools"}
    | {"random", "configparser", "array"}
)
# Their objects are tied to the process that made them, and a worker's own import makes the right ones.
_NOT_DATA = frozenset(
    {"IPython", "ipykernel", "matplotlib", "wandb", "tqdm", "loguru", "rich", "typing_extensions", "click"}
)
# A module's file, its folders if it is a package, and its text if the file no longer has it.
Found = tuple[str, list[str] | None, bytes | None]


@dataclass
class Source:
    """What a module's text says. A worker imports the same text, though the file has been edited since."""

    sites: Sites = field(default_factory=Sites)
    code: set[tuple[Any, ...]] = field(default_factory=set)
    imported_at_once: set[str] = field(default_factory=set)
    rebound_later: set[str] = field(default_factory=set)
    with_computed_defaults: set[str] = field(default_factory=set)
    _verdicts: dict[types.CodeType, bool] = field(default_factory=dict)

    def contains(self, code: types.CodeType) -> bool:
        if code not in self._verdicts:
            self._verdicts[code] = (code.co_name, introspect.code_signature(code)) in self.code
        return self._verdicts[code]


def source_of(name: str) -> Source:
    known = origins.module_text(name)
    return _read(known, instance_dict(sys.modules[name]).get("__package__") or "") if known else Source()


@functools.lru_cache(maxsize=1024)
def _read(known: origins.ModuleText, package: str) -> Source:
    source = Source()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(known.text)
            code = compile(tree, known.path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return source  # the worker's import will say what is wrong
    source.with_computed_defaults = {
        node.name
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and not all(
            isinstance(part, ast.Constant) for part in (*node.args.defaults, *filter(None, node.args.kw_defaults))
        )
    }
    source.sites.read(tree, package)
    entries = [entry for statement in tree.body for entry in imports_in(statement)]
    source.imported_at_once = {name for e in entries for name in (e.module, f"{e.module}.{e.attribute}")}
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


def with_their_imports(names: set[str]) -> list[str]:
    """These modules, and those that the user's own among them are sure to import, for a waiting worker to import."""
    return sorted(names.union(*(source_of(name).imported_at_once for name in needed_with(names))))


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
                if (
                    is_touched
                    or (is_moved and not is_class)
                    or holds(value, is_new_to_the_file, 2)
                    or _has_entries(value)
                ):
                    yield Edit("put", place, key, value, is_touched)
                elif type(value) is types.FunctionType and value.__globals__ is vars(module):
                    for part in ("__defaults__", "__kwdefaults__") * (key in source.with_computed_defaults):
                        yield Edit("put", place / key, part, getattr(value, part))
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
    if is_a(value, types.ModuleType) or type(value) is object:
        return False
    package = introspect.package_name(value)
    is_standard = package in sys.stdlib_module_names and not is_a(value, (dict, type))
    return package in _STANDARD_DATA if is_standard else package not in _NOT_DATA


def _has_entries(value: object) -> bool:
    is_cache = type(value) is functools._lru_cache_wrapper and origins.is_users_code(value.__wrapped__)
    return is_cache and bool(caches.entries_of(value))


def files() -> dict[str, Found]:
    found: dict[str, Found] = {}
    for name, known in origins.own_module_texts().items():
        folders = instance_dict(sys.modules[name]).get("__path__")
        is_edited = modules.stamp_of(known.path) != known.stamp
        found[name] = known.path, None if folders is None else list(folders), known.text if is_edited else None
    return found


class Finder:
    """Imports the user's modules as the kernel did, though the folder, the path or the file has changed since."""

    def __init__(self, known: dict[str, Found]) -> None:
        self._known = known

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._known:
            return None
        file, folders, text = self._known[name]
        loader = None if text is None else _EarlierText(file, text)
        return importlib.util.spec_from_file_location(name, file, loader=loader, submodule_search_locations=folders)


class _EarlierText(importlib.abc.SourceLoader):
    def __init__(self, file: str, text: bytes) -> None:
        self._file, self._text = file, text

    def get_filename(self, name: str | None = None) -> str:
        return self._file

    def get_data(self, path: str) -> bytes:
        return self._text if path == self._file else pathlib.Path(path).read_bytes()


def imported_by(functions: Iterable[types.FunctionType]) -> set[str]:
    """The modules that these functions may import as they run, by a statement or by a name in a string."""
    found = set()
    for function in functions:
        names = code_names(function.__code__)
        found |= {function.__globals__.get("__name__", ""), *names.imports, *(names.words & sys.modules.keys())}
        found |= {part for name in names.imports for part in modules.submodules_named(name, names.words)}
    return found
