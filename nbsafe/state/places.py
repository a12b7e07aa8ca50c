"""Places in imported code, and the edits that make a worker's copy of a place equal to the kernel's."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import gc
import importlib
import sys
import threading
import types
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbsafe.base import introspect
from nbsafe.base.introspect import MISSING, attribute, instance_dict, is_a, package_of
from nbsafe.base.patching import Patches

SEQUENCES = (list, set, collections.deque)


class Item(NamedTuple):
    """A step into a container. Any other step is the name of an attribute."""

    key: Any


class Place(NamedTuple):
    """Where a value stands: a module, and the steps from there."""

    module: str
    steps: tuple[Any, ...] = ()

    def __truediv__(self, step: object) -> Place:
        return Place(self.module, (*self.steps, step))

    def __str__(self) -> str:
        return self.module + "".join(f"[{_shown(s.key)}]" if type(s) is Item else f".{s}" for s in self.steps)

    @property
    def package(self) -> str:
        return package_of(self.module)

    def value(self) -> Any:
        """Return what stands here now, or MISSING, without running any code."""
        return functools.reduce(follow, self.steps, sys.modules.get(self.module, MISSING))


def _shown(key: object) -> str:
    return repr(key) if introspect.is_scalar(key) else introspect.short_name(key)


def follow(owner: Any, step: Any) -> Any:
    """Take one step from an object without running its code. Return MISSING if there is nothing there."""
    if type(step) is Item:
        if is_a(owner, dict):
            return dict.get(owner, step.key, MISSING)
        is_there = is_a(owner, (list, tuple)) and type(step.key) is int and step.key < len(owner)
        return owner[step.key] if is_there else MISSING
    if introspect.is_exactly(owner, types.FunctionType, types.MethodType) and step.startswith("__"):
        return getattr(owner, step, MISSING)
    entries = entries_of(owner)
    found = entries.get(step, MISSING) if type(entries) is dict else MISSING
    found = attribute(owner, step) if found is MISSING else found
    return behind(found) if type(found) is types.MappingProxyType else found


def behind(proxy: Any) -> Any:
    """Return the mapping that a read-only proxy shows, which is the only object that the proxy holds."""
    (mapping,) = gc.get_referents(proxy)
    return mapping


def namespace_of(obj: Any) -> dict[str, Any]:
    """Return the very dict that holds the attributes of a module, a class or an instance."""
    if is_a(obj, type):
        return behind(introspect.class_dict(obj))  # type: ignore[no-any-return]
    return vars(obj) if is_a(obj, threading.local) else instance_dict(obj)


def entries_of(obj: Any) -> Any:
    """Return what an object holds under names. It is a new dict for one that has no dict of its own."""
    if type(obj) is types.CellType:
        with contextlib.suppress(ValueError):
            return {"cell_contents": obj.cell_contents}
    if type(obj) is contextvars.ContextVar:
        return {"value": value} if (value := obj.get(MISSING)) is not MISSING else {}
    return namespace_of(obj) or dict(introspect.slots(obj)) or namespace_of(obj)


def read(owner: Any, key: Any) -> Any:
    return follow(owner, key) if type(key) is Item else entries_of(owner).get(key, MISSING)


def write(owner: Any, key: Any, value: Any) -> None:
    """Set an `Item` or an attribute, or delete it for MISSING, without running any code of the owner's."""
    if type(key) is Item:
        # An OrderedDict keeps its order apart from the dict that it is.
        kind = collections.OrderedDict if is_a(owner, collections.OrderedDict) else dict
        if value is not MISSING:
            kind.__setitem__(owner, key.key, value)
        elif dict.__contains__(owner, key.key):
            kind.__delitem__(owner, key.key)
    elif type(owner) is contextvars.ContextVar:
        if value is not MISSING:
            owner.set(value)
    elif is_a(owner, type) or type(introspect.class_attribute(type(owner), key)) in _NATIVE_FIELDS:
        # A class caches its lookups, so its dict must not be written directly.
        base = _with_native_setter(type(owner))
        if value is not MISSING:
            base.__setattr__(owner, key, value)
        else:
            with contextlib.suppress(AttributeError):
                base.__delattr__(owner, key)
    else:
        write(namespace_of(owner), Item(key), value)


def _with_native_setter(cls: type) -> Any:
    """Return the first base whose `__setattr__` is written in C.

    Python refuses to pass over such a one, as a ctypes structure's metaclass has.
    """
    setters = ((base, introspect.class_dict(base).get("__setattr__")) for base in introspect.mro(cls))
    return next(base for base, setter in setters if type(setter) is types.WrapperDescriptorType)


_NATIVE_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)


def copy_of(container: Any) -> Any:
    """Return a plain dict, list or array with a container's contents, without running a subclass's code."""
    if is_a(container, dict):
        return container.copy() if type(container) is dict else dict(list(dict.items(container)))
    kind: Any = next((kind for kind in SEQUENCES if is_a(container, kind)), None)
    return list(kind.__iter__(container)) if kind else container.copy()


def refill(container: Any, contents: Any) -> None:
    if is_a(container, dict):
        contents = copy_of(contents)
        for key in copy_of(container):
            write(container, Item(key), MISSING)
        for key, value in contents.items():
            write(container, Item(key), value)
    elif kind := next((kind for kind in SEQUENCES if is_a(container, kind)), None):
        contents = list(contents)
        kind.clear(container)
        getattr(kind, "update" if kind is set else "extend")(container, contents)
    else:
        container[...] = contents


def forget_dispatch(place: Place) -> None:
    """Clear what a `singledispatch` function remembers of its registry, if that is what stands at this place."""
    if place.steps[-1:] == ("registry",) and (
        clear := instance_dict(Place(place.module, place.steps[:-1]).value()).get("_clear_cache")
    ):
        clear()


@dataclass(frozen=True, eq=False)
class Edit:
    """One thing to do to the object at `place` in a worker.

    put: set the attributes or `Item`s in the dict `value`. drop: delete those in the list `value`.
    refill: replace the contents of a sequence or an array. insert: add each (position, item) of `value`.
    """

    action: str
    place: Place
    value: Any

    @property
    def label(self) -> str:
        is_single = self.action in ("put", "drop") and len(self.value) == 1
        return str(self.place / next(iter(self.value)) if is_single else self.place)

    def apply(self, patches: Patches, originals: dict[tuple[int, str], Any]) -> None:
        """Make the edit, so that `patches` can undo it.

        `originals` is given what each attribute was, since a patch usually calls the function that it replaced.
        """
        importlib.import_module(self.place.module)
        if (owner := self.place.value()) is MISSING:
            return  # It comes with a value that another edit puts further up.
        patches.on_undo(forget_dispatch, self.place)
        if self.action in ("put", "drop"):
            values = self.value if self.action == "put" else dict.fromkeys(self.value, MISSING)
            before = {key: read(owner, key) for key in values}
            patches.on_undo(_write_all, owner, before)
            for key in (key for key in values if type(key) is str):
                originals.setdefault((id(owner), key), before[key])
            _write_all(owner, values)
        else:
            patches.on_undo(refill, owner, before := copy_of(owner))
            refill(owner, _with_inserted(before, self.value) if self.action == "insert" else self.value)
        forget_dispatch(self.place)


def _write_all(owner: Any, values: dict[Any, Any]) -> None:
    for key, value in values.items():
        write(owner, key, value)


def _with_inserted(items: list[Any], additions: list[tuple[int, Any, int]]) -> list[Any]:
    """Return the items with each addition at its position, unless it is there already.

    An addition comes with the number of its equals in the kernel, since a module that the worker imported may have
    added some too.
    """
    items, counts = list(items), collections.Counter(map(likeness, items))
    for position, item, count in additions:
        if counts[likeness(item)] < count:
            items.insert(position, item)
            counts[likeness(item)] += 1
    return items


def likeness(item: object) -> object:
    """Return a key under which equal scalars, and nothing else but the very same object, count as one."""
    return (type(item), item) if introspect.is_scalar(item) else id(item)
