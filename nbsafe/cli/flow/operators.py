"""Arithmetic and comparisons on constants, which decide worker counts, file modes and branches."""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from nbsafe.cli.flow.values import (
    NONE,
    UNKNOWN,
    Collection,
    Constant,
    Definition,
    Handle,
    Instance,
    Value,
    either,
    options,
    sequence,
)

_MOST_COMBINATIONS = 64
_LONGEST = 1000


def _multiply(left: Any, right: Any) -> Any:
    if isinstance(left, (str, bytes)) or isinstance(right, (str, bytes)):
        raise TypeError("repeating a text could fill the memory")
    return left * right


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _multiply,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, text: item in text,
    ast.NotIn: lambda item, text: item not in text,
}


def fold(function: Callable[..., Any], values: Sequence[Value]) -> Value:
    """`function` of each combination of constants that `values` may be."""
    combinations = itertools.islice(itertools.product(*map(options, values)), _MOST_COMBINATIONS)
    return either(_fold_one(function, combination) for combination in combinations)


def _fold_one(function: Callable[..., Any], values: Sequence[Value]) -> Value:
    constants = [value.value for value in values if isinstance(value, Constant)]
    if len(constants) < len(values):
        return UNKNOWN
    try:
        result = function(*constants)
    except (ArithmeticError, TypeError, ValueError):
        return UNKNOWN
    size = result.bit_length() if isinstance(result, int) else len(result) if isinstance(result, (str, bytes)) else 0
    return Constant(result) if size <= _LONGEST else UNKNOWN


def apply(op: ast.AST, *values: Value) -> Value:
    return fold(_OPERATORS[type(op)], values) if type(op) in _OPERATORS else UNKNOWN


def binary(op: ast.operator, left: Value, right: Value) -> Value:
    if isinstance(left, Collection) and isinstance(right, Collection):
        is_exact = left.is_exact and right.is_exact
        if isinstance(op, ast.BitOr) and left.is_mapping:
            return Collection(left.items | right.items, True, is_exact)
        if isinstance(op, ast.Add) and len(left.items) + len(right.items) <= _LONGEST:
            return sequence([*left.items.values(), *right.items.values()], is_exact=is_exact)
    if isinstance(left, Collection) and isinstance(op, (ast.Add, ast.Mult)):
        return sequence(left.items.values(), is_exact=False)
    return apply(op, left, right)


def compare(op: ast.cmpop, left: Value, right: Value) -> Value:
    if isinstance(op, (ast.In, ast.NotIn)) and isinstance(right, Collection):
        members = [Constant(key) for key in right.items] if right.is_mapping else list(right.items.values())
        if not right.is_exact or not all(isinstance(member, Constant) for member in members):
            return UNKNOWN
        return fold(lambda item: (Constant(item) in members) == isinstance(op, ast.In), [left])
    if right == NONE and isinstance(left, (Collection, Definition, Handle, Instance)):
        return Constant(isinstance(op, (ast.IsNot, ast.NotEq)))
    return apply(op, left, right)


def truth(value: Value) -> bool | None:
    """None where only a run would tell."""
    answers = {_truth_of_one(option) for option in options(value)}
    return answers.pop() if len(answers) == 1 else None


def _truth_of_one(value: Value) -> bool | None:
    if isinstance(value, Constant):
        return bool(value.value)
    if isinstance(value, Collection):
        return bool(value.items) if value.is_exact else None
    return True if isinstance(value, (Definition, Handle, Instance)) else None
