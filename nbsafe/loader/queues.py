"""Keep torch's queues and event from hanging the kernel when a worker dies at a bad moment."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import connection
from typing import Any

# No wait for a worker is longer than this, so that a death or an interrupt is seen soon.
SLICE_SECONDS = 0.1
_SECONDS_FOR_LOCK = 1.0


class DoneFlag:
    """In place of the workers' `Event`, whose lock stays held if a worker is killed while it looks."""

    def __init__(self, event: Any, readers: int) -> None:
        self._semaphore, self._readers = event._flag, readers

    def set(self) -> None:
        # On Windows and macOS a look takes one count for a moment, so each reader gets its own.
        for _ in range(self._readers + 2):
            self._semaphore.release()

    def is_set(self) -> bool:
        return not self._semaphore._semlock._is_zero()


class _LockWithDeadline:
    """In place of the lock of a queue's buffer, which is only ever needed for a moment.

    An interrupt in the middle of `put` can leave it held, and so can a feeder thread that the debugger has suspended.
    So whoever has waited for a second takes it over.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def acquire(self, blocking: bool = True) -> bool:
        return self._lock.acquire(timeout=_SECONDS_FOR_LOCK if blocking else 0) or blocking

    def release(self, *error: object) -> None:
        with contextlib.suppress(RuntimeError):  # It was taken over.
            self._lock.release()

    def locked(self) -> bool:
        return self._lock.locked()

    def _at_fork_reinit(self) -> None:
        self._lock = threading.Lock()

    def _is_owned(self) -> bool:
        return True

    __enter__, __exit__ = acquire, release


def prepare_for_sending(channel: Any) -> None:
    """Keep a queue from holding the kernel up, or printing an error when its worker dies. Call it before any `put`."""
    channel._ignore_epipe = True
    channel._notempty = threading.Condition(_LockWithDeadline())  # type: ignore[arg-type]


def release_reader(index_queue: Any) -> None:
    """Close the kernel's reading end, so that the feeder thread ends with the worker, even on a full pipe."""
    index_queue._reader.close()


class Results:
    """The kernel's side of the queue that all workers write to."""

    def __init__(self, results: Any, has_lost_a_worker: Callable[[], bool]) -> None:
        self._queue, self._has_lost_a_worker = results, has_lost_a_worker
        self.reader = results._reader
        # A message was cut short, so what follows it cannot be told apart.
        self.is_damaged = False
        prepare_for_sending(results)
        # torch closes it before its workers have ended, and they cannot end while their last batch is unread.
        results.close = lambda: None
        self._poller: Any = None
        if sys.platform != "win32":
            import select

            os.set_blocking(self.reader.fileno(), False)
            self._poller = select.poll()
            self._poller.register(self.reader.fileno(), select.POLLIN)
            self.reader._recv = functools.partial(type(self.reader)._recv, self.reader, read=self._read)

    def _read(self, descriptor: int, size: int) -> bytes:
        """Read from the pipe, and give up if a worker has died in the middle of a message.

        The kernel holds the pipe's other end too, so the rest of a dead worker's message would never come.
        """
        while not self.is_damaged:
            try:
                return os.read(descriptor, size)
            except BlockingIOError:
                self.is_damaged = not self._poller.poll(SLICE_SECONDS * 1000) and self._has_lost_a_worker()
        time.sleep(SLICE_SECONDS)
        raise queue.Empty

    def discard_pending(self) -> bool:
        """Throw away the batches that have come, and return whether there were any."""
        has_any = False
        # Shared memory that goes by name is only freed once its batch has been loaded.
        must_load = sys.modules["torch"].multiprocessing.get_sharing_strategy() == "file_system"
        with contextlib.suppress(OSError, EOFError, queue.Empty):
            while connection.wait([self.reader], 0):
                has_any = True
                if sys.platform != "win32" and (self.is_damaged or not must_load):
                    os.read(self.reader.fileno(), 1 << 20)
                    continue
                message = self.reader.recv_bytes()
                with contextlib.suppress(Exception):
                    pickle.loads(message)
        return has_any

    def abandon(self) -> None:
        """Give the queue up after a worker's death, and free its lock if that worker had it, so the others can end."""
        self.is_damaged, lock = True, self._queue._wlock
        deadline = time.monotonic() + _SECONDS_FOR_LOCK / 2
        # A live worker holds the lock only until its message has been read.
        while lock and not lock.acquire(timeout=0.005) and time.monotonic() < deadline:
            self.discard_pending()
        with contextlib.suppress(ValueError):
            if lock:
                lock.release()

    def close(self) -> None:
        self.discard_pending()
        del self._queue.close
        if self.is_damaged and self._queue._wlock and self._queue._thread:
            # All workers have ended. One may have died with the lock, for which the kernel's own feeder waits.
            with contextlib.suppress(ValueError):
                self._queue._wlock.release()
        vars(self.reader).pop("_recv", None)
        self._queue.cancel_join_thread()
        self._queue.close()
        if self._queue._thread is None:
            self.reader.close()
            self._queue._writer.close()
