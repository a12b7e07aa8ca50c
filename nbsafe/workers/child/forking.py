"""In the template: fork warm workers, and report their ends. Linux only.

Workers that each import torch wait for it four times over and hold four copies. Forked from one process, they
share both. The kernel cannot be that process, since it has threads, open files and perhaps CUDA, which is why its
user chose spawn. So the template only imports, and it checks that its imports have left it as safe to fork as it
began: with no thread, and no descriptor of a library's. If not, it refuses, and the kernel does without it.

A fork would also repeat a random generator that an import has seeded from the system, where a new interpreter gets
another seed. So each worker seeds those again. A generator inside compiled code is not seen.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import random
import signal
import stat
import struct
import sys
import threading
import weakref
from collections.abc import Iterator
from multiprocessing import connection
from pathlib import Path
from typing import Any

from nbsafe.base.patching import Patches
from nbsafe.handles import descriptors

# A worker's pid, and later its exit code.
NUMBER = struct.Struct("i")
# This allocator, which pyarrow brings, looks after its thread across a fork.
_THREADS_THAT_MAY_BE_LOST = frozenset({"jemalloc_bg_thd"})

if sys.platform != "win32":

    class Forker:
        """Forks workers, and keeps track of whether that is still safe."""

        def __init__(self) -> None:
            # For each living worker, the pipe on which the kernel hears of its end.
            self._reports: dict[int, int] = {}
            # A signal that comes just before a wait would otherwise be handled only after it.
            self._woken, self._wake = os.pipe()
            os.set_blocking(self._wake, False)
            signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
            signal.signal(signal.SIGCHLD, self._report_ends)
            self._unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
            self._unseeded_of_numpy: list[Any] = []
            self._is_fit = True

        def wait_for(self, line: Any) -> None:
            while line not in connection.wait([line, self._woken]):
                os.read(self._woken, 4096)

        @contextlib.contextmanager
        def watching(self) -> Iterator[None]:
            """Watch a block that imports, for unseeded generators, threads and descriptors.

            Its new objects must not be frozen yet.
            """
            patches, seed, before = Patches(), random.Random.seed, dict(descriptors.open_descriptors())

            def seed_and_note(generator: Any, a: Any = None, *args: Any, **options: Any) -> None:
                with contextlib.suppress(TypeError):  # a subclass that cannot be hashed
                    self._unseeded.discard(generator)
                    if a is None:
                        self._unseeded.add(generator)
                seed(generator, a, *args, **options)

            def draw_and_note(size: int) -> bytes:
                drawn.add(int.from_bytes(entropy := os.urandom(size)))
                return entropy

            drawn: set[int] = set()
            patches.set(random.Random, "seed", seed_and_note)
            # numpy takes its seeds from the system through this.
            patches.set(random, "_urandom", draw_and_note)
            try:
                yield
            finally:
                patches.undo()
            self._unseeded_of_numpy += _seeded_from(drawn)
            opened = [number for number, status in descriptors.open_descriptors() if number not in before]
            self._is_fit &= all(map(_may_be_shared, opened)) and not _has_threads()

        def fork(self, passed: list[int]) -> list[int] | None:
            """Fork a worker. There it returns the line, lifeline and journal, and in the template None."""
            *workers_own, reports = passed
            if not self._is_fit:
                _close(*passed)
                return None
            # The worker may end before it has been noted.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
            try:
                if pid := os.fork():
                    self._reports[pid] = reports
                    _report(reports, pid)
                    _close(*workers_own)
                    return None
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            except OSError:  # The workers that it has already must not suffer for that.
                _close(*passed)
                return None
            finally:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            os.setpgid(0, 0)
            _close(reports, self._woken, self._wake, *self._reports.values())
            for generator in self._unseeded:
                generator.seed()
            for bits in self._unseeded_of_numpy:
                type(bits).__init__(bits)
            return workers_own

        def _report_ends(self, *_: object) -> None:
            for pid in list(self._reports):
                with contextlib.suppress(ChildProcessError):  # this handler can interrupt itself
                    ended, status = os.waitpid(pid, os.WNOHANG)
                    if ended:
                        _report(reports := self._reports.pop(pid), os.waitstatus_to_exitcode(status))
                        _close(reports)

    def _has_threads() -> bool:
        if threading.active_count() > 1:
            return True
        if _other_threads() - _THREADS_THAT_MAY_BE_LOST:
            # A library that is ready for forks, as OpenBLAS is, ends its threads just before one.
            if not (pid := os.fork()):
                os._exit(0)
            os.waitpid(pid, 0)
        return bool(_other_threads() - _THREADS_THAT_MAY_BE_LOST)


def _other_threads() -> set[str]:
    names = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            if task.name != str(os.getpid()):
                names.add((task / "comm").read_text().strip())
    return names


def _may_be_shared(descriptor: int) -> bool:
    """Whether a descriptor has no position, messages or GPU context, which forked workers would share."""
    is_device = stat.S_ISCHR(os.fstat(descriptor).st_mode)
    return is_device and descriptors.path_of(descriptor) in ("/dev/null", "/dev/urandom", "/dev/random")


def _seeded_from(drawn: set[int]) -> list[Any]:
    if not drawn or "numpy.random" not in sys.modules:
        return []
    # There are several hundred thousand objects, so the loop over them is in C.
    objects, cls = gc.get_objects(), sys.modules["numpy.random"].BitGenerator
    found = list(itertools.compress(objects, map(cls.__subclasscheck__, map(type, objects))))
    seeds = [getattr(bits._seed_seq, "entropy", 0) for bits in found]
    return [bits for bits, seed in zip(found, seeds, strict=True) if type(seed) is int and seed in drawn]


def _report(descriptor: int, number: int) -> None:
    with contextlib.suppress(OSError):  # the kernel has given this worker up
        os.write(descriptor, NUMBER.pack(number))


def _close(*numbers: int) -> None:
    for number in numbers:
        os.close(number)
