"""`%%worker_safe`, and its comment form.

The magic's line is turned into the comment, so IPython runs the body as the plain cell that it is. Calls are
then added to its syntax tree: one at the top that writes the sidecar, and one after each definition.
"""

from __future__ import annotations

import ast
import itertools
import re
import sys
from typing import Any

from IPython.core.error import UsageError

from nbsafe.notebook.commands import add_magic
from nbsafe.origins import MARKER_COMMENT, Cell, notebook
from nbsafe.patching import Patches
from nbsafe.sidecar import store
from nbsafe.sidecar.marking import write_sidecar
from nbsafe.sidecar.registry import Sidecar
from nbsafe.sidecar.statements import statements_of

_MAGIC = re.compile(r"%%worker_safe(?P<arguments>\s.*)?$")
_USAGE = "Write %%worker_safe, or %%worker_safe NAME."
# By the position of a marked cell in the notebook's record.
_running: dict[int, Sidecar] = {}


def install(patches: Patches, shell: Any) -> None:
    rewriter = _Rewriter()
    patches.add_to(shell.input_transformers_cleanup, _magic_to_comment)
    patches.add_to(shell.input_transformers_post, rewriter.note_source)
    patches.add_to(shell.ast_transformers, rewriter)

    def worker_safe(line: str, cell: str) -> None:
        """Run the cell, and write its classes and functions to a module that workers can import.

        Usage::

            %%worker_safe [NAME]

        The cell runs as a plain cell does. The module goes to `__nbsafe__/` beside the notebook, or with
        NAME to `NAME.py`, for scripts and torchrun. It also gets the imports, helpers and constants that
        the definitions need. The comment `# nbsafe: worker_safe [NAME]` does the same as this magic.
        """
        shell.run_cell(f"%%worker_safe {line}\n{cell}").raise_error()

    add_magic(patches, shell, worker_safe, "cell")


def _heading(lines: list[str]) -> list[str]:
    return list(itertools.takewhile(lambda line: not line.strip() or line.startswith(("#", "%%worker_safe")), lines))


def _magic_to_comment(lines: list[str]) -> list[str]:
    for number, line in enumerate(_heading(lines)):
        if marker := _MAGIC.match(line.rstrip()):
            lines = [*lines[:number], f"# nbsafe: worker_safe{marker['arguments'] or ''}\n", *lines[number + 1 :]]
            # Another cell magic works only on the first line. It hands its body, with the comment, back to IPython.
            if number == 0 and lines[1:] and lines[1].startswith("%%"):
                lines[:2] = lines[1].rstrip("\n") + "\n", lines[0]
            break
    return lines


def _arguments(cell: Cell) -> list[str] | None:
    """None for a cell that is not marked."""
    markers = (MARKER_COMMENT.match(line.rstrip()) for line in _heading(cell.source.split("\n")))
    return next(((marker["arguments"] or "").partition("#")[0].split() for marker in markers if marker), None)


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._source: str | None = None

    def note_source(self, lines: list[str]) -> list[str]:
        self._source = "".join(lines)
        return lines

    def visit_Module(self, tree: ast.Module) -> ast.Module:
        source, self._source = self._source, None
        if source is None:
            return tree
        if not notebook.cells or notebook.cells[-1].source != source:
            # The body of a magic such as %%time, which is compiled without being cached.
            notebook.add_cell(Cell(notebook.cells[-1].number if notebook.cells else 0, "", source))
        cell, position = notebook.cells[-1], len(notebook.cells) - 1
        if "worker_safe" not in source or _arguments(cell) is None:
            return tree
        definitions = {
            (statement.node.lineno, statement.node.col_offset): number
            for number, statement in enumerate(statements_of(cell))
            if statement.kind == "definition"
        }
        futures = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
        body = [*futures, _call(f"begin({position})", 1)]
        for node in tree.body:
            body += [node] * (node not in futures)
            if (number := definitions.get((node.lineno, node.col_offset))) is not None:
                body.append(_call(f"adopt({position}, {number})", node.lineno))
        tree.body = body
        return tree


def _call(text: str, line: int) -> ast.stmt:
    """It imports this module by name, so that nothing is added to the user's namespace."""
    tree = ast.parse(f"__import__('sys').modules[{__name__!r}].{text}")
    for node in ast.walk(tree.body[0]):
        vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return tree.body[0]


def begin(position: int) -> None:
    cell = notebook.cells[position]
    arguments = _arguments(cell) or []
    if option := next((argument for argument in arguments if argument.startswith("-")), None):
        raise UsageError(f"%%worker_safe has no option {option}. {_USAGE}")
    if len(arguments) > 1:
        raise UsageError(f"%%worker_safe takes one name, not {' '.join(arguments)!r}. {_USAGE}")
    if not cell.tree.body:
        raise UsageError("The %%worker_safe cell is empty. Put the classes and functions for workers below that line.")
    try:
        sidecar = write_sidecar(cell, arguments[0] if arguments else None)
    except store.SidecarError as error:
        raise UsageError(str(error)) from None
    _running.clear()
    if sidecar is None:
        print("nbsafe: this cell defines no class or function, so no sidecar was written.", file=sys.stderr)
        return
    _running[position] = sidecar
    if sidecar.is_named:
        notes = [f"{name} is left out, since it needs {need}" for name, need in sorted(sidecar.plan.left_out.items())]
        if sidecar.plan.lacks:
            notes.append(f"it lacks {', '.join(sorted(sidecar.plan.lacks))}")
        if notes:
            fix = "Give each as a literal, an import or an argument, and run this cell again"
            print(f"nbsafe: {sidecar.path.name} cannot stand alone: {'; '.join(notes)}. {fix}.", file=sys.stderr)


def adopt(position: int, number: int) -> None:
    if (sidecar := _running.get(position)) is None:
        return
    statement = statements_of(notebook.cells[position])[number]
    if statement in sidecar.plan.statements:
        sidecar.adopt(statement, is_new=True)
        sidecar.share_names(set(re.findall(r"\w+", statement.cell.source)))
