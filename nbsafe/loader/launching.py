"""The two ways in which a loader's worker starts: as a job on a warm process, or forked.

torch starts its workers when an iterator is made, but `tqdm.auto` makes one for every bar and never uses it. So a
job takes a warm process only when its first batch is asked for. The dataset is still pickled at `iter()`, so that
an epoch sees the notebook as it was then, unless a library's constructor is only putting the iterator aside.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from typing import Any, NamedTuple

from nbsafe.base import compat, interrupts, origins, reporting
from nbsafe.base.findings import NbSafeError
from nbsafe.base.introspect import package_of
from nbsafe.base.pages import Page
from nbsafe.base.reductions import nothing
from nbsafe.base.reporting import reporter
from nbsafe.checks import examination, module_notes
from nbsafe.checks.rules import (
    copied_generator,
    heavy_dataset,
    lossy_pickle,
    lost_cache,
    lost_writes,
    repeated_stream,
    uncarried_state,
)
from nbsafe.checks.subject import TRIAL, Subject, is_trial
from nbsafe.loader import keeping
from nbsafe.loader.board import Board
from nbsafe.loader.queues import release_reader
from nbsafe.loader.worker import job, private_copies
from nbsafe.loader.worker.observing import Observer
from nbsafe.loader.worker_handle import ForkedHandle, WorkerHandle
from nbsafe.state import own_modules
from nbsafe.state.process_settings import loggers
from nbsafe.transport import tokens
from nbsafe.transport.packing import Blocked
from nbsafe.transport.payload import Payload
from nbsafe.workers import file_offsets, folders
from nbsafe.workers.journal import Journal
from nbsafe.workers.lease import Lease
from nbsafe.workers.pool import pool


def _observer_for(subject: Subject) -> Observer:
    observer = Observer(vars(subject.loader).get(TRIAL) or subject.dataset_in_code, subject.is_stream)
    with reporting.own_faults_skipped("the rules that watch workers"):
        # Looking for generators takes a worker some time, which most datasets can be spared.
        if copied_generator.may_be_in(subject.reach):
            observer.left_alone = copied_generator.paths_left_alone()
            observer.epochs_served = copied_generator.count_epoch(subject)
        if is_trial(subject.loader):
            observer.has_private_copies = private_copies.are_wanted([node.obj for node in subject.reach.nodes])
        else:
            observer.collectors = lost_writes.to_watch(subject)
            collected = {id(held) for held, _ in observer.collectors}
            observer.caches = [entry for entry in lost_cache.to_watch(subject) if id(entry[0]) not in collected]
    return observer


def _is_being_put_aside() -> bool:
    """Whether a library's constructor called `iter()`, as a progress bar's does."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = ("nbsafe", "torch", "torchdata", "multiprocessing")
    caller = next((f for f in frames if package_of(f.f_globals.get("__name__")) not in inside), None)
    if caller is None or caller.f_code.co_name != "__init__" or caller.f_globals is origins.notebook.namespace:
        return False
    return not origins.is_own_module(str(caller.f_globals.get("__name__")))


class _Unbegun(NamedTuple):
    """A worker that torch has started, and that has no process yet."""

    process: Any
    lease: Lease
    loop: job.Loop
    # Starts the process as torch would have.
    start_as_stock: Callable[[], None]


def _restart(process: Any, stock_start: Callable[[Any], None], target: object, arguments: tuple[Any, ...]) -> None:
    vars(process).update(_popen=None, _target=target, _args=arguments, _kwargs={})
    stock_start(process)


class WarmLaunch:
    """Pickles the dataset once for all of an epoch's workers."""

    def __init__(self, subject: Subject, arguments: Sequence[Any]) -> None:
        dataset = arguments[compat.DATASET]
        self._is_boxed = type(dataset) is list and dataset is not subject.dataset
        crossing = dataset[0] if self._is_boxed else dataset, arguments[compat.COLLATE_FN], arguments[compat.INIT_FN]
        self._roots = dict(zip(subject.roots, crossing, strict=True))
        self._jobs: list[_Unbegun] = []
        self._payload: Payload | None = None
        self.restarts = 0
        self.definitions: list[object] = []
        if subject.loader.persistent_workers or not _is_being_put_aside():
            self._pack(subject)

    def _pack(self, subject: Subject) -> None:
        is_as_examined = all(root is subject.roots[name] for name, root in self._roots.items())
        roots = self._roots | {"": _observer_for(subject)}
        try:
            self._payload = payload = Payload(
                roots, subject.reach if is_as_examined else None, is_made_again=subject.made_again
            )
        except Blocked as blocked:
            raise NbSafeError.of(examination.report_of_blocked(subject, blocked)) from None
        try:
            payload.keep_for(weakref.ref(subject.dataset))
        except TypeError:  # a plain list, for one
            payload.keep_for(weakref.ref(subject.loader))
        self.definitions += payload.definitions
        self._on_loss = lossy_pickle.findings_for(payload.measured, subject)
        self._hash = hash(job.HASHED) if "hash" in subject.reach.live_words else None
        try:
            pool.need_modules(own_modules.with_their_imports(payload.modules))
            if not is_trial(subject.loader):
                _tell_what_pickling_met(subject, payload)
        except BaseException:
            self._payload = None
            payload.release()
            raise

    def start(
        self, process: Any, stock_start: Callable[[Any], None], arguments: list[Any], board: Board
    ) -> WorkerHandle:
        as_stock = functools.partial(_restart, process, stock_start, process._target, tuple(arguments))
        for position in (compat.DATASET, compat.COLLATE_FN, compat.INIT_FN):
            arguments[position] = None
        loop = job.Loop(process._target, arguments, board, self.restarts)
        self._jobs.append(_Unbegun(process, lease := Lease(process), loop, as_stock))
        process._Popen = lambda _: WorkerHandle(lease)
        try:
            stock_start(process)
        finally:
            del process._Popen
        return process._popen  # type: ignore[no-any-return]

    def prepare(self, loader: object, on_wait: Callable[[list[str]], None]) -> None:
        """Pickle the dataset if that was put off, and wait until there are enough workers."""
        if self._payload is None:
            self._pack(Subject.of(loader))
        pool.start_missing(len(self._jobs), on_wait)

    def begin(self) -> None:
        """Give each job a worker."""
        payload = self._payload
        assert payload is not None
        while self._jobs:
            with interrupts.deferred():
                process, lease, loop, _ = self._jobs.pop(0)
                make_job = functools.partial(self._make_job, loop, payload)
                lease.begin(make_job, payload.segments, functools.partial(_after_sending, loop, payload))
                process._sentinel = lease.sentinel

    def leave_to_torch(self) -> None:
        """Start each worker as a stock process."""
        while self._jobs:
            self._jobs.pop(0).start_as_stock()

    def _make_job(self, loop: job.Loop, payload: Payload) -> job.Job:
        parcel = payload.for_child(reduction)
        logs = {
            name: [vars(h).get("baseFilename") for h in logger.handlers]
            for name, logger in loggers()
            if logger.handlers
        }
        return job.Job(loop, parcel, self._is_boxed, self._hash, self._on_loss, compat.default_start_method(), logs)

    def end_unbegun(self) -> None:
        jobs, self._jobs = self._jobs, []
        for _, lease, loop, _ in jobs:
            lease.terminate()
            release_reader(loop.arguments[compat.INDEX_QUEUE])

    def close(self) -> None:
        payload, self._payload = self._payload, None
        if payload is not None:
            payload.release()


def _after_sending(loop: job.Loop, payload: Payload) -> None:
    """Close the kernel's end for reading indices. The payload is held until now, since it holds other descriptors."""
    release_reader(loop.arguments[compat.INDEX_QUEUE])


def _tell_what_pickling_met(subject: Subject, payload: Payload) -> None:
    findings = [*uncarried_state.after_packing(payload.uncarried), *uncarried_state.in_modules(payload.copied_modules)]
    with reporting.own_faults_skipped(f"the rule {heavy_dataset.NAME}"):
        findings += heavy_dataset.once_after_packing(subject, payload.seconds_for_data)
    for note in module_notes.about(payload, subject.reach):
        reporter.show(Page(note))
    met = set(map(id, payload.repaired))
    if any(node.is_guarded and id(node.obj) in met for node in subject.reach.nodes):
        subject.met = met
        findings += examination.examine(subject)
    reporter.tell(examination.report_of(subject.name, findings))


class ForkedLaunch:
    """Starts an epoch's workers by forking the kernel. They run at once, so there is nothing to begin later."""

    def __init__(self, subject: Subject, *, may_restart: bool) -> None:
        self.restarts = 0
        # A worker that is forked later must get the dataset as it is now.
        self._rewind = keeping.rewinder(subject.reach) if may_restart else nothing
        self._offsets = (
            {} if repeated_stream.shares_one_position(subject) else file_offsets.of_open_files(subject.reach)
        )
        self._observer = _observer_for(subject)
        self.definitions = [node.obj for node in subject.reach.nodes if origins.is_notebook_code(node.obj)]
        for definition in self.definitions:
            tokens.token_for(definition)

    def start(
        self, process: Any, stock_start: Callable[[Any], None], arguments: list[Any], board: Board
    ) -> WorkerHandle:
        with contextlib.ExitStack() as on_failure:
            journal, folder = Journal(), folders.name_folder()
            on_failure.callback(journal.close)
            loop = job.Loop(process._target, arguments, board, self.restarts)
            process._target = functools.partial(
                job.run_forked, loop, self._observer, journal.descriptor, folder, self._offsets, self._rewind
            )
            process._args = ()
            stock_start(process)
            on_failure.pop_all()
        release_reader(arguments[compat.INDEX_QUEUE])
        process._popen = member = ForkedHandle(process._popen, journal, folder)
        return member

    def end_unbegun(self) -> None:
        """Do nothing, since forked workers begin at once."""

    def close(self) -> None:
        self._rewind = nothing
