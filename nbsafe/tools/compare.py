"""`nbsafe.compare`: load the same samples with and without workers, and name the first field that differs.

Every generator is given one seed before each batch, in whichever process loads it, so random augmentation
comes out equal. Randomness that no seed reaches shows as a difference between two runs with workers.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from nbsafe import origins
from nbsafe.checks.subject import loader_in
from nbsafe.findings import plural
from nbsafe.tools import batch_fields, trial_runs

Batch = dict[str, Any]
_SEED, _OTHER_SEED = 1, 2
_MOST_NAMED = 5


@dataclass(frozen=True, repr=False)
class Comparison:
    """True if workers gave the same batches. Otherwise `field` and `batch` say where they first did not."""

    name: str
    batches: int
    random_fields: tuple[str, ...] = ()
    field: str | None = None
    batch: int | None = None
    detail: str = ""

    @property
    def same(self) -> bool:
        return self.field is None

    def __bool__(self) -> bool:
        return self.same

    @property
    def headline(self) -> str:
        if self.same:
            return (
                f"{self.name} gives the same data with and without workers ({plural(self.batches, 'batch')} compared)"
            )
        return f"{self.name} gives other data with workers"

    @property
    def notes(self) -> list[str]:
        notes = (
            []
            if self.same
            else [f"In batch {self.batch}, {'the data' if self.field == 'batch' else self.field} {self.detail}."]
        )
        if self.random_fields:
            named = ", ".join(self.random_fields[:_MOST_NAMED]) + ", ..." * (len(self.random_fields) > _MOST_NAMED)
            notes.append(f"Drawn at random, which is no difference in itself: {named}.")
        return notes

    def __repr__(self) -> str:
        return "\n  ".join([f"nbsafe: {self.headline}", *self.notes])


def compare(loader: Any, batches: int = 4) -> Comparison:
    """Load a loader's first `batches` batches with and without workers, and compare them field by field.

    The loader, its dataset and the random state are left as they were. A loader without workers is tried with two.
    """
    name, loader = origins.name_of(loader, "the DataLoader"), loader_in(loader, "compare")
    if type(batches) is not int or batches < 1:
        raise ValueError(f"batches must be a whole number of at least 1, not {batches!r}")
    trial_runs.tell_findings(loader)
    workers = loader.num_workers or 2
    is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    with trial_runs.random_state_kept(loader):
        indices = trial_runs.first_indices(loader, batches)
        load = functools.partial(_load, loader, indices, batches)
        # Several workers interleave a stream in an order of their own, so its values are compared with one.
        first, again, reseeded = (load(1 if is_stream else workers, seed) for seed in (_SEED, _SEED, _OTHER_SEED))
        interleaved = load(workers, _SEED) if is_stream and workers > 1 else []
        alone = load(0, _SEED)
    unseeded = _differing(first, again)
    result = functools.partial(Comparison, name, len(alone), tuple(unseeded | _differing(first, reseeded)))
    for number, (expected, found) in enumerate(itertools.zip_longest(alone, first, fillvalue=dict[str, Any]())):
        for path in expected | found:
            if detail := _describe(path, expected, found, is_unseeded=path in unseeded):
                return result(path, number, detail)
    is_varied = bool(_differing(alone[:1], alone[1:2])) and not _differing(first, reseeded)
    if len(interleaved) > 1 and is_varied and not _differing(interleaved[:1], interleaved[1:2]):
        return result("batch", 1, "is the same as in batch 0, because every worker goes through the whole stream")
    return result()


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


def _load(loader: Any, indices: list[Any] | None, count: int, workers: int, seed: int) -> list[Batch]:
    parts = loader.dataset, loader.collate_fn
    options = {
        "collate_fn": functools.partial(_collate_and_seed, parts, seed),
        "worker_init_fn": functools.partial(_init_and_seed, loader.worker_init_fn, parts, seed),
        "in_order": True,
        "pin_memory": False,
    }
    if indices is not None:
        options["sampler" if loader.batch_sampler is None else "batch_sampler"] = indices
    if workers:
        trial = trial_runs.trial_of(loader, workers, **options)
    else:
        use = functools.partial(_seeded_batches, parts, seed, count)
        trial = trial_runs.without_workers(loader, indices, use, collate_fn=options["collate_fn"])
    return [dict(batch_fields.fields_of(batch)) for batch in itertools.islice(trial, count)]


def _seeded_batches(parts: tuple[Any, Any], seed: int, count: int, loader: Any) -> Iterator[Any]:
    iterator = iter(loader)
    trial_runs.seed(trial_runs.generators_in(*parts), seed)
    return itertools.islice(iterator, count)


def _init_and_seed(init: Any, parts: tuple[Any, Any], seed: int, worker: int) -> None:
    if init is not None:
        init(worker)
    trial_runs.seed(trial_runs.generators_in(*parts), seed)


def _collate_and_seed(parts: tuple[Any, Any], seed: int, samples: Any) -> Any:
    batch = parts[1](samples)
    trial_runs.seed(trial_runs.generators_in(*parts), seed)
    return batch
