"""Keep a record of the cells that run, and of those that ran before nbsafe was loaded.

A front end also runs code of its own, as VS Code does for its Variables view. It asks for no history, nobody sees the
output, and there may be thousands of such requests. They are no cells. But some test runners ask for no history
either, so code that gives the notebook a public name is always a cell.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from nbsafe.base.origins import PYTHON_CELL_MAGICS, Cell, notebook, parse
from nbsafe.base.patching import Patches
from nbsafe.syntax.statements import bound_names

_CELL_FILE = re.compile(r"^<ipython-input-|ipython-input-[\d-]+\.py$|ipykernel_\d+.\d+\.py$")


class _Latest(threading.local):
    """What is known of the code that this thread was given last."""

    has_history = False
    is_a_request = False
    # Whether a person is likely to see its output as it comes.
    is_watched = False
    cell_id: str | None = None


latest = _Latest()
# Told of each cell just before it is compiled, and of the body under its `%%time`.
observers: list[Callable[[Cell, Cell | None], None]] = []


def install(patches: Patches, shell: Any) -> None:
    for cell in _earlier_cells(shell):
        notebook.add_cell(cell)
    stock = shell.compile.cache

    def cache(transformed_code: str, number: int = 0, *args: Any, **options: Any) -> str:
        filename: str = stock(transformed_code, number, *args, **options)
        latest.is_a_request = not _is_a_cell(shell, transformed_code)
        latest.has_history, latest.is_watched = False, latest.has_history or (latest.is_watched and _is_under_a_magic())
        if latest.is_a_request:
            return filename
        # `ipython notebook.ipynb` keeps no history, and gives every cell the number 1.
        if notebook.cells and not hasattr(shell, "kernel") and not any(shell.history_manager.input_hist_parsed):
            number = max(notebook.cells[-1].number, number) + 1
        notebook.add_cell(cell := Cell(number, filename, transformed_code))
        body = None
        # `%%time` and `%%prun` compile their bodies themselves. Other magics hand theirs back as a cell.
        if transformed_code.startswith(("get_ipython().run_cell_magic('time'", "get_ipython().run_cell_magic('prun'")):
            source = shell.input_transformer_manager.transform_cell(_body_under_a_magic(cell))
            notebook.add_cell(body := Cell(number, "", source))
        for observe in observers:
            observe(cell, body)
        return filename

    patches.set(shell.compile, "cache", cache)
    on_event(patches, shell, "pre_run_cell", _note_request)


def _note_request(info: Any) -> None:
    latest.has_history = info.store_history
    if info.store_history or not _is_under_a_magic():
        latest.cell_id = getattr(info, "cell_id", None)


def on_event(patches: Patches, shell: Any, event: str, callback: Callable[..., object]) -> None:
    def unregister() -> None:
        with contextlib.suppress(ValueError):
            shell.events.unregister(event, callback)

    shell.events.register(event, callback)
    patches.on_undo(unregister)


def _is_a_cell(shell: Any, source: str) -> bool:
    """Whether the user wrote this. What a magic runs, as `%%capture` and `%run` do, has no history either."""
    if latest.has_history or not hasattr(shell, "kernel") or "worker_safe" in source:
        return True
    return _is_under_a_magic() or any(not name.startswith("_") for name in bound_names(parse(source)))


def _is_under_a_magic() -> bool:
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return not {"run_cell_magic", "run_line_magic"}.isdisjoint(callers)


def _earlier_cells(shell: Any) -> Iterator[Cell]:
    # A cell's source is in linecache, under the name that its code objects have.
    numbers = getattr(shell.compile, "_filename_map", {})
    files = {
        "".join(entry[2]).rstrip(): name
        for name, entry in list(linecache.cache.items())
        if len(entry) == 4 and (name in numbers or _CELL_FILE.search(name))
    }
    history = [source.rstrip() for source in shell.history_manager.input_hist_parsed]
    known = set(history)
    unnumbered = [Cell(numbers.get(name, 0), name, source) for source, name in files.items() if source not in known]
    for cell in unnumbered + [Cell(n, files.get(source, ""), source) for n, source in enumerate(history) if source]:
        yield cell
        if body := _body_under_a_magic(cell):
            yield Cell(cell.number, "", shell.input_transformer_manager.transform_cell(body))


def _body_under_a_magic(cell: Cell) -> str:
    if not cell.source.startswith("get_ipython().run_cell_magic("):
        return ""
    match cell.tree.body:
        case [ast.Expr(ast.Call(args=[ast.Constant(name), _, ast.Constant(str(body))]))] if name in PYTHON_CELL_MAGICS:
            return body
    return ""
