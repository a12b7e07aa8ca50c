"""One worker process, as the kernel sees it."""

from __future__ import annotations

import collections
import contextlib
import json
import multiprocessing
import os
import pickle
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from multiprocessing import connection, spawn, util
from pathlib import Path
from typing import Any

from nbsafe import compat
from nbsafe.state.process_settings import Surroundings
from nbsafe.workers import channel, folders
from nbsafe.workers.journal import Journal

_BOOT = (
    "import json, sys; options = json.loads(sys.argv.pop()); sys.path[:] = options.pop('path'); "
    "from nbsafe.workers.child.serve import serve; serve(**options)"
)
# Compiled code reads these as it loads, unseen by Python.
_READ_BY_NATIVE_CODE = (
    *("LD_", "DYLD_", "PYTHON", "LC_", "LANG", "OMP_", "MKL_", "OPENBLAS_", "CUDA_VISIBLE", "TORCH_", "ATEN_"),
    *("HDF5_", "GDAL_", "PROJ_", "OPENCV_", "NPY_"),
)
# The kernel's own cannot be read. With one seed, at least its workers agree with each other in every epoch.
_HASH_SEED = str(secrets.randbelow(2**32 - 1) + 1)
_SECONDS_TO_DIE = 1.0


class Worker:
    def __init__(self) -> None:
        self.jobs_done = 0
        self.idle_since = time.monotonic()
        # The values of the environment variables that its imports have read.
        self._read = _native_part(first := dict(os.environ))
        self._first_environment = first
        # For each message that it has not answered yet, the environment that it then has.
        self._unanswered: collections.deque[dict[str, str]] = collections.deque()
        self._imported: set[str] = set()
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as childs_ends:
            self.journal = Journal()
            on_failure.callback(self.journal.close)
            self.line, far_end = connection.Pipe()
            on_failure.callback(self.line.close)
            childs_ends.callback(far_end.close)
            self._lifeline, far_lifeline = os.pipe()[::-1]
            on_failure.callback(os.close, self._lifeline)
            childs_ends.callback(os.close, far_lifeline)
            self.folder = folders.name_folder()
            self.popen = self._launch(far_end.fileno(), far_lifeline)
            on_failure.pop_all()
        self.pid = self.popen.pid
        self._is_closed = False

    def _launch(self, line: int, far_lifeline: int) -> subprocess.Popen[bytes]:
        home = str(Path(__file__).parents[2])
        path = [entry for entry in sys.path if isinstance(entry, str) and entry]
        options = {"path": [*path, home], "handle": line, "parent": os.getpid(), "folder": self.folder}
        environment = {"PYTHONHASHSEED": _HASH_SEED} | self._first_environment
        executable = os.fsdecode(spawn.get_executable())
        platform: dict[str, Any]
        if sys.platform == "win32":
            if os.path.normcase(executable) == os.path.normcase(sys.executable):
                # A virtual environment's python.exe is a launcher, and its child would be the real worker.
                executable, environment["__PYVENV_LAUNCHER__"] = compat.private("sys:_base_executable"), sys.executable
            os.set_handle_inheritable(line, True)
            inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [line]})
            flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
            platform = {"startupinfo": inherited, "creationflags": flags}
        else:
            from multiprocessing import resource_tracker

            tracker = resource_tracker.getfd()
            options |= {"lifeline": far_lifeline, "tracker": tracker}
            # In a group of its own the stop button, which signals the kernel's, does not reach it as it starts. A session of
            # its own would also change its share of the cores, which Linux divides among sessions first.
            platform = {"pass_fds": (line, far_lifeline, tracker), "process_group": 0}
        flags_of_kernel = util._args_from_interpreter_flags()  # type: ignore[attr-defined]
        return subprocess.Popen(
            [executable, *flags_of_kernel, "-P", "-c", _BOOT, json.dumps(options)],
            stdin=subprocess.DEVNULL,
            stdout=self.journal.descriptor,
            stderr=self.journal.descriptor,
            env=environment,
            **platform,
        )

    def preload(self, modules: Iterable[str]) -> None:
        if new := [name for name in modules if name not in self._imported]:
            self._imported.update(new)
            # Only what has changed, since a Windows pipe holds 8 KB and the worker may not be reading yet.
            surroundings, first = Surroundings.capture(), self._first_environment
            removed = first.keys() - surroundings.environment.keys()
            surroundings.environment = dict(surroundings.environment.items() - first.items())
            with contextlib.suppress(OSError):
                self._ask("import", new, surroundings, removed)

    def load_ahead(self, make: Callable[[channel.Passing], object]) -> None:
        """Have it unpickle what `make` returns, for what that leaves there."""
        passing = channel.Passing()
        pickled = pickle.dumps(make(passing))
        with contextlib.suppress(OSError):
            self._ask("load", pickled, descriptors=passing.descriptors)

    def ping(self) -> None:
        with contextlib.suppress(OSError):
            self._ask("ping")

    def start_job(self, job: bytes, descriptors: list[int]) -> None:
        self._ask("job", job, bytes(multiprocessing.current_process().authkey), descriptors=descriptors)

    def _ask(self, kind: str, *details: object, descriptors: list[int] | None = None) -> None:
        self._unanswered.append(dict(os.environ) if kind in ("import", "job") else {})
        channel.send(self.line, (kind, *details), descriptors)

    def read_replies(self) -> tuple[int, str] | None:
        """If a job has ended: its exit code, and why the process must not serve again, if so."""
        while not self._is_closed and self.line.poll():
            variables, ending = channel.receive(self.line)
            environment = self._unanswered.popleft()
            self._read = {name: environment.get(name) for name in variables if environment} | self._read
            if ending is not None:
                self.jobs_done += 1
                return ending  # type: ignore[no-any-return]
        return None

    @property
    def is_warming_up(self) -> bool:
        return bool(self._unanswered)

    def outdated_variable(self, now: dict[str, str]) -> str | None:
        """An environment variable that the kernel has changed since this process's imports read it."""
        return next((name for name in (*self._read, *_native_part(now)) if now.get(name) != self._read.get(name)), None)

    def signal_to_end(self) -> None:
        self._signal(signal.SIGTERM)

    def end(self, *, with_its_programs: bool = False) -> None:
        import psutil

        with contextlib.suppress(psutil.Error):
            for program in psutil.Process(self.pid).children(recursive=True) if with_its_programs else ():
                program.kill()
        self._signal(signal.SIGTERM)
        try:
            self.popen.wait(_SECONDS_TO_DIE)
        except subprocess.TimeoutExpired:
            self._signal(getattr(signal, "SIGKILL", signal.SIGTERM))
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(5 * _SECONDS_TO_DIE)
        folders.remove_folders(self.folder)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self.popen.terminate()
            elif self.popen.returncode is None:
                os.kill(self.pid, number)

    def close(self) -> None:
        """Let go of the kernel's ends, which in a forked child is all there is to do."""
        if not self._is_closed:
            self._is_closed = True
            self.line.close()
            self.journal.close()
            os.close(self._lifeline)


def _native_part(environment: dict[str, str]) -> dict[str, str | None]:
    return {name: value for name, value in environment.items() if name.startswith(_READ_BY_NATIVE_CODE)}
