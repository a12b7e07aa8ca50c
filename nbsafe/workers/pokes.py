"""Two things that the kernel may ask of a worker that is in the middle of a job: to unwind, and to show its stack.

On POSIX each is a signal, and faulthandler writes the stack even if compiled code holds the GIL. Windows has no
signals between processes, so there each is a named event, for which a thread of the worker waits.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable

# On Windows an interrupt ends any wait for a pipe or a lock with InterruptedError, even if its handler does nothing.
# So there it is raised only while this says that the user's code runs, and that code ends by taking the lock.
wants_interrupt: Callable[[], bool] = bool
interrupting = threading.Lock()

if sys.platform == "win32":
    import _winapi
    import ctypes

    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.CreateEventW.restype = ctypes.c_void_p

    def _event(pid: int, request: str) -> int:
        """Create the named event, or open it if it exists."""
        return int(_kernel32.CreateEventW(None, False, False, f"nbsafe-{pid}-{request}") or 0)

    def _send(pid: int, request: str) -> None:
        if event := _event(pid, request):
            _kernel32.SetEvent(ctypes.c_void_p(event))
            _winapi.CloseHandle(event)

    def listen(journal: int) -> None:
        events = [_event(os.getpid(), request) for request in ("SIGINT", "SIGURG")]

        def answer() -> None:
            while True:
                if _winapi.WaitForMultipleObjects(events, False, _winapi.INFINITE):
                    faulthandler.dump_traceback(journal)
                    continue
                with interrupting:
                    if wants_interrupt():
                        signal.raise_signal(signal.SIGINT)

        threading.Thread(target=answer, name="nbsafe-pokes", daemon=True).start()

else:

    def _send(pid: int, request: str) -> None:
        os.kill(pid, getattr(signal, request))

    def listen(journal: int) -> None:
        # A process ignores this signal by default, so it does no harm to one that is still starting.
        faulthandler.register(signal.SIGURG, journal)


def interrupt(pid: int) -> None:
    with contextlib.suppress(OSError):
        _send(pid, "SIGINT")


def ask_for_stack(pid: int) -> None:
    with contextlib.suppress(OSError):
        _send(pid, "SIGURG")
