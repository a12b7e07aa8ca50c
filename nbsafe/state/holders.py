"""One object of a library with a copy of what it held, and the changes to it."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, field
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.introspect import MISSING, is_a, is_module
from nbsafe.state import places
from nbsafe.state.places import Item, Place

# The key of a change to a list, a set or an array, which is taken as a whole.
WHOLE: Any = object()


class Holder:
    """One object, with a shallow copy of its attributes or its items from when its module had been imported."""

    __slots__ = ("has_items", "live", "obj", "original", "place")

    def __init__(self, place: Place, obj: Any, live: Any, *, has_items: bool = False) -> None:
        """Take the copy. `live` is the dict behind a namespace, and else the object itself."""
        self.place, self.obj, self.live, self.has_items = place, obj, live, has_items
        self.original = self.contents()

    def contents(self) -> Any:
        """Return a copy of what it holds now: a dict, a list or an array."""
        # A ctypes structure's namespace is a subclass of dict.
        is_container = is_a(self.live, dict) or self.has_items
        return places.copy_of(self.live if is_container else places.entries_of(self.live))

    def changes(self, since: Any = None) -> list[Change]:
        """Return how it differs from its original, or from an earlier result of `contents`."""
        old, new = self.original if since is None else since, self.contents()
        if type(new) is not dict:
            return [] if are_the_same(old, new) else [Change(self, WHOLE, old, new)]
        if are_the_same([*old, *old.values()], [*new, *new.values()]):
            return []
        found = []
        for key in old | new:
            before, after = old.get(key, MISSING), new.get(key, MISSING)
            if before is not after and places.likeness(before) != places.likeness(after):
                found.append(Change(self, Item(key) if self.has_items else key, before, after))
        return found


@dataclass(eq=False)
class Change:
    """One attribute or item that has another value, or a sequence that has other contents."""

    holder: Holder
    key: Any
    old: Any
    new: Any
    # What the transport has worked out about it.
    notes: dict[object, Any] = field(default_factory=dict)

    @functools.cached_property
    def place(self) -> Place:
        return self.holder.place if self.key is WHOLE else self.holder.place / self.key

    @functools.cached_property
    def name(self) -> str:
        """The last attribute on the way to it, which is what code that uses it spells."""
        return next((step for step in reversed(self.place.steps) if type(step) is str), "")

    @functools.cached_property
    def added(self) -> list[Any]:
        """The objects that it brought in."""
        if type(self.key) is Item:
            return [self.new, self.key.key]
        if self.key is not WHOLE:
            return [self.new]
        if type(self.new) is not list:  # an array
            return []
        earlier = set(map(id, self.old))
        return [item for item in self.new if id(item) not in earlier]

    @functools.cached_property
    def is_bookkeeping(self) -> bool:
        """Whether Python made it by itself, to note a submodule, a warning that was shown or a lazy import."""
        if type(self.key) is not str:
            return False
        if self.key.startswith("__") and self.key.endswith("__"):
            return not (callable(self.new) or type(self.new) in (property, classmethod))
        is_import = is_module(self.new) and self.old is MISSING and is_module(self.holder.obj)
        return is_import or introspect.short_name(self.old) == "lazy_import"


def are_the_same(old: Any, new: Any) -> bool:
    """Return whether two lists hold the very same objects, or two arrays the same bytes."""
    if type(new) is not list:
        return bool(old.tobytes() == new.tobytes())
    return len(old) == len(new) and all(map(operator.is_, old, new))
