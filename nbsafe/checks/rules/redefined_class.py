"""An instance of a class that a cell has defined again since, with other code.

An object keeps the class that it was made from, in the notebook and in workers alike, so your edit has no
effect on it. Running a cell again unchanged is not reported.

Bad:

```python
class Numbers(Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, i):
        return i

dataset = Numbers()

class Numbers(Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, i):
        return i + 10

list(DataLoader(dataset, num_workers=2))
```

Good:

```python
class Numbers(Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, i):
        return i + 10

dataset = Numbers()
list(DataLoader(dataset, num_workers=2))
```
"""

from __future__ import annotations

from collections.abc import Iterator

from nbsafe.base import introspect, origins
from nbsafe.base.findings import Finding
from nbsafe.base.introspect import class_dict, is_a
from nbsafe.base.origins import notebook
from nbsafe.checks.subject import Subject

NAME = "redefined-class"


def check(subject: Subject) -> Iterator[Finding]:
    for node in subject.live_nodes():
        if node.step != "class" or not origins.is_notebook_code(old := node.obj) or not is_a(old, type):
            continue
        instance = next(link for link in node.lineage() if link.step != "class")
        name = introspect.qualified_name(old)
        new = notebook.namespace.get(name)
        if introspect.is_definition(instance.obj) or not (is_a(new, type) and origins.is_notebook_code(new)):
            continue
        # `class A(A)` builds on the old class on purpose.
        if not any(base is old for base in introspect.mro(new)) and _content(old) != _content(new):  # type: ignore[arg-type]
            now = origins.place_of(new)
            yield Finding(
                NAME,
                "warning",
                instance.path,
                f"made from an earlier {name}",
                f"{name} has been edited since{f' ({now})' if now else ''}, but this object still runs the old code.",
                "Make the object again, and then the loader, by running the cells that made them.",
                origins.place_of(old),
            )


def _content(cls: type) -> dict[str, object]:
    """Return a class's code and plain values, in a form that can be compared."""
    return {
        name: [
            (introspect.code_signature(f.__code__), [d for d in f.__defaults__ or () if introspect.is_scalar(d)])
            for f in functions
        ]
        for name, member in class_dict(cls).items()
        if (functions := introspect.functions_in(member)) and not name.startswith("__annotate")
    } | {
        name: repr(value)
        for name, value in class_dict(cls).items()
        if introspect.is_scalar(value) and not name.startswith("__")
    }
