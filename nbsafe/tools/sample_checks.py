"""In a worker: the errands of `nbsafe.scan`, which load samples and say what is wrong with them."""

from __future__ import annotations

import copy
import math
import traceback
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbsafe.loader.errands import Errand, Fetch
from nbsafe.loader.worker import sample_names
from nbsafe.tools import batch_fields

# On a fetcher: a list of the one sample that the others must go with, or an empty one if there is no such rule.
_TYPICAL, _POSITION = "_nbsafe_typical", "_nbsafe_position"
_LONGEST_REASON = 200


@dataclass(frozen=True)
class Problem:
    """One bad sample. `file` is empty if it could not be seen, and reads "a or b" if it may be either."""

    index: int
    reason: str
    file: str = ""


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
        has_only_getitems = getattr(type(dataset), "__getitem__", None) in (None, torch.utils.data.Dataset.__getitem__)
        for index in indices:
            try:
                if has_only_getitems:
                    sample = dataset.__getitems__([index])[0]
                else:
                    sample = dataset[[index] if self.takes_lists else index]
            except Exception as error:
                problems.append(Problem(index, _said(error), sample_names.file_of(dataset, index, error)))
                continue
            if flaw := _flaw_in(sample):
                problems.append(Problem(index, flaw, sample_names.file_of(dataset, index)))
            else:
                samples[index] = sample
        return problems, samples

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
                file = sample_names.file_of(None, None, error)
                return index + 1, [*problems, Problem(index, _said(error), file)], True
        return first + self.count, problems, False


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
