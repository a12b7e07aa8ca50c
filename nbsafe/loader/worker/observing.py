"""In a worker: see what only a run can show, for the rules that need it. The kernel has worded each finding already."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from nbsafe import reporting
from nbsafe.checks.rules import lost_cache
from nbsafe.findings import Finding
from nbsafe.graph import kinds

_BATCHES_WATCHED = 4


@dataclass
class Observer:
    """It crosses in one pickle with the dataset, so these are the very objects that the worker's dataset holds."""

    caches: list[tuple[object, Finding]]
    generators: list[tuple[object, Finding]]
    _sizes: list[int] = field(default_factory=list)
    _states: list[int] = field(default_factory=list)
    _batches: int = 0

    def begin(self) -> None:
        self._sizes = [lost_cache.size_of(cache) for cache, _ in self.caches]
        self._states = [kinds.generator_state(generator) for generator, _ in self.generators]

    def after_init(self) -> None:
        """A generator that the worker_init_fn has moved is the user's business."""
        self.generators = [entry for entry in self.generators if entry not in self._moved()]
        self.begin()

    def after_batch(self, tell: Callable[[Finding], None]) -> None:
        if self.generators and self._batches < _BATCHES_WATCHED:
            self._batches += 1
            for _, finding in self._moved():
                tell(finding)

    def end(self, tell: Callable[[Finding], None]) -> None:
        with reporting.own_faults_skipped(f"the rule {lost_cache.NAME}"):
            for (cache, finding), size in zip(self.caches, self._sizes, strict=True):
                if lost_cache.was_filled(cache, size):
                    tell(finding)

    def _moved(self) -> list[tuple[object, Finding]]:
        states = (kinds.generator_state(generator) for generator, _ in self.generators)
        return [entry for entry, now, then in zip(self.generators, states, self._states, strict=True) if now != then]
