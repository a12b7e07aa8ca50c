"""The value of an expression, and assignment to one."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nbsafe.cli.flow import containers, library, operators
from nbsafe.cli.flow.calls import Calls
from nbsafe.cli.flow.objects import imported
from nbsafe.cli.flow.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Class,
    Collection,
    Constant,
    Function,
    Imported,
    Instance,
    Scope,
    Value,
    either,
    options,
    sequence,
)
from nbsafe.history.statements import last_name

_MOST_ROUNDS = 12
Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


class TooLong(Exception):
    """Loops and calls can multiply the work without bound, so each statement of a cell gets only so many steps."""


class Expressions(Calls):
    steps_left = 0

    def take_step(self) -> None:
        self.steps_left -= 1
        if self.steps_left < 0:
            raise TooLong

    def evaluate(self, node: ast.expr | None, scope: Scope) -> Value:
        self.take_step()
        match node:
            case None:
                return NONE
            case ast.Constant():
                return Constant(node.value)
            case ast.Name():
                return scope.find(node.id) or imported(node.id)
            case ast.Attribute():
                return self.attribute(self.evaluate(node.value, scope), node.attr, scope.place(node))
            case ast.Subscript():
                return self._subscript(node, scope)
            case ast.Call():
                return self.call(self.evaluate(node.func, scope), self._arguments(node, scope))
            case ast.Lambda():
                return self.function(node, scope)
            case ast.List() | ast.Tuple() | ast.Set():
                return self._sequence(node.elts, scope)
            case ast.Dict():
                return self._mapping(node, scope)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node, scope)
            case ast.IfExp():
                holds = operators.truth(self.evaluate(node.test, scope))
                sides = [node.body, node.orelse] if holds is None else [node.body if holds else node.orelse]
                return either([self.evaluate(side, scope) for side in sides])
            case ast.BoolOp():
                return self._and_or(node, scope)
            case ast.UnaryOp(op=ast.Not()):
                holds = operators.truth(self.evaluate(node.operand, scope))
                return UNKNOWN if holds is None else Constant(not holds)
            case ast.UnaryOp():
                return operators.apply(node.op, self.evaluate(node.operand, scope))
            case ast.BinOp():
                return self.binary(node.op, self.evaluate(node.left, scope), self.evaluate(node.right, scope))
            case ast.Compare(ops=[op], comparators=[right]):
                return operators.compare(op, self.evaluate(node.left, scope), self.evaluate(right, scope))
            case ast.NamedExpr():
                self.assign(node.target, value := self.evaluate(node.value, scope), scope)
                return value
            case ast.Await():
                return self.evaluate(node.value, scope)
            case ast.YieldFrom():
                self.loaders.use(self.evaluate(node.value, scope))
                return UNKNOWN
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self.evaluate(child, scope)
        return UNKNOWN

    def binary(self, op: ast.operator, left: Value, right: Value) -> Value:
        if isinstance(op, ast.Div) and library.is_a(left, "pathlib.Path"):
            return left
        if isinstance(op, ast.Add) and isinstance(left, Instance) and isinstance(right, Instance):
            if isinstance(left.cls, Class) and left.cls.member("__add__"):
                return UNKNOWN
            return Instance(Imported("torch.utils.data.ConcatDataset"), {"datasets": sequence([left, right])})
        return operators.binary(op, left, right)

    def function(self, node: ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef, scope: Scope) -> Function:
        spec = node.args
        pairs = [
            *zip(reversed([*spec.posonlyargs, *spec.args]), reversed(spec.defaults), strict=False),
            *zip(spec.kwonlyargs, spec.kw_defaults, strict=True),
        ]
        defaults = {parameter.arg: self.evaluate(default, scope) for parameter, default in pairs if default}
        outer = scope.parent if scope.is_class_body and scope.parent else scope
        decorators = frozenset(map(last_name, getattr(node, "decorator_list", ())))
        name = getattr(node, "name", "<lambda>")
        return Function(name, scope.place(node), node, scope.function is not None, outer, defaults, decorators)

    def assign(self, target: ast.expr, value: Value, scope: Scope) -> None:
        match target:
            case ast.Name():
                self.loaders.name(value, target.id)
                self.bind(target.id, value, scope)
            case ast.Attribute():
                self.set_attribute(self.evaluate(target.value, scope), target.attr, value)
            case ast.Subscript():
                for owner in options(self.evaluate(target.value, scope)):
                    if isinstance(owner, Collection):
                        containers.set_item(self.memory, owner, self.evaluate(target.slice, scope), value)
            case ast.Tuple() | ast.List():
                rows = [_unpacked(option, target.elts) for option in options(value)]
                for part, column in zip(target.elts, zip(*rows, strict=True), strict=True):
                    self.assign(part.value if isinstance(part, ast.Starred) else part, either(column), scope)

    def bind(self, name: str, value: Value | None, scope: Scope) -> None:
        self.memory.store(scope.outer_names.get(name, scope).names, name, value)

    def rounds(self, iterable: ast.expr, scope: Scope) -> tuple[list[Value], bool]:
        """A loop's values, and whether they are exact: each item of a short list, or else one for them all."""
        value = self.evaluate(iterable, scope)
        self.loaders.use(value)
        items, is_exact = containers.elements(value)
        return (items, True) if is_exact and len(items) <= _MOST_ROUNDS else ([either(items)], False)

    def _subscript(self, node: ast.Subscript, scope: Scope) -> Value:
        owners = options(self.evaluate(node.value, scope))
        if isinstance(node.slice, ast.Slice):
            bounds = [self.evaluate(bound, scope) for bound in (node.slice.lower, node.slice.upper, node.slice.step)]
            return either(containers.slice_of(o, bounds) if isinstance(o, Collection) else UNKNOWN for o in owners)
        key = self.evaluate(node.slice, scope)
        return either([self.item(owner, key, scope.place(node)) for owner in owners])

    def _arguments(self, node: ast.Call, scope: Scope) -> Arguments:
        positional = self._sequence(node.args, scope)
        keywords = Collection(is_mapping=True)
        for keyword in node.keywords:
            if keyword.arg:
                keywords.items[keyword.arg] = self.evaluate(keyword.value, scope)
            else:
                containers.update(self.memory, keywords, self.evaluate(keyword.value, scope))
        named = {name: value for name, value in keywords.items.items() if isinstance(name, str)}
        may_have_more = not (positional.is_exact and keywords.is_exact)
        return Arguments(scope.place(node), list(positional.items.values()), named, may_have_more)

    def _sequence(self, nodes: list[ast.expr], scope: Scope) -> Collection:
        items: list[Value] = []
        is_exact = True
        for node in nodes:
            if isinstance(node, ast.Starred):
                more, are_all = containers.elements(self.evaluate(node.value, scope))
                items += more
                is_exact &= are_all
            else:
                items.append(self.evaluate(node, scope))
        return sequence(items, is_exact=is_exact)

    def _mapping(self, node: ast.Dict, scope: Scope) -> Collection:
        mapping = Collection(is_mapping=True)
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                containers.update(self.memory, mapping, self.evaluate(value, scope))
            else:
                containers.set_item(self.memory, mapping, self.evaluate(key, scope), self.evaluate(value, scope))
        return mapping

    def _comprehension(self, node: Comprehension, outer: Scope) -> Collection:
        scope = Scope(outer.cell, outer, function=outer.function)
        made = Collection(is_mapping=isinstance(node, ast.DictComp))

        def each_round(generators: list[ast.comprehension]) -> Iterator[None]:
            if not generators:
                yield
                return
            values, is_exact = self.rounds(generators[0].iter, scope)
            made.is_exact &= is_exact
            for value in values:
                self.assign(generators[0].target, value, scope)
                tests = [operators.truth(self.evaluate(test, scope)) for test in generators[0].ifs]
                made.is_exact &= None not in tests
                if False not in tests:
                    yield from each_round(generators[1:])

        for _ in each_round(node.generators):
            if isinstance(node, ast.DictComp):
                containers.set_item(self.memory, made, self.evaluate(node.key, scope), self.evaluate(node.value, scope))
            else:
                made.items[len(made.items)] = self.evaluate(node.elt, scope)
        return made

    def _and_or(self, node: ast.BoolOp, scope: Scope) -> Value:
        decisive = isinstance(node.op, ast.Or)
        results: list[Value] = []
        for operand in node.values[:-1]:
            value = self.evaluate(operand, scope)
            results += [option for option in options(value) if operators.truth(option) in (decisive, None)]
            if operators.truth(value) is decisive:
                return either(results)
        return either([*results, self.evaluate(node.values[-1], scope)])


def _unpacked(value: Value, targets: list[ast.expr]) -> list[Value]:
    items, is_exact = containers.elements(value)
    star = next((i for i, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
    if is_exact and star is not None:
        end = len(items) - (len(targets) - star - 1)
        items = [*items[:star], sequence(items[star:end]), *items[end:]]
    return items if is_exact and len(items) == len(targets) else [either(items)] * len(targets)
