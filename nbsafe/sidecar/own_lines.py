"""The user's own line for a plain value, such as `device = "cuda" if torch.cuda.is_available() else "cpu"`.

It suits a script's machine better than the value would. But using it means running it, here and in the script, so all
that it calls must be one of a few functions that only compute, and all that it reads must be plain.
"""

from __future__ import annotations

import ast
import builtins
import functools
import os
import sys
import types
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.introspect import MISSING
from nbsafe.base.origins import notebook
from nbsafe.sidecar import plain_values
from nbsafe.syntax.scopes import Scope

_ALLOWED = {
    "builtins": "int float str bool len min max dict list tuple",
    "os": "getenv cpu_count environ.get path.join",
    "pathlib": "Path",
    "types": "SimpleNamespace",
    "torch": "device cuda.is_available cuda.device_count backends.mps.is_available",
}
_MAY_RUN_ANYTHING = ast.Lambda, ast.comprehension, ast.NamedExpr, ast.Await, ast.Starred


def is_allowed(call: ast.Call) -> bool:
    return is_one_of(call.func, _ALLOWED)


def is_one_of(expression: ast.expr, allowed: dict[str, str]) -> bool:
    """Whether a dotted name stands for one of these very objects. `allowed` has their names, by their modules."""
    callee = Scope(expression, vars(builtins) | notebook.namespace).value(expression)
    for module in allowed.keys() & sys.modules.keys():
        for name in allowed[module].split():
            if callee is functools.reduce(introspect.attribute, name.split("."), sys.modules[module]) is not MISSING:
                return True
    return False


def value_of(expression: ast.expr) -> Any:
    """Return what an expression gives now, or MISSING if it may not be run."""
    scope, parts = Scope(expression, notebook.namespace), list(ast.walk(expression))
    inner = {part.value for part in parts if isinstance(part, ast.Attribute)} | {call.func for call in scope.calls}
    for part in parts:
        if isinstance(part, _MAY_RUN_ANYTHING) or (isinstance(part, ast.Call) and not is_allowed(part)):
            return MISSING
        if isinstance(part, (ast.Name, ast.Attribute)) and part not in inner:
            value = scope.value(part)
            if value is not os.environ and (type(value) is types.ModuleType or not plain_values.source_of(value)):
                return MISSING
    try:
        return eval(compile(ast.Expression(expression), "<own line>", "eval"), dict(notebook.namespace))
    except Exception:
        return MISSING
