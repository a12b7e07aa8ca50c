"""What a library's function may keep when a cell calls it: the registries and switches behind it."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from nbsafe import introspect, modules
from nbsafe.introspect import MISSING, class_attribute, code_names, instance_dict, is_a, own_entries
from nbsafe.transport import objects
from nbsafe.transport.state.places import CONTAINERS, Edit, Place, holds_users_code, is_plain

_CALL_DEPTH = 2
_LARGEST = 20_000
# These decorators set an attribute on a class that the cell never names.
_ACCESSOR_OWNERS = {"pandas": ("DataFrame", "Series", "Index"), "xarray": ("DataArray", "Dataset", "DataTree")}


def accessor_owners(callee: Place) -> list[Place]:
    package = callee.module.partition(".")[0]
    is_accessor = str(callee).endswith("_accessor")
    return [Place(package, (name,)) for name in _ACCESSOR_OWNERS.get(package, ()) if is_accessor]


def switches_behind(callee: Place) -> list[tuple[Place, str]]:
    """The globals and attributes that a setter assigns itself."""
    found = []
    for function in introspect.functions_in(callee.value()):
        names = code_names(function.__code__)
        found += [(Place(function.__globals__["__name__"]), name) for name in names.global_writes]
        owners = [*_receiver(callee), *_objects_named_by(function)]
        found += [
            (owner, name) for owner in owners for name in names.attribute_writes & own_entries(owner.value()).keys()
        ]
    return found


def containers_behind(callee: Place) -> list[Place]:
    """The containers that calling this may add to. For a class: that subclassing it may add to."""
    value = callee.value()
    owners = _receiver(callee)
    if is_a(value, type):
        metaclass = value if issubclass(value, type) else type(value)
        hooks = [class_attribute(value, "__init_subclass__")]
        hooks += [class_attribute(metaclass, name) for name in ("__new__", "__init__")]
        functions = [function for hook in hooks for function in introspect.functions_in(hook)]
        owners = [
            _home(cls) for cls in (*introspect.mro(value), type(value)) if functions and cls.__module__ != "builtins"
        ]
    else:
        functions = introspect.functions_in(value) or introspect.functions_in(class_attribute(type(value), "__call__"))
        owners += [] if introspect.functions_in(value) else [callee]
    found: dict[Place, None] = {}
    for function in functions:
        for reached in _called_by(function):
            owners += _objects_named_by(reached)
    for owner in dict.fromkeys(owners):
        held = owner.value()
        if is_a(held, CONTAINERS):
            found[owner] = None
        else:
            found |= {
                owner / name: None
                for name, item in own_entries(held).items()
                if is_a(item, CONTAINERS) and not name.startswith("__")
            }
    return list(found)


def _home(cls: type) -> Place:
    return Place(introspect.module_name(cls), tuple(introspect.qualified_name(cls).split(".")))


def _receiver(callee: Place) -> list[Place]:
    """The object whose method is called; `register = registry.register` hides it in a bound method."""
    value = callee.value()
    if type(value) is types.MethodType:
        homes = dict.fromkeys([callee.module, introspect.module_name(value.__self__)])
        return [
            Place(h, (name,))
            for h in homes
            for name, held in instance_dict(modules.loaded(h)).items()
            if held is value.__self__
        ]
    return [Place(callee.module, callee.steps[:-1])] if len(callee.steps) > 1 else []


@functools.lru_cache(maxsize=512)
def _called_by(function: types.FunctionType) -> list[types.FunctionType]:
    found = [function]
    package = function.__globals__.get("__name__", "").partition(".")[0]
    for _ in range(_CALL_DEPTH):
        for caller in list(found):
            named = [caller.__globals__.get(name) for name in code_names(caller.__code__).global_reads]
            for value in (*named, vars(caller).get("__wrapped__")):
                if (
                    type(value) is types.FunctionType
                    and introspect.package_name(value) == package
                    and value not in found
                ):
                    found.append(value)
    return found


def _objects_named_by(function: types.FunctionType) -> list[Place]:
    module, names = function.__globals__.get("__name__", ""), code_names(function.__code__)
    found = []
    for name in names.global_reads:
        value = function.__globals__.get(name)
        if is_a(value, types.ModuleType):
            inner = instance_dict(value).get("__name__", "")
            if inner.partition(".")[0] == module.partition(".")[0]:
                found += [Place(inner, (w,)) for w in names.words if is_a(instance_dict(value).get(w), CONTAINERS)]
        elif is_a(value, CONTAINERS) or (
            type(value) is not types.FunctionType and introspect.package_name(value) == module.partition(".")[0]
        ):
            found.append(Place(module, (name,)))
    return [place for place in found if place.module in sys.modules and place.value() is not MISSING]


def registered_entries(containers: list[Place], *, is_setter: bool) -> Iterator[Edit]:
    """The user's entries in a group of containers, with the plain entries that go with them."""
    live = [(place, held) for place in containers if is_a(held := place.value(), CONTAINERS) and len(held) < _LARGEST]
    own = {place: entries for place, held in live if (entries := _select(held, holds_users_code))}
    keys = {key for entries in own.values() if type(entries) is dict for key in entries if type(key) is str}

    def goes_along(part: object) -> bool:
        # A registry often files one name in several tables. Other entries may belong to plugins that a
        # worker has not imported, and would be half there.
        return type(part) is str and part in keys

    for place, held in live:
        if place in own:
            yield Edit("extend", place, None, own[place], is_explicit=True)
        elif own or is_setter:
            entries = _select(held, goes_along) if own else _select(held, is_plain, both=True)
            if entries and is_plain(entries) and "cache" not in str(place.steps).lower():
                yield Edit("extend", place, None, entries)


def _select(container: Any, is_wanted: Any, *, both: bool = False) -> Any:
    if not is_a(container, dict):
        return [entry for entry in list(container) if is_wanted(entry)]
    selected = {}
    for key, value in list(dict.items(container)):
        if is_a(value, dict) and not (is_wanted(key) and not both):
            if inner := {k: v for k, v in dict.items(value) if (all if both else any)((is_wanted(k), is_wanted(v)))}:
                selected[key] = inner
        elif (all if both else any)((is_wanted(key), is_wanted(value))):
            selected[key] = value
    return selected


def dispatch_entries(place: Place) -> Iterator[Edit]:
    function = place.value()
    if type(function) is types.FunctionType and objects.is_single_dispatch(function):
        for cls, implementation in vars(function)["registry"].items():
            if holds_users_code((cls, implementation)) and cls is not object:
                yield Edit("dispatch", place, cls, implementation, is_explicit=True)
