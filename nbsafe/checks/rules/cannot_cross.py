"""An object that no other process can be given: a generator, a thread, a pool, or one that pickle refuses.

No worker starts, and one error lists every such object. Under fork, where workers inherit it, only
`nbsafe.check` mentions it. [`nbsafe.per_worker`](handles.md#any-other-object) is the cure for most. A global that
only unused methods name, such as a `plot()` beside `__getitem__`, is no obstacle.

Bad:

```python
class Squares(Dataset):
    def __init__(self):
        self.values = (i * i for i in range(2))
    def __len__(self):
        return 2
    def __getitem__(self, i):
        return next(self.values)

list(DataLoader(Squares(), num_workers=2))
```

Good:

```python
class Squares(Dataset):
    def __init__(self):
        self.values = [i * i for i in range(2)]
    def __len__(self):
        return 2
    def __getitem__(self, i):
        return self.values[i]

list(DataLoader(Squares(), num_workers=2))
```
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.base.findings import Finding
from nbsafe.checks.subject import Subject
from nbsafe.graph import kinds

NAME = "cannot-cross"


def check(subject: Subject) -> Iterator[Finding]:
    if subject.is_forked and not subject.is_asked_for:
        return
    for node, refusal in subject.obstacles:
        # Forked workers inherit multiprocessing's locks, and under spawn the same code makes ones that can cross.
        if refusal.rule == NAME and not (subject.is_forked and kinds.belongs_to_multiprocessing(type(node.obj))):
            yield subject.refusal(node, refusal)
