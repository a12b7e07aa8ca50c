"""In the kernel: which libraries a dataset uses, and what a worker must be given of their state.

A forked worker has all that the notebook changed in libraries, but sending it all would be slow and would break things.
`needed_by` goes in three steps: it finds the libraries in use, lets `choosing` pick among each one's changes, and lets
`editing` turn those into edits. Values are sent, and no call is ever made again.
"""

from __future__ import annotations

import importlib.machinery
import os
import subprocess
import sys
from dataclasses import dataclass, field

from nbsafe.base import introspect, modules
from nbsafe.base.introspect import instance_dict, is_a, is_module, package_of
from nbsafe.base.origins import notebook
from nbsafe.state import choosing, editing, fresh_import, scope
from nbsafe.state.holders import Change
from nbsafe.state.places import Edit
from nbsafe.state.witness import witness

_MOST_MODULES_OF_A_PLUGIN = 12


@dataclass
class Carried:
    """What a worker is given."""

    # Each with the change behind it, unless it is many plain values at once.
    edits: dict[Edit, Change | None] = field(default_factory=dict)
    # The modules to import for what their import does to the libraries in use.
    imports: list[str] = field(default_factory=list)
    # The packages whose fresh state could not be learnt, with the reason.
    unknown: dict[str, str] = field(default_factory=dict)


def needed_by(used_modules: set[str]) -> Carried:
    """Return what a worker needs whose dataset uses these modules."""
    carried = Carried()
    with witness.lock:
        witness.note_new_modules()
        named = {package_of(name) for name in used_modules}
        in_use = _with_dependencies(named)
        _learn_fresh_state(in_use, carried)
        for package, snapshot in list(witness.snapshots.items()):
            gives_all = package in in_use and package not in ("torch", "numpy", "builtins")
            changes = snapshot.changes()
            if changes and (gives_all or _can_be_imported(package)):
                chosen = choosing.chosen(changes, is_used=package in in_use, gives_all=gives_all)
                carried.edits |= editing.edits_for(chosen)
        libraries = _with_direct_dependencies(named)
        carried.imports = _imports_that_change(libraries) + _plugins_of(libraries, in_use)
    return carried


def _with_direct_dependencies(packages: set[str]) -> set[str]:
    """Return these libraries and those that they import themselves, less torch, numpy and the standard library."""
    libraries = {package for package in packages if not scope.is_foundation(package)}
    for package in libraries & witness.snapshots.keys():
        libraries.update(other for other in witness.snapshots[package].dependencies if not scope.is_foundation(other))
    return libraries


def _imports_that_change(libraries: set[str]) -> list[str]:
    """Return the modules whose import was seen to change one of these libraries, as a plug-in's does."""
    effects = witness.import_effects.items()
    return [name for name, changed in effects if any(package_of(module) in libraries for module in changed)]


def _can_be_imported(package: str) -> bool:
    """Return False for a package whose files are gone. It must not stop a dataset that has no use for it."""
    loader = instance_dict(modules.loaded(package)).get("__loader__")
    return not is_a(loader, importlib.machinery.SourceFileLoader) or os.path.exists(instance_dict(loader)["path"])


def _with_dependencies(packages: set[str]) -> set[str]:
    """Return these packages and all that they import, directly or not. Each gets a snapshot if it has none."""
    found, waiting = set(packages), list(packages)
    while waiting:
        witness.take(waiting)
        snapshots = [witness.snapshots[p] for p in waiting if p in witness.snapshots and not scope.is_foundation(p)]
        waiting = list({p for s in snapshots for p in s.dependencies if p not in sys.stdlib_module_names} - found)
        found.update(waiting)
    return found


def _learn_fresh_state(packages: set[str], carried: Carried) -> None:
    """Find out how the packages began that were imported unseen.

    One that the notebook has a name for may have been set up, though it is not in use here.
    """
    named = {
        introspect.library_of(value)
        for name, value in list(notebook.namespace.items())
        if not str(name).startswith("_")
    }
    # A package that describes the process gives only the user's patches, and those show without a new interpreter.
    standard = {name for name in witness.unseen if name in sys.stdlib_module_names or not scope.holds_data(name)}
    late = (witness.unseen - standard) & (packages | {name for name in named if not modules.is_editable(name)})
    witness.take(standard | late)
    witness.unseen -= standard | late
    for package in standard:
        fresh_import.find_users_code(witness.snapshots[package])
    try:
        if late:
            fresh_import.compare([witness.snapshots[package] for package in sorted(late)])
    except (OSError, subprocess.SubprocessError) as error:
        carried.unknown = dict.fromkeys(sorted(late & packages), type(error).__name__)


def _plugins_of(libraries: set[str], in_use: set[str]) -> list[str]:
    """Return the small packages that the notebook imported and that build on a library in use, as hdf5plugin does.

    They may have changed it in C.
    """
    named = {introspect.library_of(value) for value in list(notebook.namespace.values()) if is_module(value)}
    snapshots = [witness.snapshots[package] for package in sorted(named - in_use) if package in witness.snapshots]
    return [
        snapshot.package
        for snapshot in snapshots
        if snapshot.dependencies & libraries and not scope.is_foundation(snapshot.package)
        if sum(not holder.place.steps for holder in snapshot.holders) <= _MOST_MODULES_OF_A_PLUGIN
    ]
