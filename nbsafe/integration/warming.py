"""Get ready for a loader's first epoch, in the background, from the moment that the loader exists."""

from __future__ import annotations

import contextlib
import importlib
import threading
from typing import Any

from nbsafe import interrupts
from nbsafe.checks.subject import Subject, start_method, workers_of
from nbsafe.findings import NbSafeError
from nbsafe.settings import settings
from nbsafe.transport import arrays, packing, segments
from nbsafe.transport.state import libraries, own_modules
from nbsafe.workers import memory
from nbsafe.workers.pool import pool

MODULES_OF_EVERY_JOB = ("torch", "nbsafe.integration.rehearsal")
_WORTH_PREPARING = 32 << 20


def prepare_for(loader: Any) -> None:
    is_wanted = settings.repair and settings.reuse_workers and pool.is_open
    if not is_wanted or not workers_of(loader) or start_method(loader) not in ("spawn", "forkserver"):
        return
    reach = Subject.of(loader).reach
    # What the first epoch would otherwise do before its first batch: imports, and reading the notebook's cells.
    for name in ("multiprocessing.queues", "multiprocessing.synchronize", "multiprocessing.resource_tracker", "hmac"):
        importlib.import_module(name)
    own_modules.files()
    libraries.watched([])
    pool.need_modules([*MODULES_OF_EVERY_JOB, *sorted(packing.modules_in(reach))])
    # If processes cannot be started now, the epoch tries again, and can report.
    with contextlib.suppress(OSError), interrupts.deferred():
        pool.warm_up(workers_of(loader))
    size = arrays.size_of(node.obj for node in reach.nodes if not node.is_guarded or not node.is_dormant)
    if pool.idle and _WORTH_PREPARING < size < memory.available() // 3:
        threading.Thread(target=_prepare_segment, args=(size,), name="nbsafe-segment", daemon=True).start()


def _prepare_segment(size: int) -> None:
    with contextlib.suppress(NbSafeError):
        segments.prepare(size)
