"""A worker's stack frames with their variables, as data from which the kernel makes a real traceback.

tblib does the same, but its frames begin at the line that failed. IPython counts a function's lines from there, and
would point at the `def`.
"""

from __future__ import annotations

import ast
import os
import re
import sys
import traceback
import types
from typing import Any, NamedTuple

from nbsafe.base import introspect
from nbsafe.base.introspect import is_module
from nbsafe.base.origins import notebook
from nbsafe.loader.worker.variables import Copier, Variable

_PLUMBING = (
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    *(os.path.join("torch", "utils", "data", "_utils", name) for name in ("worker.py", "fetch.py")),
)
_MOST_FRAMES = 60


class _Frame(NamedTuple):
    """One frame of a worker's stack."""

    file: str
    function: str
    module: str
    first_line: int
    line: int
    variables: dict[str, Variable]
    parameters: tuple[str, ...]

    def made_again(self, inner: types.TracebackType | None, dataset: object) -> types.TracebackType:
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
        variables = {name: each.value(dataset) for name, each in self.variables.items()}
        try:
            function(*map(variables.pop, self.parameters))
        except NameError as error:
            made: Any = error.__traceback__
        made.tb_next.tb_frame.f_locals.update(variables)
        return types.TracebackType(inner, made.tb_next.tb_frame, made.tb_next.tb_lasti, line)


class Frames:
    """The user's and the libraries' frames of one traceback."""

    def __init__(self, trace: types.TracebackType | None) -> None:
        copier = Copier()
        self._frames: list[_Frame] = []
        entries = [
            e for e in traceback.walk_tb(trace) if not any(part in e[0].f_code.co_filename for part in _PLUMBING)
        ]
        known: dict[int, Variable] = {}
        # The innermost frames matter most, so they get the room first.
        for frame, line in reversed(entries[-_MOST_FRAMES:]):
            held, code = dict(frame.f_locals) if frame.f_locals is not frame.f_globals else {}, frame.f_code
            known |= {id(value): copier.variable(value) for value in held.values() if id(value) not in known}
            variables = {name: known[id(value)] for name, value in held.items()}
            module, first = str(frame.f_globals.get("__name__")), code.co_firstlineno
            parameters = tuple(name for name in code.co_varnames[: code.co_argcount] if name in variables)
            self._frames.append(
                _Frame(code.co_filename, code.co_name, module, first, max(line or 0, first), variables, parameters)
            )

    def traceback(self, dataset: object) -> types.TracebackType | None:
        """Make the traceback again, in the kernel."""
        chain = None
        for frame in self._frames:
            chain = frame.made_again(chain, dataset)
        return chain


def _globals_for(file: str, module: str) -> dict[str, Any]:
    """Return a frame's globals. Of the notebook's data it gets only what its cell names, since it keeps that alive."""
    if file not in notebook.cell_numbers:
        return {"__name__": module, **introspect.instance_dict(sys.modules.get(module))}
    text = next((cell.source for cell in notebook.cells if cell.filename == file), "")
    words = set(re.findall(r"\w+", text)) | {"__name__"}
    held = notebook.namespace.copy().items()
    return {n: v for n, v in held if n in words or introspect.is_definition(v) or is_module(v)}
