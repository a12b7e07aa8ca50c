"""Read the entries of a `functools.lru_cache`, which shows only their number."""

from __future__ import annotations

import functools
import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbsafe.base import introspect


class Entry(NamedTuple):
    """One call that a cache remembers."""

    args: tuple[Any, ...]
    options: dict[str, Any]
    result: Any

    def __str__(self) -> str:
        shown = (repr(arg) if introspect.is_scalar(arg) else "..." for arg in (*self.args, *self.options.values()))
        return f"({', '.join(shown)})"


def is_cache(obj: object) -> bool:
    return type(obj) is functools._lru_cache_wrapper


def entries_of(wrapper: Any) -> Iterator[Entry]:
    """Yield every entry, the least recently used first."""
    is_typed = wrapper.cache_parameters()["typed"]
    for key, result in _stored_in(wrapper):
        yield Entry(*_arguments(key, is_typed=is_typed), result)


def _stored_in(wrapper: Any) -> list[tuple[Any, Any]]:
    if not wrapper.cache_info().currsize:
        return []
    held = gc.get_referents(wrapper)
    results = next(part for part in reversed(held) if type(part) is dict and part is not vars(wrapper))
    if wrapper.cache_info().maxsize is None:
        return list(results.items())
    # A bounded cache shows the collector each key, directly followed by its result.
    keys, parts, found = set(map(id, results)), iter(held), []
    for part in parts:
        if id(part) in keys:
            keys.remove(id(part))
            found.append((part, next(parts)))
    return found


@functools.cache
def _marker() -> object:
    """Return the object that stands before the keywords in a key."""
    probe: Any = functools.cache(dict)
    probe(name=0)
    return _stored_in(probe)[0][0][0]


def _arguments(key: Any, *, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of the call behind a key.

    A key is one argument, or all of them, then a marker and the keywords, then their types if typed.
    """
    parts = key if type(key) is tuple else (key,)
    marker = next((at for at, part in enumerate(parts) if part is _marker()), None)
    if marker is None:
        return parts[: len(parts) // 2] if is_typed else parts, {}
    count = (len(parts) - 2 * marker - 1) // 3 if is_typed else (len(parts) - marker - 1) // 2
    keywords = parts[marker + 1 : marker + 1 + 2 * count]
    return parts[:marker], dict(zip(keywords[::2], keywords[1::2], strict=True))
