"""In a worker: which samples are being fetched, for messages to name."""

from __future__ import annotations

import functools
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from nbsafe.base import introspect
from nbsafe.base.findings import shortened
from nbsafe.base.patching import Patches
from nbsafe.loader import sample_names
from nbsafe.loader.board import AFTER_THE_BATCH, BATCHES, IN_THE_BATCH, PLACE

_MOST_NAMED, _LONGEST_INDEX = 8, 80


class _Indices(list[Any]):
    """Notes on the board how far it has been gone through."""

    def __iter__(self) -> Iterator[Any]:
        slot = _now.slot
        for slot[PLACE], index in enumerate(super().__iter__()):
            yield index
            if _now.between:
                _now.between()
        slot[PLACE] = IN_THE_BATCH


@dataclass
class _Fetch:
    """The fetch that is under way."""

    indices: Any = None
    is_batch: bool = False
    dataset: Any = None
    dataset_in_code: str = ""
    between: Callable[[], None] | None = None
    # This worker's words on the board.
    slot: Any = field(default_factory=lambda: [0, 0])


_now = _Fetch()


def track(patches: Patches, dataset_in_code: str, slot: Any) -> None:
    """Note each fetch from now on. Messages are to use this expression for the dataset."""
    _now.dataset_in_code, _now.slot = dataset_in_code, slot
    fetcher_class = resolve_name("torch.utils.data._utils.fetch:_MapDatasetFetcher")
    stock = fetcher_class.fetch

    def fetch(fetcher: Any, indices: Any) -> Any:
        many_at_once = introspect.class_attribute(type(fetcher.dataset), "__getitems__")
        if fetcher.auto_collation and type(indices) is list:
            # Somebody else's `__getitems__` gets the plain list that it expects.
            is_torchs = many_at_once is introspect.MISSING or introspect.package_name(many_at_once) == "torch"
            indices = _Indices(indices) if is_torchs else indices
        _now.indices, _now.is_batch, _now.dataset = indices, fetcher.auto_collation, fetcher.dataset
        try:
            return stock(fetcher, indices)
        finally:
            if _now.between:
                _now.between()

    subset = resolve_name("torch.utils.data:Subset")
    stock_items = subset.__getitems__

    def items(dataset: Any, indices: Any) -> Any:
        # A subset hands a plain list on to the subset inside it.
        return stock_items(dataset, _Indices(indices) if type(indices) is list else indices)

    patches.set(subset, "__getitems__", functools.wraps(stock_items)(items))
    patches.set(fetcher_class, "fetch", fetch)
    patches.on_undo(vars(_now).update, vars(_Fetch()))


def begin_batch() -> None:
    _now.slot[PLACE] = IN_THE_BATCH
    _now.slot[BATCHES] += 1


def end_batch() -> None:
    _now.slot[PLACE] = AFTER_THE_BATCH


def note_place(place: int) -> None:
    """Put a number on the board. `scan` has no batch of indices, and notes the index itself."""
    _now.slot[PLACE] = place


def between_samples(action: Callable[[], None] | None) -> None:
    """Have this called after each sample, and after each batch has been collated."""
    _now.between = action


def in_hand() -> str:
    """Return such as "sample 5" or "samples 4, 5, 6". It is empty where the dataset has no indices."""
    return "" if _now.indices is None else listed(_all_indices(), "sample")


def _all_indices() -> list[Any]:
    if not _now.is_batch:
        return [_now.indices]
    return list.copy(_now.indices) if isinstance(_now.indices, list) else list(_now.indices)


def blamed(error: BaseException) -> str:
    """Say which sample an error came from, with its file and the expression that loads it."""
    if _now.indices is None:
        return ""
    indices, frames = _all_indices(), [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    samples = next(
        (
            frame.f_locals.get("data")
            for frame in frames
            if frame.f_code.co_name == "fetch" and "data" in frame.f_locals
        ),
        None,
    )
    if _now.is_batch and type(samples) is list:  # All were loaded, and collating them failed.
        found = [index for index, sample in zip(indices, samples, strict=False) if sample is None][:1]
    else:
        found = indices if len(indices) == 1 else _being_loaded(indices, frames)
    if not found:
        return f", on {in_hand()}"
    is_none = ", which is None" if _now.is_batch and type(samples) is list else ""
    sample = described(_now.dataset, found[0], error)
    return f", on {sample}{is_none}.\nTo load it: {_now.dataset_in_code}[{_shown(found[0])}]"


def described(dataset: Any, index: Any, error: BaseException | None = None) -> str:
    """Return such as "sample 2 (index 17 of its ImageFolder, cat.jpg)"."""
    inner, inner_index = sample_names.innermost(dataset, index)
    details = [] if inner is dataset else [f"index {_shown(inner_index)} of its {introspect.short_name(inner)}"]
    details += filter(None, [sample_names.file_of(dataset, index, error)])
    return f"sample {_shown(index)}" + (f" ({', '.join(details)})" if details else "")


def _being_loaded(indices: list[Any], frames: list[types.FrameType]) -> list[Any]:
    """Return the index whose `__getitem__` failed, in a list that is empty if that cannot be told."""
    if type(_now.indices) is _Indices and 0 <= _now.slot[PLACE] < len(indices):
        return [indices[_now.slot[PLACE]]]
    # A dataset's own `__getitems__` leaves no place on the board, but a frame may have the index.
    calls = [
        [f.f_locals.get(name) for name in f.f_code.co_varnames[:2]] for f in frames if f.f_code.co_name == "__getitem__"
    ]
    inner = [(index, *sample_names.innermost(_now.dataset, index)) for index in indices]
    return [
        index for index, dataset, at in inner for call in calls if call[0] is dataset and _shown(call[-1]) == _shown(at)
    ][:1]


def at(positions: list[int], batch_length: int) -> str:
    """Return the samples at these positions of the batch that is being collated."""
    if _now.is_batch and hasattr(_now.indices, "__getitem__") and len(_now.indices) == batch_length:
        return listed([_now.indices[position] for position in positions], "sample")
    return listed(positions, "batch position")


def listed(indices: list[Any], noun: str) -> str:
    more = f" and {len(indices) - _MOST_NAMED:,} more" if len(indices) > _MOST_NAMED else ""
    return f"{noun}{'' if len(indices) == 1 else 's'} {', '.join(map(_shown, indices[:_MOST_NAMED]))}{more}"


def _shown(index: Any) -> str:
    return shortened(repr(index.tolist() if hasattr(index, "tolist") else index), _LONGEST_INDEX)
