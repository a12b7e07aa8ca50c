"""Keep the stop button out of steps that must not be left half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferred(on_press: Callable[[], object] | None = None) -> Iterator[None]:
    """An interrupt that comes during the block is raised at its end. `on_press` may make that end come sooner."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    presses: list[int] = []

    def note(number: int, frame: object) -> None:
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
