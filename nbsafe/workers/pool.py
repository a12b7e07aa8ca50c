"""The kernel's warm workers: started ahead of need, lent for a job, and taken back or retired."""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from nbsafe.base import compat, interrupts, origins
from nbsafe.base.findings import NbSafeError
from nbsafe.base.introspect import package_of
from nbsafe.base.reporting import reporter
from nbsafe.base.settings import settings
from nbsafe.transport import segments, tables
from nbsafe.workers import folders, memory
from nbsafe.workers.process import Template, Worker
from nbsafe.workers.reloads import Reloads
from nbsafe.workers.templates import MODULES_OF_EVERY_JOB, Templates

_ROUND_SECONDS = 1.0
_SECONDS_TO_ANSWER = 3.0
_COSTLY_EPOCHS = 3


@dataclass(frozen=True)
class Retirement:
    """A worker that was ended, and why."""

    pid: int
    jobs_done: int
    reason: str


class Pool:
    """All warm workers. A thread, the keeper, ends those that are dead, stuck or no longer wanted."""

    def __init__(self) -> None:
        self.idle: list[Worker] = []
        self.lent: list[Worker] = []
        self.retired: collections.deque[Retirement] = collections.deque(maxlen=50)
        self.retired_count = 0
        self.is_open = False
        self.templates = Templates()
        self._costly_epochs = self._waiting_epochs = 0
        # What each worker had printed that died or got stuck as it started.
        self._failed_starts: list[str] = []
        # Library modules that jobs have needed, for a new worker to import while it waits.
        self._modules: dict[str, None] = dict.fromkeys(MODULES_OF_EVERY_JOB)
        self._reloads = Reloads()
        # Reentrant, since collecting an iterator can give a worker back in the middle of anything.
        self._lock = threading.RLock()
        self._keeper: threading.Thread | None = None
        self._wake = threading.Event()
        # Workers that were lent when a library was reloaded.
        self._doomed: list[Worker] = []

    def need_modules(self, modules: Iterable[str]) -> None:
        """Note the libraries among these modules, for workers to import while they wait."""
        for name in modules:
            is_library = (
                name in sys.modules
                and package_of(name) not in ("IPython", "ipykernel")
                and not origins.is_own_module(name)
                and name != "__main__"
            )
            if (is_library or name.startswith("nbsafe.")) and name not in origins.notebook.sidecar_modules:
                self._modules[str(name)] = None

    def warm_up(self, count: int) -> None:
        """See that this many workers are ready or soon will be, as far as half of the free memory allows."""
        with self._lock:
            self.retire_outdated()
            self._catch_up_with_the_template()
            for worker in self.idle:
                worker.idle_since = time.monotonic()
                worker.preload(self._modules)
            for _ in range(min(count - len(self.idle), self._room()) if count > len(self.idle) else 0):
                self.idle.append(self._launch())

    def _room(self) -> int:
        ready = [worker.pid for worker in self.idle if not worker.is_warming_up]
        return memory.room_for_workers(ready, [worker.pid for worker in self.idle if worker.is_warming_up])

    def start_missing(self, count: int, on_wait: Callable[[list[str]], None]) -> None:
        """Launch at once all the workers that a starting epoch lacks, and wait until they exist.

        Meanwhile `on_wait` is called now and then, with the modules that they have still to import.
        """
        with contextlib.ExitStack() as waiting:
            with self._lock, interrupts.deferred():
                self._waiting_epochs += 1
                self._failed_starts.clear()
                waiting.callback(self._end_wait)
            with self._lock:
                self.retire_outdated()
                self._retire_silent()
                self._catch_up_with_the_template()
            self._wait_for_workers(count, on_wait)

    def _end_wait(self) -> None:
        with self._lock:
            self._waiting_epochs -= 1

    def _wait_for_workers(self, count: int, on_wait: Callable[[list[str]], None]) -> None:
        """Wait until so many workers have answered once. Each that dies or gets stuck before that is replaced, once."""
        while True:
            with self._lock, interrupts.deferred():
                self._retire_dead()
                if len(self._failed_starts) > count:
                    raise NbSafeError(
                        f"New workers do not get as far as running nbsafe's code.{self._failed_starts[-1]}\n"
                        "Fix: look for a debugger, a virus scanner or a sitecustomize.py that stops Python processes."
                    )
                while len(self.idle) < count:
                    self.idle.append(self._launch())
                starting = [worker for worker in self.idle if not worker.has_started]
                if len(self.idle) - len(starting) >= count:
                    return
                self._retire_stuck(starting)
            on_wait(starting[0].importing())
            starting[0].line.wait(_ROUND_SECONDS / 10)

    def _retire_stuck(self, workers: list[Worker]) -> None:
        # A worker of its own makes a stuck template's import, and the epoch can say where that one stands.
        for template in {worker.template for worker in workers if not worker.pid}:
            if template is not None and template.is_stuck():
                template.end()
        self._retire([worker for worker in workers if worker.is_stuck()], "it never finished starting", has_failed=True)

    def lend(self) -> Worker:
        """Return a worker for one job, which `take_back` must be given afterwards."""
        with self._lock:
            # The one that has served most has most of its imports done.
            self.idle.sort(key=lambda worker: (not worker.has_started, -worker.jobs_done, worker.is_warming_up))
            # Another thread's epoch may have taken the ones that were started for this one.
            worker = self.idle.pop(0) if self.idle and self.idle[0].pid else self._launch(may_fork=False)
            self.lent.append(worker)
            worker.tables = tables.keys()
            return worker

    def take_back(self, worker: Worker, reason_to_retire: str) -> None:
        with self._lock:
            self.lent.remove(worker)
            worker.idle_since = time.monotonic()
            # The main thread has ended once the interpreter is exiting.
            may_stay = self.is_open and settings.reuse_workers and threading.main_thread().is_alive()
            if may_stay and not reason_to_retire:
                worker.journal.clear()
                self.idle.append(worker)
                return
            self._retire([worker], reason_to_retire or "reuse is off")
            if may_stay and self._room():
                with contextlib.suppress(OSError):  # the next epoch tries again, and can report
                    self.idle.append(self._launch())
            self.templates.end_unused([*self.idle, *self.lent])

    def note_epoch(self, retirements: list[str]) -> str:
        """Return a reason to tell, once, when the jobs of several epochs in a row have cost workers."""
        reason = next(filter(None, retirements), "")
        self._costly_epochs = self._costly_epochs + 1 if reason else 0
        is_news = self._costly_epochs >= _COSTLY_EPOCHS and reporter.is_first_time(
            ("retired", re.sub(r"\d+", "", reason))
        )
        return reason if is_news else ""

    def stop(self, reason: str) -> int:
        """End the idle workers, and return how many there were."""
        with self._lock:
            count = len(self.idle)
            self._retire(list(self.idle), reason)
            self.templates.current = None
            self.templates.end_unused(self.lent)
            _free_memory()
            folders.remove_folders()
            keeper = None if self.lent else self._keeper
            self._wake.set()
        if keeper is not None and keeper is not threading.current_thread():
            keeper.join(2 * _ROUND_SECONDS)
        return count

    def close(self) -> None:
        self.is_open = False
        self.stop("nbsafe was unloaded")

    def is_warming_up(self) -> bool:
        with self._lock:
            self._retire_dead()
            return any(worker.is_warming_up for worker in self.idle)

    def retire_outdated(self) -> None:
        """End the idle workers whose imports would now come out otherwise."""
        with self._lock:
            if reloaded := self._reloads.next_library(self._modules):
                self._retire(list(self.idle), f"the notebook reloaded {reloaded}")
                self._doomed, self.templates.current = list(self.lent), None
            self._retire_dead()
            for worker in list(self.idle):
                if worker in self._doomed:
                    self._retire([worker], "the notebook reloaded a library")
                elif variable := worker.outdated_variable():
                    self._retire([worker], f"the notebook changed {variable}, which is read at import")

    def replace_outdated(self) -> None:
        """Replace idle workers whose environment is out of date, so that the new ones import before an epoch waits."""
        with self._lock:
            if any(worker.outdated_variable() for worker in self.idle):
                self.warm_up(len(self.idle))

    def forget_after_fork(self) -> None:
        """Drop the kernel's workers in a forked child, which must neither use them nor keep lines open to them."""
        for worker in (*self.idle, *self.lent, *self.templates.all):
            worker.popen.returncode = 0
            worker.close()
        is_open = self.is_open
        self.__init__()  # type: ignore[misc]
        self.is_open = is_open

    def _template(self) -> Template | None:
        # An import that ended the template would take its workers along, so one with a running job imports nothing.
        is_busy = any(worker.template is self.templates.current is not None for worker in self.lent)
        return self.templates.for_new_worker(() if is_busy else self._modules)

    def _catch_up_with_the_template(self) -> None:
        self._fork_again([worker for worker in self.idle if self.templates.would_do_better(worker, self._modules)])

    def _fork_again(self, workers: list[Worker]) -> None:
        """Replace them by forks that have what the template has loaded since. That does not count as retiring."""
        self._end(workers)
        for _ in workers:
            self.idle.append(self._launch())

    def _launch(self, *, may_fork: bool = True) -> Worker:
        worker = Worker(self._template() if may_fork else None)
        try:
            worker.preload(self._modules)
            worker.ask("ping")  # Its hello is read only once it has been sent something.
        except BaseException:
            self._end([worker])
            raise
        if self._keeper is None:
            self._wake.clear()
            self._keeper = threading.Thread(target=self._keep, name="nbsafe-pool", daemon=True)
            compat.keep_running_under_debugger(self._keeper)
            self._keeper.start()
        return worker

    def _retire(self, workers: list[Worker], reason: str, *, has_failed: bool = False) -> None:
        for worker in workers:
            if has_failed and not worker.has_started:
                self._failed_starts.append("".join(f"\n{event[-1]}" for event in worker.journal.read(to_the_end=True)))
        self._end(workers)
        self.retired += [Retirement(worker.pid, worker.jobs_done, reason) for worker in workers if worker.pid]
        self.retired_count += sum(worker.pid > 0 for worker in workers)

    def _end(self, workers: list[Worker]) -> None:
        for worker in workers:
            if worker in self.idle:
                self.idle.remove(worker)
            worker.signal_to_end()
        for worker in workers:
            worker.end()
            worker.close()

    def _retire_dead(self) -> None:
        for template in self.templates.all:
            if template.is_dead():
                template.end()
        for worker in [worker for worker in self.idle if worker.is_dead()]:
            worker.end()
            if worker.pid or worker.template is None:
                self._retire([worker], "it died while idle", has_failed=True)
                continue
            self.templates.note_failure(worker.template)
            with contextlib.suppress(OSError):  # the next epoch tries again, and can report
                self._fork_again([worker])

    def _retire_silent(self) -> None:
        """End the workers that do not answer a ping. They would take a job and never begin it."""
        asked = [worker for worker in self.idle if not worker.is_warming_up]
        for worker in asked:
            worker.ask("ping")
        deadline = time.monotonic() + _SECONDS_TO_ANSWER
        for worker in asked:
            worker.line.wait(max(0, deadline - time.monotonic()))
        self._retire_dead()
        self._retire([w for w in asked if w in self.idle and w.is_warming_up], "it did not answer")

    def _free_what_was_deleted(self) -> None:
        """Drop what was kept for datasets that are gone, here and in the idle workers."""
        segments.drop_spares(only_unused=True)
        tables.forget(only_unused=True)
        for worker in self.idle:
            if worker.tables - tables.keys():
                worker.tables = tables.keys()
                worker.ask("keep", worker.tables)

    def _keep(self) -> None:
        """Run the keeper's rounds, until no worker is left."""
        while True:
            self._wake.wait(min(_ROUND_SECONDS, max(settings.idle_seconds / 4, 0.05)))
            with self._lock:
                self._wake.clear()
                # An epoch would start again what was ended here, for ever if an import takes longer than a round.
                if self._waiting_epochs:
                    continue
                self._retire_dead()
                self._retire_stuck(self.idle)
                oldest = time.monotonic() - settings.idle_seconds
                self._retire([w for w in self.idle if w.idle_since < oldest], "it was idle for too long")
                if (self.idle or segments.spare_bytes()) and memory.is_short():
                    _free_memory()
                    self._retire(self.idle[:1], "the machine was short of memory")
                self._free_what_was_deleted()
                self.templates.end_unused([*self.idle, *self.lent])
                if not self.idle and not self.lent:
                    _free_memory()
                    self._keeper = None
                    return


def _free_memory() -> None:
    segments.drop_spares()
    tables.forget(only_unused=False)


pool = Pool()
atexit.register(pool.stop, "the process is exiting")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.forget_after_fork)
    os.register_at_fork(after_in_child=segments.forget_after_fork)
