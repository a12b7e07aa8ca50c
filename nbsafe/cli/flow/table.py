"""The table of what each name may hold, and the kinds of value in it.

Scopes, objects, classes, dicts and lists all own rows, so a variable, an attribute and an item are stored alike.
A row holds every value that is possible there, each a constant or a `Thing`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice, product
from typing import Any

Held = list[Any]
# Rows by name. Also a call's arguments, by position or keyword.
Rows = dict[Any, Held]
_MOST_VALUES = 40
_LONGEST_CONSTANT = 1000


@dataclass(eq=False, repr=False)
class Thing:
    """An object or a scope."""

    # Where it comes from, as in "torch.utils.data.Subset()". The notebook's classes have that of their library base.
    origin: str = "?"
    rows: Rows = field(default_factory=dict)
    # Where a name is looked up next: a class and its bases, or the enclosing scopes.
    ancestors: Any = ()
    # For a library's method, and for `super()`: the object that it belongs to.
    receiver: Any = None
    # The syntax that defined, opened or built it.
    node: Any = None
    # The first variable that it was assigned to.
    label: str = ""
    # For a handle that is open for writing: how to open it for reading.
    how_to_read: str = ""
    # For a definition: whether it was made inside a function.
    is_local: bool = False

    def get(self, name: object) -> Held:
        """Look a name up here, then in the ancestors. The list is empty if none has it."""
        for owner in (self, *self.ancestors):
            if owner.rows.get(name):
                return owner.rows[name]
        return []


class Unknown(Thing):
    """A value of which nothing but the origin is known. It may be false, or None."""


class Container(Thing):
    """A "dict", or a "list", which stands for tuples and sets too."""


class Definition(Thing):
    """A class, function or lambda of the notebook. A function's rows are its default arguments."""


class Handle(Thing):
    """Something open. Its origin is its kind, such as "h5py file"."""


def union(helds: Iterable[Held]) -> Held:
    return list(dict.fromkeys(chain(*helds)))[:_MOST_VALUES]


def only(kind: Any, held: Iterable[Any]) -> Held:
    return [value for value in held if isinstance(value, kind)]


def text_of(held: Held) -> str:
    return "".join(only(str, held)[:1])


def new_list(items: Held) -> Held:
    """Make a list that may have any of these items in any place."""
    return [Container("list", {Unknown(): [*items, Unknown()]})]


def rows_of(held: Held) -> Rows:
    """Give the rows that any of these values owns."""
    owners = only(Thing, held)
    return {name: union(each.rows.get(name, []) for each in owners) for owner in owners for name in owner.rows}


def items_of(container: Thing, keys: Held) -> Held:
    """Give what may be under these keys. A key that the text does not tell may be any."""
    is_any = only(Thing, keys)
    return union(held for key, held in container.rows.items() if is_any or key in keys or isinstance(key, Thing))


def elements(held: Iterable[Any]) -> Held:
    """Give what a loop over these values may get."""
    return union(
        list(each.rows) if each.origin == "dict" else union(each.rows.values()) for each in only(Container, held)
    )


def by_name(arguments: Rows, parameters: list[str]) -> Rows:
    """Give positional arguments their parameters' names. Those left over are counted from 0 again."""
    names = dict(enumerate(parameters))
    return {names.get(key, key - len(names)) if isinstance(key, int) else key: arguments[key] for key in arguments}


def joined(first: Rows, second: Rows) -> Rows:
    """Join two sets of arguments. The second's positions follow the first's."""
    count = len(only(int, first))
    return first | {key + count if isinstance(key, int) else key: second[key] for key in second}


def fold(function: Callable[..., Any], *operands: Held) -> Held:
    """Apply a harmless function to each combination of values. This decides worker counts and branches."""
    results = []
    for values in islice(product(*operands), _MOST_VALUES):
        plain = [tuple(elements([value])) if isinstance(value, Container) else value for value in values]
        result = Unknown()
        if not only(Unknown, [*values, *elements(values)]):
            with suppress(ArithmeticError, TypeError, ValueError):
                result = function(*plain)
        results.append(result if len(str(result)) < _LONGEST_CONSTANT else Unknown())
    return results


def truths(held: Held) -> list[bool]:
    """Give the answers that a test of these values may have: True, False or both."""
    answers = fold(bool, held)
    return [truth for truth in (True, False) if truth in answers or only(Unknown, answers)]


class Table:
    """Stores into rows, in such a way that the sides of a branch can be read from the same start."""

    def __init__(self) -> None:
        self._replaced: Rows = {}

    def put(self, owner: Thing, name: object, held: Held) -> None:
        self._replaced.setdefault((owner, name), owner.rows.get(name, []))
        owner.rows[name] = held

    def either(self, sides: Held, read: Callable[[Any], bool]) -> bool:
        """Read each side, and keep what any of them stored. Say whether any reaches its end."""
        outer, stores, ends = self._replaced, [], []
        for side in sides:
            self._replaced = {}
            ends.append(read(side))
            stores.append({(owner, name): owner.rows[name] for owner, name in self._replaced})
            for (owner, name), before in self._replaced.items():
                owner.rows[name] = before
        self._replaced = outer
        for owner, name in chain(*stores):
            self.put(owner, name, union(stored.get((owner, name), owner.rows[name]) for stored in stores))
        return any(ends)
