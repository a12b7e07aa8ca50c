"""In a loader's worker: what goes on around torch's own loop, which runs unchanged."""

from __future__ import annotations

import builtins
import dataclasses
import faulthandler
import functools
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import resource_sharer
from pkgutil import resolve_name
from typing import Any

import torch

from nbsafe.base import compat, origins, receiver
from nbsafe.base.findings import Finding
from nbsafe.base.patching import Patches
from nbsafe.base.reductions import nothing
from nbsafe.checks.rules import uncarried_state
from nbsafe.graph import generators
from nbsafe.loader import errands
from nbsafe.loader.board import Board
from nbsafe.loader.worker import collation, current_samples
from nbsafe.loader.worker.batch_sending import dumps
from nbsafe.loader.worker.failures import WorkerFailure, advice_on_loading
from nbsafe.loader.worker.observing import Observer
from nbsafe.loader.worker.prompts import Prompts
from nbsafe.loader.worker.returns import Returns
from nbsafe.loader.worker.unwinding import Unwinding
from nbsafe.processes import patches as process_patches
from nbsafe.state import own_modules
from nbsafe.transport import finalizers
from nbsafe.transport.payload import Parcel
from nbsafe.workers import file_offsets, pokes
from nbsafe.workers.child import lifeline
from nbsafe.workers.child.output import Output

_SECONDS_TO_STOP = 2.0
HASHED = "any string"


@dataclass
class Loop:
    """torch's or torchdata's worker loop, with its arguments."""

    function: Callable[..., None]
    arguments: list[Any]
    board: Board
    # How often this iterator's workers have been started again after a death.
    restarts: int

    def run(
        self, output: Output, patches: Patches, unwinding: Unwinding, observer: Observer, *, is_forked: bool
    ) -> Returns:
        arguments, init = self.arguments, self.arguments[compat.INIT_FN]
        tell = functools.partial(output.event, "finding")

        def init_worker(number: int) -> None:
            with unwinding.setting_up():
                observer.set_up(
                    arguments[compat.COLLATE_FN], nothing if init is None else functools.partial(init, number)
                )

        before_sending = functools.partial(observer.after_batch, output.event)
        returns = Returns(
            arguments[compat.DATA_QUEUE], arguments[compat.DONE_EVENT], output, before_sending, is_forked=is_forked
        )
        arguments[compat.DATA_QUEUE], arguments[compat.INIT_FN] = returns, init_worker
        # torch's handlers would replace faulthandler's, and print less.
        patches.set(resolve_name("torch.utils.data._utils:signal_handling"), "_set_worker_signal_handlers", nothing)
        patches.set(sys.modules[self.function.__module__], "ExceptionWrapper", WorkerFailure)
        patches.on_undo(setattr, resolve_name("torch.utils.data._utils:worker"), "_worker_info", None)
        patches.set(process_patches, "is_a_loaders_worker", True)
        patches.set(generators, "watch_inside", observer.watch_inside)
        current_samples.track(patches, observer.dataset_in_code, self.board.slot(arguments[compat.WORKER_ID]))
        observer.restarts = self.restarts
        fetchers = resolve_name("torch.utils.data._utils:fetch")
        for cls in (fetchers._MapDatasetFetcher, fetchers._IterableDatasetFetcher):
            patches.set(cls, "fetch", functools.partialmethod(_fetch, unwinding, cls.fetch))
        Prompts(patches, output, arguments[compat.INDEX_QUEUE], arguments[compat.DONE_EVENT])
        collation.install(patches, tell)
        output.note_handlers()
        observer.begin()
        self.function(*arguments)
        observer.end(output.event)
        finalizers.drop_those_of_the_users()
        arguments.clear()
        return returns


def _fetch(fetcher: Any, unwinding: Unwinding, stock: Callable[[Any, Any], Any], indices: Any) -> Any:
    if isinstance(indices, errands.Seeded):  # It sees to the generators itself.
        current_samples.between_samples(None)
    current_samples.begin_batch()
    batch = unwinding.interruptibly(errands.fetch_or_run, stock, fetcher, indices)
    current_samples.end_batch()
    return batch


@dataclass
class Job:
    """For a warm worker. Calling it with its journal returns why the process must not serve again, if so."""

    loop: Loop
    parcel: Parcel | Any
    # torch 2.14 passes the dataset in a list of one, which its loop empties.
    is_boxed: bool
    # What HASHED hashes to in the kernel, if the dataset calls `hash`.
    kernels_hash: int | None
    # For each object that the payload measured, what to say if it arrives with another length.
    on_loss: list[Finding]
    # For the processes that the dataset starts.
    start_method: str
    # The kernel's log handlers, by their loggers' names. Each is given by its file, if it has one.
    log_files: dict[str, list[str | None]]

    def __call__(self, journal: int) -> str:
        patches = Patches()
        output = Output(journal, patches, whole_lines=True)
        unwinding = Unwinding(patches, self.loop.arguments[compat.DONE_EVENT])
        try:
            if (observer := self._load(output, unwinding)) is None:
                return "it could not load the dataset"
            multiprocessing.set_start_method(self.start_method, force=True)
            process_patches.install(patches, multiprocessing)
            _stand_in_for_handlers(self.log_files)
            returns = self.loop.run(output, patches, unwinding, observer, is_forked=False)
            if not returns.finish(_SECONDS_TO_STOP):
                return "its last batch was never read"
            resource_sharer.stop(_SECONDS_TO_STOP)
            return ""
        finally:
            patches.undo()

    def _load(self, output: Output, unwinding: Unwinding) -> Observer | None:
        arguments = self.loop.arguments
        # The loop will do this too. A thread pool that loading started would otherwise stay for good.
        torch.set_num_threads(1)
        try:
            with unwinding.setting_up():
                dataset, arguments[compat.COLLATE_FN], arguments[compat.INIT_FN], observer = self.parcel.open()
        except KeyboardInterrupt:
            return None
        except Exception as error:
            where = f"in DataLoader worker process {arguments[compat.WORKER_ID]}, while it was loading the dataset"
            output.event("failure", dumps(WorkerFailure(where=where + advice_on_loading(error)), is_forked=False))
            return None
        if receiver.current.is_read_only:
            # A write to a tensor is then a crash, which the kernel has to explain.
            output.event("read-only", None)
        arguments[compat.DATASET] = [dataset] if self.is_boxed else dataset
        if self.kernels_hash not in (None, hash(HASHED)):
            telling_hash = _telling_hash(output)
            for scope in origins.notebook.namespace, *(vars(sys.modules[name]) for name in own_modules.every_one()):
                scope.setdefault("hash", telling_hash)
        for position, *lengths in receiver.current.losses:
            finding = self.on_loss[position]
            output.event("finding", dataclasses.replace(finding, outcome=finding.outcome.format(*lengths)))
        return observer  # type: ignore[no-any-return]


def _stand_in_for_handlers(log_files: dict[str, list[str | None]]) -> None:
    """Give loggers handlers that never run, so that code which sets logging up once does not empty the log here."""
    for name, files in log_files.items():
        logger = logging.getLogger(name)
        if not logger.handlers:
            logger.handlers = [
                logging.FileHandler(file, delay=True) if file else logging.StreamHandler() for file in files
            ]


def run_forked(
    loop: Loop,
    observer: Observer,
    journal: int,
    folder: str,
    offsets: dict[int, tuple[int, int]],
    rewind: Callable[[], object],
) -> None:
    if loop.restarts:
        rewind()
    patches = Patches()
    unwinding = Unwinding(patches, loop.arguments[compat.DONE_EVENT])
    lifeline.tidy_when_terminated(folder)
    file_offsets.make_own(offsets)
    faulthandler.enable(journal)
    pokes.listen(journal)
    lifeline.use_folder(folder)
    lifeline.watch_parent(os.getppid(), folder)
    output = Output(journal, patches, whole_lines=True, is_forked=True)
    try:
        loop.run(output, patches, unwinding, observer, is_forked=True)
    finally:
        output.flush()


def _telling_hash(output: Output) -> Callable[[object], int]:
    told: set[tuple[str, int]] = set()

    def hash(value: object, /) -> int:
        caller = sys._getframe(1)
        place = caller.f_code.co_filename, caller.f_lineno
        parts = value if type(value) is tuple else (value,)
        # In `__hash__` the number only has to agree with this process's own dicts.
        if (
            place not in told
            and caller.f_code.co_name != "__hash__"
            and any(isinstance(p, (str, bytes)) for p in parts)
        ):
            told.add(place)
            output.event("finding", uncarried_state.string_hash(origins.place_in_any_file(*place)))
        return builtins.hash(value)

    return hash
