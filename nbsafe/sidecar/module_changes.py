"""What unmarked cells have changed in imported modules, as far as their text shows."""

from __future__ import annotations

import ast
import functools
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import MISSING, is_a
from nbsafe.base.origins import notebook
from nbsafe.sidecar import plain_values
from nbsafe.sidecar.steps import Flaw
from nbsafe.state import places
from nbsafe.syntax import bindings
from nbsafe.syntax.imports import imports_in
from nbsafe.syntax.scopes import Reach
from nbsafe.syntax.statements import last_name, root_name


def names_in_the_notebook() -> dict[str, str]:
    """Return the names that cells have imported from the user's modules, each with its module."""
    imports = (entry for statement in bindings.naming("import") for entry in imports_in(statement.node))
    own = (entry for entry in imports if origins.is_own_module(entry.module))
    return {entry.name: entry.module for entry in own if entry.value() is notebook.namespace.get(entry.name)}


def flaw_for(words: frozenset[str]) -> Flaw | None:
    """Find an unmarked statement that changes something with one of these names, and that no line can repeat."""
    own, marked = names_in_the_notebook(), set[str]()
    for statement in bindings.naming(""):
        if "worker_safe" in statement.cell.source:
            marked.add(ast.dump(statement.node))
            continue
        for part in statement.parts:
            if is_a_target(part) and root_name(part) in own and not plain_values.source_of(stored_at(part)):
                changed = {name_of_target(part)}
            elif isinstance(part, ast.Expr) and isinstance(call := part.value, ast.Call) and root_name(call) in own:
                # A function that the marked code calls too, as for a log, sets itself up in a script as well.
                is_called_there = introspect.is_function(stored_at(call.func)) and last_name(call) in words
                changed = set() if is_called_there else _globals_changed_by(part)
            else:
                continue
            if changed & words and ast.dump(statement.node) not in marked:
                return Flaw(f"{statement} changes {min(changed & words)} in an unmarked cell", "mark that cell")
    return None


def is_a_target(part: ast.AST) -> bool:
    """Whether it is an attribute or an item that is assigned or deleted."""
    return isinstance(part, (ast.Attribute, ast.Subscript)) and not isinstance(part.ctx, ast.Load)


def name_of_target(target: ast.AST) -> str:
    """Return the name by which code would read a target: `size` for `cfg.size`, and `sizes` for `helper.sizes[0]`."""
    return name_of_target(target.value) if isinstance(target, ast.Subscript) else last_name(target)  # type: ignore[arg-type]


def stored_at(target: ast.AST) -> Any:
    """Return what stands at a target such as `helper.SIZES["crop"]` now, or MISSING if that cannot be seen."""
    match target:
        case ast.Name(name):
            return notebook.namespace.get(name, MISSING)
        case ast.Attribute(owner, name):
            return introspect.attribute(stored_at(owner), name)
        case ast.Subscript(owner, ast.Constant(key)):
            return places.follow(stored_at(owner), places.Item(key))
    return MISSING


@functools.lru_cache(maxsize=1024)
def _globals_changed_by(call: ast.Expr) -> set[str]:
    found: set[str] = set()
    for scope in Reach(call, notebook.namespace).follow():
        for part in scope.parts:
            match part:
                case ast.Global(names):
                    found.update(names)
                case ast.Expr(ast.Call(ast.Attribute(receiver))) if is_a(scope.value(receiver), (list, dict, set)):
                    found.add(last_name(receiver))
                case _ if is_a_target(part) and not scope.is_local(root := root_name(part)) and root in scope.namespace:
                    if origins.is_users_code(scope.namespace[root]) or not introspect.library_of(scope.namespace[root]):
                        found.add(root)
    return found
