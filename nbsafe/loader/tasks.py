"""What each worker of an iterator has been asked for, and which of that it has in hand."""

from __future__ import annotations

import collections
import contextlib
import time
import weakref
from typing import Any, NamedTuple

from nbsafe.loader import board
from nbsafe.loader.board import Board
from nbsafe.loader.errands import Errand, Seeded
from nbsafe.loader.worker import current_samples

_SECONDS_BETWEEN_WEIGHINGS = 0.25


class Task(NamedTuple):
    """One batch. `number` is torch's, which counts from the start of the epoch."""

    number: int
    indices: Any
    # How many batches its worker had been asked for with this one.
    serial: int


class Tasks:
    """Listens in on the index queues, and reads the board."""

    def __init__(self, iterator: Any) -> None:
        workers = iterator._num_workers
        self.board = Board(workers)
        # A worker takes its tasks in order, and no more than this many are under way in all.
        self._sent = [collections.deque[Task](maxlen=iterator._prefetch_factor * workers + 1) for _ in range(workers)]
        # torch's requests to begin a later epoch that no persistent worker has answered yet.
        self.resumes: list[object] = []
        self.sizes: dict[int, int] = {}
        self._weighed_at = 0.0
        self._places: dict[int, tuple[tuple[int, int], float]] = {}

    def follow(self, worker: int, queue: Any) -> None:
        sent, resumes, alive = self._sent[worker], self.resumes, weakref.ref(queue)

        def put(message: Any, *args: Any, **options: Any) -> None:
            if type(message) is tuple:
                sent.append(Task(message[0], message[1], sent[-1].serial + 1 if sent else 1))
            elif is_a_resume(message):
                resumes.append(message)
            queue: Any = alive()
            type(queue).put(queue, message, *args, **options)

        queue.put = put

    def undelivered(self, iterator: Any) -> list[tuple[int, Task]]:
        """Return the tasks whose batches the iterator has not received, in order, each with its worker."""
        latest = {(worker, task.number): task for worker, sent in enumerate(self._sent) for task in sent}
        owed = ((info[0], number) for number, info in sorted(iterator._task_info.items()) if len(info) == 1)
        return [(worker, latest[worker, number]) for worker, number in owed]

    def in_hand(self, worker: int) -> tuple[Task | None, int]:
        """Return the task that a worker began last, and its place in it."""
        slot = self.board.slot(worker)
        return next((task for task in self._sent[worker] if task.serial == slot[board.BATCHES]), None), slot[
            board.PLACE
        ]

    def suspects(self, iterator: Any, dead: list[int]) -> set[int | None]:
        """Return the numbers of the batches on which these workers died, with None if one had begun none."""
        owed = {task.number for _, task in self.undelivered(iterator)}
        last = (self.in_hand(worker)[0] for worker in dead)
        found: set[int | None] = {task.number for task in last if task and task.number in owed}
        return found if all(self.board.slot(worker)[board.BATCHES] for worker in dead) else found | {None}

    def whereabouts(self, worker: int, iterator: Any) -> str:
        """Say where a worker is, as in " on sample 5 (cat.jpg)". It is empty if that is not known."""
        task, place = self.in_hand(worker)
        indices: Any = task and (task.indices.indices if isinstance(task.indices, Seeded) else task.indices)
        if task is None or place == board.AFTER_THE_BATCH or isinstance(indices, Errand) or iterator._dataset_kind:
            return ""
        with contextlib.suppress(Exception):  # Another library's iterator may send more than indices.
            if iterator._auto_collation and place < 0 and len(indices) > 1:
                return f" in the batch of {current_samples.listed(list(indices), 'sample')}"
            index = indices[max(place, 0)] if iterator._auto_collation else indices
            return f" on {current_samples.described(iterator._dataset, index)}"
        return ""

    def weigh(self, pids: list[int | None]) -> None:
        """Note each worker's memory now and then, since a dead one cannot be measured."""
        if (now := time.monotonic()) < self._weighed_at + _SECONDS_BETWEEN_WEIGHINGS:
            return
        import psutil

        self._weighed_at = now
        for worker, pid in enumerate(pids):
            with contextlib.suppress(psutil.Error):
                if pid and (size := psutil.Process(pid).memory_info().rss):
                    self.sizes[worker] = size

    def stuck_on_a_sample(self, seconds: float) -> int | None:
        """Return a worker that has been on one sample for this long, as far as repeated calls have seen."""
        now = time.monotonic()
        for worker in range(len(self._sent)):
            place: Any = tuple(self.board.slot(worker)[:2])
            if self._places.get(worker, [None])[0] != place:
                self._places[worker] = place, now
            elif place[board.BATCHES] and place[board.PLACE] >= 0 and now > self._places[worker][1] + seconds:
                return worker
        return None


def is_a_resume(message: object) -> bool:
    return type(message).__name__ == "_ResumeIteration"
