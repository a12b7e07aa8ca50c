"""A cache that `__getitem__` fills in workers, and that is thrown away with them after every epoch.

Each worker fills its own copy, and the notebook's stays empty, so no epoch gets faster. It is said after a loader's
second epoch. The rule is silent about handles that are opened on first use, about counters, and with
`persistent_workers=True`.

Bad:

```python
class Scans(Dataset):
    def __init__(self):
        self.loaded = {}
    def __len__(self):
        return 8
    def __getitem__(self, i):
        if i not in self.loaded:
            self.loaded[i] = np.full(1000, i)
        return self.loaded[i]

loader = DataLoader(Scans(), num_workers=2)
for epoch in range(2):
    list(loader)
```

Good:

```python
import nbsafe

class Scans(Dataset):
    def __len__(self):
        return 8
    @nbsafe.cache
    def load(self, i):
        return np.full(1000, i)
    def __getitem__(self, i):
        return self.load(i)

loader = DataLoader(Scans(), num_workers=2)
for epoch in range(2):
    list(loader)
```
"""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

from nbsafe import handles
from nbsafe.base import introspect, origins
from nbsafe.base.findings import Finding
from nbsafe.base.introspect import instance_dict, is_a, is_array
from nbsafe.base.settings import settings
from nbsafe.checks.refusals import warning_at
from nbsafe.checks.subject import Subject
from nbsafe.graph import edges, kinds
from nbsafe.graph.walk import Node
from nbsafe.transport import obstacles

NAME = "lost-cache"
_MOST_WATCHED, _LONGEST_LIST = 32, 1_000_000
_SHORTEST_TEXT, _MOST_IN_A_RECORD = 64, 8


def to_watch(subject: Subject) -> list[tuple[object, Finding]]:
    """Return the user's dicts, lists and cached functions that workers' code names."""
    if NAME in settings.ignore or instance_dict(subject.loader).get("persistent_workers"):
        return []
    outcome = "Workers fill their own copies of it, which are thrown away after every epoch, so no epoch gets faster."
    fix = (
        "Put @nbsafe.cache above a function or method that loads one sample, in place of this cache. All workers "
        "and all epochs share its results. Or let each worker keep its own copy, with "
        f"{subject.update_command('persistent_workers=True')}."
    )
    found = [
        (node.obj, warning_at(node, NAME, "", (outcome), (fix)))
        for node in subject.live_nodes()
        if _may_be_a_cache(node, subject.reach.live_words)
    ]
    return [*found[:_MOST_WATCHED]]


def _may_be_a_cache(node: Node, words_in_code: set[str]) -> bool:
    obj = node.obj
    is_own_attribute = node.step == "attribute" and node.parent and origins.is_users_code(type(node.parent.obj))
    if node.is_guarded or not (is_own_attribute or node.step in ("member", "global")):
        return False
    if type(obj) is functools._lru_cache_wrapper:
        return origins.is_notebook_code(obj.__wrapped__) and obj.cache_info().maxsize is None
    if not is_a(obj, (dict, list)) or node.label not in words_in_code or edges.contents(obj, 1)[1] > _LONGEST_LIST:
        return False
    # A list that is to be filled is empty, or was made as `[None] * n`.
    return is_a(obj, dict) or not obj or obj[-1] is None


def size_of(cache: Any) -> int:
    """Return how many entries would be lost with a cache."""
    if is_a(cache, dict):
        return dict.__len__(cache)
    if is_a(cache, list):
        return len(cache) - sum(map(operator.is_, cache, itertools.repeat(None)))
    # A function whose cache is hit within an epoch has done its job.
    return 0 if cache.cache_info().hits else int(cache.cache_info().currsize)


def was_filled(cache: Any, size_before: int) -> bool:
    """Whether a worker has put data into a cache. It asks after its last batch."""
    if size_of(cache) < size_before + 2:  # One new entry is set-up on first use.
        return False
    if not is_a(cache, (dict, list)):
        return True
    items = dict.values(cache) if is_a(cache, dict) else cache
    latest = next((item for item in reversed(items) if item is not None), None)
    return edges.holds([latest], _is_data, 3) and not edges.holds(latest, _is_a_handle, 1)


def _is_data(value: Any) -> bool:
    """Whether a value is large enough to be worth caching."""
    if introspect.is_exactly(value, list, tuple, dict):
        items = list(itertools.islice(value.values() if type(value) is dict else value, _MOST_IN_A_RECORD + 1))
        return len(items) > _MOST_IN_A_RECORD or any(
            introspect.is_exactly(item, str, bytes) and len(item) >= _SHORTEST_TEXT for item in items
        )
    return not is_a(value, type) and introspect.package_name(value) != "builtins" and not kinds.is_a_value(value)


def _is_a_handle(value: Any) -> bool:
    if is_a(value, type) or introspect.package_name(value) in ("torch", "PIL", "builtins"):
        return False
    if is_array(value):
        return kinds.views_a_mapping(value)
    return handles.reopener_for(type(value)) is not None or obstacles.has_hidden_state(type(value))
