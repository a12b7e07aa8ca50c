"""Get ready for a loader's first epoch, in the background, from the moment that the loader exists."""

from __future__ import annotations

import contextlib
import importlib
import threading
import time
from typing import Any

from nbsafe import interrupts
from nbsafe.checks.subject import Subject, start_method, workers_of
from nbsafe.settings import settings
from nbsafe.state import own_modules
from nbsafe.transport import arrays, packing, tables
from nbsafe.workers import memory
from nbsafe.workers.pool import pool

_WORTH_PREPARING = 32 << 20
# A loader that is iterated sooner than this would only be slowed by a second thread doing the same work.
_PAUSE_SECONDS = 0.5
_SECONDS_TO_WARM_UP = 120
_BYTES_PER_ITEM = 200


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
    size = arrays.size_of(node.obj for node in reach.nodes if not node.is_guarded or not node.is_dormant)
    candidates = tables.in_reach(reach) + tables.columns_in(reach)
    cost = size + sum(map(len, candidates)) * _BYTES_PER_ITEM * len(pool.idle)
    if pool.idle and (size > _WORTH_PREPARING or candidates) and cost < memory.available() // 3:
        arguments = size, candidates, pool.lent_count
        threading.Thread(target=_prepare_data, args=arguments, name="nbsafe-warming", daemon=True).start()


def _prepare_data(size: int, candidates: list[Any], lent_before: int) -> None:
    # Whatever goes wrong here, the epoch meets it again and can report.
    with contextlib.suppress(Exception):
        if size > _WORTH_PREPARING:
            pool.prepare_segment(size)
        if not candidates:
            return
        time.sleep(_PAUSE_SECONDS)
        if pool.lent_count != lent_before or not pool.idle:
            return
        found = [table for _, table in tables.among(candidates, object())]
        if found:
            pool.prepare_segment(size + sum(len(table.content) for table in found))
        if pool.share_tables([table for table in found if table.is_worth_sharing]):
            found = [table for table in found if not table.is_worth_sharing]
        if found:
            with contextlib.closing(tables.Advance(found)) as advance:
                pool.load_ahead(advance.for_child)
                # On Windows the memory exists only as long as some process has it open.
                deadline = time.monotonic() + _SECONDS_TO_WARM_UP
                while pool.is_warming_up() and time.monotonic() < deadline:
                    time.sleep(0.1)
