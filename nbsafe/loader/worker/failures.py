"""An exception on its way from a worker to the cell: of its own type, with its frames, its causes and its sample."""

from __future__ import annotations

import contextlib
import pickle
import sys
from typing import Any

from torch._utils import ExceptionWrapper, KeyErrorMessage

from nbsafe.base import introspect
from nbsafe.base.findings import NbSafeError
from nbsafe.graph.edges import is_plain
from nbsafe.loader.worker import current_samples
from nbsafe.loader.worker.frames import Frames
from nbsafe.workers import crashes

# On an error that is about to be raised in the cell: the traceback that it is to have there.
FRAMES = "_nbsafe_frames"
_MOST_CAUSES = 3


class WorkerFailure(ExceptionWrapper):
    """Takes the place of torch's wrapper, which keeps only the text of the traceback."""

    def __init__(self, exc_info: Any = None, where: str = "in a DataLoader worker", causes: int = _MOST_CAUSES) -> None:
        error: Any = (exc_info or sys.exc_info())[1]
        self.exc_type, self.exc_msg, self.where = type(error), "", ""
        with contextlib.suppress(Exception):
            self.exc_msg = str(error)
        self._frames = Frames(error.__traceback__)
        if where:
            sample = ""
            with contextlib.suppress(Exception):
                sample = current_samples.blamed(error)
            self.where = "\n".join(filter(None, [f"Raised {where}{sample}", crashes.advice_for(error)]))
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        self._cause = WorkerFailure((None, cause, None), "", causes - 1) if cause and causes else None
        self._link = "__cause__" if error.__cause__ else "__context__"
        self._notes = [str(note) for note in getattr(error, "__notes__", ())]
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
        """Make one for a cause that nbsafe states itself, to which a traceback would add nothing."""
        return cls((None, NbSafeError(str(message)), None), "")

    def exception(self) -> BaseException:
        """Make the error again, in the kernel."""
        message = "\n".join(filter(None, [self.exc_msg, self.where]))
        error = self._with_message(message) or self._with_a_note() or self._of_a_subclass(message)
        for note in self._notes:
            error.add_note(note)
        if self._cause:
            cause = self._cause.exception()
            setattr(error, self._link, cause.with_traceback(vars(cause).pop(FRAMES)))
        vars(error)[FRAMES] = self._frames.traceback()
        return error

    def reraise(self) -> None:
        raise self.exception()

    def _restored(self, error: Any) -> BaseException:
        for name, value in self._attributes.items():
            setattr(error, name, value)
        return error  # type: ignore[no-any-return]

    def _with_message(self, message: str) -> BaseException | None:
        """Make the error with this message, and without its `__init__`, which may want other arguments."""
        with contextlib.suppress(Exception):
            error = self._restored(self.exc_type.__new__(self.exc_type))
            error.args = (KeyErrorMessage(message) if isinstance(error, KeyError) else message,)
            if message in str(error):
                return error
        return None

    def _with_a_note(self) -> BaseException | None:
        """Make the error from its own arguments, with the sample in a note. That suits a class with a `__str__`."""
        with contextlib.suppress(Exception):
            arguments = pickle.loads(self._original or b"")
            try:
                error = self.exc_type(*arguments)
            except Exception:
                error = self.exc_type.__new__(self.exc_type, *arguments)
            str(error := self._restored(error))
            if self.where:
                error.add_note(self.where)
            return error
        return None

    def _of_a_subclass(self, message: str) -> BaseException:
        """Make the error as an instance of a subclass that shows this message."""
        try:
            cls: Any = type(self.exc_type.__name__, (self.exc_type,), {"__str__": lambda _: message})
            return self._restored(cls.__new__(cls))
        except Exception:  # a type from C that can be neither made nor extended
            return RuntimeError(message)
