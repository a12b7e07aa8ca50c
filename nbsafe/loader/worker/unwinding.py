"""In a worker: let the stop button unwind the user's code, so that its `finally` and `with` blocks run.

In stock torch the interrupt ends the worker, also one that was only waiting, and a persistent loader is then
broken for good. Here it ends only the batch that is being loaded, which arrives as an error if anyone still wants it.
"""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

from nbsafe.findings import NbSafeError
from nbsafe.patching import Patches
from nbsafe.workers import pokes

_SECONDS_FOR_THE_KERNEL = 0.3


class Unwinding:
    """Handles the stop button in a worker, until `patches` is undone."""

    def __init__(self, patches: Patches, done: Any) -> None:
        self._done, self._stage = done, ""
        patches.on_undo(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self._on_interrupt))
        patches.set(pokes, "wants_interrupt", lambda: bool(self._stage) and done.is_set())

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Mark a block that the stop button may end only once the epoch has been given up.

        A worker that is half set up must not serve.
        """
        self._stage = "setting up"
        try:
            yield
        finally:
            self._leave_users_code()

    def _leave_users_code(self) -> None:
        self._stage = ""
        with pokes.interrupting:  # An interrupt that is on its way arrives here, where it does no harm.
            pass

    def _on_interrupt(self, number: int, frame: object) -> None:
        if self._stage == "fetching" or (self._stage and self._done.is_set()):
            # The signal may come twice, from Jupyter and from the kernel, and the second must not cut the clean-up
            # short.
            self._stage = ""
            raise KeyboardInterrupt

    def interruptibly(self, fetch: Callable[..., Any], *args: Any) -> Any:
        """Load one batch, which the stop button may end."""
        try:
            try:
                self._stage = "fetching"
                return fetch(*args)
            finally:
                self._leave_users_code()
        except KeyboardInterrupt:
            # The kernel is about to end the epoch, and the next batch should not be begun before it has.
            deadline = time.monotonic() + _SECONDS_FOR_THE_KERNEL
            while not self._done.is_set() and time.monotonic() < deadline:
                time.sleep(0.005)
            raise NbSafeError(
                "The stop button interrupted this batch.\nFix: start a new pass over the loader."
            ) from None
