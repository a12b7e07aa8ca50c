"""A copy of the state of one package's modules, and how they differ from it now.

Anything may change a library: a function of any name, `exec`, another library. So nothing here asks who did.
The snapshot keeps a shallow copy of every object that a module's globals lead to within a few steps, each a
holder, and compares what they hold by identity. `==` would be quicker, but it runs the values' own code, and
it takes 1.0 for 1.

A notebook has some 50,000 holders, and they are compared at every epoch. A loop in Python over them would take
50 ms, so they are compared a hundred at a time in C. Until Python 3.13 a dict also counts its changes, and then
reading that counter is enough.

What is not seen: state that is kept in C, and anything deeper than `_DEEPEST` or inside a large container's items.
"""

from __future__ import annotations

import contextlib
import contextvars
import dis
import enum
import functools
import gc
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nbsafe import introspect, modules
from nbsafe.graph import kinds
from nbsafe.introspect import MISSING, SCALAR_IDS, is_a
from nbsafe.state import places, scope
from nbsafe.state.places import SEQUENCES, Item, Place

Answer = TypeVar("Answer")
_DEEPEST, _DEEPEST_IN_FOUNDATIONS = 6, 3
_MOST_ENTERED, _LARGEST_ARRAY, _BATCH = 300, 1 << 16, 128
# The key of a change to a list, a set or an array, which is taken as a whole.
WHOLE: Any = object()
_STORE_TO_A_CELL = dis.opmap["STORE_DEREF"]


class Holder:
    """One object, with what it held after its module's import and when it was last looked at."""

    __slots__ = ("has_items", "live", "obj", "original", "place", "seen")

    def __init__(self, place: Place, obj: Any, live: Any, *, has_items: bool = False) -> None:
        """`live` is the dict behind a namespace, and else the object itself."""
        self.place, self.obj, self.live, self.has_items = place, obj, live, has_items
        self.original = self.seen = self.contents()

    def contents(self) -> Any:
        # A ctypes structure's namespace is a subclass of dict.
        is_container = is_a(self.live, dict) or self.has_items
        return places.copy_of(self.live if is_container else places.entries_of(self.live))

    def differences(self, old: Any, new: Any) -> list[Change]:
        if type(new) is not dict:
            return [] if _are_the_same(old, new) else [Change(self, WHOLE, old, new)]
        keys = [key for key, value in new.items() if old.get(key, MISSING) is not value]
        keys += old.keys() - new.keys() if len(old) + len(keys) > len(new) else ()
        pairs = ((key, old.get(key, MISSING), new.get(key, MISSING)) for key in keys)
        return [
            Change(self, Item(key) if self.has_items else key, a, b)
            for key, a, b in pairs
            if not _is_equal_scalar(a, b)
        ]


@dataclass(eq=False)
class Change:
    holder: Holder
    key: Any
    old: Any
    new: Any
    # What has been worked out about it, which holds for as long as it stays as it is.
    notes: dict[object, Any] = field(default_factory=dict)

    @functools.cached_property
    def place(self) -> Place:
        return self.holder.place if self.key is WHOLE else self.holder.place / self.key

    @functools.cached_property
    def name(self) -> str:
        """The last attribute on the way to it, which is what code that uses it spells."""
        return next((step for step in reversed(self.place.steps) if type(step) is str), "")

    @property
    def added(self) -> list[Any]:
        """The objects that it brought in."""
        if self.key is not WHOLE:
            return [self.new, self.key.key] if type(self.key) is Item else [self.new]
        earlier = set(map(id, self.old)) if type(self.new) is list else set()
        return [item for item in self.new if id(item) not in earlier] if type(self.new) is list else []

    @functools.cached_property
    def is_bookkeeping(self) -> bool:
        """Python notes things in namespaces by itself: a submodule, a warning that was shown, a lazy import."""
        if type(self.key) is not str:
            return False
        if self.key.startswith("__") and self.key.endswith("__"):
            return not (callable(self.new) or type(self.new) in (property, classmethod))
        is_import = is_a(self.new, types.ModuleType) and self.old is MISSING and is_a(self.holder.obj, types.ModuleType)
        return is_import or introspect.short_name(self.old) == "lazy_import"


def noted(question: Callable[[Change], Answer]) -> Callable[[Change], Answer]:
    """Ask once for each change. The same ones come up at every epoch."""

    @functools.wraps(question)
    def ask(change: Change) -> Answer:
        if question not in change.notes:
            change.notes[question] = question(change)
        return change.notes[question]  # type: ignore[no-any-return]

    return ask


def _is_equal_scalar(a: Any, b: Any) -> bool:
    return type(a) is type(b) and id(type(a)) in SCALAR_IDS and a == b


def _are_the_same(old: Any, new: Any) -> bool:
    if type(new) is not list:
        return bool(old.tobytes() == new.tobytes())
    return len(old) == len(new) and all(map(operator.is_, old, new))


class _Batch:
    """Holders of one kind, which tells quickly that none of them has changed."""

    def __init__(self, kind: str, holders: list[Holder]) -> None:
        self._kind, self._holders, self._live = kind, holders, [holder.live for holder in holders]
        self._before = self._flat()

    def _flat(self) -> Any:
        if self._kind == "dicts":
            views: list[Any] = [*map(dict.keys, self._live), *map(dict.values, self._live)]
            return list(itertools.chain.from_iterable(views))
        return gc.get_referents(*self._live) if self._kind == "others" else None

    def suspects(self) -> list[Holder]:
        before, self._before = self._before, self._flat()
        return self._holders if before is None or not _are_the_same(before, self._before) else []


class Snapshot:
    def __init__(self, package: str, taken: dict[int, Holder]) -> None:
        """`taken` has the holders of all snapshots by their objects' ids, so that each is watched at its first home."""
        self.package, self._taken = package, taken
        self.holders: list[Holder] = []
        # The other packages whose modules, classes and functions its globals hold.
        self.dependencies: set[str] = set()
        self.caches: list[Any] = []
        self._is_foundation = scope.is_foundation(package)
        self._batches: list[_Batch] = []
        self._changes: dict[Holder, list[Change]] = {}
        self._new: dict[str, list[Holder]] = {}

    def add_modules(self, names: Iterable[str]) -> None:
        for name in names:
            if (
                (module := modules.loaded(name)) is not None
                and id(module) not in self._taken
                and _is_importable(module)
            ):
                self._enter(Holder(Place(name), module, places.namespace_of(module)), 0)
        self._make_batches()

    def forget(self) -> None:
        for holder in self.holders:
            self._taken.pop(id(holder.obj), None)

    def look(self) -> list[Change]:
        """What has changed since the last look."""
        moved = []
        for holder in (holder for batch in self._batches for holder in batch.suspects()):
            with contextlib.suppress(RuntimeError):  # Another thread is changing it.
                if differences := holder.differences(holder.seen, now := holder.contents()):
                    moved += differences
                    holder.seen = now
                    self.compare_again(holder)
        return moved

    def changes(self) -> list[Change]:
        """How the modules differ from what their import left, as of the last look."""
        return [change for changes in self._changes.values() for change in changes]

    def compare_again(self, holder: Holder) -> None:
        self._changes[holder] = holder.differences(holder.original, holder.seen)
        if not self._changes[holder]:
            del self._changes[holder]

    def accept(self, changes: list[Change], *, watch_inside: bool = True) -> None:
        """Count these as a part of what the import left."""
        for holder in dict.fromkeys(change.holder for change in changes):
            holder.original = holder.original.copy()
        for change in changes:
            holder = change.holder
            if change.key is not WHOLE:
                places.write(holder.original, Item(change.key.key if holder.has_items else change.key), change.new)
                if watch_inside and change.new is not MISSING and not change.is_bookkeeping:
                    self._add(holder.place, change.key, change.new, len(change.place.steps))
            elif _are_the_same(holder.original, change.old):
                holder.original = change.new
            else:
                holder.original += change.added
        for holder in dict.fromkeys(change.holder for change in changes):
            self.compare_again(holder)
        self._make_batches()

    def _make_batches(self) -> None:
        while self._new:
            kind, holders = self._new.popitem()
            self._batches += [_Batch(kind, holders[at : at + _BATCH]) for at in range(0, len(holders), _BATCH)]

    def _enter(self, holder: Holder, depth: int) -> None:
        self._taken.setdefault(id(holder.obj), holder)
        self.holders.append(holder)
        if is_a(holder.live, dict):
            kind = "dicts"
        else:
            kind = (
                "others" if gc.is_tracked(holder.live) and type(holder.live) is not contextvars.ContextVar else "single"
            )
        self._new.setdefault(kind, []).append(holder)
        contents = holder.seen
        if depth >= (_DEEPEST_IN_FOUNDATIONS if self._is_foundation else _DEEPEST) or is_a(holder.live, set):
            return
        if holder.has_items and (len(contents) > _MOST_ENTERED or not is_a(holder.live, (dict, list))):
            return
        for key, value in contents.items() if type(contents) is dict else enumerate(contents):
            kind_of_value = type(value)
            # Nearly all are one of these, so they are passed over here, without a call.
            if (
                kind_of_value is str
                or kind_of_value is int
                or value is None
                or kind_of_value is types.BuiltinFunctionType
            ):
                continue
            if kind_of_value is types.FunctionType and self._is_foundation and value.__closure__ is None:
                continue
            if holder.has_items:
                self._add(holder.place, Item(key), value, depth + 1)
            elif type(key) is str and not key.startswith("__"):
                self._add(holder.place, key, value, depth + 1)

    def _add(self, parent: Place, step: Any, value: Any, depth: int) -> None:
        kind = _kind_of(type(value))
        if kind == "module":
            self.dependencies.add(str(places.namespace_of(value).get("__name__")).partition(".")[0])
        if kind in ("module", "none") or id(value) in self._taken:
            return
        place = parent / step
        if kind == "class":
            home = introspect.module_name(value)
            self.dependencies.add(home.partition(".")[0])
            is_mutable = introspect.type_field(value, "__flags__") & 0x300 == 0x200
            if (
                home.partition(".")[0] == self.package
                and is_mutable
                and scope.is_watched(home)
                and not issubclass(value, enum.Enum)
            ):
                self._enter(Holder(place, value, places.namespace_of(value)), depth)
        elif kind == "function":
            self._add_function(place, value, depth)
        elif kind == "cache":
            self.caches += [value] * (
                not self._is_foundation and introspect.package_name(value.__wrapped__) == self.package
            )
        elif kind == "method":
            self._add(place, "__self__", value.__self__, depth)
        elif kind == "proxy":
            self._add(parent, step, gc.get_referents(value)[0], depth)
        elif kind == "tuple":
            for position, item in enumerate(
                value if len(value) < 16 and depth < _DEEPEST and not self._is_foundation else ()
            ):
                self._add(place, Item(position), item, depth + 1)
        elif kind == "array":
            if (
                not self._is_foundation
                and value.flags.writeable
                and value.nbytes <= _LARGEST_ARRAY
                and not value.dtype.hasobject
            ):
                self._enter(Holder(place, value, value, has_items=True), _DEEPEST)
        elif kind == "container" and not _is_the_interpreters(value):
            self._enter(Holder(place, value, value, has_items=True), depth)
            if (own := places.namespace_of(value)) and own is not value:
                self._enter(Holder(place, value, own), depth)
        elif kind == "instance" and not (self._is_foundation and type(value) is contextvars.ContextVar):
            own = places.namespace_of(value)
            self._enter(Holder(place, value, own if own is places.namespace_of(value) else value), depth)

    def _add_function(self, place: Place, function: types.FunctionType, depth: int) -> None:
        if "singledispatch" in function.__code__.co_qualname:
            self._add(place, "registry", vars(function).get("registry"), depth)
            return
        self.dependencies.add(introspect.package_name(function))
        if self._is_foundation or introspect.package_name(function) != self.package or depth >= _DEEPEST:
            return
        may_rebind = function.__closure__ and _STORE_TO_A_CELL in function.__code__.co_code[::2]
        for position, cell in enumerate(function.__closure__ or ()):
            at = place / "__closure__" / Item(position)
            if may_rebind and id(cell) not in self._taken:
                self._enter(Holder(at, cell, cell), depth + 2)
            else:
                self._add(at, "cell_contents", places.read(cell, "cell_contents"), depth + 2)
        self._add(place, "__defaults__", function.__defaults__, depth)
        if vars(function):
            self._enter(Holder(place, function, vars(function)), depth)


def _is_importable(module: object) -> bool:
    return bool(places.namespace_of(module).get("__spec__") or modules.file_of(module))


def _is_the_interpreters(container: Any) -> bool:
    is_namespace = type(container) is dict and "__builtins__" in container
    return is_namespace or any(container is own for own in (sys.modules, sys.path, sys.meta_path, sys.argv))


# By id, since hashing a class runs its metaclass's code.
_kinds: dict[int, str] = {}


def _kind_of(cls: type) -> str:
    if (known := _kinds.get(key := id(cls))) is None:
        known = _kinds[key] = _classify(cls)
        weakref.finalize(cls, _kinds.pop, key, None).atexit = False
    return known


def _classify(cls: type) -> str:
    table: tuple[tuple[Any, str], ...] = (
        (types.FunctionType, "function"),
        (type, "class"),
        (types.ModuleType, "module"),
        (functools._lru_cache_wrapper, "cache"),
        (types.MethodType, "method"),
        (types.MappingProxyType, "proxy"),
        (tuple, "tuple"),
        ((dict, *SEQUENCES), "container"),
        (contextvars.ContextVar, "instance"),
        ((enum.Enum, property, staticmethod, classmethod, *introspect.SCALARS), "none"),
    )
    if found := next((kind for base, kind in table if issubclass(cls, base)), None):
        return found
    names = kinds.lineage(cls)
    if names[0] == ("numpy", "ndarray"):
        return "array"
    is_of_the_process = names[0] in (("os", "_Environ"), ("random", "Random")) or names[0][0].startswith("_io")
    is_entered = (scope.is_watched(names[0][0]) or ("_thread", "_local") in names) and not is_of_the_process
    has_fields = introspect.type_field(cls, "__dictoffset__") or any(
        introspect.class_dict(base).get("__slots__") for base in introspect.mro(cls)
    )
    return "instance" if is_entered and (has_fields or ("_thread", "_local") in names) else "none"
