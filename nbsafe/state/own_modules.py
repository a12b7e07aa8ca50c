"""The user's own modules. A worker imports each afresh for every job, and then gets the state that it has in the
kernel.

Sending them by value would fail on what they make as they are imported, such as a tokenizer or an open log.
Importing alone would give other data, since a top level may draw a random split or read a file that has changed
since. So a worker imports the text that the kernel imported, and then every value in it that can cross is
replaced by the kernel's.
"""

from __future__ import annotations

import ast
import enum
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import io
import os
import pathlib
import sys
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbsafe import introspect, modules, origins
from nbsafe.graph import edges
from nbsafe.history.statements import bound_names, is_simple
from nbsafe.introspect import MISSING, class_attribute, class_dict, code_names, instance_dict, is_a
from nbsafe.state import scope
from nbsafe.state.places import Edit, Item, Place, entries_of

# A module's file, its folders if it is a package, and its text if the file no longer has it.
Found = tuple[str, list[str] | None, bytes | None]


@dataclass
class Source:
    """What a module's text says. A worker imports the same text, though the file has been edited since."""

    code: set[tuple[Any, ...]] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)
    imported_at_once: set[str] = field(default_factory=set)
    # The names that its statements bind whenever it is imported, and those that they may bind.
    always_bound: set[str] = field(default_factory=set)
    bound: set[str] = field(default_factory=set)
    _verdicts: dict[types.CodeType, bool] = field(default_factory=dict)

    def contains(self, code: types.CodeType) -> bool:
        if code not in self._verdicts:
            self._verdicts[code] = (code.co_name, introspect.code_signature(code)) in self.code
        return self._verdicts[code]


_PLAIN_LOADERS = (importlib.machinery.SourceFileLoader, importlib.machinery.ExtensionFileLoader)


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
        return source  # The worker's import will say what is wrong.
    source.imported = {name for node in ast.walk(tree) for name in _imported_by(node, package)}
    source.imported_at_once = {name for node in tree.body for name in _imported_by(node, package)}
    source.code = {(part.co_name, introspect.code_signature(part)) for part in introspect.code_objects(code)}
    source.always_bound = {name for node in tree.body if is_simple(node) for name in bound_names(node)}
    source.bound = {name for node in tree.body for name in bound_names(node)}
    return source


def _imported_by(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        parents = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
        module = ".".join(filter(None, [*parents, node.module]))
        return [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def needed_with(names: Iterable[str]) -> list[str]:
    """These of the user's modules, and those that they import."""
    found: dict[str, None] = {}
    waiting = sorted(names)
    while waiting:
        if (name := waiting.pop()) not in found and origins.is_own_module(name):
            found[name] = None
            waiting += [name.rpartition(".")[0], *source_of(name).imported]
    return sorted(found)


def with_their_imports(names: set[str]) -> list[str]:
    """These modules, and those that the user's own among them are sure to import, for a waiting worker to import."""
    return sorted(names.union(*(source_of(name).imported_at_once for name in needed_with(names))))


def state_of(name: str) -> Iterator[tuple[Edit, bool]]:
    """The edits that turn a fresh import into the module as the kernel has it, each with whether the import
    makes no such value.
    """
    module, source = sys.modules[name], source_of(name)
    libraries = [other for other in source.imported if modules.loaded(other) and not origins.is_own_module(other)]
    # A name that comes from a library must stay that library's own object.
    borrowed = {id(value) for other in libraries for value in list(instance_dict(sys.modules[other]).values())}

    def is_from_the_file(code: object) -> bool:
        return type(code) is types.FunctionType and code.__globals__ is vars(module) and source.contains(code.__code__)

    def is_new_to_the_file(code: object) -> bool:
        is_here = type(code) is types.FunctionType and code.__code__.co_filename == modules.file_of(module)
        return origins.is_notebook_code(code) or (is_here and not is_from_the_file(code))

    def edits(place: Place, entries: Iterable[tuple[str, Any]]) -> Iterator[tuple[Edit, bool]]:
        for key, value in list(entries):
            registry = instance_dict(value).get("registry") if type(value) is types.FunctionType else None
            held = [value, *registry.values()] if type(registry) is types.MappingProxyType else [value]
            is_new = edges.holds(held, is_new_to_the_file, 3) or (not place.steps and key not in source.bound)
            code = introspect.functions_in(instance_dict(value).get("__wrapped__", value))
            if is_a(value, type) and introspect.module_name(value) == name and value.__name__ == key:
                yield from () if issubclass(value, enum.Enum) else edits(place / key, class_dict(value).items())
            elif code and not is_new and not _has_entries(value) and (place.steps or code[0].__name__ == key):
                if is_from_the_file(value):
                    yield from ((edit, False) for edit in _held_by(value, place / key))
                elif not place.steps and not edges.holds(value, is_from_the_file, 2):
                    yield Edit("put", place, {key: value}), False
            elif code and (is_new or _has_entries(value)):
                yield Edit("put", place, {key: value}), True
            elif not key.startswith("__") and _is_data(value, is_in_class=bool(place.steps) and not is_new, key=key):
                is_borrowed = not introspect.is_scalar(value) and id(value) in borrowed and not callable(value)
                yield from () if is_borrowed else [(Edit("put", place, {key: value}), is_new)]

    yield from edits(Place(name), vars(module).items())
    if deleted := source.always_bound - vars(module).keys() - {"*"}:
        yield Edit("drop", Place(name), sorted(deleted)), False


def _held_by(function: types.FunctionType, place: Place) -> Iterator[Edit]:
    """Its defaults, and the data in its closure and its attributes."""
    defaults = {part: getattr(function, part) for part in ("__defaults__", "__kwdefaults__") if getattr(function, part)}
    if values := defaults | {
        key: value for key, value in vars(function).items() if not callable(value) and not key.startswith("__")
    }:
        yield Edit("put", place, values)
    for position, cell in enumerate(function.__closure__ or ()):
        held = entries_of(cell)
        if held and not callable(held["cell_contents"]):
            yield Edit("put", place / "__closure__" / Item(position), held)


def _is_data(value: object, *, is_in_class: bool, key: str) -> bool:
    if is_in_class and (
        key in ("_abc_impl", "_field_defaults") or class_attribute(type(value), "__get__") is not MISSING
    ):
        return False
    # A worker's own import makes the right ones of these, which are tied to a process or known by their identity.
    is_local = (
        scope.is_resource(value)
        or scope.is_the_kernels(value)
        or introspect.package_name(value) in ("typing", "__future__")
    )
    is_local |= is_a(value, (io.FileIO, io.BufferedWriter, io.TextIOWrapper)) and value.closed  # type: ignore[attr-defined]
    return not is_local and not is_a(value, types.ModuleType) and type(value) is not object


def _has_entries(value: object) -> bool:
    is_cache = type(value) is functools._lru_cache_wrapper and origins.is_users_code(value.__wrapped__)
    return is_cache and bool(value.cache_info().currsize)  # type: ignore[attr-defined]


def files() -> dict[str, Found]:
    found: dict[str, Found] = {}
    for name, known in origins.editable_module_texts().items():
        folders = instance_dict(sys.modules[name]).get("__path__")
        is_edited = modules.stamp_of(known.path) != known.stamp
        found[name] = known.path, None if folders is None else list(folders), known.text if is_edited else None
    return found


def libraries_off_the_path(packages: Iterable[str]) -> dict[str, Found]:
    """Those that the path may not lead to again: a clone in the working folder, or what `torch.hub` has imported."""
    on_path = {os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and entry}
    found: dict[str, Found] = {}
    for name in set(packages) - sys.stdlib_module_names:
        held = instance_dict(modules.loaded(name))
        loader, folders = held.get("__loader__"), held.get("__path__")
        if type(loader) in _PLAIN_LOADERS and vars(loader)["name"] == name and type(folders) in (list, type(None)):
            file = vars(loader)["path"]
            if os.path.dirname(file if folders is None else os.path.dirname(file)) not in on_path:
                found[name] = file, folders, None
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
