"""How much of each loader's last epoch its loop spent waiting for data."""

from __future__ import annotations

import weakref

from nbsafe.base import introspect

_latest: dict[int, Stopwatch] = {}


class Stopwatch:
    """Adds up the time that one epoch spends inside `next`."""

    def __init__(self, loader: object) -> None:
        self._loader = weakref.ref(loader)
        self.calls, self.began, self.ended, self.waited = 0, 0.0, 0.0, 0.0

    def add(self, start: float, end: float) -> None:
        self.calls += 1
        self.ended = end
        self.waited += end - start
        if self.calls == 1:
            self.began = start
        # A look at one batch is no epoch.
        elif self.calls == 2 and (loader := self._loader()) is not None:
            if id(loader) not in _latest:
                introspect.forget_with(loader, _latest)
            _latest[id(loader)] = self


def share_of(loader: object) -> float | None:
    """Return the share of the loader's last epoch that went to waiting, or None if it has had no epoch."""
    watch = _latest.get(id(loader))
    return watch.waited / (watch.ended - watch.began) if watch and watch.ended > watch.began else None
