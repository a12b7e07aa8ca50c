"""Run a marked cell with a call between each two of its statements. An unmarked cell is not touched.

The calls are added to the syntax tree, so the cell keeps its text, its line numbers and its tracebacks.
"""

from __future__ import annotations

import ast
import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from IPython.core.error import UsageError

from nbsafe.base import origins, reporting
from nbsafe.base.origins import Cell
from nbsafe.base.patching import Patches
from nbsafe.base.reporting import say
from nbsafe.notebook import cells, marks
from nbsafe.sidecar import marking, members, registry, store, telling
from nbsafe.sidecar.members import Member
from nbsafe.syntax.statements import statements_of

_TASK = "writing a sidecar"
_CALLER = f"__import__('sys').modules[{__name__!r}]._thread.runs[-1]"


class _Thread(threading.local):
    """ipykernel's subshells run cells side by side, each in its own thread."""

    def __init__(self) -> None:
        # The marked cells that are running, the innermost last.
        self.runs: list[_Run] = []


_thread = _Thread()


class _Run(ast.NodeTransformer):
    """A marked cell, from just before it is compiled until it has ended."""

    def __init__(self, shell: Any, cell: Cell, filename: str) -> None:
        """`filename` is that of the code which IPython runs: under `%%time`, the cell around this one."""
        self._cell, self.filename, self._patches = cell, filename, Patches()
        self._marked: marking.MarkedCell | None = None
        self._bad_line = self._write_error = ""
        self._has_begun = False
        try:
            mark = marks.mark_of(cell)
            _leave_files(cell, mark.file)
            if mark.file:
                store.check_name(mark.file)
            self._marked = marking.MarkedCell(Member(_without_timing(cell), cells.latest.cell_id, mark.keep), mark.file)
            self._statements = iter(statements_of(self._marked.watch.member.cell))
        except UsageError as error:
            self._bad_line = str(error)
        except store.SidecarError as error:  # The cell runs all the same, and raises at its end.
            self._write_error = str(error)
        self._patches.add_to(shell.ast_transformers, self)

    def visit_Module(self, tree: ast.Module) -> ast.Module:
        if self._has_begun or _places(tree) != _places(self._cell.tree):
            return tree
        self._has_begun, body = True, []
        for node in [] if self._bad_line else tree.body:
            # Nothing may stand before `from __future__ import`.
            body += [node] if getattr(node, "module", "") == "__future__" else [_call("before_statement", node), node]
            if isinstance(node, ast.Expr):  # The last one's value is still the cell's output.
                node.value = _call("end" if node is tree.body[-1] else "after_expression", node, node.value).value
        if not body or not isinstance(body[-1], ast.Expr):
            body.append(_call("end", (tree.body or [ast.Pass(lineno=1)])[-1]))
        tree.body = body
        return tree

    def before_statement(self) -> None:
        if self._marked:
            with self._never_failing(self._marked) as marked:
                marked.before(
                    next(each for each in self._statements if getattr(each.node, "module", "") != "__future__")
                )

    def after_expression(self, value: object) -> object:
        if self._marked:
            self._marked.watch.note_result(value)
        return value

    def end(self, value: object = None) -> object:
        self.after_expression(value)
        self.close(has_failed=False)
        if self._bad_line or self._write_error:
            raise UsageError(self._bad_line or self._write_error)
        return value

    def close(self, *, has_failed: bool) -> None:
        _thread.runs.remove(self)
        self._patches.undo()
        if self._marked and self._has_begun:
            with self._never_failing(self._marked) as marked:
                marked.finish(has_failed=has_failed)

    @contextlib.contextmanager
    def _never_failing(self, marked: marking.MarkedCell) -> Iterator[marking.MarkedCell]:
        """Run a step of the sidecar's. After a fault in one, no file is written from what was seen."""
        self._marked = None
        with reporting.own_faults_skipped(_TASK):
            try:
                yield marked
            except store.SidecarError as error:
                self._write_error = str(error)
            else:
                self._marked = marked


def _places(tree: ast.Module) -> list[tuple[int, int]]:
    return [(node.lineno, node.col_offset) for node in tree.body]


def _call(method: str, beside: ast.stmt, *arguments: ast.expr) -> ast.Expr:
    """Make a call of the running cell's method. It finds this module by name, so the namespace gets nothing new."""
    call: Any = ast.parse(f"{_CALLER}.{method}()").body[0]
    for node in ast.walk(call):
        vars(node).update(lineno=beside.lineno, end_lineno=beside.lineno, col_offset=0, end_col_offset=0)
    call.value.args = list(arguments)
    return call  # type: ignore[no-any-return]


def _without_timing(cell: Cell) -> Cell:
    """Return the cell with `x = f()` in place of each line `%time x = f()`."""
    lines = cell.source.split("\n")
    for node in cell.tree.body:
        match node:
            case ast.Expr(
                ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant("time"), ast.Constant(str(code))])
            ):
                if node.lineno == node.end_lineno and len(origins.parse(code).body) == 1:
                    lines[node.lineno - 1] = code
    return cell if (source := "\n".join(lines)) == cell.source else Cell(cell.number, cell.filename, source)


def _leave_files(cell: Cell, file: str | None) -> None:
    """Take a cell out of every file but the one that it names now."""
    cell_id, cell = cells.latest.cell_id, _without_timing(cell)
    _remove(lambda name, member: name != file and members.is_run_of(member, cell, cell_id))


def _remove(is_gone: Callable[[str, Member], bool]) -> None:
    with reporting.own_faults_skipped(_TASK):
        try:
            marking.remove_cells(is_gone)
        except store.SidecarError as error:
            say(str(error))


def install(patches: Patches, shell: Any) -> None:
    def before_cell(cell: Cell, body: Cell | None) -> None:
        if any(members.files.values()):
            # JupyterLab sends these along with the next cell that runs.
            parent = shell.kernel.get_parent() if hasattr(getattr(shell, "kernel", None), "get_parent") else {}
            deleted = parent.get("metadata", {}).get("deletedCells") or ()
            _remove(lambda _, member: member.cell_id in deleted)
        if marks.is_marked(body or cell):
            _thread.runs.append(_Run(shell, body or cell, cell.filename))
        elif any(members.files.values()) and not (
            cell.source.startswith("get_ipython()") and "worker_safe" in cell.source
        ):
            _leave_files(body or cell, None)

    patches.add_to(cells.observers, before_cell)
    cells.on_event(patches, shell, "post_execute", _after_cell)


def _after_cell() -> None:
    """End the marked cells that stopped half way, and bring the sidecars' definitions up to date."""
    if _thread.runs:
        running = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
        for run in [run for run in reversed(_thread.runs) if run.filename not in running]:
            run.close(has_failed=True)
    if registry.sidecars and not _thread.runs and not cells.latest.is_a_request:
        with reporting.own_faults_skipped(_TASK):
            registry.release_replaced()
            telling.tell_of_changes()
