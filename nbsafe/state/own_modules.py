"""The user's own modules: which a worker needs, and how it comes by each.

Running a top level again is how stock spawn works, and some modules rely on it, since they make a tokenizer or set
compiled code up. So for every job a worker imports the text that the kernel imported. That alone would give other
data, since a top level may draw a random split, so its values are then replaced by the kernel's (`own_values.py`).

A module whose top level could destroy something is never run. It is *copied*: the worker imports an empty module of
that name, which the payload fills by value, as it does the notebook's namespace.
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
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbsafe import introspect, modules, origins
from nbsafe.findings import NbSafeError
from nbsafe.history.statements import bound_names, is_simple
from nbsafe.introspect import code_names, instance_dict
from nbsafe.state import import_harm

_PLAIN_LOADERS = (importlib.machinery.SourceFileLoader, importlib.machinery.ExtensionFileLoader)
_EMPTY = b""


@dataclass
class Source:
    """What a module's text says. A worker imports the same text, though the file has been edited since."""

    signatures: set[tuple[Any, ...]] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)
    imported_at_top: set[str] = field(default_factory=set)
    # The names that its statements bind whenever it is imported, and those that they may bind.
    always_bound: set[str] = field(default_factory=set)
    bound: set[str] = field(default_factory=set)
    _verdicts: dict[types.CodeType, bool] = field(default_factory=dict)

    def contains(self, code: types.CodeType) -> bool:
        if code not in self._verdicts:
            self._verdicts[code] = (code.co_name, introspect.code_signature(code)) in self.signatures
        return self._verdicts[code]


def source_of(name: str) -> Source:
    known = origins.module_text(name)
    return _read(known, instance_dict(sys.modules[name]).get("__package__") or "") if known else Source()


@functools.lru_cache(maxsize=1024)
def _read(known: origins.ModuleText, package: str) -> Source:
    source = Source()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(known.text)
            code = compile(tree, known.path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return source  # The worker's import will say what is wrong.
    source.imported = {name for node in ast.walk(tree) for name in _imported_by(node, package)}
    source.imported_at_top = {name for node in tree.body for name in _imported_by(node, package)}
    source.signatures = {(part.co_name, introspect.code_signature(part)) for part in introspect.code_objects(code)}
    source.always_bound = {name for node in tree.body if is_simple(node) for name in bound_names(node)}
    source.bound = {name for node in tree.body for name in bound_names(node)}
    return source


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
    return list(filter(_with_all_they_import(names, _is_own).__contains__, list(sys.modules)))


def _with_all_they_import(names: Iterable[str], is_followed: Callable[[str], bool]) -> set[str]:
    found, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) not in found and is_followed(name):
            found.add(name)
            waiting += [name.rpartition(".")[0], *source_of(name).imported]
    return found


def _is_own(name: str) -> bool:
    """Whether a module is to be treated as the user's.

    A large package counts as a library, and so is imported ahead. Once an import of it could do harm, it is noted as
    the user's for good.
    """
    package = name.partition(".")[0]
    if not origins.is_own_module(name) and modules.is_editable(name) and not is_safe_to_import(package):
        modules.edited.add(package)
    return origins.is_own_module(name)


def with_their_imports(names: set[str]) -> list[str]:
    """Add to these modules those that the user's own among them are sure to import, for an idle worker to import."""
    return sorted(names.union(*(source_of(name).imported_at_top for name in needed_with(names))))


def is_safe_to_import(name: str) -> bool:
    """Whether a new interpreter may import this module. That may run any of its package, and what that imports."""
    return _is_safe_among(name.partition(".")[0], tuple(origins.editable_module_texts().items()))


@functools.lru_cache(maxsize=64)
def _is_safe_among(package: str, texts: tuple[tuple[str, origins.ModuleText], ...]) -> bool:
    editable = dict(texts)
    parts = [name for name in editable if name.partition(".")[0] == package]
    return not any(map(import_harm.of, _with_all_they_import(parts, editable.__contains__)))


def harmful() -> dict[str, str]:
    """Return the user's modules that must not run again, each with the reason."""
    names = filter(origins.is_own_module, origins.editable_module_texts())
    return {name: harm for name in names if (harm := import_harm.of(name))}


class Found(NamedTuple):
    """Where a child finds a module."""

    file: str
    # None unless it is a package.
    folders: list[str] | None
    # None if the file still has the text that the kernel imported, and empty if the module is copied.
    text: bytes | None = None
    harm: str = ""


def files(copied: Iterable[str] = ()) -> dict[str, Found]:
    """Return the modules that no installer put there, as a `Finder` needs them."""
    found, harms = {}, harmful()
    for name, known in origins.editable_module_texts().items():
        folders = instance_dict(sys.modules[name]).get("__path__")
        text = known.text if modules.stamp_of(known.path) != known.stamp else None
        found[name] = Found(
            known.path, folders and list(folders), _EMPTY if name in copied else text, harms.get(name, "")
        )
    return found


def libraries_off_the_path(packages: Iterable[str]) -> dict[str, Found]:
    """Return the packages that a worker may not find on its path, such as a clone or what `torch.hub` imported.

    The user's harmful modules are listed too, so that the `Finder` stops a library that would import one.
    """
    on_path = {os.path.abspath(entry) for entry in sys.path if isinstance(entry, str) and entry}
    found = {name: Found("", None, None, harm) for name, harm in harmful().items()}
    for name in set(packages) - sys.stdlib_module_names - found.keys():
        held = instance_dict(modules.loaded(name))
        loader, folders = held.get("__loader__"), held.get("__path__")
        if type(loader) in _PLAIN_LOADERS and vars(loader)["name"] == name and type(folders) in (list, type(None)):
            file = vars(loader)["path"]
            if os.path.dirname(file if folders is None else os.path.dirname(file)) not in on_path:
                found[name] = Found(file, folders)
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
        file, folders, text, harm = self._known[name]
        if harm and text != _EMPTY:
            # Code would take an ImportError for a missing optional package, and go on with other data.
            raise NbSafeError(
                f"A worker does not import {name}, since {harm}.\n"
                f"Fix: write `import {name}` in the function that needs it, and workers get the notebook's copy."
            )
        import_harm.seen[name] = harm
        loader = None if text is None else _GivenText(file, text)
        return importlib.util.spec_from_file_location(name, file, loader=loader, submodule_search_locations=folders)


class _GivenText(importlib.abc.SourceLoader):
    """Imports a module from the text that the kernel has for it."""

    def __init__(self, file: str, text: bytes) -> None:
        self._file, self._text = file, text

    def get_filename(self, name: str | None = None) -> str:
        return self._file

    def get_data(self, path: str) -> bytes:
        return self._text if path == self._file else pathlib.Path(path).read_bytes()
