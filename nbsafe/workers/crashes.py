"""Say why a worker died, from its exit code and its last words."""

from __future__ import annotations

import itertools
import linecache
import os
import re
import shutil
import signal
import sys
from collections.abc import Iterable

from nbsafe.base import origins, receiver

_WINDOWS_FAULTS = {
    0xC0000005: "an access violation",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a damaged heap",
    0xC0000409: "an abort",
}
_FRAME = re.compile(r'\s*File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')
_NATIVE_FIX = (
    "The last call crashed in compiled code. Look for a damaged file or a bad argument there. "
    "%nbsafe scan finds the samples that do this."
)
READ_ONLY_ADVICE = (
    "The dataset's arrays are read-only in workers, since the system would not promise each worker room for a copy.\n"
    "Fix: change a copy of the sample (.copy() or .clone()), lower num_workers, or on Windows enlarge the paging file."
)
DESCRIPTOR_ADVICE = (
    "The process has too many open files. Each tensor of a batch that is still held counts as one.\n"
    "Fix: keep batch.clone() instead of the batch, raise the limit (ulimit -n), or call "
    'torch.multiprocessing.set_sharing_strategy("file_system").'
)


def advice_for(error: BaseException) -> str:
    """Return advice for an error that comes from the machine's limits, and nothing for any other."""
    text = " ".join(str(argument) for argument in error.args if type(argument) is str)
    if "read-only" in text and receiver.current.is_read_only:
        return READ_ONLY_ADVICE
    return DESCRIPTOR_ADVICE if "Too many open files" in text else ""


def shared_memory_advice() -> str:
    try:
        usage = shutil.disk_usage("/dev/shm")
        state = f"/dev/shm holds {usage.total / 1e6:,.0f} MB. "
    except OSError:
        state = ""
    return (
        f"Batches travel through shared memory, and it is full. {state}\n"
        "Fix: lower batch_size, num_workers or prefetch_factor, or give it more room (docker run --shm-size=8g)."
    ).replace(" \n", "\n")


def explain_worker(worker: int, pid: int, exit_code: int, last_words: Iterable[str], about: str) -> str:
    """Explain a loader worker's death, and end in torch's own words, which people search for and programs match."""
    stock = f"DataLoader worker (pid(s) {pid}) exited unexpectedly"
    if exit_code < 0:
        stock = f"DataLoader worker (pid {pid}) is killed by signal: {signal.strsignal(-exit_code)}. "
    return "\n".join(filter(None, [explain(f"DataLoader worker {worker}", exit_code, last_words), about, f"[{stock}]"]))


def what_happened(exit_code: int) -> str:
    if exit_code == -9:
        return "was killed (SIGKILL)"
    if exit_code < 0 or exit_code in _WINDOWS_FAULTS:
        return f"died ({in_short(exit_code)})"
    return f"exited with code {exit_code}" + (" or was killed" if sys.platform == "win32" else "")


def in_short(exit_code: int) -> str:
    return (
        str(signal.strsignal(-exit_code)) if exit_code < 0 else _WINDOWS_FAULTS.get(exit_code, f"exit code {exit_code}")
    )


def explain(who: str, exit_code: int, last_words: Iterable[str] = ()) -> str:
    stack = stack_in(list(last_words))
    if exit_code < 0:
        number = -exit_code
        name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
        if name == "SIGKILL":
            return (
                f"{who} was killed (SIGKILL). Most likely the machine ran out of memory.\n"
                "Fix: lower num_workers, batch_size or prefetch_factor, and wrap a large list in "
                "nbsafe.frozen(...), since every worker copies a plain one."
            )
        if name == "SIGBUS":
            return f"{who} crashed (SIGBUS).{stack}\nEither a mapped file was cut short, or: {shared_memory_advice()}"
        if not stack and name not in ("SIGSEGV", "SIGABRT", "SIGFPE", "SIGILL"):
            return f"{who} was ended by {name}, which another program sent.\nFix: run the cell again."
        return f"{who} crashed: {signal.strsignal(number)} ({name}).{stack}\nFix: {_NATIVE_FIX}"
    if exit_code in _WINDOWS_FAULTS or stack:
        fault = _WINDOWS_FAULTS.get(exit_code, "a fatal error")
        return f"{who} crashed with {fault} (exit code {exit_code:#x}).{stack}\nFix: {_NATIVE_FIX}"
    also = " On Windows, another program may also have ended it." if sys.platform == "win32" else ""
    return (
        f"{who} exited with code {exit_code} before its work was done.{also}\n"
        "Fix: look for exit(), sys.exit() or os._exit() in the dataset's code, and raise an exception instead."
    )


def stack_in(last_words: list[str], headings: tuple[str, ...] = ("Current thread", "Stack (")) -> str:
    """Turn faulthandler's frames for the first thread with such a heading into the form of a traceback."""
    starts = [at for at, line in enumerate(last_words) if line.startswith(headings)]
    matches = itertools.takewhile(bool, map(_FRAME.match, last_words[starts[0] + 1 :] if starts else []))
    lines: list[str] = []
    for frame in filter(None, matches):
        if f"{os.sep}nbsafe{os.sep}" in frame["file"]:
            break
        source = linecache.getline(frame["file"], int(frame["line"])).strip()
        heading = f'  File "{frame["file"]}", line {frame["line"]}, in {frame["function"]}'
        lines[:0] = [heading, f"    {source}"] if source else [heading]
    return origins.with_cell_places("\n".join(["", "Python stack (most recent call last):", *lines])) if lines else ""
