"""Work that goes to a loader's fetcher in place of a batch's indices. Its result comes back in place of the batch.

torch sends whatever the sampler gives to the process that loads, and hands it to `fetch`. So an errand needs no
channel of its own, and runs alike in a worker and without one. `seed_batches` and all of the tools use this.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbsafe.checks.rules import copied_generator
from nbsafe.graph import generators

Fetch = Callable[[Any], Any]
_GENERATORS = "_nbsafe_generators"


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

    def run(self, fetcher: Any, fetch: Fetch) -> Any:
        __tracebackhide__ = True
        if (found := vars(fetcher).get(_GENERATORS)) is not None:
            return self._load(found, fetch)
        batch = self._load(found := self._find(fetcher), fetch)
        # A dataset may make its generators on first use, too late for that seed. A stream cannot go back.
        if (later := self._find(fetcher)).keys() - found.keys() and not hasattr(fetcher, "dataset_iter"):
            return self._load(later, fetch)
        return batch

    def _find(self, fetcher: Any) -> dict[str, Any]:
        own = copied_generator.generators_of(fetcher.dataset, fetcher.collate_fn, self.left_alone)
        vars(fetcher)[_GENERATORS] = found = generators.shared() | own
        return found

    def _load(self, found: dict[str, Any], fetch: Fetch) -> Any:
        __tracebackhide__ = True
        put_back = generators.keep(found.values() if self.puts_back else ())
        try:
            generators.seed(found, self.seed)
            return fetch(self.indices)
        finally:
            put_back()
