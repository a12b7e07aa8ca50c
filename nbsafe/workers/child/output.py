"""In a child: turn prints, warnings and log records into events of its journal."""

from __future__ import annotations

import functools
import io
import logging
import marshal
import sys
import threading
import warnings
from typing import Any

from nbsafe.base import displaying, introspect
from nbsafe.base.patching import Patches
from nbsafe.state.importlib_bootstrap import this_thread
from nbsafe.state.process_settings import loggers
from nbsafe.transport import logs
from nbsafe.workers.journal import write_event

_LONGEST_LINE = 1 << 16
_HOMES_OF_DISPLAY = "IPython.display", "matplotlib_inline.backend_inline"


class Output:
    """Redirects a child's output to its journal, until `patches` is undone."""

    def __init__(self, descriptor: int, patches: Patches, *, whole_lines: bool, is_forked: bool = False) -> None:
        """Redirect now. With `whole_lines` a flush sends no part of a line, so that workers' lines do not mix."""
        self._descriptor = descriptor
        self._inherited_handlers: set[logging.Handler] | None = None
        # A forked child has the kernel's own handlers and streams. Only Jupyter's stream is replaced there, whose
        # text from a child could otherwise reach the notebook after the cell has ended.
        names = [
            n for n in ("stdout", "stderr") if not is_forked or introspect.package_name(getattr(sys, n)) == "ipykernel"
        ]
        self._streams = [_Stream(self, name, whole_lines=whole_lines) for name in names]
        for stream in self._streams:
            patches.set(sys, stream.name, stream)
        patches.on_undo(self.flush)
        patches.set(displaying, "send", self._send_display)
        shell = sys.modules["IPython"].get_ipython() if is_forked and "IPython" in sys.modules else None
        if shell is not None:
            patches.set(shell.display_pub, "publish", self._send_display)
        if not is_forked:
            for name in _HOMES_OF_DISPLAY:
                patches.when_imported(name, lambda module: patches.set(module, "display", displaying.display))
            patches.set(warnings, "showwarning", self._send_warning)
            patches.set(logging.Logger, "callHandlers", lambda logger, record: self._send_record(logger, record))
            patches.when_imported("loguru", functools.partial(self._send_loguru_records, patches))

    def event(self, *event: object) -> None:
        if not this_thread.is_repeating or event[0] not in ("text", "warning", "record", "loguru"):
            write_event(self._descriptor, *event)

    def flush(self) -> None:
        for stream in self._streams:
            stream.finish_line()

    def note_handlers(self) -> None:
        """Note the log handlers that exist by now. They have twins in the kernel, so only later ones run here."""
        self._inherited_handlers = {handler for _, logger in loggers() for handler in logger.handlers}

    def _send_display(self, data: dict[str, Any], metadata: dict[str, Any] | None = None, **unused: object) -> None:
        self.flush()
        self.event("display", data, metadata or {})

    def _send_loguru_records(self, patches: Patches, loguru: Any) -> None:
        def send(message: Any) -> None:
            record = message.record
            fields = {name: record[name] for name in ("name", "module", "function", "line")}
            fields["extra"] = {name: _portable(value) for name, value in record["extra"].items()}
            # The formatted message ends with the traceback, if there is one.
            self.event("loguru", record["level"].name, record["level"].no, str(message).removesuffix("\n"), fields)

        loguru.logger.remove()
        loguru.logger.add(send, level=0, format="{message}", colorize=False, diagnose=False, backtrace=False)
        patches.on_undo(loguru.logger.remove)

    def _send_warning(self, message: object, category: type, filename: str, lineno: int, *unused: object) -> None:
        names = [(introspect.module_name(base), base.__qualname__) for base in category.__mro__]
        self.event("warning", str(message), [(str(module), name) for module, name in names], filename, lineno)

    def _send_record(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        was_handled = False
        current: logging.Logger | None = logger
        while current:
            for handler in current.handlers:
                if self._inherited_handlers is not None and handler not in self._inherited_handlers:
                    was_handled = True
                    if record.levelno >= handler.level:
                        handler.handle(record)
            current = current.parent if current.propagate else None
        fields = {name: _portable(value) for name, value in vars(record).items() if name not in ("args", "exc_info")}
        try:
            fields["msg"] = record.getMessage()
        except Exception as error:  # logging never lets a bad format stop the program
            fields["msg"] = f"{record.msg!r} could not be formatted: {error}"
        if record.exc_info and not record.exc_text:
            fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
        self.event("record", fields, was_handled, vars(logger).get(logs.TAKER))


def _portable(value: object) -> object:
    """Return a record's `extra` value in a form that loads without the worker's code."""
    if introspect.is_scalar(value):
        return value
    try:
        return marshal.loads(marshal.dumps(value)) if type(value) in (list, tuple, dict, set) else str(value)  # type: ignore[arg-type]
    except ValueError:
        return str(value)


class _Stream(io.TextIOBase):
    """Stands in for `sys.stdout` or `sys.stderr`."""

    encoding = "utf-8"
    errors = "backslashreplace"

    def __init__(self, output: Output, name: str, *, whole_lines: bool) -> None:
        self._output, self.name, self._whole_lines = output, name, whole_lines
        self._line = ""
        self._lock = threading.RLock()

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        with self._lock:
            *lines, self._line = (self._line + text).split("\n")
            for line in lines:
                self._output.event("text", self.name, line + "\n")
            if len(self._line) > _LONGEST_LINE:
                self.finish_line()
        return len(text)

    def flush(self) -> None:
        if not self._whole_lines:
            self.finish_line()

    def finish_line(self) -> None:
        with self._lock:
            line, self._line = self._line, ""
            if line:
                self._output.event("text", self.name, line + "\n" if self._whole_lines else line)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1 if self.name == "stdout" else 2

    @property
    def buffer(self) -> Any:
        return open(self.fileno(), "wb", buffering=0, closefd=False)
