"""Tell the recorder of each top-level statement as it runs, and give a marked cell its sidecar.

IPython compiles and runs a cell one statement at a time, so wrapping that step changes neither the code nor
its tracebacks. Only `%time` runs its body in one piece. There calls are added between the statements.
"""

from __future__ import annotations

import ast
import contextlib
import threading
import types
from collections.abc import Iterator
from typing import Any

from IPython.core.error import UsageError

from nbsafe import reporting
from nbsafe.history import effects, writing
from nbsafe.history.recorder import recorder
from nbsafe.history.running import Run
from nbsafe.history.statements import statements_of
from nbsafe.notebook import cells, marking
from nbsafe.origins import Cell, notebook
from nbsafe.patching import Patches
from nbsafe.sidecar import registry, store
from nbsafe.sidecar.marking import MarkedCell, tell_of_changes

_TASK = "following the notebook's statements"


class _RunningCell:
    """A cell, from its first statement until its last has ended."""

    def __init__(self, cell: Cell, nodes: list[ast.stmt]) -> None:
        self.cell = cell
        by_place = {(s.node.lineno, s.node.col_offset): s for s in statements_of(cell)}
        self._statements = iter([by_place.get((node.lineno, node.col_offset)) for node in nodes])
        self.marked: MarkedCell | None = None
        # The marked cell in which this is the body of a `%time`.
        self.within: MarkedCell | None = None
        self.write_error = ""
        self.run: Run | None = None
        self._changed: set[str] = set()

    def look_for_the_mark(self, cell_id: str | None = None) -> None:
        """Begin the cell's sidecar, if it is marked.

        A file that cannot be written does not stop the cell, and is told of at its end.
        """
        try:
            self.marked = marking.begin(self.cell, cell_id)
        except store.SidecarError as error:
            self.write_error = str(error)
        recorder.just_seen = set()

    def next_statement(self) -> None:
        self.end_statement(has_failed=False)
        if (statement := next(self._statements, None)) is not None:
            with self._never_failing():
                if self.marked:
                    self.marked.before(statement)
                self.run = Run(statement)

    def end_statement(self, *, has_failed: bool) -> None:
        run, self.run = self.run, None
        if run is not None:
            with self._never_failing():
                steps = run.finish(has_failed=has_failed)
                registry.release_replaced({name for step in steps for name in step.binds})
                self._changed |= {name for step in steps for name in step.binds | step.edits} - run.merely_read
                if marked := self.marked or self.within:
                    marked.after(steps)

    def end(self, *, has_failed: bool) -> None:
        self.end_statement(has_failed=has_failed)
        with self._never_failing():
            if self.marked:
                self.marked.finish(has_failed=has_failed)
            tell_of_changes(self._changed)

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        with _recording, reporting.own_faults_skipped(_TASK):
            try:
                yield
            except store.SidecarError as error:
                self.write_error = str(error)


class _Thread(threading.local):
    """ipykernel's subshells run cells side by side, each in its own thread."""

    def __init__(self) -> None:
        # The cells that are running, the innermost last, as when `%%capture` runs its body.
        self.cells: list[_RunningCell] = []


_thread, _recording = _Thread(), threading.RLock()


def install(patches: Patches, shell: Any) -> None:

    effects.start_listening()
    recorder.reset()
    with reporting.own_faults_skipped(_TASK):
        writing.add_earlier_cells(notebook.cells)
    run_nodes, run_code, publish = shell.run_ast_nodes, shell.run_code, shell.display_pub.publish

    async def run_ast_nodes(nodes: list[ast.stmt], cell_name: str, *args: Any, **options: Any) -> Any:
        cell = next((cell for cell in reversed(notebook.cells) if cell.filename == cell_name), None)
        if cell is None:
            return await run_nodes(nodes, cell_name, *args, **options)
        running, has_failed, depth = _RunningCell(cell, nodes), True, len(_thread.cells)
        try:
            running.look_for_the_mark(getattr(getattr(options.get("result"), "info", None), "cell_id", None))
            _thread.cells.append(running)
            try:
                has_failed = await run_nodes(nodes, cell_name, *args, **options)
            finally:
                _end_cells_above(depth, has_failed=bool(has_failed))
            if running.write_error:
                raise UsageError(running.write_error)
        except UsageError as error:
            options["result"].error_in_exec = error
            shell.showtraceback()
            return True
        return has_failed

    async def run_one(code: types.CodeType, *args: Any, **options: Any) -> Any:
        if _thread.cells and cells.latest.is_a_request:
            return await run_code(code, *args, **options)
        if not (depth := len(_thread.cells)):
            _thread.cells.extend(_rest_of_the_loading_cell(code))
        if _thread.cells:
            _thread.cells[-1].next_statement()
        has_failed = await run_code(code, *args, **options)
        _end_cells_above(depth, has_failed=bool(has_failed))
        if depth:
            _thread.cells[-1].end_statement(has_failed=bool(has_failed))
        return has_failed

    def publish_and_note(*args: Any, **options: Any) -> Any:
        for seen in effects.running[-1:]:
            is_picture = any(kind.startswith("image/") for kind in options.get("data") or (args or [()])[0])
            seen.kinds.add("picture" if is_picture else "output")
        return publish(*args, **options)

    patches.set(shell, "run_ast_nodes", run_ast_nodes)
    patches.set(shell, "run_code", run_one)
    patches.set(shell.display_pub, "publish", publish_and_note)
    timed = _TimedBodies()
    patches.add_to(shell.input_transformers_post, timed.note_source)
    patches.add_to(shell.ast_transformers, timed)


def _rest_of_the_loading_cell(code: types.CodeType) -> list[_RunningCell]:
    """Return the statement of the cell with `%load_ext nbsafe` that this code is.

    That cell had begun before nbsafe could see it, so the statement is found by its line.
    """
    line = max((line or 0 for _, _, line in code.co_lines()), default=0)
    found = [cell for cell in notebook.cells if cell.filename == code.co_filename][-1:]
    return [_RunningCell(cell, [node for node in cell.tree.body if node.lineno <= line][-1:]) for cell in found]


def _end_cells_above(depth: int, *, has_failed: bool) -> None:
    while len(_thread.cells) > depth:
        (ended := _thread.cells.pop()).end(has_failed=has_failed)
        if ended.write_error and _thread.cells and not ended.cell.filename:
            _thread.cells[-1].write_error = ended.write_error


class _TimedBodies(ast.NodeTransformer):
    """Adds calls between the statements in the body of `%time`, so that each is followed by itself."""

    def __init__(self) -> None:
        self._source: str | None = None

    def note_source(self, lines: list[str]) -> list[str]:
        self._source = "".join(lines)
        return lines

    def visit_Module(self, tree: ast.Module) -> ast.Module:
        source, self._source = self._source, None
        if (
            source is None
            or cells.latest.is_a_request
            or (notebook.cells and notebook.cells[-1].source == source and notebook.cells[-1].filename)
        ):
            return tree
        # It is the body of a magic, which is compiled without being cached.
        notebook.add_cell(cell := Cell(notebook.cells[-1].number if notebook.cells else 0, "", source))
        if not (_thread.cells and (outer := _thread.cells[-1].run) and _is_time_magic(outer.statement.node)):
            return tree
        running = _RunningCell(cell, tree.body)
        running.look_for_the_mark()
        running.within = _thread.cells[-1].marked
        _thread.cells.append(running)
        running.next_statement()
        body = tree.body[:1]
        for node in tree.body[1:]:
            body += [node] if getattr(node, "module", "") == "__future__" else [_call_next_statement(node), node]
        tree.body = body
        return tree


def _is_time_magic(node: ast.stmt) -> bool:
    return ast.unparse(node).startswith(
        ("get_ipython().run_cell_magic('time',", "get_ipython().run_line_magic('time',")
    )


def _call_next_statement(before: ast.stmt) -> ast.stmt:
    """Make the statement that tells the recorder of the next one.

    It finds this module by name, so that nothing is added to the user's namespace.
    """
    call = ast.parse(f"__import__('sys').modules[{__name__!r}]._thread.cells[-1].next_statement()").body[0]
    for node in ast.walk(call):
        vars(node).update(lineno=before.lineno, end_lineno=before.lineno, col_offset=0, end_col_offset=0)
    return call
