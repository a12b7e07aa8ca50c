"""The syntax of the user's live functions, and which parts of an object's methods can run."""

from __future__ import annotations

import ast
import functools
import linecache
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbsafe import introspect, origins
from nbsafe.introspect import MISSING
from nbsafe.sidecar.statements import FUNCTIONS, first_line

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Gt: operator.gt,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


def tree_of(function: types.FunctionType) -> Function | None:
    code = function.__code__
    found = _functions_in("".join(linecache.getlines(code.co_filename))).get((code.co_name, code.co_firstlineno), [])
    return found[0] if len(found) == 1 else None


@functools.lru_cache(maxsize=64)
def _functions_in(source: str) -> dict[tuple[str, int], list[Function]]:
    found: dict[tuple[str, int], list[Function]] = {}
    for node in ast.walk(origins.parse(source)):
        if isinstance(node, FUNCTIONS):
            found.setdefault((node.name, first_line(node)), []).append(node)
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
    return found


def is_switched_off(owner: object, name: str, functions: list[types.FunctionType]) -> bool:
    """Whether these functions use the attribute only under conditions that the object's own flags make false.

    That is how one class serves for training and for validation: `if self.train: ...`.
    """
    own = {method for cls in introspect.mro(type(owner)) for method in introspect.methods(cls)}
    names = {function: introspect.code_names(function.__code__) for function in functions}
    assigned = {written for each in names.values() for written in each.attribute_writes}
    uses = {}
    for function, each in names.items():
        tree = tree_of(function) if function in own else None
        uses[function] = set(_Pruner(owner, tree, assigned).names()) if tree and tree.args.args else set(each.words)
    # A method that no other one names is called from outside.
    helpers = {word for function in own & names.keys() for word in names[function].words}
    running = [f for f in functions if f not in own or f.__name__.startswith("__") or f.__name__ not in helpers]
    for function in running:
        running += [other for other in functions if other.__name__ in uses[function] and other not in running]
    return not any(name in uses[function] for function in running)


def _listed(part: Any) -> list[Any]:
    return part if isinstance(part, list) else [part]


class _Pruner:
    def __init__(self, owner: object, method: Function, assigned: set[str]) -> None:
        self._owner, self._method, self._assigned = owner, method, assigned

    def names(self) -> Iterator[str]:
        """The attributes and strings in those parts of the method that can run."""
        return self._block(_listed(self._method.body))

    def _block(self, nodes: Iterable[ast.AST]) -> Iterator[str]:
        for node in nodes:
            yield from self._node(node)
            if isinstance(node, ast.If) and self._holds(node.test) and isinstance(node.body[-1], ast.Return):
                return

    def _node(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, (ast.If, ast.IfExp)) and (holds := self._holds(node.test)) is not None:
            yield from self._block([node.test, *_listed(node.body if holds else node.orelse)])
        elif isinstance(node, ast.BoolOp):
            for operand in node.values:
                yield from self._node(operand)
                if self._holds(operand) is isinstance(node.op, ast.Or):
                    break
        else:
            text = node.attr if isinstance(node, ast.Attribute) else getattr(node, "value", None)
            yield from [text] if isinstance(text, str) else []
            for _, part in ast.iter_fields(node):
                yield from self._block(child for child in _listed(part) if isinstance(child, ast.AST))

    def _holds(self, test: ast.expr) -> bool | None:
        """None where only a run would tell."""
        match test:
            case ast.UnaryOp(op=ast.Not()):
                return None if (inner := self._holds(test.operand)) is None else not inner
            case ast.BoolOp():
                parts, decisive = list(map(self._holds, test.values)), isinstance(test.op, ast.Or)
                return decisive if decisive in parts else None if None in parts else not decisive
            case ast.Compare(ops=[op], comparators=[right]) if type(op) in _COMPARISONS:
                sides = self._value(test.left), self._value(right)
                try:
                    return None if MISSING in sides else bool(_COMPARISONS[type(op)](*sides))
                except TypeError:
                    return None
        return None if (value := self._value(test)) is MISSING else bool(value)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Attribute(ast.Name(root), name) if root == self._method.args.args[0].arg:
                value = introspect.attribute(self._owner, name)
                return value if introspect.is_scalar(value) and name not in self._assigned else MISSING
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):
            return MISSING
