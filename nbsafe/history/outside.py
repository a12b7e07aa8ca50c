"""What a statement sets outside the notebook's names: the import path, the environment, and libraries' settings.

The import path and each library's settings are recorded as if they were names, in angle brackets, as the shared random
generators are.
"""

from __future__ import annotations

import ast
import functools
import os
import re
import sys
import types
from collections.abc import Iterable

from nbsafe import introspect, libraries, origins
from nbsafe.history.recorder import recorder
from nbsafe.history.scopes import Scope
from nbsafe.history.statements import Statement, last_name, root_name
from nbsafe.history.steps import Step, flaw_of, history
from nbsafe.introspect import instance_dict, is_a
from nbsafe.origins import notebook

IMPORT_PATH = "<sys.path>"
# What a cell sets in these is about the notebook's own process.
_NO_SETTINGS = frozenset({"sys", "os", "warnings", "logging", "matplotlib", "IPython", "nbsafe", "multiprocessing", ""})
# Most bare calls into the standard library, torch and numpy set nothing, such as `gc.collect()`.
_SETTER = re.compile(r"(?<!re)set|use_|register|limit|enable|disable")


def library_of(name: str) -> str:
    """Return the package of the module, or of the imported function or class, that a name stands for."""
    value = notebook.namespace.get(name)
    return "" if origins.is_notebook_code(value) else introspect.library_of(value)


def library_called(statement: Statement) -> str:
    """Return the package that a statement calls, if it is a bare call like `cv2.setNumThreads(0)`."""
    if statement.bare_call is None or (package := library_of(root_name(statement.bare_call))) in _NO_SETTINGS:
        return ""
    return package if package not in libraries.FOUNDATIONS or _SETTER.search(last_name(statement.bare_call)) else ""


def settings_behind(names: Iterable[str]) -> set[str]:
    """Return the recorded settings of the libraries among these names."""
    return {f"<settings of {library_of(name)}>" for name in names} & history.made_by.keys()


def settings_below(names: Iterable[str]) -> set[str]:
    """Return the recorded settings of the libraries that those among these names import, as torchvision does Pillow."""
    used = (other for package in set(map(library_of, names)) for other in _imported_by(package, len(sys.modules)))
    found = {f"<settings of {package}>" for package in used} & history.made_by.keys()
    # A call, such as one that starts an experiment tracker, may do more than set something.
    return {name for name in found if not any(step.statement.bare_call for step in history.made_by[name])}


@functools.lru_cache(maxsize=256)
def _imported_by(package: str, module_count: int) -> set[str]:
    """Return the libraries that a library's modules hold. The count is there to outdate the cache."""
    if not package or package in libraries.FOUNDATIONS:
        return set()
    parts = (module for name, module in list(sys.modules.items()) if str(name).partition(".")[0] == package)
    held = (value for part in parts for value in list(instance_dict(part).values()))
    return set(map(introspect.library_of, held)) - libraries.FOUNDATIONS - {package}


class Surroundings:
    """The import path and the environment, as they stood before a statement."""

    def __init__(self) -> None:
        self._path, self._environment = list(sys.path), dict(instance_dict(os.environ)["_data"])

    def add_changes(self, step: Step, *, has_shown: bool) -> None:
        """Record on a step what it has changed of these, and of libraries' settings. `has_shown`: it gave output."""
        if (now := instance_dict(os.environ)["_data"]) != self._environment:
            recorder.variables_set.update(os.fsdecode(name) for name, _ in now.items() - self._environment.items())
        # As a setting, a step that cannot be repeated would cost every user of that library its place in a sidecar.
        # Seeds and imports are recorded in their own ways.
        is_random = any(name.startswith("<") for name in step.binds | step.edits)
        if step.flaw or flaw_of(step.needs) or is_random or step.statement.kind == "import":
            return
        packages = set(map(library_of, step.statement.stored)) - _NO_SETTINGS
        # A call that edits, reads or shows something was run for that, and not to set anything.
        if (called := library_called(step.statement)) and not (step.edits or step.reads_input or has_shown):
            packages.add(called)
            _note_if_compiled(step.statement, called)
        step.edits |= {f"<settings of {package}>" for package in packages}
        if added := {entry for entry in sys.path if entry not in self._path and type(entry) is str and entry}:
            recorder.folders_added.update(os.path.abspath(entry) + os.sep for entry in added)
            step.edits |= {IMPORT_PATH}


def _note_if_compiled(statement: Statement, package: str) -> None:
    """Remember a call into compiled code, since what it set is kept where no snapshot of the library sees it."""
    assert statement.bare_call is not None
    function = statement.bare_call.func
    callee = Scope(function, notebook.namespace).value(function)
    is_python = introspect.functions_in(callee) or is_a(callee, type) or "__wrapped__" in instance_dict(callee)
    # A snapshot does see what the methods of a list or a file do.
    is_standard = introspect.package_name(getattr(callee, "__objclass__", object())) in sys.stdlib_module_names
    if type(callee) is types.MethodDescriptorType and is_standard:
        return
    if callable(callee) and not is_python and package not in libraries.FOUNDATIONS:
        recorder.hidden_settings[ast.unparse(function)] = package, statement
