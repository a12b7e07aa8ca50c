"""Start warm workers before any loader exists, since loading nbsafe says that they will be wanted.

They import torch while the kernel does, and a dataset's libraries while the user writes the next cell. All of this
is a guess that costs only time and memory if it is wrong: unused workers expire like any others.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable

from nbsafe.base import compat, interrupts, introspect, libraries, reporting
from nbsafe.base.origins import notebook
from nbsafe.base.patching import Patches
from nbsafe.base.settings import settings

_USUAL_WORKERS = 4


class HeadStart:
    """Starts workers as torch is imported, and has them import what new datasets will need."""

    def __init__(self, patches: Patches) -> None:
        self._has_begun = False
        self._classes_seen: set[int] = set()
        patches.on_undo(_stop)
        for name in libraries.IMPORTED_AHEAD:
            patches.before_import(name, functools.partial(self._start, [name]))

    def after_cell(self, names: Iterable[str]) -> None:
        """Look for new datasets among the names in a cell, which may also have chosen the start method."""
        base = getattr(sys.modules.get("torch.utils.data"), "Dataset", None)
        # With a torch that nbsafe does not know, the pool never opens.
        pool = getattr(sys.modules.get("nbsafe.workers.pool"), "pool", None)
        if base is None or pool is None or not pool.is_open or not _are_wanted():
            return
        values = {name: notebook.namespace.get(name) for name in names}
        new = {n: v for n, v in values.items() if introspect.is_a(v, base) and id(type(v)) not in self._classes_seen}
        self._classes_seen.update(id(type(dataset)) for dataset in new.values())
        with reporting.own_faults_skipped("getting workers ready"):
            from nbsafe.state import own_modules
            from nbsafe.transport import packing, reach

            if new or not self._has_begun:
                self._start(own_modules.with_their_imports(packing.modules_in(reach.reach_of(new))))
            elif not pool.lent:
                with contextlib.suppress(OSError), interrupts.deferred():
                    pool.replace_outdated()

    def _start(self, modules: Iterable[str]) -> None:
        if not _are_wanted():
            return
        # If processes cannot be started now, the epoch tries again, and can report.
        with reporting.own_faults_skipped("getting workers ready"), contextlib.suppress(OSError), interrupts.deferred():
            from nbsafe.workers import memory
            from nbsafe.workers.pool import pool

            pool.need_modules(modules)
            # A fork costs next to nothing once the template is there. A new interpreter needs a core of its own.
            spare_cores = min(_USUAL_WORKERS, max(1, memory.usable_cores() - 1))
            count = 1 if pool.templates.are_in_use else spare_cores
            pool.warm_up(0 if self._has_begun else count)
            self._has_begun = True


def _are_wanted() -> bool:
    return settings.repair and settings.reuse_workers and compat.default_start_method() != "fork"


def _stop() -> None:
    if (module := sys.modules.get("nbsafe.workers.pool")) is not None:
        module.pool.close()
