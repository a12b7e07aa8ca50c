"""Start the workers for a loader's first epoch, from the moment that the loader exists."""

from __future__ import annotations

import contextlib
import importlib
import weakref
from typing import Any

from nbsafe import interrupts
from nbsafe.checks.subject import Subject, start_method, workers_of
from nbsafe.settings import settings
from nbsafe.state import own_modules
from nbsafe.transport import packing
from nbsafe.workers.pool import pool

# The loaders with warm workers that exist, by id, the latest last.
_loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def prepare_for(loader: Any) -> None:
    """Start a loader's workers and have them import its libraries, if it will use warm ones."""
    is_wanted = settings.repair and settings.reuse_workers and pool.is_open
    if not is_wanted or not workers_of(loader) or start_method(loader) not in ("spawn", "forkserver"):
        return
    reach = Subject.of(loader).reach
    # What the first epoch would otherwise do before its first batch: imports, and reading the notebook's cells.
    for name in ("multiprocessing.queues", "multiprocessing.synchronize", "multiprocessing.resource_tracker", "hmac"):
        importlib.import_module(name)
    own_modules.files()
    pool.need_modules(own_modules.with_their_imports(packing.modules_in(reach)))
    # If processes cannot be started now, the epoch tries again, and can report.
    with contextlib.suppress(OSError), interrupts.deferred():
        pool.warm_up(_workers_wanted(loader))


def _workers_wanted(loader: Any) -> int:
    """Return how many workers should be waiting: this loader's, and where a start takes seconds, also another's.

    A validation loader often runs inside a training epoch, whose workers are then busy. A new loader for a dataset
    that has one most likely takes the old one's place.
    """
    others = [other for other in _loaders.values() if other.dataset is not loader.dataset]
    _loaders[id(loader)] = loader
    if pool.templates.are_in_use:
        return workers_of(loader)
    return workers_of(loader) + max(0, max(map(workers_of, others), default=0) - len(pool.lent))
