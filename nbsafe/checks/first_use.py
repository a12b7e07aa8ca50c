"""Recognize an attribute or global that code opens on first use, so that workers can be sent None in its place."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import home_of
from nbsafe.base.origins import notebook
from nbsafe.checks import syntax
from nbsafe.graph.walk import Node, Reach


def is_opened_on_first_use(node: Node, reach: Reach) -> bool:
    """Whether workers' code has `if self.x is None: self.x = ...` for it, and no other line gives it a value.

    If another line does, the value may be that line's, and a worker would open the default in its place.
    """
    if node.step not in ("attribute", "member", "global") or node.parent is None:
        return False
    name = str(node.label).rpartition(".")[2]
    functions = [each for each in reach.live_functions if name in introspect.code_names(each.__code__).words]
    if not any(_opening_lines(tree, name) for tree in filter(None, map(syntax.tree_of, functions))):
        return False
    owner = node.parent.obj if node.step == "member" else type(node.parent.obj)
    classes = [] if node.step == "global" else list(filter(origins.is_users_code, introspect.mro(owner)))
    homes = {*map(introspect.module_name, classes), *(home_of(each) for each in functions)}
    trees = [cell.tree for cell in notebook.cells if name in cell.source]
    trees += [known.tree for known in map(origins.module_text, filter(origins.is_own_module, homes)) if known]
    class_names = set(map(introspect.short_name, classes))
    return all(set(_assignments(tree, name, class_names)) <= _opening_lines(tree, name) for tree in trees)


def _opening_lines(tree: ast.AST, name: str) -> set[ast.AST]:
    """Return all that stands under a test of whether the name is still None, if that assigns the name."""
    found: set[ast.AST] = set()
    for branch in (part for part in ast.walk(tree) if isinstance(part, ast.If)):
        is_either = isinstance(branch.test, ast.BoolOp) and isinstance(branch.test.op, ast.Or)
        match branch.test.values[0] if is_either else branch.test:  # type: ignore[attr-defined]
            case ast.Compare(tested, [ast.Is() | ast.Eq()], [ast.Constant(None)]) | ast.UnaryOp(ast.Not(), tested):
                body = [part for line in branch.body for part in ast.walk(line)]
                if syntax.word_of(tested) == name and any(_stores(part, name) for part in body):
                    found.update(body)
    return found


def _stores(node: ast.AST, name: str) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store) and syntax.word_of(node) == name


def _assignments(node: ast.AST, name: str, classes: set[str], inside: str = "") -> Iterator[ast.AST]:
    """Yield each place that may give the name a value other than None.

    With `classes` it is an attribute of theirs, and without any a global. `inside` is the class that `node` is in.
    """
    match node:
        case ast.Assign(value=ast.Constant(None)) | ast.AnnAssign(value=None | ast.Constant(None)):
            return
        case ast.ClassDef():
            inside = node.name
        case ast.Call(ast.Name("setattr"), [_, ast.Constant(key), *_]) if key == name:
            yield node
        case ast.Attribute(ast.Name("self" | "cls")) if inside and inside not in classes:
            pass
        case ast.Attribute() if _stores(node, name):
            yield node
        case ast.Name() if _stores(node, name) and (not classes or inside in classes):
            yield node
    for child in ast.iter_child_nodes(node):
        yield from _assignments(child, name, classes, inside)
