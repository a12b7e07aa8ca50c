"""Calls and `with` blocks that may set something inside a library's compiled code, where no snapshot sees it.

They are found in the text, and can only be told of.
"""

from __future__ import annotations

import ast
import functools
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nbsafe.base import introspect, modules, origins
from nbsafe.base.introspect import is_module, package_of
from nbsafe.state import scope, switches
from nbsafe.syntax.scopes import Scope, tree_of_file
from nbsafe.syntax.statements import arguments_of, last_name, leaves, root_name


class Hidden(NamedTuple):
    """One such call, with its library."""

    call: ast.Call
    package: str


def bare_calls(body: Iterable[ast.stmt], namespace: dict[str, Any]) -> Iterator[Hidden]:
    """Yield the statements that only call a library's compiled function, less those whose setting workers get."""
    for node in (leaf for statement in body for leaf in leaves(statement)):
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            callee = Scope(node, namespace).value(call.func)
            is_compiled = type(callee) is types.BuiltinFunctionType or "cython_function" in type(callee).__name__
            # A method changes its object, which is copied.
            owner = Scope(node, namespace).value(call.func.value) if isinstance(call.func, ast.Attribute) else sys
            is_a_function = is_compiled and introspect.is_a(owner, (types.ModuleType, type))
            package = _library_of(call, callee, namespace) if is_a_function else ""
            if package and not switches.is_setter(last_name(call)):
                yield Hidden(call, package)


def in_cells() -> dict[str, tuple[Hidden, str]]:
    """Return the cells' bare calls that look like a setting, by the function's name, each with its latest place."""
    found, namespace = {}, origins.notebook.namespace
    for cell in origins.notebook.cells:
        for hidden in bare_calls(_bare_calls_of(cell), namespace):
            call = hidden.call
            # A call that is given an array or a file works on that.
            given = [Scope(call, namespace).value(each) for each in arguments_of(call)]
            is_plain = all(introspect.is_scalar(value) or value is introspect.MISSING for value in given)
            works_on_data = any(isinstance(each, (ast.Call, ast.Subscript)) for each in call.args)
            if is_plain and not works_on_data and (given or last_name(call).lower().startswith("set")):
                found[ast.unparse(call.func)] = hidden, f"cell {cell.number}, line {call.lineno}"
    return found


@functools.lru_cache(maxsize=4096)
def _bare_calls_of(cell: origins.Cell) -> list[ast.stmt]:
    return [leaf for node in cell.tree.body for leaf in leaves(node) if isinstance(leaf, ast.Expr)]


def _library_of(call: ast.Call, callee: object, namespace: dict[str, Any]) -> str:
    """Return the library that is called, or nothing for torch, numpy, the standard library and the user's code."""
    root = namespace.get(root_name(call))
    home = introspect.library_of(root) if is_module(root) else getattr(callee, "__module__", "")
    package = package_of(home or "")
    return "" if scope.is_foundation(package) or not scope.is_watched(package) or modules.is_own(package) else package


def open_blocks() -> Iterator[tuple[Hidden, str]]:
    """Yield the `with` blocks around the user's running code that may hold such a setting, each with its place."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file, namespace = frame.f_code.co_filename, frame.f_globals
        if namespace is not origins.notebook.namespace and not origins.is_own_module(str(namespace.get("__name__"))):
            continue
        for block, call in _blocks_for_their_effect(tree_of_file(file)):
            if block.body[0].lineno <= line <= (block.end_lineno or 0):
                callee = Scope(block, namespace).value(call.func)
                package = _library_of(call, callee, namespace) if introspect.is_definition(callee) else ""
                if package and _may_hide_settings(package):
                    yield Hidden(call, package), origins.place_in_any_file(file, call.lineno)


@functools.lru_cache(maxsize=64)
def _blocks_for_their_effect(tree: ast.Module) -> list[tuple[ast.With, ast.Call]]:
    """Return the `with` blocks that make no use of what their context gives."""
    found = []
    for block in (node for node in ast.walk(tree) if isinstance(node, ast.With)):
        used = {part.id for line in block.body for part in ast.walk(line) if isinstance(part, ast.Name)}
        for item in block.items:
            if isinstance(item.context_expr, ast.Call) and not (
                item.optional_vars and last_name(item.optional_vars) in used
            ):
                found.append((block, item.context_expr))
    return found


def _may_hide_settings(package: str) -> bool:
    if any(package_of(switch.module) == package for switch in switches.SWITCHES.values()):
        return False
    parts = [module for name, module in list(sys.modules.items()) if package_of(name) == package]
    return any(map(modules.is_compiled, parts))
