"""A list, set or dict that `__getitem__` only adds to, for the notebook to read.

Each worker adds to its own copy, and the notebook's stays as it was. An empty list of bad files then looks like
clean data. It is said when a worker adds something, and by `nbsafe.check` beforehand.

The rule also names two things that give other samples for that reason: a vocabulary that numbers each new word as
workers meet it, and a stream whose `__iter__` counts the epochs.

Bad:

```python
skipped = []


def present(rows):
    skipped.extend(row for row in rows if row < 0)
    return [row for row in rows if row >= 0]


list(DataLoader([1, -1], num_workers=2, collate_fn=present))
```

Good:

```python
import multiprocessing

skipped = multiprocessing.Manager().list()


def present(rows):
    skipped.extend([row for row in rows if row < 0])
    return [row for row in rows if row >= 0]


list(DataLoader([1, -1], num_workers=2, collate_fn=present))
```
"""

from __future__ import annotations

import ast
import collections
import types
from collections.abc import Iterator
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.findings import Finding
from nbsafe.base.introspect import code_names, is_a, is_function
from nbsafe.checks import fixes, syntax
from nbsafe.checks.refusals import warning_at
from nbsafe.checks.subject import Subject
from nbsafe.graph.walk import Node

NAME = "lost-writes"
_FILL_IT = "Fill it before the loop, by going through the data once in a cell."


def check(subject: Subject) -> Iterator[Finding]:
    if subject.is_asked_for:  # A vocabulary may be full already, which only a run shows.
        yield from (finding for _, finding in to_watch(subject) if finding.fix != _FILL_IT)
    if subject.is_stream and not introspect.instance_dict(subject.loader).get("persistent_workers"):
        yield from _epoch_counters(subject)


def _epoch_counters(subject: Subject) -> Iterator[Finding]:
    """Yield a finding for each attribute that `__iter__` raises once, reads, and never sets back."""
    for method in subject.reach.live_functions:
        if method.__name__ != "__iter__" or not isinstance(tree := syntax.tree_of(method), ast.FunctionDef):
            continue
        attributes = [part for part in ast.walk(tree) if isinstance(part, ast.Attribute)]
        for line in tree.body:
            match line:
                case ast.AugAssign(ast.Attribute(ast.Name("self"), name) as counter, ast.Add(), ast.Constant()):
                    if {type(part.ctx) for part in attributes if part.attr == name and part is not counter} == {
                        ast.Load
                    }:
                        outcome = "Workers count in their own copies, so every epoch begins with the same number."
                        fix = f"Take that line out, and set the dataset's .{name} in the loop, before each epoch."
                        place = origins.place_in_any_file(method.__code__.co_filename, line.lineno)
                        yield Finding(NAME, "warning", f"self.{name}", "", outcome, fix, place)


def to_watch(subject: Subject) -> list[tuple[Any, Finding]]:
    """Return the user's containers that workers' code adds to and never reads."""
    named = [node for node in subject.live_nodes() if is_a(node.obj, (list, set, dict)) and _is_the_users(node)]
    functions = subject.reach.live_functions
    collectors = [(node.obj, _finding(node)) for node in named if _is_only_added_to(str(node.label), functions)]
    outcome = "Each worker numbers new entries in its own copy, so one word gets several numbers, and words share one."
    vocabularies = (node for node in named if is_a(node.obj, dict) and _numbers_its_entries(node, functions))
    return collectors + [(node.obj, warning_at(node, NAME, "", outcome, _FILL_IT)) for node in vocabularies]


def _numbers_its_entries(node: Node, functions: list[types.FunctionType]) -> bool:
    """Whether a new entry of a dict gets the dict's length, as in `vocab[word] = len(vocab)`."""
    factory = node.obj.default_factory if is_a(node.obj, collections.defaultdict) else None
    if is_function(factory) and {"len", node.label} <= code_names(factory.__code__).words:
        return True
    if getattr(factory, "__self__", None) is node.obj:
        return True
    named = (each for each in functions if {"len", node.label} <= code_names(each.__code__).words)
    for part in (part for tree in filter(None, map(syntax.tree_of, named)) for part in ast.walk(tree)):
        match part:
            case ast.Assign([ast.Subscript(table)], value) | ast.Call(ast.Attribute(table, "setdefault"), [_, value]):
                if syntax.word_of(table) == node.label and f"len({ast.unparse(table)})" in ast.unparse(value):
                    return True
    return False


def _is_the_users(node: Node) -> bool:
    if node.step == "attribute" and node.parent:
        return origins.is_users_code(type(node.parent.obj))
    return node.step in ("global", "member")


def _is_only_added_to(name: str, functions: list[types.FunctionType]) -> bool:
    uses: set[ast.AST] = set()
    additions: set[ast.AST] = set()
    looks: set[ast.AST] = set()
    for function in functions:
        if name not in code_names(function.__code__).words or function.__name__ == "__init__":
            continue
        if (tree := syntax.tree_of(function)) is None:
            return False
        for part in ast.walk(tree):
            if isinstance(part, (ast.Name, ast.Attribute)) and syntax.word_of(part) == name:
                uses.add(part)
            match part:
                case (
                    ast.Expr(ast.Call(ast.Attribute(target, "append" | "add" | "extend" | "update")))
                    | ast.Subscript(target, ctx=ast.Store())
                    | ast.AugAssign(target)
                ):
                    additions.add(target.value if isinstance(target, ast.Subscript) else target)
                # Neither of these lets what it holds decide a sample.
                case ast.If(ast.Compare(_, [ast.NotIn()], [target]), body, []):
                    if all(isinstance(statement, ast.Expr) for statement in body):
                        looks.add(target)
                case ast.Call(ast.Name("print")):
                    looks.update(ast.walk(part))
    return bool(uses & additions) and uses <= additions | looks


def _finding(node: Node) -> Finding:
    # A manager's dict has no defaults, so it cannot stand in for a `Counter` or a `defaultdict`.
    kind = "dict" if is_a(node.obj, dict) and not hasattr(node.obj, "__missing__") else "list"
    it = f"self.{node.label}" if node.step == "attribute" else node.label
    line = f"{fixes.imports_for('multiprocessing')}{it} = multiprocessing.Manager().{kind}()"
    fix = f"Share it, by making it with `{line}`" + (
        "." if kind == "dict" or is_a(node.obj, list) else ", and append each entry."
    )
    outcome = "Workers add to their own copies of it, so the notebook's stays as it was."
    return warning_at(node, NAME, "", (outcome), (fix))
