"""In a worker: the errands of `nbsafe.scan`, which load samples and say what is wrong with them."""

from __future__ import annotations

import contextlib
import copy
import math
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbsafe.loader import sample_names
from nbsafe.loader.board import IN_THE_BATCH
from nbsafe.loader.errands import Errand, Fetch
from nbsafe.loader.worker import current_samples
from nbsafe.tools import batch_fields

# On a fetcher: a list of the one sample that the others must go with, or an empty one if there is no such rule.
_TYPICAL, _POSITION = "_nbsafe_typical", "_nbsafe_position"
_LONGEST_REASON = 200
COMPLAINT = "loads, but its decoder printed"


@dataclass(frozen=True)
class Problem:
    """One bad sample. `file` is empty if it could not be seen, and reads "a or b" if it may be either."""

    index: int
    reason: str
    file: str = ""
    # Whether it raised or crashed, which a second try may not.
    may_pass: bool = field(default=False, repr=False, compare=False)


@dataclass
class CheckSamples(Errand):
    """Give the problems of these samples of a map-style dataset."""

    indices: list[int]
    # The samples among which each worker finds the typical one, with which every other must go into a batch.
    # There are none if each is to be collated alone, since a custom batch sampler may keep unlike ones apart.
    models: list[int]
    # Without a loader nothing says that the samples are meant to be alike, unless most of them are.
    may_all_differ: bool
    # Whether the dataset is indexed by lists of indices.
    takes_lists: bool

    def run(self, fetcher: Any, fetch: Fetch) -> list[Problem]:
        problems, samples = self._load(fetcher.dataset, self.indices)
        misfits = self._misfits(fetcher, samples) if samples and fetcher.auto_collation else {}
        return problems + [Problem(i, flaw, sample_names.file_of(fetcher.dataset, i)) for i, flaw in misfits.items()]

    def _load(self, dataset: Any, indices: list[int]) -> tuple[list[Problem], dict[int, Any]]:
        """Return the problems of the samples that are bad in themselves, and the other samples."""
        problems, samples = [], {}
        with _catching_complaints() as complaint:
            for index in indices:
                try:
                    sample = self._sample(dataset, index)
                    # What a library prints on its first use is not printed for the same sample again.
                    said = complaint() and (self._sample(dataset, index), complaint())[1]
                except Exception as error:
                    _raise_if_quit(error)
                    complaint()
                    problems.append(Problem(index, _said(error), sample_names.file_of(dataset, index, error), True))
                    continue
                if flaw := _flaw_in(sample) or (said and f"{COMPLAINT}: {said}"):
                    problems.append(Problem(index, flaw, sample_names.file_of(dataset, index)))
                else:
                    samples[index] = sample
        return problems, samples

    def _sample(self, dataset: Any, index: int) -> Any:
        current_samples.note_place(index)
        try:
            if getattr(type(dataset), "__getitem__", None) in (None, torch.utils.data.Dataset.__getitem__):
                return dataset.__getitems__([index])[0]
            return dataset[[index] if self.takes_lists else index]
        finally:
            current_samples.note_place(IN_THE_BATCH)

    def _misfits(self, fetcher: Any, samples: dict[int, Any]) -> dict[int, str]:
        """Return the samples that cannot be collated with a typical one, each with the reason."""
        if self.models and _TYPICAL not in vars(fetcher):
            models = self._load(fetcher.dataset, self.models)[1] or samples
            vars(fetcher)[_TYPICAL] = self._typical_among(fetcher, list(models.values()))
        typical = vars(fetcher).get(_TYPICAL, [])
        if not typical and self.may_all_differ:
            return {}
        if typical:
            # torch goes by a batch's first sample, so a None among strings fails only where it comes first.
            are_alike = len({_fields_that_are_none(each) for each in (*typical, *samples.values())}) == 1
            if are_alike and not _collation_error(fetcher, [*copy.deepcopy(typical), *samples.values()]):
                return {}
            # A collate function may have taken the samples apart.
            samples = self._load(fetcher.dataset, list(samples))[1]
        found = {}
        for index, sample in samples.items():
            orders = [*typical, sample], [sample, *typical]
            if error := next(filter(None, (_collation_error(fetcher, copy.deepcopy(each)) for each in orders)), ""):
                difference = _difference(typical[0], sample) if typical else ""
                found[index] = f"cannot be collated with the rest: {difference or error}"
        return found

    def _typical_among(self, fetcher: Any, samples: list[Any]) -> list[Any]:
        """Return the sample that goes with most others, in a list. It is empty if they need not be alike."""
        if not _collation_error(fetcher, copy.deepcopy(samples)):
            return copy.deepcopy(samples[:1])
        fits = [sum(not _collation_error(fetcher, copy.deepcopy([one, other])) for other in samples) for one in samples]
        if self.may_all_differ and 2 * max(fits) <= len(samples):
            return []
        return copy.deepcopy([samples[fits.index(max(fits))]])


@dataclass
class CheckStream(Errand):
    """Look at the next samples of a stream. Give how many it has had, their problems, and whether it has ended."""

    count: int

    def run(self, fetcher: Any, fetch: Fetch) -> tuple[int, list[Problem], bool]:
        first, problems = vars(fetcher).get(_POSITION, 0), []
        vars(fetcher)[_POSITION] = first + self.count
        for index in range(first, first + self.count):
            try:
                if flaw := _flaw_in(next(fetcher.dataset_iter)):
                    problems.append(Problem(index, flaw))
            except StopIteration:
                return index, problems, True
            except Exception as error:
                _raise_if_quit(error)
                file = sample_names.file_of(None, None, error)
                return index + 1, [*problems, Problem(index, _said(error), file)], True
        return first + self.count, problems, False


def _raise_if_quit(error: Exception) -> None:
    """`q` at a prompt ends the scan, and says nothing about the sample."""
    if type(error).__name__ == "BdbQuit":
        raise error


@contextlib.contextmanager
def _catching_complaints() -> Iterator[Callable[[], str]]:
    """Yield a function that returns what compiled code has written to standard error since the last call."""
    before = os.dup(2)
    with tempfile.TemporaryFile(buffering=0) as file:

        def take() -> str:
            if not file.tell():
                return ""
            file.seek(0)
            text = file.read().decode(errors="replace")
            file.seek(0)
            file.truncate()
            return " ".join(text.split())[:_LONGEST_REASON]

        os.dup2(file.fileno(), 2)
        try:
            yield take
        finally:
            os.dup2(before, 2)
            os.close(before)


def _said(error: Exception) -> str:
    return " ".join("".join(traceback.format_exception_only(error)).partition("\nFix:")[0].split())[:_LONGEST_REASON]


def _flaw_in(sample: Any) -> str:
    if sample is None:
        return "is None"
    is_finite: Any
    for path, value in batch_fields.fields_of(sample, "sample", copies=False):
        if isinstance(value, torch.Tensor):
            # A sum is quick, and finite only if every number is.
            is_finite = not value.is_floating_point() or value.sum().isfinite() or value.to_dense().isfinite().all()
        elif isinstance(value, (np.ndarray, np.generic)):
            is_finite = value.dtype.kind not in "fc" or np.isfinite(value).all()
        else:
            is_finite = not isinstance(value, float) or math.isfinite(value)
        if not is_finite:
            return f"{path} holds NaN or infinity"
    return ""


def _fields_that_are_none(sample: Any) -> frozenset[str]:
    return frozenset(path for path, value in batch_fields.fields_of(sample, copies=False) if value is None)


def _collation_error(fetcher: Any, samples: list[Any]) -> str:
    try:
        fetcher.collate_fn(samples)
    except Exception as error:
        _raise_if_quit(error)
        return _said(error)
    return ""


def _difference(typical: Any, sample: Any) -> str:
    """Name the first field whose type or shape is not the typical one."""
    expected = dict(batch_fields.fields_of(typical, "sample", copies=False))
    for path, value in batch_fields.fields_of(sample, "sample", copies=False):
        for usual, found in zip(
            batch_fields.form_of(expected.get(path, value)), batch_fields.form_of(value), strict=True
        ):
            if usual != found:
                return f"{path} has {found}, not {usual}"
    return ""
