"""What each statement does to the names and objects that the checker knows."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Sequence

from nbsafe.cli import cells
from nbsafe.cli.flow import containers, handles, operators
from nbsafe.cli.flow.expressions import Expressions
from nbsafe.cli.flow.objects import imported
from nbsafe.cli.flow.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Class,
    Collection,
    Constant,
    Function,
    Handle,
    Scope,
    Value,
    either,
    options,
)
from nbsafe.cli.results import Place
from nbsafe.history.statements import last_name


class Interpreter(Expressions):
    """`run` and its helpers answer whether the next statement is reached."""

    def run(self, block: Sequence[ast.stmt], scope: Scope) -> bool:
        return all(self._run_one(node, scope) for node in block)

    def run_body(self, function: Function, scope: Scope) -> Value:
        if isinstance(function.node, ast.Lambda):
            return self.evaluate(function.node.body, scope)
        if self.run(function.node.body, scope):
            is_generator = any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(function.node))
            scope.returned.append(UNKNOWN if is_generator else NONE)
        return either(scope.returned)

    def run_magic(self, name: str, line: str, place: Place) -> None:
        self.loaders.extension = self.loaders.extension.after_magic(name, line)
        if name == "reset" and all(word.startswith("-") for word in line.split()):
            self.globals.clear()
        elif name in ("time", "timeit", "prun"):
            scope = self.stack[-1] if self.stack else Scope(place.cell, names=self.globals)
            with contextlib.suppress(cells.NotPython):
                self.run(cells.parse_code(line.strip(), place.line).body, scope)

    def _run_one(self, node: ast.stmt, scope: Scope) -> bool:
        self.take_step()
        match node:
            case ast.If():
                return self._if(node, scope)
            case ast.With() | ast.AsyncWith():
                return self._with(node, scope)
            case ast.Try() | ast.TryStar():
                # Handlers are for the unusual run, unless the body cannot end in any other way.
                goes_on = self.run([*node.body, *node.orelse], scope)
                if node.handlers and isinstance(node.body[-1], ast.Raise):
                    goes_on = self.run(node.handlers[0].body, scope)
                return self.run(node.finalbody, scope) and goes_on
            case ast.Match():
                self.evaluate(node.subject, scope)
                return self._either([*(case.body for case in node.cases), []], scope)
            case ast.Return():
                scope.returned.append(self.evaluate(node.value, scope))
                return False
            case ast.Raise() | ast.Break() | ast.Continue():
                return False
            case ast.For() | ast.AsyncFor():
                for value in self.rounds(node.iter, scope)[0]:
                    self.assign(node.target, value, scope)
                    self.run(node.body, scope)
            case ast.While():
                if operators.truth(self.evaluate(node.test, scope)) is not False:
                    self.run(node.body, scope)
            case _:
                self._run_simple(node, scope)
        return True

    def _run_simple(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Expr():
                self.evaluate(node.value, scope)
            case ast.Assign():
                value = self.evaluate(node.value, scope)
                for target in node.targets:
                    self.assign(target, value, scope)
            case ast.AnnAssign() if node.value:
                self.assign(node.target, self.evaluate(node.value, scope), scope)
            case ast.AugAssign():
                value = self.binary(node.op, self.evaluate(node.target, scope), self.evaluate(node.value, scope))
                self.assign(node.target, value, scope)
            case ast.Assert():
                self.evaluate(node.test, scope)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                function = self.function(node, scope)
                if not function.decorators & {"setter", "deleter"}:
                    self.bind(node.name, function, scope)
            case ast.ClassDef():
                self.bind(node.name, self._class(node, scope), scope)
            case ast.Import():
                for alias in node.names:
                    package = alias.name.partition(".")[0]
                    self.bind(alias.asname or package, imported(alias.name if alias.asname else package), scope)
            case ast.ImportFrom():
                for alias in node.names:
                    self.bind(alias.asname or alias.name, imported(f"{node.module}.{alias.name}"), scope)
            case ast.Global():
                scope.outer_names |= dict.fromkeys(node.names, Scope(scope.cell, names=self.globals))
            case ast.Nonlocal() if scope.parent:
                scope.outer_names |= dict.fromkeys(node.names, scope.parent)
            case ast.Delete():
                for target in node.targets:
                    self._delete(target, scope)

    def _if(self, node: ast.If, scope: Scope) -> bool:
        holds = operators.truth(self.evaluate(node.test, scope))
        if holds is None:
            return self._either([node.body, node.orelse], scope)
        return self.run(node.body if holds else node.orelse, scope)

    def _either(self, blocks: list[list[ast.stmt]], scope: Scope) -> bool:
        return self.memory.branch([functools.partial(self.run, block, scope) for block in blocks], scope.names)

    def _with(self, node: ast.With | ast.AsyncWith, scope: Scope) -> bool:
        entered: list[Value] = []
        for item in node.items:
            value = self.evaluate(item.context_expr, scope)
            entered += options(value)
            if item.optional_vars:
                self.assign(item.optional_vars, value, scope)
        goes_on = self.run(node.body, scope)
        for value in entered:
            if isinstance(value, Handle) and handles.is_closed_by_with(value):
                self.memory.store(value.state, "closed", Constant(True))
            self.call_own_method(value, "__exit__", Arguments(scope.place(node)))
        return goes_on

    def _class(self, node: ast.ClassDef, scope: Scope) -> Class:
        bases = [options(self.evaluate(base, scope))[0] for base in node.bases]
        body = Scope(scope.cell, scope, function=scope.function, is_class_body=True)
        self.run(node.body, body)
        has_fields = bool(
            {*map(last_name, node.decorator_list + node.bases)} & {"dataclass", "NamedTuple", "BaseModel"}
        )
        fields = [last_name(part.target) for part in node.body if has_fields and isinstance(part, ast.AnnAssign)]
        cls = Class(node.name, scope.place(node), node, scope.function is not None, bases, body.names, fields)
        for member in body.names.values():
            if isinstance(member, Function) and member.node in node.body:
                member.owner = cls
        return cls

    def _delete(self, target: ast.expr, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            self.bind(target.id, None, scope)
        elif isinstance(target, ast.Attribute):
            self.set_attribute(self.evaluate(target.value, scope), target.attr, None)
        elif isinstance(target, ast.Subscript) and isinstance(owner := self.evaluate(target.value, scope), Collection):
            key = Arguments(scope.place(target), [self.evaluate(target.slice, scope)])
            containers.call_method(self.memory, owner, "pop", key)
