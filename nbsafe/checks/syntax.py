"""The syntax of the user's live functions."""

from __future__ import annotations

import ast
import types

from nbsafe.syntax.scopes import Function, text_of


def tree_of(function: types.FunctionType) -> Function | None:
    """Return a function's syntax tree, or None if its text cannot be found for certain."""
    found = text_of(function.__code__)
    return found[0] if len(found) == 1 else None


def word_of(node: ast.AST) -> str:
    """Return the name, attribute or string that a node spells."""
    word = getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "value", None)
    return word if isinstance(word, str) else ""
