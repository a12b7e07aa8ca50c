"""A worker's stack frames with their variables, as data from which the kernel makes a real traceback.

tblib does the same, but its frames begin at the line that failed. IPython counts a function's lines from there, and
would point at the `def`.
"""

from __future__ import annotations

import ast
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
from typing import Any, NamedTuple

import torch

from nbsafe.base import introspect, origins
from nbsafe.base.origins import notebook
from nbsafe.loader.worker.batch_sending import BatchPickler
from nbsafe.transport import objects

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
    """A variable on its way to the kernel: its pickle if it has one, and else its `repr` and attributes."""

    text: str
    pickled: bytes | None
    attributes: dict[str, _Variable]

    def value(self) -> Any:
        with contextlib.suppress(Exception):
            return pickle.loads(self.pickled or b"")
        return Described(self.text, {name: each.value() for name, each in self.attributes.items()})


class _Bounded(io.BytesIO):
    """A buffer that refuses to grow beyond the largest value."""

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
        # In the kernel, a copy's `__del__` or `__setstate__` might delete the folder that the original uses.
        hooks = objects.overrides(type(obj), "__setstate__", "__reduce__", "__reduce_ex__")
        if hasattr(type(obj), "__del__") or any(map(origins.is_users_code, hooks)):
            raise TypeError
        return super().reducer_override(obj)


class _Frame(NamedTuple):
    """One frame of a worker's stack."""

    file: str
    function: str
    module: str
    first_line: int
    line: int
    variables: dict[str, _Variable]
    parameters: tuple[str, ...]

    def made_again(self, inner: types.TracebackType | None) -> types.TracebackType:
        """Call a function that fails and claims to stand at this place, with these variables. Put it before `inner`."""
        file, first_line, line = self.file, self.first_line, self.line
        if origin := notebook.sidecar_lines.get(file, {}).get(line):
            for cell in (cell for cell in notebook.cells if cell.number == origin[0] and cell.filename):
                file, first_line, line = cell.filename, max(1, self.first_line + origin[1] - self.line), origin[1]
        tree: Any = ast.parse("lambda: __no_such_name__", mode="eval")
        # Without columns, nothing tries to underline a part of the line.
        vars(tree.body.body).update(
            lineno=line - first_line + 1, end_lineno=line - first_line + 1, col_offset=-1, end_col_offset=-1
        )
        function = eval(compile(tree, file, "eval"), _globals_for(file, self.module))
        function.__code__ = function.__code__.replace(
            co_name=self.function,
            co_qualname=self.function,
            co_firstlineno=first_line,
            co_varnames=self.parameters,
            co_argcount=len(self.parameters),
            co_nlocals=len(self.parameters),
        )
        variables = {name: each.value() for name, each in self.variables.items()}
        try:
            function(*map(variables.pop, self.parameters))
        except NameError as error:
            made: Any = error.__traceback__
        made.tb_next.tb_frame.f_locals.update(variables)
        return types.TracebackType(inner, made.tb_next.tb_frame, made.tb_next.tb_lasti, line)


class Frames:
    """The user's and the libraries' frames of one traceback."""

    def __init__(self, trace: types.TracebackType | None) -> None:
        self._bytes_left = _MOST_BYTES
        self._frames: list[_Frame] = []
        entries = [
            e for e in traceback.walk_tb(trace) if not any(part in e[0].f_code.co_filename for part in _PLUMBING)
        ]
        known: dict[int, _Variable] = {}
        # The innermost frames matter most, so they get the room first.
        for frame, line in reversed(entries[-_MOST_FRAMES:]):
            held, code = dict(frame.f_locals) if frame.f_locals is not frame.f_globals else {}, frame.f_code
            known |= {id(value): self._variable(value) for value in held.values() if id(value) not in known}
            variables = {name: known[id(value)] for name, value in held.items()}
            module, first = str(frame.f_globals.get("__name__")), code.co_firstlineno
            parameters = tuple(name for name in code.co_varnames[: code.co_argcount] if name in variables)
            self._frames.append(
                _Frame(code.co_filename, code.co_name, module, first, max(line or 0, first), variables, parameters)
            )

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
        attributes = {}
        if with_attributes and not isinstance(value, types.ModuleType):
            attributes = dict(introspect.instance_dict(value))
        with contextlib.suppress(Exception):
            if hasattr(type(value), "shape"):
                attributes["shape"] = value.shape
                attributes["dtype"] = value.dtype
        return _Variable(
            text, None, {name: self._variable(each, with_attributes=False) for name, each in attributes.items()}
        )

    def traceback(self) -> types.TracebackType | None:
        """Make the traceback again, in the kernel."""
        chain = None
        for frame in self._frames:
            chain = frame.made_again(chain)
        return chain


def _globals_for(file: str, module: str) -> dict[str, Any]:
    """Return a frame's globals. Of the notebook's data it gets only what its cell names, since it keeps that alive."""
    if file not in notebook.cell_numbers:
        return {"__name__": module, **introspect.instance_dict(sys.modules.get(module))}
    text = next((cell.source for cell in notebook.cells if cell.filename == file), "")
    words = set(re.findall(r"\w+", text)) | {"__name__"}
    held = notebook.namespace.copy().items()
    return {n: v for n, v in held if n in words or introspect.is_definition(v) or introspect.is_a(v, types.ModuleType)}
