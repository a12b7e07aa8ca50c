"""Decide what a sidecar holds: which definitions, imports and constants, and which names it must do without."""

from __future__ import annotations

import ast
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from nbsafe import origins
from nbsafe.introspect import MISSING, instance_dict, is_a, is_definition
from nbsafe.origins import Cell, notebook
from nbsafe.sidecar.imports import Import, imports_in
from nbsafe.sidecar.statements import (
    Statement,
    Uses,
    blocks,
    constant_value,
    is_builtin,
    last_name,
    same_literal,
    statements_of,
    uses_of,
)


@dataclass
class Plan:
    # Definitions, constants and guarded imports, in the order the notebook ran them.
    statements: list[Statement] = field(default_factory=list)
    imports: set[Import] = field(default_factory=set)
    constants: dict[str, Any] = field(default_factory=dict)
    # Names that come from other sidecars, with those sidecars' module names.
    borrowed: dict[str, str] = field(default_factory=dict)
    builtins: set[str] = field(default_factory=set)
    lacks: set[str] = field(default_factory=set)
    # Definitions that could not run in the file, with the name that each needs in order to run.
    left_out: dict[str, str] = field(default_factory=dict)
    writes_globals: bool = False

    @property
    def definitions(self) -> list[Statement]:
        return [statement for statement in self.statements if statement.kind == "definition"]


class History:
    """The cells that have run, and then the marked cell, which is about to."""

    def __init__(self, marked: Cell) -> None:
        self.marked = marked
        cells = [cell for cell in notebook.cells if cell is not marked] + [marked]
        self._order = {cell: position for position, cell in enumerate(cells)}
        self._statements = [statement for cell in cells for statement in statements_of(cell)]
        self._bindings: dict[str, list[Statement]] = {}
        for statement in self._statements:
            for name in statement.names:
                self._bindings.setdefault(name, []).append(statement)
        self.futures = {entry for s in self._statements for entry in imports_in(s.node) if entry.module == "__future__"}
        self._lazy = sys.version_info >= (3, 14) or any(entry.name == "annotations" for entry in self.futures)
        self._uses: dict[Statement, Uses] = {}

    def position(self, statement: Statement) -> tuple[int, int, int]:
        return self._order[statement.cell], statement.node.lineno, statement.node.col_offset

    def uses(self, statement: Statement) -> Uses:
        if statement not in self._uses:
            self._uses[statement] = uses_of(statement.node, lazy_annotations=self._lazy)
        return self._uses[statement]

    def binding(self, name: str) -> Statement | None:
        """The statement that gave `name` the value that it has, if the text can tell."""
        found = None
        for statement in reversed(self._bindings.get(name, ())):
            if found is None:
                if statement.cell is self.marked or _explains(statement, name):
                    found = statement
            elif found.cell is not self.marked and _same_constant(found, statement, name):
                found = statement  # a cell of constants that was run again changes nothing
            else:
                break
        return found if found and found.kind != "other" else None

    def plain_imports(self, name: str) -> set[Import]:
        """Each import that binds `name` to what it is now: `import a.b` and `import a.c` are both needed."""
        live, found = notebook.namespace.get(name, MISSING), set()
        latest = self.binding(name)
        coming = latest is not None and latest.cell is self.marked
        for statement in self._bindings.get(name, []) + self._bindings.get("*", []):
            for entry in imports_in(statement.node):
                entry = Import(entry.module, name, name) if entry.name == "*" else entry
                is_live = live is not MISSING and entry.value() is live and not (coming and entry.attribute)
                if entry.name == name and (is_live or (statement is latest and (coming or entry.value() is MISSING))):
                    found.add(entry)
        if not found and not coming and is_a(live, types.ModuleType) and instance_dict(live).get("__spec__"):
            found.add(Import(live.__name__, "", name))
        with_attribute = sorted(entry for entry in found if entry.attribute)
        return set(with_attribute[:1]) or found

    def registrations(self, name: str, definition: Statement) -> list[Statement]:
        """Later definitions that add themselves to this one, as with `@describe.register`."""
        return [
            statement
            for statement in self._statements
            if self.position(statement) > self.position(definition)
            and any(
                last_name(decorator) == "register" and name in {getattr(n, "id", None) for n in ast.walk(decorator)}
                for decorator in getattr(statement.node, "decorator_list", ())
            )
        ]


def _same_constant(one: Statement, other: Statement, name: str) -> bool:
    return one.kind == other.kind == "constant" and same_literal(constant_value(one, name), constant_value(other, name))


def _explains(statement: Statement, name: str) -> bool:
    """Whether an earlier cell's statement can be what bound `name`; it may never have been reached."""
    live = notebook.namespace.get(name, MISSING)
    if live is MISSING:
        return False
    if statement.kind == "constant":
        return same_literal(constant_value(statement, name), live)
    if statement.kind == "definition" and is_definition(live) and statement.cell.filename:
        if type(live) is types.FunctionType:
            return (
                not origins.is_notebook_code(live)
                or live.__qualname__ not in (name, "<lambda>")
                or (
                    live.__code__.co_filename == statement.cell.filename
                    or live.__code__.co_filename not in notebook.cell_numbers
                    or bool(getattr(statement.node, "decorator_list", None))
                )
            )
        return origins.is_notebook_code(live) and (
            not isinstance(statement.node, ast.ClassDef) or statement.cell in origins.cells_of(live)
        )
    return True


# Gives the module from which a definition of another cell is to be imported, or None if it has none.
Lend = Callable[[str, list[Statement]], str | None]


def plan(history: History, seeds: Iterable[Statement], lend: Lend | None) -> Plan:
    """What a file needs in order to hold `seeds`. Without `lend` it is self-contained."""
    seeds = list(seeds)
    left_out: dict[Statement, str] = {}
    while True:
        result = _gather(history, [seed for seed in seeds if seed not in left_out], left_out, lend)
        blocked = {s: name for s in result.statements if (name := _unavailable(history, result, s))}
        if not blocked:
            result.left_out = {name: need for s, need in left_out.items() if s in seeds for name in s.names}
            return result
        left_out |= blocked


def _unavailable(history: History, result: Plan, statement: Statement) -> str | None:
    """A name that the statement needs while it runs, and that the file would not have by then, or have wrong."""
    for name in sorted(history.uses(statement).at_import):
        if name in result.lacks:
            return name
        source = history.binding(name)
        if source is statement and not blocks(statement.node):
            return name
        is_later = source is not None and history.position(source) > history.position(statement)
        if is_later and name not in {entry.name for entry in result.imports}:
            return name
    return None


def _gather(history: History, seeds: list[Statement], left_out: dict[Statement, str], lend: Lend | None) -> Plan:
    result = Plan(imports=set(history.futures))
    held, waiting, resolved = set(seeds), list(seeds), set[str]()
    elsewhere: dict[str, Statement] = {}
    cells = {seed.cell for seed in seeds}
    while waiting:
        user = waiting.pop()
        result.writes_globals |= history.uses(user).writes_globals
        needed = set(history.uses(user).anywhere)
        new = [s for name in user.names for s in history.registrations(name, user)]
        for name in sorted(needed - resolved):
            resolved.add(name)
            source = history.binding(name)
            if source in left_out:
                result.lacks.add(name)
            elif source is None or (source.kind == "import" and not blocks(source.node)):
                if found := history.plain_imports(name):
                    result.imports |= found
                else:
                    is_plain = is_builtin(name) and not origins.hides_builtin(name)
                    (result.builtins if is_plain else result.lacks).add(name)
            elif source.kind == "constant":
                result.constants[name] = constant_value(source, name)
                new.append(source)
            elif source.kind == "import" or lend is None or source.cell in cells or _reaches(history, source, cells):
                new.append(source)
            else:
                elsewhere[name] = source
        waiting += [statement for statement in dict.fromkeys(new) if statement not in held | left_out.keys()]
        held.update(waiting)
    for name, source in elsewhere.items():
        assert lend is not None
        companions = [other for other in elsewhere.values() if other.cell is source.cell]
        if module := lend(name, companions):
            result.borrowed[name] = module
        else:
            result.lacks.add(name)
    result.statements = sorted(held, key=history.position)
    return result


def _reaches(history: History, start: Statement, cells: set[Cell]) -> bool:
    """Whether a definition leads back to these cells. Files named by their text cannot import each other."""
    seen, waiting = {start}, [start]
    while waiting:
        for name in history.uses(waiting.pop()).anywhere:
            source = history.binding(name)
            if source is not None and source.kind == "definition" and source not in seen:
                if source.cell in cells or source.cell is history.marked:
                    return True
                seen.add(source)
                waiting.append(source)
    return False
