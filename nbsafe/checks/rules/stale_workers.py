"""A dataset or global that changed while workers hold the old one.

With `persistent_workers=True` the workers keep the copy that they got in the first epoch. The rule looks once an
epoch's first batch has come, so that it delays nothing. It cannot see a change inside an object that is written
in C, such as a tokenizer, and it looks at a sample of a container beyond 20,000 items or an array beyond 64 MB.

Any worker keeps its copy until the end of the epoch. So the rule also speaks if the loop changes the dataset between
batches, as multi-scale training and a replay buffer do. For that it looks at a sample of a container beyond 1,000
items or an array beyond 64 KB.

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

from nbsafe.base import origins
from nbsafe.base.findings import Finding
from nbsafe.base.introspect import code_names, instance_dict
from nbsafe.checks.subject import Subject
from nbsafe.graph import fingerprint
from nbsafe.graph.walk import Reach
from nbsafe.transport.reach import reach_of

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
    for path in _changed(then, fingerprint.by_path(subject.reach), subject.reach)[:_MOST_NAMED]:
        yield Finding(
            NAME,
            "warning",
            path,
            "",
            "It has changed, but the persistent workers still have it as it was when they started.",
            f"Call {subject.update_command()} after such a change, or set persistent_workers=False.",
        )


def _changed(then: dict[str, int], now: dict[str, int], reach: Reach) -> list[str]:
    """Return the outermost paths that differ."""
    changed = [path for path, mark in now.items() if then.get(path, mark) != mark]
    changed += [path for path in now.keys() - then.keys() if path.rpartition(".")[2] in reach.live_words]
    # What the workers' own code assigns is a cache or a handle, which a look at `dataset[0]` has filled.
    names = [code_names(function.__code__) for function in reach.live_functions]
    assigned = {name for each in names for name in each.attribute_writes | each.global_writes}
    changed = [path for path in changed if not assigned & set(re.findall(r"\w+", path)) and not _CACHE.search(path)]
    changed = list(dict.fromkeys(path.partition("._mgr")[0] for path in changed))  # the insides of a pandas frame
    return [p for p in sorted(changed, key=len) if not any(p.startswith((f"{o}.", f"{o}[")) for o in changed)]


class EpochWatch:
    """Notices that the training loop changes the dataset while workers have the copy from the epoch's start."""

    def __init__(self, roots: dict[str, object]) -> None:
        self._then = fingerprint.by_path(reach_of(roots), is_brief=True)

    def findings(self, roots: dict[str, object]) -> list[Finding]:
        reach = reach_of(roots)
        changed = _changed(self._then, fingerprint.by_path(reach, is_brief=True), reach)
        outcome = "The loop changed it during the epoch, but workers have it as it was when the epoch began."
        fix = (
            "Keep it in a shared tensor, made as in `torch.tensor(8).share_memory_()`, and change that in place, as "
            "with .fill_(16). Batches that were loaded ahead still have the old value. Or change it between epochs."
        )
        used = [path for path in changed if _is_used(path, reach)]
        return [Finding(NAME, "warning", path, "", outcome, fix) for path in used[:_MOST_NAMED]]


def _is_used(path: str, reach: Reach) -> bool:
    """Whether the user's code in workers leads to this path. A dataset may also hold a busy trainer."""
    if path.startswith("global "):
        return True
    nearest = max((node for node in reach.nodes if path.startswith(node.path)), key=lambda node: len(node.path))
    last = re.findall(r"\w+", path.removeprefix(nearest.path))[:1]
    steps = [(link.parent.obj, link.label) for link in nearest.lineage() if link.parent and link.step == "attribute"]
    steps[:0] = [(nearest.obj, name) for name in last]
    own = [name for holder, name in steps if origins.is_users_code(type(holder)) or origins.is_users_code(holder)]
    if own:
        return reach.live_words.issuperset(own)
    # All on the way is a library's, and libraries keep notes of their own there.
    return not steps or any(f".{steps[0][1]}" in cell.source for cell in origins.notebook.cells)
