"""Start the workers for a loader's first epoch, from the moment that the loader exists."""

from __future__ import annotations

import contextlib
import importlib
import weakref
from typing import Any

from nbsafe.base import interrupts
from nbsafe.base.settings import settings
from nbsafe.checks.subject import Subject, start_method, workers_of
from nbsafe.state import own_modules
from nbsafe.transport import packing
from nbsafe.workers import memory
from nbsafe.workers.pool import pool

# The loaders with warm workers that exist, by id, and the ids of those that `prepare_for_pairs` has not seen.
_loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_new: set[int] = set()


def prepare_for(loader: Any, most: int = 0) -> None:
    """Start a loader's workers and have them import its libraries, if it will use warm ones.

    A loader may never be run. So unless `most` says otherwise, no more are started than there are cores.
    """
    is_wanted = settings.repair and settings.reuse_workers and pool.is_open
    if not is_wanted or not workers_of(loader) or start_method(loader) not in ("spawn", "forkserver"):
        return
    reach = Subject.of(loader).reach
    # What the first epoch would otherwise do before its first batch: imports, and reading the notebook's cells.
    for name in ("multiprocessing.queues", "multiprocessing.synchronize", "multiprocessing.resource_tracker", "hmac"):
        importlib.import_module(name)
    own_modules.files()
    pool.need_modules(own_modules.with_their_imports(packing.modules_in(reach)))
    _loaders[id(loader)] = loader
    _new.add(id(loader))
    _warm_up(most or _wanted_ahead(loader))


def _wanted_ahead(loader: Any) -> int:
    return min(workers_of(loader), memory.usable_cores())


def prepare_for_pairs() -> None:
    """Have workers ready for two loaders at once, where a new one takes seconds to start.

    A validation loader often runs inside a training epoch, whose workers are then busy. This waits for the end of the
    cell or the start of an epoch, since a loader that is being built may be about to replace an older one.
    """
    has_news = any(key in _loaders for key in _new)
    _new.clear()
    if not has_news or pool.templates.are_in_use:
        return
    by_dataset = {id(loader.dataset): _wanted_ahead(loader) for loader in _loaders.values()}
    if len(by_dataset) > 1:
        _warm_up(sum(sorted(by_dataset.values())[-2:]) - len(pool.lent))


def _warm_up(count: int) -> None:
    # If processes cannot be started now, the epoch tries again, and can report.
    with contextlib.suppress(OSError), interrupts.deferred():
        pool.warm_up(count)
