"""In a worker: keep a map-style dataset's generator objects from giving the same numbers in every worker and epoch.

A job begins with the notebook's states, so a split that is drawn on first use is the notebook's split. After the first
sample that draws from a generator, that generator is seeded anew. The seed follows from the generator's own state, so
two that were equal, as for an image and its mask, stay equal.
"""

from __future__ import annotations

from typing import Any

from nbsafe.graph import generators, kinds

# A look at a generator takes microseconds. So those that are never drawn from are looked at less and less often.
_LOOKS_BEFORE_A_PAUSE = 256


class Reseeding:
    """Watches the generators that no sample has drawn from yet."""

    def __init__(self, worker: int, seed: int, epochs_served: dict[str, int]) -> None:
        """Begin with no generator. `seed` is torch's, and takes the place of the count for a path that has none."""
        self._worker, self._seed, self._epochs_served = worker, seed, epochs_served
        # Each with its state, and the number that stands for the epoch.
        self.waiting: list[tuple[Any, int, int]] = []
        self._samples = self._next_look = 0

    def watch(self, found: dict[str, Any]) -> None:
        by_state: dict[int, int] = {}
        for path, generator in found.items():
            state = kinds.generator_state(generator)
            epoch = by_state.setdefault(state, self._epochs_served.get(path, self._seed))
            self.waiting.append((generator, state, epoch))
        self._next_look = self._samples

    def leave_those_that_moved(self) -> None:
        """Stop watching the generators that a `worker_init_fn` has just seeded."""
        self.waiting = [each for each in self.waiting if kinds.generator_state(each[0]) == each[1]]

    def after_sample(self) -> None:
        self._samples += 1
        if not self.waiting or self._samples < self._next_look:
            return
        unmoved = []
        for generator, before, epoch in self.waiting:
            if (state := kinds.generator_state(generator)) == before:
                unmoved.append((generator, before, epoch))
            else:
                generators.seed_one(generator, generators.mixed(state, self._worker, epoch))
        self.waiting = unmoved
        self._next_look = self._samples + self._samples * len(unmoved) // _LOOKS_BEFORE_A_PAUSE
