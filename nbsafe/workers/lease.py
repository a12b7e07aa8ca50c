"""A job on a warm worker, which to multiprocessing looks like a process of its own."""

from __future__ import annotations

import contextlib
import multiprocessing
import sys
import threading
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any

from nbsafe.transport.segments import Segment
from nbsafe.workers import channel
from nbsafe.workers.journal import Event
from nbsafe.workers.pool import pool


class Lease:
    """Plays multiprocessing's `Popen`: the job's end counts as the process's."""

    method = "spawn"
    DupFd = channel.Passed

    def __init__(self, process: Any) -> None:
        """Prepare a lease, which takes no worker until `begin`."""
        self.returncode: int | None = None
        self.pid: int | None = None
        self.sentinel: Any = None
        # Why its worker was retired, if it was.
        self.retirement = ""
        config = {key: value for key, value in process._config.items() if key not in ("authkey", "tempdir")}
        self._identity = process.name, process._identity, config, multiprocessing.current_process().name
        self._descriptors: list[int] = []
        self._last_events: list[Event] = []
        self._lock = threading.RLock()

    def begin(self, make_job: Callable[[], object], segments: list[Segment], when_sent: Callable[[], object]) -> None:
        """Take a worker, and give it its job.

        `make_job` runs while handles can be passed to the worker. What it returns must load as a callable.
        A worker that is still importing gets its job later. Those handles must stay open until `when_sent` is called.
        """
        self._worker = pool.lend()
        self._segments = segments
        for segment in segments:
            segment.hold()
        self.pid = self._worker.pid
        if sys.platform == "win32":
            self.sentinel = int(vars(self._worker.popen)["_handle"])
        else:
            self.sentinel = self._worker.line.fileno()
        try:
            context.set_spawning_popen(self)  # type: ignore[arg-type]
            try:
                job = bytes(reduction.ForkingPickler.dumps((self._identity, make_job())))
            finally:
                context.set_spawning_popen(None)
            self._worker.start_job(job, self._descriptors, when_sent)
        except BaseException:
            when_sent()
            self._finish(1, "it could not be given the dataset")
            raise

    def duplicate_for_child(self, descriptor: int) -> int:
        if sys.platform == "win32":
            return reduction.duplicate(descriptor, self.sentinel)
        self._descriptors.append(descriptor)
        return len(self._descriptors) - 1

    def events(self) -> list[Event]:
        with self._lock:
            if self.returncode is None and self.pid:
                return self._worker.journal.read()
            events, self._last_events = self._last_events, []
            return events

    def poll(self, flag: object = None) -> int | None:
        with self._lock:
            if self.returncode is None and self.pid:
                try:
                    if ending := self._worker.read_replies():
                        self._finish(*ending)
                    elif self._worker.popen.poll() is not None:
                        raise EOFError
                except EOFError:
                    # Its end of the line closes a moment before its exit code can be had.
                    with contextlib.suppress(Exception):
                        self._worker.popen.wait(2)
                    self._finish(self._worker.popen.returncode, "it died during an epoch")
            return self.returncode

    def wait(self, timeout: float) -> None:
        """Wait for the job's end or some other news of its worker, but no longer than this."""
        if self.returncode is None and self.pid:
            self._worker.line.wait(timeout)

    def importing(self) -> list[str]:
        return self._worker.importing() if self.returncode is None and self.pid else []

    def withdraw(self) -> bool:
        """End the job if its worker is still importing, and so keep that worker."""
        with self._lock:
            if self.returncode is None and self.pid and self._worker.withdraw_job():
                self._finish(0, "")
                return True
        return False

    def terminate(self) -> None:
        with self._lock:
            if self.pid is None:
                self.returncode = 0
            elif self.poll() is None and not self.withdraw():
                self._finish(-15, "it did not stop when asked")

    kill = terminate

    def _finish(self, exit_code: int | None, reason_to_retire: str) -> None:
        worker = self._worker
        self.retirement = reason_to_retire
        if reason_to_retire:
            worker.end(with_its_programs=True)
        self._last_events = worker.journal.read(to_the_end=True)
        self.returncode = 1 if exit_code is None else exit_code
        for segment in self._segments:
            segment.release()
        pool.take_back(worker, reason_to_retire)
