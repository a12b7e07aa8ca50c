"""The main loop of a warm worker: import ahead, run a job, make sure that it left nothing, and wait again."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing import process, util
from typing import Any

from nbsafe.base.settings import settings
from nbsafe.state import own_modules
from nbsafe.state.process_settings import Surroundings
from nbsafe.transport import tables
from nbsafe.workers import channel, pokes
from nbsafe.workers.child import forking
from nbsafe.workers.child import lifeline as life
from nbsafe.workers.child.leftovers import Inspector


def serve(
    handle: int, kernel: int, folder: str, lifeline: int = -1, tracker: int = -1, is_template: bool = False
) -> None:
    # Ignoring the signal outright would be inherited by the programs that a job starts.
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform != "win32":
        from multiprocessing import resource_tracker

        resource_tracker._resource_tracker._fd = tracker  # type: ignore[attr-defined]
        # torch's manager of shared memory stays until the kernel has gone. If it held the tracker's pipe, a kernel
        # that waits for the tracker at exit, as Python 3.12.10 and later do, would wait for ever.
        for descriptor in (tracker, lifeline):
            os.set_inheritable(descriptor, False)
    sys.modules["__mp_main__"] = sys.modules["__main__"]
    ahead = _Ahead()
    try:
        if sys.platform != "win32" and is_template:
            handle, lifeline, folder = _serve_as_template(ahead, handle, lifeline)
        _serve_as_worker(ahead, handle, kernel, folder, lifeline)
    except (EOFError, OSError):
        life.leave(folder)


def _greeted(handle: int) -> Any:
    """Open the line, and tell the kernel that this process has started."""
    channel.send(line := channel.open_end(handle), ([], None))
    return line


class _Ahead:
    """The work that comes before any job, which a template and a worker do alike."""

    def __init__(self) -> None:
        self.inspector = Inspector()

    def do(self, kind: str, details: list[Any], watching: Callable[[], Any] = contextlib.nullcontext) -> None:
        if kind == "import":
            finder, modules = own_modules.Finder(details[0]), details[1]
            self._take_on(details[2])
            settings.import_modules = details[3]
            if sys.modules.keys() >= {*modules}:  # Looking at what an import has changed takes time too.
                return
            sys.meta_path.insert(0, finder)
            with self.inspector.working_ahead(), watching():
                for name in modules:
                    # A job that needs it imports it again, where the failure can be reported.
                    with contextlib.suppress(Exception, SystemExit):
                        importlib.import_module(name)
            sys.meta_path.remove(finder)
        elif kind == "keep":
            tables.keep_only(*details)

    def _take_on(self, surroundings: Surroundings) -> None:
        """Take on the kernel's environment and folder, where a library may look for settings as it is imported."""
        with contextlib.suppress(OSError):
            surroundings.apply()
        sys.path[:] = [entry for entry in surroundings.path if entry]


if sys.platform != "win32":

    def _serve_as_template(ahead: _Ahead, handle: int, lifeline: int) -> tuple[int, int, str]:
        """Import and fork on request. It returns only in a forked worker, with its line, lifeline and folder."""
        life.arm_last_resort(lifeline)
        line, forker = _greeted(handle), forking.Forker()
        while True:
            os.chdir(os.sep)
            forker.wait_for(line)
            try:
                kind, *details = channel.receive(line)
            except (EOFError, OSError):
                # Its workers see that too, and tidy up after themselves.
                os._exit(0)
            if kind == "fork" and (passed := forker.fork(channel.received)):
                break
            ahead.do(kind, details, forker.watching)
            channel.send(line, (ahead.inspector.variables_read(), None))
        line.close()
        os.close(lifeline)
        handle, lifeline, journal = passed
        for stream in (1, 2):
            os.dup2(journal, stream)
        os.close(journal)
        return handle, lifeline, details[0]


def _serve_as_worker(ahead: _Ahead, handle: int, kernel: int, folder: str, lifeline: int) -> None:
    # A job may point its standard error elsewhere, so the journal has a descriptor of its own.
    journal = os.dup(2)
    faulthandler.enable(journal)
    pokes.listen(journal)
    life.watch_parent(kernel if sys.platform == "win32" else os.getppid(), folder, lifeline)
    life.arm_last_resort(lifeline)
    line, inspector = _greeted(handle), ahead.inspector
    while True:
        # On Windows a process's working folder cannot be deleted or renamed.
        os.chdir(os.path.abspath(os.sep))
        kind, *details = channel.receive(line)
        ending = None
        if kind != "job":
            ahead.do(kind, details)
        else:
            ending = _run(inspector, kernel, folder, journal, *details)
        channel.send(line, (inspector.variables_read(), ending))
        inspector.prepare_for_next_job()


def _run(inspector: Inspector, parent: int, folder: str, journal: int, job: bytes, authkey: bytes) -> tuple[int, str]:
    inspector.before_job()
    try:
        multiprocessing.current_process().authkey = authkey
        identity, work = pickle.loads(job)
        _become(parent, folder, authkey, *identity)
        with life.in_the_group_of(parent, folder):
            reason = work(journal) or ""
        for stream in (1, 2):
            os.dup2(journal, stream)
        del work
        util._run_finalizers()  # type: ignore[attr-defined]
        with contextlib.suppress(OSError):
            os.rmdir(folder)
        return 0, reason or inspector.after_job()
    except SystemExit as exit:
        return exit.code if isinstance(exit.code, int) else int(exit.code is not None), "the dataset called exit()"
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        return 1, "it failed during an epoch"


def _become(parent: int, folder: str, authkey: bytes, name: str, identity: Any, config: Any, parent_name: str) -> None:
    """Make `current_process()` and `parent_process()` answer as in a process that was started for this job."""
    current: Any = multiprocessing.current_process()
    current.name, current._identity = name, identity
    current._config = config
    life.use_folder(folder)
    current.authkey = authkey
    vars(process)["_parent_process"] = process._ParentProcess(parent_name, parent, None)  # type: ignore[attr-defined]
