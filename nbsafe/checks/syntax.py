"""The syntax of the user's live functions."""

from __future__ import annotations

import ast
import functools
import linecache
import types

from nbsafe import origins
from nbsafe.history.statements import FUNCTIONS, first_line

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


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
