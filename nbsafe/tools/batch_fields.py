"""Take a batch apart into named fields, and say how two values of one field differ."""

from __future__ import annotations

import collections.abc
import dataclasses
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nbsafe.base import introspect
from nbsafe.base.findings import shortened

_DEEPEST = 12


def fields_of(value: Any, path: str = "batch", depth: int = 0, *, copies: bool = True) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path. Arrays are copied by default, since a dataset may reuse one buffer."""
    parts: Any = None
    if isinstance(value, torch.Tensor) and value.is_nested:
        parts = [(f"[{position}]", item) for position, item in enumerate(value.unbind())]
    elif isinstance(value, torch.Tensor):
        # A subclass may keep its meaning beside its numbers, as torchvision's boxes do.
        for name, item in vars(value).items():
            if depth < _DEEPEST and not name.startswith("_"):
                yield from fields_of(item, f"{path}.{name}", depth + 1, copies=copies)
        if copies and not value.is_meta:
            value = value.detach().cpu().clone()
    elif isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray):
            yield f"{path}.mask", np.ma.getmaskarray(value).copy()
        value = value.copy() if copies else value
    elif introspect.module_name(value).startswith("scipy.sparse") and hasattr(value, "tocoo"):
        entries = value.tocoo()
        parts = [(f".{name}", getattr(entries, name)) for name in ("shape", "row", "col", "data")]
    elif isinstance(value, collections.abc.Mapping):
        parts = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        parts = [(f".{name}", item) for name, item in zip(value._fields, value, strict=True)]
    elif isinstance(value, (list, tuple)):
        parts = [(f"[{position}]", item) for position, item in enumerate(value)]
    elif introspect.package_name(value) == "pandas" and hasattr(value, "to_dict"):
        parts = [("", value.to_dict())]
    elif dataclasses.is_dataclass(value) or (not _has_equality(value) and not callable(value)):
        held = (*introspect.instance_dict(value).items(), *introspect.slots(value))
        parts = [(f".{name}", item) for name, item in held if not name.startswith("__")]
    if parts and depth < _DEEPEST:
        for step, item in parts:
            yield from fields_of(item, path + step, depth + 1, copies=copies)
    else:
        yield path, value


def form_of(value: Any) -> tuple[str, str]:
    """Describe a value's type and dtype, which random augmentation leaves alone, and its shape, which it may not."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return f"{type(value).__name__} of {str(value.dtype).removeprefix('torch.')}", f"shape {tuple(value.shape)}"
    return type(value).__name__, ""


def difference(left: Any, right: Any) -> tuple[str, str] | None:
    """Return the two values' descriptions, in the first respect in which they differ."""
    for one, other in zip(form_of(left), form_of(right), strict=True):
        if one != other:
            return one, other
    if isinstance(left, torch.Tensor):
        if left.is_meta or right.is_meta:
            return None if left.device == right.device else (f"on {left.device}", f"on {right.device}")
        left, right = (t.to_dense() if t.layout != torch.strided else t for t in (left, right))
        places = ((left != right) & ~(left.isnan() & right.isnan())).nonzero()
        return _first_of(left, right, places[0].tolist()) if len(places) else None
    if isinstance(left, np.ndarray) and not left.dtype.hasobject:
        places = np.argwhere(np.ma.filled((left != right) & ((left == left) | (right == right)), False))
        return _first_of(left, right, places[0].tolist()) if len(places) else None
    return None if _is_equal(left, right) else (shortened(repr(left)), shortened(repr(right)))


def _first_of(left: Any, right: Any, place: list[int]) -> tuple[str, str]:
    where = f" at {place}" if place else ""
    return f"{left[tuple(place)].item()!r}{where}", f"{right[tuple(place)].item()!r}{where}"


def _has_equality(value: object) -> bool:
    return introspect.class_attribute(type(value), "__eq__") is not object.__eq__


def _is_equal(left: Any, right: Any) -> bool:
    try:
        if _has_equality(left):
            return bool(np.all(left == right) or (left != left and right != right))
        return left is right or pickle.dumps(left) == pickle.dumps(right)
    except Exception:  # a type with no usable equality
        return repr(left) == repr(right)
