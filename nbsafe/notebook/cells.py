"""Keep a record of the cells that run, and of those that ran before nbsafe was loaded."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator
from typing import Any

from nbsafe.origins import PYTHON_CELL_MAGICS, Cell, notebook
from nbsafe.patching import Patches

_CELL_FILE = re.compile(r"^<ipython-input-|ipykernel_\d+.\d+\.py$")


def install(patches: Patches, shell: Any) -> None:
    for cell in _earlier_cells(shell):
        notebook.add_cell(cell)
    stock = shell.compile.cache

    def cache(transformed_code: str, number: int = 0, *args: Any, **options: Any) -> str:
        filename: str = stock(transformed_code, number, *args, **options)
        # `ipython notebook.ipynb` keeps no history, and gives every cell the number 1.
        if notebook.cells and not hasattr(shell, "kernel") and not any(shell.history_manager.input_hist_parsed):
            number = max(notebook.cells[-1].number, number) + 1
        notebook.add_cell(Cell(number, filename, transformed_code))
        return filename

    patches.set(shell.compile, "cache", cache)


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
