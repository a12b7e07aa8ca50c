"""In a worker: ask the user through the kernel, so that `breakpoint()`, `pdb` and `input()` work.

The question goes into the journal, and the answer comes on the queue that brings the indices.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import functools
import importlib
import queue
import sys
from dataclasses import dataclass
from typing import Any

from nbsafe.base.origins import notebook
from nbsafe.base.patching import Patches
from nbsafe.state import scope
from nbsafe.workers.child.output import Output

_SECONDS_BETWEEN_LOOKS = 0.1


@dataclass
class Answer:
    """What the user typed at a worker's prompt."""

    line: str
    # The notebook's modules that the line names, such as `np`, which the dataset may have had no use for.
    modules: dict[str, str]


class Prompts:
    """Takes the place of `input` until `patches` is undone."""

    def __init__(self, patches: Patches, output: Output, indices: Any, done: Any) -> None:
        self._output, self._indices, self._done = output, indices, done
        # What the kernel has sent for torch's loop while an answer was awaited.
        self._put_aside: collections.deque[Any] = collections.deque()
        patches.set(builtins, "input", self._input)
        # A forked worker inherits the hook of the kernel's debugger, to which no front end is attached here.
        if scope.is_the_kernels(sys.breakpointhook):
            patches.set(sys, "breakpointhook", sys.__breakpointhook__)
        patches.when_imported("pdb", functools.partial(self._take_turns, patches))

    def _input(self, prompt: object = "", /) -> str:
        return self._ask(str(prompt))

    def _ask(self, prompt: str | None) -> str:
        self._output.flush()
        self._output.event("prompt", prompt)
        while not self._done.is_set():
            try:
                message = type(self._indices).get(self._indices, timeout=_SECONDS_BETWEEN_LOOKS)
            except queue.Empty:
                continue
            if isinstance(message, Answer):
                for name, module in message.modules.items():
                    with contextlib.suppress(Exception):
                        notebook.namespace.setdefault(name, importlib.import_module(module))
                return message.line
            self._put_aside.append(message)
            self._indices.get = self._next_message
        raise EOFError("The epoch has ended.")

    def _next_message(self, **options: Any) -> Any:
        message = self._put_aside.popleft()
        if not self._put_aside:
            del self._indices.get
        return message

    def _take_turns(self, patches: Patches, pdb: Any) -> None:
        """Keep a debugger from printing where it stands while another worker has the prompt."""
        # ipykernel puts a subclass in its place, which a forked worker inherits.
        cls = next(base for base in pdb.Pdb.__mro__ if base.__module__ == "pdb")
        stock = cls.interaction

        def interaction(debugger: Any, *args: Any) -> Any:
            # The stop button is to end the epoch, and `quit` the debugger, with no further question.
            debugger.nosigint, debugger.mode = True, None
            patches.on_undo(debugger.clear_all_breaks)
            try:
                self._ask(None)
            except EOFError:
                return debugger.set_continue()
            return stock(debugger, *args)

        patches.set(cls, "interaction", interaction)
