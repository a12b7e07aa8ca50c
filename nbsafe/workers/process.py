"""One warm process, as the kernel sees it: a worker, or the template from which workers are forked."""

from __future__ import annotations

import collections
import contextlib
import functools
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from multiprocessing import connection

from nbsafe.base import libraries
from nbsafe.base.modules import imported_by_workers
from nbsafe.base.reductions import nothing
from nbsafe.state import own_modules
from nbsafe.state.importlib_bootstrap import this_thread
from nbsafe.state.process_settings import Surroundings
from nbsafe.state.witness import witness
from nbsafe.workers import folders, starting
from nbsafe.workers.child import lifeline
from nbsafe.workers.journal import Journal
from nbsafe.workers.line import Line, Message
from nbsafe.workers.progress import StallWatch

# CUDA reads this one when it is first used, which may be in any job.
_READ_IN_A_JOB = ["CUDA_VISIBLE_DEVICES"]
_HASH_SEED = "PYTHONHASHSEED"
_SECONDS_TO_DIE, _SECONDS_TO_STALL = 1.0, 10.0


class Worker:
    """Starts the process, and keeps account of the messages that it has been sent."""

    def __init__(self, template: Template | None = None) -> None:
        self.template = template
        self.jobs_done = 0
        self.has_started = False
        self._watch: StallWatch | None = None
        # The keys of the tables that it may have built.
        self.tables: set[str] = set()
        self.idle_since = time.monotonic()
        self._first_environment: dict[str, str] = template._first_environment if template else dict(os.environ)
        # The values of the environment variables that its imports have read.
        self._read = _native_part(self._first_environment)
        # Each message that it has not answered yet, with the environment that the process then has.
        self._unanswered: collections.deque[tuple[Message, dict[str, str]]] = collections.deque()
        self.imported: set[str] = set(template.imported) if template else set()
        self.popen: subprocess.Popen[bytes] | starting.Forked
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as childs_ends:
            self.journal = Journal()
            on_failure.callback(self.journal.close)
            near_end, far_end = connection.Pipe()
            childs_ends.callback(far_end.close)
            self.line = Line(near_end)
            on_failure.callback(self.line.close)
            self._lifeline, far_lifeline = reversed(os.pipe())
            on_failure.callback(os.close, self._lifeline)
            childs_ends.callback(os.close, far_lifeline)
            self.folder = folders.name_folder()
            ends = starting.Ends(far_end.fileno(), far_lifeline, self.journal.descriptor, self.folder)
            if template:
                self.popen = template.fork(ends)
            else:
                self.popen = starting.new_interpreter(
                    ends, self._first_environment | {_HASH_SEED: _hash_seed()}, is_template=isinstance(self, Template)
                )
            on_failure.pop_all()
        self._is_closed = False
        self._unanswered.append((Message(("hello",)), {}))

    @property
    def pid(self) -> int:
        """Its process id, or 0 for one that the template has not forked yet."""
        return self.popen.pid

    def preload(self, modules: Iterable[str]) -> None:
        """Have it import those of these modules that it has not been asked for yet."""
        if new := [name for name in modules if name not in self.imported]:
            self.imported.update(new)
            packages = [*witness.snapshots, *witness.unseen]
            self.ask(
                "import",
                own_modules.libraries_off_the_path(packages),
                new,
                Surroundings.capture(),
                imported_by_workers(),
            )

    def start_job(self, job: bytes, descriptors: list[int], release: Callable[[], object]) -> None:
        authkey = bytes(multiprocessing.current_process().authkey)
        self.ask("job", job, authkey, descriptors=descriptors, release=release)

    def withdraw_job(self) -> bool:
        """Take the job back if the process is still busy with what came before, and return whether that worked."""
        if len(self._unanswered) - len(self.line.answers) < 2 or not self._unanswered[-1][0].withdraw():
            return False
        self._unanswered.pop()
        return True

    def ask(
        self, kind: str, *details: object, descriptors: Sequence[int] = (), release: Callable[[], object] = nothing
    ) -> None:
        """Send a message, without waiting. If the process has died, reading its replies finds that out."""
        message = Message((kind, *details), descriptors, release)
        self._unanswered.append((message, dict(os.environ) if kind in ("import", "job") else {}))
        self.line.send(message)

    def read_replies(self) -> tuple[int, str] | None:
        """Take what it has answered. If a job has ended, return its exit code, and any reason to retire it.

        Raises EOFError if no more answers can come.
        """
        is_broken = self.line.is_broken
        while self.line.answers:
            variables, ending = self.line.answers.popleft()
            _, environment = self._unanswered.popleft()
            self.has_started, self._watch = True, None
            if ending is not None:
                variables += _READ_IN_A_JOB
            self._read = {name: environment.get(name) for name in variables if environment} | self._read
            if ending is not None:
                self.jobs_done += 1
                return ending  # type: ignore[no-any-return]
        if is_broken:
            raise EOFError
        return None

    def importing(self) -> list[str]:
        """Return the modules that it, or the template that is to fork it, has still to import."""
        if self.template and not self.has_started:
            return self.template.importing()
        waiting = list(self._unanswered)[len(self.line.answers) :]
        return [name for message, _ in waiting if message.content[0] == "import" for name in message.content[2]]

    def is_dead(self) -> bool:
        """Return whether a process that has no job has ended."""
        try:
            self.read_replies()
        except EOFError:
            return True
        return self.popen.poll() is not None

    def is_stuck(self) -> bool:
        """Return whether a process that has no job owes an answer, and has long been doing nothing."""
        if not self._unanswered or not self.pid:
            return False
        self._watch = self._watch or StallWatch(_SECONDS_TO_STALL)
        return self._watch.is_stalled(self.pid)

    @property
    def is_warming_up(self) -> bool:
        return bool(self._unanswered)

    def outdated_variable(self) -> str | None:
        """Return an environment variable that the notebook has changed since this process's imports read it."""
        now, read = dict(os.environ), self._read | (self.template._read if self.template else {})
        changed = (name for name in (*read, *_native_part(now)) if now.get(name) != read.get(name))
        # Assigning this one does nothing to a Python that is running, and many notebooks do so for each fold.
        changed = (name for name in changed if name != _HASH_SEED)
        # What a library sets as it is imported, as OpenCV does its search path, came too late for the kernel too.
        if this_thread.is_importing:  # What an import has changed is known only at its end.
            return None
        return next((name for name in changed if (name, now.get(name)) not in witness.variables_set), None)

    def signal_to_end(self) -> None:
        with contextlib.suppress(OSError):
            self.popen.terminate()

    def end(self, *, with_its_programs: bool = False) -> None:
        if with_its_programs:
            lifeline.kill_programs_of(self.pid)
        self.signal_to_end()
        try:
            self.popen.wait(_SECONDS_TO_DIE)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self.popen.kill()
                self.popen.wait(5 * _SECONDS_TO_DIE)
        folders.remove_folders(self.folder)

    def close(self) -> None:
        """Let go of the kernel's ends, which in a forked child is all there is to do."""
        if not self._is_closed:
            self._is_closed = True
            for message, _ in self._unanswered:
                message.withdraw()
            self.line.close()
            self.journal.close()
            os.close(self._lifeline)
            if isinstance(self.popen, starting.Forked):
                self.popen.close()


class Template(Worker):
    """A process that imports, and never gets a job. `child/forking.py` is its other side."""

    def fork(self, ends: starting.Ends) -> starting.Forked:
        def ask_for_fork(reports: int) -> None:
            # The message may wait behind an import, and by then the worker may have been given up and closed.
            with contextlib.ExitStack() as closing:
                copies = []
                for descriptor in (ends.line, ends.lifeline, ends.journal, reports):
                    copies.append(os.dup(descriptor))
                    closing.callback(os.close, copies[-1])
                self.ask("fork", ends.folder, descriptors=copies, release=closing.pop_all().close)

        return starting.Forked(ask_for_fork)


@functools.cache
def _hash_seed() -> str:
    """Return the hash seed that the kernel was started with. If it had none, workers at least agree with each other."""
    import psutil

    return psutil.Process().environ().get(_HASH_SEED) or "42"


def _native_part(environment: dict[str, str]) -> dict[str, str | None]:
    return {name: value for name, value in environment.items() if name.startswith(libraries.READ_BY_NATIVE_CODE)}
