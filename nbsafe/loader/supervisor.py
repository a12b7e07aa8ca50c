"""The workers of one iterator, as the kernel sees them: their start, their failures and their end."""

from __future__ import annotations

import contextlib
import errno
import functools
import gc
import os
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from nbsafe.base import compat, interrupts, reporting
from nbsafe.base.findings import NbSafeError
from nbsafe.base.introspect import is_a
from nbsafe.base.origins import notebook
from nbsafe.base.reductions import nothing
from nbsafe.base.settings import settings
from nbsafe.checks.subject import GIVES_UP, Subject
from nbsafe.graph import edges
from nbsafe.loader import deaths, recovery
from nbsafe.loader.ending import GRACE_SECONDS, Ending
from nbsafe.loader.launching import ForkedLaunch, WarmLaunch
from nbsafe.loader.news import News
from nbsafe.loader.queues import SLICE_SECONDS, DoneFlag, Results, prepare_for_sending
from nbsafe.loader.recovery import RECOVERY, Recovery
from nbsafe.loader.tasks import Tasks, is_a_resume
from nbsafe.loader.worker.failures import FRAMES, WorkerFailure
from nbsafe.loader.worker_handle import WorkerHandle
from nbsafe.workers import crashes
from nbsafe.workers.pool import pool

# Looking after every batch would slow a loader whose batches take microseconds.
_JOURNAL_SECONDS = 0.005


def leaving_to_torch() -> contextlib.AbstractContextManager[None]:
    """Run a step before an epoch's workers start. After a fault of nbsafe's in it, the caller lets torch go on."""
    what = "this loader, which now runs as it would without nbsafe"
    return reporting.own_faults_skipped(what, unless=(NbSafeError, OSError))


def _pin_thread(iterator: Any) -> threading.Thread | None:
    return getattr(iterator, "_pin_memory_thread", None)


class Supervisor:
    """Starts, watches and ends the workers of one iterator.

    It holds its iterator and loader weakly, since dropping an iterator is what ends an abandoned epoch.
    """

    def __init__(self, iterator: Any, subject: Subject) -> None:
        self.is_at_work, self.iterator_id = False, id(iterator)
        # The checks that wait until an epoch's first batch has come.
        self.put_off: Callable[[], None] | None = None
        self.batches_given = 0
        # Whether the latest batch raised a worker's error.
        self.has_failed = False
        # Were these garbage along with the iterator, the collector would close their pipes under its `__del__`.
        self._queues: list[Any] = []
        self._has_init_fn = subject.roots[".worker_init_fn"] is not None
        self._iterator, self._loader = weakref.ref(iterator), weakref.ref(subject.loader)
        self._subject: Subject | None = subject
        # The loader is needed until its workers have begun. A persistent one holds the iterator, which would then
        # never be dropped.
        self._kept_loader = None if subject.loader.persistent_workers else subject.loader
        self._name = subject.name
        self._launch: WarmLaunch | ForkedLaunch | None = None
        self._results: Results | None = None
        self._tasks: Tasks | None = None
        self._recovery: Callable[[], Recovery | None] = nothing
        self._gives_up = GIVES_UP in vars(subject.loader)
        self._members: list[WorkerHandle] = []
        # A batch may bring these home after their cell has been run again.
        self._definitions: list[object] = []
        self._news = News(subject, self._members)
        self._ending = Ending(self._members, has_init_fn=self._has_init_fn)
        self._journals_due = 0.0
        self._aborted = ""
        self._is_restarting = False
        self._lock, self._owner = threading.RLock(), os.getpid()
        weakref.finalize(iterator, self._finish_if_nobody_will)

    def expects(self, process: Any) -> bool:
        """Return whether a process that is about to start is one of its iterator's workers."""
        results = getattr(self._iterator(), "_worker_result_queue", None)
        return self._subject is not None and results is process._args[compat.DATA_QUEUE]

    def start(self, process: Any, stock_start: Callable[[Any], None], *, is_forked: bool) -> None:
        """Start one worker, in place of `Process.start`."""
        iterator: Any = self._iterator()
        assert self._subject is not None
        with self._aborting_on_failure(iterator):
            if self._launch is None:
                with leaving_to_torch():
                    self._make_launch(iterator, self._subject, process, stock_start, is_forked=is_forked)
                if self._launch is None:
                    self._end_launch()
                    stock_start(process)
                    return
            self._start_worker(iterator, process, stock_start)

    def _make_launch(
        self, iterator: Any, subject: Subject, process: Any, stock_start: Callable[[Any], None], *, is_forked: bool
    ) -> None:
        may_restart = recovery.is_possible(iterator, subject)
        launch = ForkedLaunch(subject, may_restart=may_restart) if is_forked else WarmLaunch(subject, process._args)
        self._take_over_queues(iterator)
        if may_restart:
            vars(iterator)[RECOVERY] = kit = Recovery(launch, subject.start_method, stock_start)
            self._recovery = weakref.ref(kit)
        self._launch, self._definitions = launch, launch.definitions
        self._news.begin(is_forked=is_forked)

    def _take_over_queues(self, iterator: Any) -> None:
        self._tasks = Tasks(iterator)
        self._results = Results(iterator._worker_result_queue, self._has_lost_a_worker)
        iterator._workers_done_event = DoneFlag(iterator._workers_done_event, iterator._num_workers)

    def _start_worker(self, iterator: Any, process: Any, stock_start: Callable[[Any], None]) -> None:
        assert self._launch is not None and self._tasks is not None and self._results is not None
        if kit := self._recovery():
            kit.note_worker(process)
        arguments = list(process._args)
        self._queues += arguments[compat.INDEX_QUEUE], arguments[compat.DATA_QUEUE]
        prepare_for_sending(arguments[compat.INDEX_QUEUE])
        self._tasks.follow(len(self._members), arguments[compat.INDEX_QUEUE])
        arguments[compat.DONE_EVENT] = iterator._workers_done_event
        with interrupts.deferred():
            member = self._launch.start(process, stock_start, arguments, self._tasks.board)
            member.waiter = functools.partial(self._ending.wait_for, results=self._results)
            self._members.append(member)
            self.is_at_work = True

    @contextlib.contextmanager
    def _aborting_on_failure(self, iterator: Any) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.abort(iterator, "it was interrupted" if isinstance(error, KeyboardInterrupt) else "its start failed")
            if isinstance(error, OSError):
                advice = crashes.DESCRIPTOR_ADVICE if error.errno == errno.EMFILE else "Fix: lower num_workers."
                raise NbSafeError(f"A worker for {self._name} could not be started: {error}.\n{advice}") from None
            raise

    def has_started(self) -> None:
        """Note that the iterator has started all of its workers."""
        self._subject = None
        if kit := self._recovery():
            kit.note_pin_thread(_pin_thread(self._iterator()))
        for member in self._members:
            member.begin_all = self._begin

    def _begin(self) -> None:
        """Hand the jobs to warm workers, if that has not been done yet."""
        with self._lock:
            if (launch := self._launch) is None:
                return
            iterator: Any = self._iterator()
            if isinstance(launch, WarmLaunch):
                with self._aborting_on_failure(iterator):
                    self._begin_jobs(launch)
            self._end_launch()
            if not self._is_restarting:
                self._news.watch_for_changes(iterator)
            for thread in filter(None, [_pin_thread(iterator), *(each._thread for each in self._queues)]):
                compat.keep_running_under_debugger(thread)

    def _begin_jobs(self, launch: WarmLaunch) -> None:
        self._news.begin_waiting()
        is_prepared = False
        with leaving_to_torch():
            launch.prepare(self._loader(), self._news.note_imports)
            is_prepared = True
        if is_prepared:
            launch.begin()
        else:
            self.is_at_work = False
            self._members.clear()
            launch.leave_to_torch()

    def _end_launch(self) -> None:
        launch, self._launch, self._subject, self._kept_loader = self._launch, None, None, None
        if launch is not None:
            launch.end_unbegun()
            # Workers that take a dead one's place need the same payload.
            if self._recovery() is None or not self.is_at_work:
                launch.close()

    def wait_for_data(self, iterator: Any, stock: Callable[..., Any], timeout: float = GRACE_SECONDS) -> Any:
        """Run torch's `_try_get_data`, with a look at the workers' journals between short waits."""
        self._begin()
        if not self.is_at_work:
            return stock(iterator, timeout)
        allowed, deadline = timeout, time.monotonic() + timeout
        while True:
            were_working = list(iterator._workers_status)
            try:
                has_come, message = stock(iterator, min(timeout, SLICE_SECONDS))
            except Exception as error:
                if not self._go_on_after(iterator, were_working, error):
                    raise
                timeout, deadline = allowed, time.monotonic() + allowed
                continue
            if (now := time.monotonic()) > self._journals_due:
                self._journals_due = now + _JOURNAL_SECONDS
                self._look_at_workers(iterator, has_come=has_come)
            if self._news.failures:
                self._go_on_after(iterator, were_working, None)
            if has_come:
                self._note_arrival(iterator, message)
            elif self._has_answered_a_prompt(iterator):
                deadline += time.monotonic() - now + SLICE_SECONDS
            elif self._tasks:
                self._news.watch_for_a_stall(iterator, self._tasks)
            if has_come or (timeout := deadline - now) <= 0:
                return has_come, message

    def _look_at_workers(self, iterator: Any, *, has_come: bool) -> None:
        self._news.read()
        if tasks := self._tasks:
            tasks.weigh([member.popen.pid for member in self._members])
            may_give_up = self._gives_up and settings.stall_seconds and not has_come and not self._news.is_asking
            if may_give_up and (worker := tasks.stuck_on_a_sample(settings.stall_seconds)) is not None:
                failure = NbSafeError(f"A sample of {self._name} is still loading.")
                failure.sample = tasks.in_hand(worker)[1]
                self.abort(iterator, "a sample took too long")
                raise failure

    def _note_arrival(self, iterator: Any, message: Any) -> None:
        self._news.end_waiting()
        if self._tasks and self._tasks.resumes and is_a_resume(message[0]):
            self._tasks.resumes.pop()
        elif type(message[1]) is WorkerFailure:
            message[1].dataset = iterator._dataset

    def go_on_after_pin_thread(self, iterator: Any) -> bool:
        """Return whether the thread that pins batches had died of a worker's death, and both have been replaced."""
        has_died = (thread := _pin_thread(iterator)) and not thread.is_alive() and self._members
        return bool(has_died) and self._go_on_after(iterator, list(iterator._workers_status), EOFError())

    def _has_answered_a_prompt(self, iterator: Any) -> bool:
        try:
            return self._news.answer_a_prompt(iterator)
        except NbSafeError as error:
            self.abort(iterator, "nobody could answer a worker's prompt")
            vars(error)[FRAMES] = None
            raise
        except KeyboardInterrupt as error:
            vars(error)[FRAMES] = None
            raise

    def before_batch(self) -> None:
        """Get ready for `__next__`, or raise if the epoch has been given up."""
        self._news.stall, self.has_failed = None, False
        self.batches_given += 1
        if self._aborted:
            raise NbSafeError(
                f"This pass over {self._name} has ended, because {self._aborted}.\n"
                "Fix: start a new one, with iter(loader) or a for loop."
            )
        if self.put_off and self.batches_given > 1:
            self._run_what_was_put_off()

    def after_batch(self, iterator: Any) -> None:
        """Look for changes of the dataset. A stream's last batch is known only at its end, so that calls this too."""
        self._news.look_for_changes(iterator, self.batches_given)

    def settle(self) -> None:
        """Run the checks that were put off, and end an epoch that the cell left by an error.

        This is called as a cell ends. Only the notebook's last traceback then holds such an iterator, and would keep
        its workers from other loaders.
        """
        self._run_what_was_put_off()
        iterator, loader = self._iterator(), self._loader()
        if not self.has_failed or iterator is None or getattr(loader, "persistent_workers", False):
            return
        # An iterator may go on after an error. `enumerate` and `zip` show theirs only to the collector.
        named = list(notebook.namespace.values())
        named += gc.get_referents(*(value for value in named if is_a(value, Iterator)))
        if not any(edges.holds(value, lambda held: held is iterator, 2) for value in named):
            self.abort(iterator, "a batch failed")

    def _run_what_was_put_off(self) -> None:
        action, self.put_off = self.put_off, None
        if action:
            action()

    def begin_later_epoch(self) -> None:
        self.batches_given = 0
        if kit := self._recovery():
            kit.begin_epoch()

    def end_epoch(self) -> None:
        self._news.end_epoch()

    def abort(self, iterator: Any, reason: str) -> None:
        """End the workers now. The loader's next epoch starts new ones, persistent or not."""
        self._aborted = self._aborted or reason
        self._ending.hurry()
        if (loader := self._loader()) is not None and vars(loader).get("_iterator") is iterator:
            loader._iterator = None
        if self._results is not None:
            self._results.is_damaged = True
        if hasattr(iterator, "_workers_status"):
            iterator._shutdown_workers()
        else:
            iterator._shutdown = True
        self._finish()

    def shut_down(self, iterator: Any, stock: Callable[[Any], None]) -> None:
        """Run torch's `_shutdown_workers`, which the stop button may hurry but not cut short."""
        if self._ending.has_begun:
            return stock(iterator)
        self._ending.has_begun = True
        self._end_launch()
        if thread := _pin_thread(iterator):
            vars(thread)["join"] = functools.partial(thread.join, GRACE_SECONDS)
        with interrupts.deferred(self._ending.hurry):
            try:
                return stock(iterator)
            finally:
                self._finish()

    def _finish_if_nobody_will(self) -> None:
        """Finish for an iterator that outlives `%unload_ext`, or lives until the kernel's exit.

        The collector calls this before the iterator's `__del__`, which gives workers time to end the batch in hand.
        """
        is_exiting = not threading.main_thread().is_alive()
        if is_exiting or not pool.is_open:
            self._finish()

    def _finish(self) -> None:
        """Let go of the workers and the result queue. It may be called any number of times."""
        if os.getpid() != self._owner:  # a forked child has collected its copy of the iterator
            return
        with interrupts.deferred(), self._lock:
            self._end_launch()
            for member in self._members:
                member.terminate()
            self.end_epoch()
            if not self._is_restarting:
                self._news.tell_of_waste(was_aborted=bool(self._aborted))
                if kit := self._recovery():
                    kit.launch.close()
            for member in self._members:
                member.let_go()
            if self._results is not None:
                self._results.close()
            self._members.clear()
            self._results = self._tasks = None

    def _has_lost_a_worker(self) -> bool:
        """Whether the rest of a message may never come, or nobody waits for it any longer."""
        is_over = bool(self._aborted) or self._ending.is_overdue
        return is_over or any(member.poll() not in (None, 0) for member in self._members)

    def _go_on_after(self, iterator: Any, were_working: list[bool], error: Exception | None) -> bool:
        """Replace the workers after a death and return True, or end the epoch and raise the cause.

        It returns False, with the epoch ended, if `error` itself is the cause.
        """
        dead = deaths.among(self._members, were_working, error)
        self._news.read()
        kit, tasks, objection = self._recovery(), self._tasks, ""
        if self._news.failures:
            failure = pickle.loads(self._news.failures[0]).exception()
        elif dead and tasks:
            if kit and not self._aborted:
                objection = kit.objection(iterator, len(dead), tasks.suspects(iterator, [each.worker for each in dead]))
                if not objection:
                    dead[0].tell_of_its_replacement(self._name, tasks, iterator)
                    self._start_again(iterator, kit, tasks)
                    return True
            failure = dead[0].error(tasks, iterator, self._news, objection)
        elif "Too many open files" in str(error) or "ancdata" in str(error):
            failure = NbSafeError(f"A batch could not be received.\n{crashes.DESCRIPTOR_ADVICE}")
        else:
            # The batch that failed to load is lost, and torch would wait for it.
            self.abort(iterator, "a batch could not be loaded in the notebook")
            return False
        self._news.failures.clear()
        self.abort(iterator, "a worker failed")
        vars(failure).setdefault(FRAMES, None)
        raise failure from failure.__cause__ or failure.__context__

    def _start_again(self, iterator: Any, kit: Recovery, tasks: Tasks) -> None:
        undelivered, self._is_restarting = tasks.undelivered(iterator), True
        assert self._results is not None
        try:
            self._results.abandon()
            iterator._shutdown_workers()
            self._ending = Ending(self._members, has_init_fn=self._has_init_fn)
            self._news.forget_workers()
            self._queues, self._launch = [], kit.launch
            with self._aborting_on_failure(iterator), compat.without_debugger():
                kit.renew_queues(iterator)
                self._take_over_queues(iterator)
                kit.start_again(iterator, lambda process: self._start_worker(iterator, process, kit.stock_start))
                for indices, resume in zip(iterator._index_queues, tasks.resumes, strict=False):
                    indices.put(resume)
                for worker, task in undelivered:
                    iterator._index_queues[worker].put((task.number, task.indices))
            self._begin()
        finally:
            self._is_restarting = False
