"""In a warm worker: clear away a job, and find what would make the next one differ from a new process's.

What a job did in Python is undone (`state/undoing.py`). What cannot be undone, such as a running thread of the
user's or an open file, retires the process. A library's idle thread or event loop may stay, as long as the library
still holds it and so will use it again.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import signal
import socket
import stat
import sys
import threading
import traceback
import typing
import weakref
from collections.abc import Iterator
from typing import Any

from nbsafe.base import introspect, modules, receiver
from nbsafe.base.origins import notebook
from nbsafe.base.patching import Patches
from nbsafe.graph import edges
from nbsafe.handles import descriptors
from nbsafe.state import importlib_bootstrap, undoing
from nbsafe.state.process_settings import loggers
from nbsafe.state.witness import witness
from nbsafe.transport import tables, tokens
from nbsafe.workers.child import lifeline

_MOST_SIGNALLING_DESCRIPTORS, _MOST_THREADS = 24, 128
# Metal's allocator takes more than this for its first tensor, and less for being asked whether it is there.
_SMALLEST_METAL_HEAP = 4 << 20
_SIGNALS = [
    n for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGCHLD") if (n := getattr(signal, name, 0))
]


class Inspector:
    """Notes how the process stands before a job, and compares afterwards."""

    def __init__(self) -> None:
        self._resources: list[object] = []
        self._libraries: set[str] = set()
        self._variables: set[str] = set()
        self._has_new_objects = True
        self._descriptors: dict[int, tuple[int, int]] = {}
        self._signalling_descriptors = 0
        self._threads: set[threading.Thread] = set()
        self._handlers: dict[int, Any] = {}
        self._traits: dict[str, object] = {}
        self._tables: set[str] = set()
        # On Windows, those that the job started. Listing a process's children takes too long there.
        self._processes: list[int] = []
        self._watch(Patches())

    def variables_read(self) -> list[str]:
        """Return the environment variables that libraries have read while being imported, since the last call."""
        found, self._variables = sorted(self._variables), set()
        return found

    @contextlib.contextmanager
    def working_ahead(self) -> Iterator[None]:
        """Count whatever the block leaves as the state that every job begins with."""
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
        self._traits = _process_traits()
        self._processes.clear()
        self._tables = tables.built_keys()

    def after_job(self) -> str:
        """Clear the job away. Return why this process must not serve again, or nothing if it may."""
        memory = [weakref.ref(memoryview(each).obj) for each in receiver.current.memories]
        receiver.end()
        self._resources += undoing.undo_job()
        own = self._drop_own_modules()
        self._let_go()
        gc.collect()
        self._has_new_objects |= bool(tables.built_keys() - self._tables)
        return self._left_behind(own, memory)

    def _left_behind(self, own: list[tuple[str, weakref.ref[Any]]], memory: list[weakref.ref[Any]]) -> str:
        return (
            next((f"a library still holds {name} from the last epoch" for name, alive in own if alive()), "")
            or ("a library still holds an array of the dataset" if any(alive() is not None for alive in memory) else "")
            or self._left_running()
            or self._left_open()
            or next((f"the dataset {deed}" for deed, now in _process_traits().items() if now != self._traits[deed]), "")
        )

    def _watch(self, patches: Patches) -> None:
        """Note, from now on, imports, the variables that they read, and on Windows new processes."""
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
        """Drop the job's notebook, log handlers, timer and signal handlers."""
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
                return f"the dataset left the thread {thread.name} running"
        if sys.platform == "win32":
            may_have_children = bool(self._processes)
        else:
            try:
                may_have_children = bool(os.waitpid(-1, os.WNOHANG))
            except ChildProcessError:
                may_have_children = False
        if may_have_children:
            for program in lifeline.programs_of(os.getpid()):
                if sys.platform != "win32" or program.pid in self._processes:
                    return f"the dataset left the process {program.pid} running"
        return ""

    def _is_a_librarys(self, thread: threading.Thread) -> bool:
        """Return whether a library keeps the thread, perhaps in a pool, and it runs none of the job's code."""
        if frame := sys._current_frames().get(thread.ident or 0):
            homes = {str(each.f_globals.get("__name__", "__main__")) for each, _ in traceback.walk_stack(frame)}
            if "__main__" in homes or not homes <= sys.modules.keys():
                return False
        return any(edges.holds(kept, lambda held: held is thread, 4) for kept in self._resources)

    def _left_open(self) -> str:
        for descriptor, identity in _open_now().items():
            if self._descriptors.get(descriptor) == identity:
                continue
            mode, path = os.fstat(descriptor).st_mode, "a descriptor"
            with contextlib.suppress(OSError):
                path = descriptors.path_of(descriptor)
            # Libraries keep their own data files and devices open for good.
            if stat.S_ISCHR(mode) or (os.path.isabs(path) and modules.is_installed_file(path)):
                continue
            # An event loop, a GPU's driver and torch's manager of shared memory each open a few of these, once.
            # A job that opens more each time runs into the limit.
            self._signalling_descriptors += 1
            is_for_signals = stat.S_ISFIFO(mode) or path.startswith("anon_inode:") or _is_a_local_socket(descriptor)
            if not is_for_signals or self._signalling_descriptors > _MOST_SIGNALLING_DESCRIPTORS:
                return f"the dataset left {path} open"
        return ""


def _is_a_local_socket(descriptor: int) -> bool:
    if sys.platform == "win32" or not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        return False
    # With a default timeout, wrapping a socket would make it non-blocking.
    was_blocking = os.get_blocking(descriptor)
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        os.set_blocking(descriptor, was_blocking)
        return connection.family == socket.AF_UNIX


def _open_now() -> dict[int, tuple[int, int]]:
    return {descriptor: (status.st_dev, status.st_ino) for descriptor, status in descriptors.open_descriptors()}


def _process_traits() -> dict[str, object]:
    """Return what a job can change and cannot be changed back, each under the words for that."""
    import torch

    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    return {
        "changed the process's priority or tracing": (getattr(os, "nice", int)(0), sys.gettrace(), sys.getprofile()),
        "used a GPU": (torch.cuda.is_initialized(), torch.xpu.is_initialized(), _has_used_metal(torch)),
        "left a mode of torch on, such as a default device": (modes, torch.is_inference_mode_enabled()),
    }


def _has_used_metal(torch: Any) -> bool:
    """Return whether a Mac's GPU holds tensors' memory. Asking would start its driver, so that must be loaded."""
    if sys.platform != "darwin":
        return False
    system = ctypes.CDLL(None)
    system._dyld_get_image_name.restype = ctypes.c_char_p
    libraries = (system._dyld_get_image_name(number) or b"" for number in range(system._dyld_image_count()))
    is_loaded = any(b"AGXMetal" in library for library in libraries) and torch.backends.mps.is_available()
    return is_loaded and torch.mps.driver_allocated_memory() > _SMALLEST_METAL_HEAP
