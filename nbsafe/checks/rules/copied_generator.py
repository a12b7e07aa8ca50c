"""A stream's random generator that was seen to draw the same numbers twice.

torch gives each worker new seeds for `torch.rand`, `np.random.rand` and `random.random`, but not for a generator
object, whose copies draw alike in every worker and epoch. For a map-style dataset nbsafe seeds each such generator
from the worker's seed, before `worker_init_fn`, and says nothing. An `IterableDataset` keeps its generators, since
its workers may have to shuffle alike before each takes its share. There this rule speaks once a generator has
repeated itself, unless the code asks which worker it is or sets a seed. Ignoring the rule leaves all generators as
they are.

Bad:

```python
class Noise(IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        for _ in range(2):
            yield self.rng.random()


list(DataLoader(Noise(), num_workers=2))
```

Good:

```python
class Noise(IterableDataset):
    def __iter__(self):
        rng = np.random.default_rng(torch.initial_seed())
        for _ in range(2):
            yield rng.random()


list(DataLoader(Noise(), num_workers=2))
```
"""

from __future__ import annotations

import contextlib
from typing import Any

from nbsafe import introspect, origins
from nbsafe.checks.refusals import place_of
from nbsafe.checks.subject import Subject
from nbsafe.findings import Finding
from nbsafe.graph import edges, generators, kinds, walk
from nbsafe.graph.walk import Node
from nbsafe.settings import settings
from nbsafe.transport.reach import reach_of

NAME = "copied-generator"
_MOST_REMEMBERED = 4096
# By a stream's id: for each generator's path and state, the epoch in which a worker first reached that state.
_reached: dict[int, dict[tuple[str, int], object]] = {}


def paths_left_alone() -> set[str] | None:
    """Return the paths of the generators that the user has had ignored, or None if that is all of them."""
    if NAME in settings.ignore:
        return None
    return {entry.partition(":")[2] for entry in settings.ignore if entry.startswith(f"{NAME}:")}


def generators_of(dataset: object, collate_fn: object, left_alone: set[str] | None) -> dict[str, Any]:
    """Return the generator objects that loading a batch can draw from. Their paths are the same in every process."""
    if left_alone is None:
        return {}
    roots = {".dataset": dataset, ".collate_fn": collate_fn}
    reach = reach_of(roots)
    # The walk samples long lists, and each of a thousand small datasets may have a generator.
    if any(kinds.is_generator(node.obj) and any(map(_is_sampled, node.lineage())) for node in reach.nodes):
        reach = reach_of(roots, exhaustive=True)
    return {path: generator for path, generator in generators.in_reach(reach).items() if path not in left_alone}


def _is_sampled(node: Node) -> bool:
    return edges.contents(node.obj, 1)[1] > walk.SAMPLE


class Repeats:
    """In the kernel: compares the states to which the workers of one iterator have moved a stream's generators."""

    def __init__(self, subject: Subject) -> None:
        words = subject.reach.live_words
        self._may_agree = {
            "worker": "get_worker_info" in words or not origins.is_users_code(type(subject.dataset)),
            "epoch": any("seed" in word.lower() for word in words) or hasattr(type(subject.dataset), "set_epoch"),
        }
        self._reached: dict[tuple[str, int], object] = {}
        self._places: dict[str, str] = {}
        if subject.is_stream:
            self._places = {node.path: place_of(node) for node in subject.reach.nodes if kinds.is_generator(node.obj)}
            with contextlib.suppress(TypeError):
                if id(subject.dataset) not in _reached:
                    introspect.forget_with(subject.dataset, _reached)
                self._reached = _reached.setdefault(id(subject.dataset), {})
        self._epoch = object()

    def note(self, path: str, state: int) -> list[Finding]:
        """Take one worker's report, and return a finding if it repeats an earlier one."""
        if (path, state) not in self._reached:
            if len(self._reached) < _MOST_REMEMBERED:
                self._reached[path, state] = self._epoch
            return []
        where = "worker" if self._reached[path, state] is self._epoch else "epoch"
        if self._may_agree[where]:
            return []
        outcome = f"It is copied with its state, and drew the same numbers in more than one {where}."
        fix = "Make it at the start of __iter__, as in `rng = np.random.default_rng(torch.initial_seed())`."
        return [Finding(NAME, "warning", path, "random generator", outcome, fix, self._places.get(path, ""))]
