"""What a statement's text says that it changes in place, for the changes that a survey cannot see.

A store counts, so do `out=` and `inplace=True`, and so does a call whose result is not used, since that has no
other purpose. Each is traced back to the notebook's names: through assignments and loops, and from a function's
parameter to the argument that it was given.
"""

from __future__ import annotations

import ast
import types
from collections.abc import Iterator

from nbsafe import introspect, origins
from nbsafe.history import harm
from nbsafe.history.scopes import Scope
from nbsafe.history.statements import FUNCTIONS, bound_names, last_name, root_name
from nbsafe.introspect import is_a

# What these return shares nothing with their arguments.
_MAKE_ANEW = frozenset({"len", "int", "float", "str", "bool", "sum", "range", "deepcopy", "clone", "item", "tolist"})
_CONTAINERS = list, dict, set


class Edits:
    """The edits in the scopes that one statement could run."""

    def __init__(self, scopes: list[Scope], *, counts_bare_calls: bool) -> None:
        # The ids of the objects that are known to be the very ones that change.
        self.objects: set[int] = set()
        # The names that lead to those objects, and the names anywhere inside whose values something may change.
        self.spelled: set[str] = set()
        self.doubted: set[str] = set()
        self._traced: set[tuple[Scope, str]] = set()
        for scope in scopes:
            for target, is_shallow in _targets(scope, counts_bare_calls):
                self._add(target, scope, is_shallow=is_shallow)

    def _add(self, target: ast.expr, scope: Scope, *, is_shallow: bool) -> None:
        value, name = scope.value(target), root_name(target)
        is_known = value is not introspect.MISSING and name not in _aliases(scope)
        if is_known and (introspect.is_scalar(value) or is_a(value, types.ModuleType)):
            return
        if is_known and (is_shallow or is_a(value, _CONTAINERS)):
            self.objects.add(id(value))
            self.spelled.add(name)
        else:
            self._trace(target, scope)

    def _trace(self, expression: ast.expr, scope: Scope) -> None:
        for name in sources(expression):
            if (scope, name) in self._traced:
                continue
            self._traced.add((scope, name))
            for value in _aliases(scope).get(name, ()):
                self._trace(value, scope)
            for caller, given in scope.callers:
                if (argument := given.get(name.partition(".")[0])) and not _is_replaced_first(name, scope):
                    self._trace(argument, caller)
            if not scope.is_local(name) and scope.namespace is origins.notebook.namespace:
                self.doubted.add(name)


def _is_replaced_first(parameter: str, scope: Scope) -> bool:
    """Whether a function puts something new in a parameter's place before it uses it, as `x = deepcopy(x)` does."""
    if not isinstance(scope.node, FUNCTIONS):
        return False
    for statement in scope.node.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) if name == parameter:
                return parameter not in sources(value)
        if any(isinstance(part, ast.Name) and part.id == parameter for part in ast.walk(statement)):
            break
    return False


def sources(node: ast.AST) -> set[str]:
    """Return the names with whose values an expression's result may share a part. `self.rows` counts as a name."""
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return {f"self.{name}"}
        case ast.Name(name):
            return {name}
        case ast.Subscript(value):
            return sources(value)
        case ast.Call() if last_name(node) in _MAKE_ANEW:
            return set()
        case ast.BinOp(op=ast.Add()):  # which may join two lists
            pass
        case ast.BinOp() | ast.Compare() | ast.UnaryOp() | ast.JoinedStr() | ast.Lambda():
            return set()
    return {name for child in ast.iter_child_nodes(node) for name in sources(child)}


def used_whole(node: ast.AST) -> set[str]:
    """Return the names whose very values a statement may put somewhere, and that it does not only take apart."""
    parts = list(ast.walk(node))
    taken_apart: set[object] = {
        part.value for part in parts if isinstance(part, (ast.Attribute, ast.Subscript, ast.Starred))
    }
    taken_apart.update(getattr(part, field, None) for part in parts for field in ("iter", "func"))
    return sources(node) & {part.id for part in parts if isinstance(part, ast.Name) and part not in taken_apart}


def _aliases(scope: Scope) -> dict[str, list[ast.expr]]:
    """Return the expressions from which each name that the scope assigns gets its value."""
    if scope.aliases is None:
        scope.aliases = {}
        for part in scope.parts:
            match part:
                case (
                    ast.Assign([target, *_], value)
                    | ast.For(target, value)
                    | ast.comprehension(target, value)
                    | ast.withitem(value, ast.expr() as target)
                ):
                    is_own_attribute = isinstance(target, ast.Attribute) and root_name(target) == "self"
                    names = sources(target) if is_own_attribute else bound_names(target)
                    for name in names:
                        scope.aliases.setdefault(name, []).append(value)
    return scope.aliases


def _targets(scope: Scope, counts_bare_calls: bool) -> Iterator[tuple[ast.expr, bool]]:
    """Yield each expression whose value is changed, with whether only one of its own attributes is."""
    for part in scope.parts:
        match part:
            case ast.AugAssign(target):
                yield target, False
            case ast.Attribute(owner, name, ast.Store() | ast.Del()):
                yield owner, name != "data" and introspect.package_name(scope.value(owner)) != "pandas"
            case ast.Subscript(owner, ctx=ast.Store() | ast.Del()):
                yield owner, False
            case ast.Call():
                yield from ((keyword.value, False) for keyword in part.keywords if keyword.arg == "out")
                if _asks_for_in_place(part) or (counts_bare_calls and _is_called_for_an_edit(part, scope)):
                    yield from ((subject, False) for subject in _subjects(part))


def _asks_for_in_place(call: ast.Call) -> bool:
    options = {(keyword.arg, getattr(keyword.value, "value", None)) for keyword in call.keywords}
    name = last_name(call)
    return bool(options & {("inplace", True), ("copy", False)}) or (name.endswith("_") and not name.endswith("__"))


def _is_called_for_an_edit(call: ast.Call, scope: Scope) -> bool:
    is_output = last_name(call) in ("print", "display", "pprint") or harm.draws(call, scope) or harm.of(call, scope)
    return scope.is_bare(call) and not is_output and not scope.is_users(call.func)


def _subjects(call: ast.Call) -> list[ast.expr]:
    """Return a call's receiver and its first argument, as in `rng.shuffle(rows)`. `append` only keeps its argument."""
    if not isinstance(call.func, ast.Attribute):
        return call.args[:1]
    if any(hasattr(cls, call.func.attr) for cls in _CONTAINERS):
        return [call.func.value]
    return [call.func.value, *call.args[:1]]
