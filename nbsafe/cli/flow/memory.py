"""Stores that can be taken back, so that both sides of an undecided `if` start from the same state."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from nbsafe.cli.flow.values import Slots, Value, either

# By the id of the slots and the key. None stands for an empty slot.
_Changes = dict[tuple[int, Hashable], tuple[Slots, Value | None]]


class Memory:
    def __init__(self) -> None:
        self._journals: list[_Changes] = []

    def store(self, slots: Slots, key: Hashable, value: Value | None) -> None:
        if self._journals:
            self._journals[-1].setdefault((id(slots), key), (slots, slots.get(key)))
        _put(slots, key, value)

    def branch(self, branches: Sequence[Callable[[], bool]], local_names: Slots) -> bool:
        """Follow each branch, and leave in each slot whatever any of them left there.

        A branch answers whether the code after it is reached; so does this, for all of them together.
        """
        outcomes = [self._try(branch) for branch in branches]
        touched = {where: slots for _, changes in outcomes for where, (slots, _) in changes.items()}
        for where, slots in touched.items():
            left = [
                changes[where][1] if where in changes else slots.get(where[1])
                for goes_on, changes in outcomes
                if goes_on or slots is not local_names
            ]
            if left:
                present = [value for value in left if value is not None]
                self.store(slots, where[1], either(present) if present else None)
        return any(goes_on for goes_on, _ in outcomes)

    def _try(self, branch: Callable[[], bool]) -> tuple[bool, _Changes]:
        journal: _Changes = {}
        self._journals.append(journal)
        try:
            goes_on = branch()
            return goes_on, {where: (slots, slots.get(where[1])) for where, (slots, _) in journal.items()}
        finally:
            self._journals.pop()
            for (_, key), (slots, before) in journal.items():
                _put(slots, key, before)


def _put(slots: Slots, key: Hashable, value: Value | None) -> None:
    if value is None:
        slots.pop(key, None)
    else:
        slots[key] = value
