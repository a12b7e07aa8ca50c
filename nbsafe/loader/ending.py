"""Wait for the workers of one iterator to end: first at their own pace, then interrupted, and never for long."""

from __future__ import annotations

import time

from nbsafe.loader.queues import Results
from nbsafe.loader.worker_handle import WorkerHandle
from nbsafe.workers import pokes

SECONDS_BETWEEN_READS = 0.002
# How long all the workers together get to finish the batch in hand, and then to clean up after an interrupt.
GRACE_SECONDS, _SHORT_GRACE_SECONDS = 5.0, 2.0


class Ending:
    """The end of one set of workers. They share one deadline, which runs from the first wait for any of them."""

    def __init__(self, members: list[WorkerHandle], *, has_init_fn: bool) -> None:
        self._members, self._has_init_fn = members, has_init_fn
        self._deadline: float | None = None
        self.has_begun = self._is_hurried = self._have_unwound = False

    def hurry(self) -> None:
        self._is_hurried = True

    @property
    def is_overdue(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def wait_for(self, member: WorkerHandle, results: Results) -> None:
        """Wait for a worker to end, and meanwhile take the batches that hold it up."""
        self._deadline = self._deadline or time.monotonic() + GRACE_SECONDS
        while member.poll() is None:
            is_late = self._is_hurried or self.is_overdue
            # A worker that has no batch to load still owes its worker_init_fn, for as long as torch would wait.
            if is_late or not self._has_init_fn:
                withdrawn = [each for each in self._members if each.withdraw()]
                if withdrawn:
                    continue
            if is_late and not self._have_unwound:
                self._unwind_all()
            if self.is_overdue:
                return
            if not results.discard_pending():
                member.popen.wait(SECONDS_BETWEEN_READS)

    def _unwind_all(self) -> None:
        """Interrupt the user's code in the workers, which is killed only if it has not ended after a short grace."""
        self._have_unwound, self._deadline = True, time.monotonic() + _SHORT_GRACE_SECONDS
        for member in self._members:
            if member.poll() is None and (pid := member.pid):
                pokes.interrupt(pid)
