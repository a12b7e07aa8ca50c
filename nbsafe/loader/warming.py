"""Start the workers for a loader's first epoch, from the moment that the loader exists."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from nbsafe import interrupts
from nbsafe.checks.subject import Subject, start_method, workers_of
from nbsafe.settings import settings
from nbsafe.state import own_modules
from nbsafe.transport import packing
from nbsafe.workers.pool import pool


def prepare_for(loader: Any) -> None:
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
        pool.warm_up(workers_of(loader))
