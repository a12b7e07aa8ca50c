"""The syntax of the user's live functions, and which parts of an object's methods can run."""

from __future__ import annotations

import ast
import enum
import functools
import linecache
import types
from collections.abc import Iterable, Iterator
from typing import Any

from nbsafe import introspect, origins
from nbsafe.history.statements import FUNCTIONS, first_line
from nbsafe.introspect import MISSING, code_names, is_a

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_CONTAINERS = (list, tuple, set, frozenset, dict)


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


def word_of(node: ast.AST) -> str:
    """The name, attribute or string that a node spells."""
    word = getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "value", None)
    return word if isinstance(word, str) else ""


class Running:
    """Those parts of the live functions that can run for one object, given its flags as they are now.

    That is how one class serves for training and for validation: `if self.train: ...`.
    """

    def __init__(self, owner: object, functions: list[types.FunctionType]) -> None:
        own = {method for cls in introspect.mro(type(owner)) for method in introspect.methods(cls)}
        names = {function: code_names(function.__code__) for function in functions}
        assigned = {name for each in names.values() for name in each.attribute_writes | each.global_writes}
        # A method that no other one names is called from outside.
        helpers = {word for function in own & names.keys() for word in names[function].words - {function.__name__}}
        running = [f for f in functions if f not in own or f.__name__.startswith("__") or f.__name__ not in helpers]
        self.words: dict[types.FunctionType, set[str]] = {}
        # Without an entry for a function whose source is unknown.
        self.nodes: dict[types.FunctionType, list[ast.AST]] = {}
        for function in running:
            self.words[function] = set(names[function].words)
            if tree := tree_of(function):
                known = {name: function.__globals__.get(name, MISSING) for name in names[function].global_reads}
                known |= {first.arg: owner for first in tree.args.args[:1] if function in own}
                self.nodes[function] = list(_Pruner(known, assigned).block(_listed(tree.body)))
                self.words[function] = set(map(word_of, self.nodes[function]))
            running += [other for other in functions if other.__name__ in self.words[function] and other not in running]

    def users_of(self, name: str) -> list[types.FunctionType]:
        return [function for function, words in self.words.items() if name in words]


def _listed(part: Any) -> list[Any]:
    return part if isinstance(part, list) else [part]


class _Pruner:
    def __init__(self, known: dict[str, Any], assigned: set[str]) -> None:
        self._known, self._assigned = known, assigned

    def block(self, nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
        for node in nodes:
            yield node
            yield from self._inside(node)
            if isinstance(node, ast.If) and self._holds(node.test) and isinstance(node.body[-1], ast.Return):
                return

    def _inside(self, node: ast.AST) -> Iterator[ast.AST]:
        if isinstance(node, (ast.If, ast.IfExp)) and (holds := self._holds(node.test)) is not None:
            yield from self.block([node.test, *_listed(node.body if holds else node.orelse)])
        elif isinstance(node, ast.BoolOp):
            for operand in node.values:
                yield from self.block([operand])
                if self._holds(operand) is isinstance(node.op, ast.Or):
                    break
        else:
            for _, part in ast.iter_fields(node):
                yield from self.block(child for child in _listed(part) if isinstance(child, ast.AST))

    def _holds(self, test: ast.expr) -> bool | None:
        """None where only a run would tell."""
        match test:
            case ast.UnaryOp(op=ast.Not()):
                return None if (inner := self._holds(test.operand)) is None else not inner
            case ast.BoolOp():
                parts, decisive = list(map(self._holds, test.values)), isinstance(test.op, ast.Or)
                return decisive if decisive in parts else None if None in parts else not decisive
            case ast.Compare(ops=[op], comparators=[right]):
                return _compare(op, self._value(test.left), self._value(right))
            case ast.Call(ast.Attribute(text, "startswith" | "endswith" as method), [ast.Constant(str(part))]):
                return getattr(value, method)(part) if type(value := self._value(text)) is str else None
        value = self._value(test)
        return bool(value) if introspect.is_scalar(value) or introspect.is_exactly(value, *_CONTAINERS) else None

    def _value(self, node: ast.expr) -> Any:
        if word_of(node) in self._assigned and not isinstance(node, ast.Constant):
            return MISSING
        match node:
            case ast.Name():
                return self._known.get(node.id, MISSING)
            case ast.Attribute() if (owner := self._value(node.value)) is not MISSING:
                if is_a(owner, enum.EnumType):
                    return introspect.class_dict(owner)["_member_map_"].get(node.attr, MISSING)
                value = introspect.attribute(owner, node.attr)
                return value if introspect.class_attribute(type(value), "__get__") is MISSING else MISSING
            case ast.Subscript(slice=ast.Constant(key)) if is_a(owner := self._value(node.value), dict):
                return dict.get(owner, key, MISSING)
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError):
            return MISSING


def _compare(op: ast.cmpop, left: Any, right: Any) -> bool | None:
    if left is MISSING or right is MISSING:
        return None
    are_scalars = introspect.is_scalar(left) and introspect.is_scalar(right)
    is_negated = isinstance(op, (ast.IsNot, ast.NotEq, ast.NotIn))
    match op:
        case ast.Is() | ast.IsNot():
            return (left is right) != is_negated
        case ast.Eq() | ast.NotEq() if are_scalars or (is_a(left, enum.Enum) and type(left) is type(right)):
            return (left == right if are_scalars else left is right) != is_negated
        case ast.In() | ast.NotIn() if type(left) is str and introspect.is_exactly(right, str, *_CONTAINERS):
            return (left in right) != is_negated if all(map(introspect.is_scalar, right)) else None
        case ast.Gt() if introspect.is_exactly(left, int, float) and introspect.is_exactly(right, int, float):
            return bool(left > right)
    return None
