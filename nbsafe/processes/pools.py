"""Keep a `Pool` from waiting for ever for a task whose worker died, or whose result cannot be loaded.

A pool replaces a dead worker, but does not know which task it had. Failing every task that is pending would
break programs that rely on the others going on. So each worker keeps a note of its task in shared memory.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from nbsafe.base.findings import NbSafeError
from nbsafe.base.patching import Patches
from nbsafe.base.settings import settings
from nbsafe.processes.child import pool_worker
from nbsafe.workers import crashes

# For each worker: its note, and its pool's two queues.
_watched: weakref.WeakKeyDictionary[Any, tuple[Any, Any, Any]] = weakref.WeakKeyDictionary()


def install(patches: Patches, module: Any) -> None:
    pool, pickler = module.Pool, importlib.import_module(f"{module.__package__}.reduction").ForkingPickler
    make_process, join_exited, handle_results = pool.Process, pool._join_exited_workers, pool._handle_results

    def process(context: Any, *args: Any, **options: Any) -> Any:
        if not settings.repair or options.get("target") is not module.worker:
            return make_process(context, *args, **options)
        note = context.RawArray("q", 3)
        options["target"] = functools.partial(pool_worker.run, options["target"], note, pickler)
        _watched[made := make_process(context, *args, **options)] = note, *options["args"][:2]
        return made

    def join_exited_workers(workers: list[Any]) -> Any:
        before = list(workers)
        has_cleaned = join_exited(workers)
        for worker in before:
            if worker not in workers and worker in _watched:
                _answer_for(worker, *_watched.pop(worker))
        return has_cleaned

    def handle_loadable_results(results: Any, get: Callable[[], Any], cache: Any) -> Any:
        reader = getattr(results, "_reader", None)
        return handle_results(
            results, functools.partial(_receive, reader, pickler) if reader and settings.repair else get, cache
        )

    patches.set(pool, "Process", staticmethod(process))
    patches.set(pool, "_join_exited_workers", staticmethod(join_exited_workers))
    patches.set(pool, "_handle_results", staticmethod(handle_loadable_results))


def _answer_for(worker: Any, note: Any, tasks: Any, results: Any) -> None:
    state, job, number = note
    with contextlib.suppress(OSError, ValueError):
        if state == pool_worker.READING:
            tasks._rlock.release()  # Every other worker is waiting for it.
        elif state == pool_worker.WORKING:
            explanation = crashes.explain(
                f"A pool's worker died during a task: {worker.name}", worker.exitcode
            ).partition("\nFix:")[0]
            results.put((job, number, (False, NbSafeError(explanation))))


def _receive(reader: Any, pickler: Any) -> Any:
    message = reader.recv_bytes()
    try:
        return pickler.loads(message)
    except Exception:
        error = NbSafeError(f"What a pool's task returned or raised could not be loaded:\n{traceback.format_exc()}")
        return *pool_worker.task_in(message), (False, error)
