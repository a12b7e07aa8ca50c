"""The user's code that a statement could run, as text: the statement itself, and each function that it leads to.

What a branch would do cannot be observed unless it is taken, so it has to be read. Names are looked up in the
live namespace without running anything, and a method is matched by its name among the user's classes that
have come up. A branch is skipped only where a literal argument rules it out, as `download=False` does.
"""

from __future__ import annotations

import ast
import functools
import linecache
import types
from collections.abc import Iterable, Iterator
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import MISSING, instance_dict, is_a, is_function, is_module, name_of_module
from nbsafe.syntax.imports import imports_in
from nbsafe.syntax.statements import FUNCTIONS, arguments_of, first_line, is_main_guard, last_name, root_name

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__", "__enter__", "__exit__", "__del__")
_MOST_SCOPES = 200


class Scope:
    """A statement or a function's body, with what its names are known to stand for."""

    def __init__(self, node: ast.AST, namespace: dict[str, Any], arguments: dict[str, Any] | None = None) -> None:
        """Read the code. `arguments` has each parameter of a function, with its literal value or MISSING."""
        self.node, self.namespace = node, namespace
        self.is_function = arguments is not None
        self._locals = dict(arguments or {})
        if self.is_function:
            self._locals |= dict.fromkeys(_assigned_in(node), MISSING)
        self.parts = list(self._running(node))
        self.calls = [part for part in self.parts if isinstance(part, ast.Call)]
        self.imported = imported_in(self.parts)
        # The scopes that call this one, each with the expressions that it gives to the parameters.
        self.callers: list[tuple[Scope, dict[str, ast.expr]]] = []
        self._bare_calls = {part.value for part in self.parts if isinstance(part, ast.Expr)}
        self.assigned: dict[str, ast.expr] = {}
        for part in self.parts:
            match part:
                case ast.Assign([target], value) | ast.withitem(value, ast.Name() as target):
                    self.assigned[last_name(target)] = value

    def _running(self, node: ast.AST) -> Iterator[ast.AST]:
        yield node
        children: Iterable[ast.AST] = ast.iter_child_nodes(node)
        if isinstance(node, FUNCTIONS) and not self.is_function:
            children = [node.args, *node.decorator_list]
        elif isinstance(node, (ast.If, ast.IfExp)) and (is_taken := self._outcome(node.test)) is not None:
            branch = node.body if is_taken else node.orelse
            children = branch if isinstance(branch, list) else [branch]
        for child in children:
            yield from self._running(child)

    def _outcome(self, test: ast.expr) -> bool | None:
        """Whether a condition holds, or None if that may differ from run to run."""
        match test:
            case _ if is_main_guard(test):
                return None if self.namespace is origins.notebook.namespace else False
            case ast.Name(name) if self._locals.get(name, MISSING) is not MISSING:
                return bool(self._locals[name])
            case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as operator], [ast.Constant(None)]):
                if self._locals.get(name, MISSING) is not MISSING:
                    return (self._locals[name] is None) == isinstance(operator, ast.Is)
        return None

    def value(self, node: ast.expr) -> Any:
        """Return what a literal or a dotted name stands for, or MISSING."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._locals.get(name, self.namespace.get(name, MISSING))
            case ast.Attribute(owner, name) if (found := self.value(owner)) is not MISSING:
                return introspect.attribute(found, name)
        return MISSING

    def is_users(self, node: ast.expr) -> bool:
        """Whether a name stands for one of the user's own functions or classes."""
        found = self.value(node)
        return origins.is_users_code(found) or (is_function(found) and found.__globals__ is self.namespace)

    def is_bare(self, call: ast.Call) -> bool:
        """Whether a call is a statement of its own."""
        return call in self._bare_calls

    def is_local(self, name: str) -> bool:
        return name.partition(".")[0] in self._locals

    def is_none(self, node: ast.expr) -> bool:
        """Whether an expression is None, or a parameter to which a caller gives None."""
        given = ((caller, found[node.id]) for caller, found in self.callers if getattr(node, "id", "") in found)  # type: ignore[attr-defined]
        return self.value(node) is None or any(caller.value(argument) is None for caller, argument in given)

    def dotted(self, node: ast.expr, depth: int = 3) -> str:
        """Spell an expression by where it comes from: `io.BytesIO.write` for `buffer.write`."""
        match node:
            case ast.Call(function):
                return self.dotted(function, depth)
            case ast.Attribute(owner, name):
                return f"{self.dotted(owner, depth)}.{name}"
            case ast.Name(name) if name in self.imported:
                return self.imported[name]
            case ast.Name(name) if name in self.assigned and depth:
                return self.dotted(self.assigned[name], depth - 1)
            case ast.Name(name):
                return _full_name(self.value(node)) or name
        return "?"


def imported_in(parts: Iterable[ast.AST]) -> dict[str, str]:
    """Return the dotted name behind each name that these nodes import."""
    return {entry.name: entry.dotted for part in parts for entry in imports_in(part)}


@functools.lru_cache(maxsize=1024)
def _assigned_in(node: ast.AST) -> set[str]:
    stored = {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
    return stored - {name for part in ast.walk(node) if isinstance(part, ast.Global) for name in part.names}


def _full_name(value: Any) -> str:
    if value is MISSING or origins.is_ipythons_open(value):
        return ""
    if is_module(value):
        return name_of_module(value)
    if type(value) is types.BuiltinFunctionType or "cython_function" in introspect.short_name(value):
        return f"{value.__module__}.{value.__name__}"
    if type(value) is types.MethodType:
        return _full_name(value.__func__)
    return f"{introspect.module_name(value)}.{introspect.short_name(value)}"


class Reach:
    """The scopes that a statement could run, found by following its calls."""

    def __init__(self, node: ast.stmt, namespace: dict[str, Any], module: ast.Module | None = None) -> None:
        """Start at a statement. `module` is the text that it stands in, for what the namespace does not hold."""
        self.scopes = [Scope(node, namespace)]
        self._namespace = namespace
        self._classes: dict[int, type] = {}
        self._entered: dict[tuple[ast.AST, str], Scope] = {}
        self._written = _definitions_in(module) if module else {}
        self._imported = imported_in(module.body) if module else {}

    def follow(self, classes: Iterable[type] = (), methods: Iterable[str] = ()) -> list[Scope]:
        """Return every scope. The statement's values hold instances of `classes`, and it may call `methods`."""
        for cls in classes:
            self._add_class(cls)
        for name in methods:
            self._enter_methods(name)
        known = -1
        while known != len(self._classes):  # A class that comes up late may have a method that was called earlier.
            known = len(self._classes)
            for scope in self.scopes:
                self._follow_calls(scope)
        return self.scopes

    def _follow_calls(self, scope: Scope) -> None:
        if scope.namespace is self._namespace:
            scope.imported = self._imported | scope.imported
        for call in scope.calls:
            self._enter_named(call.func, scope, call)
            for argument in arguments_of(call):
                # A function that is handed on may be called, as by `map`. A constructor only keeps it.
                is_code = isinstance(argument, (ast.Name, ast.Attribute)) and not is_a(scope.value(call.func), type)
                if is_code and (introspect.functions_in(scope.value(argument)) or last_name(argument) in self._written):
                    # Its parameters may then be given anything that this call has.
                    self._enter_named(argument, scope, ast.Call(call.func, [ast.Starred(call)], []))
        for part in scope.parts:
            for decorator in getattr(part, "decorator_list", ()):
                self._enter_named(decorator, scope)

    def _enter_named(self, node: ast.expr, scope: Scope, call: ast.Call | None = None) -> None:
        callee, name = scope.value(node), last_name(node)
        if callee is MISSING and scope.namespace is self._namespace and root_name(node) not in scope.imported:
            for definition in self._written.get(name, ()):
                self._enter(definition, scope.namespace, call, scope)
        if isinstance(node, ast.Attribute):
            owner = scope.value(node.value)
            self._add_class(owner if is_a(owner, type) else type(owner))
            if callee is MISSING and not is_module(scope.value(ast.Name(root_name(node)))):
                self._enter_methods(name, call, scope)
        if type(callee) is functools.partial:
            callee, call = callee.func, None
        members = [callee, instance_dict(callee).get("__wrapped__")]
        if is_a(callee, type):
            self._add_class(callee)
            members = [introspect.class_attribute(callee, method) for method in _CONSTRUCTORS]
        elif origins.is_users_code(type(callee)):
            members = [introspect.class_attribute(type(callee), "__call__")]
        for member in members:
            self._enter_member(member, call, scope)

    def _add_class(self, cls: type) -> None:
        self._classes.update((id(base), base) for base in introspect.mro(cls) if origins.is_users_code(base))

    def _enter_methods(self, name: str, call: ast.Call | None = None, scope: Scope | None = None) -> None:
        for cls in self._classes.values():
            self._enter_member(introspect.class_dict(cls).get(name), call, scope)

    def _enter_member(self, member: object, call: ast.Call | None, scope: Scope | None) -> None:
        for function in introspect.functions_in(member):
            if function.__globals__ is self._namespace or origins.is_users_code(function):
                for node in text_of(function.__code__) or self._written.get(function.__name__, []):
                    self._enter(node, function.__globals__, call, scope)

    def _enter(self, node: Function, namespace: dict[str, Any], call: ast.Call | None, caller: Scope | None) -> None:
        given = _expressions_given(node, call) if call else {}
        arguments = dict.fromkeys((part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)), MISSING)
        for name, argument in given.items():
            is_handed_on = caller and isinstance(argument, ast.Name) and caller.is_local(argument.id)
            if caller and (isinstance(argument, ast.Constant) or is_handed_on):
                arguments[name] = caller.value(argument)
        key = node, repr(arguments)
        if key not in self._entered and len(self.scopes) < _MOST_SCOPES:
            self._entered[key] = Scope(node, namespace, arguments)
            self.scopes.append(self._entered[key])
        if caller and key in self._entered:
            self._entered[key].callers.append((caller, given))


def _expressions_given(function: Function, call: ast.Call) -> dict[str, ast.expr]:
    """Return the expression that a call, or else a default, gives to each of a function's parameters."""
    parameters = function.args
    positional = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)]
    by_keyword = [parameter.arg for parameter in parameters.kwonlyargs]
    if any(isinstance(a, ast.Starred) for a in call.args) or any(k.arg is None for k in call.keywords):
        return dict.fromkeys([*positional, *by_keyword], call)
    given = {name: default for name, default in zip(by_keyword, parameters.kw_defaults, strict=True) if default}
    given.update(zip(reversed(positional), reversed(parameters.defaults), strict=False))
    given.update(zip([name for name in positional if name not in ("self", "cls")], call.args, strict=False))
    given.update((str(keyword.arg), keyword.value) for keyword in call.keywords)
    if "self" in positional and getattr(function, "name", "") not in _CONSTRUCTORS:
        given["self"] = call.func
    return given


@functools.lru_cache(maxsize=64)
def _definitions_in(tree: ast.Module) -> dict[str, list[Function]]:
    """Return the functions and methods of a text by name. A class's name stands for its constructors."""
    found: dict[str, list[Function]] = {}
    for node in ast.walk(tree):
        if isinstance(node, (*FUNCTIONS, ast.Lambda)):
            found.setdefault(getattr(node, "name", "<lambda>"), []).append(node)
        elif isinstance(node, ast.ClassDef):
            found[node.name] = [
                part for part in node.body if isinstance(part, FUNCTIONS) and part.name in _CONSTRUCTORS
            ]
    return found


_parse = functools.lru_cache(maxsize=64)(origins.parse)


def tree_of_file(file: str) -> ast.Module:
    return _parse("".join(linecache.getlines(file)))


def text_of(code: types.CodeType) -> list[Function]:
    """Find a function's node in its cell or file. The body of `%%time` has no file, and is among the cells."""
    if linecache.getlines(code.co_filename):
        trees = [tree_of_file(code.co_filename)]
    else:
        trees = [cell.tree for cell in origins.notebook.cells if not cell.filename]
    named = (node for tree in trees for node in _definitions_in(tree).get(code.co_name, ()))
    return [node for node in named if first_line(node) == code.co_firstlineno]
