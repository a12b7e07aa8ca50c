"""In a warm worker: clear away a job, and find what would make the next one differ from a new process's.

What a job did in Python is undone (`state/undoing.py`). What cannot be undone, such as a running thread of the
user's or an open file, retires the process. A library's idle thread or event loop may stay, as long as the library
still holds it and so will use it again.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import stat
import sys
import threading
import traceback
import typing
import weakref
from collections.abc import Iterator
from typing import Any

from nbsafe import introspect, modules, receiver
from nbsafe.graph import edges
from nbsafe.handles import descriptors
from nbsafe.origins import notebook
from nbsafe.patching import Patches
from nbsafe.state import importlib_bootstrap, undoing
from nbsafe.state.process_settings import loggers
from nbsafe.state.witness import witness
from nbsafe.transport import tables, tokens

_MOST_EVENT_DESCRIPTORS, _MOST_THREADS = 8, 128
_SIGNALS = [
    n for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGCHLD") if (n := getattr(signal, name, 0))
]


class Inspector:
    def __init__(self) -> None:
        self._resources: list[object] = []
        self._libraries: set[str] = set()
        self._variables: set[str] = set()
        self._has_new_objects = True
        self._descriptors: dict[int, tuple[int, int]] = {}
        self._event_descriptors = 0
        self._threads: set[threading.Thread] = set()
        self._handlers: dict[int, Any] = {}
        self._hooks: tuple[Any, ...] = ()
        # On Windows, those that the job started. Listing a process's children takes too long there.
        self._processes: list[int] = []
        self._watch(Patches())

    def variables_read(self) -> list[str]:
        """The environment variables that libraries have read while being imported, since the last call."""
        found, self._variables = sorted(self._variables), set()
        return found

    @contextlib.contextmanager
    def working_ahead(self) -> Iterator[None]:
        """Whatever the block leaves is there for every job."""
        gc.disable()
        try:
            yield
        finally:
            self._drop_own_modules()
            witness.accept_everything()
            self._has_new_objects = True
            self.prepare_for_next_job()
            gc.enable()

    def prepare_for_next_job(self) -> None:
        if self._has_new_objects:
            # Collecting after a job then looks at that job's objects alone, and takes a millisecond.
            gc.freeze()
            self._has_new_objects = False

    def before_job(self) -> None:
        self._descriptors = _open_now()
        self._threads = set(threading.enumerate())
        self._handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        self._hooks = _process_traits()
        self._processes.clear()
        self._tables = tables.built_keys()

    def after_job(self) -> str:
        """Why this process must not serve again; empty if it may."""
        memory = list(map(weakref.ref, receiver.current.memories))
        receiver.end()
        self._resources += undoing.undo_job()
        own = self._drop_own_modules()
        self._let_go()
        gc.collect()
        self._has_new_objects |= bool(tables.built_keys() - self._tables)
        return self._left_behind(own, memory)

    def _left_behind(self, own: list[tuple[str, weakref.ref[Any]]], memory: list[weakref.ref[Any]]) -> str:
        return (
            next((f"a library still holds {name} from its job" for name, alive in own if alive()), "")
            or ("a library still holds an array of its job" if any(alive() is not None for alive in memory) else "")
            or self._left_running()
            or self._left_open()
            or (
                "its job changed the process's priority or tracing, or used a GPU"
                if _process_traits() != self._hooks
                else ""
            )
        )

    def _watch(self, patches: Patches) -> None:
        read_variable = type(os.environ).__getitem__

        def read_and_note(environment: Any, name: str) -> Any:
            if importlib_bootstrap.this_thread.is_importing and type(name) is str:
                self._variables.add(name.upper() if sys.platform == "win32" else name)
            return read_variable(environment, name)

        witness.install(patches, lambda: True)
        witness.after_import.append(lambda: setattr(self, "_has_new_objects", True))
        patches.set(type(os.environ), "__getitem__", read_and_note)
        if sys.platform == "win32":
            import _winapi

            create = _winapi.CreateProcess

            def create_and_note(*args: Any) -> Any:
                created = create(*args)
                self._processes.append(created[2])
                return created

            patches.set(_winapi, "CreateProcess", create_and_note)

    def _drop_own_modules(self) -> list[tuple[str, weakref.ref[Any]]]:
        """Forget the user's modules, and return their definitions, which nothing should hold any longer."""
        dropped = [
            name
            for name in sys.modules.keys() - self._libraries
            if modules.is_own(name) or name in notebook.sidecar_modules
        ]
        self._libraries = sys.modules.keys() - dropped
        witness.forget(dropped)
        definitions = []
        for name in dropped:
            for value in introspect.instance_dict(sys.modules.pop(name)).values():
                if introspect.is_definition(value) and introspect.module_name(value) == name:
                    definitions.append((f"{name}.{introspect.qualified_name(value)}", weakref.ref(value)))
        return definitions

    def _let_go(self) -> None:
        notebook.reset({})
        notebook.sidecar_modules = set()
        tokens.forget_all()
        for clear in typing._cleanups:  # type: ignore[attr-defined]
            clear()
        # Records go to the kernel's handlers, so the only ones that ever run here are a job's own.
        for _, logger in loggers():
            while logger.handlers:
                logger.handlers.pop().close()
            logger.filters.clear()
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in self._handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)

    def _left_running(self) -> str:
        for thread in set(threading.enumerate()) - self._threads:
            if isinstance(thread, threading._DummyThread):
                continue
            if self._is_a_librarys(thread) and threading.active_count() < _MOST_THREADS:
                continue
            thread.join(0.05)
            if thread.is_alive():
                return f"its job left the thread {thread.name} running"
        if sys.platform == "win32":
            may_have_children = bool(self._processes)
        else:
            try:
                may_have_children = bool(os.waitpid(-1, os.WNOHANG))
            except ChildProcessError:
                may_have_children = False
        if may_have_children:
            import psutil

            with contextlib.suppress(psutil.Error):
                for child in psutil.Process().children():
                    if child.pid in self._processes or (sys.platform != "win32" and "torch_shm" not in child.name()):
                        return f"its job left the process {child.pid} running"
        return ""

    def _is_a_librarys(self, thread: threading.Thread) -> bool:
        """Whether a library keeps the thread, itself or in a pool or an event loop, and it runs nothing of the
        job's.
        """
        frame = sys._current_frames().get(thread.ident or 0)
        names = (
            [str(each.f_globals.get("__name__", "__main__")) for each, _ in traceback.walk_stack(frame)]
            if frame
            else []
        )
        is_idle = all(name != "__main__" and name in sys.modules for name in names)
        return is_idle and any(edges.holds(kept, lambda held: held is thread, 4) for kept in self._resources)

    def _left_open(self) -> str:
        for descriptor, identity in _open_now().items():
            if self._descriptors.get(descriptor) == identity:
                continue
            mode, path = os.fstat(descriptor).st_mode, "a descriptor"
            with contextlib.suppress(OSError):
                path = descriptors.path_of(descriptor)
            # Libraries keep their own data files, random devices and torch's memory manager open for good.
            is_libraries = stat.S_ISCHR(mode) or (os.path.isabs(path) and modules.is_installed_file(path))
            if is_libraries or (stat.S_ISSOCK(mode) and _is_managers(descriptor)):
                continue
            # A library's event loop, as in polars or zarr, is made once and holds no data.
            self._event_descriptors += 1
            is_for_events = path.startswith("anon_inode:[event") or descriptor in self._descriptors_of_loops()
            if not is_for_events or self._event_descriptors > _MOST_EVENT_DESCRIPTORS:
                return f"its job left {path} open"
        return ""

    def _descriptors_of_loops(self) -> set[int]:
        loops = [
            loop for kept in self._resources for loop in (kept, *(item for _, _, item in edges.contents(kept, 16)[0]))
        ]
        parts = [
            introspect.instance_dict(loop).get(name) for loop in loops for name in ("_ssock", "_csock", "_selector")
        ]
        return {part.fileno() for part in parts if part is not None and hasattr(part, "fileno")}


def _is_managers(descriptor: int) -> bool:
    """The connection to torch_shm_manager, which the file_system sharing strategy opens once."""
    import socket

    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
        return "torch-shm" in str(connection.getpeername())
    return False


def _open_now() -> dict[int, tuple[int, int]]:
    return {descriptor: (status.st_dev, status.st_ino) for descriptor, status in descriptors.open_descriptors()}


def _process_traits() -> tuple[Any, ...]:
    """What a job can change, and cannot be changed back."""
    torch = sys.modules.get("torch")
    priority = getattr(os, "nice", int)(0)
    return priority, sys.gettrace(), sys.getprofile(), torch is not None and torch.cuda.is_initialized()
