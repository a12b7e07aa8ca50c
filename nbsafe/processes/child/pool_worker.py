"""In a `Pool`'s worker: keep a note of the task in hand where the parent can read it, and send only errors that
load.
"""

from __future__ import annotations

import itertools
import pickletools
import traceback
from collections.abc import Callable
from typing import Any

from nbsafe.base.findings import NbSafeError

# What a worker's note says in its first place. The job and the task's number in it follow.
IDLE, READING, WORKING, DONE = range(4)


def run(
    stock: Callable[..., None],
    note: Any,
    pickler: Any,
    tasks: Any,
    results: Any,
    initializer: Any,
    initargs: Any,
    *rest: Any,
) -> None:
    tasks, results = _Tasks(tasks, results, note, pickler), _Results(results, note, pickler)
    try:
        if initializer is not None:
            initializer(*initargs)
    except Exception:
        # The pool would replace this worker for ever, and its caller would wait as long.
        error = NbSafeError(f"The pool's initializer raised:\n{traceback.format_exc()}")
        while (task := tasks.get()) is not None:
            results.put((*task[:2], (False, error)))
    else:
        stock(tasks, results, None, (), *rest)
    note[0] = DONE


def task_in(message: bytes) -> tuple[int, int]:
    """Return the job and the number of a task or a result that cannot be loaded.

    They are the first two numbers in its pickle.
    """
    job, number = itertools.islice((value for code, value, _ in pickletools.genops(message) if "INT" in code.name), 2)
    return int(job or 0), int(number or 0)


class _Tasks:
    """Takes the place of a pool's task queue. It notes the task in hand, and fails one that cannot be loaded."""

    def __init__(self, queue: Any, results: Any, note: Any, pickler: Any) -> None:
        self._queue, self._results, self._note, self._pickler = queue, results, note, pickler
        self._writer = queue._writer

    def get(self) -> Any:
        while True:
            with self._queue._rlock:
                self._note[0] = READING
                message = self._queue._reader.recv_bytes()
                self._note[0] = IDLE
            try:
                task = self._pickler.loads(message)
            except Exception:
                error = NbSafeError(f"A pool's worker could not load its task:\n{traceback.format_exc()}")
                self._results.put((*task_in(message), (False, error)))
                continue
            if task is not None:
                self._note[:] = WORKING, task[0], task[1]
            return task


class _Results:
    """Takes the place of a pool's result queue."""

    def __init__(self, queue: Any, note: Any, pickler: Any) -> None:
        self._queue, self._note, self._pickler, self._reader = queue, note, pickler, queue._reader

    def put(self, message: tuple[int, int, tuple[bool, Any]]) -> None:
        has_succeeded, outcome = message[2]
        if not has_succeeded and isinstance(error := getattr(outcome, "exc", None), BaseException):
            try:
                self._pickler.loads(self._pickler.dumps(error))
            except TypeError:
                outcome.exc = _WithoutInit(error)
            except Exception:  # The pool reports one that cannot be pickled at all.
                pass
        self._queue.put(message)
        self._note[0] = IDLE


class _WithoutInit:
    """Loads as the error, of its own class, though that class's `__init__` wants other arguments than its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _error_of, (type(self._error), self._error.args), vars(self._error) or None


def _error_of(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    return error
