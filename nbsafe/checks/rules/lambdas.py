"""A lambda in the dataset, `collate_fn` or `worker_init_fn`.

Pickle sends a function as its name, and a lambda has none, so spawned workers cannot be given one. nbsafe
sends its code. The finding tells you that the notebook now depends on that.

Bad:

```python
loader = DataLoader(range(4), num_workers=2, collate_fn=lambda rows: sum(rows))
list(loader)
```

Good:

```python
%%worker_safe
def total(rows):
    return sum(rows)

loader = DataLoader(range(4), num_workers=2, collate_fn=total)
list(loader)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.base import origins
from nbsafe.base.findings import Finding
from nbsafe.base.introspect import is_function
from nbsafe.checks.subject import Subject
from nbsafe.sidecar import registry

NAME = "lambda"
FIX = "To run without nbsafe, write it as a def in a .py file, and import it. `%%worker_safe name` writes such a file."


def check(subject: Subject) -> Iterator[Finding]:
    for node in subject.crossing_nodes():
        function = node.obj
        if not is_function(function) or function.__name__ != "<lambda>":
            continue
        # One that code names, or that a class body holds, crosses as a part of that code.
        if any(link.step in ("global", "member") for link in node.lineage()) or registry.locate(function):
            continue
        if origins.is_users_code(function):
            yield subject.repair(NAME, node, "", "Each worker gets a copy of it.", FIX)
        else:
            made_by = f"made by {function.__globals__.get('__name__')}"
            yield subject.repair(
                NAME, node, made_by, "Each worker gets a copy of it.", "None is needed while nbsafe is loaded."
            )
