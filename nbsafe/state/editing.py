"""Turn the changes that were seen in a library into edits for a worker, and judge an edit that cannot be sent."""

from __future__ import annotations

import collections
import types
from collections.abc import Iterable
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.introspect import MISSING, is_a, is_module, package_of
from nbsafe.graph import edges
from nbsafe.state import library_code, places
from nbsafe.state.holders import WHOLE, Change, Holder
from nbsafe.state.places import Edit
from nbsafe.state.witness import witness

_LONGEST_EDITED_LIST = 2000


def edits_for(changes: Iterable[Change]) -> dict[Edit, Change | None]:
    """Return the edits, each with the change behind it.

    The plain values of one holder go in one edit, which has no single change, since there may be thousands.
    """
    edits: dict[Edit, Change | None] = {}
    plain: dict[Holder, dict[Any, Any]] = {}
    dropped: dict[Holder, list[Any]] = {}
    for change in changes:
        if change.key is WHOLE:
            edits[_edit_of_a_sequence(change)] = change
        elif change.new is MISSING:
            dropped.setdefault(change.holder, []).append(change.key)
        elif _cannot_fail(change) and not library_code.is_flag(change):
            plain.setdefault(change.holder, {})[change.key] = change.new
        else:
            edits[Edit("put", change.holder.place, {change.key: change.new})] = change
    edits |= {Edit("drop", holder.place, keys): None for holder, keys in dropped.items()}
    return edits | {Edit("put", holder.place, values): None for holder, values in plain.items()}


def _cannot_fail(change: Change) -> bool:
    """Whether its key and its value are sure to pickle and to load."""
    return introspect.is_scalar(change.new) and edges.is_plain(change.added, _is_a_builtin)


def _is_a_builtin(value: object) -> bool:
    return introspect.is_scalar(value) or (is_a(value, type) and introspect.module_name(value) == "builtins")


def _edit_of_a_sequence(change: Change) -> Edit:
    """Return an edit that adds the new items, if nothing else has changed, and else one that replaces them all.

    The items that were there may be the entries of plug-ins that a worker has not imported.
    """
    place, items, added = change.holder.place, change.new, set(map(id, change.added))
    if type(items) is not list or len(items) >= _LONGEST_EDITED_LIST or not added:
        return Edit("refill", place, items)
    kept = [id(item) for item in items if id(item) not in added]
    is_a_set_that_grew = is_a(change.holder.obj, set) and len(kept) == len(change.old)
    if kept != list(map(id, change.old)) and not is_a_set_that_grew:
        return Edit("refill", place, items)
    # A worker's own imports may have added the same item, so each comes with how many like it there should be.
    counts = collections.Counter(map(places.likeness, items))
    new = [(position, item) for position, item in enumerate(items) if id(item) in added]
    return Edit("insert", place, [(position, item, counts[places.likeness(item)]) for position, item in new])


def flags_that_go_with(lost: Change, edits: dict[Edit, Change | None]) -> list[Edit]:
    """Return the edits that would tell a worker that the lost value is there."""
    flags = {edit: c for edit, c in edits.items() if c and c.holder is lost.holder and library_code.is_flag(c)}
    return [edit for edit, flag in flags.items() if lost.name in library_code.names_set_with(flag)]


def is_missed(lost: Change, used_modules: set[str], words: frozenset[str]) -> bool:
    """Return whether the dataset's code, which has these words in it, would read a value that cannot be carried."""
    snapshot = witness.snapshots.get(lost.place.package)
    is_used = any(package_of(name) == lost.place.package for name in used_modules)
    # A library that wraps a module for itself, as `datasets` does for streaming, does so again in a worker.
    is_its_own_wrapper = is_module(lost.old) and introspect.package_name(lost.new) == lost.place.package
    # An object that looks its attributes up by itself keeps the functions that it was asked for, as cffi's do.
    owner = lost.holder.obj
    lookups = {"__getattr__", "__getattribute__"} & introspect.class_dict(type(owner)).keys()
    is_lazy = bool(lookups) and not is_a(owner, (type, types.ModuleType, dict))
    is_made_on_demand = is_lazy and lost.old is MISSING and callable(lost.new)
    if snapshot is None or not is_used or is_its_own_wrapper or is_made_on_demand:
        return False
    return library_code.is_needed(lost.name, snapshot, words, is_attribute=type(lost.key) is str)
