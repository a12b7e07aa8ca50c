"""Something that a forked worker would inherit, and that nbsafe cannot give to a spawned one.

That is a value in a module that has changed since its import, cannot cross, and is read by code that workers
run. It is a call that set something inside a library's C code. Or it is `hash()` of a string, which Python makes
differ from one process to the next. The order of a set of strings follows from their hashes, and that of numbers
from how the set was filled. So a set whose items get other positions in a worker is reported too. So is a dict or set
that is keyed by `id(...)`, since a worker's copies of the objects have other addresses.

Bad:

```python
def bucket(words):
    return hash(words[0]) % 8

list(DataLoader(["cat", "dog"], num_workers=2, collate_fn=bucket))
```

Good:

```python
import zlib

def bucket(words):
    return zlib.crc32(words[0].encode()) % 8

list(DataLoader(["cat", "dog"], num_workers=2, collate_fn=bucket))
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from nbsafe import introspect, origins
from nbsafe.checks import syntax
from nbsafe.checks.refusals import place_of
from nbsafe.checks.subject import Subject
from nbsafe.findings import Finding
from nbsafe.graph import edges
from nbsafe.history.recorder import recorder
from nbsafe.history.scopes import Function
from nbsafe.history.statements import last_name
from nbsafe.reductions import Refusal
from nbsafe.state import switches
from nbsafe.transport import packing

NAME = "uncarried-state"
_ITEMS_LOOKED_AT = 3000
_IGNORE_ORDER = frozenset(
    {"sorted", "sort", "set", "frozenset", "len", "sum", "min", "max", "any", "all", "isin", "print"}
    | {"choice", "choices", "sample", "permutation", "shuffle"}
)


def check(subject: Subject) -> Iterator[Finding]:
    if not subject.is_forked:
        yield from _settings_kept_in_c(subject)
        yield from _sets_in_another_order(subject)
        yield from _keyed_by_address(subject)


def _settings_kept_in_c(subject: Subject) -> Iterator[Finding]:
    used = {name.partition(".")[0] for name in packing.modules_in(subject.reach)} if recorder.hidden_settings else ()
    for callee, (package, statement) in recorder.hidden_settings.items():
        name = callee.rpartition(".")[2]
        if package in used and name not in subject.reach.live_words and not switches.is_setter(name):
            yield Finding(
                NAME,
                "warning",
                f"{callee}(...)",
                "",
                "This call changed nothing in Python. Whatever it set is kept in C, and does not reach workers.",
                f"If workers need it, pass `worker_init_fn=lambda _: {ast.unparse(statement.node)}` to the DataLoader.",
                f"cell {statement.cell.number}, line {statement.first_line}",
            )


def _sets_in_another_order(subject: Subject) -> Iterator[Finding]:
    sets = {
        str(node.label).rpartition(".")[2]: node
        for node in subject.live_nodes()
        if node.step in ("attribute", "member", "global", "closure") and _is_a_set_of_several(node.obj)
    }
    for function in subject.reach.live_functions:
        is_named = not sets.keys().isdisjoint(introspect.code_names(function.__code__).words)
        if not is_named or (tree := syntax.tree_of(function)) is None:
            continue
        for use in _given_positions(tree):
            if (node := sets.pop(syntax.word_of(use), None)) and _has_another_order_there(node.obj):
                yield Finding(
                    NAME,
                    "warning",
                    node.path,
                    "set of strings" if type(next(iter(node.obj))) is str else "set",
                    "Its order differs from one process to the next, so workers go through it in another order.",
                    "Use sorted(...) of it, in the dataset and in the notebook alike.",
                    origins.place(function.__code__.co_filename, use.lineno),
                )


def _is_a_set_of_several(obj: Any) -> bool:
    return introspect.is_exactly(obj, set, frozenset) and len(obj) > 1


def _has_another_order_there(items: Any) -> bool:
    """Whether a copy of a set has another order.

    Numbers hash alike everywhere, but their order also depends on how the set was filled.
    """
    order = list(items)
    return type(order[0]) is str or (all(map(introspect.is_scalar, order)) and list(set(order)) != order)


def _given_positions(function: Function) -> Iterator[ast.expr]:
    """Yield each expression that is gone through in a way that makes its order part of the result."""
    nodes = list(ast.walk(function))
    calls = [node for node in nodes if isinstance(node, ast.Call) and last_name(node) in _IGNORE_ORDER]
    excused = {part for node in (*calls, *(n for n in nodes if isinstance(n, ast.Raise))) for part in ast.walk(node)}
    reordered = {part.id for part in excused if isinstance(part, ast.Name)}
    assigned = {
        syntax.word_of(node.targets[0]): node.value
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    }
    excused.update(value for name, value in assigned.items() if name in reordered)
    for node in (node for node in nodes if node not in excused):
        for source in _gone_through(node):
            match assigned.get(source.id, source) if isinstance(source, ast.Name) else source:
                case value if value in excused:
                    continue
                case ast.Call(ast.Name("list" | "tuple" | "iter"), [inner]) | ast.List([ast.Starred(inner)]):
                    yield inner
                case value if not isinstance(node, ast.Subscript):  # which a set itself would refuse
                    yield value


def _gone_through(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(ast.Name("enumerate" | "zip" | "next") | ast.Attribute(attr="join"), arguments):
            return arguments
        case ast.Subscript(value) | ast.Call(ast.Attribute(value, "index")):
            return [value]
        case ast.ListComp(generators=[ast.comprehension(iter=source, ifs=[])]):
            return [source]
        case ast.For() if any(isinstance(s, ast.Expr) and last_name(s.value) == "append" for s in node.body):
            return [node.iter]
    return []


def _keyed_by_address(subject: Subject) -> Iterator[Finding]:
    if not any("id" in introspect.code_names(each.__code__).global_reads for each in subject.reach.live_functions):
        return
    nodes = list(subject.live_nodes())
    addresses = {id(node.obj) for node in nodes}
    addresses.update(id(item) for node in nodes for _, _, item in edges.contents(node.obj, _ITEMS_LOOKED_AT)[0])
    for node in nodes:
        # The first item of a set, or the first value and key of a dict.
        first = edges.contents(node.obj, 1)[0] if introspect.is_a(node.obj, (dict, set, frozenset)) else ()
        if any(type(item) is int and item in addresses for _, _, item in first):
            yield Finding(
                NAME,
                "warning",
                node.path,
                f"{introspect.short_name(node.obj)} of addresses",
                "It holds id(...) of the notebook's objects. A worker's copies have other ids, so they are not found.",
                "Key it by the sample's index or name, or keep the value on the object itself.",
                place_of(node),
            )


def after_packing(uncarried: dict[str, Refusal]) -> Iterator[Finding]:
    for label, refusal in uncarried.items():
        outcome, fix = refusal.reason, refusal.fix
        if refusal.rule != NAME:  # Its own fix is for a part of a dataset.
            outcome += " Workers keep the value that a fresh import gives."
            fix = "If workers need it, set it in a worker_init_fn."
        yield Finding(NAME, "warning", label, refusal.what, outcome, fix)


def string_hash(place: str) -> Finding:
    return Finding(
        NAME,
        "warning",
        "hash()",
        "of a string",
        "Python hashes strings differently in each process, so workers get other numbers than the notebook does.",
        "Use zlib.crc32(text.encode()), which is the same everywhere.",
        place,
    )
