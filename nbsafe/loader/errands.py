"""Work that goes to a loader's fetcher in place of a batch's indices. Its result comes back in place of the batch.

torch sends whatever the sampler gives to the process that loads, and hands it to `fetch`. So an errand needs no
channel of its own, and runs alike in a worker and without one. `seed_batches` and all of the tools use this.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbsafe.base.introspect import is_array, is_tensor
from nbsafe.base.reporting import say
from nbsafe.checks.rules import copied_generator
from nbsafe.graph import edges, generators, kinds
from nbsafe.loader import sample_names
from nbsafe.sidecar import digests

Fetch = Callable[[Any], Any]
_GENERATORS = "_nbsafe_generators"
_EDITS_IN_PLACE = (
    "the dataset changes its data in place as it loads a sample, so seed_batches cannot seed each worker's "
    "first batch. That batch depends on num_workers. Fix: change a copy of the sample (.copy() or .clone())."
)


class Errand:
    """One piece of work for a fetcher."""

    def run(self, fetcher: Any, fetch: Fetch) -> Any:
        """Do the work. `fetcher` has the `dataset` and the `collate_fn`, and `fetch` loads one batch's indices."""
        raise NotImplementedError


def fetch_or_run(stock: Callable[[Any, Any], Any], fetcher: Any, indices: Any) -> Any:
    __tracebackhide__ = True
    if isinstance(indices, Errand):
        return indices.run(fetcher, functools.partial(stock, fetcher))
    return stock(fetcher, indices)


class FetcherInKernel:
    """Stands in for the fetcher of an iterator without workers, which knows nothing of errands."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher = fetcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def fetch(self, indices: Any) -> Any:
        __tracebackhide__ = True
        return fetch_or_run(type(self._fetcher).fetch, self._fetcher, indices)


@dataclass
class Seeded(Errand):
    """Load a batch with every generator seeded for it."""

    indices: Any
    seed: int
    # The paths of the generator objects to leave alone, or None for all of them.
    left_alone: set[str] | None
    # Without workers, the training loop draws from the same generators.
    puts_back: bool = False
    # For `compare`, which needs equal draws in every process, and no variety.
    is_a_trial: bool = False

    def run(self, fetcher: Any, fetch: Fetch) -> Any:
        __tracebackhide__ = True
        if (own := vars(fetcher).get(_GENERATORS)) is None:
            own = vars(fetcher)[_GENERATORS] = _OwnGenerators(fetcher, self.left_alone)
        stored = _stored_for(fetcher, self.indices) if own.is_new else []
        before = digests.of(stored).content if stored else None
        while True:
            put_back = generators.keep(generators.shared().values() if self.puts_back else ())
            try:
                generators.seed(generators.shared(), self.seed)
                if not (self.is_a_trial and own.edits_in_place):
                    own.seed(self.seed)
                batch = fetch(self.indices)
                is_unseeded = own.has_drawn_from_another(fetcher)
            finally:
                put_back()
                own.put_back()
            if stored and digests.of(stored).content != before:
                own.edits_in_place = True
            # Neither a stream nor an iterator of indices can go back.
            if not is_unseeded or hasattr(fetcher, "dataset_iter") or isinstance(self.indices, Iterator):
                return batch
            if own.edits_in_place:  # A second load would edit the samples again.
                worker = sys.modules["torch.utils.data"].get_worker_info()
                if not self.is_a_trial and not (worker and worker.id):
                    say(_EDITS_IN_PLACE)
                return batch


def _stored_for(fetcher: Any, indices: Any) -> list[Any]:
    """Return the arrays and short lists that the dataset holds for a batch's first sample."""
    if isinstance(indices, Iterator):
        return []
    firsts = itertools.islice(indices, 1) if fetcher.auto_collation else [indices]
    entries = (entry for index in firsts for entry in sample_names.entries(fetcher.dataset, index))
    return [entry for entry in entries if is_array(entry) or is_tensor(entry) or edges.is_plain(entry)]


class _OwnGenerators:
    """The generator objects of one fetcher's dataset.

    One is seeded only once a batch has drawn from it, and that batch is then loaded again. So whatever the dataset
    sets up on first use, such as a split, comes from the notebook's state, and is the same in every worker.
    """

    def __init__(self, fetcher: Any, left_alone: set[str] | None) -> None:
        self._left_alone, self.is_new, self.edits_in_place = left_alone, True, False
        # Each with the name that decides its seed, which equal generators share, and with what puts it back.
        self._unused: dict[str, tuple[Any, str, Callable[[], None], int]] = {}
        self._used: dict[str, tuple[Any, str, Callable[[], None], int]] = {}
        self._find(fetcher, self._unused)

    def _find(self, fetcher: Any, table: dict[str, Any]) -> bool:
        """Add the generators that are not known yet to a table, and return whether there were any."""
        found = copied_generator.generators_of(fetcher.dataset, fetcher.collate_fn, self._left_alone)
        names: dict[int, str] = {}
        new = [path for path in found if path not in self._used and path not in self._unused]
        for path in new:
            state = kinds.generator_state(found[path])
            table[path] = found[path], names.setdefault(state, path), generators.keep([found[path]]), state
        return bool(new)

    def seed(self, number: int) -> None:
        for generator, name, _, _ in self._used.values():
            generators.seed_one(generator, generators.mixed(number, name))

    def has_drawn_from_another(self, fetcher: Any) -> bool:
        moved = [path for path, (each, _, _, state) in self._unused.items() if kinds.generator_state(each) != state]
        self._used.update({path: self._unused.pop(path) for path in moved})
        # A dataset may make its generators on first use.
        is_first, self.is_new = self.is_new, False
        return (is_first and self._find(fetcher, self._used)) or bool(moved)

    def put_back(self) -> None:
        for _, _, restore, _ in self._used.values():
            restore()
