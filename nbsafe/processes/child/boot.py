"""In a spawned process that is no loader's worker: take on the notebook's state, and then run as usual."""

from __future__ import annotations

import os
import pkgutil
import sys
import threading
import traceback
from multiprocessing import connection
from typing import Any

from nbsafe.base import origins, receiver
from nbsafe.base.findings import NbSafeError
from nbsafe.base.patching import Patches
from nbsafe.base.settings import settings
from nbsafe.transport import initializers
from nbsafe.transport.payload import Parcel
from nbsafe.workers.child import lifeline
from nbsafe.workers.child.output import Output


class Boot:
    """What multiprocessing unpickles as the process object. It holds bytes, so that unpickling it cannot fail."""

    def __init__(
        self,
        parcel: Parcel,
        journal: Any,
        options: dict[str, Any],
        pool_queues: list[int],
        is_the_kernels: bool,
    ) -> None:
        self._is_the_kernels = is_the_kernels
        self._parcel, self._options, self._pool_queues = parcel, options, pool_queues
        self._journal = journal.detach()
        if sys.platform == "win32":
            import msvcrt

            self._journal = msvcrt.open_osfhandle(self._journal, os.O_WRONLY)

    def _bootstrap(self, parent_sentinel: int) -> int:
        # A grandchild may outlive its parent, as it does without nbsafe. When the kernel ends, that parent ends it.
        if self._is_the_kernels:
            threading.Thread(target=_leave_with, args=(parent_sentinel,), name="nbsafe-lifeline", daemon=True).start()
        vars(settings).update(self._options)
        patches = Patches()
        output = Output(self._journal, patches, whole_lines=False)
        # So that it can have workers and children of its own.
        pkgutil.resolve_name("nbsafe.loader.activation:install")(patches)
        try:
            process, _ = self._parcel.open()
        except Exception:
            message = f"A new process could not load the notebook's objects:\n{traceback.format_exc()}"
            self._fail(origins.with_cell_places(message))
            return 1
        output.note_handlers()
        initializers.note_arrival()
        try:
            return int(process._bootstrap(parent_sentinel))
        finally:
            output.flush()

    def _fail(self, message: str) -> None:
        if not self._pool_queues or not receiver.current.inherited:
            print(message, file=sys.stderr)
            return
        # A pool would replace this process for ever, and its caller would wait as long.
        tasks, results = map(receiver.inherited, self._pool_queues)
        while (task := tasks.get()) is not None:
            results.put((*task[:2], (False, NbSafeError(message))))


def _leave_with(parent_sentinel: int) -> None:
    connection.wait([parent_sentinel])
    lifeline.leave("")
