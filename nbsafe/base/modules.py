"""Tell the user's own modules, which workers get as copies, from libraries, which workers import.

A folder's name does not tell which is which: `pip install --target`, Debian, Nix and a cloned repository all lie
outside `site-packages`. So a package is a library if an installer recorded it, if it has compiled parts, which cannot
be copied, if a library's own import needs it, or if the user lists it in `NbSafe.import_modules`.
"""

from __future__ import annotations

import functools
import importlib.machinery
import itertools
import os
import sys
import sysconfig
import types
from pathlib import Path

from nbsafe.base.introspect import instance_dict, is_module, name_of_module, package_of
from nbsafe.base.settings import settings

SIDECAR_PACKAGE = "__nbsafe__"
_NEVER_OWN = frozenset({"__main__", "__mp_main__", "nbsafe", "torch", "numpy", *sys.stdlib_module_names})
_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_STANDARD_LIBRARY = os.path.normcase(sysconfig.get_path("stdlib")) + os.sep
_MOST_FOLDERS = 200
# The packages that no installer put there, and that a library imports.
needed_by_libraries: set[str] = set()


def imported_by_workers() -> tuple[str, ...]:
    return *settings.import_modules, *needed_by_libraries


@functools.lru_cache(maxsize=16384)
def is_installed_file(path: str) -> bool:
    """Whether an installer put the file there."""
    parts = Path(path := os.path.normcase(os.path.abspath(path))).parts
    if path.startswith(_STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & set(parts):
        return True
    return any(parts[depth] in _recorded_in(os.path.join(*parts[:depth])) for depth in range(1, len(parts)))


@functools.lru_cache(maxsize=1024)
def _recorded_in(folder: str) -> frozenset[str]:
    """Return the top-level files and folders that installers have recorded here. An editable install records none."""
    if not any(os.path.normcase(os.path.abspath(entry)) == folder for entry in sys.path if isinstance(entry, str)):
        return frozenset()
    lines = (line for record in Path(folder).glob("*.dist-info/RECORD") for line in record.read_bytes().splitlines())
    return frozenset(os.path.normcase(os.fsdecode(line.split(b",")[0].split(b"/")[0])) for line in lines)


@functools.lru_cache(maxsize=1024)
def _has_compiled_parts(folder: str) -> bool:
    for _, inner, files in itertools.islice(os.walk(folder), _MOST_FOLDERS):
        if any(name.endswith(_EXTENSIONS) for name in files):
            return True
        # A folder without code may hold a million images.
        inner[:] = [name for name in inner if name.isidentifier() and any(f.endswith(".py") for f in files)]
    return False


def loaded(name: str) -> types.ModuleType | None:
    module = sys.modules.get(name)
    return module if is_module(module) else None


def has_its_spec(name: str) -> bool:
    """Whether `sys.modules` holds the module that importing this name made."""
    return getattr(instance_dict(loaded(name)).get("__spec__"), "name", None) == name


def file_of(module: object) -> str:
    path = instance_dict(module).get("__file__")
    return path if type(path) is str else ""


def is_compiled(module: object) -> bool:
    return is_module(module) and file_of(module).endswith(_EXTENSIONS)


def stamp_of(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def is_editable(name: str) -> bool:
    """Whether the imported module `name` is Python source that no installer put there."""
    return _is_editable_file(name, instance_dict(loaded(name)).get("__spec__"), file_of(loaded(name)))


def is_own(name: str) -> bool:
    """Whether the imported module `name` is the user's."""
    if package_of(name) in _NEVER_OWN or (module := loaded(name)) is None:
        return False
    return is_own_file(name, instance_dict(module).get("__spec__"), file_of(module))


def has_replaced_itself(name: str) -> bool:
    """Whether a module of the user's has put another object in its place, by `sys.modules[__name__] = ...`."""
    if package_of(name) in _NEVER_OWN or sys.modules.get(name) is None or has_its_spec(name):
        return False
    # A module that names its file is copied like any other.
    if is_own(name) and name_of_module(loaded(name)) == name:
        return False
    spec = _spec_on_the_path(name, id(sys.modules[name]))
    return spec is not None and is_own_file(name, spec, spec.origin or "")


@functools.lru_cache(maxsize=1024)
def _spec_on_the_path(name: str, entry_id: int) -> importlib.machinery.ModuleSpec | None:
    parent = name.rpartition(".")[0]
    if parent and not is_own(parent):
        return None
    folders = instance_dict(loaded(parent)).get("__path__", []) if parent else None
    return importlib.machinery.PathFinder.find_spec(name, folders)


def is_own_file(name: str, spec: object, path: str) -> bool:
    is_listed = package_of(name) in imported_by_workers()
    return not is_listed and _is_editable_file(name, spec, path) and not _is_beside_compiled_code(name, path)


def _is_editable_file(name: str, spec: object, path: str) -> bool:
    if package_of(name) in _NEVER_OWN:
        return False
    if not path:  # It is a namespace package, or was made up at run time.
        folders = instance_dict(getattr(spec, "submodule_search_locations", None)).get("_path")
        return bool(folders) and not any(map(is_installed_file, folders or ()))
    return path.endswith(".py") and not is_installed_file(path)


@functools.lru_cache(maxsize=16384)
def _is_beside_compiled_code(name: str, path: str) -> bool:
    depth, folders = name.count(".") + (os.path.basename(path) == "__init__.py"), Path(path).absolute().parents
    return bool(path) and 0 < depth < len(folders) and _has_compiled_parts(str(folders[depth - 1]))


def submodules_named(module_name: str, words: frozenset[str]) -> list[str]:
    """Return the imported submodules that code with these words can reach by attribute, as in `PIL.Image.open`."""
    found = []
    for word in words:
        if (name := f"{module_name}.{word}") in sys.modules:
            found += [name, *submodules_named(name, words - {word})]
    return sorted(found)
