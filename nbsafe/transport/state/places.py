"""Places in imported code, and the edits that make a worker's copy of a place equal to the kernel's."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from nbsafe import introspect, modules, origins
from nbsafe.graph import edges
from nbsafe.introspect import MISSING, attribute, class_dict, instance_dict, is_a, is_scalar
from nbsafe.transport import receiver
from nbsafe.transport.state.sites import CALLED, Chain, Item

CONTAINERS = (dict, list, set)


class Place(NamedTuple):
    module: str
    steps: Chain = ()

    def __truediv__(self, step: object) -> Place:
        return Place(self.module, (*self.steps, step))

    def __str__(self) -> str:
        return self.module + "".join(f"[{step.key!r}]" if type(step) is Item else f".{step}" for step in self.steps)

    def value(self) -> Any:
        """What stands here now, read without running any code; MISSING if nothing does."""
        return functools.reduce(follow, self.steps, sys.modules.get(self.module, MISSING))


def follow(owner: Any, step: object) -> Any:
    if type(step) is not Item:
        return attribute(owner, str(step))
    if is_a(owner, dict):
        return dict.get(owner, step.key, MISSING)
    is_there = (
        introspect.is_exactly(owner, list, tuple) and type(step.key) is int and -len(owner) <= step.key < len(owner)
    )
    return owner[step.key] if is_there else MISSING


def resolve(chain: Chain) -> Place | None:
    """The place that a chain leads to, named from the last module on its way."""
    if modules.loaded(chain[0]) is None:
        return None
    place = Place(chain[0])
    for step in chain[1:]:
        if step == CALLED:
            found = _returned_global(place.value())
            if found is None:
                return None
            place = found
            continue
        if not place.steps and f"{place.module}.{step}" in sys.modules and follow(place.value(), step) is MISSING:
            place = Place(f"{place.module}.{step}")
            continue
        place /= step
        value = place.value()
        if value is MISSING:
            return None
        if is_a(value, types.ModuleType) and sys.modules.get(name := instance_dict(value).get("__name__", "")) is value:
            place = Place(name)
    return place


def _returned_global(getter: object) -> Place | None:
    """For `get_config()`: the one object among the getter's globals."""
    if type(getter) is not types.FunctionType or not getter.__name__.startswith("get"):
        return None
    held = [
        name
        for name in introspect.code_names(getter.__code__).global_reads
        if not (callable(value := getter.__globals__.get(name)) or is_scalar(value) or is_a(value, types.ModuleType))
    ]
    return Place(getter.__globals__["__name__"], (held[0],)) if len(held) == 1 else None


def holds(value: object, is_wanted: Callable[[object], bool], depth: int = 3) -> bool:
    """Whether a value is such code, or wraps some: in a container, a closure or an attribute."""
    if is_scalar(value) or is_a(value, types.ModuleType):
        return False
    if is_wanted(value) or is_wanted(type(value)):
        return True
    if not depth or is_a(value, type):
        return False
    inner = [child for _, _, child in (*edges.contents(value, 32)[0], *edges.attributes(value))][:96]
    if type(value) is types.FunctionType:
        inner += [child for _, child in introspect.closure(value)]
    return any(holds(child, is_wanted, depth - 1) for child in inner)


def holds_users_code(value: object) -> bool:
    return holds(value, origins.is_users_code)


def is_plain(value: object, depth: int = 6) -> bool:
    """Whether a value is small builtin data, which loads without importing anything."""
    if introspect.is_exactly(value, *CONTAINERS, tuple, frozenset):
        held, size = edges.contents(value, None)
        return depth > 0 and size < 5000 and all(is_plain(child, depth - 1) for _, _, child in held)
    return is_scalar(value)


@dataclass(frozen=True, eq=False)
class Edit:
    """One thing to do to the object at `place` in a worker.

    put, drop: set or delete its attribute or `Item` `key`. refill: replace a container's contents by `value`.
    extend: add the entries of `value`. dispatch: register `value` for the type `key`. call: call it, once.
    """

    action: Literal["put", "drop", "refill", "extend", "dispatch", "call"]
    place: Place
    key: Any = None
    value: Any = None
    # Whether a cell plainly wrote here, so that failing to carry it is worth a finding.
    is_explicit: bool = False

    @functools.cached_property
    def label(self) -> str:
        return str(self.place / self.key if self.action in ("put", "drop") else self.place)

    @property
    def can_wait(self) -> bool:
        """Plain data is applied if and when the worker imports the module, and so causes no import."""
        return self.action != "call" and is_plain(self.value) and is_plain(getattr(self.key, "key", self.key))

    def arguments(self) -> tuple[Any, ...]:
        return self.action, self.place, self.key, self.value


_called: set[Place] = set()


def apply_when_imported(module: str, edits: bytes) -> None:
    def apply_all(_: object) -> None:
        for arguments in pickle.loads(edits):
            apply(*arguments)

    receiver.current.patches.when_imported(module, apply_all)


def apply(action: str, place: Place, key: Any, value: Any) -> None:
    importlib.import_module(place.module)
    owner: Any = sys.modules[place.module]
    try:
        for step in place.steps:
            owner = owner[step.key] if type(step) is Item else getattr(owner, step)
    except (AttributeError, LookupError):
        return  # it comes with a value that another edit puts further up
    undo = receiver.current.patches.on_undo
    if action in ("put", "drop"):
        before = read(owner, key)
        if origins.is_own_module(place.module):
            _refresh_in_place(before, value)
        if not (is_scalar(value) and type(before) is type(value) and before == value and action == "put"):
            receiver.current.originals.setdefault((id(owner), str(key)), before)
            _write(owner, key, value if action == "put" else MISSING)
            undo(_write, owner, key, before)
    elif action in ("refill", "extend") and is_a(owner, CONTAINERS):
        undo(_refill, owner, _copy(owner))
        _refill(owner, value if action == "refill" else _joined(owner, value))
    elif action == "dispatch":
        registry = dict(introspect.closure(owner.register))["registry"]
        undo(owner._clear_cache)
        undo(_refill, registry, dict(registry))
        owner.register(key, value)
    elif action == "call" and place not in _called:
        _called.add(place)
        owner()


def original(module: str, qualified_name: str) -> Any:
    """What a name of a library meant before an edit replaced it."""
    *parents, name = qualified_name.split(".")
    owner = functools.reduce(getattr, parents, importlib.import_module(module))
    found = receiver.current.originals.get((id(owner), name), MISSING)
    return getattr(owner, name) if found is MISSING else found


def read(owner: Any, key: Any) -> Any:
    """Unlike `follow`, this runs a library's descriptors: `cudnn.benchmark` is one."""
    if type(key) is Item:
        if is_a(owner, dict):
            return dict.get(owner, key.key, MISSING)
        try:
            return owner[key.key]
        except (LookupError, TypeError):
            return MISSING
    return class_dict(owner).get(key, MISSING) if is_a(owner, type) else getattr(owner, key, MISSING)


def _write(owner: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        with contextlib.suppress(AttributeError, LookupError):
            owner.__delitem__(key.key) if type(key) is Item else delattr(owner, key)
    elif type(key) is Item:
        dict.__setitem__(owner, key.key, value) if type(owner) is dict else owner.__setitem__(key.key, value)
    else:
        type.__setattr__(owner, key, value) if is_a(owner, type) else setattr(owner, key, value)


def _copy(container: Any) -> Any:
    return dict(dict.items(container)) if is_a(container, dict) else list(container)


def _joined(container: Any, entries: Any) -> Any:
    if not is_a(container, dict):
        return [*container, *(entry for entry in entries if entry not in container)]
    joined = _copy(container)
    for key, value in entries.items():
        is_nested = type(value) is dict and is_a(joined.get(key), dict)
        joined[key] = _joined(joined[key], value) if is_nested else value
    return joined


def _refill(container: Any, contents: Any) -> None:
    if is_a(container, list):
        container[:] = contents
    elif is_a(container, set):
        container.clear()
        container.update(contents)
    else:
        kind: Any = next(
            base for base in introspect.mro(type(container)) if base.__module__ in ("builtins", "collections")
        )
        contents = _copy(contents)
        kind.clear(container)
        for key, value in contents.items():
            kind.__setitem__(container, key, value)


def _refresh_in_place(old: Any, new: Any) -> None:
    """Default arguments and closures hold on to the object that the worker's own import made."""
    if type(old) is not type(new) or old is new or introspect.is_definition(old):
        return
    if is_a(old, CONTAINERS):
        _refill(old, new)
    if origins.is_users_code(type(old)) or type(old) is types.SimpleNamespace:
        instance_dict(old).update(instance_dict(new))
