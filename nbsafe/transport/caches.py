"""`functools.lru_cache` with its entries. A cached function may be the only holder of a config or a random split."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any

from nbsafe import introspect
from nbsafe.graph import edges
from nbsafe.reductions import Reduction
from nbsafe.transport import obstacles
from nbsafe.transport.reach import reach_of

Entry = tuple[tuple[Any, ...], dict[str, Any], Any]


def reduce_cache(wrapper: Any) -> Reduction:
    options = wrapper.cache_parameters()
    own = {name: value for name, value in vars(wrapper).items() if name not in ("cache_parameters", "__annotate__")}
    made = wrapper.__wrapped__, options["maxsize"], options["typed"]
    return _make, made, (own, entries_of(wrapper)), None, None, _fill


def entries_of(wrapper: Any) -> list[Entry]:
    """Return the entries that have plain arguments and a result that can cross. A worker computes the others."""
    if not wrapper.cache_info().currsize:
        return []
    held, options = gc.get_referents(wrapper), wrapper.cache_parameters()
    results = next(part for part in reversed(held) if type(part) is dict and part is not vars(wrapper))
    if options["maxsize"] is not None:
        # A bounded cache shows the collector each key, directly followed by its result.
        keys, parts, results = set(map(id, results)), iter(held), {}
        for part in parts:
            if id(part) in keys:
                keys.remove(id(part))
                results[part] = next(parts)
    entries = [(*_arguments(key, is_typed=options["typed"]), result) for key, result in results.items()]
    return [
        entry for entry in entries if all(map(edges.is_flat, (*entry[0], *entry[1].values()))) and _can_cross(entry[2])
    ]


def _arguments(key: Any, *, is_typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments of the call behind a cache's key.

    A key is one argument, or all of them, then a marker and the keywords, then their types if typed.
    """
    parts = key if type(key) is tuple else (key,)
    marker = next((at for at, part in enumerate(parts) if type(part) is object), None)
    if marker is None:
        return parts[: len(parts) // 2] if is_typed else parts, {}
    count = (len(parts) - 2 * marker - 1) // 3 if is_typed else (len(parts) - marker - 1) // 2
    keywords = parts[marker + 1 : marker + 1 + 2 * count]
    return parts[:marker], dict(zip(keywords[::2], keywords[1::2], strict=True))


def _can_cross(result: object) -> bool:
    nodes = () if introspect.is_scalar(result) else reach_of({"": result}, follow_code=False).nodes
    return not any(obstacles.foreseen(node.obj) or obstacles.on_a_device(node.obj) for node in nodes)


def _make(function: Callable[..., Any], maxsize: int | None, typed: bool) -> object:
    known: list[object] = []

    def call(*args: Any, **options: Any) -> Any:
        return known.pop() if known else function(*args, **options)

    wrapper = functools.lru_cache(maxsize, typed)(call)
    vars(wrapper)["_nbsafe_known"] = known
    return wrapper


def _fill(wrapper: Any, state: tuple[dict[str, Any], list[Entry]]) -> None:
    known = vars(wrapper).pop("_nbsafe_known")
    vars(wrapper).update(state[0])
    for args, options, result in state[1]:
        known[:] = [result]
        wrapper(*args, **options)
    known.clear()
