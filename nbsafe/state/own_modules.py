"""The user's own modules: which of them a worker needs, and how its imports find them.

A worker does not run such a module, since a top level may draw a random split or empty a file. It imports an empty
module of that name, which the payload fills (`transport/own_copies.py`).
"""

from __future__ import annotations

import ast
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import pathlib
import sys
import types
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbsafe.base import modules, origins
from nbsafe.base.closures import closure
from nbsafe.base.findings import NbSafeError
from nbsafe.base.introspect import code_names, instance_dict
from nbsafe.base.settings import settings

_PLAIN_LOADERS = (importlib.machinery.SourceFileLoader, importlib.machinery.ExtensionFileLoader)
_EMPTY = b""


class _Imports(NamedTuple):
    """The modules that a module's text imports."""

    anywhere: set[str]
    at_the_top: set[str]


def _imports_of(name: str) -> _Imports:
    known = origins.module_text(name)
    return _read(known, instance_dict(sys.modules[name]).get("__package__") or "") if known else _Imports(set(), set())


@functools.lru_cache(maxsize=4096)
def _read(known: origins.ModuleText, package: str) -> _Imports:
    anywhere, at_the_top = (
        {name for node in nodes for name in _imported_by(node, package)}
        for nodes in (ast.walk(known.tree), known.tree.body)
    )
    return _Imports(anywhere, at_the_top)


def _imported_by(node: ast.AST, package: str) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        parents = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
        module = ".".join(filter(None, [*parents, node.module]))
        return [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def imported_by(functions: Iterable[types.FunctionType]) -> set[str]:
    """Return the modules that these functions may import as they run, by a statement or by a name in a string."""
    found = set()
    for function in functions:
        names = code_names(function.__code__)
        found |= {function.__globals__.get("__name__", ""), *names.imports, *(names.words & sys.modules.keys())}
        found |= {part for name in names.imports for part in modules.submodules_named(name, names.words)}
    return found


def needed_with(names: Iterable[str]) -> list[str]:
    """Return the user's modules among these and those that they import, in the order in which their imports ended."""

    def imported_with(name: str) -> list[str]:
        package = name.rpartition(".")[0]
        # A package that workers import may itself import a module that they do not.
        if modules.is_editable(name):
            return [package, *_imports_of(name).anywhere]
        return [package] if origins.is_replaced_module(name) else []

    found = closure(names, imported_with)
    return [name for name in list(sys.modules) if name in found and origins.is_own_module(name)]


def every_one() -> list[str]:
    """Return all of the user's modules that have been imported."""
    return list(filter(origins.is_own_module, origins.editable_module_texts()))


def with_their_imports(names: set[str]) -> list[str]:
    """Add to these modules those that the user's own among them are sure to import, for an idle worker to import."""
    return sorted(names.union(*(_imports_of(name).at_the_top for name in needed_with(names))))


class Found(NamedTuple):
    """Where a child finds a module."""

    file: str
    # None unless it is a package.
    folders: list[str] | None
    # None if the file still has the text that the kernel imported, and empty if the module is copied.
    text: bytes | None = None


def files(copied: Collection[str] = ()) -> dict[str, Found]:
    """Return the modules that no installer put there, as a `Finder` needs them."""
    found = {}
    for name, known in origins.editable_module_texts().items():
        folders = instance_dict(sys.modules[name]).get("__path__")
        if name in copied:
            found[name] = Found(known.path, folders and list(folders), _EMPTY)
        elif not origins.is_own_module(name):
            text = known.text if modules.stamp_of(known.path) != known.stamp else None
            found[name] = Found(known.path, folders and list(folders), text)
    return found


def libraries_off_the_path(packages: Iterable[str]) -> dict[str, Found | None]:
    """Return the packages that a worker may not find on its path, such as a clone or what `torch.hub` imported.

    The user's modules are listed with None, so that the `Finder` stops whatever would run one.
    """
    on_path = {os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and entry}
    found: dict[str, Found | None] = dict.fromkeys(every_one() + origins.replaced_modules())
    for name in set(packages) - sys.stdlib_module_names - found.keys():
        held = instance_dict(modules.loaded(name))
        loader, folders = held.get("__loader__"), held.get("__path__")
        if type(loader) in _PLAIN_LOADERS and vars(loader)["name"] == name and type(folders) in (list, type(None)):
            file = vars(loader)["path"]
            if os.path.dirname(file if folders is None else os.path.dirname(file)) not in on_path:
                found[name] = Found(file, folders)
    return found


def how_to_import(name: str) -> str:
    """Return the line that makes workers import a module of the user's."""
    return f"`%config NbSafe.import_modules = {[*settings.import_modules, name.partition('.')[0]]}`"


class Finder:
    """Imports the user's modules as the kernel did, though the folder, the path or the file has changed since."""

    def __init__(self, known: Mapping[str, Found | None]) -> None:
        self._known = known

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._known:
            return None
        if (found := self._known[name]) is None:
            # Code would take an ImportError for a missing optional package, and go on with other data.
            raise NbSafeError(
                f"A worker has no copy of {name}, since none of the dataset's code names it, or it cannot be sent.\n"
                f"Fix: write `import {name}` in the function that needs it. Or, if it is safe for each worker to run "
                f"that file again: {how_to_import(name)}"
            )
        file, folders, text = found
        loader = None if text is None else _GivenText(file, text)
        return importlib.util.spec_from_file_location(name, file, loader=loader, submodule_search_locations=folders)


class _GivenText(importlib.abc.SourceLoader):
    """Imports a module from the text that the kernel has for it."""

    def __init__(self, file: str, text: bytes) -> None:
        self._file, self._text = file, text

    def get_filename(self, name: str | None = None) -> str:
        return self._file

    def get_resource_reader(self, name: str) -> Any:
        return importlib.machinery.SourceFileLoader(name, self._file).get_resource_reader(name)

    def get_data(self, path: str) -> bytes:
        return self._text if path == self._file else pathlib.Path(path).read_bytes()
