"""`nbsafe.scan`: load every sample once, in workers, and list all that are bad."""

from __future__ import annotations

import collections
import itertools
import os
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from nbsafe.base import origins
from nbsafe.base.findings import BadArgument, NbSafeError, plural, shortened
from nbsafe.base.pages import Page, Shown, Table
from nbsafe.base.reporting import reporter, without_own_frames
from nbsafe.checks import subject
from nbsafe.checks.subject import in_code, is_loader
from nbsafe.loader.patches import abandon
from nbsafe.loader.worker import sample_names
from nbsafe.tools import trial_runs
from nbsafe.tools.sample_checks import CheckSamples, CheckStream, Problem

_USUAL_WORKERS, _SAMPLES_AT_ONCE, _MODELS = 4, 16, 5
_MOST_SHOWN_OF_A_CAUSE, _MOST_CAUSES, _MOST_SPELLED_OUT = 5, 8, 200


@dataclass(frozen=True, repr=False)
class Scan(Shown):
    """The bad samples among the first `scanned`, in order."""

    # The notebook's expression for the dataset.
    dataset: str
    problems: list[Problem]
    scanned: int
    # None for a stream.
    length: int | None
    was_interrupted: bool = False

    @property
    def good(self) -> list[int]:
        """The other indices that were scanned."""
        bad = {problem.index for problem in self.problems}
        return [index for index in range(self.scanned) if index not in bad]

    def page(self) -> Page:
        causes: dict[str, list[Problem]] = {}
        for problem in self.problems:
            # Messages with one cause differ in their numbers and quoted names.
            causes.setdefault(re.sub(r"'.*'|\d+", "", problem.reason), []).append(problem)
        groups = sorted(causes.values(), key=len, reverse=True)[:_MOST_CAUSES]
        rows = [[str(p.index), p.file, p.reason] for group in groups for p in group[:_MOST_SHOWN_OF_A_CAUSE]]
        notes = (
            [f"The result's `problems` has {len(self.problems) - len(rows):,} more."]
            if len(rows) < len(self.problems)
            else []
        )
        if self.was_interrupted:
            notes.append("It was interrupted, so the later samples were not looked at.")
        elif self.problems and self.length is None:
            notes.append("A stream cannot go on after an error, so there may be more.")
        elif 0 < len(self.problems) <= _MOST_SPELLED_OUT:
            bad = ", ".join(str(problem.index) for problem in self.problems)
            kept = f"[i for i in range({self.length}) if i not in {{{bad}}}]"
            notes.append(f"To leave them out: `torch.utils.data.Subset({self.dataset}, {kept})`")
        elif self.problems:
            notes.append(f"To leave them out: `torch.utils.data.Subset({self.dataset}, result.good)`")
        found = plural(len(self.problems), "bad sample") if self.problems else "no bad sample"
        tone = "warning" if self.problems else "good"
        return Page(
            f"{found} among {self.scanned:,} in {self.dataset}", [Table(["index", "file", "cause"], rows)], notes, tone
        )


@without_own_frames
def scan(target: Any) -> Scan:
    """Load each sample of a DataLoader or a dataset once, and list those that are bad.

    A sample is bad if it raises, crashes its worker, is None, holds NaN or infinity, or cannot be collated with the
    rest. An interrupt returns what has been found. The dataset and the random state are left as they were.
    """
    is_dataset = not is_loader(target)
    if is_dataset and (
        isinstance(target, type)
        or (not hasattr(target, "__getitem__") and not isinstance(target, torch.utils.data.IterableDataset))
    ):
        raise BadArgument(f"nbsafe.scan needs a DataLoader or a dataset, not {type(target).__name__}")
    given = torch.utils.data.DataLoader(target, _SAMPLES_AT_ONCE) if is_dataset else target
    with trial_runs.trying(given, "scan") as (name, loader), reporter.progress() as show:
        unnamed = "your_dataset" if is_dataset else f"{in_code(name)}.dataset"
        length = None if subject.is_stream(loader) else len(loader.dataset)
        run = _Pass(loader, is_dataset=is_dataset)
        progress = run.through_stream() if length is None else run.through_indices(length)
        try:
            for _ in progress:
                show(
                    f"scanning, {plural(len(run.problems), 'bad sample')} so far", run.scanned / length if length else 0
                )
        except KeyboardInterrupt:
            run.was_interrupted = True
            progress.close()
    problems = sorted(run.problems, key=lambda problem: problem.index)
    return Scan(origins.name_of(loader.dataset, unnamed), problems, run.scanned, length, run.was_interrupted)


class _Pass:
    """One pass over a dataset. Its methods yield whenever there is progress to show."""

    def __init__(self, loader: Any, *, is_dataset: bool) -> None:
        self._loader, self._is_dataset, self._takes_lists = loader, is_dataset, False
        self.problems: list[Problem] = []
        self.scanned, self.was_interrupted = 0, False

    def through_stream(self) -> Generator[None]:
        iterator = iter(trial_runs.trial_of(self._loader, 1, itertools.repeat(CheckStream(_SAMPLES_AT_ONCE))))
        try:
            for self.scanned, problems, has_ended in iterator:
                self.problems += problems
                yield
                if has_ended:
                    break
        except NbSafeError as error:
            if not error.death:
                raise
            self.problems.append(Problem(self.scanned, f"it or one soon after crashes its worker: {error.death}"))
        finally:
            abandon(iterator)

    def through_indices(self, length: int) -> Generator[None]:
        workers = self._loader.num_workers or min(_USUAL_WORKERS, os.cpu_count() or 1)
        self._takes_lists = _takes_lists(self._loader)
        crashing: set[int] = set()
        while self.scanned < length:
            spread = range(0, length, -(-length // _MODELS)) if (self._loader.batch_size or 1) > 1 else range(0)
            models = [index for index in spread if index not in crashing]
            starts = range(self.scanned, length, _SAMPLES_AT_ONCE)
            chunks = ([i for i in range(at, min(at + _SAMPLES_AT_ONCE, length)) if i not in crashing] for at in starts)
            under_way: collections.deque[list[int]] = collections.deque()
            try:
                for problems in trial_runs.trial_of(self._loader, workers, self._errands(chunks, models, under_way)):
                    under_way.popleft()
                    self.problems += problems
                    self.scanned = min(self.scanned + _SAMPLES_AT_ONCE, length)
                    yield
            except NbSafeError as error:
                if not error.death or not (found := self._find_a_crash([*itertools.chain(*under_way), *models])):
                    raise
                crashing.add(found.index)
                self.problems.append(found)

    def _errands(
        self, chunks: Iterator[list[int]], models: list[int], under_way: collections.deque[list[int]]
    ) -> Iterator[CheckSamples]:
        for chunk in chunks:
            under_way.append(chunk)
            yield CheckSamples(chunk, models, may_all_differ=self._is_dataset, takes_lists=self._takes_lists)

    def _find_a_crash(self, suspects: list[int]) -> Problem | None:
        """Load these samples one at a time, until one ends its worker."""
        errands = [CheckSamples([index], [], may_all_differ=True, takes_lists=self._takes_lists) for index in suspects]
        survived = 0
        try:
            for _ in trial_runs.trial_of(self._loader, 1, errands, prefetch_factor=1):
                survived += 1
        except NbSafeError as error:
            index = suspects[survived]
            return Problem(
                index, f"crashes its worker: {error.death}", sample_names.file_of(self._loader.dataset, index)
            )
        return None


def _takes_lists(loader: Any) -> bool:
    """Whether the sampler gives the dataset a list of indices at a time. Refuse one whose keys are no positions."""
    key = next(trial_runs.indices_of(loader, 1), [0])
    if loader.batch_sampler is not None:
        key = next(iter(key), 0)
    is_list = isinstance(key, list) or bool(getattr(key, "ndim", 0))
    if not hasattr(key[0] if is_list else key, "__index__"):
        raise BadArgument(f"nbsafe.scan goes by positions, but this sampler gives keys such as {shortened(repr(key))}")
    return is_list
