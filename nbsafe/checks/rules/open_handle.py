"""A file, database or lock that is open when workers start.

An open handle belongs to one process. Spawned workers cannot be given it, and forked ones share its position
and read each other's records. nbsafe [opens it again](handles.md) in each worker.

Bad:

```python
open("rows.txt", "w").close()

class Rows(Dataset):
    def __init__(self):
        self.file = open("rows.txt")
    def __len__(self):
        return 2
    def __getitem__(self, i):
        self.file.seek(0)
        return self.file.read()

list(DataLoader(Rows(), num_workers=2))
```

Good:

```python
open("rows.txt", "w").close()

class Rows(Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, i):
        with open("rows.txt") as file:
            return file.read()

list(DataLoader(Rows(), num_workers=2))
```
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe import handles
from nbsafe.base import introspect, origins
from nbsafe.base.findings import Finding
from nbsafe.base.reductions import Refusal
from nbsafe.checks.subject import Subject
from nbsafe.graph.walk import Node

NAME = "open-handle"
FIX = "To run without nbsafe, keep only the path, and open it inside __getitem__."
LOCK_FIX = "To run without nbsafe, remove it: a thread lock does not reach across processes."


def check(subject: Subject) -> Iterator[Finding]:
    for node in subject.crossing_nodes():
        reopener = handles.reopener_for(type(node.obj))
        try:
            reopening = reopener and reopener(node.obj)
        except Refusal:
            continue
        if reopening and reopening.what:
            is_lock = reopening.what == "thread lock"
            if not (is_lock and _is_inside_a_library(node)):
                yield subject.repair(NAME, node, reopening.what, reopening.outcome, LOCK_FIX if is_lock else FIX)


def _is_inside_a_library(node: Node) -> bool:
    owner = type(node.parent.obj) if node.parent and node.step == "attribute" else None
    return owner is not None and not origins.is_users_code(owner) and introspect.package_name(owner) != "types"
