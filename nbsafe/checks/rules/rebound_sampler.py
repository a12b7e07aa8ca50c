"""A name that was given a new list while a loader's sampler still holds the old one.

`candidates = [3, 4]` makes a new list, and the sampler never hears of it. The rule is silent if the new list
goes to another loader, or if the old one is kept under another name.

Bad:

```python
candidates = [1, 2]
loader = DataLoader(range(10), sampler=SubsetRandomSampler(candidates), num_workers=2)
candidates = [3, 4]
list(loader)
```

Good:

```python
candidates = [1, 2]
loader = DataLoader(range(10), sampler=SubsetRandomSampler(candidates), num_workers=2)
candidates[:] = [3, 4]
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
from nbsafe.transport.reach import stamp

NAME = "rebound-sampler"


def check(subject: Subject) -> Iterator[Finding]:
    if subject.loader is None:
        return
    lists = given_names.lists_of(subject.loader)
    for name, path in given_names.of(subject.loader).items():
        old, new = lists.get(path), notebook.namespace.get(name)
        if old is None or old is new or not given_names.is_list(new) or origins.name_of(old, ""):
            continue
        if stamp(old) != stamp(new):
            is_the_sampler = path.count(".") == 1
            command = (
                subject.update_command(f"{path[1:]}={name}")
                if is_the_sampler
                else f"`{subject.loader_in_code}{path} = {name}`"
            )
            in_place = f" Next time, change the list in place: {name}[:] = ..." if type(old) is list else ""
            yield Finding(
                NAME,
                "warning",
                path,
                f"the earlier {name}",
                f"{name} now names a new {introspect.short_name(new)}, but the sampler still draws from the old one.",
                f"Make the sampler and the loader again, or run {command}.{in_place}",
                origins.place_of_assignment(name),
            )
    given_names.watch(subject.loader)
