"""Say that an object cannot cross in the user's own terms: the object that they made, and their line with the
cure in it.
"""

from __future__ import annotations

import ast
import copy
import sys
import types
from typing import NamedTuple

from nbsafe import introspect, origins
from nbsafe.checks import syntax
from nbsafe.findings import Finding
from nbsafe.graph import edges
from nbsafe.graph.walk import Node, Reach
from nbsafe.origins import Cell, notebook
from nbsafe.sidecar.history import history
from nbsafe.transport import obstacles
from nbsafe.transport.reductions import PER_WORKER, Refusal

_PARTS_OF_OTHERS = frozenset({*sys.stdlib_module_names, "_cffi_backend", "cffi"})


class _Assignment(NamedTuple):
    cell: Cell
    node: ast.Assign | ast.AnnAssign


def refused(node: Node, refusal: Refusal) -> Finding:
    whole = recognisable(node)
    if whole is not node:
        reason = (
            refusal.reason
            if refusal.rule != "cannot-cross"
            else "It holds something that exists only in the notebook's process."
        )
        refusal = Refusal(
            obstacles.kind_of(whole.obj),
            reason,
            refusal.fix if refusal.rule != "cannot-cross" else PER_WORKER,
            refusal.rule,
        )
    fix = refusal.fix
    if PER_WORKER in fix:
        fix = fix.replace(PER_WORKER, _per_worker_fix(whole))
    return Finding(refusal.rule, "error", whole.path, refusal.what, refusal.reason, fix, place_of(whole))


def recognisable(node: Node) -> Node:
    """The outermost library object of which this is a private part.

    A public part from another library stands for itself.
    """
    found, is_private = node, False
    for link in node.lineage():
        if (
            link.parent is None
            or link.step not in ("attribute", "item", "key", "part", "closure")
            or link.parent.step == "root"
        ):
            break
        holder = link.parent.obj
        is_private |= link.step == "attribute" and str(link.label).startswith("_")
        if origins.is_users_code(holder) or origins.is_users_code(type(holder)):
            break
        if introspect.package_name(holder) in _PARTS_OF_OTHERS or introspect.is_definition(holder):
            continue
        is_a_part = introspect.package_name(found.obj) in (*_PARTS_OF_OTHERS, introspect.package_name(holder))
        if not (is_private or is_a_part) or edges.holds(holder, origins.is_users_code, 2):
            break
        found, is_private = link.parent, False
    return found


def _per_worker_fix(node: Node) -> str:
    needs_import = "" if notebook.namespace.get("nbsafe") is sys.modules["nbsafe"] else "Add `import nbsafe`. "
    name = introspect.short_name(node.obj)
    for made in filter(None, map(_assignment_of, _names_for(node))):
        line = copy.deepcopy(made.node)
        if _wrap_maker(line, node):
            return (
                f"{needs_import}Make it once in each process, by changing cell {made.cell.number}, line "
                f"{line.lineno} to `{ast.unparse(line)}`"
            )
    return (
        f"{needs_import}Make it once in each process: where you call {name}(...), call "
        f"nbsafe.per_worker({name}, ...) instead."
    )


def _names_for(node: Node) -> list[Node]:
    """The attribute or global that holds it, perhaps in a container; then the notebook's own name for it."""
    named = next((link for link in node.lineage() if link.step not in ("item", "key")), node)
    given = [Node(each.obj, None, "global", name) for each in (node, named) if (name := origins.name_of(each.obj, ""))]
    return [named, *given]


def _assignment_of(named: Node) -> _Assignment | None:
    label = str(named.label)
    if named.step == "global":
        steps = history.made_by.get(label, [])[:1]
        scopes: list[tuple[Cell, ast.AST]] = [(step.statement.cell, step.statement.node) for step in steps]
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
    return {
        name.id
        for part in ast.walk(line)
        if isinstance(part, ast.comprehension)
        for name in ast.walk(part.target)
        if isinstance(name, ast.Name)
    }


def is_opened_on_first_use(node: Node, reach: Reach) -> bool:
    """Whether code that workers run has `if self.x is None: self.x = ...` for it, so that None is all that they
    need.
    """
    if node.step not in ("attribute", "member", "global"):
        return False
    trees = (syntax.tree_of(f) for f in reach.live_functions if node.label in introspect.code_names(f.__code__).words)
    for branch in (part for tree in filter(None, trees) for part in ast.walk(tree) if isinstance(part, ast.If)):
        match (
            branch.test.values[0]
            if isinstance(branch.test, ast.BoolOp) and isinstance(branch.test.op, ast.Or)
            else branch.test
        ):
            case ast.Compare(tested, [ast.Is() | ast.Eq()], [ast.Constant(None)]) | ast.UnaryOp(ast.Not(), tested):
                stored = [
                    p for line in branch.body for p in ast.walk(line) if isinstance(getattr(p, "ctx", None), ast.Store)
                ]
                if syntax.word_of(tested) == node.label and node.label in map(syntax.word_of, stored):
                    return True
    return False


def place_of(node: Node) -> str:
    """Where the object was written, or else where the nearest name that leads to it was assigned."""
    if introspect.is_definition(node.obj):
        return origins.place_of(node.obj)
    if type(node.obj) is types.GeneratorType and node.obj.gi_code.co_name == "<genexpr>":
        return origins.place(node.obj.gi_code.co_filename, node.obj.gi_code.co_firstlineno)
    for link in node.lineage():
        if link.step == "global":
            return origins.place_of_assignment(link.label)
        if link.step in ("attribute", "member") and link.parent is not None:
            owner = link.parent.obj if link.step == "member" else type(link.parent.obj)
            for cls in filter(origins.is_notebook_code, introspect.mro(owner)):
                if found := origins.place_of_assignment(str(link.label), cls):
                    return found
    return ""
