"""Find where code that workers run depends on the order of a set, which differs from one process to the next."""

from __future__ import annotations

import ast
import dis
from collections.abc import Iterator
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.findings import shortened
from nbsafe.base.introspect import is_array
from nbsafe.checks import syntax
from nbsafe.graph import edges
from nbsafe.graph.walk import Reach
from nbsafe.syntax.scopes import Function
from nbsafe.syntax.statements import last_name

_BUILD_SET = dis.opmap["BUILD_SET"]
_IGNORE_ORDER = frozenset(
    {"sorted", "sort", "set", "frozenset", "len", "sum", "min", "max", "any", "all", "isin", "print"}
    | {"choice", "choices", "sample", "permutation", "shuffle"}
)


def uses_in(reach: Reach) -> Iterator[tuple[str, str, str]]:
    """Yield the path of each such set, what it is, and the place that goes through it."""
    live = [node for node in reach.nodes if not node.is_dormant]
    named = {str(node.label).rpartition(".")[2]: node for node in live if node.step != "item"}
    sets = {name: node for name, node in named.items() if _is_a_set_of_several(node.obj)}
    for function in reach.live_functions:
        code = function.__code__
        makes_one = any(
            "set" in part.co_names or _BUILD_SET in part.co_code[::2] for part in introspect.code_objects(code)
        )
        is_named = not sets.keys().isdisjoint(introspect.code_names(code).words)
        if not (is_named or makes_one) or (tree := syntax.tree_of(function)) is None:
            continue
        for use in _given_positions(tree):
            place = origins.place_in_any_file(code.co_filename, use.lineno)
            if (node := sets.pop(syntax.word_of(use), None)) and _has_another_order_there(node.obj):
                yield node.path, "set of strings" if type(next(iter(node.obj))) is str else "set", place
            elif _makes_a_set(use):
                holders = [introspect.instance_dict(each.obj) for each in live if origins.is_users_code(type(each.obj))]
                if _is_of_strings(use, [function.__globals__, *holders]):
                    yield shortened(ast.unparse(use)), "set of strings", place


def _makes_a_set(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(left):
            return _makes_a_set(left)
    return isinstance(node, (ast.Set, ast.SetComp)) or (isinstance(node, ast.Call) and last_name(node) == "set")


def _is_of_strings(made: ast.expr, namespaces: list[dict[str, Any]]) -> bool:
    """Whether an expression that makes a set splits a text, or names a container or a column of strings."""
    words = {syntax.word_of(part) for part in ast.walk(made)}
    if "split" in words or (isinstance(made, ast.Set) and all(type(getattr(e, "value", 0)) is str for e in made.elts)):
        return True
    for value in (held[word] for held in namespaces for word in words & held.keys()):
        if introspect.package_name(value) == "pandas" and hasattr(value, "columns"):
            value = next((value[word].head(1).tolist() for word in words if word in value.columns), [])
        elif is_array(value):
            value = value.flat[:1].tolist()
        # A dict gives its keys.
        first = list(edges.contents(value, 1)[0])[-1:]
        if any(type(item) is str for _, _, item in first):
            return True
    return False


def _is_a_set_of_several(obj: Any) -> bool:
    return introspect.is_exactly(obj, set, frozenset) and len(obj) > 1


def _has_another_order_there(items: Any) -> bool:
    """Whether a copy of a set has another order.

    Numbers hash alike everywhere, but their order also depends on how the set was filled.
    """
    order = list(items)
    return type(order[0]) is str or (all(map(introspect.is_scalar, order)) and list(set(order)) != order)


def _given_positions(function: Function) -> Iterator[ast.expr]:
    """Yield each expression that is gone through in a way that makes its order part of the result."""
    nodes = list(ast.walk(function))
    calls = [node for node in nodes if isinstance(node, ast.Call) and last_name(node) in _IGNORE_ORDER]
    excused = {part for node in (*calls, *(n for n in nodes if isinstance(n, ast.Raise))) for part in ast.walk(node)}
    reordered = {part.id for part in excused if isinstance(part, ast.Name)}
    assigned = {
        syntax.word_of(node.targets[0]): node.value
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }
    excused.update(value for name, value in assigned.items() if name in reordered)
    for node in (node for node in nodes if node not in excused):
        for source in _gone_through(node):
            match assigned.get(source.id, source) if isinstance(source, ast.Name) else source:
                case value if value in excused:
                    continue
                case ast.Call(ast.Name("list" | "tuple" | "iter"), [inner]) | ast.List([ast.Starred(inner)]):
                    yield inner
                case value if not isinstance(node, ast.Subscript):  # which a set itself would refuse
                    yield value


def _gone_through(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(ast.Name("enumerate" | "zip" | "next") | ast.Attribute(attr="join"), arguments):
            return arguments
        case ast.Return(ast.Call(ast.Name("list" | "tuple"), [made]) as value) if _makes_a_set(made):
            return [value]
        case ast.Subscript(value) | ast.Call(ast.Attribute(value, "index")):
            return [value]
        case ast.ListComp(generators=[ast.comprehension(iter=source, ifs=[])]):
            return [source]
        case ast.For() if any(isinstance(s, ast.Expr) and last_name(s.value) == "append" for s in node.body):
            return [node.iter]
    return []
