"""Something that a forked worker would inherit, and that nbsafe cannot give to a spawned one.

That is a value in a library that has changed since its import, cannot be sent, and is read by code that workers
run. It is a call, or a `with` block around the loop, that set something inside a library's C code, or a function
that you added to a sqlite3 connection. Or it is `hash()` of a string, which Python makes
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
import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator

from nbsafe import handles
from nbsafe.base import introspect, origins
from nbsafe.base.findings import Finding
from nbsafe.base.introspect import package_of
from nbsafe.base.reductions import Refusal
from nbsafe.checks import set_order
from nbsafe.checks.refusals import warning_at
from nbsafe.checks.subject import Subject
from nbsafe.graph import edges
from nbsafe.state import hidden_settings, own_modules
from nbsafe.syntax.statements import is_main_guard
from nbsafe.transport import packing

NAME = "uncarried-state"
_ITEMS_LOOKED_AT = 3000


def check(subject: Subject) -> Iterator[Finding]:
    if not subject.is_forked:
        yield from _settings_kept_in_c(subject)
        yield from _sets_in_another_order(subject)
        yield from _keyed_by_address(subject)
        yield from _blocks_around_the_loop(subject)
        yield from _lost_in_reopening(subject)


def _settings_kept_in_c(subject: Subject) -> Iterator[Finding]:
    calls = hidden_settings.in_cells()
    used = {package_of(name) for name in packing.modules_in(subject.reach)} if calls else ()
    for callee, ((call, package), place) in calls.items():
        if package in used and callee.rpartition(".")[2] not in subject.reach.live_words:
            yield Finding(
                NAME,
                "warning",
                f"{callee}(...)",
                "",
                "Whatever this call set is kept in compiled code, so workers do not have it.",
                f"If workers need it, pass `worker_init_fn=lambda _: {ast.unparse(call)}` to the DataLoader.",
                place,
            )


def _blocks_around_the_loop(subject: Subject) -> Iterator[Finding]:
    for (call, package), place in hidden_settings.open_blocks():
        if package in {package_of(name) for name in packing.modules_in(subject.reach)}:
            outcome = (
                f"The loop stands in this block, but workers do not. What it sets inside {package} is not set there."
            )
            fix = f"If the dataset needs it, write `with {ast.unparse(call)}:` inside __getitem__."
            yield Finding(NAME, "warning", f"with {ast.unparse(call.func)}(...)", "", outcome, fix, place)


def in_modules(copied: Iterable[str]) -> Iterator[Finding]:
    """Yield a finding for each call into compiled code that a copied module's top level makes, and workers do not."""
    for name in copied:
        if known := origins.module_text(name):
            yield from _bare_calls_in(name, known)


@functools.lru_cache(maxsize=4096)
def _bare_calls_in(name: str, known: origins.ModuleText) -> list[Finding]:
    outcome = (
        f"Workers get a copy of {name} and do not run this line, so whatever it set in compiled code is not set there."
    )
    fix = f"If workers need it, and it is safe for them to run that file again: {own_modules.how_to_import(name)}"
    body = [node for node in known.tree.body if not is_main_guard(getattr(node, "test", node))]
    return [
        Finding(
            NAME,
            "warning",
            f"{ast.unparse(call.func)}(...)",
            "",
            outcome,
            fix,
            origins.place_in_any_file(known.path, call.lineno),
        )
        for call, _ in hidden_settings.bare_calls(body, vars(sys.modules[name]))
    ]


def _lost_in_reopening(subject: Subject) -> Iterator[Finding]:
    for node in subject.live_nodes():
        if node.is_opaque and (reopener := handles.reopener_for(type(node.obj))):
            with contextlib.suppress(Refusal):
                if (reopening := reopener(node.obj)) and reopening.loss:
                    fix = "Write a function that makes it and sets it up, and assign nbsafe.per_worker(that_function)."
                    yield warning_at(node, NAME, reopening.what, (reopening.loss), (fix))


def _sets_in_another_order(subject: Subject) -> Iterator[Finding]:
    for path, what, place in set_order.uses_in(subject.reach):
        outcome = "Its order differs from one process to the next, so workers go through it in another order."
        fix = "Use sorted(...) of it, in the dataset and in the notebook alike."
        yield Finding(NAME, "warning", path, what, outcome, fix, place)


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
            yield warning_at(
                node,
                NAME,
                f"{introspect.short_name(node.obj)} of addresses",
                (
                    "It holds id(...) of the notebook's objects. A worker's copies have other ids, so they are not "
                    "found."
                ),
                ("Key it by the sample's index or name, or keep the value on the object itself."),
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
