"""What one object holds: the items of a container, and attributes. Every traversal in nbsafe steps through these."""

from __future__ import annotations

import collections
import functools
import itertools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from nbsafe.base import introspect
from nbsafe.base.introspect import SCALAR_IDS, class_attribute, instance_dict, is_a

Step = Literal["root", "attribute", "item", "key", "class", "member", "global", "closure", "part", "result"]
Edge = tuple[Step, Any, Any]

_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
# The fields of classes that are written in C, behind which a frame's data or the user's code lies.
_FIELDS_IN_C = ("blocks", "axes", "values", "_ndarray", "func", "args", "keywords", "default_factory")
_FIELD_TYPES = types.GetSetDescriptorType, types.MemberDescriptorType
_LONGEST_FLAT, _LONGEST_PLAIN, _SAMPLE = 16, 5000, 32


def is_flat(obj: Any) -> bool:
    """Whether there is nothing in `obj` to look at: the common case in a long list of samples."""
    if type(obj) is tuple:
        return len(obj) < _LONGEST_FLAT and SCALAR_IDS.issuperset(map(id, map(type, obj)))
    return id(type(obj)) in SCALAR_IDS


def is_object_array(obj: object) -> bool:
    np = sys.modules.get("numpy")
    return np is not None and is_a(obj, np.ndarray) and np.ndarray.dtype.__get__(obj) == np.dtype(object)


def contents(obj: Any, most: int | None) -> tuple[Iterable[Edge], int]:
    """Return the items of a container, or a sample of `most` of them, and how many it has."""
    if is_a(obj, dict):
        pairs = itertools.islice(dict.items(obj), most)
        return (edge for k, v in pairs for edge in (("item", k, v), ("key", None, k))), dict.__len__(obj)
    if is_object_array(obj):
        flat = sys.modules["numpy"].ndarray.flat.__get__(obj)
        return (("item", at, flat[at]) for at in _positions(len(flat), most)), len(flat)
    for cls in _SEQUENCES:
        if is_a(obj, cls):
            size = cls.__len__(obj)
            if cls in (list, tuple):
                return (("item", at, cls.__getitem__(obj, at)) for at in _positions(size, most)), size
            return (("item", at, item) for at, item in enumerate(itertools.islice(cls.__iter__(obj), most))), size
    return (), 0


def _positions(size: int, most: int | None) -> Iterable[int]:
    """Choose about `most` positions: the first, the last, and some from between."""
    if most is None or size <= most:
        return range(size)
    third = max(most // 3, 1)
    return [*range(third), *range(third, size - third, -(-size // third)), *range(size - third, size)]


def attributes(obj: Any) -> Iterator[Edge]:
    """Yield what an object holds under names, and the parts of a method or the like."""
    for name, value in (*instance_dict(obj).items(), *introspect.slots(obj)):
        yield "attribute", name, value
    if introspect.is_exactly(obj, types.MethodType, types.BuiltinMethodType):
        yield "part", None, obj.__self__
    for function in introspect.functions_in(obj):
        if function is not obj:
            yield "part", None, function
    is_pandas = introspect.package_name(obj) == "pandas"
    if is_pandas or is_a(obj, (functools.partial, collections.defaultdict)):
        for name in _FIELDS_IN_C:
            field: Any = getattr(type(obj), name, None) if is_pandas else class_attribute(type(obj), name)
            if introspect.is_exactly(field, *_FIELD_TYPES):
                yield "attribute", name, field.__get__(obj)


def holds(value: object, is_wanted: Callable[[object], bool], depth: int = 3) -> bool:
    """Whether a value or its class is wanted, or a sample of what it holds in items, attributes and closures."""
    if introspect.is_scalar(value) or is_a(value, types.ModuleType):
        return False
    if is_wanted(value) or is_wanted(type(value)):
        return True
    if not depth or is_a(value, type):
        return False
    held = itertools.chain(contents(value, _SAMPLE)[0], attributes(value))
    inner = [child for _, _, child in itertools.islice(held, 3 * _SAMPLE)]
    if type(value) is types.FunctionType:
        inner += [child for _, child in introspect.closure(value)]
    return any(holds(child, is_wanted, depth - 1) for child in inner)


def is_plain(value: object, is_leaf: Callable[[object], bool] = introspect.is_scalar, depth: int = 6) -> bool:
    """Whether a value is small builtin containers around scalars, and so loads without importing anything."""
    if introspect.is_exactly(value, dict, list, set, tuple, frozenset):
        held, size = contents(value, None)
        return depth > 0 and size < _LONGEST_PLAIN and all(is_plain(child, is_leaf, depth - 1) for _, _, child in held)
    return is_leaf(value)
