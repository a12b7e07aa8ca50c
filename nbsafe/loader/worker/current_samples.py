"""In a worker: which samples are being fetched, for messages to name."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbsafe import compat, introspect
from nbsafe.patching import Patches

_MOST_NAMED = 8


class _Indices(list[Any]):
    """Remembers its iterator, which after a failure tells how far it came. That costs nothing for each sample."""

    iterator: Any = None

    def __iter__(self) -> Iterator[Any]:
        self.iterator = super().__iter__()
        return self.iterator  # type: ignore[no-any-return]


@dataclass
class _Fetch:
    indices: Any = None
    is_batch: bool = False


_now = _Fetch()


def track(patches: Patches) -> None:
    fetcher_class = compat.private("torch.utils.data._utils.fetch:_MapDatasetFetcher")
    stock = fetcher_class.fetch

    def fetch(fetcher: Any, indices: Any) -> Any:
        many_at_once = introspect.class_attribute(type(fetcher.dataset), "__getitems__")
        if fetcher.auto_collation and type(indices) is list:
            # Somebody else's `__getitems__` gets the plain list that it expects.
            is_torchs = many_at_once is introspect.MISSING or introspect.package_name(many_at_once) == "torch"
            indices = _Indices(indices) if is_torchs else indices
        _now.indices, _now.is_batch = indices, fetcher.auto_collation
        return stock(fetcher, indices)

    patches.set(fetcher_class, "fetch", fetch)
    patches.on_undo(vars(_now).update, vars(_Fetch()))


def in_hand() -> str:
    """Such as "sample 5" or "samples 4, 5, 6"; empty where the dataset has no indices."""
    if _now.indices is None:
        return ""
    if not _now.is_batch:
        return f"sample {_shown(_now.indices)}"
    if type(_now.indices) is _Indices and _now.indices.iterator is not None:
        # An iterator that has not run to its end gives its position as a third item.
        _, _, *position = _now.indices.iterator.__reduce__()
        if position and position[0]:
            return f"sample {_shown(_now.indices[position[0] - 1])}"
    return _listed(list.copy(_now.indices) if isinstance(_now.indices, list) else list(_now.indices), "sample")


def at(positions: list[int], batch_length: int) -> str:
    """The samples at these positions of the batch that is being collated."""
    if _now.is_batch and hasattr(_now.indices, "__getitem__") and len(_now.indices) == batch_length:
        return _listed([_now.indices[position] for position in positions], "sample")
    return _listed(positions, "batch position")


def _listed(indices: list[Any], noun: str) -> str:
    more = f" and {len(indices) - _MOST_NAMED:,} more" * (len(indices) > _MOST_NAMED)
    return f"{noun}{'s' * (len(indices) != 1)} {', '.join(map(_shown, indices[:_MOST_NAMED]))}{more}"


def _shown(index: Any) -> str:
    text = repr(index.tolist() if hasattr(index, "tolist") else index)
    return text if len(text) <= 80 else text[:77] + "..."
