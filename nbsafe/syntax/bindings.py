"""Which statement gave the notebook a name, by the text of the cells that have run."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nbsafe.base.origins import notebook
from nbsafe.syntax.imports import Import, imports_in
from nbsafe.syntax.statements import Statement, root_name, statements_of


def naming(word: str) -> Iterator[Statement]:
    """Yield the statements of the cells that hold this word, the latest first."""
    for cell in reversed(notebook.cells):
        if word in cell.source:
            yield from reversed(statements_of(cell))


def made_by(name: str, before: Statement | None = None) -> list[Statement]:
    """Return the statement that last assigned a name, and those since that store into it or call it for an effect.

    The text does not say which statements ran to their end, so this is for messages.
    """
    found: list[Statement] = []
    for statement in naming(name):
        if before and statement.cell is before.cell and statement.node.lineno >= before.node.lineno:
            continue
        if name in statement.names:
            return [statement, *reversed(found)]
        if name in statement.stored or (statement.bare_call and root_name(statement.bare_call) == name):
            found.append(statement)
    return []


def futures() -> set[Import]:
    """Return the `from __future__` imports of the cells, which hold for every later cell."""
    statements = (each for each in naming("__future__") if isinstance(each.node, ast.ImportFrom))
    return {entry for each in statements for entry in imports_in(each.node) if entry.module == "__future__"}
