"""In the kernel: spawned processes that are no loader's workers, such as a pool's or torch.distributed's ranks."""

from __future__ import annotations

import functools
import importlib
import sys
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing import connection
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.findings import NbSafeError
from nbsafe.base.introspect import is_tensor
from nbsafe.base.origins import notebook
from nbsafe.base.reductions import Call
from nbsafe.base.settings import settings
from nbsafe.checks import examination
from nbsafe.checks.refusals import refused
from nbsafe.graph import memory
from nbsafe.processes.child import pool_worker
from nbsafe.processes.child.boot import Boot
from nbsafe.sidecar import other_picklers
from nbsafe.transport import definitions, messages, segments, shared_values
from nbsafe.transport.packing import Blocked
from nbsafe.transport.payload import Payload
from nbsafe.transport.reach import reach_of
from nbsafe.workers.journal import Journal
from nbsafe.workers.pool import pool
from nbsafe.workers.relay import Relay

_ROUND_SECONDS = 0.05
_watched: list[_Child] = []


def start(
    package: Any,
    process: Any,
    stock_start: Callable[[Any], None],
    *,
    is_a_pools: bool,
) -> None:
    launch = process._Popen

    def launch_with_payload(_: object) -> Any:
        del process._Popen
        shared = {}
        if package.__name__ == "multiprocessing":
            _share_tensors_as_stock_does(process)
            shared = shared_values.for_a_pools_worker() if is_a_pools else {}
        assignments = [Call(definitions.set_global, name, value, None) for name, value in shared.items()]
        try:
            payload = Payload(
                {"process": process, "globals": assignments + list(other_picklers.sent_by_dill)}, for_tasks=True
            )
        except Blocked as blocked:
            raise _error(f"{process.name} cannot start", blocked) from None
        return _Child(package, process, payload).launch(launch)

    process._Popen = launch_with_payload
    try:
        stock_start(process)
    finally:
        vars(process).pop("_Popen", None)


def _share_tensors_as_stock_does(process: Any) -> None:
    """Put the tensors that a process is given into shared memory, if it would start without nbsafe too.

    That is so if it is given none of the notebook's code. Its caller may then read results from those tensors.
    """

    def given(*, exhaustive: bool) -> list[Any]:
        reach = reach_of({"process": process}, exhaustive=exhaustive, follow_code=False)
        return [node.obj for node in reach.nodes if not node.is_guarded]

    # The first look samples long containers, which keeps a start with a million records quick.
    if not any(map(is_tensor, given(exhaustive=False))):
        return
    objects = given(exhaustive=True)
    if not any(origins.is_notebook_code(obj) or origins.is_notebook_code(type(obj)) for obj in objects):
        for tensor in filter(memory.is_dense, filter(is_tensor, objects)):
            tensor.untyped_storage().share_memory_()


def reduce_for_them(definition: object, *, or_by_name: bool) -> Any:
    """Reduce a definition for a child. With `or_by_name`, one that cannot cross goes by name, as for a fork."""
    try:
        return messages.reduce_for_child(definition)
    except Blocked as blocked:
        if or_by_name:
            return NotImplemented
        raise _error(f"{introspect.short_name(definition)} cannot be sent to another process", blocked) from None


def show_output() -> None:
    for child in list(_watched):
        child.show_output()


def _error(headline: str, blocked: Blocked) -> NbSafeError:
    report = examination.report_of("", (refused(*cause) for cause in blocked.causes))
    return NbSafeError(f"{headline}:{report.body}", report)


class _Child:
    """Goes to multiprocessing in place of the process object, and then relays what the child prints."""

    def __init__(self, package: Any, process: Any, payload: Payload) -> None:
        self._name = self.name = process.name
        self._reduction = importlib.import_module(f"{package.__name__}.reduction")
        self._payload, self._segments = payload, payload.segments
        # The child reads them after the payload is gone. Were they free by then, the next child's would overwrite them.
        for segment in self._segments:
            segment.hold()
        is_pools = getattr(getattr(process, "_target", None), "func", None) is pool_worker.run
        self._pool_queues = list(map(payload.position_of, process._args[:2])) if is_pools else []
        self._relay, self._lock = Relay(None), threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        journal: object
        if sys.platform == "win32":
            import _winapi
            import msvcrt

            handle = msvcrt.get_osfhandle(self._journal.descriptor)
            journal = self._reduction.DupHandle(handle, _winapi.FILE_GENERIC_WRITE)
        else:
            journal = self._reduction.DupFd(self._journal.descriptor)
        parcel: Call = self._payload.for_child(self._reduction)
        return Boot, (parcel, journal, vars(settings), self._pool_queues, notebook.is_kernel)

    def launch(self, launch: Callable[[Any], Any]) -> Any:
        try:
            self._journal = Journal()
            popen = launch(self)
        except BaseException:
            self._let_go()
            raise
        # A result may bring these home after their cell has been run again.
        self._definitions = self._payload.definitions
        self._payload.release()
        del self._payload
        popen.wait = functools.partial(_wait_and_show, weakref.WeakMethod(popen.wait))
        _watched.append(self)
        threading.Thread(target=self._watch, args=(popen,), name="nbsafe-output", daemon=True).start()
        return popen

    def show_output(self, *, to_the_end: bool = False) -> None:
        with self._lock:
            self._relay.show(0, self._journal.read(to_the_end=to_the_end))
            for line in self._relay.last_words.pop(0, ()):
                print(line, file=sys.stderr)

    def _watch(self, popen: Any) -> None:
        try:
            while popen.returncode is None and not connection.wait([popen.sentinel], 0):
                self.show_output()
                time.sleep(_ROUND_SECONDS)
        except (OSError, ValueError):  # its owner has closed it, so it has ended
            pass
        finally:
            self.show_output(to_the_end=True)
            _watched.remove(self)
            self._let_go()

    def _let_go(self) -> None:
        if hasattr(self, "_journal"):
            self._journal.close()
        for segment in self._segments:
            segment.release()
        if not pool.idle:
            segments.drop_spares()


def _wait_and_show(wait: Any, timeout: float | None = None) -> Any:
    """Wait for a child, and show its output meanwhile.

    `wait` is weak, since a cycle through the Popen would delay closing its pipes.
    """
    code = wait()(timeout)
    show_output()
    return code
