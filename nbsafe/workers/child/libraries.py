"""In a warm worker: find what a job did to the libraries that stay imported, and undo it where that is safe.

Three kinds of change look alike. What a job put there from outside is put back. What a library does to its
private state as it is used, such as a lazy import or a flag that says "initialised", may stay. A change
made through the library's own code may have gone further than Python can see, so the process is retired.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import os
import sys
import threading
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from nbsafe import introspect, modules, origins
from nbsafe.introspect import MISSING, instance_dict, is_a
from nbsafe.transport.state import places
from nbsafe.transport.state.sites import SETTER

# These are reset in other ways, or change with every job.
_NOT_WATCHED = frozenset(
    {"__main__", "__mp_main__", "nbsafe", "sys", "linecache", "multiprocessing", "threading", "warnings", "_warnings"}
    | {"logging", "tempfile", "time", "__nbsafe__"}
    # Their tables have twins in C, so putting one back would break them. They hold only compiled types.
    | {"numba", "llvmlite"}
)
# Their private tables and caches hold nothing of a dataset's.
_TRUSTED = frozenset({*sys.stdlib_module_names, "torch", "numpy", "sympy", "psutil"})
_CONTAINERS = (dict, list, set, collections.defaultdict, collections.OrderedDict)
_LARGEST_CONTAINER = 5000


@dataclass
class _Module:
    """One module's namespaces and containers, beside copies of them. Comparing the two lists is one C call."""

    name: str
    owners: list[tuple[str, Any]] = field(default_factory=list)
    live: list[Any] = field(default_factory=list)
    copies: list[Any] = field(default_factory=list)
    caches: list[Any] = field(default_factory=list)

    def add(self, label: str, owner: Any, live: Any) -> None:
        self.owners.append((label, owner))
        self.live.append(live)
        self.copies.append(live.copy())

    def is_unchanged(self) -> bool:
        try:
            return self.live == self.copies
        except Exception:  # some new value's `__eq__`
            return False


class Libraries:
    def __init__(self) -> None:
        self._modules: dict[str, _Module | None] = {}
        self._seen: set[int] = set()
        self._has_imported = False
        self._from_this_job: list[_Module] = []

    def unknown_modules(self) -> list[str]:
        return list(sys.modules.keys() - self._modules.keys())

    def accept_everything(self) -> None:
        self._modules.clear()
        # These change with every job, and libraries have their own names for them.
        self._seen = set(map(id, (instance_dict(os.environ)["_data"], sys.modules, sys.path, sys.argv)))
        self.add_new_modules()
        self._has_imported, self._from_this_job = False, []

    def add_new_modules(self) -> None:
        self._has_imported = True
        for name in self.unknown_modules():
            module = modules.loaded(name)
            if not modules.is_own(name) and name not in origins.notebook.sidecar_modules:
                is_watched = module is not None and name.partition(".")[0] not in _NOT_WATCHED
                self._modules[name] = watched = self._snapshot(name, module) if is_watched else None
                self._from_this_job += [watched] if watched else []

    @contextlib.contextmanager
    def taking_back_settings(self) -> Iterator[None]:
        """A module that a job imports gets the kernel's settings before it can be copied. Its copy loses them here."""
        fresh, self._from_this_job = self._from_this_job, []
        earlier = [[live.copy() for live in module.live] for module in fresh]
        yield
        for module, copies in zip(fresh, earlier, strict=True):
            for position, (live, before) in enumerate(zip(module.live, copies, strict=True)):
                if _differs(live, before):
                    module.copies[position] = _with_change(module.copies[position], before, live)

    def restore(self) -> str:
        """Returns why the process must be retired, or the empty string."""
        try:
            for module in filter(None, list(self._modules.values())):
                for cache in module.caches:
                    cache.cache_clear()
                if not module.is_unchanged() and (reason := self._settle(module)):
                    return reason
            return ""
        finally:
            self._has_imported = False

    def _snapshot(self, name: str, module: Any) -> _Module:
        watched, is_trusted = _Module(name), name.partition(".")[0] in _TRUSTED

        def add(label: str, owner: Any, live: Any, depth: int) -> None:
            if id(live) in self._seen or len(live) > _LARGEST_CONTAINER:
                return
            self._seen.add(id(live))
            watched.add(label, owner, live)
            for key, value in list(live.items()) if depth and isinstance(live, dict) else ():
                cls = type(value)
                if (
                    cls is types.FunctionType
                    or type(key) is not str
                    or key.startswith("__")
                    or (is_trusted and key.startswith("_"))
                ):
                    continue
                if id(cls) in _CONTAINER_IDS:
                    add(f"{label}.{key}", None, value, 0 if is_trusted else depth - 1)
                elif issubclass(cls, type):
                    if owner is module and introspect.module_name(value) == name:
                        add(
                            f"{label}.{key}",
                            value,
                            gc.get_referents(introspect.class_dict(value))[0],
                            int(not is_trusted),
                        )
                elif is_trusted or introspect.is_scalar(value):
                    continue
                elif cls is functools._lru_cache_wrapper:
                    watched.caches.append(value)
                elif (
                    owner is module
                    and introspect.package_name(cls) in (name.partition(".")[0], "types")
                    and not callable(value)
                ):
                    add(f"{label}.{key}", value, instance_dict(value), 1) if instance_dict(value) else None

        add(name, module, instance_dict(module), 2)
        return watched

    def _settle(self, module: _Module) -> str:
        for position, (label, owner) in enumerate(module.owners):
            live, before = module.live[position], module.copies[position]
            if not _differs(live, before):
                continue
            reason = (
                self._settle_container(label, live, before)
                if owner is None
                else self._settle_names(label, owner, live, before)
            )
            if reason:
                return reason
            module.copies[position] = live.copy()
        return ""

    def _settle_container(self, label: str, live: Any, before: Any) -> str:
        earlier = {id(item) for item in _items(before)}
        added = [item for item in _items(live) if id(item) not in earlier]
        is_cache = any(word in label.lower() for word in ("cache", "memo"))
        if is_cache or any(map(places.holds_users_code, added)):
            live.clear()
            live.extend(before) if isinstance(live, list) else live.update(before)
            return ""
        # An import adds its plugins to other modules' tables.
        is_plugin = self._has_imported and (len(live) > len(before) or not all(map(introspect.is_scalar, added)))
        return "" if is_plugin else f"its job changed {label}"

    def _settle_names(self, label: str, owner: Any, live: dict[str, Any], before: dict[str, Any]) -> str:
        for name in live.keys() | before.keys():
            new, old = live.get(name, MISSING), before.get(name, MISSING)
            if (
                new is old
                or is_a(new, (types.ModuleType, threading.Thread))  # a thread is looked for by itself
                or (name.startswith("__") and old is MISSING and not callable(new))
            ):
                continue
            writers = _writers(owner, name)
            if not places.holds_users_code(new):
                if (
                    any(SETTER.match(writer) for writer in writers)
                    and introspect.is_scalar(new)
                    and not self._has_imported
                ):
                    return f"its job changed {label}.{name}"
                is_private = name.startswith("_") and (bool(writers) or not introspect.is_scalar(old) or old is None)
                is_lazy = (
                    not introspect.is_scalar(new)
                    and new is not MISSING
                    and (old is MISSING or old is None or self._has_imported)
                )
                if is_private or is_lazy:
                    continue
                if writers:
                    return f"its job changed {label}.{name}"
            _put_back(owner, live, name, old)
        return ""


_CONTAINER_IDS = frozenset(map(id, _CONTAINERS))


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _with_change(copy: Any, before: Any, after: Any) -> Any:
    if not isinstance(after, dict):
        return after.copy()
    for key in before.keys() - after.keys():
        copy.pop(key, None)
    copy.update({key: value for key, value in after.items() if before.get(key, MISSING) is not value})
    return copy


def _differs(live: Any, before: Any) -> bool:
    try:
        return bool(live != before)
    except Exception:
        return True


def _writers(owner: Any, name: str) -> list[str]:
    """The names of the library's own functions that assign this name."""
    is_module = is_a(owner, types.ModuleType)
    home = owner if is_module else modules.loaded(introspect.module_name(owner))
    functions = [
        function
        for value in list(instance_dict(home).values())
        for function in (introspect.methods(value) if is_a(value, type) else introspect.functions_in(value))
        if name in function.__code__.co_names and function.__globals__ is instance_dict(home)
    ]
    return [
        function.__name__
        for function in functions
        if name
        in getattr(introspect.code_names(function.__code__), "global_writes" if is_module else "attribute_writes")
    ]


def _put_back(owner: Any, live: dict[str, Any], name: str, value: Any) -> None:
    if is_a(owner, type):  # through the class, which caches its lookups
        type.__delattr__(owner, name) if value is MISSING else type.__setattr__(owner, name, value)
    elif value is MISSING:
        del live[name]
    else:
        live[name] = value
