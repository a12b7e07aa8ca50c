"""In a worker: put batches on the queue that goes to the kernel.

A queue pickles in its feeder thread, which on a failure prints and drops the batch, and torch then waits for
it for ever. Here a batch is pickled before it is queued, so that an error can go in its place.
"""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

from nbsafe.base.findings import NbSafeError
from nbsafe.base.reductions import Call
from nbsafe.loader.worker import current_samples
from nbsafe.loader.worker.batch_sending import dumps
from nbsafe.loader.worker.failures import WorkerFailure
from nbsafe.workers.child.output import Output

_SMALL_MESSAGE = 2048


class Returns:
    """Takes the place of the result queue in torch's loop."""

    def __init__(
        self, results: Any, done: Any, output: Output, before_sending: Callable[[], None], *, is_forked: bool
    ) -> None:
        self._before_sending = before_sending
        self._results, self._done, self._output, self._is_forked = results, done, output, is_forked
        results._ignore_epipe = True
        results._reader.close()

    def put(self, message: tuple[Any, Any]) -> None:
        # What was printed for a batch is there to be shown by the time that the batch arrives.
        self._before_sending()
        self._output.flush()
        if self._done.is_set():
            return
        try:
            pickled = dumps(message, is_forked=self._is_forked)
        except NbSafeError as error:
            failure = WorkerFailure.plain(
                f"{error}\nThe batch held {current_samples.in_hand()}." if current_samples.in_hand() else error
            )
            if type(message[0]) is not int:
                self._output.event("failure", pickle.dumps(failure))
                return
            pickled = pickle.dumps((message[0], failure))
        results = self._results
        if sys.platform == "win32" or len(pickled) > _SMALL_MESSAGE or results._thread is not None:
            results.put(Call(pickle.loads, pickled))
            return
        # A pipe has room for several, so it needs no feeder thread. At worst this worker waits for the kernel to read.
        results._sem.acquire()
        with contextlib.suppress(BrokenPipeError), results._wlock:
            results._writer.send_bytes(pickled)

    def cancel_join_thread(self) -> None:
        self._results.cancel_join_thread()

    def close(self) -> None:
        self._results.close()

    def finish(self, seconds: float) -> bool:
        """Whether the feeder thread has ended."""
        self._results.close()
        if (feeder := self._results._thread) is not None:
            feeder.join(seconds)
            if feeder.is_alive():
                return False
        self._results._writer.close()
        return True
