"""One warm process, as the kernel sees it: a worker, or the template from which workers are forked."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import os
import subprocess
import time
from collections.abc import Iterable
from multiprocessing import connection

from nbsafe import libraries
from nbsafe.state import own_modules
from nbsafe.state.importlib_bootstrap import this_thread
from nbsafe.state.process_settings import Surroundings
from nbsafe.state.witness import witness
from nbsafe.workers import channel, folders, starting
from nbsafe.workers.child import lifeline
from nbsafe.workers.journal import Journal
from nbsafe.workers.progress import StallWatch

# CUDA reads this one when it is first used, which may be in any job.
_READ_IN_A_JOB = ["CUDA_VISIBLE_DEVICES"]
# The kernel's own hash seed cannot be read. With a fixed one, its workers at least agree with each other in every
# epoch. This is the seed that notebooks most often set after their imports, which then costs no new workers.
_DEFAULTS = {"PYTHONHASHSEED": "42"}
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
        self._first_environment: dict[str, str] = template._first_environment if template else _environment()
        # The values of the environment variables that its imports have read.
        self._read = _native_part(self._first_environment)
        # For each message that it has not answered yet: its kind, and the environment that the process then has.
        self._unanswered: collections.deque[tuple[str, dict[str, str]]] = collections.deque()
        self.imported: set[str] = set(template.imported) if template else set()
        self.popen: subprocess.Popen[bytes] | starting.Forked
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as childs_ends:
            self.journal = Journal()
            on_failure.callback(self.journal.close)
            self.line, far_end = connection.Pipe()
            on_failure.callback(self.line.close)
            childs_ends.callback(far_end.close)
            self._lifeline, far_lifeline = reversed(os.pipe())
            on_failure.callback(os.close, self._lifeline)
            childs_ends.callback(os.close, far_lifeline)
            self.folder = folders.name_folder()
            ends = starting.Ends(far_end.fileno(), far_lifeline, self.journal.descriptor, self.folder)
            if template:
                self.popen = template.fork(ends)
            else:
                self.popen = starting.new_interpreter(
                    ends, self._first_environment, is_template=isinstance(self, Template)
                )
            on_failure.pop_all()
        self._is_closed = False
        self.ask("ping")

    @property
    def pid(self) -> int:
        """Its process id, or 0 for one that the template has not forked yet."""
        return self.popen.pid

    def preload(self, modules: Iterable[str]) -> None:
        """Have it import those of these modules that it has not been asked for yet."""
        if new := [name for name in modules if name not in self.imported]:
            self.imported.update(new)
            # Only what has changed, since a Windows pipe holds 8 KB and the worker may not be reading yet.
            surroundings, first = Surroundings.capture(), self._first_environment
            removed = first.keys() - surroundings.environment.keys()
            surroundings.environment = dict(surroundings.environment.items() - first.items())
            packages = [*witness.snapshots, *witness.unseen]
            self.ask("import", own_modules.libraries_off_the_path(packages), new, surroundings, removed)

    def start_job(self, job: bytes, descriptors: list[int]) -> None:
        self._send("job", job, bytes(multiprocessing.current_process().authkey), descriptors=descriptors)

    def withdraw_job(self) -> bool:
        """Take the job back if the process is still busy with what came before, and return whether that worked."""
        if not self._is_busy_before_its_job():
            return False
        # The process looks for this before it begins a job. If it is still busy now, it is sure to see it.
        self.ask("withdrawn")
        if is_withdrawn := self._is_busy_before_its_job():
            self._unanswered[-2] = "withdrawn job", {}
        return is_withdrawn

    def _is_busy_before_its_job(self) -> bool:
        while self._unanswered and self._unanswered[0][0] != "job" and self.line.poll():
            self._read_reply()
        return bool(self._unanswered) and self._unanswered[0][0] != "job"

    def ask(self, kind: str, *details: object, descriptors: list[int] | None = None) -> None:
        # If the process has died, reading its replies finds that out.
        with contextlib.suppress(OSError):
            self._send(kind, *details, descriptors=descriptors)

    def _send(self, kind: str, *details: object, descriptors: list[int] | None = None) -> None:
        self._unanswered.append((kind, _environment() if kind in ("import", "job") else {}))
        channel.send(self.line, (kind, *details), descriptors)

    def read_replies(self) -> tuple[int, str] | None:
        """Read what it has answered. If a job has ended, return its exit code, and any reason to retire it."""
        while not self._is_closed and self.line.poll():
            if (ending := self._read_reply()) is not None:
                self.jobs_done += 1
                return ending
        return None

    def _read_reply(self) -> tuple[int, str] | None:
        variables, ending = channel.receive(self.line)
        kind, environment = self._unanswered.popleft()
        self.has_started, self._watch = True, None
        if kind == "job":
            variables += _READ_IN_A_JOB
        self._read = {name: environment.get(name) for name in variables if environment} | self._read
        return ending if kind == "job" else None

    def is_dead(self) -> bool:
        """Return whether a process that has no job has ended."""
        try:
            self.read_replies()
        except (EOFError, OSError):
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
        now, read = _environment(), self._read | (self.template._read if self.template else {})
        changed = (name for name in (*read, *_native_part(now)) if now.get(name) != read.get(name))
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
            self.line.close()
            self.journal.close()
            os.close(self._lifeline)
            if isinstance(self.popen, starting.Forked):
                self.popen.close()


class Template(Worker):
    """A process that imports, and never gets a job. `child/forking.py` is its other side."""

    def fork(self, ends: starting.Ends) -> starting.Forked:
        passed = [ends.line, ends.lifeline, ends.journal]
        return starting.Forked(lambda reports: self.ask("fork", ends.folder, descriptors=[*passed, reports]))


def _environment() -> dict[str, str]:
    return _DEFAULTS | dict(os.environ)


def _native_part(environment: dict[str, str]) -> dict[str, str | None]:
    return {name: value for name, value in environment.items() if name.startswith(libraries.READ_BY_NATIVE_CODE)}
