"""`seed_batches`: give each batch a seed that follows from the epoch's seed and its position, whoever loads it.

torch draws one seed for each iterator, with workers or without, and that serves as the epoch's. The rest here keeps
the training loop's own draws the same at any worker count: workers ask the sampler ahead of time, start it twice,
and when persistent draw no new seed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nbsafe.base import introspect
from nbsafe.base.settings import settings
from nbsafe.checks.rules import copied_generator
from nbsafe.checks.subject import is_stream, is_trial
from nbsafe.graph import generators
from nbsafe.loader.errands import FetcherInKernel, Seeded

# On an iterator whose batches are seeded: how many it has asked its sampler for in this epoch.
_POSITION = "_nbsafe_position"
_EPOCH_SEED = "_base_seed"
# An odd number whose multiples spread evenly over 64 bits.
_STRIDE, _SEEDS = 0x9E3779B97F4A7C15, 1 << 64
Method = Callable[..., Any]


def begin(iterator: Any, loader: Any) -> bool:
    """Have a new iterator's batches seeded, if that is wanted. Return whether it is."""
    if not (settings.seed_batches and settings.repair) or is_stream(loader) or is_trial(loader):
        return False
    vars(iterator)[_POSITION] = 0
    return True


def reset(stock: Method, iterator: Any, loader: Any, first_iter: bool) -> None:
    """Begin an epoch with workers, with the very draws that a new iterator without them makes."""
    if _POSITION not in vars(iterator):
        stock(iterator, loader, first_iter)
    elif first_iter:
        sampler, iterator._index_sampler = iterator._index_sampler, iterator._sampler_iter
        try:
            stock(iterator, loader, first_iter)
        finally:
            iterator._index_sampler = sampler
    else:
        stock(iterator, loader, first_iter)
        seed = torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item()
        vars(iterator).update({_POSITION: 0, _EPOCH_SEED: seed})


def next_index(stock: Method, iterator: Any) -> Any:
    held = vars(iterator)
    if _POSITION not in held:
        return stock(iterator)
    # torchdata counts too, and goes on from there when it resumes a run.
    position = held.get("_sampler_iter_yielded", held[_POSITION])
    held[_POSITION] += 1
    seed = (held[_EPOCH_SEED] + position * _STRIDE) % _SEEDS
    if position and _draws_only_at_first(held["_index_sampler"]):
        indices = stock(iterator)
    else:
        put_back = generators.keep((shared := generators.shared()).values())
        try:
            generators.seed(shared, seed ^ _STRIDE)
            indices = stock(iterator)
        finally:
            put_back()
    fetcher = held.get("_dataset_fetcher")
    if fetcher is not None and not isinstance(fetcher, FetcherInKernel):
        iterator._dataset_fetcher = FetcherInKernel(fetcher)
    return Seeded(indices, seed, copied_generator.paths_left_alone(), puts_back=fetcher is not None)


def _draws_only_at_first(sampler: object) -> bool:
    """Whether it is torch's own, which uses the shared generators only for an epoch's first indices."""
    inner = introspect.instance_dict(sampler).get("sampler", sampler)
    return introspect.package_name(sampler) == introspect.package_name(inner) == "torch"


def save_seed(stock: Method, iterator: Any) -> Any:
    """Add the epoch's seed to torchdata's state, which holds it only with workers."""
    state = stock(iterator)
    return {**state, _EPOCH_SEED: iterator._base_seed} if _POSITION in vars(iterator) else state


def load_seed(stock: Method, iterator: Any, state: Any) -> Any:
    iterator._base_seed = state.get(_EPOCH_SEED, iterator._base_seed)
    return stock(iterator, state)
