"""`nbsafe.scan`: load every sample once, in workers, and list all that are bad."""

from __future__ import annotations

import itertools
import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from nbsafe.base import origins
from nbsafe.base.findings import BadArgument, NbSafeError, shortened
from nbsafe.base.reporting import reporter, without_own_frames
from nbsafe.base.settings import settings
from nbsafe.checks import subject
from nbsafe.checks.subject import GIVES_UP, in_code
from nbsafe.loader import sample_names
from nbsafe.loader.patches import abandon
from nbsafe.tools import trial_runs
from nbsafe.tools.sample_checks import CheckSamples, CheckStream, Problem
from nbsafe.tools.scan_result import Scan

_USUAL_WORKERS, _SAMPLES_AT_ONCE, _MODELS = 4, 16, 5
_results: list[Scan] = []


@without_own_frames
def scan(target: Any) -> Scan:
    """Load each sample of a DataLoader or a dataset, and list those that are bad.

    A sample is bad if it raises or crashes its worker twice, never finishes loading, makes its decoder complain, is
    None, holds NaN or infinity, or cannot be collated with the rest. The dataset and the random state are left as they
    were. `nbsafe.scan.results` has every result, also that of a scan which was stopped.
    """
    given = trial_runs.loader_for(target, "scan", _SAMPLES_AT_ONCE)
    with trial_runs.trying(given, "scan") as (name, loader), reporter.progress() as show:
        dataset = origins.name_of(loader.dataset, f"{in_code(name)}.dataset" if given is target else "your_dataset")
        length = None if subject.is_stream(loader) else len(loader.dataset)
        run = _Pass(loader, is_dataset=given is not target)
        progress = run.through_stream() if length is None else run.through_indices(length)
        try:
            for _ in itertools.chain([None], progress):
                count = f"{run.scanned:,}" + (f" of {length:,}" if length else "")
                show(f"scanned {count}, {len(run.problems):,} bad so far", run.scanned / length if length else 0)
        except BaseException as error:
            progress.close()
            if isinstance(error, KeyboardInterrupt) or type(error).__name__ == "BdbQuit":
                # Raising it again stops the cells that are queued, which would take a part for the whole.
                reporter.show(run.result(dataset, length, was_interrupted=True).page())
            raise
    return run.result(dataset, length)


vars(scan)["results"] = _results


class _Pass:
    """One pass over a dataset. Its methods yield whenever there is progress to show."""

    def __init__(self, loader: Any, *, is_dataset: bool) -> None:
        self._loader, self._is_dataset, self._takes_lists = loader, is_dataset, False
        self.problems: list[Problem] = []
        self.flaky: list[Problem] = []
        self.scanned = 0
        # The samples that end or hold up their worker, and so must not be loaded along with others.
        self._fatal: set[int] = set()

    def result(self, dataset: str, length: int | None, *, was_interrupted: bool = False) -> Scan:
        problems = sorted(self.problems, key=lambda problem: problem.index)
        _results.append(Scan(dataset, problems, self.scanned, length, len(_results), self.flaky, was_interrupted))
        return _results[-1]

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
        self._takes_lists = _takes_lists(self._loader)
        models = range(0, length, -(-length // _MODELS)) if length and (self._loader.batch_size or 1) > 1 else range(0)
        for count, problems in self._check(range(length), models):
            self.scanned += count
            self.problems += problems
            yield
        # A busy server may answer now. A failure stays among the problems until it is known to have passed.
        first_try = {problem.index: problem for problem in self.problems if problem.may_pass}
        self._fatal -= first_try.keys()
        second_try: dict[int, Problem] = {}
        for _, problems in self._check(sorted(first_try), [index for index in models if index not in first_try]):
            second_try.update((problem.index, problem) for problem in problems)
            yield
        self.flaky = [first_try[index] for index in sorted(first_try) if index not in second_try]
        self.problems = [
            *(problem for problem in self.problems if problem.index not in first_try),
            *second_try.values(),
        ]

    def _check(self, indices: Sequence[int], models: Sequence[int]) -> Iterator[tuple[int, list[Problem]]]:
        """Yield how many more of these samples have been looked at, and their problems."""
        workers, done = self._loader.num_workers or min(_USUAL_WORKERS, os.cpu_count() or 1), 0
        while done < len(indices):
            errands = (
                CheckSamples(
                    [index for index in indices[start : start + _SAMPLES_AT_ONCE] if index not in self._fatal],
                    [index for index in models if index not in self._fatal],
                    may_all_differ=self._is_dataset,
                    takes_lists=self._takes_lists,
                )
                for start in range(done, len(indices), _SAMPLES_AT_ONCE)
            )
            iterator = iter(trial_runs.trial_of(self._loader, workers, errands, **{GIVES_UP: True}))
            try:
                for problems in iterator:
                    count = min(_SAMPLES_AT_ONCE, len(indices) - done)
                    done += count
                    yield count, problems
            except NbSafeError as error:
                if error.sample is None or error.sample in self._fatal:
                    raise
                self._fatal.add(error.sample)
                self.problems = [
                    problem for problem in self.problems if problem.index != error.sample or problem.may_pass
                ]
                yield 0, [self._problem_of(error.sample, error.death)]
            finally:
                abandon(iterator)

    def _problem_of(self, index: int, death: str) -> Problem:
        reason = f"crashes its worker: {death}" if death else f"was still loading after {settings.stall_seconds:g} s"
        return Problem(index, reason, sample_names.file_of(self._loader.dataset, index), may_pass=bool(death))


def _takes_lists(loader: Any) -> bool:
    """Whether the sampler gives the dataset a list of indices at a time. Refuse one whose keys are no positions."""
    key = next(trial_runs.indices_of(loader, 1), [0])
    if loader.batch_sampler is not None:
        key = next(iter(key), 0)
    is_list = isinstance(key, list) or bool(getattr(key, "ndim", 0))
    if not hasattr(key[0] if is_list else key, "__index__"):
        raise BadArgument(f"nbsafe.scan goes by positions, but this sampler gives keys such as {shortened(repr(key))}")
    return is_list
