"""Keep the stop button out of steps that must not be left half done."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

_SECONDS_TO_RETURN = 0.02
# Longer than all the waits in any such block together.
_SECONDS_AT_MOST = 20.0


@contextlib.contextmanager
def deferred(on_press: Callable[[], object] | None = None) -> Iterator[None]:
    """Hold back an interrupt until the block has ended. `on_press` may make that end come sooner.

    Each wait in such a block has a deadline. If the block is stuck all the same, a later press goes through.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    presses: list[int] = []
    deadline = time.monotonic() + _SECONDS_AT_MOST

    def note(number: int, frame: Any) -> None:
        if time.monotonic() > deadline:
            presses.clear()
            handler(number, frame)
            return
        presses.append(number)
        if on_press is not None:
            on_press()

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            handler(signal.SIGINT, None)


def press_again() -> None:
    """Interrupt the main thread in a moment. In a `__del__`, Python only prints an interrupt and carries on."""

    def press() -> None:
        if sys.platform == "win32":
            signal.raise_signal(signal.SIGINT)
        else:  # only a signal to that very thread ends its sleep
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    threading.Timer(_SECONDS_TO_RETURN, press).start()
