"""Fills the table: what each statement stores, and what each expression may give.

A loop's body is read once, with its variable holding any item. A function of the notebook is read where it is
called, so that one call's dataset is not mixed with another's worker count.
"""

from __future__ import annotations

import ast
from functools import partial
from itertools import product
from operator import add, eq, floordiv, ge, gt, le, lt, ne, not_, sub, truediv
from typing import Any

from nbsafe.cli.flow import library
from nbsafe.cli.flow.handles import CLOSED, LOCK, part_of
from nbsafe.cli.flow.loaders import Loaders
from nbsafe.cli.flow.table import (
    Container,
    Definition,
    Handle,
    Held,
    Rows,
    Table,
    Thing,
    Unknown,
    by_name,
    elements,
    fold,
    items_of,
    joined,
    new_list,
    only,
    rows_of,
    text_of,
    truths,
    union,
)
from nbsafe.syntax.statements import last_name

# By the name of the syntax node.
_OPERATORS: dict[str, Any] = {
    "Add": add,
    "Sub": sub,
    "Div": truediv,
    "FloorDiv": floordiv,
    "Eq": eq,
    "Is": eq,
    "NotEq": ne,
    "IsNot": ne,
    "Lt": lt,
    "LtE": le,
    "Gt": gt,
    "GtE": ge,
    "Mult": lambda left, right: float(left) * right,  # Numbers only: a repeated text could fill the memory.
    "In": lambda item, items: item in items,
    "NotIn": lambda item, items: item not in items,
}
# In the order in which Lightning calls them.
_HOOKS = ("prepare_data", "setup", "train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader")


class Names:
    """Goes through a notebook's statements, and notes what each name may hold."""

    def __init__(self, platform: Rows) -> None:
        self.loaders, self._table, self._platform = Loaders(), Table(), platform
        # The definitions that were called, and the bound methods that a trainer would call.
        self.called: Held = []
        self.hooks: Held = []
        self.calls_left = 0

    def read(self, block: list[ast.stmt], scope: Thing) -> bool:
        """Read statements in order. Say whether the end of the block can be reached."""
        return all(self._read_one(node, scope) for node in block)

    def _read_one(self, node: ast.stmt, scope: Thing) -> bool:
        put, value = self._table.put, partial(self._value, scope)
        match node:
            case ast.If():
                sides = [node.body if truth else node.orelse for truth in truths(value(node.test))]
                return self._table.either(sides, partial(self.read, scope=scope))
            case ast.Try():
                return self.read(node.body + node.orelse + node.finalbody, scope)
            case ast.With():
                entered = union(
                    self._assign(scope, item.optional_vars, value(item.context_expr)) for item in node.items
                )
                goes_on = self.read(node.body, scope)
                for handle in only(Handle, entered):
                    if handle.origin not in ("sqlite3 connection", LOCK):
                        put(handle, CLOSED, [True])
                return goes_on
            case ast.Return():
                put(scope, "return", scope.rows["return"] + value(node.value))
                return False
            case ast.Raise() | ast.Break() | ast.Continue():
                return False
            case ast.For():
                self._enter_loop(scope, node)
                self.read(node.body, scope)
            case ast.While():
                self.read(node.body, scope)
            case ast.Expr():
                value(node.value)
            case ast.Assign():
                held = value(node.value)
                for target in node.targets:
                    self._assign(scope, target, held)
            case ast.AnnAssign():
                self._assign(scope, node.target, value(node.value))
            case ast.AugAssign():
                self._assign(scope, node.target, _operate(node.op, value(node.target), value(node.value)))
            case ast.Delete():
                for target in node.targets:
                    self._assign(scope, target, [])
            case ast.FunctionDef() | ast.ClassDef():
                put(scope, node.name, self._define(scope, node))
            case ast.Import():
                for alias in node.names:
                    put(scope, alias.asname or alias.name, [Unknown(alias.name)])
            case ast.ImportFrom():
                for alias in node.names:
                    put(scope, alias.asname or alias.name, self._attribute(Unknown(str(node.module)), alias.name))
        return True

    def _enter_loop(self, scope: Thing, loop: Any) -> None:
        held = self._value(scope, loop.iter)
        self.loaders.use(held)
        self._assign(scope, loop.target, elements(held))

    def _assign(self, scope: Thing, target: ast.expr | None, held: Held) -> Held:
        put, value = self._table.put, partial(self._value, scope)
        held = held or [Unknown()]
        match target:
            case ast.Name():
                put(scope, target.id, held)
                for thing in only(Thing, held):
                    thing.label = thing.label or target.id
            case ast.Attribute():
                for owner in only(Thing, value(target.value)):
                    put(owner, target.attr, held)
            case ast.Subscript():
                for owner, key in product(only(Container, value(target.value)), value(target.slice)):
                    put(owner, key, held)
            case ast.Tuple():
                for index, part in enumerate(target.elts):
                    self._assign(scope, part, union(items_of(items, [index]) for items in only(Container, held)))
        return held

    def _define(self, scope: Thing, node: Any) -> Held:
        scopes = (scope, *scope.ancestors)
        definition = Definition(ancestors=scopes, node=node, is_local=bool(scope.get("now running")))
        if isinstance(node, ast.ClassDef):
            body = Thing(ancestors=scopes)
            self.read(node.body, body)
            # As in Python, methods see `__class__` and none of the body's other names.
            definition.rows, body.rows = body.rows, {"__class__": [definition]}
            bases = only(Thing, union(self._value(scope, base) for base in node.bases))
            definition.ancestors = union([base, *base.ancestors] for base in bases)
            if bases:
                definition.origin = bases[0].origin
        else:
            spec = node.args
            defaults = [*zip(spec.args[::-1], spec.defaults[::-1]), *zip(spec.kwonlyargs, spec.kw_defaults)]  # noqa: B905
            definition.rows = {name.arg: self._value(scope, default) for name, default in defaults}
        return [definition]

    def _value(self, scope: Thing, node: ast.expr | None) -> Held:
        """Give what an expression may be. The list is never empty."""
        value = partial(self._value, scope)
        held: Held = []
        match node:
            case ast.Constant():
                held = [node.value]
            case ast.Name():
                held = scope.get(node.id) or [Unknown(node.id)]
            case ast.Attribute():
                held = union(self._attribute(owner, node.attr) for owner in value(node.value))
            case ast.Subscript():
                keys = value(node.slice)
                held = union(self._item(owner, keys, scope, node) for owner in only(Thing, value(node.value)))
            case ast.Call():
                callees, arguments = value(node.func), self._listed(scope, node.args)
                for keyword in node.keywords:
                    arguments |= {keyword.arg: value(keyword.value)} if keyword.arg else _spread(value(keyword.value))
                held = self.call(callees, arguments, scope, node)
            case ast.Lambda():
                held = self._define(scope, node)
            case ast.List() | ast.Tuple() | ast.Set():
                held = [Container("list", self._listed(scope, node.elts))]
            case ast.Dict():
                rows: Rows = {}
                for key, item in zip(node.keys, map(value, node.values), strict=True):
                    rows |= dict.fromkeys(value(key), item) if key else _spread(item)
                held = [Container("dict", rows)]
            case ast.ListComp() | ast.DictComp():
                inner = Thing(ancestors=(scope, *scope.ancestors))
                for loop in node.generators:
                    self._enter_loop(inner, loop)
                if isinstance(node, ast.ListComp):
                    return new_list(self._value(inner, node.elt))
                held = [Container("dict", dict.fromkeys(self._value(inner, node.key), self._value(inner, node.value)))]
            case ast.IfExp():
                held = union(value(node.body if truth else node.orelse) for truth in truths(value(node.test)))
            case ast.BoolOp():
                for operand in map(value, node.values):
                    if truths(operand) == [isinstance(node.op, ast.Or)]:
                        return operand
                    held += operand
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                held = _operate(op, value(left), value(right))
            case ast.UnaryOp(ast.Not()):
                held = fold(not_, value(node.operand))
        return held or [Unknown()]

    def _listed(self, scope: Thing, nodes: list[ast.expr]) -> Rows:
        """Give a list's items, or a call's positional arguments."""
        rows: Rows = {}
        for node in nodes:
            if isinstance(node, ast.Starred):
                rows = joined(rows, _spread(self._value(scope, node.value)))
            else:
                rows[len(rows)] = self._value(scope, node)
        return rows

    def _attribute(self, owner: Any, name: str) -> Held:
        if not isinstance(owner, Thing):
            return [Unknown(f"{type(owner).__name__}.{name}", receiver=owner)]
        origin = f"{owner.origin}.{name}"
        receiver = owner.receiver if owner.label == "super" else owner
        held = union(_bound(value, receiver) for value in owner.get(name))
        return held or self._platform.get(origin) or part_of(owner, origin) or [Unknown(origin, receiver=receiver)]

    def _item(self, owner: Thing, keys: Held, scope: Thing, node: ast.AST) -> Held:
        if isinstance(owner, Container):
            return items_of(owner, keys)
        part = part_of(owner, owner.origin + ("[text]" if text_of(keys) else "[]"))
        # A look at one sample is what opens a lazily opened file in the kernel.
        return part or self.call(self._attribute(owner, "__getitem__"), {0: keys}, scope, node)

    def call(self, callees: Held, arguments: Rows, scope: Thing, node: ast.AST) -> Held:
        """Give what a call of any of these may return, and store what it would store."""
        self.calls_left -= 1
        if self.calls_left < 0:
            raise RecursionError
        held = []
        for callee in only(Thing, callees):
            if isinstance(callee, Definition):
                self.called += [callee, *callee.ancestors]
                follow = self._instantiate if isinstance(callee.node, ast.ClassDef) else self._read_function
                held += follow(callee, arguments, scope, node)
            elif callee.origin == library.PARTIAL:
                given = dict(callee.rows)
                held += self.call(
                    given.pop("func", []) or given.pop("__func__", []), joined(given, arguments), scope, node
                )
            elif callee.origin == "super":
                for cls, instance in product(scope.get("__class__"), scope.get("first argument")):
                    held.append(Thing(f"{cls.origin}()", {}, cls.ancestors, instance, label="super"))
            elif callee.origin.endswith(".save_hyperparameters"):
                self._table.put(callee.receiver, "hparams", [scope])
            else:
                answer = self._platform.get(f"{callee.origin}()")
                held += answer or library.call(callee, arguments, node, self._table, self.loaders)
        return union([held])

    def _instantiate(self, cls: Thing, arguments: Rows, scope: Thing, node: ast.AST) -> Held:
        instance = Thing(f"{cls.origin}()", {}, (cls, *cls.ancestors))
        fields = [last_name(field.target) for field in only(ast.AnnAssign, cls.node.body)]
        if fields and not cls.get("__init__"):  # as in a dataclass
            instance.rows = by_name(arguments, fields)
        self.call(self._attribute(instance, "__init__"), arguments, scope, node)
        self.hooks += [(node, self._attribute(instance, hook)) for hook in _HOOKS if cls.get(hook)]
        return [instance]

    def _read_function(self, function: Thing, arguments: Rows, caller: Thing, node: ast.AST) -> Held:
        running, spec = caller.get("now running"), function.node.args
        if function in running:
            return []
        positional = [parameter.arg for parameter in spec.posonlyargs + spec.args]
        given = by_name(arguments, positional)
        # No variable can have these rows' names.
        rows = {"now running": [*running, function], "return": [], "first argument": arguments.get(0, [])}
        for name in positional + [parameter.arg for parameter in spec.kwonlyargs]:
            rows[name] = given.pop(name, given.get("**", [])) or function.rows.get(name, [Unknown()])
        if spec.vararg:
            rows[spec.vararg.arg] = [Container("list", {key: given.pop(key) for key in only(int, given)})]
        if spec.kwarg:
            rows[spec.kwarg.arg] = [Container("dict", given)]
        scope = Thing("?", rows, function.ancestors)
        if isinstance(function.node, ast.Lambda):
            return self._value(scope, function.node.body)
        self.read(function.node.body, scope)
        return rows["return"]


def _spread(held: Held) -> Rows:
    """Give the arguments that `*` or `**` passes. An unknown value may pass any, so that no default counts."""
    return rows_of(held) | ({"**": [Unknown()]} if only(Unknown, held) else {})


def _bound(value: Any, receiver: Thing) -> Held:
    """Give an attribute's value, bound to its object if it is a method."""
    if not (isinstance(value, Definition) and value.get("__class__")):
        return [value]
    decorators = " ".join(map(last_name, getattr(value.node, "decorator_list", [])))
    if "property" in decorators:
        return [Unknown()]
    is_passed = "classmethod" in decorators or not ("staticmethod" in decorators or isinstance(receiver, Definition))
    return [Thing(library.PARTIAL, {"__func__": [value], 0 if is_passed else "__self__": [receiver]})]


def _operate(op: ast.AST, left: Held, right: Held) -> Held:
    objects = [thing for thing in only(Thing, left + right) if thing.rows or thing.ancestors]
    if objects and isinstance(op, ast.Add):
        return new_list(elements(objects) or objects)  # A sum of lists, or of datasets.
    if only(Thing, left) and isinstance(op, ast.Div):
        return [Unknown(path.origin) for path in only(Thing, left)]
    function = _OPERATORS.get(type(op).__name__)
    return fold(function, left, right) if function else []
