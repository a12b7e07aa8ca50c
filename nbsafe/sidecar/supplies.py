"""What the file gets for a name that a marked cell reads and no marked cell makes.

An import, a `def` or a `class` comes as its text, and a short plain value as it is now. Anything else gets a flaw.
No other statement of an unmarked cell ever reaches a file.
"""

from __future__ import annotations

import ast
import functools
import sys
import types
from dataclasses import dataclass, field
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import MISSING, defaults_of, instance_dict, is_a, is_function, is_module
from nbsafe.base.origins import Cell, notebook
from nbsafe.sidecar import digests, own_lines, plain_values, rules
from nbsafe.sidecar.steps import Flaw, Step, flaw_of
from nbsafe.syntax import bindings, statements
from nbsafe.syntax.imports import Import, import_lines, imports_in
from nbsafe.syntax.statements import FUNCTIONS, Statement, defaults_in

UNMARKED = "comes from an unmarked cell"


@dataclass
class Supply:
    """The steps that give a name its value, with the supplies of the names that those read as they run."""

    steps: list[Step]
    inner: dict[str, Supply] = field(default_factory=dict)

    @property
    def is_definition(self) -> bool:
        return self.steps[0].is_definition

    @property
    def is_flawed(self) -> bool:
        return bool(flaw_of(self.steps))

    @functools.cached_property
    def text(self) -> str:
        """It is equal for two supplies that give the same."""
        own = [str(step.flaw or ast.dump(step.statement.node)) for step in self.steps]
        return repr([own, {name: inner.text for name, inner in sorted(self.inner.items())}])

    def defines_as(self, other: Supply) -> bool:
        """Whether both give the same function or class, apart from the attributes that were edited."""
        has_its_text = ast.dump(self.steps[0].statement.node) == ast.dump(other.steps[0].statement.node)
        return has_its_text and all(self.inner[n].text == other.inner[n].text for n in self.inner.keys() & other.inner)

    def edits_after(self, earlier: Supply, name: str) -> list[Step]:
        """Return the lines that take a class from the attributes of an earlier supply to those of this one."""
        lines = _lines_of_class(name, self.steps[0].statement)
        steps = self.steps[1:]
        for key in sorted(earlier._edited() - self._edited()):
            if key not in lines:
                steps.append(Step.editing(name, f"del {name}.{key}"))
            elif (value := getattr(lines[key], "value", None)) and statements.is_literal(value):
                steps.append(Step.editing(name, f"{name}.{key} = {ast.unparse(value)}"))
            else:
                steps.append(refused(name, "was changed by an unmarked cell"))
        return steps

    def _edited(self) -> set[str]:
        return {statements.last_name(step.statement.node.targets[0]) for step in self.steps[1:] if not step.flaw}  # type: ignore[attr-defined]


def take(name: str, *waiting: str) -> Supply | None:
    """Return the supply of a name as it is now, or None if the notebook lacks it. `waiting` are those that need it."""
    if not origins.hides_builtin(name) or name == "get_ipython":
        # The expression for a plain value may name a library that no cell has imported.
        return Supply([_import_step(Import(name, "", name))]) if waiting and name in sys.modules else None
    steps = None if name in waiting else _imports(name) or _definition(name) or _plain(name)
    return with_inner(steps or [refused(name, UNMARKED)], *waiting, name)


def with_inner(steps: list[Step], *waiting: str) -> Supply:
    needed = sorted(set().union(*(step.uses for step in steps)).difference(*(step.binds for step in steps)))
    return Supply(steps, {name: supply for name in needed if (supply := take(name, *waiting))})


def refused(name: str, why: str) -> Step:
    is_text = type(notebook.namespace.get(name)) is str
    fix = f'if it is a password, read it in a cell as {name} = os.environ["{name.upper()}"]' if is_text else ""
    return Step.written(f"{name} = ...", flaw=Flaw(f"{name} {why}", fix, name))


def _import_step(entry: Import) -> Step:
    return Step.written(import_lines({entry})[0], imported=entry)


def _imports(name: str) -> list[Step]:
    """Return the imports that give a name its value. For a package, those are the imports of all its parts."""
    value, found = notebook.namespace[name], []
    for statement in bindings.naming("import"):
        for entry in (entry for part in statement.parts for entry in imports_in(part)):
            entry = Import(entry.module, name, name) if entry.name == "*" else entry
            if entry.name == name and entry.module in sys.modules and _gives(entry, value, statement):
                if entry.attribute or entry.is_renamed:
                    return [_import_step(entry)]
                found.append(entry)
    if not found and is_module(value) and instance_dict(value).get("__spec__"):
        found = [Import(instance_dict(value)["__name__"], "", name)]
    steps = list(map(_import_step, sorted(set(found))))
    for step in steps[1:]:
        step.binds, step.edits = frozenset(), step.binds
    return steps


def _gives(entry: Import, value: object, statement: Statement) -> bool:
    is_latest = bindings.made_by(entry.name)[:1] == [statement]
    if introspect.is_scalar(value) and not is_latest and entry.name in statement.names:
        return False
    # A module may hand out a name without holding it.
    return entry.value() is value or (entry.value() is MISSING and is_latest)


def _definition(name: str) -> list[Step]:
    """Return the `def` or `class` that made a name's value, and a line for each attribute that has been edited."""
    value = notebook.namespace[name]
    if introspect.is_scalar(value):
        return []
    for statement in bindings.naming(name):
        if name not in statement.names:
            continue
        if statement.kind == "definition" and _was_made_by(value, statement):
            break
        if not origins.is_notebook_code(value):  # Only a function or class can show that a later line never ran.
            return []
    else:
        return []
    omitted = tuple(filter(statements.is_side_effect, statements.leaves(statement.node)))
    rest = Statement(statement.cell, statements.without(statement.node, omitted), statement.kind, statement.names)
    step = Step.of(rest, omitted=omitted, binds=frozenset(statements.bound_names(rest.node)))
    step.statement, step.flaw = statement, rules.Reading(rest).flaw() or _changed_default(value, statement)
    return [step, *(_edited_attributes(name, value, statement) if is_a(value, type) else ())]


def _functions_of(value: Any) -> list[types.FunctionType]:
    found = introspect.methods(value) if is_a(value, type) else [instance_dict(value).get("__wrapped__", value)]
    return [each for each in found if is_function(each) and origins.is_notebook_code(each)]


def stands_in(function: types.FunctionType, statement: Statement) -> bool:
    code, file = function.__code__, statement.cell.filename
    is_its_file = code.co_filename == file or (not file and code.co_filename not in notebook.cell_numbers)
    return is_its_file and statement.first_line <= code.co_firstlineno <= (statement.node.end_lineno or 0)


def _was_made_by(value: Any, statement: Statement) -> bool:
    """Whether a value can come from this definition. A cell may have failed before it, or rebound the name since."""
    if any(getattr(part, "decorator_list", None) for part in statements.leaves(statement.node)):
        if not is_a(value, type) and "__wrapped__" not in instance_dict(value):
            return True
    elif not introspect.is_definition(value) and isinstance(statement.node, (*FUNCTIONS, ast.ClassDef)):
        return False
    own = [each for each in _functions_of(value) if each.__code__.co_filename != "<string>"]
    if is_a(value, type):
        own = [each for each in own if each.__code__.co_qualname.startswith(f"{introspect.short_name(value)}.")]
    return not own or any(stands_in(each, statement) for each in own)


def _is_same(left: object, right: object) -> bool:
    return left is right or (type(left) is type(right) and digests.of(left).content == digests.of(right).content)


def _changed_default(value: Any, statement: Statement) -> Flaw | None:
    """Find a default that the text would not give now, as after `def f(size=SIZE)` and a new `SIZE`."""
    nodes = {statements.first_line(p): p for p in statement.parts if isinstance(p, (*FUNCTIONS, ast.Lambda))}
    for function in _functions_of(value):
        if stands_in(function, statement) and (node := nodes.get(function.__code__.co_firstlineno)):
            written = defaults_in(node)
            live = defaults_of(function)
            for expression, default in zip(written, live, strict=False):
                if (now := own_lines.value_of(expression)) is not MISSING and not _is_same(now, default):
                    return Flaw(f"{statement} has another default by now", "run that cell again, and then this one")
    return None


def _edited_attributes(name: str, cls: type, statement: Statement) -> list[Step]:
    """Return `CFG.size = 4` for each attribute that is not what the class statement would make it."""
    written = _lines_of_class(name, statement)
    edits = (each for each in bindings.made_by(name)[1:] if name in each.stored)
    stored = {ast.unparse(part) for each in edits for part in each.parts if isinstance(part, ast.Attribute)}
    steps = []
    for key, live in introspect.members(cls).items():
        line, target = written.get(key), f"{name}.{key}"
        if is_a(live, cls) or (key.startswith("_") and not line and target not in stored):
            continue  # It is a member of an enum, or a note that a base class keeps.
        is_assigned = isinstance(line, (ast.Assign, ast.AnnAssign)) and line.value is not None
        from_text = own_lines.value_of(line.value) if is_assigned else MISSING  # type: ignore[union-attr]
        if from_text is not MISSING and _is_same(from_text, live):
            continue
        if source := plain_values.source_of(live):
            edit = Step.editing(name, f"{target} = {source}", statement.cell.number)
            steps += [] if line and _is_a_field(cls, key, live) else [edit]
        elif target in stored or from_text is not MISSING:
            steps.append(refused(name, "was changed by an unmarked cell"))
    return steps


def _lines_of_class(name: str, statement: Statement) -> dict[str, ast.stmt]:
    """Return the line of a class's body that gives each of its attributes."""
    classes = (part for part in statement.parts if isinstance(part, ast.ClassDef) and part.name == name)
    return {key: line for cls in classes for line in cls.body for key in statements.bound_names(line)}


def _is_a_field(cls: type, key: str, live: object) -> bool:
    return getattr(introspect.class_dict(cls).get("__dataclass_fields__", {}).get(key), "default", MISSING) is live


def _plain(name: str) -> list[Step]:
    """Return the user's own line if it still gives the value, and otherwise the value itself."""
    value, made = notebook.namespace[name], bindings.made_by(name)[:1]
    for statement in made:
        match statement.node:
            case ast.Assign([ast.Name()], expression) | ast.AnnAssign(ast.Name(), value=ast.expr() as expression):
                step = Step.of(statement, variables=rules.variables_named(statement.uses().words))
                now = MISSING if name in step.uses else own_lines.value_of(expression)
                if now is not MISSING and _is_same(now, value):
                    return [step]
    if (source := plain_values.source_of(value)) is None:
        return []
    step = Step.written(f"{name} = {source}", made[0].cell.number if made else 0)
    return [] if name in step.uses else [step]  # A function's only name may be this one.


def cells_behind(names: list[str]) -> list[int]:
    """Return the cells to mark so that a file can make these names, with those that these cells need in turn."""
    found: set[Cell] = set()
    waiting: list[tuple[str, Cell | None]] = [(name, None) for name in names]
    for name, reader in waiting:
        for cell in _cells_that_made(name, reader) - found:
            found.add(cell)
            bound: set[str] = set()
            for statement in statements.statements_of(cell):
                needed = statement.uses().at_once - bound if statement.names or _changes(statement) else ()
                waiting += [(each, cell) for each in needed if (supply := take(each)) and supply.is_flawed]
                bound.update(statement.names)
    return sorted({cell.number for cell in found})


def _changes(statement: Statement) -> set[str]:
    """Return the names that a statement seems to change in place."""
    calls = [part.value for part in statement.parts if isinstance(part, ast.Expr) and isinstance(part.value, ast.Call)]
    edits = (call for call in calls if any(keyword.arg == "inplace" for keyword in call.keywords) or _is_an_edit(call))
    return {*statement.stored, *map(statements.root_name, edits)}


def _is_an_edit(call: ast.Call) -> bool:
    return any(hasattr(cls, statements.last_name(call)) for cls in (list, dict, set))


def _cells_that_made(name: str, reader: Cell | None) -> set[Cell]:
    """Return the unmarked cells that made a name what it was when a later cell ran."""
    found = set()
    for statement in bindings.naming(name):
        if "worker_safe" in statement.cell.source or (reader and statement.cell.number >= reader.number):
            continue
        if name in statement.names or name in _changes(statement):
            found.add(statement.cell)
        if name in statement.names:
            break
    return found
