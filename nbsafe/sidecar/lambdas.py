"""Importable names for the lambdas and closures that a statement makes, since pickle sends a function as its name.

A lambda that uses nothing but globals is written as a `def`, so that it imports without running its statement.
One that closes over a variable exists only once the statement has run. The file then names it by its path.
A name holds a hash of the function's text. A number would make an older checkpoint load another function in
silence, once a lambda was added before it.
"""

from __future__ import annotations

import ast
import hashlib
import types
from collections.abc import Iterator
from typing import Any

from nbsafe.base import origins
from nbsafe.base.introspect import is_function
from nbsafe.base.origins import notebook
from nbsafe.graph import kinds, walk
from nbsafe.graph.walk import Node
from nbsafe.syntax.statements import Statement, defaults_in, is_literal

_OWN_SCOPES = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.ListComp,
    ast.SetComp,
    ast.DictComp,
    ast.GeneratorExp,
)


def movable(node: ast.AST) -> Iterator[ast.Lambda]:
    """Yield the statement's lambdas that mean the same as a `def` above it."""
    if isinstance(node, ast.Lambda):
        defaults = defaults_in(node)
        if all(map(is_literal, defaults)):
            yield node
    elif not isinstance(node, (*_OWN_SCOPES, ast.For, ast.While, ast.JoinedStr)):
        for child in ast.iter_child_nodes(node):
            yield from movable(child)


def made_by(statement: Statement, code: list[Any], older: set[int]) -> dict[ast.Lambda, types.FunctionType]:
    """Find, among this code, the functions that the statement's movable lambdas have just become."""
    new = [f for f in code if id(f) not in older and is_function(f) and f.__qualname__ == "<lambda>"]
    return {node: function for node in movable(statement.node) for function in new if is_from(function.__code__, node)}


def is_from(code: types.CodeType, node: ast.Lambda) -> bool:
    start, end = (node.body.lineno, node.body.col_offset), (node.body.end_lineno, node.body.end_col_offset)
    spans = (((a or 0, c or 0), (b or 0, d or 0)) for a, b, c, d in code.co_positions())
    return code.co_firstlineno == node.lineno and any(start <= low < high <= end for low, high in spans)


def name_for(owner: str, text: str, taken: set[str]) -> str:
    name = f"{owner.strip('_')}_lambda_{hashlib.sha256(text.encode()).hexdigest()[:4]}"
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def nameless_in(name: str) -> Iterator[tuple[str, types.FunctionType]]:
    """Yield the notebook's functions inside a value that pickle could not find, each with an expression that leads to
    it.
    """
    for node in walk.walk({name: notebook.namespace[name]}, kinds.belongs_to_multiprocessing, follow_code=False).nodes:
        is_a_cells = is_function(node.obj) and origins.is_notebook_code(node.obj)
        if is_a_cells and "<" in node.obj.__code__.co_qualname and (path := _expression(node)):
            yield path, node.obj


def _expression(node: Node) -> str:
    if node.parent is None:
        return str(node.label)
    start = _expression(node.parent)
    return start + node.step_in_code if start and node.step_in_code else ""
