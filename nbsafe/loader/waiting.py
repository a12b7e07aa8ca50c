"""The loaders that ran last, and how much of their last epoch each loop spent waiting for data.

Only figures are kept. A loader that a function or a trainer made is freed as usual.
"""

from __future__ import annotations

import collections
import weakref
from typing import Any

from nbsafe.base import introspect
from nbsafe.checks.subject import is_trial, workers_of

_MOST_KEPT = 20
# The latest last.
_recent: collections.deque[Stopwatch] = collections.deque(maxlen=_MOST_KEPT)
_built: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_use(loader: object) -> None:
    """Note that a loader has been built, or begins an epoch."""
    if not is_trial(loader):
        _built.pop(id(loader), None)
        _built[id(loader)] = loader


def latest_loader() -> Any:
    """Return the loader that was built or run last among those that still exist, or None."""
    return next(reversed(list(_built.values())), None)


class Stopwatch:
    """Adds up the time that one epoch spends inside `next`."""

    def __init__(self, loader: Any) -> None:
        self.loader, self._is_trial = weakref.ref(loader), is_trial(loader)
        self.dataset, self.workers = introspect.short_name(vars(loader).get("dataset")), workers_of(loader)
        self.calls, self.began, self.ended, self.waited = 0, 0.0, 0.0, 0.0
        note_use(loader)

    def add(self, start: float, end: float) -> None:
        self.calls += 1
        self.ended = end
        self.waited += end - start
        if self.calls == 1:
            self.began = start
        # A look at one batch is no epoch.
        elif self.calls == 2 and not self._is_trial:
            for earlier in [each for each in list(_recent) if each.loader is self.loader]:
                _recent.remove(earlier)
            _recent.append(self)

    @property
    def share(self) -> float:
        return self.waited / ((self.ended - self.began) or 1)


def recent() -> list[Stopwatch]:
    """Return the last epoch of each of the latest loaders."""
    return list(_recent)
