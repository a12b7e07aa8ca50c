"""In the kernel: its end of the line to one worker, on which the kernel never waits.

On Windows and macOS a line holds 8 KB each way. If both sides wrote at once, each could wait for the other to read.
So they take turns: a thread sends one message, reads its answer, and only then sends the next message. That holds
for messages of any size, and only that thread ever waits.

A new process also says a short hello, before its first answer. Were it asked for that, its first import would wait for
this thread, which cannot run while the kernel loads torch's own libraries.
"""

from __future__ import annotations

import collections
import contextlib
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbsafe.base import compat
from nbsafe.base.reductions import nothing
from nbsafe.workers import channel


@dataclass(eq=False)
class Message:
    """A message that waits for its turn."""

    content: tuple[Any, ...]
    descriptors: Sequence[int] = ()
    # The descriptors must stay open until this is called: when the message has gone, or never will.
    release: Callable[[], object] = nothing
    _is_taken: threading.Lock = field(default_factory=threading.Lock)

    def take(self) -> bool:
        """Return True to the first who asks: the thread that sends it, or whoever withdraws it."""
        return self._is_taken.acquire(blocking=False)

    def withdraw(self) -> bool:
        """See that it is never sent, and return False if it is too late for that."""
        if is_in_time := self.take():
            self.let_go()
        return is_in_time

    def let_go(self) -> None:
        release, self.release = self.release, nothing
        release()


class Line:
    """Sends messages in the background, and gathers their answers."""

    def __init__(self, end: Any) -> None:
        self._end, self._owner = end, os.getpid()
        self._waiting: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self.answers: collections.deque[Any] = collections.deque()
        self.is_broken = self._has_had_hello = False
        self._has_news = threading.Event()
        thread = threading.Thread(target=self._take_turns, name="nbsafe-line", daemon=True)
        compat.keep_running_under_debugger(thread)
        thread.start()

    def fileno(self) -> int:
        return int(self._end.fileno())

    def send(self, message: Message) -> None:
        self._waiting.put(message)

    def wait(self, seconds: float) -> None:
        """Wait until there is an answer or the line is broken, but no longer than this."""
        self._has_news.clear()
        if not self.answers and not self.is_broken:
            self._has_news.wait(seconds)

    def close(self) -> None:
        if os.getpid() != self._owner:  # A forked child has no such thread, and must leave the line working.
            self._end.close()
            return
        self.is_broken = True
        if sys.platform != "win32":
            # This ends the thread's wait, though a program that the worker started may still hold the other end.
            with contextlib.suppress(OSError):
                carrier = socket.socket(fileno=self.fileno())
                try:
                    carrier.shutdown(socket.SHUT_RDWR)
                finally:
                    carrier.detach()
        self._waiting.put(None)

    def _take_turns(self) -> None:
        # Only this thread closes the line. If another did, this one could write to a new file of the same number.
        with self._end:
            while (message := self._waiting.get()) is not None:
                if message.take():
                    self._exchange(message)
                    self._has_news.set()

    def _exchange(self, message: Message) -> None:
        try:
            try:
                if self.is_broken:
                    return
                channel.send(self._end, message.content, message.descriptors)
            finally:
                message.let_go()
            if not self._has_had_hello:
                self._has_had_hello = True
                self.answers.append(channel.read(self._end)[0])
                self._has_news.set()
            self.answers.append(channel.read(self._end)[0])
        except (EOFError, OSError):
            self.is_broken = True
