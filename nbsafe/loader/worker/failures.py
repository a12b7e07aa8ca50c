"""An exception on its way from a worker to the cell: of its own type, with its frames, its causes and its sample."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import traceback
from typing import Any

from torch._utils import ExceptionWrapper, KeyErrorMessage

from nbsafe.base import introspect
from nbsafe.base.findings import NbSafeError
from nbsafe.graph.edges import is_plain
from nbsafe.loader.worker import current_samples
from nbsafe.loader.worker.frames import Frames
from nbsafe.state import own_modules
from nbsafe.workers import crashes

# On an error that is about to be raised in the cell: the traceback that it is to have there.
FRAMES = "_nbsafe_frames"
_MOST_CAUSES = 3
_PATHS = str, bytes, os.PathLike


class _FileName(str):
    """A file's name whose `repr` goes on with some more lines."""

    ending: str

    def __new__(cls, name: str, ending: str = "") -> _FileName:
        made = super().__new__(cls, name)
        made.ending = ending
        return made

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.ending}"


class WorkerFailure(ExceptionWrapper):
    """Takes the place of torch's wrapper, which keeps only the text of the traceback."""

    def __init__(self, exc_info: Any = None, where: str = "in a DataLoader worker", causes: int = _MOST_CAUSES) -> None:
        error: Any = (exc_info or sys.exc_info())[1]
        self.exc_type, self.exc_msg, self.where = type(error), "", ""
        with contextlib.suppress(Exception):
            self.exc_msg = str(error)
        self._frames = Frames(error.__traceback__)
        self._files: dict[str, str] = {}
        # The kernel sets this to its own dataset, which has the values that were too large to send back.
        self.dataset: object = None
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
            names = {name: getattr(error, name) for name in ("filename", "filename2")}
            self._files = {name: os.fsdecode(value) for name, value in names.items() if isinstance(value, _PATHS)}
            self._strerror = error.strerror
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
        error = (
            self._with_its_file() or self._with_message(message) or self._with_a_note() or self._of_a_subclass(message)
        )
        for note in self._notes:
            error.add_note(note)
        if self._cause:
            self._cause.dataset = self.dataset
            cause = self._cause.exception()
            setattr(error, self._link, cause.with_traceback(vars(cause).pop(FRAMES)))
        vars(error)[FRAMES] = self._frames.traceback(self.dataset)
        return error

    def reraise(self) -> None:
        raise self.exception()

    def _restored(self, error: Any) -> BaseException:
        for name, value in self._attributes.items():
            setattr(error, name, value)
        return error  # type: ignore[no-any-return]

    def _with_its_file(self) -> BaseException | None:
        """Make an OSError that names a file. Its text ends in that name's `repr`, so the sample goes there."""
        with contextlib.suppress(Exception):
            *_, last = self._files
            error: Any = self._restored(self.exc_type.__new__(self.exc_type))
            error.args, error.strerror = (error.errno, self._strerror), self._strerror
            for name, file in self._files.items():
                setattr(error, name, _FileName(file, self.where) if name == last and self.where else file)
            return error if self.where in str(error) else None
        return None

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


def advice_on_loading(error: Exception) -> str:
    """Return what may mend an error in loading the dataset, to follow a sentence."""
    if any(frame.f_code.co_name == "__hash__" for frame, _ in traceback.walk_tb(error.__traceback__)):
        return (
            ".\nObjects that hold each other in sets, or as keys, are hashed there before they have their attributes."
            "\nFix: Keep them in lists, or keep only their names in the sets"
        )
    if packages := [name for name in own_modules.every_one() if "." not in name]:
        fix = own_modules.how_to_import(packages[-1])
        return f".\nIf the cause is its copy of a module of yours, have workers import that, as in {fix}"
    return ""
