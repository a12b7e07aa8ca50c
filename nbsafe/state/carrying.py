"""In the kernel: which of the changes to libraries a worker is given, as edits.

A forked worker has them all, but sending them all would be slow and would break things. Much of what changes is
of no use to a dataset, such as a plotting library's open figures, and some belongs to one process. So:

- A package that the dataset's code uses, directly or through another, gives all of its changes.
- Any other package gives its plain values, which wait until a worker imports it, and the user's own code.
- torch, numpy and the standard library give those only from public names, unless the dataset names that module.
- A module whose data describes one process, such as `time` or `torch.cuda`, gives only the user's patches.

Values are sent, and no call is ever made again, so a branch that the kernel did not take is not taken.
"""

from __future__ import annotations

import collections
import enum
import importlib.machinery
import itertools
import os
import subprocess
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafe.base import introspect, modules, origins
from nbsafe.base.introspect import MISSING, instance_dict, is_a
from nbsafe.base.origins import notebook
from nbsafe.graph import edges, kinds
from nbsafe.state import fresh_import, library_code, places, scope
from nbsafe.state.holders import WHOLE, Change, Holder
from nbsafe.state.places import Edit, Item
from nbsafe.state.witness import witness

_MOST_MODULES_OF_A_PLUGIN = 12
_ITEMS_LOOKED_AT, _LONGEST_EDITED_LIST = 64, 2000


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
        direct = {name.partition(".")[0] for name in used_modules}
        packages = _with_dependencies(direct)
        _learn_fresh_state(packages, carried)
        for package, snapshot in list(witness.snapshots.items()):
            is_whole = package in packages and package not in ("torch", "numpy", "builtins")
            if (changes := snapshot.changes()) and (is_whole or _can_be_imported(package)):
                _add_edits(carried, _chosen(changes, is_used=package in packages, is_whole=is_whole))
        libraries = set(itertools.filterfalse(scope.is_foundation, direct))
        for package in libraries & witness.snapshots.keys():
            libraries.update(itertools.filterfalse(scope.is_foundation, witness.snapshots[package].dependencies))
        effects = witness.import_effects.items()
        carried.imports = [name for name, changed in effects if any(m.partition(".")[0] in libraries for m in changed)]
        carried.imports += _plugins_of(libraries, packages)
    return carried


def _can_be_imported(package: str) -> bool:
    """Return False for a package whose files are gone. It must not stop a dataset that has no use for it."""
    loader = instance_dict(modules.loaded(package)).get("__loader__")
    return not is_a(loader, importlib.machinery.SourceFileLoader) or os.path.exists(instance_dict(loader)["path"])


def _with_dependencies(packages: set[str]) -> set[str]:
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
    standard = witness.unseen & sys.stdlib_module_names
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
    named = {
        introspect.library_of(value) for value in list(notebook.namespace.values()) if is_a(value, types.ModuleType)
    }
    snapshots = [witness.snapshots[package] for package in sorted(named - in_use) if package in witness.snapshots]
    return [
        snapshot.package
        for snapshot in snapshots
        if snapshot.dependencies & libraries and not scope.is_foundation(snapshot.package)
        if sum(not holder.place.steps for holder in snapshot.holders) <= _MOST_MODULES_OF_A_PLUGIN
    ]


def _chosen(all_changes: list[Change], *, is_used: bool, is_whole: bool) -> Iterator[Change]:
    """Yield those of a package's changes that a worker is given."""
    by_holder: dict[Holder, list[Change]] = {}
    for change in (change for change in all_changes if not change.is_bookkeeping):
        if scope.holds_data(change.holder.place.module):
            is_chosen = is_whole or _is_users_code(change) or _is_plain_setting(change)
        else:
            is_chosen = is_used and callable(change.old) and _is_users_code(change)
        if is_chosen:
            by_holder.setdefault(change.holder, []).append(change)
    changed_names = {holder.place.steps[0] for holder in by_holder if holder.place.steps}
    for holder, changes in by_holder.items():
        if holder.place.value() is not holder.obj:
            continue  # Something else stands there now, and is carried as a whole.
        of_the_process = set(filter(_is_of_the_process, changes))
        local = {change.name for change in of_the_process if not holder.has_items}
        names = changed_names | {c.key for c in changes if type(c.key) is str and not library_code.is_flag(c)}
        for change in changes:
            if change in of_the_process or _is_lazy_import(change):
                continue
            if library_code.is_flag(change) and is_whole:
                companions = library_code.names_set_with(change)
                # Without the flag a worker sets itself up. With it, it would take the missing part for done.
                if companions & local or (library_code.is_set_on_first_use(change) and not companions & names):
                    continue
            yield change


def _is_of_the_process(change: Change) -> bool:
    added = [item for item in change.added[:_ITEMS_LOOKED_AT] if not edges.is_flat(item)]
    return any(scope.is_resource(item) or scope.is_the_kernels(item) or scope.is_running(item) for item in added)


def _is_users_code(change: Change) -> bool:
    """Return whether it puts the user's function or class there, perhaps in a wrapper. A cache does not count."""
    if "cache" in change.name.lower() or any(type(item) is dict and "__builtins__" in item for item in change.added):
        return False
    wrappers = filter(_may_wrap_code, change.added[:_ITEMS_LOOKED_AT])
    return any(edges.holds(item, origins.is_users_code, 2) for item in wrappers)


def _may_wrap_code(item: object) -> bool:
    """Return False for such as a trainer or a figure, which hold the user's code without being meant to run it."""
    return (
        callable(item)
        or is_a(item, (tuple, list, dict))
        or introspect.class_attribute(type(item), "__get__") is not MISSING
    )


def _is_plain_setting(change: Change) -> bool:
    """Return whether a change is worth carrying, though the dataset is not known to use its package."""
    if scope.is_foundation(change.place.package):
        if any(type(step) is str and step.startswith("_") for step in change.place.steps):
            # Replacing one private function by another is a well-known way to switch off the check of certificates.
            return type(change.old) is type(change.new) is types.FunctionType and _is_importable_leaf(change.new)
        # A library adds its own types to these on first use, and will do so in a worker that needs it.
        if any(edges.holds(item, _is_from_a_library, 1) for item in change.added):
            return False
    if change.new is MISSING:
        return True
    is_cached_call = type(change.key) is Item and type(change.key.key) is tuple
    if is_cached_call or (library_code.is_flag(change) and library_code.is_set_on_first_use(change)):
        return False
    return all(edges.is_plain(item, _is_importable_leaf) for item in change.added)


def _is_from_a_library(value: object) -> bool:
    return not scope.is_foundation(introspect.package_name(value))


def _is_importable_leaf(value: object) -> bool:
    if introspect.is_definition(value) or type(value) is types.BuiltinFunctionType:
        return "<" not in (
            value.__code__.co_qualname if type(value) is types.FunctionType else introspect.qualified_name(value)
        )
    return introspect.is_scalar(value) or kinds.is_a_value(value) or is_a(value, enum.Enum)


def _is_lazy_import(change: Change) -> bool:
    """Return whether a module with a `__getattr__` has kept what it was asked for, as a worker's will too."""
    module = change.holder.obj
    if change.old is not MISSING or not is_a(module, types.ModuleType) or not callable(change.new):
        return False
    is_its_own = introspect.package_name(change.new) == change.place.package
    is_lazy = introspect.attribute(module, "__getattr__") is not MISSING
    return is_lazy and is_its_own and introspect.short_name(change.new) == change.key


def _add_edits(carried: Carried, changes: Iterator[Change]) -> None:
    """Turn changes into edits. The plain values of one holder go in one, since there may be thousands."""
    plain: dict[tuple[str, Holder], dict[Any, Any]] = {}
    for change in changes:
        place = change.holder.place
        if change.key is WHOLE:
            carried.edits[_edit_of_a_sequence(change)] = change
        elif change.new is MISSING or (
            introspect.is_scalar(change.new)
            and edges.is_plain(change.added, _is_a_builtin)
            and not library_code.is_flag(change)
        ):
            plain.setdefault(("drop" if change.new is MISSING else "put", change.holder), {})[change.key] = change.new
        else:
            carried.edits[Edit("put", place, {change.key: change.new})] = change
    for (action, holder), values in plain.items():
        carried.edits[Edit(action, holder.place, values if action == "put" else list(values))] = None


def _is_a_builtin(value: object) -> bool:
    return introspect.is_scalar(value) or (is_a(value, type) and introspect.module_name(value) == "builtins")


def _edit_of_a_sequence(change: Change) -> Edit:
    """Return an edit that adds the new items, if nothing else has changed, and else one that replaces them all.

    The items that were there may be the entries of plug-ins that a worker has not imported.
    """
    place, items = change.holder.place, change.new
    if type(items) is list and len(items) < _LONGEST_EDITED_LIST and len(added := set(map(id, change.added))):
        kept = [id(item) for item in items if id(item) not in added]
        if kept == list(map(id, change.old)) or (is_a(change.holder.obj, set) and len(kept) == len(change.old)):
            counts = collections.Counter(map(places.likeness, items))
            return Edit(
                "insert",
                place,
                [(at, item, counts[places.likeness(item)]) for at, item in enumerate(items) if id(item) in added],
            )
    return Edit("refill", place, items)


def flags_that_go_with(lost: Change, edits: dict[Edit, Change | None]) -> list[Edit]:
    """Return the edits that would tell a worker that the lost value is there."""
    flags = {edit: c for edit, c in edits.items() if c and c.holder is lost.holder and library_code.is_flag(c)}
    return [edit for edit, flag in flags.items() if lost.name in library_code.names_set_with(flag)]


def is_missed(lost: Change, used_modules: set[str], words: frozenset[str]) -> bool:
    """Return whether the dataset's code, which has these words in it, would read a value that cannot be carried."""
    snapshot = witness.snapshots.get(lost.place.package)
    is_used = any(name.partition(".")[0] == lost.place.package for name in used_modules)
    # A library that wraps a module for itself, as `datasets` does for streaming, does so again in a worker.
    is_its_own_wrapper = is_a(lost.old, types.ModuleType) and introspect.package_name(lost.new) == lost.place.package
    # An object that looks its attributes up by itself keeps the functions that it was asked for, as cffi's do.
    owner = lost.holder.obj
    lookups = {"__getattr__", "__getattribute__"} & introspect.class_dict(type(owner)).keys()
    is_lazy = bool(lookups) and not is_a(owner, (type, types.ModuleType, dict))
    is_made_on_demand = is_lazy and lost.old is MISSING and callable(lost.new)
    if snapshot is None or not is_used or is_its_own_wrapper or is_made_on_demand:
        return False
    return library_code.is_needed(lost.name, snapshot, words, is_attribute=type(lost.key) is str)
