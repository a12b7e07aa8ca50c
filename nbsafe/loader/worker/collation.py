"""In a worker: collate as one process does.

To save a copy, torch stacks a worker's batch straight into shared memory, which it sizes and types from the
first sample. That is right only when all samples agree, so only then is it left to torch.
"""

from __future__ import annotations

import collections.abc
import contextlib
import itertools
import sys
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import Any

import torch

from nbsafe.base.findings import Finding
from nbsafe.base.patching import Patches
from nbsafe.checks.rules import mixed_dtypes
from nbsafe.loader.worker import batch_sending, current_samples

_MOST_GROUPS = 4


def install(patches: Patches, tell: Callable[[Finding], None]) -> None:
    """Replace torch's collation of tensors, until `patches` is undone."""
    module = resolve_name("torch.utils.data._utils:collate")
    stock, table = module.collate_tensor_fn, module.default_collate_fn_map
    told: set[str] = set()

    def collate_tensors(batch: Sequence[Any], **options: Any) -> Any:
        first = batch[0]
        if first.is_nested or first.layout != torch.strided:
            return stock(batch, **options)
        if not all(isinstance(item, torch.Tensor) for item in batch):
            return torch.stack(batch)  # type: ignore[arg-type]
        shape, dtype = first.shape, first.dtype
        if all(item.dtype is dtype and item.shape == shape and not item.requires_grad for item in batch):
            size = first.nbytes * len(batch)
            if size > batch_sending.LARGEST_COPIED and batch_sending.can_share(size):
                with contextlib.suppress(RuntimeError):  # Another worker has just taken the room.
                    return stock(batch, **options)
            return torch.stack(batch)  # type: ignore[arg-type]
        if any(item.shape != shape for item in batch):
            raise RuntimeError(
                f"sample{_field(module)} has different shapes in one batch, so they cannot be stacked: "
                f"{_grouped([str(tuple(item.shape)) for item in batch])}.\n"
                "Fix: give every sample one shape in __getitem__ (resize, crop or pad), or pass a collate_fn that pads."
            )
        result = torch.stack(batch)  # type: ignore[arg-type]
        if any(item.dtype is not dtype for item in batch) and (field := _field(module)) not in told:
            told.add(field)
            tell(mixed_dtypes.finding(field, _grouped([_name(item.dtype) for item in batch]), _name(result.dtype)))
        return result

    patches.set(module, "collate_tensor_fn", collate_tensors)
    patches.on_undo(_restore, table, dict(table), len(sys.modules))
    if table.get(torch.Tensor) is stock:
        table[torch.Tensor] = collate_tensors


def _restore(table: dict[Any, Any], before: dict[Any, Any], module_count: int) -> None:
    """Put torch's table of collate functions back.

    MONAI, for one, adds its entry with every batch. An entry that an import added must stay.
    """
    if len(sys.modules) == module_count:
        table.clear()
    table.update(before)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _grouped(labels: list[str]) -> str:
    positions: dict[str, list[int]] = {}
    for position, label in enumerate(labels):
        positions.setdefault(label, []).append(position)
    groups = [f"{label} in {current_samples.at(where, len(labels))}" for label, where in positions.items()]
    if len(groups) > _MOST_GROUPS:
        groups[_MOST_GROUPS:] = ["and others"]
    return "; ".join(groups)


def _field(module: Any) -> str:
    """Return the path into a sample, read from the calls of `collate` that are under way.

    Each holds one level's batch.
    """
    levels = []
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code is module.collate.__code__:
            levels.append(frame.f_locals["batch"])
        frame = frame.f_back
    return "".join(_step(outer, inner) for outer, inner in itertools.pairwise(reversed(levels)))


def _step(outer: Sequence[Any], inner: Sequence[Any]) -> str:
    first = outer[0]
    if isinstance(first, collections.abc.Mapping):
        keys: Any = first.keys()
    elif isinstance(first, collections.abc.Sequence):
        keys = range(len(first))
    else:
        return ""
    for key in keys:
        if all(parent[key] is child for parent, child in zip(outer, inner, strict=False)):
            return f".{first._fields[key]}" if hasattr(first, "_fields") else f"[{key!r}]"
    return "[...]"
