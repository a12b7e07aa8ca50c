"""Tell the user's own modules, which are edited and reloaded, from installed libraries."""

from __future__ import annotations

import functools
import importlib.machinery
import os
import sys
import sysconfig
import types

from nbsafe.introspect import instance_dict, is_a

SIDECAR_PACKAGE = "__nbsafe__"
_NEVER_OWN = frozenset({"__main__", "__mp_main__", "nbsafe", "torch", "numpy"})
_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)
_STANDARD_LIBRARY = os.path.normcase(sysconfig.get_path("stdlib")) + os.sep
_compiled_packages: dict[str, bool] = {}


@functools.lru_cache(maxsize=16384)
def is_installed_file(path: str) -> bool:
    path = os.path.normcase(os.path.abspath(path))
    if {"site-packages", "dist-packages"} & set(path.split(os.sep)):
        return True
    return path.startswith(_STANDARD_LIBRARY)


def loaded(name: str) -> types.ModuleType | None:
    module = sys.modules.get(name)
    return module if is_a(module, types.ModuleType) else None


def file_of(module: object) -> str:
    path = instance_dict(module).get("__file__")
    return path if type(path) is str else ""


def stamp_of(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def is_own(name: str) -> bool:
    """Whether the imported module `name` is the user's: pure Python, and outside the installed packages."""
    package = name.partition(".")[0]
    module = loaded(name)
    if module is None or package in _NEVER_OWN or package in sys.stdlib_module_names:
        return False
    path = file_of(module)
    if not path:
        folders = getattr(instance_dict(module).get("__spec__"), "submodule_search_locations", None)
        return bool(folders) and not any(map(is_installed_file, instance_dict(folders).get("_path", ["site-packages"])))
    return path.endswith(".py") and os.path.isabs(path) and not is_installed_file(path) and not _is_compiled(package)


def _is_compiled(package: str) -> bool:
    """A source checkout with extension modules cannot be imported a second time, so it counts as a library."""
    if package not in _compiled_packages:
        _compiled_packages[package] = any(
            name.startswith(package + ".") and file_of(module).endswith(_EXTENSIONS)
            for name, module in list(sys.modules.items())
        )
    return _compiled_packages[package]


def submodules_named(module_name: str, words: frozenset[str]) -> list[str]:
    """The imported submodules that code with these words can reach by attribute, as in `PIL.Image.open`."""
    found = []
    for word in words:
        if (name := f"{module_name}.{word}") in sys.modules:
            found += [name, *submodules_named(name, words - {word})]
    return sorted(found)
