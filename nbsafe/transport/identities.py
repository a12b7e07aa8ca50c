"""A name for an object that its copies in workers share, so that `nbsafe.cache` can tell whose method was called.

The name is kept beside the object and not in it, since `copy.copy(dataset)` is another dataset. It has to be given
before the workers start: as the object is pickled for them, or just before a fork.
"""

from __future__ import annotations

import gc
import os
import secrets
import weakref
from collections.abc import Callable
from typing import Any

from nbsafe.base import introspect

_names: dict[int, str] = {}
# The classes that have a cached method.
owners: weakref.WeakSet[type] = weakref.WeakSet()


def of(obj: object) -> str:
    """Return an object's name. It raises TypeError for one that cannot be referred to weakly."""
    if id(obj) not in _names:
        introspect.forget_with(obj, _names)
        _names[id(obj)] = secrets.token_hex(16)
    return _names[id(obj)]


def has_cached_methods(cls: type) -> bool:
    return bool(owners) and any(base is owner for base in introspect.mro(cls) for owner in owners)


def carried_by(obj: object, reduced: Any) -> Any:
    """Return an object's reduction, changed so that the copy gets the object's name."""
    if type(reduced) is not tuple:
        return reduced
    return _make_with_name, (of(obj), *reduced[:2]), *reduced[2:]


def _make_with_name(name: str, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    introspect.forget_with(made := make(*arguments), _names)
    _names[id(made)] = name
    return made


def _name_all_instances() -> None:
    classes = list(owners)
    for cls in classes:
        classes += type.__subclasses__(cls)
    for obj in gc.get_referrers(*classes) if classes else ():
        if introspect.is_exactly(obj, *classes) and type(obj).__weakrefoffset__:
            of(obj)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_name_all_instances)
