"""The history of the cells that ran before nbsafe was loaded."""

from __future__ import annotations

import types
from typing import Any

from nbsafe.history import flaws, statements
from nbsafe.history.running import Run, is_changeable
from nbsafe.history.steps import Step, history
from nbsafe.origins import Cell, notebook


def add(cell: Cell) -> None:
    """Only its text is known, so only what computes nothing is trusted."""
    for statement in statements.statements_of(cell):
        run = Run(statement)
        names = frozenset(filter(notebook.namespace.__contains__, statement.names))
        if statement.kind == "other":
            edits = frozenset(filter(is_changeable, run.stored | run.receivers))
            history.add(Step(statement, names, edits, flaw=flaws.not_watched(statement)))
        else:
            run.add_steps(Step(statement, names, reads=run.versions(run.uses.at_once), is_observed=False))


def check() -> None:
    """A statement of theirs may never have been reached."""
    for name, steps in list(history.made_by.items()):
        step, live = steps[0], notebook.namespace.get(name)
        if step.statement.kind == "constant":
            values: dict[str, Any] = {}
            exec(statements.compiled(step.statement.node), {}, values)
            is_right = statements.same_literal(values.get(name), live)
        elif step.imported:
            is_right = step.imported.value() is live
        else:
            file = live.__code__.co_filename if type(live) is types.FunctionType else ""
            is_right = file == step.statement.cell.filename or file not in notebook.cell_numbers
        if not is_right:
            history.add(Step(step.statement, frozenset([name]), flaw=flaws.not_watched(step.statement)))
