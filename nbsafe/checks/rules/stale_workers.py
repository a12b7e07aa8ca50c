"""A dataset or global that changed while persistent workers hold the old one.

With `persistent_workers=True` the workers keep the copy that they got in the first epoch. The rule looks once an
epoch's first batch has come, so that it delays nothing. It cannot see a change inside an object that is written
in C, such as a tokenizer, and it looks at a sample of a container beyond 20,000 items or an array beyond 64 MB.

Bad:

```python
dataset = [0, 0]
loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
list(loader)
dataset[0] = 1
list(loader)
```

Good:

```python
import nbsafe

dataset = [0, 0]
loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
list(loader)
dataset[0] = 1
nbsafe.update(loader)
list(loader)
```
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbsafe.checks.subject import Subject
from nbsafe.findings import Finding
from nbsafe.graph import fingerprint
from nbsafe.introspect import code_names, instance_dict

NAME = "stale-workers"
_SNAPSHOT = "_nbsafe_fingerprints"
_MOST_NAMED = 3
_CACHE = re.compile(r"(?<![a-z])(cache|memo)(?![a-z_])", re.IGNORECASE)


def remember(iterator: object, subject: Subject) -> None:
    """Note what the iterator's workers are about to get."""
    vars(iterator)[_SNAPSHOT] = fingerprint.by_path(subject.reach)


def check(subject: Subject) -> Iterator[Finding]:
    then = instance_dict(instance_dict(subject.loader).get("_iterator")).get(_SNAPSHOT)
    if then is None:
        return
    now = fingerprint.by_path(subject.reach)
    changed = [path for path, mark in now.items() if then.get(path, mark) != mark]
    changed += [path for path in now.keys() - then.keys() if path.rpartition(".")[2] in subject.reach.live_words]
    # What the workers' own code assigns is a cache or a handle, which a look at `dataset[0]` has filled.
    names = [code_names(function.__code__) for function in subject.reach.live_functions]
    assigned = {name for each in names for name in each.attribute_writes | each.global_writes}
    changed = [path for path in changed if not assigned & set(re.findall(r"\w+", path)) and not _CACHE.search(path)]
    changed = list(dict.fromkeys(path.partition("._mgr")[0] for path in changed))  # the insides of a pandas frame
    outermost = [
        p for p in sorted(changed, key=len) if not any(p != o and p.startswith((f"{o}.", f"{o}[")) for o in changed)
    ]
    for path in outermost[:_MOST_NAMED]:
        yield Finding(
            NAME,
            "warning",
            path,
            "",
            "It has changed, but the persistent workers still have it as it was when they started.",
            f"Call {subject.update_command()} after such a change, or set persistent_workers=False.",
        )
