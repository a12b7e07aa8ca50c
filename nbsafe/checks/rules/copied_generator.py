"""A stream's random generator that was seen to draw the same numbers twice.

torch gives each worker new seeds for `torch.rand`, `np.random.rand` and `random.random`, but not for a generator
object, whose copies draw alike in every worker and epoch. For a map-style dataset nbsafe [seeds each such
generator](repeating.md) after a worker's first sample, and says nothing. An `IterableDataset` keeps its
generators, since its workers may have to shuffle alike before each takes its share. There this rule speaks once a
generator has repeated itself: in another worker, unless the code asks which worker it is, or in another epoch, unless
it sets a seed. Ignoring the rule leaves all generators as they are.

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
import sys
from collections.abc import Iterator
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.findings import Finding
from nbsafe.base.settings import settings
from nbsafe.checks.refusals import place_of
from nbsafe.checks.subject import Subject, is_trial
from nbsafe.graph import edges, generators, kinds, walk
from nbsafe.graph.walk import Node
from nbsafe.transport.reach import reach_of

NAME = "copied-generator"
_MOST_REMEMBERED = 4096
# By the id of an object that holds a generator.
_epochs_served: dict[int, int] = {}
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
    if unseen := dict(_out_of_sight(reach)):
        reach = reach_of(roots := roots | unseen)
    # The walk samples long lists, and each of a thousand small datasets may have a generator.
    if any(kinds.is_generator(node.obj) and any(map(_is_sampled, node.lineage())) for node in reach.nodes):
        reach = reach_of(roots, exhaustive=True)
    return {path: generator for path, generator in generators.in_reach(reach).items() if path not in left_alone}


def _out_of_sight(reach: walk.Reach) -> Iterator[tuple[str, object]]:
    """Yield what a walk does not enter: what `per_worker` has made here."""
    for node in reach.nodes:
        if kinds.is_stand_in(type(node.obj)) and node.obj.__resolved__:
            yield node.path, node.obj.__wrapped__


def may_be_in(reach: walk.Reach) -> bool:
    """Whether a worker may find a generator to seed."""
    may_hide = (kinds.is_stand_in(type(node.obj)) for node in reach.nodes)
    return "cv2" in sys.modules or any(may_hide) or bool(generators.in_reach(reach))


def count_epoch(subject: Subject) -> dict[str, int]:
    """Count one more epoch for each object that holds a generator. Return the earlier counts, by the generators' paths.

    A generator in a global or in a library has no such holder. A trial is no epoch.
    """
    counts, holders = {}, {}
    for node in subject.reach.nodes:
        links = list(node.lineage()) if kinds.is_generator(node.obj) else []
        if all(link.step in ("root", "attribute", "item", "part", "closure") for link in links):
            for holder in [link.obj for link in links[1:] if type(link.obj).__weakrefoffset__][:1]:
                counts[node.path], holders[id(holder)] = _epochs_served.get(id(holder), 0), holder
    for key, holder in () if is_trial(subject.loader) else holders.items():
        if key not in _epochs_served:
            introspect.forget_with(holder, _epochs_served)
        _epochs_served[key] = _epochs_served.get(key, 0) + 1
    return counts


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
        seed = "torch.initial_seed()"
        if self._may_agree["worker"]:  # Workers that each take a share of one order must go on agreeing on it.
            seed += " - getattr(torch.utils.data.get_worker_info(), 'id', 0)"
        fix = f"Make it at the start of __iter__, as in `rng = np.random.default_rng({seed})`."
        return [Finding(NAME, "warning", path, "random generator", outcome, fix, self._places.get(path, ""))]
