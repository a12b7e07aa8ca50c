"""A job on a warm worker, which to multiprocessing looks like a process of its own."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import connection, context, reduction
from typing import Any

from nbsafe.workers import channel
from nbsafe.workers.journal import Event
from nbsafe.workers.pool import pool

_WAIT_SLICE = 0.2


class Lease:
    """Has the interface of multiprocessing's `Popen`. The job's end counts as the process's."""

    method = "spawn"
    DupFd = channel.Passed

    def __init__(self, process: Any, make_job: Callable[[], object], on_end: Callable[[], None]) -> None:
        """`make_job` runs while handles can be passed to the worker. What it returns must load as a callable."""
        self.returncode: int | None = None
        # While the kernel waits for the job to end: a connection to wait on too, and what to do with its data.
        self.side_line: tuple[Any, Callable[[], bool]] | None = None
        self._on_end = on_end
        self._descriptors: list[int] = []
        self._last_events: list[Event] = []
        self._lock = threading.RLock()
        self._worker = pool.lend()
        self.pid = self._worker.pid
        self.sentinel = int(self._worker.popen._handle) if sys.platform == "win32" else self._worker.line.fileno()
        try:
            context.set_spawning_popen(self)  # type: ignore[arg-type]
            try:
                config = {key: value for key, value in process._config.items() if key not in ("authkey", "tempdir")}
                identity = process.name, process._identity, config, multiprocessing.current_process().name
                job = bytes(reduction.ForkingPickler.dumps((identity, make_job())))
            finally:
                context.set_spawning_popen(None)
            # If the worker has died, polling finds that out, along with what it said.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                self._worker.start_job(job, self._descriptors)
        except BaseException:
            self._finish(1, "its job could not be handed over")
            raise

    def duplicate_for_child(self, descriptor: int) -> int:
        if sys.platform == "win32":
            return reduction.duplicate(descriptor, self.sentinel)
        self._descriptors.append(descriptor)
        return len(self._descriptors) - 1

    def events(self) -> list[Event]:
        with self._lock:
            if self.returncode is None:
                return self._worker.journal.read()
            events, self._last_events = self._last_events, []
            return events

    def poll(self, flag: object = None) -> int | None:
        with self._lock:
            if self.returncode is None:
                try:
                    if ending := self._worker.read_replies():
                        self._finish(*ending)
                    elif self._worker.popen.poll() is not None:
                        raise EOFError
                except (EOFError, OSError):
                    # Its end of the line closes a moment before its exit code can be had.
                    with contextlib.suppress(Exception):
                        self._worker.popen.wait(2)
                    self._finish(self._worker.popen.returncode, "it died during a job")
            return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while self.poll() is None:
            left = _WAIT_SLICE if deadline is None else min(_WAIT_SLICE, deadline - time.monotonic())
            if left <= 0:
                return None
            if self.side_line and not self.side_line[1]():
                self.side_line = None
            with contextlib.suppress(OSError, ValueError):
                connection.wait([self._worker.line, *(self.side_line[:1] if self.side_line else ())], left)
        if self.side_line:
            self.side_line[1]()
            self.side_line = None
        return self.returncode

    def terminate(self) -> None:
        with self._lock:
            if self.poll() is None:
                self._finish(-15, "its job did not stop when asked")

    kill = terminate

    def close(self) -> None:
        self.terminate()

    def _finish(self, exit_code: int | None, reason_to_retire: str) -> None:
        worker = self._worker
        if reason_to_retire:
            worker.end()
        self._last_events = worker.journal.read(to_the_end=True)
        self.returncode = 1 if exit_code is None else exit_code
        self._on_end()
        pool.take_back(worker, reason_to_retire)
