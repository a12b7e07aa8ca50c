"""Tell the user's own modules, which are edited and reloaded, from libraries.

A library is whatever the user is not editing, and its folder's name does not tell: `pip install --target`,
Debian, Nix and a cloned repository all lie outside `site-packages`. So a package is a library if an installer
recorded it, if it has compiled parts, which cannot be imported twice, or if it is large and has not been edited
since the kernel imported it. A wrong answer costs time and not data, since the state of both kinds is carried.
"""

from __future__ import annotations

import functools
import importlib.machinery
import os
import sys
import sysconfig
import types
from pathlib import Path

from nbsafe.introspect import instance_dict, is_a

SIDECAR_PACKAGE = "__nbsafe__"
_NEVER_OWN = frozenset({"__main__", "__mp_main__", "nbsafe", "torch", "numpy", *sys.stdlib_module_names})
_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_STANDARD_LIBRARY = os.path.normcase(sysconfig.get_path("stdlib")) + os.sep
_MOST_OWN_FILES, _MOST_FOLDERS = 50, 200
# Large packages that the user turned out to be editing. A worker is given the kernel's set.
edited: set[str] = set()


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
def _contents_of(folder: str) -> tuple[bool, bool]:
    """Whether a package's folder is large, and whether it holds compiled modules."""
    count = 0
    for number, (_, inner, files) in enumerate(os.walk(folder)):
        if any(name.endswith(_EXTENSIONS) for name in files):
            return False, True
        count += sum(name.endswith(".py") for name in files)
        # A folder without code may hold a million images.
        inner[:] = [name for name in inner if name.isidentifier() and any(f.endswith(".py") for f in files)]
        if number > _MOST_FOLDERS:
            break
    return count > _MOST_OWN_FILES, False


def loaded(name: str) -> types.ModuleType | None:
    module = sys.modules.get(name)
    return module if is_a(module, types.ModuleType) else None


def file_of(module: object) -> str:
    path = instance_dict(module).get("__file__")
    return path if type(path) is str else ""


def is_compiled(module: object) -> bool:
    return is_a(module, types.ModuleType) and file_of(module).endswith(_EXTENSIONS)


def stamp_of(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def is_editable(name: str) -> bool:
    """Whether the imported module `name` is pure Python that no installer put there."""
    return _editable_size(name, instance_dict(loaded(name)).get("__spec__"), file_of(loaded(name))) is not None


def is_own(name: str) -> bool:
    """Whether the imported module `name` is the user's."""
    if name.partition(".")[0] in _NEVER_OWN or (module := loaded(name)) is None:
        return False
    return is_own_file(name, instance_dict(module).get("__spec__"), file_of(module))


def is_own_file(name: str, spec: object, path: str) -> bool:
    size = _editable_size(name, spec, path)
    return size == "small" or (size == "large" and name.partition(".")[0] in edited)


def _editable_size(name: str, spec: object, path: str) -> str | None:
    if name.partition(".")[0] in _NEVER_OWN:
        return None
    if not path:  # It is a namespace package, or was made up at run time.
        folders = instance_dict(getattr(spec, "submodule_search_locations", None)).get("_path")
        return "small" if folders and not any(map(is_installed_file, folders)) else None
    return _size_of_package(name, path)


@functools.lru_cache(maxsize=16384)
def _size_of_package(name: str, path: str) -> str | None:
    if not path.endswith(".py") or not os.path.isabs(path) or is_installed_file(path):
        return None
    depth = name.count(".") + (os.path.basename(path) == "__init__.py")
    if not 0 < depth < len(Path(path).parents):
        return "small"
    is_large, is_compiled = _contents_of(str(Path(path).parents[depth - 1]))
    return None if is_compiled else "large" if is_large else "small"


def submodules_named(module_name: str, words: frozenset[str]) -> list[str]:
    """Return the imported submodules that code with these words can reach by attribute, as in `PIL.Image.open`."""
    found = []
    for word in words:
        if (name := f"{module_name}.{word}") in sys.modules:
            found += [name, *submodules_named(name, words - {word})]
    return sorted(found)
