"""One worker of a loader, in the place of multiprocessing's `Popen`, so that waiting for it empties the result pipe."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbsafe.workers import folders
from nbsafe.workers.journal import Event, Journal

_SECONDS_TO_DIE = 1.0


class WorkerHandle:
    """A job on a warm worker. What it does not have itself, such as `poll` and `events`, is its lease's."""

    def __init__(self, popen: Any) -> None:
        self.popen = popen
        self.waiter: Callable[[WorkerHandle], None] | None = None
        # Makes the jobs of its epoch take their workers, for whoever asks which process this is.
        self.begin_all: Callable[[], None] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.popen, name)

    @property
    def pid(self) -> Any:
        if self.begin_all is not None:
            self.begin_all()
        return self.popen.pid

    def wait(self, timeout: float | None = None) -> Any:
        if self.waiter is not None:
            self.waiter(self)
        return self.poll()

    def close(self) -> None:
        self.terminate()

    def let_go(self) -> None:
        self.waiter = self.begin_all = None


class ForkedHandle(WorkerHandle):
    """A forked worker, which imports nothing ahead, and so has no job that could be withdrawn."""

    retirement = ""

    def __init__(self, popen: Any, journal: Journal, folder: str) -> None:
        super().__init__(popen)
        self._journal, self._folder = journal, folder

    def importing(self) -> list[str]:
        return []

    def withdraw(self) -> bool:
        return False

    def terminate(self) -> None:
        for end in (self.popen.terminate, self.popen.kill):
            if self.poll() is None:
                end()
                self.popen.wait(_SECONDS_TO_DIE)

    kill = terminate

    def events(self) -> list[Event]:
        return self._journal.read(to_the_end=self.returncode is not None)

    def let_go(self) -> None:
        super().let_go()
        self._journal.close()
        folders.remove_folders(self._folder)
