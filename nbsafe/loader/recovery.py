"""Go on with an epoch after a worker has died.

A dead worker may hold the result queue's lock, or have left half a message in it. So nothing of the old workers is used
again: the iterator gets new queues and new workers, and those are asked for the batches that have not come. torch's own
count of the batches stays as it is, so each comes once and in its order.
"""

from __future__ import annotations

import multiprocessing
import queue
import threading
from collections.abc import Callable
from typing import Any

from nbsafe.base import compat, introspect
from nbsafe.base.settings import settings
from nbsafe.checks.subject import Subject, is_trial
from nbsafe.loader.launching import ForkedLaunch, WarmLaunch

# It holds the dataset, and so is kept on the iterator. The supervisor must not keep a dataset alive.
RECOVERY = "_nbsafe_recovery"


def is_possible(iterator: Any, subject: Subject) -> bool:
    """A stream cannot be taken up in the middle, and another library's iterator talks to its workers in its own way."""
    is_torchs = introspect.package_name(introspect.class_attribute(type(iterator), "_next_data")) == "torch"
    return bool(settings.max_worker_deaths) and is_torchs and not subject.is_stream and not is_trial(subject.loader)


class Recovery:
    """All that it takes to start an iterator's workers again."""

    def __init__(self, launch: WarmLaunch | ForkedLaunch, method: str, stock_start: Callable[[Any], None]) -> None:
        self.launch, self.stock_start, self._context = launch, stock_start, multiprocessing.get_context(method)
        # For each worker: its class of process, its loop and its arguments.
        self._recipes: list[tuple[Any, Any, list[Any]]] = []
        self._pinning: tuple[Any, list[Any]] | None = None
        self._deaths = 0
        # The numbers of the batches on which a worker has died in this epoch. None stands for a worker's start.
        self._suspects: set[int | None] = set()

    def note_worker(self, process: Any) -> None:
        if not self.launch.restarts:
            arguments = list(process._args)
            # The queues are to be closed along with their workers.
            for position in (compat.INDEX_QUEUE, compat.DATA_QUEUE, compat.DONE_EVENT):
                arguments[position] = None
            self._recipes.append((type(process), process._target, arguments))

    def note_pin_thread(self, thread: Any) -> None:
        if self._pinning is None and hasattr(thread, "_args"):
            self._pinning = thread._target, [None, None, *thread._args[2:]]

    def begin_epoch(self) -> None:
        self._deaths = 0
        self._suspects.clear()

    def objection(self, iterator: Any, deaths: int, suspects: set[int | None]) -> str:
        """Count these deaths. Say why the epoch must end, or return nothing if it may go on."""
        self._deaths += deaths
        again, self._suspects = suspects & self._suspects, suspects | self._suspects
        if again:
            return "It is the second time that a worker has died " + (
                "as it started." if None in again else "on this batch."
            )
        if self._deaths > settings.max_worker_deaths:
            return (
                f"That makes {self._deaths} dead workers in this epoch. `%config NbSafe.max_worker_deaths` allows more."
            )
        return "The thread that pins memory is gone." if iterator._pin_memory and not self._pinning else ""

    def renew_queues(self, iterator: Any) -> None:
        """Put an iterator that was shut down back to where its `__init__` stood before the first worker."""
        iterator._worker_result_queue = iterator._data_queue = self._context.Queue()
        iterator._workers_done_event, iterator._index_queues, iterator._workers = self._context.Event(), [], []
        iterator._workers_status, iterator._shutdown = [True] * len(self._recipes), False
        vars(iterator).pop("_pin_memory_thread", None)

    def start_again(self, iterator: Any, start: Callable[[Any], None]) -> None:
        """Start an iterator's workers and its pin thread, as its `__init__` did."""
        self.launch.restarts += 1
        results = iterator._worker_result_queue
        for cls, loop, given in self._recipes:
            arguments = given.copy()
            arguments[compat.INDEX_QUEUE] = indices = self._context.Queue()
            arguments[compat.DATA_QUEUE], arguments[compat.DONE_EVENT] = results, iterator._workers_done_event
            # With the old seed, new workers would repeat the augmentation of the epoch's first batches.
            arguments[compat.BASE_SEED] += self.launch.restarts * len(self._recipes)
            indices.cancel_join_thread()
            start(process := cls(target=loop, args=tuple(arguments), daemon=True))
            iterator._index_queues.append(indices)
            iterator._workers.append(process)
        if self._pinning:
            iterator._data_queue, iterator._pin_memory_thread_done_event = queue.Queue(), threading.Event()
            loop, (_, _, device, _, *rest) = self._pinning
            given = [results, iterator._data_queue, device, iterator._pin_memory_thread_done_event, *rest]
            (thread := threading.Thread(target=loop, args=given, daemon=True)).start()
            iterator._pin_memory_thread = thread
