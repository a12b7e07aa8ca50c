"""`nbsafe.compare`: load the same samples with and without workers, and name the first field that differs.

Every generator is given one seed before each batch, in whichever process loads it, so random augmentation
comes out equal. Randomness that no seed reaches shows as a difference between two runs with workers.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from nbsafe.base.findings import BadArgument, plural
from nbsafe.base.pages import Page, Shown
from nbsafe.base.reporting import without_own_frames
from nbsafe.checks import subject
from nbsafe.graph import generators
from nbsafe.loader import keeping
from nbsafe.loader.errands import FetcherInKernel, Seeded
from nbsafe.tools import batch_fields, trial_runs

Batch = dict[str, Any]
_SEED, _OTHER_SEED = 1, 2
_MOST_NAMED, _MOST_OF_A_STREAM = 5, 64


@dataclass(frozen=True, repr=False)
class Comparison(Shown):
    """True if workers gave the same batches. Otherwise `field` and `batch` say where they first did not."""

    name: str
    batches: int
    random_fields: tuple[str, ...] = ()
    field: str | None = None
    batch: int | None = None
    detail: str = ""
    # What the user should know about how it was found.
    remarks: tuple[str, ...] = ()
    # Those of the random fields that no seed repeats.
    unseeded_fields: tuple[str, ...] = ()

    @property
    def same(self) -> bool:
        return self.field is None

    def __bool__(self) -> bool:
        return self.same

    def page(self) -> Page:
        notes = list(self.remarks)
        if seeded := [path for path in self.random_fields if path not in self.unseeded_fields]:
            notes.append(f"Random, and compared with equal seeds: {_named(seeded)}.")
        if self.unseeded_fields:
            notes.append(f"Random whatever the seed, so only its type was compared: {_named(self.unseeded_fields)}.")
        if self.same:
            headline = (
                f"{self.name} gives the same data with and without workers ({plural(self.batches, 'batch')} compared)"
            )
            return Page(headline, (), notes, "good")
        where = f"In batch {self.batch}, {'the data' if self.field == 'batch' else self.field} {self.detail}."
        return Page(f"{self.name} gives other data with workers", (), [where, *notes], "error")


def _named(paths: Sequence[str]) -> str:
    return ", ".join(paths[:_MOST_NAMED]) + (", ..." if len(paths) > _MOST_NAMED else "")


@without_own_frames
def compare(loader: Any, batches: int = 4) -> Comparison:
    """Load a loader's first `batches` batches with and without workers, and compare them field by field.

    The loader, its dataset and the random state are left as they were. A loader without workers is tried with two.
    """
    if type(batches) is not int or batches < 1:
        raise BadArgument(f"batches must be a whole number of at least 1, not {batches!r}")
    with trial_runs.trying(loader, "compare") as (name, loader):
        sides = _Sides(loader, batches)
        workers, is_stream = loader.num_workers or 2, subject.is_stream(loader)
        # Several workers interleave a stream in an order of their own, so its values are compared with one.
        first, again, reseeded = (sides.load(1 if is_stream else workers, seed) for seed in (_SEED, _SEED, _OTHER_SEED))
        interleaved = sides.load(workers, _SEED) if is_stream and workers > 1 else []
        alone = sides.load(0, _SEED)
        unseeded = _differing(first, again)
        result = Comparison(
            name,
            len(alone),
            tuple(unseeded | _differing(first, reseeded)),
            remarks=sides.remarks,
            unseeded_fields=tuple(unseeded),
        )
        for number, (expected, found) in enumerate(itertools.zip_longest(alone, first, fillvalue=dict[str, Any]())):
            for path in expected | found:
                if not (detail := _describe(path, expected, found, is_unseeded=path in unseeded)):
                    continue
                if is_stream and _Sides(loader, _MOST_OF_A_STREAM).agree_in_any_order(workers, set(unseeded)):
                    return replace(result, remarks=(*result.remarks, "Workers give the samples in another order."))
                return replace(result, field=path, batch=number, detail=detail)
    is_varied = bool(_differing(alone[:1], alone[1:2])) and not _differing(first, reseeded)
    if len(interleaved) > 1 and is_varied and not _differing(interleaved[:1], interleaved[1:2]):
        detail = "is the same as in batch 0, because every worker goes through the whole stream"
        return replace(result, field="batch", batch=1, detail=detail)
    return result


class _Sides:
    """Loads a loader's first batches, with any number of workers and any seed."""

    def __init__(self, loader: Any, count: int) -> None:
        self._loader, self._indices = loader, list(trial_runs.indices_of(loader, count))
        self._roots = {".dataset": loader.dataset, ".collate_fn": loader.collate_fn}
        obstacle = keeping.obstacle_in(self._roots)
        remark = f"The dataset {obstacle}, so both sides ran on copies, which can hide a difference."
        self.remarks = (remark,) if obstacle else ()

    def load(self, workers: int, seed: int) -> list[Batch]:
        # A stream's own generators may be meant to agree from one worker to the next.
        left_alone = None if subject.is_stream(self._loader) else set[str]()
        errands = [
            Seeded(indices, seed + (at << 8), left_alone, is_a_trial=True) for at, indices in enumerate(self._indices)
        ]
        init = functools.partial(_seed_after, self._loader.worker_init_fn, seed)
        if workers:
            return _fields(trial_runs.trial_of(self._loader, workers, errands, worker_init_fn=init))
        if self.remarks:
            return _fields(trial_runs.as_without_workers(self._loader, errands))
        with keeping.kept(self._roots):
            _seed_after(None, seed, 0)
            # The iterator draws its seed into a tensor on the default device.
            generator = torch.Generator(torch.get_default_device())
            iterator = iter(trial_runs.trial_of(self._loader, 0, errands, generator=generator))
            iterator._dataset_fetcher = FetcherInKernel(iterator._dataset_fetcher)
            return _fields(iterator)

    def agree_in_any_order(self, workers: int, unseeded: set[str]) -> bool:
        """Whether a stream gives the same values in each field. Of one that goes on, half of those seen must agree."""
        loaded = [self.load(count, _SEED) for count in (0, workers)]
        here, there = (_count_values(batches, unseeded) for batches in loaded)
        if all(len(batches) + workers < len(self._indices) for batches in loaded):
            return here == there
        shared = {path: (values & there.get(path, Counter())).total() for path, values in here.items()}
        return all(2 * count >= here[path].total() for path, count in shared.items())


def _seed_after(init: Any, seed: int, worker: int) -> None:
    """Run a worker_init_fn, and then seed for a stream that draws as soon as it is asked for an iterator."""
    if init is not None:
        init(worker)
    generators.seed(generators.shared(), seed)


def _fields(batches: Iterable[Any]) -> list[Batch]:
    return [dict(batch_fields.fields_of(batch)) for batch in batches]


def _count_values(batches: list[Batch], left_out: set[str]) -> dict[str, Counter[bytes]]:
    """Count each field's values, whatever their place in a batch."""
    counts: dict[str, Counter[bytes]] = {}
    for path, value in (pair for batch in batches for pair in batch.items() if pair[0] not in left_out):
        rows = value.tolist() if getattr(value, "ndim", 0) else [value]
        digests = (hashlib.sha256(ascii(row).encode()).digest() for row in rows)
        counts.setdefault(re.sub(r"\[\d+\]$", "", path) if isinstance(value, str) else path, Counter()).update(digests)
    return counts


def _describe(path: str, expected: Batch, found: Batch, *, is_unseeded: bool) -> str:
    if path not in expected or path not in found:
        return "" if is_unseeded else f"exists only {'without' if path in expected else 'with'} workers"
    if is_unseeded:
        kinds = batch_fields.form_of(expected[path])[0], batch_fields.form_of(found[path])[0]
        pair = kinds if kinds[0] != kinds[1] else None
    else:
        pair = batch_fields.difference(expected[path], found[path])
    return f"is {pair[0]} without workers, and {pair[1]} with them" if pair else ""


def _differing(one: list[Batch], other: list[Batch]) -> dict[str, None]:
    return {
        path: None
        for left, right in zip(one, other, strict=False)
        for path in left | right
        if path not in left or path not in right or batch_fields.difference(left[path], right[path])
    }
