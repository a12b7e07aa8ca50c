"""A worker's stack frames with their variables, as data from which the kernel makes a real traceback."""

from __future__ import annotations

import contextlib
import copyreg
import io
import os
import pickle
import re
import reprlib
import sys
import traceback
import types
from dataclasses import dataclass
from typing import Any

import torch

from nbsafe import introspect
from nbsafe.loader.worker.batch_sending import BatchPickler
from nbsafe.origins import notebook

_PLUMBING = (
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    *(os.path.join("torch", "utils", "data", "_utils", name) for name in ("worker.py", "fetch.py")),
)
_LARGEST_VALUE, _MOST_BYTES, _MOST_FRAMES = 1 << 20, 16 << 20, 60
_short = reprlib.Repr()
_short.maxother = _short.maxstring = 400


class Described:
    """Stands in for a variable that could not cross or is large. It has its `repr`, and its attributes."""

    def __init__(self, text: str, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, __text__=text)

    def __repr__(self) -> str:
        return str(vars(self)["__text__"])


@dataclass
class _Variable:
    text: str
    pickled: bytes | None
    attributes: dict[str, _Variable]

    def value(self) -> Any:
        with contextlib.suppress(Exception):
            return pickle.loads(self.pickled or b"")
        return Described(self.text, {name: each.value() for name, each in self.attributes.items()})


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_VALUE:
            raise OverflowError
        return super().write(data)


class _Copier(BatchPickler):
    """Pickles by value alone, since the worker may be gone by the time that the user looks."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            if obj.numel() * obj.element_size() > _LARGEST_VALUE:
                raise OverflowError
            return obj.detach().cpu().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        # A copy's `__del__` might delete the folder that the original uses.
        if hasattr(type(obj), "__del__"):
            raise TypeError
        return super().reducer_override(obj)


class Frames:
    """The user's and the libraries' frames of one traceback."""

    def __init__(self, trace: types.TracebackType | None) -> None:
        self._bytes_left = _MOST_BYTES
        self._frames: list[tuple[str, str, int, str, dict[str, _Variable]]] = []
        entries = [
            e for e in traceback.walk_tb(trace) if not any(part in e[0].f_code.co_filename for part in _PLUMBING)
        ]
        known: dict[int, _Variable] = {}
        # The innermost frames matter most, so they get the room first.
        for frame, line in reversed(entries[-_MOST_FRAMES:]):
            held = dict(frame.f_locals) if frame.f_locals is not frame.f_globals else {}
            known |= {id(value): self._variable(value) for value in held.values() if id(value) not in known}
            variables = {name: known[id(value)] for name, value in held.items()}
            module = str(frame.f_globals.get("__name__"))
            self._frames.insert(0, (frame.f_code.co_filename, frame.f_code.co_name, line, module, variables))

    def _variable(self, value: Any, *, with_attributes: bool = True) -> _Variable:
        text = f"<{introspect.short_name(value)} object>"
        with contextlib.suppress(Exception):
            text = _short.repr(value)
        with contextlib.suppress(Exception):
            if self._bytes_left > 0:
                # With this protocol an array is written from its own memory, and so is refused without a copy.
                pickler = _Copier(output := _Bounded(), 5)
                pickler.dispatch_table = copyreg.dispatch_table
                pickler.dump(value)
                self._bytes_left -= output.tell()
                return _Variable(text, output.getvalue(), {})
        attributes = (
            introspect.instance_dict(value) if with_attributes and not isinstance(value, types.ModuleType) else {}
        )
        return _Variable(
            text, None, {name: self._variable(each, with_attributes=False) for name, each in attributes.items()}
        )

    def traceback(self) -> types.TracebackType | None:
        """In the kernel: make the frames again."""
        import tblib

        chain: Any = None
        for file, function, line, module, variables in reversed(self._frames):
            if origin := notebook.sidecar_lines.get(file, {}).get(line):
                cell = next((cell for cell in notebook.cells if cell.number == origin[0] and cell.filename), None)
                file, line = (cell.filename, origin[1]) if cell else (file, line)
            code = {"co_filename": file, "co_name": function}
            frame = {"f_code": code, "f_lineno": line, "f_globals": {}}
            link = tblib.Traceback.from_dict({"tb_frame": frame, "tb_lineno": line, "tb_next": None})
            link.tb_frame.f_globals = _globals_for(file, module)
            link.tb_frame.f_locals = {name: each.value() for name, each in variables.items()}
            link.tb_next, chain = chain, link
        return chain.as_traceback() if chain else None


def _globals_for(file: str, module: str) -> dict[str, Any]:
    """Return a frame's globals. Of the notebook's data it gets only what its cell names, since it keeps that alive."""
    if file not in notebook.cell_numbers:
        return {"__name__": module, **introspect.instance_dict(sys.modules.get(module))}
    text = next((cell.source for cell in notebook.cells if cell.filename == file), "")
    words = set(re.findall(r"\w+", text)) | {"__name__"}
    held = notebook.namespace.copy().items()
    return {n: v for n, v in held if n in words or introspect.is_definition(v) or introspect.is_a(v, types.ModuleType)}
