"""In a loader's worker: what goes on around torch's own loop, which runs unchanged."""

from __future__ import annotations

import builtins
import faulthandler
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import resource_sharer
from typing import Any

import torch

from nbsafe import compat, origins
from nbsafe.checks.rules import uncarried_state
from nbsafe.loader.worker import collation, current_samples
from nbsafe.loader.worker.batch_sending import Returns, dumps
from nbsafe.loader.worker.failures import WorkerFailure
from nbsafe.patching import Patches
from nbsafe.transport.payload import Parcel
from nbsafe.transport.reductions import nothing
from nbsafe.workers import file_offsets
from nbsafe.workers.child import lifeline
from nbsafe.workers.child.output import Output

_STANDARD_ERROR = 2
_SECONDS_TO_STOP = 2.0


@dataclass
class Loop:
    function: Callable[..., None]
    arguments: list[Any]
    most_lines: int

    def run(self, output: Output, patches: Patches, *, is_forked: bool) -> Returns:
        arguments = self.arguments
        returns = Returns(arguments[compat.DATA_QUEUE], arguments[compat.DONE_EVENT], output, is_forked=is_forked)
        arguments[compat.DATA_QUEUE] = returns
        # torch's handlers would replace faulthandler's, and print less.
        patches.set(compat.private("torch.utils.data._utils:signal_handling"), "_set_worker_signal_handlers", nothing)
        patches.set(sys.modules[self.function.__module__], "ExceptionWrapper", WorkerFailure)
        patches.on_undo(setattr, compat.private("torch.utils.data._utils:worker"), "_worker_info", None)
        current_samples.track(patches)
        collation.install(patches, lambda finding: output.event("finding", finding))
        output.note_handlers()
        self.function(*arguments)
        arguments.clear()
        return returns


@dataclass
class Job:
    """For a warm worker. Calling it returns why the process must not serve again, if so."""

    loop: Loop
    parcel: Parcel | Any
    # torch 2.14 passes the dataset in a list of one, which its loop empties.
    is_boxed: bool
    uses_hash: bool

    def __call__(self) -> str:
        patches = Patches()
        output = Output(_STANDARD_ERROR, self.loop.most_lines, patches)
        try:
            if not self._load(output):
                return "its job could not be loaded"
            returns = self.loop.run(output, patches, is_forked=False)
            if not returns.finish(_SECONDS_TO_STOP):
                return "its last batch was never read"
            resource_sharer.stop(_SECONDS_TO_STOP)
            return ""
        finally:
            patches.undo()

    def _load(self, output: Output) -> bool:
        arguments = self.loop.arguments
        # As the loop will. A thread pool that loading started would otherwise stay for good.
        torch.set_num_threads(1)
        try:
            dataset, arguments[compat.COLLATE_FN], arguments[compat.INIT_FN] = self.parcel.open()
        except Exception:
            where = f"in DataLoader worker process {arguments[compat.WORKER_ID]}, while it was loading the dataset"
            output.event("failure", dumps(WorkerFailure(where=where), is_forked=False))
            return False
        arguments[compat.DATASET] = [dataset] if self.is_boxed else dataset
        if self.uses_hash:
            origins.notebook.namespace.setdefault("hash", _telling_hash(output))
        return True


def run_forked(loop: Loop, journal: int, folder: str, offsets: dict[int, tuple[int, int]]) -> None:
    # The stop button signals the whole group. It is for the kernel to end the epoch.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    lifeline.tidy_when_terminated(folder)
    file_offsets.make_own(offsets)
    for stream in (1, _STANDARD_ERROR):
        os.dup2(journal, stream)
    faulthandler.enable(_STANDARD_ERROR)
    lifeline.use_folder(folder)
    lifeline.watch_parent(os.getppid(), folder)
    patches = Patches()
    output = Output(_STANDARD_ERROR, loop.most_lines, patches)
    try:
        loop.run(output, patches, is_forked=True)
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
            output.event("finding", uncarried_state.string_hash(origins.place(*place)))
        return builtins.hash(value)

    return hash
