"""A class or function from a cell that stock workers cannot import.

This is the cause of `Can't get attribute 'MyDataset' on <module '__main__'>`. nbsafe sends such code by
value, so the rule speaks only under `%config NbSafe.repair = False` and in `nbsafe check`. It also reports
a marked definition whose sidecar no longer says what the notebook says.

Bad:

```python
%config NbSafe.repair = False

def total(rows):
    return sum(rows)

loader = DataLoader(range(4), num_workers=2, collate_fn=total)
```

Good:

```python
%%worker_safe
%config NbSafe.repair = False

def total(rows):
    return sum(rows)

loader = DataLoader(range(4), num_workers=2, collate_fn=total)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.base import introspect, origins
from nbsafe.base.findings import Finding
from nbsafe.base.settings import settings
from nbsafe.checks.subject import ELSEWHERE, Subject
from nbsafe.sidecar import registry

NAME = "notebook-definition"
OUTCOME = f'Workers {ELSEWHERE} cannot import it, and stop with "Can\'t get attribute".'
FIX = "Put %%worker_safe on the first line of its cell."


def check(subject: Subject) -> Iterator[Finding]:
    if settings.repair:
        return
    for node in subject.crossing_nodes():
        is_pickled = node.parent is None or not any(
            introspect.is_definition(link.obj) for link in node.parent.lineage()
        )
        if not is_pickled or not origins.is_notebook_code(node.obj):
            continue
        name, place = introspect.short_name(node.obj), origins.place_of(node.obj)
        if located := registry.locate(node.obj):
            if (difference := located[0].difference()) and not subject.is_forked:
                outcome = f"Workers import its sidecar, which differs from the notebook: {difference}."
                yield Finding(
                    NAME, "warning", node.path, name, outcome, "Run its cell again, or set NbSafe.repair = True.", place
                )
        elif name != "<lambda>":
            yield Finding(NAME, "warning", node.path, name, OUTCOME, FIX, place)
