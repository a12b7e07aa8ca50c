"""Something that a forked worker would inherit, and that nbsafe cannot give to a spawned one.

That is a value that a cell put into a module and that cannot cross, a setting that a library keeps in C, or
`hash()` of a string, which Python makes differ from one process to the next.

Bad:

```python
def bucket(words):
    return hash(words[0]) % 8

list(DataLoader(["cat", "dog"], num_workers=2, collate_fn=bucket))
```

Good:

```python
import zlib

def bucket(words):
    return zlib.crc32(words[0].encode()) % 8

list(DataLoader(["cat", "dog"], num_workers=2, collate_fn=bucket))
```
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from nbsafe.findings import Finding
from nbsafe.transport.basics import Refusal
from nbsafe.transport.state import libraries

NAME = "uncarried-state"


def after_packing(uncarried: Iterable[tuple[str, Refusal]], modules_used: set[str]) -> Iterator[Finding]:
    for label, refusal in uncarried:
        outcome = f"{refusal.reason} Workers keep the value that a fresh import gives."
        yield Finding(NAME, "warning", label, refusal.what, outcome, "If workers need it, set it in a worker_init_fn.")
    packages = {name.partition(".")[0] for name in modules_used}
    for place in libraries.native_setters():
        if place.module.partition(".")[0] in packages:
            outcome = "What this call set is kept outside Python, and does not reach workers."
            yield Finding(NAME, "warning", f"{place}(...)", "", outcome, "Make the same call in a worker_init_fn.")


def string_hash(place: str) -> Finding:
    return Finding(
        NAME,
        "warning",
        "hash()",
        "of a string",
        "Python hashes strings differently in each process, so workers get other numbers than the notebook does.",
        "Use zlib.crc32(text.encode()), which is the same everywhere.",
        place,
    )
