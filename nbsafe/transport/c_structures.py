"""ctypes structures that a cell defines.

Their layout is made by their metaclass, and cannot be copied as members are.
"""

from __future__ import annotations

import ctypes
import operator
from typing import Any

from nbsafe import introspect
from nbsafe.reductions import Reduction


def is_structure(cls: type) -> bool:
    return issubclass(cls, (ctypes.Structure, ctypes.Union))


def is_made_from_fields(member: object) -> bool:
    return introspect.short_name(member) == "CField"


def reduce_derived_type(cls: Any) -> Reduction | None:
    """For `c_int * 3`, `POINTER(c_int)` a big-endian `c_int` and the metaclasses, which have no importable names."""
    if owner := next((base for base in (ctypes.Structure, ctypes.Union) if cls is type(base)), None):
        return type, (owner,)
    if introspect.package_name(type(cls)) not in ("ctypes", "_ctypes") or getattr(ctypes, cls.__name__, None) is cls:
        return None
    if issubclass(cls, ctypes.Array) and cls is cls._type_ * cls._length_:
        return operator.mul, (cls._type_, cls._length_)
    if issubclass(cls, ctypes._Pointer) and cls is ctypes.POINTER(cls._type_):
        return ctypes.POINTER, (cls._type_,)
    native = getattr(cls, "__ctype_le__", cls)
    return None if native is cls else (getattr, (native, "__ctype_be__"))


def set_fields(cls: Any, fields: Any) -> None:
    if fields is not None and "_fields_" not in vars(cls):
        cls._fields_ = fields
