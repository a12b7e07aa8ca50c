"""The patches of torch in the process that iterates a loader.

They sit on what torch's and torchdata's iterators share, so that subclasses and libraries' loaders get them too.
"""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from nbsafe.base import compat, interrupts, introspect, reporting
from nbsafe.base.findings import NbSafeError
from nbsafe.base.patching import Patches, unseen_by_warnings
from nbsafe.base.reporting import reporter
from nbsafe.base.settings import settings
from nbsafe.checks import examination, given_names
from nbsafe.checks.rules import stale_workers
from nbsafe.checks.subject import Subject, as_data_loader, is_trial, workers_of
from nbsafe.loader import seeding, waiting, warming
from nbsafe.loader.supervisor import Supervisor, leaving_to_torch
from nbsafe.loader.worker.failures import FRAMES
from nbsafe.processes import patches as process_patches
from nbsafe.workers.pool import pool

_SUPERVISOR, _STOPWATCH, _STAND_IN = "_nbsafe_supervisor", "_nbsafe_stopwatch", "_nbsafe_loader"
Method = Callable[..., Any]
# Those that have something left to do at the end of the cell.
_unsettled: weakref.WeakSet[Supervisor] = weakref.WeakSet()


class _BeingBuilt(threading.local):
    """Leads to the supervisor of the iterator that this thread is building, if there is one."""

    reference: weakref.ref[Supervisor] | None = None

    def supervisor(self) -> Supervisor | None:
        return None if self.reference is None else self.reference()


_being_built = _BeingBuilt()


def install(patches: Patches, dataloader: Any) -> None:
    """Patch `torch.utils.data.dataloader`, which is given."""
    wrapped: set[tuple[type, str]] = set()

    def wrap(cls: type, name: str, around: Method) -> None:
        owner = next((base for base in introspect.mro(cls) if name in introspect.class_dict(base)), None)
        if owner is not None and (owner, name) not in wrapped:
            wrapped.add((owner, name))
            patches.set(owner, name, _wrapper(vars(owner)[name], around))

    def supervise(cls: type) -> None:
        wrap(cls, "_get_data", _get_data)
        wrap(cls, "_try_get_data", _try_get_data)
        wrap(cls, "_shutdown_workers", _shut_down)
        wrap(cls, "_reset", _resume)
        wrap(cls, "__del__", _collect)

    def begin(stock: Method, iterator: Any, given: Any, *args: Any, **options: Any) -> None:
        with leaving_to_torch():
            if (loader := as_data_loader(given)) is not given:
                vars(iterator)[_STAND_IN] = loader
            vars(iterator)[_STOPWATCH] = waiting.Stopwatch(loader)
            if workers_of(loader) and hasattr(iterator, "_shutdown_workers"):
                supervise(type(iterator))
                _begin(iterator, loader)
            if seeding.begin(iterator, loader):
                wrap(base, "_next_index", seeding.next_index)
                if not workers_of(loader):
                    wrap(type(iterator), "state_dict", seeding.save_seed)
                    wrap(type(iterator), "load_state_dict", seeding.load_seed)
        stock(iterator, given, *args, **options)

    base, with_workers = dataloader._BaseDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
    wrap(dataloader.DataLoader, "__init__", _build)
    wrap(base, "__init__", begin)
    wrap(base, "_reset", _reset)
    wrap(with_workers, "__init__", _start_all)
    patches.set(process_patches, "start_loader_worker", _start_worker)
    supervise(with_workers)
    patches.set(base, "__next__", _next_of(base.__next__))
    signals = resolve_name("torch.utils.data._utils:signal_handling")
    patches.set(signals, "_set_worker_pids", _wrapper(signals._set_worker_pids, _watch_other_pids))
    pool.is_open = True
    patches.on_undo(pool.close)


def _wrapper(stock: Method, around: Method) -> Method:
    """Return a function that calls `around` with the stock function and its own arguments."""
    unseen_by_warnings(around)

    @functools.wraps(stock)
    @unseen_by_warnings
    def wrapper(*args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        return around(stock, *args, **options)

    return wrapper


def _build(stock: Method, loader: Any, /, *args: Any, **options: Any) -> None:
    """Build a loader, and start its workers ahead."""
    stock(loader, *args, **options)
    with reporting.own_faults_skipped("getting ready for a loader"):
        given_names.watch(loader)
        waiting.note_use(loader)
        warming.prepare_for(loader)


def _begin(iterator: Any, loader: Any) -> None:
    """Check a loader whose iterator is being made, and give that a supervisor."""
    # If this raises, the iterator's `__del__` must find nothing to do.
    iterator._shutdown = True
    subject = Subject.of(loader)
    report = examination.examine(subject)
    if settings.repair and (errors := [finding for finding in report if finding.severity == "error"]):
        # Pickling finds the causes that looking cannot, so that one error lists them all.
        raise NbSafeError.of(examination.with_hidden_causes(subject, errors))
    if not is_trial(loader):
        reporter.tell(report)
    if loader.persistent_workers and stale_workers.NAME not in settings.ignore:
        with reporting.own_faults_skipped(f"the rule {stale_workers.NAME}"):
            stale_workers.remember(iterator, subject)
    if settings.repair:
        warming.prepare_for_pairs()
        supervisor = vars(iterator)[_SUPERVISOR] = Supervisor(iterator, subject)
        _being_built.reference = weakref.ref(supervisor)


def _start_all(stock: Method, iterator: Any, /, *args: Any, **options: Any) -> None:
    """Make an iterator with workers, and end those that it has started if that fails."""
    try:
        with compat.without_debugger():
            stock(iterator, *args, **options)
    except BaseException as error:
        if supervisor := vars(iterator).get(_SUPERVISOR):
            supervisor.abort(iterator, "its start failed")
        if isinstance(error, NbSafeError):
            raise error.with_traceback(None) from None
        raise


def _start_worker(stock: Method, process: Any, method: str) -> None:
    """Start a loader's worker through its supervisor, if it has one."""
    supervisor = _being_built.supervisor()
    if supervisor and supervisor.expects(process):
        supervisor.start(process, stock, is_forked=method == "fork")
    else:
        stock(process)


def _watch_other_pids(stock: Method, key: int, pids: tuple[int, ...]) -> None:
    """Keep supervised workers from torch's SIGCHLD handler, which raises at any line and tells less."""
    supervisor = _being_built.supervisor()
    stock(key, () if supervisor and supervisor.is_at_work and key == supervisor.iterator_id else pids)


def _reset(stock: Method, iterator: Any, given: Any, first_iter: bool = False) -> None:
    """Begin an epoch, and for persistent workers see that the loader is checked again."""
    supervisor = vars(iterator).get(_SUPERVISOR)
    if first_iter and supervisor:
        supervisor.has_started()
    elif not first_iter and workers_of(loader := as_data_loader(given)):
        vars(iterator)[_STOPWATCH] = waiting.Stopwatch(loader)
        check = functools.partial(_check_again, weakref.ref(loader))
        if supervisor:
            supervisor.begin_later_epoch()
        if supervisor and loader is given:
            supervisor.put_off = check
            _unsettled.add(supervisor)
        else:
            check()
    seeding.reset(stock, iterator, given, first_iter)


def _check_again(alive: weakref.ref[Any]) -> None:
    """Check a loader with persistent workers again, in a later epoch."""
    if (loader := alive()) is not None:
        with reporting.own_faults_skipped("checking persistent workers"):
            reporter.tell(examination.examine(Subject.of(loader)))


def abandon(iterator: Any) -> None:
    """End an epoch at once, without waiting for the batches that its workers have begun."""
    if (supervisor := vars(iterator).get(_SUPERVISOR)) and not iterator._shutdown:
        supervisor.abort(iterator, "the measurement was over")


def end_cell() -> None:
    """Finish what the cell's epochs have left open."""
    while _unsettled:
        _unsettled.pop().settle()
    warming.prepare_for_pairs()


def _resume(stock: Method, iterator: Any, /, *args: Any, **options: Any) -> None:
    """Begin a later epoch of persistent workers."""
    try:
        stock(iterator, *args, **options)
    except KeyboardInterrupt:
        # Persistent workers' answers to this epoch's start would be taken for the next one's batches.
        if supervisor := vars(iterator).get(_SUPERVISOR):
            supervisor.abort(iterator, "it was interrupted")
        raise


def _get_data(stock: Method, iterator: Any) -> Any:
    __tracebackhide__ = True
    while True:
        try:
            return stock(iterator)
        except RuntimeError:
            supervisor = vars(iterator).get(_SUPERVISOR)
            if not supervisor or not supervisor.go_on_after_pin_thread(iterator):
                raise


def _try_get_data(stock: Method, iterator: Any, /, *args: Any, **options: Any) -> Any:
    __tracebackhide__ = True
    supervisor = vars(iterator).get(_SUPERVISOR)
    if supervisor is None or not supervisor.is_at_work:
        return stock(iterator, *args, **options)
    return supervisor.wait_for_data(iterator, stock, *args, **options)


def _shut_down(stock: Method, iterator: Any) -> None:
    # A forked child inherits the kernel's iterators, and collects them in time.
    if any(worker._parent_pid != os.getpid() for worker in getattr(iterator, "_workers", ())):
        return
    if supervisor := vars(iterator).get(_SUPERVISOR):
        supervisor.shut_down(iterator, stock)
    else:
        stock(iterator)


def _collect(stock: Method, iterator: Any) -> None:
    """Finalize an iterator, and keep a press of the stop button that Python would swallow there."""
    try:
        stock(iterator)
    except KeyboardInterrupt:
        interrupts.press_again()


def _next_of(stock: Method) -> Method:
    @functools.wraps(stock)
    @unseen_by_warnings
    def next_batch(self: Any) -> Any:
        __tracebackhide__ = True
        supervisor, start = self.__dict__.get(_SUPERVISOR), time.perf_counter()
        stopwatch = self.__dict__.get(_STOPWATCH)
        try:
            if supervisor:
                supervisor.before_batch()
            batch = stock(self)
            if supervisor:
                supervisor.after_batch(self)
            return batch
        except StopIteration:
            if supervisor and self._dataset_kind:
                supervisor.after_batch(self)
            if supervisor:
                supervisor.end_epoch()
            raise
        except KeyboardInterrupt as error:
            if supervisor:
                supervisor.abort(self, "it was interrupted")
            if FRAMES in vars(error):  # It came at a worker's prompt.
                error.__traceback__ = vars(error).pop(FRAMES)
            raise
        except Exception as error:
            if supervisor and type(error).__name__ == "BdbQuit":  # The other workers stand at prompts too.
                supervisor.abort(self, "you quit the debugger")
            if supervisor and FRAMES in vars(error):
                supervisor.has_failed = True
                _unsettled.add(supervisor)
                # The notebook keeps its last traceback, which through torch's frames would keep the workers busy.
                error.__traceback__ = vars(error).pop(FRAMES)
            raise
        finally:
            if stopwatch:
                stopwatch.add(start, time.perf_counter())

    return next_batch
