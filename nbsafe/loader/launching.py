"""The two ways in which a loader's worker starts: as a job on a warm process, or forked."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from typing import Any

from nbsafe import compat, origins
from nbsafe.checks import examination
from nbsafe.checks.rules import uncarried_state
from nbsafe.checks.subject import Subject, is_trial
from nbsafe.findings import NbSafeError
from nbsafe.loader import warming
from nbsafe.loader.worker import job
from nbsafe.reporting import reporter
from nbsafe.settings import settings
from nbsafe.state import own_modules
from nbsafe.transport import tokens
from nbsafe.transport.packing import Blocked
from nbsafe.transport.payload import Payload
from nbsafe.workers import file_offsets, folders
from nbsafe.workers.journal import Event, Journal
from nbsafe.workers.lease import Lease
from nbsafe.workers.pool import pool

_SECONDS_TO_DIE = 1.0


class WorkerHandle:
    """One worker. It takes the place of multiprocessing's `Popen`, so that waiting for it empties the result pipe."""

    def __init__(self, popen: Any, journal: Journal | None = None, folder: str = "") -> None:
        """A forked worker comes with its journal and folder. The pool looks after those of a warm one."""
        self._popen, self._journal, self._folder = popen, journal, folder
        self.pid, self.sentinel = popen.pid, popen.sentinel
        self.waitable = popen.sentinel if journal else popen.line
        self.waiter: Callable[[WorkerHandle], None] | None = None

    def poll(self) -> int | None:
        return self._popen.poll()  # type: ignore[no-any-return]

    def wait(self, timeout: float | None = None) -> int | None:
        if self.waiter is not None:
            self.waiter(self)
        return self.poll()

    def terminate(self) -> None:
        for end in (self._popen.terminate, self._popen.kill):
            if self.poll() is None:
                end()
                if self._journal:
                    self._popen.wait(_SECONDS_TO_DIE)

    kill = close = terminate

    def events(self) -> list[Event]:
        if self._journal is None:
            return self._popen.events()  # type: ignore[no-any-return]
        return self._journal.read(to_the_end=self._popen.returncode is not None)

    def let_go(self) -> None:
        self.waiter = None
        if self._journal is not None:
            self._journal.close()
            folders.remove_folders(self._folder)


class WarmLaunch:
    """Pickles the dataset once for all of an epoch's workers."""

    def __init__(self, subject: Subject, arguments: Sequence[Any]) -> None:
        self._count = subject.num_workers
        dataset = arguments[compat.DATASET]
        self._is_boxed = type(dataset) is list and dataset is not subject.dataset
        crossing = dataset[0] if self._is_boxed else dataset, arguments[compat.COLLATE_FN], arguments[compat.INIT_FN]
        roots = dict(zip(subject.roots, crossing, strict=True))
        is_as_examined = all(root is subject.roots[name] for name, root in roots.items())
        pool.need_modules(warming.MODULES_OF_EVERY_JOB)
        try:
            self._payload = Payload(roots, subject.reach if is_as_examined else None)
        except Blocked as blocked:
            raise NbSafeError.of(examination.report_of_blocked(subject, blocked)) from None
        self.definitions = self._payload.definitions
        try:
            pool.need_modules(own_modules.with_their_imports(self._payload.modules))
            if not is_trial(subject.loader):
                self._tell_what_pickling_met(subject)
        except BaseException:
            self.close()
            raise
        self._uses_hash = "hash" in subject.reach.live_globals and not os.environ.get("PYTHONHASHSEED", "").isdigit()

    def _tell_what_pickling_met(self, subject: Subject) -> None:
        findings = list(uncarried_state.after_packing(self._payload.uncarried))
        met = set(map(id, self._payload.repaired))
        if any(node.is_guarded and id(node.obj) in met for node in subject.reach.nodes):
            subject.met = met
            findings += examination.examine(subject)
        reporter.tell(examination.report_of(subject.name, findings), subject.loader)

    def start(self, process: Any, stock_start: Callable[[Any], None], arguments: list[Any]) -> WorkerHandle:
        if arguments[compat.WORKER_ID] == 0:
            pool.start_missing(self._count)
        for position in (compat.DATASET, compat.COLLATE_FN, compat.INIT_FN):
            arguments[position] = None
        loop = job.Loop(process._target, arguments, settings.max_output_lines)

        def make_job() -> object:
            return job.Job(loop, self._payload.for_child(reduction), self._is_boxed, self._uses_hash)

        process._Popen = lambda _: WorkerHandle(Lease(process, make_job, self._payload.segment))
        try:
            stock_start(process)
        finally:
            del process._Popen
        return process._popen  # type: ignore[no-any-return]

    def close(self) -> None:
        self._payload.segment.release()


class ForkedLaunch:
    def __init__(self, subject: Subject, arguments: Sequence[Any]) -> None:
        self._offsets = file_offsets.of_open_files(subject.reach)
        self.definitions = [node.obj for node in subject.reach.nodes if origins.is_notebook_code(node.obj)]
        for definition in self.definitions:
            tokens.token_for(definition)

    def start(self, process: Any, stock_start: Callable[[Any], None], arguments: list[Any]) -> WorkerHandle:
        with contextlib.ExitStack() as on_failure:
            journal, folder = Journal(), folders.name_folder()
            on_failure.callback(journal.close)
            loop = job.Loop(process._target, arguments, settings.max_output_lines)
            process._target = functools.partial(job.run_forked, loop, journal.descriptor, folder, self._offsets)
            process._args = ()
            stock_start(process)
            on_failure.pop_all()
        process._popen = member = WorkerHandle(process._popen, journal, folder)
        return member

    def close(self) -> None:
        self._offsets = {}
