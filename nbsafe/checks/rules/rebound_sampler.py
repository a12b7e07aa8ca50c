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

import sys
import weakref
from collections.abc import Iterator
from typing import Any

from nbsafe import introspect, origins
from nbsafe.checks.subject import Subject
from nbsafe.findings import Finding
from nbsafe.introspect import instance_dict, is_a
from nbsafe.origins import notebook
from nbsafe.transport import fingerprint

NAME = "rebound-sampler"
# By a loader's id: the names that its sampler's lists have had, with their paths from the loader.
_names: dict[int, dict[str, str]] = {}


def watch(loader: object) -> None:
    """Note the names that the sampler's lists have now."""
    held = {id(value): path for path, value in _lists_of(loader).items()}
    if not held:
        return
    names = {name: held[id(value)] for name, value in list(notebook.namespace.items()) if id(value) in held}
    names = {name: path for name, path in names.items() if not name.startswith("_")}
    if id(loader) not in _names:
        weakref.finalize(loader, _names.pop, id(loader), None).atexit = False
    for key, others in list(_names.items()):
        for name in names.keys() & others.keys() if key != id(loader) else ():
            del others[name]
    _names[id(loader)] = _names.get(id(loader), {}) | names


def forget(loader: object) -> None:
    _names.get(id(loader), {}).clear()


def check(subject: Subject) -> Iterator[Finding]:
    if subject.loader is None:
        return
    lists = _lists_of(subject.loader)
    for name, path in list(_names.get(id(subject.loader), {}).items()):
        old, new = lists.get(path), notebook.namespace.get(name)
        if old is None or old is new or not _is_list(new) or origins.name_of(old, ""):
            continue
        if fingerprint.stamp(old) != fingerprint.stamp(new):
            loader = subject.name if subject.name.isidentifier() else "loader"
            in_place = f"Change the list in place, as in {name}[:] = ..., or call" if type(old) is list else "Call"
            yield Finding(
                NAME,
                "warning",
                path,
                f"the earlier {name}",
                f"{name} now names a new {introspect.short_name(new)}, but the sampler still draws from the old one.",
                f"{in_place} nbsafe.update({loader}, {path.split('.')[1]}=...) with a new sampler.",
                origins.place_of_assignment(name),
            )
    watch(subject.loader)


def _is_list(value: object) -> bool:
    arrays = [
        getattr(sys.modules.get(module), name, list) for module, name in (("numpy", "ndarray"), ("torch", "Tensor"))
    ]
    return is_a(value, (list, tuple, range, *arrays))


def _lists_of(loader: object) -> dict[str, Any]:
    options = instance_dict(loader)
    found, seen = {}, {id(options.get("dataset"))}
    waiting = [(f".{name}", options.get(name)) for name in ("sampler", "batch_sampler")]
    for path, value in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if _is_list(value):
            found[path] = value
        elif path.count(".") < 3 and not introspect.is_definition(value) and len(instance_dict(value)) < 50:
            waiting += [(f"{path}.{name}", inner) for name, inner in instance_dict(value).items()]
    return found
