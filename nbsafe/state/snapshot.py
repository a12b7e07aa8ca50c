"""A copy of the state of one package's modules, and how they differ from it now.

Anything may change a library: a function of any name, `exec`, another library. So nothing here asks who did.
The snapshot keeps a shallow copy of every object that a module's globals lead to, each a holder, and compares
what they hold by identity. `==` would be quicker, but it runs the values' own code, and it takes 1.0 for 1.

A notebook has some 50,000 holders, and they are compared at every epoch. A loop in Python over them would be
slow, so they are compared a hundred at a time by loops in C. Nothing that came after the import is kept, so a
snapshot does not hold on to a model that a library has loaded and dropped.
"""

from __future__ import annotations

import collections
import contextvars
import dis
import enum
import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from nbsafe.base import introspect, modules
from nbsafe.base.introspect import MISSING, is_a, package_of
from nbsafe.graph import edges, kinds
from nbsafe.state import places, scope
from nbsafe.state.holders import WHOLE, Change, Holder, are_the_same
from nbsafe.state.places import SEQUENCES, Item, Place

# In steps from a module's globals. The first one only ends the walk along a linked list.
_DEEPEST, _DEEPEST_IN_FOUNDATIONS = 32, 3
_LARGEST_ARRAY, _BATCH = 1 << 16, 128
_STORE_TO_A_CELL = dis.opmap["STORE_DEREF"]


class _Batch:
    """Holders that are as their import left them, and a quick way to tell that they still are."""

    def __init__(self, holders: list[Holder], *, are_dicts: bool) -> None:
        self._are_dicts = are_dicts
        self.keep(holders)

    def keep(self, holders: list[Holder]) -> None:
        self.holders, self._live = holders, [holder.live for holder in holders]
        self._before = list(self._all_held())
        self._lengths = self._all_lengths()

    def _all_held(self) -> Iterable[Any]:
        if self._are_dicts:
            return itertools.chain(*map(dict.keys, self._live), *map(dict.values, self._live))
        return gc.get_referents(*self._live)

    def _all_lengths(self) -> list[int]:
        if self._are_dicts:
            return list(map(dict.__len__, self._live))
        return list(map(len, map(gc.get_referents, self._live)))

    def is_unchanged(self) -> bool:
        try:
            return self._all_lengths() == self._lengths and all(map(operator.is_, self._all_held(), self._before))
        except RuntimeError:  # Another thread is changing one of them.
            return False


class Snapshot:
    """The state of one package as its import left it."""

    def __init__(self, package: str, taken: dict[int, Holder]) -> None:
        """Begin a package's snapshot.

        `taken` has the holders of all snapshots by their objects' ids, so that each is watched at its first home.
        """
        self.package, self._taken = package, taken
        self.holders: list[Holder] = []
        # The other packages whose modules, classes and functions its globals hold.
        self.dependencies: set[str] = set()
        self.caches: list[Any] = []
        self._is_foundation = scope.is_foundation(package)
        self._batches: list[_Batch] = []
        # The holders that are compared one by one: those that have ever changed, and those that fit no batch.
        self._loose: list[Holder] = []
        self._waiting: collections.deque[Holder] = collections.deque()

    def add_modules(self, names: Iterable[str]) -> None:
        for name in names:
            namespace = introspect.instance_dict(module := modules.loaded(name))
            is_importable = namespace.get("__spec__") or namespace.get("__file__")
            if is_importable and id(module) not in self._taken:
                self._hold(Holder(Place(name), module, namespace))
        self._enter_waiting()

    def suspects(self) -> list[Holder]:
        """Return the holders that may differ from what their import left."""
        for batch in self._batches:
            if not batch.is_unchanged():
                self._take_out(batch, {holder for holder in batch.holders if holder.changes()})
        return self._loose

    def changes(self) -> list[Change]:
        """Return how the modules differ from what their import left."""
        return [change for holder in self.suspects() for change in holder.changes()]

    def correct(self, originals: dict[Holder, Any]) -> None:
        """Replace what these holders are compared with. None drops a holder whose object no import makes."""
        for batch in self._batches:
            if chosen := originals.keys() & batch.holders:
                self._take_out(batch, chosen)
        for holder, original in originals.items():
            holder.original = original
            if original is None and self._taken.get(id(holder.obj)) is holder:
                del self._taken[id(holder.obj)]
        self._loose = [holder for holder in self._loose if holder.original is not None]
        self.holders = [holder for holder in self.holders if holder.original is not None]

    def _take_out(self, batch: _Batch, holders: set[Holder]) -> None:
        self._loose += [holder for holder in batch.holders if holder in holders]
        batch.keep([holder for holder in batch.holders if holder not in holders])

    def accept(self, changes: list[Change], *, watch_inside: bool = True) -> None:
        """Count these as a part of what the import left."""
        for change in changes:
            holder = change.holder
            if change.key is not WHOLE:
                key = change.key if holder.has_items else Item(change.key)
                places.write(holder.original, key, change.new)
                is_data = change.new is not MISSING and not change.is_bookkeeping
                if watch_inside and is_data and scope.holds_data(holder.place.module):
                    self._add(change.place, change.new)
            elif are_the_same(holder.original, change.old):
                holder.original = change.new
            else:
                holder.original = holder.original + change.added
        self._enter_waiting()

    def _hold(self, holder: Holder) -> None:
        self._taken.setdefault(id(holder.obj), holder)
        self._waiting.append(holder)

    def _enter_waiting(self) -> None:
        """Go breadth first through all that the new holders lead to, so that each object gets its shortest place."""
        dicts, others = [], []
        while self._waiting:
            self.holders.append(holder := self._waiting.popleft())
            if is_a(holder.live, dict):
                dicts.append(holder)
            elif gc.is_tracked(holder.live) and type(holder.live) is not contextvars.ContextVar:
                others.append(holder)
            else:
                self._loose.append(holder)
            for step, value in self._steps_from(holder):
                self._add(holder.place / step, value)
        for holders in dicts, others:
            for at in range(0, len(holders), _BATCH):
                self._batches.append(_Batch(holders[at : at + _BATCH], are_dicts=holders is dicts))

    def _steps_from(self, holder: Holder) -> Iterator[tuple[Any, Any]]:
        deepest = _DEEPEST_IN_FOUNDATIONS if self._is_foundation else _DEEPEST
        if len(holder.place.steps) >= deepest or not scope.holds_data(holder.place.module):
            return
        if holder.has_items and not is_a(holder.live, (dict, list)):
            return
        held = holder.original
        entries = held.items() if type(held) is dict else enumerate(held)
        for key, value in entries:
            kind = type(value)
            # Nearly all are one of these, so they are passed over here, without a call.
            if (
                kind is str
                or kind is int
                or kind is bool
                or kind is float
                or value is None
                or kind is types.BuiltinFunctionType
            ):
                continue
            if kind is types.FunctionType and value.__closure__ is None and self._leads_nowhere(value):
                continue
            if holder.has_items:
                yield Item(key), value
            elif type(key) is str and not key.startswith("__"):
                yield key, value

    def _leads_nowhere(self, function: types.FunctionType) -> bool:
        """Whether a function without a closure holds no state that is watched, and shows no other package."""
        if self._is_foundation:
            return True
        is_own = package_of(function.__module__) == self.package
        return is_own and not function.__dict__ and edges.is_flat(function.__defaults__)

    def _add(self, place: Place, value: Any) -> None:
        if id(value) in self._taken and not is_a(value, types.ModuleType):
            return
        match _kind_of(type(value)):
            case "module":
                self.dependencies.add(introspect.library_of(value))
            case "class":
                self._add_class(place, value)
            case "function":
                self._add_function(place, value)
            case "cache" if not self._is_foundation and introspect.package_name(value.__wrapped__) == self.package:
                self.caches.append(value)
            case "method":
                self._add(place / "__self__", value.__self__)
            case "proxy":
                self._add(place, places.behind(value))
            case "tuple" if not self._is_foundation and len(place.steps) < _DEEPEST and not edges.is_flat(value):
                for position, item in enumerate(tuple.__iter__(value)):
                    self._add(place / Item(position), item)
            case "array" if not self._is_foundation and value.flags.writeable and not value.dtype.hasobject:
                if value.nbytes <= _LARGEST_ARRAY:
                    self._hold(Holder(place, value, value, has_items=True))
            case "container" if not _is_the_interpreters(value):
                self._hold(Holder(place, value, value, has_items=True))
                if (own := places.namespace_of(value)) and own is not value:
                    self._hold(Holder(place, value, own))
            case "instance" if not (self._is_foundation and type(value) is contextvars.ContextVar):
                own = places.namespace_of(value)
                has_a_dict = own is places.namespace_of(value)
                self._hold(Holder(place, value, own if has_a_dict else value))

    def _add_class(self, place: Place, cls: type) -> None:
        self.dependencies.add(package := introspect.package_name(cls))
        is_mutable = introspect.is_mutable(cls) and not issubclass(cls, enum.Enum)
        if package == self.package and is_mutable and scope.holds_data(introspect.module_name(cls)):
            self._hold(Holder(place, cls, places.namespace_of(cls)))

    def _add_function(self, place: Place, function: types.FunctionType) -> None:
        if "singledispatch" in function.__code__.co_qualname:
            self._add(place / "registry", vars(function).get("registry"))
            return
        self.dependencies.add(package := introspect.package_name(function))
        # A closure may lead back to its function, which has no holder to end the walk.
        if self._is_foundation or package != self.package or place.steps.count("__closure__") > 1:
            return
        may_rebind = function.__closure__ and _STORE_TO_A_CELL in function.__code__.co_code[::2]
        for position, cell in enumerate(function.__closure__ or ()):
            at = place / "__closure__" / Item(position)
            if not may_rebind:
                self._add(at / "cell_contents", places.read(cell, "cell_contents"))
            elif id(cell) not in self._taken:
                self._hold(Holder(at, cell, cell))
        if function.__defaults__:
            self._add(place / "__defaults__", function.__defaults__)
        if vars(function):
            self._hold(Holder(place, function, vars(function)))


def _is_the_interpreters(container: Any) -> bool:
    is_namespace = type(container) is dict and "__builtins__" in container
    return is_namespace or any(container is own for own in (sys.modules, sys.path, sys.meta_path, sys.argv))


_KINDS_BY_BASE: tuple[tuple[Any, str], ...] = (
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


@introspect.once_for_each_class
def _kind_of(cls: type) -> str:
    """Return how the instances of a class are watched."""
    for base, kind in _KINDS_BY_BASE:
        if issubclass(cls, base):
            return kind
    names = kinds.lineage(cls)
    if names[0] == "numpy.ndarray":
        return "array"
    if "_thread._local" in names:
        return "instance"
    home = introspect.module_name(cls)
    if not scope.holds_data(home) or home == "_io" or names[0] in ("os._Environ", "random.Random"):
        return "none"
    has_slots = any(introspect.class_dict(base).get("__slots__") for base in introspect.mro(cls))
    return "instance" if has_slots or introspect.type_field(cls, "__dictoffset__") else "none"
