"""`functools.lru_cache` with all of its entries. A worker that lacked one would call the function again, and that
may draw another split or empty a file.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from nbsafe.base import receiver
from nbsafe.base.reductions import Reduction
from nbsafe.graph import edges, kinds
from nbsafe.graph.caches import entries_of

_Entry = tuple[tuple[Any, ...], dict[str, Any], Any]
_KNOWN = "_nbsafe_known"


def reduce_cache(wrapper: Any) -> Reduction:
    options = wrapper.cache_parameters()
    left_out = "cache_parameters", "__annotate__", _KNOWN
    own = {name: value for name, value in vars(wrapper).items() if name not in left_out}
    made = wrapper.__wrapped__, options["maxsize"], options["typed"]
    return _make, made, (own, list(map(tuple, entries_of(wrapper)))), None, None, _fill


def _make(function: Callable[..., Any], maxsize: int | None, typed: bool) -> object:
    known: list[object] = []

    def call(*args: Any, **options: Any) -> Any:
        return known.pop() if known else function(*args, **options)

    wrapper = functools.lru_cache(maxsize, typed)(call)
    vars(wrapper)[_KNOWN] = known
    return wrapper


def _fill(wrapper: Any, state: tuple[dict[str, Any], list[_Entry]]) -> None:
    known, (attributes, entries) = vars(wrapper).pop(_KNOWN), state
    vars(wrapper).update(attributes)

    def enter(chosen: list[_Entry]) -> None:
        for args, options, result in chosen:
            known[:] = [result]
            wrapper(*args, **options)
        known.clear()

    enter([entry for entry in entries if all(map(_is_whole, (*entry[0], *entry[1].values())))])
    # Any other argument, such as `self`, may not be whole yet, and then cannot be hashed.
    receiver.current.afterwards.append(functools.partial(enter, entries))


def _is_whole(argument: object) -> bool:
    return edges.is_flat(argument) or kinds.is_a_value(argument) or type(argument).__hash__ is object.__hash__
