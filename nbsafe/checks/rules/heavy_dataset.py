"""A list or an array that makes every epoch start late, or that takes much memory in every worker.

It is said once, if sending the dataset to workers takes more than half a second, or costs each worker more than 200 MB.
Forked workers are sent nothing, so there the rule is silent.

Bad:

```python
class Reviews(Dataset):
    def __init__(self, rows):
        self.rows = rows
    def __len__(self):
        return 8
    def __getitem__(self, i):
        return self.rows[i]["stars"]

rows = [{"text": f"review {i}" * 250, "stars": i % 5} for i in range(80_000)]
loader = DataLoader(Reviews(rows), num_workers=1, multiprocessing_context="spawn")
list(loader)
```

Good:

```python
import nbsafe

class Reviews(Dataset):
    def __init__(self, rows):
        self.rows = rows
    def __len__(self):
        return 8
    def __getitem__(self, i):
        return self.rows[i]["stars"]

rows = nbsafe.frozen({"text": f"review {i}" * 250, "stars": i % 5} for i in range(80_000))
loader = DataLoader(Reviews(rows), num_workers=1, multiprocessing_context="spawn")
list(loader)
```
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.findings import Finding
from nbsafe.base.introspect import is_array, is_tensor
from nbsafe.base.reporting import is_ignored, reporter
from nbsafe.checks import fixes
from nbsafe.checks.refusals import warning_at
from nbsafe.checks.subject import Subject
from nbsafe.graph import edges, kinds, memory
from nbsafe.graph.walk import Node

NAME = "heavy-dataset"
_MOST_SECONDS, _MOST_BYTES = 0.5, 200e6
# If nothing in the dataset is as large as this, the time went on something else.
_SMALLEST_CAUSE = 10e6
_SHORTEST, _SAMPLE, _DEEPEST = 100, 12, 5


def once_after_packing(subject: Subject, seconds: float) -> list[Finding]:
    """The figures differ from one epoch to the next, so a finding is known again by its path."""
    found = [each for each in _largest_part(subject, seconds) if not is_ignored(each)]
    return [each for each in found if reporter.is_first_time((NAME, each.path, introspect.short_name(subject.dataset)))]


def _largest_part(subject: Subject, seconds: float) -> Iterator[Finding]:
    """Name the largest part of a dataset whose sending took this long."""
    containers = [(_size_of(node.obj), node) for node in subject.live_nodes() if _is_long(node)]
    in_each_worker = sum(size for size, _ in containers)
    if seconds < _MOST_SECONDS and in_each_worker < _MOST_BYTES:
        return
    # An array is copied at the speed of memory, some twenty times that at which objects are pickled.
    arrays = [(size / 20, node) for node in subject.live_nodes() if (size := _bytes_to_copy(node.obj))]
    weight, node = max(containers + arrays * (seconds >= _MOST_SECONDS), key=lambda each: each[0], default=(0.0, None))
    if node is None or weight < _SMALLEST_CAUSE:
        return
    if copied := _bytes_to_copy(node.obj):
        cost = f"its {copied / 1e6:,.0f} MB are held twice"
    else:
        cost = f"each worker holds its own copy of about {weight / 1e6:,.0f} MB"
    outcome = f"Sending the dataset to workers took {seconds:.1f} s, and {cost}."
    yield warning_at(node, NAME, "", (outcome), (_fix(subject, node)))


def _fix(subject: Subject, node: Node) -> str:
    frame = next((link for link in node.lineage() if hasattr(type(link.obj), "iloc")), None)
    roots = {f".{part}": f"{subject.loader_in_code}.{part}" for part in ("dataset", "collate_fn")}
    target = fixes.expression_of(frame or node, roots)
    if frame:
        line = f'{fixes.imports_for("nbsafe")}rows = nbsafe.frozen({target or "df"}.to_dict("records"))'
        return f"Give the dataset rows that all workers share, in place of the frame: `{line}`."
    if not target or node.step == "root":
        return "Wrap it in nbsafe.frozen(...) where you make it, so that all workers share one copy."
    if is_tensor(node.obj):
        return f"Share it: `{target}.share_memory_()`."
    given = f"{target}.tolist()" if edges.is_object_array(node.obj) else target
    name = origins.name_of(node.obj, "") if node.step != "global" else ""
    frees = f" Then `del {name}` frees the original." if name else ""
    line = f"{fixes.imports_for('nbsafe')}{target} = nbsafe.frozen({given})"
    return f"If nothing changes it, share one copy: `{line}`.{frees}"


def _is_long(node: Node) -> bool:
    """Whether it is a long container that is no item of another, whose size includes it."""
    if edges.contents(node.obj, 1)[1] < _SHORTEST or kinds.is_from(type(node.obj), "nbsafe."):
        return False
    return not any(edges.contents(link.obj, 1)[1] >= _SHORTEST for link in itertools.islice(node.lineage(), 1, None))


def _size_of(value: Any, depth: int = _DEEPEST) -> float:
    """Estimate, from a sample, the bytes of the Python objects in a value. Workers share the memory of arrays."""
    if introspect.is_scalar(value):
        return sys.getsizeof(value)
    if not depth or introspect.is_definition(value):
        return 0
    sample, count = edges.contents(value, _SAMPLE)
    items = {id(item): item for step, _, item in sample if step == "item"}
    share = count / min(count, _SAMPLE) if count else 0
    own = sys.getsizeof(value) if introspect.is_exactly(value, list, tuple, dict, set) else 150
    parts = [part for _, _, part in edges.attributes(value)] if origins.is_users_code(type(value)) else []
    return (
        own
        + share * sum(_size_of(item, depth - 1) for item in items.values())
        + sum(_size_of(p, min(depth - 1, 1)) for p in parts)
    )


def _bytes_to_copy(value: Any) -> int:
    """Return the size of an array or a tensor that is neither shared nor in a file."""
    if is_array(value) and not value.dtype.hasobject and not kinds.views_a_mapping(value):
        return 0 if memory.is_in_an_arena(memory.address_of(value)) else int(value.nbytes)
    return int(value.nbytes) if is_tensor(value) and memory.is_dense(value) and not value.is_shared() else 0
