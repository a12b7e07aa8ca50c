"""What cells set outside the notebook's names, and a file needs too: the import path, and libraries' settings."""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
from collections.abc import Iterable

from nbsafe.base import introspect, libraries, modules, origins
from nbsafe.base.introspect import MISSING, instance_dict, package_of
from nbsafe.base.origins import notebook
from nbsafe.sidecar import module_changes, plain_values, store, supplies
from nbsafe.sidecar.steps import IMPORT_PATH, Flaw, Step, settings_of
from nbsafe.sidecar.supplies import Supply
from nbsafe.syntax import bindings
from nbsafe.syntax.scopes import Scope
from nbsafe.syntax.statements import last_name, root_name

# What a cell sets in these is about the notebook's own process.
_NO_SETTINGS = frozenset({"sys", "os", "warnings", "logging", "matplotlib", "IPython", "nbsafe", "multiprocessing", ""})
# Most bare calls into the standard library, torch and numpy set nothing, such as `gc.collect()`.
_SETTER = re.compile(r"(?<!re)set|use_|register|limit|enable|disable")


def library_of(name: str) -> str:
    """Return the package of the module, or of the imported function or class, that a name stands for."""
    value = notebook.namespace.get(name)
    package = "" if origins.is_notebook_code(value) else introspect.library_of(value)
    return "" if package in _NO_SETTINGS else package


def stored_into(scopes: list[Scope]) -> set[str]:
    """Return the libraries to whose attributes or items this code assigns."""
    parts = ((part, scope) for scope in scopes if scope.namespace is notebook.namespace for part in scope.parts)
    stores = ((part, scope) for part, scope in parts if isinstance(part, (ast.Attribute, ast.Subscript)))
    roots = {root_name(p) for p, scope in stores if isinstance(p.ctx, ast.Store) and not scope.is_local(root_name(p))}
    return set(map(library_of, roots)) - {""}


def called_for_a_setting(scopes: list[Scope]) -> set[str]:
    """Return the libraries that this code calls without using the result, as in `cv2.setNumThreads(0)`."""
    found = set()
    for scope in (scope for scope in scopes if scope.namespace is notebook.namespace):
        for call in (call for call in scope.calls if scope.is_bare(call) and not scope.is_local(root_name(call))):
            package = library_of(root_name(call))
            if package not in libraries.FOUNDATIONS or _SETTER.search(last_name(call)):
                found.add(package)
    return found - {""}


def packages_used(imported: Iterable[str]) -> set[str]:
    """Return the packages of these modules, and the libraries that those import, as torchvision does Pillow."""
    packages = {package_of(name) for name in imported}
    return packages.union(*(_imported_by(package, len(sys.modules)) for package in packages))


@functools.lru_cache(maxsize=256)
def _imported_by(package: str, module_count: int) -> set[str]:
    """Return the libraries that a library's modules hold. The count is there to outdate the cache."""
    if package in libraries.FOUNDATIONS:
        return set()
    parts = (module for name, module in list(sys.modules.items()) if package_of(name) == package)
    held = (value for part in parts for value in list(instance_dict(part).values()))
    return set(map(introspect.library_of, held)) - libraries.FOUNDATIONS


def flags() -> list[Supply]:
    """Return a line for each `module.FLAG = ...` of an unmarked cell, with the value that the flag has now."""
    own, found = module_changes.names_in_the_notebook(), dict[str, Supply]()
    for statement in bindings.naming(""):
        if not statement.stored or "worker_safe" in statement.cell.source:
            continue
        for part in filter(module_changes.is_a_target, statement.parts):
            root, target, value = root_name(part), ast.unparse(part), module_changes.stored_at(part)
            module = own.get(root) or library_of(root)
            # A property keeps its value elsewhere, as torch's switches do, and only running it would tell.
            if not module or target in found or value is MISSING or hasattr(type(value), "__set__"):
                continue
            source = plain_values.source_of(value)
            step = Step.editing(settings_of(module), f"{target} = {source}", statement.cell.number)
            if source is None:
                step.flaw = Flaw(f"{statement} stands in an unmarked cell", "mark that cell")
            elif root in own:
                step.words = frozenset([module_changes.name_of_target(part)])
            if source or root not in own:  # In the user's own modules, only what reads such a value is refused.
                found[target] = supplies.with_inner([step], target)
    return list(reversed(found.values()))


def import_path() -> Supply | None:
    """Return a line for each folder that cells have added to `sys.path`."""
    if not any("sys.path" in cell.source or "addsitedir" in cell.source for cell in notebook.cells):
        return None
    usual = {*map(str, store.roots()), *map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))}
    standard = sys.path.index(folder) if (folder := os.path.dirname(os.__file__)) in sys.path else 0
    added = {
        entry: place < standard
        for place, entry in enumerate(sys.path)
        if type(entry) is str and os.path.isdir(entry) and os.path.abspath(entry) not in usual
        if not modules.is_installed_file(os.path.join(os.path.abspath(entry), "module.py"))
    }
    lines = [f"sys.path.insert(0, {plain_values.quoted(each)})" for each in reversed(added) if added[each]]
    lines += [f"sys.path.append({plain_values.quoted(each)})" for each in added if not added[each]]
    steps = [Step.editing(IMPORT_PATH, line) for line in lines]
    return supplies.with_inner(steps, IMPORT_PATH) if steps else None


def needs_the_import_path(module: str) -> bool:
    file = modules.file_of(sys.modules.get(module))
    return bool(file) and not modules.is_installed_file(file)
