"""Something that a forked worker would inherit, and that nbsafe cannot give to a spawned one.

That is a value that a cell put into a module and that cannot cross, a setting that a library keeps in C, or
`hash()` of a string, which Python makes differ from one process to the next. The order of a set of strings
follows from their hashes, so a set that workers turn into a list is reported too.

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
from collections.abc import Iterable, Iterator

from nbsafe import introspect, origins
from nbsafe.checks import syntax
from nbsafe.checks.subject import Subject
from nbsafe.findings import Finding
from nbsafe.sidecar.statements import last_name
from nbsafe.transport.basics import Refusal
from nbsafe.transport.state import libraries

NAME = "uncarried-state"
_KEEP_ORDER = frozenset({"list", "tuple", "enumerate", "zip"})
_IGNORE_ORDER = frozenset(
    {"sorted", "set", "frozenset", "len", "sum", "min", "max", "any", "all", "isin", "print"}
    | {"choice", "choices", "sample", "permutation", "startswith", "endswith"}
)


def check(subject: Subject) -> Iterator[Finding]:
    sets = {
        str(node.label).rpartition(".")[2]: node
        for node in subject.live_nodes()
        if node.step in ("attribute", "member", "global", "closure") and _has_several_strings(node.obj)
    }
    for function in subject.reach.live_functions if sets and not subject.is_forked else ():
        is_named = not sets.keys().isdisjoint(introspect.code_names(function.__code__).words)
        tree = syntax.tree_of(function) if is_named else None
        for use in _put_in_order(tree) if tree else ():
            if node := sets.pop(last_name(use), None):
                yield Finding(
                    NAME,
                    "warning",
                    node.path,
                    "set of strings",
                    "Its order differs from one process to the next, so workers go through it in another order.",
                    "Use sorted(...) of it, in the dataset and in the notebook alike.",
                    origins.place(function.__code__.co_filename, use.lineno),
                )


def _has_several_strings(obj: object) -> bool:
    is_set = introspect.is_exactly(obj, set, frozenset)
    return is_set and len(obj) > 1 and type(next(iter(obj))) is str  # type: ignore[arg-type,call-overload]


def _put_in_order(node: ast.AST) -> Iterator[ast.expr]:
    """The names and attributes whose items are given positions here."""
    if isinstance(node, ast.Call) and last_name(node) in _IGNORE_ORDER:
        return
    sources = []
    if isinstance(node, ast.Call) and last_name(node) in _KEEP_ORDER:
        sources = node.args
    elif isinstance(node, ast.ListComp) and not node.generators[0].ifs:
        sources = [node.generators[0].iter]
    yield from (source for source in sources if isinstance(source, (ast.Name, ast.Attribute)))
    for child in ast.iter_child_nodes(node):
        yield from _put_in_order(child)


def after_packing(uncarried: Iterable[tuple[str, Refusal]], modules_used: set[str]) -> Iterator[Finding]:
    for label, refusal in uncarried:
        outcome = f"{refusal.reason} Workers keep the value that a fresh import gives."
        yield Finding(NAME, "warning", label, refusal.what, outcome, "If workers need it, set it in a worker_init_fn.")
    packages = {name.partition(".")[0] for name in modules_used}
    for place in libraries.native_setters():
        if place.module.partition(".")[0] in packages:
            outcome = "What this call set is kept outside Python, and does not reach workers."
            yield Finding(NAME, "warning", f"{place}(...)", "", outcome, "Make the same call in a worker_init_fn.")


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
