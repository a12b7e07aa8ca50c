"""Where source code may change something that it imported.

This reads text and knows nothing of what ran. That is enough, since a site only says where to look: what is
sent is the value that stands there when the epoch starts.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


class Item(NamedTuple):
    key: Any


CALLED = "()"
# Names and items from a root name onward, as ("settings", "CONFIG", Item("scale")).
Chain = tuple[Any, ...]
SETTER = re.compile(
    r"_?(set|use|enable|disable|register|config|add|update|install|override|patch|merge)", re.IGNORECASE
)
_MUTATORS = frozenset(
    {"append", "extend", "insert", "remove", "pop", "popitem", "clear", "sort", "reverse", "update", "setdefault"}
    | {"add", "discard", "difference_update", "intersection_update", "__setitem__", "__delitem__", "fill"}
)


class Site(NamedTuple):
    """What source code does to the object at `chain`.

    store: assigns or deletes its attribute or `Item` `detail`. mutate: changes its contents in some other way.
    hand: passes it to a function, which may patch it. register: calls it with code to keep.
    set: calls it, and it is named like a setter; `detail` says whether there were arguments.
    """

    action: Literal["store", "mutate", "hand", "register", "set"]
    chain: Chain
    detail: Any = None


@dataclass
class Sites:
    by_root: dict[str, set[Site]] = field(default_factory=dict)
    # What a name may stand for: chains that start at a module's full name, and chains that start at other names.
    imports: dict[str, set[Chain]] = field(default_factory=dict)
    aliases: dict[str, set[Chain]] = field(default_factory=dict)
    star_imports: set[str] = field(default_factory=set)
    bare_imports: dict[str, None] = field(default_factory=dict)
    names_read: set[str] = field(default_factory=set)
    defined: set[str] = field(default_factory=set)

    def read(self, tree: ast.AST, package: str = "") -> None:
        nodes = list(ast.walk(tree))
        self.defined.update(
            n.name for n in nodes if isinstance(n, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef))
        )
        for node in nodes:
            self._read_names(node, package)
            for site in self._sites(node):
                if site.chain:
                    self.by_root.setdefault(site.chain[0], set()).add(site)

    def meanings(self, name: str, depth: int = 3) -> set[Chain]:
        """The chains from a module's name that `name` may stand for."""
        found = self.imports.get(name, set()) | {(module, name) for module in self.star_imports}
        for root, *rest in self.aliases.get(name, ()) if depth else ():
            found |= {(*start, *rest) for start in self.meanings(root, depth - 1)}
        return found

    def _read_names(self, node: ast.AST, package: str) -> None:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            self.names_read.add(node.id)
        elif isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                self.imports.setdefault(alias.asname or top, set()).add((alias.name if alias.asname else top,))
                if not alias.asname:
                    self.bare_imports[alias.name] = None
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            module = ".".join(filter(None, [*parents, node.module]))
            for alias in node.names:
                if alias.name == "*":
                    self.star_imports.add(module)
                else:
                    self.imports.setdefault(alias.asname or alias.name, set()).add((module, alias.name))
        elif isinstance(node, ast.Assign):
            for target in node.targets:
                self._alias(target, [node.value])
        elif isinstance(node, (ast.For, ast.comprehension)):
            self._alias(node.target, getattr(node.iter, "elts", []))

    def _alias(self, target: ast.expr, values: list[ast.expr]) -> None:
        for value in values:
            if isinstance(target, ast.Name) and (chain := chain_of(value)):
                self.aliases.setdefault(target.id, set()).add(chain)
            for inner, part in zip(getattr(target, "elts", ()), getattr(value, "elts", ()), strict=False):
                self._alias(inner, [part])

    def _sites(self, node: ast.AST) -> Iterator[Site]:
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            step = _step(node)
            yield Site("store", chain_of(node.value), step) if step else Site("mutate", _container(node.value))
        elif isinstance(node, ast.AugAssign):
            yield Site("mutate", chain_of(node.target))
        elif isinstance(node, ast.Call):
            yield from self._call_sites(node)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            keepers = [
                *node.decorator_list,
                *getattr(node, "bases", ()),
                *(k.value for k in getattr(node, "keywords", ())),
            ]
            yield from (Site("register", chain_of(getattr(keeper, "func", keeper))) for keeper in keepers)
            if node.decorator_list and not isinstance(node, ast.ClassDef):  # as in `@patch def size(self: Path)`
                yield from (Site("hand", chain_of(arg.annotation)) for arg in node.args.args[:1] if arg.annotation)

    def _call_sites(self, call: ast.Call) -> Iterator[Site]:
        callee = chain_of(call.func.func if isinstance(call.func, ast.Call) else call.func)
        name = call.func.attr if isinstance(call.func, ast.Attribute) else str(callee[-1]) if callee else ""
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        texts = [part.value for part in call.args[:2] if isinstance(part, ast.Constant) and type(part.value) is str]
        if isinstance(call.func, ast.Attribute) and name in _MUTATORS:
            yield Site("mutate", _container(call.func.value))
        if name in ("setattr", "delattr", "object", "patch") and texts:
            if owner := chain_of(call.args[0]):
                yield Site("store", owner, texts[0])
            elif "." in texts[0]:  # mock.patch("package.module.name")
                top, *middle, last = texts[0].split(".")
                self.imports.setdefault(f"<{top}>", set()).add((top,))
                yield Site("store", (f"<{top}>", *middle), last)
        elif name not in ("isinstance", "issubclass", "print", "super"):
            yield from (Site("hand", chain_of(argument)) for argument in arguments)
        if SETTER.match(name):
            yield Site("set", callee, bool(arguments))
        if any(isinstance(part, ast.Lambda) or getattr(part, "id", None) in self.defined for part in arguments):
            yield Site("register", callee)


def _step(node: ast.Attribute | ast.Subscript) -> str | Item | None:
    if isinstance(node, ast.Attribute):
        return node.attr
    return Item(node.slice.value) if isinstance(node.slice, ast.Constant) else None


def _container(node: ast.expr) -> Chain:
    """The longest start of an expression that has a chain: `TABLE` for `TABLE[key].rows`."""
    while not (chain := chain_of(node)) and isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return chain


def chain_of(node: ast.expr) -> Chain:
    """Empty for an expression that is no plain path from a name."""
    steps: list[Any] = []
    while not isinstance(node, ast.Name):
        if isinstance(node, (ast.Attribute, ast.Subscript)) and (step := _step(node)):
            steps.append(step)
            node = node.value
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "vars" and node.args:
            steps.append("__dict__")
            node = node.args[0]
        elif isinstance(node, ast.Call) and not node.args and not node.keywords:
            steps.append(CALLED)
            node = node.func
        else:
            return ()
    return node.id, *reversed(steps)
