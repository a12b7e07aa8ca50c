"""In a pool's worker: tell what its initializer did, so that the globals which come with tasks do not undo it.

A task brings the notebook's present globals. If the notebook has changed one that the initializer had set or filled,
the worker would lose that work in silence, where a forked one keeps it. Each kind of pool calls its initializer in
its own way. So this compares the globals as they arrived with the globals as the first task finds them.
"""

from __future__ import annotations

from nbsafe.base import introspect, origins, receiver
from nbsafe.base.origins import notebook
from nbsafe.graph import fingerprint
from nbsafe.transport.reach import reach_of


def note_arrival() -> None:
    receiver.current.on_arrival = _marks()


def note_first_task() -> None:
    here = receiver.current
    if here.on_arrival is not None:
        here.initialized = {place for place, marks in _marks().items() if marks - here.on_arrival.get(place, set())}
        here.on_arrival = None


def _marks() -> dict[object, set[object]]:
    """Return marks for each global, by its name, and for each member of a cell's class, by its id and name."""
    places: dict[object, object] = {}
    for name, value in list(notebook.namespace.items()):
        if not name.startswith("__"):
            places[name] = value
        if introspect.is_a(value, type) and origins.is_notebook_code(value):
            places |= {(id(value), key): member for key, member in introspect.members(value).items()}
    return {place: _marks_of(value) for place, value in places.items()}


def _marks_of(value: object) -> set[object]:
    """Return checksums of a value's parts.

    An edit of the value adds to these. A library that fills a cache as the value is read may only take some away.
    """
    if introspect.is_definition(value):
        return {id(value)}
    return {fingerprint.summary(value), *fingerprint.by_path(reach_of({"": value}, follow_code=False)).items()}
