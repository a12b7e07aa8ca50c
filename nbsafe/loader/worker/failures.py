"""An exception on its way from a worker to the cell: of its own type, with its source, cell, line and sample."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import traceback
from typing import Any

from torch._utils import ExceptionWrapper, KeyErrorMessage

from nbsafe import introspect, origins
from nbsafe.findings import NbSafeError
from nbsafe.graph.edges import is_plain
from nbsafe.loader.worker import current_samples
from nbsafe.workers import crashes

_PLUMBING = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(os.path.join("torch", "utils", "data", "_utils", name) for name in ("worker.py", "fetch.py", "collate.py")),
)


class WorkerTraceback(Exception):
    """The cause of an exception whose own message has no room for the worker's traceback."""


class WorkerFailure(ExceptionWrapper):
    def __init__(self, exc_info: Any = None, where: str = "in a DataLoader worker") -> None:
        error: Any = (exc_info or sys.exc_info())[1]
        self.exc_type = type(error)
        self.where = f"{where}, on {in_hand}" if (in_hand := current_samples.in_hand()) else where
        summary = traceback.TracebackException.from_exception(error)
        summary.stack[:] = [frame for frame in summary.stack if not any(part in frame.filename for part in _PLUMBING)]
        self.exc_msg = "".join(summary.format()) + crashes.advice_for(error)
        self._attributes = {name: value for name, value in vars(error).items() if is_plain(value)}
        self._attributes.pop("__notes__", None)
        if isinstance(error, OSError):
            self._attributes["errno"] = error.errno
        self._original = None
        if introspect.class_attribute(self.exc_type, "__str__") is not BaseException.__str__:
            with contextlib.suppress(Exception):
                self._original = pickle.dumps(error.args)

    @classmethod
    def plain(cls, message: object) -> WorkerFailure:
        """For a cause that nbsafe states itself, to which a traceback would add nothing."""
        failure = cls((None, NbSafeError(str(message)), None))
        failure.where, failure.exc_msg, failure._attributes = "", str(message), {"findings": []}
        return failure

    def exception(self) -> BaseException:
        heading = f"Caught {self.exc_type.__name__} {self.where}.\n" if self.where else ""
        message = origins.with_cell_places(heading + self.exc_msg.rstrip("\n"))
        error = self._with_message(message) or self._with_cause(message) or self._of_a_subclass(message)
        vars(error)["_nbsafe_from_worker"] = True
        return error

    def reraise(self) -> None:
        raise self.exception()

    def _restored(self, error: Any) -> BaseException:
        for name, value in self._attributes.items():
            setattr(error, name, value)
        return error  # type: ignore[no-any-return]

    def _with_message(self, message: str) -> BaseException | None:
        """Without its `__init__`, which may want other arguments than a message."""
        with contextlib.suppress(Exception):
            error = self._restored(self.exc_type.__new__(self.exc_type))
            error.args = (KeyErrorMessage(message) if isinstance(error, KeyError) else message,)
            if message in str(error):
                return error
        return None

    def _with_cause(self, message: str) -> BaseException | None:
        with contextlib.suppress(Exception):
            arguments = pickle.loads(self._original or b"")
            try:
                error = self.exc_type(*arguments)
            except Exception:
                error = self.exc_type.__new__(self.exc_type, *arguments)
            str(error := self._restored(error))
            error.__cause__ = WorkerTraceback(message)
            return error
        return None

    def _of_a_subclass(self, message: str) -> BaseException:
        try:
            cls: Any = type(self.exc_type.__name__, (self.exc_type,), {"__str__": lambda _: message})
            return self._restored(cls.__new__(cls))
        except Exception:  # a type from C that can be neither made nor extended
            return RuntimeError(message)
