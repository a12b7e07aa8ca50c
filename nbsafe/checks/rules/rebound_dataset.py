"""A name that was given a new dataset while a loader still holds the old one.

Running the dataset's cell again makes a new object, and the loader never hears of it. The rule is silent if the
new dataset equals the old one, if it wraps it or has a loader of its own, and if the old one has another name.

Bad:

```python
dataset = TensorDataset(torch.zeros(2))
loader = DataLoader(dataset, num_workers=2)
dataset = TensorDataset(torch.ones(2))
list(loader)
```

Good:

```python
dataset = TensorDataset(torch.zeros(2))
dataset = TensorDataset(torch.ones(2))
loader = DataLoader(dataset, num_workers=2)
list(loader)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.base import introspect, origins
from nbsafe.base.findings import Finding
from nbsafe.base.origins import notebook
from nbsafe.checks import given_names
from nbsafe.checks.subject import Subject
from nbsafe.graph import edges
from nbsafe.transport.reach import stamp

NAME = "rebound-dataset"


def check(subject: Subject) -> Iterator[Finding]:
    old = subject.dataset
    for name in [name for name, path in given_names.of(subject.loader).items() if path == ".dataset"]:
        new = notebook.namespace.get(name)
        if new is old or introspect.qualified_name(new) != introspect.qualified_name(old) or origins.name_of(old, ""):
            continue
        if not edges.holds(new, lambda held: held is old) and stamp(old) != stamp(new):
            yield Finding(
                NAME,
                "warning",
                ".dataset",
                f"the earlier {name}",
                f"{name} now names a new {introspect.short_name(new)}, but {subject.name} still loads the old one.",
                f"Run the cell that made the loader again, or call {subject.update_command(f'dataset={name}')}.",
                origins.place_of_assignment(name),
            )
