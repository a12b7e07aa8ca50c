"""Load a checkpoint that names an older sidecar with the notebook's definitions, as if nothing had been marked.

Any edit of a marked cell gives its sidecar another name. If a checkpoint's `Config` came from the old file,
it would be a second class, unequal to the notebook's, and `cfg.pool == Pool.MAX` would be false in silence. So in
a kernel an unnamed sidecar is never imported as it is. Its module first offers the notebook's definition of
a name, and runs the stored source only for a name that the notebook lacks.
"""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.modules import SIDECAR_PACKAGE
from nbsafe.base.origins import notebook
from nbsafe.base.patching import Patches
from nbsafe.sidecar import registry, store


def install(patches: Patches) -> None:
    patches.add_to(sys.meta_path, _Finder(), first=True)
    patches.when_imported("torch._weights_only_unpickler", functools.partial(_allow_under_every_name, patches))


def _notebooks_own(name: str) -> Any:
    value = notebook.namespace.get(name)
    return value if origins.is_notebook_code(value) else None


class _Finder:
    """Imports each unnamed sidecar as a module whose names are looked up one by one."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> Any:
        if name == SIDECAR_PACKAGE:
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        if not name.startswith(SIDECAR_PACKAGE + "."):
            return None
        file = name.partition(".")[2] + ".py"
        folders = [*map(str, store.roots_in_use()), *sys.path]
        found = next(filter(os.path.isfile, (os.path.join(folder, SIDECAR_PACKAGE, file) for folder in folders)), None)
        # Without its file a checkpoint still opens, if the notebook has the definitions.
        return importlib.machinery.ModuleSpec(name, self, origin=found and os.path.abspath(found))  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        notebook.sidecar_modules.add(module.__name__)
        module.__getattr__ = _Stored(module.__name__, module.__spec__.origin).look_up


class _Stored:
    """An unnamed sidecar on disk, which is run only for a name that the notebook lacks."""

    def __init__(self, name: str, path: str | None) -> None:
        self._name, self._path = name, path
        self._module: types.ModuleType | None = None

    def look_up(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if (own := _notebooks_own(name)) is not None:
            self._use_notebooks_classes()
            return own
        if self._path is None:
            raise ModuleNotFoundError(
                f"{name} is not defined in this notebook, and its sidecar {self._name} was not found. Run the cell "
                f"that defines {name}, or copy the {SIDECAR_PACKAGE} folder from where the checkpoint was saved."
            )
        if self._module is None:
            self._run(self._path)
        self._use_notebooks_classes()
        return getattr(self._module, name)

    def _run(self, path: str) -> None:
        """Run the file one statement at a time, so that a default or a base class is already the notebook's."""
        name = registry.PrivateName(self._name)
        self._module = sys.modules[name] = types.ModuleType(name)
        self._module.__file__ = path
        try:
            with open(path, "rb") as file:
                body = ast.parse(file.read(), path).body
            futures = [node for node in body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
            for node in body:
                exec(compile(ast.Module([*futures, node], []), path, "exec", dont_inherit=True), vars(self._module))
                self._use_notebooks_classes()
        except BaseException:
            self._module = None
            raise

    def _use_notebooks_classes(self) -> None:
        """Replace the file's classes by the notebook's, of which the rest of the checkpoint is made."""
        held = vars(self._module) if self._module else {}
        for name, value in list(held.items()):
            if (
                introspect.is_a(value, type)
                and origins.is_notebook_code(value)
                and introspect.is_a(own := _notebooks_own(name), type)
            ):
                held[name] = own


class _AllowedGlobals(dict[str, Any]):
    """torch's table of what `weights_only` may load, in which a notebook's class is found under any of its modules."""

    def __missing__(self, path: str) -> Any:
        for module in ("__main__", ".".join(path.split(".")[:2]), *notebook.sidecar_modules):
            if path.startswith(f"{module}.") and (module in notebook.sidecar_modules or "__main__" in module):
                for allowed in filter(origins.is_notebook_code, self.values()):
                    if f"{module}.{introspect.qualified_name(allowed)}" == path:
                        return allowed
        raise KeyError(path)

    def __contains__(self, path: Any) -> bool:
        try:
            return self[path] is not None
        except KeyError:
            return False


def _allow_under_every_name(patches: Patches, unpickler: Any) -> None:
    if stock := getattr(unpickler, "_get_user_allowed_globals", None):
        patches.set(unpickler, "_get_user_allowed_globals", lambda: _AllowedGlobals(stock()))
