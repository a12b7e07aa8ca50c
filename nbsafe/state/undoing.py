"""In a warm worker: put back what a job did to the libraries that stay imported.

Everything is put back, since a global that is filled on first use may hold the training table when the next job
wants the validation table. These changes stay:

- a library's threads, locks and event loops, which hold no data, and which it would make anew for every job;
- a flag such as `_started` that is set together with one of those;
- bookkeeping, the data of modules that describe the process, and the private state of torch, numpy and the standard
  library, which has twins in C.
"""

from __future__ import annotations

from nbsafe.base import origins
from nbsafe.base.introspect import is_function
from nbsafe.graph import edges
from nbsafe.state import library_code, places, scope
from nbsafe.state.holders import WHOLE, Change
from nbsafe.state.snapshot import Snapshot
from nbsafe.state.witness import witness

_ITEMS_LOOKED_AT = 64


def undo_job() -> list[object]:
    """Put the libraries back, and return the threads, pools and loops that have newly stayed."""
    resources: list[object] = []
    with witness.lock:
        witness.note_new_modules()
        for snapshot in witness.snapshots.values():
            for cache in snapshot.caches:
                cache.cache_clear()
            if changes := snapshot.changes():
                resources += _undo(snapshot, changes)
    return resources


def _undo(snapshot: Snapshot, changes: list[Change]) -> list[object]:
    resources = [change for change in changes if _is_a_resource(change)]
    names = {change.name for change in resources}
    flags = [c for c in changes if names and library_code.is_flag(c) and names & library_code.names_set_with(c)]
    staying = dict.fromkeys([*resources, *flags, *filter(_stays, changes)])
    snapshot.accept(list(staying), watch_inside=False)
    for change in (change for change in changes if change not in staying):
        if change.key is WHOLE:
            places.refill(change.holder.obj, change.old)
        else:
            places.write(change.holder.obj, change.key, change.old)
        places.forget_dispatch(change.holder.place)
    return [item for change in resources for item in change.added]


def _is_a_resource(change: Change) -> bool:
    # For one entry, what was added is its value and then its key.
    added = change.added[:1] if change.key is not WHOLE else change.added
    return bool(added) and all(map(scope.is_resource, added))


def _stays(change: Change) -> bool:
    """Whether a change is of the last kind that stays. It never does if it holds the user's code."""
    # A patch that nbsafe made for one job, as that job imported the module, is in the snapshot and must not return.
    if is_function(change.old) and scope.is_the_kernels(change.old):
        return True
    is_private = any(type(step) is str and step.startswith("_") for step in change.place.steps)
    is_private_cache = is_private and scope.is_foundation(change.place.package)
    if not change.is_bookkeeping and not is_private_cache and scope.holds_data(change.place.module):
        return False
    return not any(edges.holds(item, origins.is_users_code, 2) for item in change.added[:_ITEMS_LOOKED_AT])
