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
from multiprocessing import process, util
from typing import Any

from nbsafe.state.process_settings import Surroundings
from nbsafe.workers import channel, pokes
from nbsafe.workers.child import lifeline as life
from nbsafe.workers.child.leftovers import Inspector


def serve(handle: int, parent: int, folder: str, lifeline: int | None = None, tracker: int | None = None) -> None:
    # Ignoring the signal outright would be inherited by the programs that a job starts.
    signal.signal(signal.SIGINT, lambda *_: None)
    # A job may point its standard error elsewhere, so the journal has a descriptor of its own.
    journal = os.dup(2)
    faulthandler.enable(journal)
    pokes.listen(journal)
    life.watch_parent(parent, folder)
    if lifeline is not None and tracker is not None:
        from multiprocessing import resource_tracker

        life.arm_last_resort(lifeline)
        resource_tracker._resource_tracker._fd = tracker  # type: ignore[attr-defined]
    sys.modules["__mp_main__"] = sys.modules["__main__"]
    first_environment = dict(os.environ)
    line, inspector = channel.open_end(handle), Inspector()
    try:
        while True:
            # On Windows a process's working folder cannot be deleted or renamed.
            os.chdir(os.path.abspath(os.sep))
            kind, *details = channel.receive(line)
            ending = _run(inspector, parent, folder, journal, *details) if kind == "job" else None
            if kind == "import":
                _import(inspector, first_environment, *details)
            elif kind == "load":
                _load(inspector, *details)
            channel.send(line, (inspector.variables_read(), ending))
            inspector.prepare_for_next_job()
    except (EOFError, OSError):
        life.leave(folder)


def _import(
    inspector: Inspector, first: dict[str, str], modules: list[str], surroundings: Surroundings, removed: set[str]
) -> None:
    surroundings.environment = {name: first[name] for name in first.keys() - removed} | surroundings.environment
    # A library may look for its settings in the environment or the folder as it is imported.
    with contextlib.suppress(OSError):
        surroundings.apply()
    sys.path[:] = [entry for entry in surroundings.path if entry]
    with inspector.working_ahead():
        for name in modules:
            # A job that needs it imports it again, where the failure can be reported.
            with contextlib.suppress(Exception):
                importlib.import_module(name)


def _load(inspector: Inspector, pickled: bytes) -> None:
    with inspector.working_ahead(), contextlib.suppress(Exception):
        pickle.loads(pickled)


def _run(inspector: Inspector, parent: int, folder: str, journal: int, job: bytes, authkey: bytes) -> tuple[int, str]:
    inspector.before_job()
    try:
        multiprocessing.current_process().authkey = authkey
        identity, work = pickle.loads(job)
        _become(parent, folder, authkey, *identity)
        with life.in_the_group_of(parent):
            reason = work(journal) or ""
        for stream in (1, 2):
            os.dup2(journal, stream)
        del work
        util._run_finalizers()  # type: ignore[attr-defined]
        with contextlib.suppress(OSError):
            os.rmdir(folder)
        return 0, reason or inspector.after_job()
    except SystemExit as exit:
        return exit.code if isinstance(exit.code, int) else int(exit.code is not None), "its job called exit()"
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        return 1, "its job failed"


def _become(parent: int, folder: str, authkey: bytes, name: str, identity: Any, config: Any, parent_name: str) -> None:
    """Make `current_process()` and `parent_process()` answer as in a process that was started for this job."""
    current: Any = multiprocessing.current_process()
    current.name, current._identity = name, identity
    current._config = config
    life.use_folder(folder)
    current.authkey = authkey
    vars(process)["_parent_process"] = process._ParentProcess(parent_name, parent, None)  # type: ignore[attr-defined]
