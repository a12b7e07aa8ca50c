"""A library's object that reaches workers without an error, but not whole.

Some classes leave out of their pickle what they keep in C, as an rtree index in memory does, which arrives
empty. A worker compares such an object's length with the notebook's. A loss that leaves the length as it was
is not seen; `nbsafe.compare` shows it. Attributes that you added to a library's object, and the properties of RDKit
molecules, are carried. A property that reads what the pickle leaves out is reported too, such as a
`LightningModule`'s `current_epoch` in a `collate_fn`.

Bad (needs rtree):

```python
import rtree

def build():
    index = rtree.index.Index()
    index.insert(0, (0, 0, 1, 1))
    return index

index = build()

def overlapping(rows):
    return index.count((0, 0, 2, 2))

list(DataLoader(range(2), num_workers=2, collate_fn=overlapping))
```

Good (needs rtree):

```python
import nbsafe, rtree

def build():
    index = rtree.index.Index()
    index.insert(0, (0, 0, 1, 1))
    return index

index = nbsafe.per_worker(build)

def overlapping(rows):
    return index.count((0, 0, 2, 2))

list(DataLoader(range(2), num_workers=2, collate_fn=overlapping))
```
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.base import origins
from nbsafe.base.findings import Finding
from nbsafe.checks.refusals import place_of
from nbsafe.checks.subject import Subject
from nbsafe.graph.walk import Node
from nbsafe.transport import losses, obstacles

NAME = "lossy-pickle"


def check(subject: Subject) -> Iterator[Finding]:
    if subject.is_forked:
        return
    for node in subject.live_nodes():
        for name, attribute in losses.properties_left_without(node.obj, subject.reach.live_words):
            if not all(_can_be_taken(link, subject) for link in node.lineage()):
                continue
            yield Finding(
                NAME,
                "warning",
                f"{node.path}.{name}",
                "",
                f"Its library leaves {attribute} out of the pickle, so {name} has another value in a worker.",
                f"Copy {name} to a plain attribute before each epoch, and read that in the code that workers run.",
                place_of(node),
            )


def _can_be_taken(link: Node, subject: Subject) -> bool:
    """Whether the user's code may take this step. It would have to spell a library's private attribute."""
    is_a_librarys = link.step == "attribute" and link.parent and not origins.is_users_code(type(link.parent.obj))
    return not is_a_librarys or link.label in subject.reach.live_words or not str(link.label).startswith("_")


def findings_for(measured: list[object], subject: Subject) -> list[Finding]:
    """Prepare a finding for each object, which a worker sends if that object's length differs there."""
    nodes = {id(node.obj): node for node in subject.reach.nodes} if measured else {}
    fix = "Write a function that makes and fills it, and assign nbsafe.per_worker(that_function) in its place."
    outcome = "Its pickle loses something: its length is {:,} in the notebook, and {:,} in a worker."
    return [
        Finding(
            NAME,
            "warning",
            node.path if node else f"inside {subject.name}",
            obstacles.kind_of(obj),
            outcome,
            fix,
            place_of(node) if node else "",
        )
        for obj in measured
        for node in [nodes.get(id(obj))]
    ]
