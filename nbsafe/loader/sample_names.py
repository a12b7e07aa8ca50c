"""A sample as the user knows it: its index in the dataset behind a split, and its file."""

from __future__ import annotations

import bisect
import collections
import contextlib
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from nbsafe.base import introspect, origins

_FILE_NAME = re.compile(r"[^\n]{1,300}\.[A-Za-z]\w{1,4}")
_MOST_COLUMNS, _MOST_FILES = 50, 4


def innermost(dataset: Any, index: Any) -> tuple[Any, Any]:
    """Follow an index through subsets and concatenations, to the dataset that loads it and its index there."""
    with contextlib.suppress(Exception):
        if introspect.class_attribute(type(dataset), "__getitem__") is Subset.__getitem__:
            return innermost(dataset.dataset, int(dataset.indices[index]))
        if introspect.class_attribute(type(dataset), "__getitem__") is ConcatDataset.__getitem__:
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            return innermost(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def file_of(dataset: Any, index: Any, error: BaseException | None = None) -> str:
    """Return a sample's file: the one that the failing code has in hand, or else what the dataset lists for that index.

    A sample may have an image and a mask. If nothing tells which is meant, both are named.
    """
    listed = _file_names(entries(dataset, index))
    frames = [frame for frame, _ in traceback.walk_tb(None if error is None else error.__traceback__)]
    for frame in reversed(frames):
        # Pillow reads an image long after it was opened, and then only the image knows its file.
        own = introspect.instance_dict(frame.f_locals.get("self")).get("filename")
        held = _file_names([*frame.f_locals.values(), None if frame.f_locals.get("self") is dataset else own])
        in_hand = [path for path in held if os.path.isfile(path) or path == getattr(error, "filename", None)]
        if in_hand:
            return _either([path for path in in_hand if path.endswith(tuple(listed))] or in_hand)
    return _either([path for path in listed if os.path.isfile(path)] or listed[:1])


def _either(paths: list[str]) -> str:
    return " or ".join(list(dict.fromkeys(paths))[:_MOST_FILES])


def entries(dataset: Any, index: Any) -> Iterator[Any]:
    """Yield the entries at this index of the dataset's lists and tables that are as long as it is."""
    dataset, index = innermost(dataset, index)
    own = [introspect.class_dict(cls) for cls in introspect.mro(type(dataset)) if origins.is_users_code(cls)]
    for held in list(collections.ChainMap(introspect.instance_dict(dataset), *map(dict, own)).values()):
        is_table = introspect.package_name(held) == "pandas"
        with contextlib.suppress(Exception):
            if (is_table or introspect.package_name(held) in ("builtins", "numpy", "torch")) and len(held) == len(
                dataset
            ):
                entry = (held.iloc if is_table else held)[index]
                if isinstance(entry, dict):
                    entry = tuple(entry.values())
                is_row = isinstance(entry, (tuple, list)) or hasattr(entry, "iloc")
                yield from list(entry)[:_MOST_COLUMNS] if is_row else [entry]


def _file_names(values: Iterable[Any]) -> list[str]:
    texts = (str(value) for value in list(values) if introspect.is_a(value, (str, os.PathLike)))
    return list(filter(_FILE_NAME.fullmatch, texts))
