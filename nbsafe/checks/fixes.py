"""Fixes as code in the user's own names: a command to paste, or their own line with the cure in it.

Where the code cannot be known, these functions give none, and the finding describes the fix in words.
"""

from __future__ import annotations

import ast
import copy
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

from nbsafe.base import introspect, origins
from nbsafe.base.origins import Cell, notebook
from nbsafe.checks import syntax
from nbsafe.graph import kinds
from nbsafe.graph.walk import Node
from nbsafe.syntax import bindings
from nbsafe.syntax.statements import bound_names

_KEEPS_ITS_FILE = re.compile(r"r[bt]?\+[bt]?|a[bt+]*")


class _Assignment(NamedTuple):
    """A line of a cell that assigns a value."""

    cell: Cell
    node: ast.Assign | ast.AnnAssign


def imports_for(*packages: str) -> str:
    """Return the `import ...; ` that a command needs, if the notebook lacks any of these packages."""
    missing = [name for name in packages if not _is_imported(name)]
    return f"import {', '.join(missing)}; " if missing else ""


def _is_imported(package: str) -> bool:
    return package in notebook.namespace and notebook.namespace[package] is sys.modules.get(package)


def expression_of(node: Node, roots: Mapping[str, str] | None = None) -> str:
    """Return code for the place that holds this object. `roots` has the code for roots, by their labels."""
    if node.step == "root":
        return (roots or {}).get(node.label, "")
    if node.step == "global":
        return str(node.label) if notebook.namespace.get(node.label) is node.obj else ""
    if node.parent is None or not (step := node.step_in_code):
        return ""
    by_path, by_name = expression_of(node.parent, roots), origins.name_of(node.parent.obj, "")
    holder = (by_path or by_name) if roots else (by_name or by_path)
    return holder and holder + step


def per_worker(node: Node) -> str:
    """Return the fix that puts `nbsafe.per_worker` into the line that made this object."""
    needs_import = "" if _is_imported("nbsafe") else "Add `import nbsafe`. "
    name = introspect.short_name(node.obj)
    for named in (each for each in _names_for(node) if each.step == "global"):
        # A worker would make the object without what these statements did to it.
        if later := bindings.made_by(named.label)[1:]:
            return (
                f"{needs_import}Make it once in each process: write a function that makes {named.label}, also does "
                f"what workers need of {later[0]} and the like, and returns it. Then assign {named.label} = "
                "nbsafe.per_worker(that_function)."
            )
    if kinds.is_from(type(node.obj), "torch.nn.modules.module.Module"):  # Its line alone would give random weights.
        return (
            f"{needs_import}Write a function that makes the model and loads its weights, and assign "
            "nbsafe.per_worker(that_function)."
        )
    for made in filter(None, map(_assignment_of, _names_for(node))):
        line = copy.deepcopy(made.node)
        if _wrap_maker(line, node):
            return f"{needs_import}Make it once in each process, by changing {_change(made.cell, line)}"
    holder = node.parent
    if holder and node.step == "attribute" and holder.step != "root" and not origins.is_users_code(type(holder.obj)):
        return per_worker(holder)  # A library made it, inside what the user made.
    texts = [cell.source for cell in notebook.cells] + [
        str(each.text) for each in origins.editable_module_texts().values()
    ]
    if not any(f"{name}(" in text for text in texts):
        return (
            f"{needs_import}Make it once in each process: write a function that makes it, and assign "
            "nbsafe.per_worker(that_function). Or keep only the plain values that you need of it, such as a path."
        )
    return (
        f"{needs_import}Make it once in each process: where you call {name}(...), call "
        f"nbsafe.per_worker({name}, ...) instead."
    )


def read_only(node: Node) -> str:
    """Return the line that opened this for reading and writing, changed to read alone. Empty if there is no such line.

    A line that creates or empties its file is left, since the notebook must go on to fill that.
    """
    for made in filter(None, map(_assignment_of, _names_for(node))):
        line = copy.deepcopy(made.node)
        if not isinstance(call := line.value, ast.Call):
            continue
        # The first argument is the path, whatever it looks like.
        named = [each.value for each in call.keywords if each.arg in ("mode", "mmap_mode")]
        match [each for each in (*call.args[1:], *named) if _is_a_mode(each)]:
            case [ast.Constant(str(mode)) as constant] if _KEEPS_ITS_FILE.fullmatch(mode):
                constant.value = "r" + mode.strip("ra").replace("+", "")
            case [] if syntax.word_of(call.func) == "memmap" and len(call.args) < 3 and not named:
                call.keywords.append(ast.keyword("mode", ast.Constant("r")))
            case _:
                continue
        return _change(made.cell, line)
    return ""


def _is_a_mode(argument: ast.expr) -> bool:
    return isinstance(argument, ast.Constant) and re.fullmatch(r"[rwax][bt+-]*", str(argument.value)) is not None


def _change(cell: Cell, line: ast.stmt) -> str:
    return f"cell {cell.number}, line {line.lineno} to `{ast.unparse(line)}`"


def _names_for(node: Node) -> list[Node]:
    """Return the attribute or global that holds it, perhaps in a container; then the notebook's own name for it."""
    named = next((link for link in node.lineage() if link.step not in ("item", "key")), node)
    given = [Node(each.obj, None, "global", name) for each in (node, named) if (name := origins.name_of(each.obj, ""))]
    return [named, *given]


def _assignment_of(named: Node) -> _Assignment | None:
    label = str(named.label)
    if named.step == "global":
        scopes: list[tuple[Cell, ast.AST]] = [(made.cell, made.node) for made in bindings.made_by(label)[:1]]
    elif named.parent is not None and named.step in ("attribute", "member"):
        owner = named.parent.obj if named.step == "member" else type(named.parent.obj)
        classes = [cls for cls in introspect.mro(owner) if origins.is_notebook_code(cls)]
        cells = [(cell, cls) for cls in classes for cell in list(origins.cells_of(cls))[:1]]
        scopes = [
            (c, n)
            for c, cls in cells
            for n in ast.walk(c.tree)
            if isinstance(n, ast.ClassDef) and n.name == cls.__name__
        ]
        scopes += [(cell, cell.tree) for cell in reversed(notebook.cells) if f".{label}" in cell.source]
    else:
        return None
    for cell, scope in scopes:
        for line in ast.walk(scope):
            if isinstance(line, (ast.Assign, ast.AnnAssign)) and line.value is not None:
                targets = [part for target in _targets(line) for part in getattr(target, "elts", [target])]
                if label in map(syntax.word_of, targets) and any(
                    isinstance(part, ast.Call) for part in ast.walk(line.value)
                ):
                    return _Assignment(cell, line)
    return None


def _targets(line: ast.Assign | ast.AnnAssign) -> list[ast.expr]:
    return line.targets if isinstance(line, ast.Assign) else [line.target]


def _wrap_maker(line: ast.Assign | ast.AnnAssign, node: Node) -> bool:
    """Put `per_worker` around the call in the line that made this object.

    False if there is no telling which that is.
    """
    named = _names_for(node)[0]
    values = [line.value]
    target = _targets(line)[0]
    if isinstance(target, ast.Tuple) and isinstance(line.value, ast.Tuple):
        values = [
            value
            for part, value in zip(target.elts, line.value.elts, strict=False)
            if syntax.word_of(part) == named.label
        ]
    elif isinstance(target, ast.Tuple):
        return False
    if named is not node:
        values = [item for value in values for item in _items_of(value)]
    calls = [value.body if isinstance(value, ast.IfExp) else value for value in values]
    for call in (call for call in calls if isinstance(call, ast.Call)):
        made = copy.deepcopy(call)
        # An argument that is itself made by a call may be the very thing that cannot cross.
        is_nested = any(isinstance(part, ast.Call) for part in ast.walk(made) if part is not made)
        free = sorted({part.id for part in ast.walk(made) if isinstance(part, ast.Name)} & _loop_variables(line))
        whole = ast.parse(
            f"lambda {', '.join(f'{name}={name}' for name in free)}: {ast.unparse(made)}", mode="eval"
        ).body
        call.func = ast.Attribute(ast.Name("nbsafe"), "per_worker")
        call.args, call.keywords = ([whole], []) if is_nested else ([made.func, *made.args], made.keywords)
    return bool(calls) and all(isinstance(call, ast.Call) for call in calls)


def _items_of(value: ast.expr | None) -> list[ast.expr | None]:
    match value:
        case ast.ListComp(item) | ast.DictComp(_, item):
            return [item]
        case ast.List(items) | ast.Tuple(items) | ast.Dict(_, items):
            return list(items)
    return [None]


def _loop_variables(line: ast.stmt) -> set[str]:
    loops = (part for part in ast.walk(line) if isinstance(part, ast.comprehension))
    return {name for loop in loops for name in bound_names(loop.target)}
