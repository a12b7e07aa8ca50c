"""Which of the changes to one library a worker is given.

Much of what changes is of no use to a dataset, such as a plotting library's open figures, and some belongs to one
process. So:

- A library that the dataset uses gives all of its changes.
- Any other library gives its plain values, and the places where it holds the user's code.
- torch, numpy and the standard library count as "any other", and give plain values only from public names.
- A module whose data describes one process, such as `time` or `torch.cuda`, gives only the user's patches.
"""

from __future__ import annotations

import enum
import sys
import types
from collections.abc import Iterator
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import MISSING, is_a, is_function, is_module
from nbsafe.graph import edges, kinds
from nbsafe.state import library_code, scope
from nbsafe.state.holders import Change, Holder
from nbsafe.state.places import Item

_ITEMS_LOOKED_AT = 64


def chosen(changes: list[Change], *, is_used: bool, gives_all: bool) -> Iterator[Change]:
    """Yield those of a library's changes that a worker is given."""
    by_holder: dict[Holder, list[Change]] = {}
    for change in changes:
        if _is_of_use(change, is_used=is_used, gives_all=gives_all):
            by_holder.setdefault(change.holder, []).append(change)
    changed_globals = {holder.place.steps[0] for holder in by_holder if holder.place.steps}
    for holder, its_changes in by_holder.items():
        # If another object stands in the holder's place now, that object is carried as a whole.
        if holder.place.value() is holder.obj:
            yield from _that_can_leave(its_changes, changed_globals, checks_flags=gives_all)


def _is_of_use(change: Change, *, is_used: bool, gives_all: bool) -> bool:
    if change.is_bookkeeping:
        return False
    if scope.holds_data(change.holder.place.module):
        return gives_all or _is_users_code(change) or _wraps_a_function(change) or _is_plain_setting(change)
    is_a_patch = callable(change.old) and _is_users_code(change)
    return is_used and is_a_patch


def _that_can_leave(changes: list[Change], changed_globals: set[Any], *, checks_flags: bool) -> Iterator[Change]:
    """Yield the changes of one holder, less those that belong to this process and the flags that vouch for them."""
    staying = set(filter(_is_of_the_process, changes))
    names_staying = {change.name for change in staying if not change.holder.has_items}
    values = (change for change in changes if type(change.key) is str and not library_code.is_flag(change))
    names_sent = changed_globals | {change.key for change in values}
    for change in changes:
        is_a_false_flag = checks_flags and _vouches_for_nothing(change, names_staying, names_sent)
        if change not in staying and not is_a_false_flag and not _is_lazy_import(change):
            yield change


def _vouches_for_nothing(change: Change, names_staying: set[str], names_sent: set[Any]) -> bool:
    """Whether a flag such as `_initialized = True` would reach a worker without the values that were set with it.

    Without the flag, the worker sets the library up itself. With the flag, it would take that for done.
    """
    if not library_code.is_flag(change):
        return False
    companions = library_code.names_set_with(change)
    has_a_companion_that_stays = not companions.isdisjoint(names_staying)
    comes_alone = library_code.is_set_on_first_use(change) and companions.isdisjoint(names_sent)
    return has_a_companion_that_stays or comes_alone


def _is_of_the_process(change: Change) -> bool:
    """Whether it adds something that only this process can use, such as a thread, an open file or the kernel."""
    added = [item for item in change.added[:_ITEMS_LOOKED_AT] if not edges.is_flat(item)]
    return any(scope.is_resource(item) or scope.is_the_kernels(item) or scope.is_running(item) for item in added)


def _is_users_code(change: Change) -> bool:
    """Return whether it puts the user's function or class there, perhaps in a wrapper. A cache does not count."""
    if "cache" in change.name.lower() or any(type(item) is dict and "__builtins__" in item for item in change.added):
        return False
    wrappers = filter(_may_wrap_code, change.added[:_ITEMS_LOOKED_AT])
    return any(edges.holds(item, origins.is_users_code, 2) for item in wrappers)


def _wraps_a_function(change: Change) -> bool:
    """Whether it puts a `partial`, a mock or the like in the place of a function."""
    was_a_function = introspect.is_exactly(change.old, types.FunctionType, types.BuiltinFunctionType)
    is_an_object = callable(change.new) and not introspect.is_definition(change.new)
    return (
        was_a_function
        and is_an_object
        and introspect.package_name(change.new) in sys.stdlib_module_names - {"builtins"}
    )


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
    """Whether a value is a scalar or the like, or a function or class that a worker can find by its name."""
    if introspect.is_definition(value) or type(value) is types.BuiltinFunctionType:
        return "<" not in (value.__code__.co_qualname if is_function(value) else introspect.qualified_name(value))
    return introspect.is_scalar(value) or kinds.is_a_value(value) or is_a(value, enum.Enum)


def _is_lazy_import(change: Change) -> bool:
    """Return whether a module with a `__getattr__` has kept what it was asked for, as a worker's will too."""
    module = change.holder.obj
    if change.old is not MISSING or not is_module(module) or not callable(change.new):
        return False
    is_its_own = introspect.package_name(change.new) == change.place.package
    is_lazy = introspect.attribute(module, "__getattr__") is not MISSING
    return is_lazy and is_its_own and introspect.short_name(change.new) == change.key
