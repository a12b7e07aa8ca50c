"""In the kernel: show what children printed, warned and logged."""

from __future__ import annotations

import collections
import importlib
import logging
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.findings import plural
from nbsafe.base.reporting import say
from nbsafe.transport import tokens
from nbsafe.workers.journal import Event

_CRASH_HEADINGS = ("Fatal Python error", "Windows fatal exception")


class Relay:
    """Shows the output of one epoch's workers, or of one other child."""

    def __init__(self, most_lines: int | None) -> None:
        self._most_lines = most_lines
        self._shown = self._dropped = 0
        self._warned: set[tuple[object, ...]] = set()
        # By child: its last native lines, which hold the stack if it crashed.
        self.last_words: dict[int, collections.deque[str]] = {}
        self._crashing: set[int] = set()

    def show(self, child: int, events: Iterable[Event]) -> list[Event]:
        """Show the events that are output, and return the others."""
        others = []
        for event in events:
            kind, *details = event
            if kind == "native":
                self._native(child, *details)
            elif kind == "text":
                self._text(*details)
            elif kind == "display":
                if self._has_room(sys.stdout):
                    _display(*details)
            elif kind == "warning":
                self._warning(*details)
            elif kind == "record":
                _log(*details)
            elif kind == "loguru":
                _log_with_loguru(*details)
            else:
                others.append(event)
        return others

    def end_epoch(self) -> None:
        if self._dropped:
            say(
                f"workers printed {plural(self._dropped, 'more line')}, not shown. "
                "%config NbSafe.max_output_lines raises the limit."
            )
        self._shown = self._dropped = 0
        self._warned.clear()

    def forget_children(self) -> None:
        self.last_words.clear()
        self._crashing.clear()

    def _native(self, child: int, line: str) -> None:
        if line.startswith(_CRASH_HEADINGS):
            self._crashing.add(child)
        if child in self._crashing:
            self.last_words.setdefault(child, collections.deque(maxlen=400)).append(line)
        else:
            self._text("stderr", line + "\n")

    def _has_room(self, stream: Any) -> bool:
        """Count one more line, and return whether to show it. The limit is for the screen, and not for a file."""
        is_on_screen = introspect.package_name(stream) == "ipykernel" or getattr(stream, "isatty", bool)()
        if self._most_lines is None or not is_on_screen:
            return True
        if self._shown < self._most_lines:
            self._shown += 1
            return True
        self._dropped += 1
        return False

    def _text(self, stream: str, text: str) -> None:
        if self._has_room(getattr(sys, stream)):
            getattr(sys, stream).write(text)

    def _warning(self, message: str, categories: list[tuple[str, str]], filename: str, line: int) -> None:
        if (message, filename, line) in self._warned or not self._has_room(sys.stderr):
            return
        self._warned.add((message, filename, line))
        found = (introspect.attribute(sys.modules.get(module), name) for module, name in categories)
        category = next((c for c in found if isinstance(c, type) and issubclass(c, Warning)), UserWarning)
        warning = category.__new__(category)
        warning.args = (message,)
        # The worker has applied the filters already.
        warnings.showwarning(warning if category.__str__ is Warning.__str__ else message, category, filename, line)


def _display(data: dict[str, Any], metadata: dict[str, Any]) -> None:
    if ipython := sys.modules.get("IPython.display"):
        ipython.display(data, metadata=metadata, raw=True)
    else:
        print(data.get("text/plain", ""))


def _log(fields: dict[str, Any], was_handled: bool, taker: tokens.Token | None) -> None:
    record = logging.makeLogRecord(fields)
    if record.exc_text:
        record.exc_text = origins.with_cell_places(record.exc_text)
    if taker and (found := tokens.find(taker)) is not None:
        found.handle(record)
        return
    logger = logging.root if record.name == "root" else logging.getLogger(record.name)
    if logger.hasHandlers() or not was_handled:
        logger.handle(record)


def _log_with_loguru(level: str | int, number: int, message: str, fields: dict[str, Any]) -> None:
    logger = importlib.import_module("loguru").logger
    try:
        logger.level(level)
    except ValueError:  # Only the worker knows that level.
        level = number
    logger.patch(lambda record: record.update(fields, extra=record["extra"] | fields["extra"])).log(
        level, "{}", message
    )
