"""In a worker: let the stop button unwind the user's code, so that its `finally` and `with` blocks run.

In stock torch the interrupt ends the worker, also one that was only waiting, and a persistent loader is then
broken for good. Here the kernel decides. Only if it gives the epoch up does the interrupt end the batch that is
being loaded, so a notebook that handles the signal itself keeps its workers.
"""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

from nbsafe.base.findings import NbSafeError
from nbsafe.base.patching import Patches
from nbsafe.workers import pokes

_SECONDS_FOR_THE_KERNEL = 0.3


class Unwinding:
    """Handles the stop button in a worker, until `patches` is undone."""

    def __init__(self, patches: Patches, done: Any) -> None:
        self._done, self._is_in_users_code = done, False
        patches.on_undo(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self._on_interrupt))
        patches.set(pokes, "wants_interrupt", lambda: self._is_in_users_code and done.is_set())

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Mark a block that the stop button may end, and with it the job."""
        self._is_in_users_code = True
        try:
            yield
        finally:
            self._leave_users_code()

    def _leave_users_code(self) -> None:
        self._is_in_users_code = False
        with pokes.interrupting:  # An interrupt that is on its way arrives here, where it does no harm.
            pass

    def _on_interrupt(self, number: int, frame: object) -> None:
        # Jupyter sends the signal to the kernel and its workers at once, and the kernel needs a moment.
        deadline = time.monotonic() + _SECONDS_FOR_THE_KERNEL
        while self._is_in_users_code and not self._done.is_set() and time.monotonic() < deadline:
            time.sleep(0.005)
        if self._is_in_users_code and self._done.is_set():
            # The signal may come twice, from Jupyter and from the kernel, and the second must not cut the clean-up
            # short.
            self._is_in_users_code = False
            raise KeyboardInterrupt

    def interruptibly(self, fetch: Callable[..., Any], *args: Any) -> Any:
        """Load one batch, which the stop button may end."""
        try:
            try:
                self._is_in_users_code = True
                return fetch(*args)
            finally:
                self._leave_users_code()
        except KeyboardInterrupt:
            # torch's loop goes on after an error, and ends tidily. Nobody wants this batch any more.
            raise NbSafeError("The stop button interrupted this batch.") from None
