"""Everything that some starting points lead to."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def closure(start: Iterable[Item], following: Callable[[Item], Iterable[Item]]) -> set[Item]:
    """Return the items of `start`, those that `following` gives for any of them, and so on."""
    found = set(waiting := list(start))
    while waiting:
        new = set(following(waiting.pop())) - found
        found |= new
        waiting += new
    return found
