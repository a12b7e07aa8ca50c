"""The two ways in which a warm process comes to be: a new interpreter, or a fork of the template."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import connection, spawn, util
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from nbsafe.base import compat
from nbsafe.workers.child.forking import NUMBER

# Windows has no name for it.
_SIGKILL = 9
_BOOT = (
    "import json, sys; options = json.loads(sys.argv.pop()); sys.path[:] = options.pop('path'); "
    "from nbsafe.workers.child.serve import serve; serve(**options)"
)


@dataclass(frozen=True)
class Ends:
    """What the new process gets: its ends of the line and the lifeline, its journal, and its temporary folder."""

    line: int
    lifeline: int
    journal: int
    folder: str


def new_interpreter(ends: Ends, environment: dict[str, str], *, is_template: bool) -> subprocess.Popen[bytes]:
    """Start a Python that runs `child/serve.py`."""
    home = str(Path(__file__).parents[2])
    path = [entry for entry in sys.path if isinstance(entry, str) and entry]
    options = {"path": [*path, home], "handle": ends.line, "kernel": os.getpid(), "folder": ends.folder}
    executable = os.fsdecode(spawn.get_executable())
    platform: dict[str, Any]
    if sys.platform == "win32":
        if os.path.normcase(executable) == os.path.normcase(sys.executable):
            # A virtual environment's python.exe is a launcher, and its child would be the real worker.
            executable = resolve_name("sys:_base_executable")
            environment = environment | {"__PYVENV_LAUNCHER__": sys.executable}
        os.set_handle_inheritable(ends.line, True)
        inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [ends.line]})
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        platform = {"startupinfo": inherited, "creationflags": flags}
    else:
        from multiprocessing import resource_tracker

        with compat.without_debugger():
            tracker = resource_tracker.getfd()
        options |= {"lifeline": ends.lifeline, "tracker": tracker, "is_template": is_template}
        # In a group of its own the stop button, which signals the kernel's, does not reach it as it starts. A
        # session of its own would also change its share of the cores, which Linux divides among sessions first.
        platform = {"pass_fds": (ends.line, ends.lifeline, tracker), "process_group": 0}
    flags_of_kernel = util._args_from_interpreter_flags()  # type: ignore[attr-defined]
    with compat.without_debugger():
        return subprocess.Popen(
            [executable, *flags_of_kernel, "-P", "-c", _BOOT, json.dumps(options)],
            stdin=subprocess.DEVNULL,
            stdout=ends.journal,
            stderr=ends.journal,
            env=environment,
            **platform,
        )


class Forked:
    """Plays `subprocess.Popen` for a child of the template, which writes its pid and then its exit code to a pipe."""

    def __init__(self, ask_for_fork: Callable[[int], None]) -> None:
        # It stays 0 until the template has got round to the fork.
        self.pid = 0
        self.returncode: int | None = None
        reports, far_end = connection.Pipe(duplex=False)
        with far_end:
            ask_for_fork(far_end.fileno())
        self._reports = reports

    def poll(self, seconds: float = 0) -> int | None:
        """Return the exit code if there is one, having waited up to `seconds` for the first report."""
        while self.returncode is None and connection.wait([self._reports], seconds):
            seconds = 0
            if not (report := os.read(self._reports.fileno(), NUMBER.size)):
                # The template is gone, or will not fork. Nobody could tell of this process's end any more.
                self.kill()
                self.returncode = -_SIGKILL
            elif self.pid:
                (self.returncode,) = NUMBER.unpack(report)
            else:
                (self.pid,) = NUMBER.unpack(report)
        return self.returncode

    def wait(self, timeout: float) -> int | None:
        """Wait for its end, unless it is not forked yet. Such a one will find its line closed, and leave."""
        deadline = time.monotonic() + timeout
        while self.poll() is None and self.pid:
            if (left := deadline - time.monotonic()) <= 0:
                raise subprocess.TimeoutExpired("a worker", timeout)
            self.poll(left)
        return self.returncode

    def terminate(self) -> None:
        if self.poll() is None:
            self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(_SIGKILL)

    def _signal(self, number: int) -> None:
        if self.pid > 0 and self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def close(self) -> None:
        self.returncode = self.returncode or 0
        self._reports.close()
