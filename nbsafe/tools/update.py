"""`nbsafe.update`: change a live loader, which torch forbids."""

from __future__ import annotations

import inspect
from pkgutil import resolve_name
from typing import Any

from nbsafe.base import introspect
from nbsafe.checks import given_names
from nbsafe.checks.subject import loader_in

_SAMPLING = ("sampler", "shuffle", "batch_size", "drop_last")
_WITHOUT_WORKERS = {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None}


def update(loader: Any, **changes: Any) -> None:
    """Change any of a DataLoader's constructor arguments, such as `dataset`, `sampler` or `batch_size`.

    They are checked as the constructor checks them, and either all change or none does. They take effect
    at the next epoch. Persistent workers are replaced then, also if no argument is given.
    """
    target = loader_in(loader, "update")
    # A subclass's constructor may take anything. torchdata's takes torch's arguments, and makes its own samplers.
    builder = next(c for c in introspect.mro(type(target)) if introspect.package_name(c) in ("torch", "torchdata"))
    names = list(inspect.signature(builder).parameters)
    if unknown := changes.keys() - names:
        raise TypeError(f"update() has no argument {min(unknown)!r}. It takes those of DataLoader: {', '.join(names)}.")
    if changes:
        rebuilt = builder(**_present_arguments(target, names, changes) | changes)
        kept = ("_DataLoader__multiprocessing_context", "_dataset_kind", "_IterableDataset_len_called")
        vars(target).update({name: value for name, value in vars(rebuilt).items() if name in (*names, *kept)})
    # An epoch that is running holds the old iterator itself. Otherwise this ends its workers.
    target._iterator = None
    given_names.forget(target)
    given_names.watch(target)


def _present_arguments(loader: Any, names: list[str], changes: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that would build this loader, less those that the changes replace by implication."""
    arguments = {name: getattr(loader, name) for name in names if hasattr(loader, name)}
    batches = arguments.pop("batch_sampler")
    if loader.batch_size is None and batches is not None:
        if _is_stock(batches, "BatchSampler") and changes.keys() & {*_SAMPLING, "dataset"}:
            arguments |= {name: getattr(batches, name) for name in ("sampler", "batch_size", "drop_last")}
        else:
            arguments |= {"batch_sampler": batches, "batch_size": 1, "sampler": None}
    sampler = arguments["sampler"]
    if _is_stock(sampler, "_InfiniteConstantSampler") or "shuffle" in changes:
        arguments["sampler"] = None
    elif (
        changes.keys() & {"dataset", "generator"} and "sampler" not in changes and _is_default(sampler, loader.dataset)
    ):
        is_random = _is_stock(sampler, "RandomSampler")
        is_stream = isinstance(changes.get("dataset"), resolve_name("torch.utils.data:IterableDataset"))
        arguments |= {"sampler": None, "shuffle": is_random and not is_stream}
        if is_random and loader.generator is None and type(sampler).__module__.startswith("torch."):
            arguments["generator"] = sampler.generator
    if changes.get("batch_sampler") is not None:
        arguments = {name: value for name, value in arguments.items() if name not in _SAMPLING}
    collate = resolve_name("torch.utils.data._utils:collate")
    if loader.collate_fn is (collate.default_convert if batches is None else collate.default_collate):
        arguments["collate_fn"] = None
    return arguments | (_WITHOUT_WORKERS if changes.get("num_workers") == 0 else {})


def _is_stock(sampler: object, name: str) -> bool:
    return introspect.short_name(sampler) == name and introspect.package_name(sampler) in ("torch", "torchdata")


def _is_default(sampler: Any, dataset: object) -> bool:
    """Whether the constructor would have made this sampler, so that a new dataset needs a new one."""
    if _is_stock(sampler, "RandomSampler"):
        return sampler.data_source is dataset and not sampler.replacement and sampler._num_samples is None
    return _is_stock(sampler, "SequentialSampler") and sampler.data_source is dataset
