"""In a worker: end when the kernel does, even if the kernel is killed and the worker is busy."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import multiprocessing
import os
import select
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

_CHECK_SECONDS = 0.25


def use_folder(folder: str) -> None:
    """Make the temporary folder for the socket through which tensors' descriptors go to the kernel."""
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    # If it cannot be made, multiprocessing looks for a place of its own.
    with contextlib.suppress(OSError):
        if sys.platform != "win32":
            os.mkdir(folder, 0o700)
            config["tempdir"] = folder


def watch_parent(parent: int, folder: str, lifeline: int = -1) -> None:
    """Leave, and take the worker's temporary folder along, once the parent is gone or the lifeline is closed."""

    def watch() -> None:
        if sys.platform == "win32":
            import _winapi

            with contextlib.suppress(OSError):  # it is gone already
                _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent), _winapi.INFINITE)
        else:
            closing = select.poll()
            if lifeline >= 0:
                closing.register(lifeline, select.POLLIN)
            while os.getppid() == parent and not closing.poll(_CHECK_SECONDS * 1000):
                pass
        leave(folder)

    threading.Thread(target=watch, name="nbsafe-lifeline", daemon=True).start()


def tidy_when_terminated(folder: str) -> None:
    """Remove the folder on SIGTERM. A kernel that is restarted terminates its children, and may then be killed."""
    signal.signal(signal.SIGTERM, functools.partial(_tidy, folder))
    _keep_handler_from_forks()


def _tidy(folder: str, number: int, frame: object) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


@functools.cache
def _keep_handler_from_forks() -> None:
    """Let SIGTERM simply end a process that this one forks, such as a pool's worker.

    Python drops a signal that reaches its handler just after a fork, and the pool would then wait for ever. So the
    signal is held back until the handler is gone.
    """
    if sys.platform == "win32":
        return
    forking = threading.local()

    def hold() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def let_through() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def drop_handler() -> None:
        if getattr(signal.getsignal(signal.SIGTERM), "func", None) is _tidy:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        let_through()

    os.register_at_fork(before=hold, after_in_parent=let_through, after_in_child=drop_handler)


@contextlib.contextmanager
def in_the_group_of(parent: int, folder: str) -> Iterator[None]:
    """Join the kernel's process group for the block, so that the stop button reaches a job and its programs."""
    if sys.platform == "win32":
        yield
        return
    with contextlib.suppress(OSError):
        os.setpgid(0, os.getpgid(parent))
    tidy_when_terminated(folder)
    try:
        yield
    finally:
        os.setpgid(0, 0)


def programs_of(pid: int) -> list[Any]:
    """Return the processes that a worker has started, less torch's manager of shared memory.

    That one serves the kernel too, which aborts if it is gone. It frees what is left, and ends by itself.
    Windows has no such manager.
    """
    import psutil

    found = []
    with contextlib.suppress(psutil.Error):
        for program in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if sys.platform == "win32" or not program.name().startswith("torch_shm"):
                    found.append(program)
    return found


def kill_programs_of(pid: int) -> None:
    import psutil

    for program in programs_of(pid):
        with contextlib.suppress(psutil.Error):
            program.kill()


def leave(folder: str) -> None:
    """End this process at once, with its programs and its folder."""
    shutil.rmtree(folder, ignore_errors=True)
    kill_programs_of(os.getpid())
    os._exit(1)


def arm_last_resort(descriptor: int) -> None:
    """See that the worker ends with the kernel, even if it is stuck in C and holds the GIL.

    When the kernel's end of this pipe closes, Linux sends SIGQUIT. Its handler is libc's `alarm`, which so gets
    called with that signal's number, 3. The watching thread has those seconds to end the worker tidily, and then
    SIGALRM ends it anyway. SIGHUP would not do, since a run under `nohup` must outlive it.
    """
    if sys.platform == "linux":
        import fcntl

        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGQUIT, libc.alarm)
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGQUIT)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
