"""Put a statement that has run into the history. An import gives a step for each name, and most statements one."""

from __future__ import annotations

import ast
import dataclasses
import sys
import types
from collections.abc import Iterable, Iterator

from nbsafe import modules, origins
from nbsafe.graph import kinds
from nbsafe.history import flaws, outside, statements
from nbsafe.history.imports import Import, imports_in
from nbsafe.history.recorder import IPYTHONS_NAME, recorder
from nbsafe.history.statements import Statement, Uses
from nbsafe.history.steps import Step, flaw_of, history
from nbsafe.introspect import instance_dict, is_a, is_scalar
from nbsafe.origins import Cell, notebook


def is_changeable(name: str) -> bool:
    """Whether a name holds something of the notebook's that can be changed in place."""
    value = notebook.namespace.get(name)
    return not is_scalar(value) and not kinds.is_a_value(value) and not outside.library_of(name)


def versions(statement: Statement, names: Iterable[str], spelled: frozenset[str]) -> dict[str, list[Step]]:
    """Return the steps behind the names that a statement read, and behind the settings of the libraries among them."""
    found = {
        name: history.to_read(name) for name in (*names, *outside.settings_behind(names)) if name in history.made_by
    }
    for name in spelled - found.keys():
        is_new = name in statement.names and not IPYTHONS_NAME.fullmatch(name)
        if origins.hides_builtin(name) and name != "get_ipython" and not is_new:
            found[name] = [Step(statement, flaw=flaws.no_source(name))]
    return found


def add_steps(step: Step, uses: Uses) -> list[Step]:
    """Add a statement's steps to the history, and return them."""
    node = step.statement.node
    step.later, step.annotated = uses.later, uses.annotated
    step.omitted = tuple(filter(statements.only_displays, step.statement.parts))  # type: ignore[arg-type]
    steps = [step]
    if isinstance(node, (ast.Import, ast.ImportFrom)) and not step.flaw:
        steps = list(_imports(step))
    elif step.flaw or flaw_of(step.needs):
        steps += _what_survives(step)
    for each in steps:
        history.add(each)
    return steps


def _imports(step: Step) -> Iterator[Step]:
    namespace = notebook.namespace
    for entry in imports_in(step.statement.node):
        if entry.module == "__future__":
            history.futures.add(entry)
        elif entry.name == "*":
            for name in step.binds or {n for n in namespace if Import(entry.module, n, n).value() is namespace[n]}:
                yield _import_step(step, Import(entry.module, name, name))
        else:
            # `import a.b` and `import a.c` are both needed.
            earlier = [other.imported for other in history.made_by.get(entry.name, [])]
            adds = earlier and all(each and not each.attribute and not each.is_renamed for each in (*earlier, entry))
            yield _import_step(step, entry, is_edit=bool(adds))


def _import_step(whole: Step, entry: Import, *, is_edit: bool = False) -> Step:
    name = frozenset([entry.name])
    step = Step(whole.statement, frozenset() if is_edit else name, name, imported=entry)
    if modules.file_of(sys.modules.get(entry.module)).startswith(tuple(recorder.folders_added)):
        step.reads[outside.IMPORT_PATH] = history.made_by[outside.IMPORT_PATH]
    return step


def _what_survives(step: Step) -> list[Step]:
    """Return steps for the harmless parts of a statement that cannot be repeated.

    Those are the modules that it imported, and what an `if` or `try` defined.
    """
    statement, survivors = step.statement, []
    would_repeat = not (step.flaw and step.flaw.cause.endswith(("half way", flaws.IS_GUARDED)))
    if statements.blocks(statement.node) and statement.kind != "other" and would_repeat:
        omitted = tuple(filter(statements.is_side_effect, statements.leaves(statement.node)))
        rest = dataclasses.replace(statement, node=statements.without(statement.node, omitted))
        uses = rest.uses(lazy_annotations=history.has_lazy_annotations)
        lost = {name for leaf in omitted for name in statements.bound_names(leaf)}
        if omitted and not lost & uses.at_once:
            binds = step.binds.intersection(statements.bound_names(rest.node)) - lost
            reads = versions(rest, uses.at_once, uses.at_once)
            survivors.append(Step(statement, binds, reads=reads, later=uses.later, omitted=omitted))
    for name in step.binds.difference(*(other.binds for other in survivors)):
        held = instance_dict(module := notebook.namespace.get(name))
        if is_a(module, types.ModuleType) and held.get("__spec__"):
            survivors.append(_import_step(step, Import(held["__name__"], "", name)))
    return survivors


def add_earlier_cells(cells: list[Cell]) -> None:
    """Add the cells that ran before nbsafe was loaded. Only their text is known, so nothing computed is trusted."""
    for statement in (statement for cell in cells for statement in statements.statements_of(cell)):
        uses = statement.uses(lazy_annotations=history.has_lazy_annotations)
        names = frozenset(statement.names) & notebook.namespace.keys()
        if statement.kind == "other":
            receivers = {statements.root_name(statement.bare_call)} if statement.bare_call else set()
            _add_unwatched(statement, names, frozenset(filter(is_changeable, statement.stored | receivers)))
        else:
            reads = versions(statement, uses.at_once, uses.at_once)
            add_steps(Step(statement, frozenset(names), reads=reads, is_observed=False), uses)
    for name, steps in list(history.made_by.items()):
        if not _was_reached(steps[0], name):
            _add_unwatched(steps[0].statement, {name}, frozenset())


def _add_unwatched(statement: Statement, binds: Iterable[str], edits: frozenset[str]) -> None:
    history.add(Step(statement, frozenset(binds), edits, flaw=flaws.because(statement, "ran before nbsafe was loaded")))


def _was_reached(step: Step, name: str) -> bool:
    """Whether a name holds what this step gives it. An earlier statement of its cell may have failed."""
    live = notebook.namespace.get(name)
    if step.statement.kind == "constant":
        values: dict[str, object] = {}
        exec(statements.compiled(step.statement.node), {}, values)
        return statements.same_literal(values.get(name), live)
    if step.imported:
        return step.imported.value() is live
    file = live.__code__.co_filename if type(live) is types.FunctionType else ""
    return file == step.statement.cell.filename or file not in notebook.cell_numbers
