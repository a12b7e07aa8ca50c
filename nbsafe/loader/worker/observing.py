"""In a worker: seed the dataset's generators, and see what only a run can show, for the rules that need it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from nbsafe.base import reporting
from nbsafe.base.findings import Finding
from nbsafe.checks.rules import copied_generator, lost_cache
from nbsafe.graph import generators, kinds
from nbsafe.loader.worker import current_samples, private_copies
from nbsafe.loader.worker.reseeding import Reseeding

_BATCHES_WATCHED = 4
Send = Callable[..., None]


@dataclass
class Observer:
    """It crosses in one pickle with the dataset, so these are the very objects that the worker's dataset holds."""

    # The notebook's expression for the dataset, for messages.
    dataset_in_code: str
    is_stream: bool
    # Each with the finding that the kernel has worded for it.
    caches: list[tuple[object, Finding]] = field(default_factory=list)
    collectors: list[tuple[Any, Finding]] = field(default_factory=list)
    # The paths of the generators to leave alone, or None if there is no other.
    left_alone: set[str] | None = None
    # By a generator's path: how many epochs its holder has served.
    epochs_served: dict[str, int] = field(default_factory=dict)
    has_private_copies: bool = False
    restarts: int = 0

    def begin(self) -> None:
        self._cache_sizes = [lost_cache.size_of(cache) for cache, _ in self.caches]
        self._collectors = {finding: (held, len(held)) for held, finding in self.collectors}
        self._watched: dict[str, tuple[Any, int]] = {}
        self._batches = 0

    def set_up(self, collate_fn: object, init: Callable[[], None]) -> None:
        """Run the worker_init_fn, and begin to watch the generators that it has not seeded."""
        worker: Any = torch.utils.data.get_worker_info()
        number = worker.id + self.restarts * worker.num_workers
        self._reseeding, found = Reseeding(number, worker.seed, self.epochs_served), {}
        if self.has_private_copies:
            private_copies.make({"dataset": worker.dataset, "collate_fn": collate_fn})
        with reporting.own_faults_skipped("seeding the dataset's generators"):
            found = copied_generator.generators_of(worker.dataset, collate_fn, self.left_alone)
            if not self.is_stream and self.left_alone is not None:
                self._reseeding.watch(found)
                generators.seed_opencv(worker.seed)
                current_samples.between_samples(self._reseeding.after_sample)
        init()
        self._reseeding.leave_those_that_moved()
        if self.is_stream:
            self._watched = {path: (each, kinds.generator_state(each)) for path, each in found.items()}

    def watch_inside(self, made: object, place: str) -> None:
        """Watch the generators of an object that a map-style dataset has made on first use."""
        if not self.is_stream and self.left_alone is not None:
            found = copied_generator.generators_of(made, None, self.left_alone)
            self._reseeding.watch({place + path: generator for path, generator in found.items()})

    def after_batch(self, send: Send) -> None:
        if self._watched and self._batches < _BATCHES_WATCHED:
            self._batches += 1
            for path, (generator, before) in self._watched.items():
                if (now := kinds.generator_state(generator)) != before:
                    self._watched[path] = generator, now
                    send("drawn", (path, now))
        for finding, (held, length) in list(self._collectors.items()):
            if len(held) > length:
                del self._collectors[finding]
                send("finding", finding)

    def end(self, send: Send) -> None:
        with reporting.own_faults_skipped(f"the rule {lost_cache.NAME}"):
            for (cache, finding), size in zip(self.caches, self._cache_sizes, strict=True):
                if lost_cache.was_filled(cache, size):
                    send("finding", finding)
